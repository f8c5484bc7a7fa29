"""`share`, and the objects of multiprocessing in calls."""

import gc
import multiprocessing
import os
import socket
from contextlib import suppress

import numpy as np
import pytest
from support import echo, eventually

import rpcfast as rpc
from rpcfast._rpc.agent import current_agent
from rpcfast._share.plugin import SharePlugin

needs_memfd = pytest.mark.skipif(
    not hasattr(os, "memfd_create"), reason="on this Python a shared file has no name to count by"
)


def shared_files():
    """The inodes of the shared files that this process has open."""
    gc.collect()
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            if "rpcfast-share" in os.readlink(f"/proc/self/fd/{name}"):
                found.add(os.stat(f"/proc/self/fd/{name}").st_ino)
    return found


def look(array):
    return array.tolist(), array.flags.writeable, shared_files()


def claim_host(name):
    (plugin,) = (each for each in current_agent().plugins.values() if type(each) is SharePlugin)
    earlier, plugin._host = plugin._host, name
    return earlier


@pytest.fixture
def far(workers):
    """Both workers take themselves to be on one other host."""
    hosts = [rpc.rpc_sync(worker, claim_host, ("far",)) for worker in workers]
    yield workers
    for worker, host in zip(workers, hosts, strict=True):
        rpc.rpc_sync(worker, claim_host, (host,))


GRID = np.arange(24.0).reshape(4, 6)


@pytest.mark.parametrize(
    "array",
    [
        pytest.param(GRID, id="plain"),
        pytest.param(GRID.T, id="fortran"),
        pytest.param(GRID[::-2, 1:], id="strided"),
        pytest.param(np.array(3), id="scalar"),
        pytest.param(np.arange(3).astype("M8[s]"), id="dates"),
        pytest.param(np.rec.array([(1, "a")], "i4,U2"), id="records"),
        pytest.param(np.ma.masked_less(GRID, 3), id="masked"),
    ],
)
def test_a_shared_array_is_equal_and_read_only_everywhere(workers, array):
    shared = rpc.share(array)
    for each in shared, rpc.rpc_sync(1, echo, (shared,)):
        assert (type(each), each.dtype, each.tolist()) == (type(array), array.dtype, array.tolist())
        assert np.shares_memory(each, shared)
        with pytest.raises(ValueError, match="WRITEABLE"):
            each.flags.writeable = True


def test_the_rest_of_a_value_is_copied_and_keeps_its_shape():
    value = {"a": GRID, "again": GRID, "call": lambda: 1, "odd": [np.empty(0), np.array([None])]}
    shared = rpc.share(value)
    assert shared["a"] is shared["again"]
    assert shared["call"] is value["call"]
    assert [each.tolist() for each in shared["odd"]] == [[], [None]]
    assert GRID.flags.writeable
    assert np.shares_memory(rpc.share(shared)["a"], shared["a"])


def test_a_data_frame_is_shared_by_its_columns(workers):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"n": range(5), "word": list("abcde")})
    shared = rpc.share(frame)
    back = rpc.rpc_sync(1, echo, (shared,))
    assert back.equals(frame)
    assert np.shares_memory(back["n"].to_numpy(), shared["n"].to_numpy())


@pytest.mark.needs_shared_memory
@needs_memfd
def test_slices_use_the_one_file_and_it_goes_with_the_last_use(workers):
    shared = rpc.share(GRID)
    (file,) = shared_files()
    assert rpc.rpc_sync(1, look, (shared[::-1, 2],)) == (GRID[::-1, 2].tolist(), False, {file})
    assert rpc.rpc_sync(1, shared_files) == {file}
    kept = rpc.remote(2, echo, (shared[1],))
    del shared
    eventually(lambda: not shared_files() and not rpc.rpc_sync(1, shared_files))
    assert kept.to_here().tolist() == GRID[1].tolist()
    del kept
    eventually(lambda: not shared_files() and not rpc.rpc_sync(2, shared_files))


@pytest.mark.needs_shared_memory
@needs_memfd
def test_another_host_gets_one_copy_for_all_its_workers_and_calls(far):
    shared = rpc.share(np.arange(2_500_000.0))  # more than one piece
    calls = [rpc.rpc_async(worker, look, (shared[-2:],)) for worker in far * 3]
    found = rpc.futures.wait_all(calls)
    assert all(values == [2_499_998, 2_499_999] for values, _, _ in found)
    (copy,) = set.union(*(rpc.rpc_sync(worker, shared_files) for worker in far))
    assert copy not in shared_files()
    del shared
    eventually(lambda: not any(rpc.rpc_sync(worker, shared_files) for worker in far))


def test_a_worker_may_share_its_result(workers):
    assert rpc.rpc_sync(1, rpc.share, (GRID,)).tolist() == GRID.tolist()
    eventually(lambda: not shared_files() and not rpc.rpc_sync(1, shared_files))


def add_in_place(tensor):
    return tensor.add_(1).tolist()


def test_a_shared_tensor_keeps_writes_to_itself_and_then_cannot_be_sent(workers):
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(3, 2)
    shared = rpc.share({"layer": layer, "steps": torch.arange(6).view(2, 3).T})
    back = rpc.rpc_sync(1, echo, (shared,))
    assert torch.equal(back["layer"](torch.ones(3)), layer(torch.ones(3)))
    assert back["layer"].weight.requires_grad
    assert [rpc.rpc_sync(1, add_in_place, (shared["steps"][1],)) for _ in "12"] == [[2, 5]] * 2
    assert shared["steps"].tolist() == [[0, 3], [1, 4], [2, 5]]
    shared["steps"].numpy()[0] = 9  # which torch itself does not notice
    with pytest.raises(rpc.RpcError, match="changed in place"):
        rpc.rpc_sync(1, echo, (shared,))


def use(things):
    things["pipe"].send("by pipe")
    things["socket"].sendall(b"by socket")
    things["socket"].close()
    things["queue"].put("by queue")
    with things["number"].get_lock():
        things["number"].value += 1


def test_what_multiprocessing_shares_travels_on_this_host(workers):
    spawn = multiprocessing.get_context("spawn")
    (ours, theirs), (near, other) = spawn.Pipe(), socket.socketpair()
    queue, number = spawn.SimpleQueue(), spawn.Value("i", 1)
    with ours, near:
        with theirs, other:
            things = {"pipe": theirs, "socket": other, "queue": queue, "number": number}
            rpc.rpc_sync(1, use, (things,))
        found = ours.recv(), near.recv(99), queue.get(), number.value
        assert found == ("by pipe", b"by socket", "by queue", 2)
        assert ours.poll(20)  # nobody has kept a duplicate of the other end
        with pytest.raises(EOFError):
            ours.recv()


@pytest.mark.parametrize("make", ["Pipe", "Lock"])
def test_it_is_refused_on_another_host(far, make):
    with pytest.raises(rpc.RpcError, match="on one host"):
        rpc.rpc_sync(1, id, (getattr(multiprocessing.get_context("spawn"), make)(),))
