"""Bad bytes: at the decoder, at a worker's ports, and on a live link."""

import contextlib
import os
import pickle
import queue
import random
import socket
import struct

import pytest
import zmq
from groups import Member, form, local_url

import rpcfast as rpc
from rpcfast._transport.control_thread import ControlThread
from rpcfast._transport.message import inspect_frame
from rpcfast._transport.security.context import SecureContext
from rpcfast._transport.security.keys import Keys
from rpcfast._transport.transport import Transport
from rpcfast._worker.lifecycle import current_worker

GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"CURVE".ljust(52, b"\0")


def frame(meta=b"", target=b"", parts=(), sequence=1, kind=16):
    sizes = len(meta), len(target), len(parts)
    header = struct.pack("<QQQQ5IBB", sequence, 0, 1, 0, 0, 0, *sizes, kind, 0)
    table = b"".join(struct.pack("<QBB", len(part), 0, 0) for part in parts)
    return header + meta + target + table + b"".join(parts)


@pytest.mark.timeout(900)  # for --long
def test_the_decoder_reads_a_frame_or_says_no(long):
    chance, refused = random.Random(1), 0
    for _ in range(1_000_000 if long else 10_000):
        meta, target, *parts = (chance.randbytes(chance.randint(1, 20)) for _ in range(5))
        good = frame(meta, target, parts)
        kind, *decoded, got = inspect_frame(good)
        assert (kind, decoded, list(map(bytes, got))) == (16, [meta, target], parts)
        with pytest.raises(ValueError, match="cut short"):
            inspect_frame(good[: chance.randrange(len(good))])
        damaged = bytearray(good)
        for _ in range(chance.randint(1, 4)):
            damaged[chance.randrange(len(good))] = chance.choice([0, 1, 2, 128, 255])
        try:
            parts = inspect_frame(bytes(damaged))[3]
        except ValueError:
            refused += 1
        else:
            assert sum(len(bytes(part)) for part in parts if part is not None) < len(good)
    assert refused > 1000


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("encrypt", [True, False])
def test_strangers_neither_crash_nor_stall_a_worker(launch, tmp_path, encrypt):
    url, chance = local_url(), random.Random(2)
    first, second = form([Member(launch), Member(launch)], url, True, encrypt=encrypt)
    trap, wrong = pickle.dumps(Trap(tmp_path / "sprung")), Keys(b"wrong")
    noises = [b"", GREETING[:11], GREETING + b"\x04\xc8short", GREETING + b"\x06" + b"\x7f" * 8]
    noises += [start + chance.randbytes(999) for start in (b"", GREETING) for _ in range(20)]
    with contextlib.ExitStack() as stack:
        context = stack.enter_context(zmq.Context())
        for host, port in first("listening()"):
            for noise in noises:
                stack.enter_context(socket.create_connection((host, port))).sendall(noise)
            for credentials in [], wrong.curve_client_options(), wrong.plain_client_options(0):
                client = stack.enter_context(context.socket(zmq.DEALER))
                for option, value in (zmq.LINGER, 0), *credentials:
                    client.setsockopt(option, value)
                ended = stack.enter_context(client.get_monitor_socket(zmq.EVENT_DISCONNECTED))
                client.connect(f"tcp://{host}:{port}")
                with contextlib.suppress(zmq.Again):  # it has been thrown out already
                    client.send_multipart([b'{"kind": "visit", "protocol": 1}', trap], zmq.DONTWAIT)
                assert ended.poll(30_000)
                client.disable_monitor()
        newcomer = Member(launch)
        newcomer.join(url, "w2", encrypt=encrypt, transport="tcp").result()
        newcomer.reaches("w0", first)
        second.reaches("w0", first)
    assert not (tmp_path / "sprung").exists()


def connect_as(context, sender, receiver, endpoint, epoch, options):
    """A connection that the receiver takes for the sender's own."""
    name = context.keys.routing_id("data", sender, receiver) + struct.pack("<IB", epoch, 0)
    raw = context.socket(zmq.DEALER, [*options, (zmq.ROUTING_ID, name)])
    raw.connect(endpoint)
    return raw


def send_raw(to, data):
    worker = current_worker()
    context, link = worker._context, worker.agent.find(to).link
    options = context.keys.curve_client_options(link.uid)
    rpc.rpc_sync(to, int)  # so it has read all that we sent, and this frame's number is the next
    if len(data) > 8:
        data = struct.pack("<Q", link.session.sent + 1) + data[8:]
    connect_as(context, context.uid, link.uid, link.channel.endpoint.decode(), 9, options).send(
        data
    )


@pytest.mark.logs_errors("has declared this worker")
@pytest.mark.parametrize(
    "bad",
    [b"short", frame(parts=[b"abc"])[:-1], frame(kind=15)],
    ids=["no header", "truncated", "unknown kind"],
)
def test_a_member_that_sends_a_bad_frame_is_lost_and_the_rest_go_on(launch, bad):
    first, second, third = form([Member(launch) for _ in range(3)], local_url(), transport="tcp")
    third(f"import test_wire ;; test_wire.send_raw('w1', {bad})")
    first.sees("w0", "w1")
    first.reaches("w1", second)


class Bare:
    """A transport in this process, with no calls above it, and peers that the test plays."""

    def __init__(self):
        self.context, self.control = SecureContext(Keys(b"secret")), ControlThread()
        self.transport = Transport(self.context, self.control, rpc.Options(transport="auto"))
        self.broken = queue.SimpleQueue()
        self.transport.on_broken = lambda link, reason, _: self.broken.put((link.uid, reason))
        self.control.start()
        self.transport.loop.start()
        self.own = self.transport.contact("127.0.0.1")
        self.peers = SecureContext(self.context.keys)

    def open(self, uid):
        """What the link sends goes to our own socket, which knows no such sender."""
        link = self.control.ask(self.transport.open_link, self.own._replace(uid=uid))
        self.control.ask(self.transport.accept, link)
        return link

    def connect(self, uid, epoch):
        options = self.context.keys.plain_client_options(self.own.uid)
        return connect_as(
            self.peers, uid, self.own.uid, f"ipc://{self.own.ipc_path}", epoch, options
        )

    def close(self):
        self.peers.close()
        self.control.stop()
        self.transport.close(5)
        self.context.close()


@pytest.fixture
def bare():
    with contextlib.closing(Bare()) as made:
        yield made


def progress(raw):
    raw.send(frame(sequence=0, kind=3)[:16] + bytes(8) + frame(kind=3)[24:])
    assert raw.poll(30_000)
    return struct.unpack("<QQB", raw.recv())[0]


def test_nothing_from_an_old_connection_is_accepted_after_a_new_one(bare):
    link, old, new = bare.open(1), bare.connect(1, 0), bare.connect(1, 1)
    old.send(frame(sequence=1))
    assert progress(old) == 1
    for sequence in 1, 2:
        new.send(frame(sequence=sequence))
    assert progress(new) == 2
    old.send(frame(sequence=3))
    for _ in range(50):
        assert progress(new) == 2
    new.send(frame(sequence=4))  # a gap
    assert new.poll(30_000)
    assert new.recv() == b""  # which asks for another connection
    assert link.session.received == 2


@pytest.mark.timeout(900)  # for --long
def test_a_link_takes_any_frames_or_faults(bare, long):
    chance, faults = random.Random(3), 0
    for uid in range(1, 20_000 if long else 150):
        link, raw = bare.open(uid), bare.connect(uid, chance.choice([0, 1, 2**32 - 1]))
        for sequence in range(1, 8):
            kind, size = chance.randrange(18), chance.choice([0, 34, 41, 83, 200])
            numbers = [chance.choice([0, 0, 0, 1, 2, 2**64 - 1]) for _ in range(3)]
            data = struct.pack("<QQQQ5IBB", sequence * (kind > 3), *numbers, *[0] * 5, kind, 0)
            data += chance.choice([bytes, chance.randbytes])(size)
            if kind >= 16:  # with a part that is to come in chunks or in a segment
                place = chance.choice([1, 2])
                data = data[:48] + struct.pack(
                    "<IBBQBB", 1, kind, 0, chance.randrange(300), 0, place
                )
                data += chance.randbytes(41 * (place == 2))
            raw.send(data)
        raw.send(b"the end")
        while (broken := bare.broken.get(timeout=30))[0] != uid:
            pass
        faults += "could not be read" in broken[1]
        bare.control.ask(bare.transport.close_link, link, "done")
        bare.peers.discard(raw)
    assert faults > 100
