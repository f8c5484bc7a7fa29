"""Bad bytes: at the decoder, at a worker's ports, and on a live link."""

import contextlib
import os
import pickle
import random
import socket
import struct

import pytest
import zmq
from groups import Member, form, local_url

from rpcfast._transport.keys import Keys
from rpcfast._transport.message import inspect_frame

GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"CURVE".ljust(52, b"\0")


def frame(meta=b"", target=b"", parts=(), sequence=1, kind=16):
    sizes = len(meta), len(target), len(parts)
    header = struct.pack("<QQQ5IBB", sequence, 1, 0, 0, 0, *sizes, kind, 0)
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


SEND = (
    "import zmq ;; worker = rpc._worker.lifecycle.current_worker() ;; context = worker._context ;; "
    "peer = worker.agent.find('w1') ;; raw = context.socket(zmq.DEALER, "
    "[*context.keys.curve_client_options(), (zmq.ROUTING_ID, context.keys.routing_id('data', context.uid, peer.uid))"
    "]) ;; raw.connect(peer.link.endpoint.decode()) ;; raw.send({})"
)


@pytest.mark.parametrize(
    "bad",
    [b"short", frame(parts=[b"abc"])[:-1], frame(sequence=9), frame(kind=15)],
    ids=["no header", "truncated", "gap", "unknown kind"],
)
def test_a_member_that_sends_a_bad_frame_is_lost_and_the_rest_go_on(launch, bad):
    first, second, third = form([Member(launch) for _ in range(3)], local_url(), transport="tcp")
    third(SEND.format(bad))
    first.sees("w0", "w1")
    first.reaches("w1", second)
