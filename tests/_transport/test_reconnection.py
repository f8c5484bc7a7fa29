"""Real workers whose connections are reset, stalled and tampered with by a relay."""

import contextlib
import hashlib
import os
import random
import resource
import signal
import threading
from collections import Counter

import pytest
from groups import Member, form, local_url
from proxy import Proxy
from support import echo, eventually, hold_the_gil

import rpcfast as rpc
from rpcfast._transport import tuning
from rpcfast._transport.chunks import Cipher
from rpcfast._worker.lifecycle import current_worker
from rpcfast.futures import wait_all

RUNS = Counter()
BLOB = random.Random(0).randbytes(1 << 20) * 12


def count(key, blob=b""):
    RUNS[key] += 1
    return key, hashlib.sha1(blob).digest()


def most_runs():
    return max(RUNS.values())


def open_sealed_port():
    worker = current_worker()
    worker._control.ask(worker.transport._open_sealed_port)
    return worker.transport._port, worker.transport._sealed_port


class Relayed:
    """This process calls `far`, which it reaches only through the relays `main` and `sealed`."""

    def __init__(self, launch, stack, **options):
        url, options = local_url(), {"transport": "tcp", **options}
        self.far = Member(launch)
        own = {"bind_address": "127.0.0.1", "advertise_address": "127.0.0.2"}
        self.far.join(url, "far", **options, **own).result()
        ports = self.far("import test_reconnection as t ;; t.open_sealed_port()")
        self.main, self.sealed = [Proxy(port, ("127.0.0.2", port)) for port in ports]
        stack.callback(self.main.close)
        stack.callback(self.sealed.close)
        rpc.init_rpc("near", rpc_backend_options=rpc.Options(init_method=url, **options))
        stack.callback(rpc.shutdown, graceful=False)
        assert rpc.rpc_sync("far", echo, (1,)) == 1

    def begin_sealing(self):
        eventually(lambda: rpc.rpc_sync("far", len, (BLOB,)) and self.sealed_bytes() > len(BLOB))

    def sealed_bytes(self):
        return sum(each.forwarded for each in self.sealed.connections)


@pytest.fixture
def relayed(launch):
    with contextlib.ExitStack() as stack:
        yield lambda **options: Relayed(launch, stack, **options)


def reconnections():
    return rpc.debug_info()["reconnections"]


def check_calls(calls, blobs):
    assert wait_all(calls) == [(n, hashlib.sha1(blob).digest()) for n, blob in enumerate(blobs)]
    assert rpc.rpc_sync("far", most_runs) == 1


@pytest.mark.parametrize("encrypt", [True, False])
def test_resets_lose_and_repeat_nothing(relayed, encrypt, caplog):
    group, chance = relayed(encrypt=encrypt), random.Random(1)
    rref = rpc.remote("far", list)
    if encrypt:
        group.begin_sealing()
    blobs = [BLOB[: chance.choice([0, 10, 50_000, 3 << 20])] for _ in range(120)]
    calls = []
    for n, blob in enumerate(blobs):
        calls.append(rpc.rpc_async("far", count, (n, blob), timeout=0))
        if n % 30 == 15:
            calls[n - 10].wait()
            group.main.cut()
            group.sealed.cut()
    check_calls(calls, blobs)
    assert rref.to_here() == []
    assert reconnections() >= 1
    assert [each.message[:32] for each in caplog.records] == ["Restored the connection to 'far'"]


def test_an_outage_shorter_than_the_timeout_is_a_delay(relayed):
    group = relayed(heartbeat_timeout=5)
    with group.main.outage():
        known = len(group.main.connections)
        call = rpc.rpc_async("far", echo, (BLOB,), timeout=0)
        eventually(lambda: len(group.main.connections) > known)  # the heartbeat has failed
        assert not call.done()
    assert call.wait() == BLOB


@pytest.mark.logs_errors("has declared this worker")
def test_a_longer_outage_is_a_loss(relayed):
    with relayed(heartbeat_timeout=1).main.outage(), pytest.raises(rpc.WorkerLost, match="1 s"):
        rpc.rpc_sync("far", echo, (1,), timeout=0)


@pytest.mark.parametrize("which", ["main", "sealed"])
def test_a_silent_data_connection_is_replaced(relayed, which):
    group = relayed(heartbeat_timeout=4)
    group.begin_sealing()
    getattr(group, which).busiest().is_stalled = True
    assert rpc.rpc_sync("far", len, (BLOB,), timeout=0) == len(BLOB)
    eventually(reconnections)


@pytest.mark.logs_errors("has declared this worker")
def test_connections_that_all_stall_on_data_name_the_mtu(relayed):
    def drop_large_packets(connection, data):
        connection.is_stalled |= len(data) > 1400
        return data

    relayed(heartbeat_timeout=3).main.edit = drop_large_packets
    with pytest.raises(rpc.WorkerLost, match="MTU"):
        rpc.rpc_sync("far", len, (bytes(9000),), timeout=0)


def test_a_peer_that_holds_the_gil_outlives_a_reset(relayed):
    group = relayed(heartbeat_timeout=2)
    busy = rpc.rpc_async("far", hold_the_gil, (3,), timeout=0)
    later = rpc.rpc_async("far", len, (BLOB,), timeout=0)
    group.main.cut()
    assert wait_all([busy, later]) == [0, len(BLOB)]


def tamper(how, place):
    """An edit that strikes once, `place` bytes from now."""
    state = {"left": place}

    def edit(connection, data):
        if state["left"] <= 0 or connection.forwarded < 1000:
            return data
        state["left"] -= len(data)
        if state["left"] > 0:
            return data
        middle = len(data) // 2
        return {
            "altered": data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :],
            "replayed": data + data,
            "reordered": data[middle:] + data[:middle],
        }[how]

    return edit


@pytest.mark.parametrize("which", ["main", "sealed"])
def test_tampered_bytes_never_reach_a_handler(relayed, which):
    group = relayed(heartbeat_timeout=4)
    blob = BLOB if which == "sealed" else BLOB[:100_000]
    if which == "sealed":
        group.begin_sealing()
    calls = []
    for how in "altered", "replayed", "reordered":
        before, getattr(group, which).edit = reconnections(), tamper(how, len(blob) // 2)
        for _ in range(2):
            calls.append(rpc.rpc_async("far", count, (len(calls), blob), timeout=0))
        wait_all(calls)
        while reconnections() == before:  # bytes added at the end show only with the next ones
            assert rpc.rpc_sync("far", echo, (1,)) == 1
    check_calls(calls, [blob] * 6)


class WholeChunks:
    """Cuts a sealed connection's bytes into ZeroMQ's long frames, and passes on `edit(frames)`."""

    def __init__(self, connection, edit):
        self.connection, self.edit, self.data, self.is_done = connection, edit, b"", False

    def __call__(self, connection, data):
        if connection is not self.connection or self.is_done:
            return data
        self.data += data
        rest, frames = self.data, []
        while len(rest) >= 9 and len(rest) >= (size := 9 + int.from_bytes(rest[1:9])):
            frames.append(rest[:size])
            rest = rest[size:]
        self.is_done = len(frames) >= 2
        return b"".join([*self.edit(frames), rest]) if self.is_done else b""


@pytest.mark.parametrize("edit", [reversed, lambda frames: frames * 2], ids=["swapped", "replayed"])
def test_whole_sealed_chunks_out_of_place_are_not_accepted(relayed, edit):
    group = relayed()
    group.begin_sealing()
    group.sealed.edit = chunks = WholeChunks(group.sealed.busiest(), edit)
    blob = random.Random(2).randbytes(6 << 20)
    check_calls([rpc.rpc_async("far", count, (0, blob))], [blob])
    assert chunks.is_done


def test_sealed_chunks_are_encrypted_and_may_span_many_arrays(relayed):
    numpy = pytest.importorskip("numpy")
    group, seen = relayed(), []
    group.begin_sealing()
    group.sealed.edit = lambda _, data: seen.append(data) or data
    arrays = [numpy.frombuffer(b"plain-words" * (n * 997), numpy.uint8) for n in range(40)]
    assert all(map(numpy.array_equal, rpc.rpc_sync("far", echo, (arrays,)), arrays))
    assert sum(map(len, seen)) > 8e6
    assert b"plain-words" not in b"".join(seen)


def test_the_key_is_renewed_as_a_transfer_goes_on(relayed, monkeypatch):
    group = relayed()
    group.far("rpc._transport.tuning.CHUNKS_PER_KEY = 3 ;; 0")
    monkeypatch.setattr(tuning, "CHUNKS_PER_KEY", 3)
    group.begin_sealing()
    call = rpc.rpc_async("far", count, (0, BLOB))
    group.sealed.cut()  # so that chunks under an earlier key are sent again
    check_calls([call], [BLOB])
    cipher = Cipher(bytes(32))
    keys = [cipher.for_chunk(bytes([number, *[0] * 11])) for number in range(7)]
    assert len({key.encrypt(bytes(12), b"same", b"") for key in keys}) == 3


def test_large_transfers_go_on_if_the_sealed_port_cannot_be_reached(relayed, caplog):
    caplog.set_level("INFO", "rpcfast")
    relayed().sealed.close()
    eventually(lambda: rpc.rpc_sync("far", echo, (BLOB,)) == BLOB and "main port" in caplog.text)
    assert rpc.rpc_sync("far", echo, (BLOB,)) == BLOB


def test_another_incarnation_at_the_address_is_proof(launch):
    url, port = local_url(), int(local_url().rpartition(":")[2])
    options = {"transport": "tcp", "heartbeat_timeout": 600}
    first, second, third = (Member(launch) for _ in range(3))
    first.join(url, "w0", **options).result()
    second.join(url, "w1", port_range=(port, port), **options).result()
    first.reaches("w1", second)
    first.process.signal(signal.SIGSTOP)  # so that it never finds the port closed
    second.kill()
    third.join(local_url(), "stranger", port_range=(port, port), **options).result()
    first.process.signal(signal.SIGCONT)
    assert "another process" in first.begin("rpc.rpc_sync('w1', abs, (1,))").error()


def call_with_no_descriptor_to_spare():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    taken = []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.open(os.devnull, os.O_RDONLY))
    call = rpc.rpc_async("w4", abs, (-1,), timeout=0)
    threading.Event().wait(0.2)  # libzmq tries to connect, and says nothing
    for descriptor in taken:
        os.close(descriptor)
    return call.wait()


@pytest.mark.unsanitized
@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_first_call_with_no_descriptor_to_spare_is_only_late(launch, transport):
    members = form([Member(launch) for _ in range(5)], local_url(), transport=transport)
    # It is connected already to the coordinator, and to the two that it watches.
    assert members[1]("import test_reconnection as t ;; t.call_with_no_descriptor_to_spare()") == 1
