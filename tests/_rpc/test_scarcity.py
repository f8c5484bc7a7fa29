"""The limit on handlers, the flow window and the control thread, when handlers misbehave."""

import asyncio
import gc
import threading
import time
from functools import partial

import pytest
from support import PATIENCE, echo, eventually

import rpcfast as rpc
from rpcfast._rpc.agent import current_agent
from rpcfast.futures import wait_all

LOCK = threading.Lock()
RUNNING = set()


@pytest.fixture(scope="module")
def worker(base_options):
    options = rpc.Options(**base_options, num_worker_threads=2, max_pending_bytes=1 << 20)
    with rpc.LocalCluster(1, options) as started:
        yield started[0]


def work_after_a_nested_call():
    rpc.rpc_sync(0, asyncio.sleep, (0.05,))
    RUNNING.add(threading.get_ident())
    count = len(RUNNING)
    time.sleep(0.005)
    RUNNING.remove(threading.get_ident())
    return count


def test_handlers_that_resume_keep_to_the_limit(worker):
    assert max(wait_all([rpc.rpc_async(worker, work_after_a_nested_call) for _ in range(40)])) <= 2


def nested_call_under_a_lock():
    with LOCK:
        return rpc.rpc_sync(0, asyncio.sleep, (0.01, "done"))


def test_a_resuming_handler_goes_on_when_the_running_ones_want_its_lock(worker):
    calls = [rpc.rpc_async(worker, nested_call_under_a_lock) for _ in range(4)]
    assert wait_all(calls) == ["done"] * 4


async def never_end(_blob):
    await asyncio.sleep(1000)


def test_timed_out_calls_that_never_end_give_back_the_window(worker):
    blob = bytes(600_000)
    stuck = [rpc.rpc_async(worker, never_end, (blob,), None, 0.2) for _ in "abc"]
    assert all(isinstance(call.exception(), rpc.CallTimeout) for call in stuck)
    for _ in range(2):
        with pytest.raises(rpc.CallTimeout):
            rpc.rpc_sync(worker, never_end, (blob,), timeout=0.1)
    assert rpc.rpc_sync(worker, len, (blob,), timeout=PATIENCE) == len(blob)


class Finalized:
    def __init__(self, threads):
        self.threads = threads

    async def nap(self):
        await asyncio.sleep(0.05)

    def __del__(self):
        self.threads.append(threading.current_thread().name)


def test_the_control_thread_never_collects_cycles(worker):
    threads = []

    def make_garbage():
        cycle = [Finalized(threads)]
        cycle.append(cycle)
        del cycle
        assert gc.get_threshold() == thresholds and gc.isenabled()
        return len([[] for _ in range(20_000)])

    thresholds = gc.get_threshold()
    for _ in range(5):
        current_agent().control.ask(make_garbage)
    eventually(lambda: gc.collect() >= 0 and len(threads) == 5)
    assert "rpcfast-control" not in threads


def test_a_collection_on_the_control_thread_keeps_nothing_alive_afterwards(worker):
    threads = []
    young = Finalized(threads)
    current_agent().control.ask(gc.collect, 1)
    del young
    eventually(lambda: threads)


def test_shutdown_leaves_the_collector_as_it_was(launch):
    program = """
        import gc, rpcfast as rpc

        if __name__ == "__main__":
            before = gc.get_threshold(), gc.callbacks[:]
            with rpc.LocalCluster(1):
                rpc.remote(1, int).to_here()
            assert (gc.get_threshold(), gc.callbacks) == before
    """
    launch.script(program).finish()


def read_error(_held, future):
    future.exception()


def test_what_a_timed_out_call_holds_is_not_freed_on_the_control_thread(worker):
    threads = []
    for _ in range(10):
        call = rpc.rpc_async(worker, asyncio.sleep, (0.1,), timeout=0.01)
        call.add_done_callback(partial(read_error, Finalized(threads)))
        rpc.RRef(Finalized(threads)).rpc_async(timeout=0.01).nap().exception()
        del call
    eventually(lambda: len(threads) == 20)
    assert "rpcfast-control" not in threads and rpc.rpc_sync(worker, echo, (1,)) == 1
