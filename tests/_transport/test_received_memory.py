"""Arrays that point into a shared segment: what keeping one holds, and what a fork does to it."""

import ctypes
import os
from pathlib import Path

import pytest
from support import eventually

import rpcfast as rpc
from rpcfast.futures import wait_all

numpy = pytest.importorskip("numpy")
pytestmark = pytest.mark.needs_shared_memory
MEGABYTE = 1 << 20
KEPT = []


def arrays(value):
    return [numpy.full(MEGABYTE + 100, value + n, numpy.uint8) for n in range(24)]


def megabytes_behind(array):
    """What its segment has in memory, whether or not this process has touched it."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= array.ctypes.data < end:
            assert "memfd:rpcfast" in line
            pages = numpy.zeros((end - start) // os.sysconf("SC_PAGESIZE"), numpy.uint8)
            arguments = start, end - start, pages.ctypes.data
            assert ctypes.CDLL(None).mincore(*map(ctypes.c_size_t, arguments)) == 0
            return (pages & 1).sum() * os.sysconf("SC_PAGESIZE") / MEGABYTE
    raise AssertionError("it is not mapped")


def keep(received):
    KEPT.append(received[rpc.get_worker_info().id * 5])


def describe_kept():
    return megabytes_behind(KEPT[-1]), set(KEPT[-1].tolist())


def test_a_kept_array_holds_only_its_own_pages(workers):
    first, second = rpc.rpc_sync(1, arrays, (0,))[3:5]
    eventually(lambda: megabytes_behind(second) < 2.1)
    del first
    eventually(lambda: megabytes_behind(second) < 1.1)
    rpc.rpc_sync(1, arrays, (100,))
    assert (second == 4).all()


def test_a_broadcast_holds_only_what_its_readers_keep(workers):
    wait_all(rpc.broadcast(workers, keep, (arrays(0),)))
    eventually(lambda: rpc.rpc_sync(1, describe_kept)[0] < 2.1)
    wait_all(rpc.broadcast(workers, len, (arrays(100),)))
    assert [rpc.rpc_sync(each, describe_kept)[1] for each in workers] == [{5}, {10}]


@pytest.mark.unsanitized
def test_a_forked_child_has_a_snapshot(launch):
    script = """
        import os, numpy, rpcfast as rpc
        from test_received_memory import arrays

        with rpc.LocalCluster(1):
            received, children, (wait, go) = rpc.rpc_sync(1, arrays, (0,)), [], os.pipe()
            for round in range(2):
                children.append(os.fork())
                if not children[-1]:
                    os.read(wait, 1)
                    os._exit(int(received[0].max()) + int(received[9].min()))
                received[0] += 1
            first = received[0]
            del received
            kept = [rpc.rpc_sync(1, arrays, (100,))[0] for _ in range(8)]  # which causes trimming
            os.write(go, b"go")
            print([os.waitpid(pid, 0)[1] >> 8 for pid in children], first.min())
    """
    assert launch.script(script, env={"PYTHONWARNINGS": "ignore"}).finish() == "[9, 10] 2\n"
