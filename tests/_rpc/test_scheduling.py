"""Order, timeouts, cancellation, interruption and the pool's limits."""

import asyncio
import contextlib
import gc
import os
import signal
import sys
import threading
import time

import pytest
from support import PATIENCE, echo, eventually, out_of_band, set_event, wait_event

import rpcfast as rpc
from rpcfast._rpc.agent import current_agent
from rpcfast.functions import async_execution
from rpcfast.futures import Future, fork, wait_all

LOG = []
GATE = Future()


def note(value, seconds=0):
    LOG.append(value)
    if seconds:
        time.sleep(seconds)


async def note_async(value):
    LOG.append(value)


def read_log():
    return LOG


def stages():
    return [call["stage"] for call in out_of_band(rpc.debug_info)["calls_in"]]


class SlowToLoad:
    def __reduce__(self):
        return time.sleep, (0.01,)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_calls_from_one_thread_start_in_order(cluster, transport):
    cluster(transport=transport)
    extras = [0, 0, 0.001, 0, SlowToLoad(), 0, 0]
    calls = [rpc.rpc_async(1, note, (i, extras[i % 7] if i < 100 else 0)) for i in range(2000)]
    calls += [rpc.rpc_async(1, lambda _: note("large"), (bytes(32 << 20),))]
    calls += [rpc.rpc_async(1, note, ("small",))]
    wait_all(calls)
    wait_all([rpc.rpc_async(1, note_async, (i,)) for i in range(500)])
    assert rpc.rpc_sync(1, read_log) == [*range(2000), "large", "small", *range(500)]


def test_calls_start_in_order_however_often_the_gil_changes_hands(cluster):
    cluster()
    rpc.rpc_sync(1, sys.setswitchinterval, (1e-6,))
    wait_all([rpc.rpc_async(1, note, (i, 1e-5 * (i % 3 == 0))) for i in range(10_000)])
    assert rpc.rpc_sync(1, read_log) == list(range(10_000))


def test_blocked_handlers_do_not_hold_up_other_calls(cluster):
    cluster()
    blocked = [rpc.rpc_async(1, wait_event, ("go",)) for _ in range(15)]
    rpc.rpc_sync(1, set_event, ("go",))
    assert wait_all(blocked) == [None] * 15


@pytest.mark.logs_errors("nobody looked")
def test_no_more_handlers_run_than_there_are_permits(cluster):
    cluster(num_worker_threads=2)
    calls = [rpc.rpc_async(1, wait_event, ("never",)) for _ in range(5)]
    eventually(lambda: stages() == ["running"] * 2 + ["queued"] * 3)
    assert [call.cancel() for call in calls] == [False] * 2 + [True] * 3


def bounce(depth):
    return depth and 1 + rpc.rpc_sync(depth % 2, bounce, (depth - 1,))


def test_calls_nest_deeply_on_one_thread_each(cluster):
    cluster(num_worker_threads=1)
    assert bounce(1201) == 1201


def recurse():
    return rpc.rpc_sync(1, recurse, timeout=0)


@pytest.mark.unsanitized
@pytest.mark.timeout(600)
def test_endless_nesting_gets_a_clear_error(cluster):
    cluster()
    with pytest.raises(rpc.RpcError, match="nested too deeply"):
        recurse()
    assert rpc.rpc_sync(1, echo, (1,)) == 1


def test_callbacks_may_block(cluster):
    cluster(num_worker_threads=1)
    everyone = threading.Barrier(40)

    def meet(future):
        everyone.wait(30)
        return rpc.rpc_sync(1, set, ([future.value()],))

    calls = [rpc.rpc_async(1, after_gate, (i,)).then(meet) for i in range(40)]
    rpc.rpc_sync(1, open_gate)
    assert wait_all(calls) == [{i} for i in range(40)]


@async_execution
def after_gate(value):
    return GATE.then(lambda _: value)


def open_gate():
    GATE.set_result(None)


def test_deferred_calls_hold_no_thread(cluster):
    cluster(num_worker_threads=1)
    calls = [rpc.rpc_async(1, after_gate, (i,)) for i in range(2000)]
    assert rpc.rpc_sync(1, threading.active_count) < 20
    rpc.rpc_sync(1, open_gate)
    assert wait_all(calls) == list(range(2000))


def test_a_waiting_thread_runs_nobody_elses_code(cluster):
    cluster()
    ran_on = []
    for _ in range(200):
        call = rpc.rpc_async(1, rpc.rpc_sync, (0, threading.get_ident))
        ran_on.append(call.wait())
    gated = rpc.rpc_async(1, after_gate, (0,)).then(lambda _: threading.get_ident())
    rpc.rpc_sync(1, open_gate)
    assert threading.get_ident() not in [*ran_on, gated.wait()]


def test_many_threads_get_their_own_answers(cluster):
    cluster(2)

    def calls(seed):
        return all(rpc.rpc_sync(i % 3, echo, ({(seed, i)},)) == {(seed, i)} for i in range(300))

    assert all(wait_all([fork(calls, seed) for seed in range(16)]))


def test_timeouts_fire_with_nobody_waiting(cluster):
    cluster(rpc_timeout=0.5)
    calls = [rpc.rpc_async(1, after_gate, (0,), timeout=t) for t in (0, 600, -1, 0.01, 0.1)]
    eventually(lambda: all(call.done() for call in calls[2:]))
    for call in calls[2:]:
        with pytest.raises(TimeoutError, match="after_gate on 'worker1' gave no reply"):
            call.wait()
    rpc.rpc_sync(1, open_gate, timeout=30)
    assert wait_all(calls[:2]) == [0, 0]


def test_a_call_that_timed_out_in_the_queue_never_runs(cluster):
    cluster(num_worker_threads=1)
    blocker = rpc.rpc_async(1, wait_event, ("go",))
    eventually(lambda: stages() == ["running"])
    with pytest.raises(rpc.CallTimeout):
        rpc.rpc_sync(1, note, ("late",), timeout=0.05)
    cancelled = rpc.rpc_async(1, note, ("cancelled",))
    kept = rpc.rpc_async(1, note, ("kept",))
    assert cancelled.cancel()
    assert not blocker.cancel()
    out_of_band(set_event, "go")
    assert wait_all([blocker, kept]) == [None, None]
    assert rpc.rpc_sync(1, read_log) == ["kept"]
    with pytest.raises(rpc.CallCancelled):
        cancelled.wait()
    assert not kept.cancel()


def test_cancelling_an_asyncio_task_withdraws_its_call(cluster):
    cluster(num_worker_threads=1)
    rpc.rpc_async(1, wait_event, ("go",))

    async def impatient():
        await asyncio.wait_for(rpc.rpc_async(1, note, ("late",)), 0.05)

    with pytest.raises(TimeoutError):
        asyncio.run(impatient())
    out_of_band(set_event, "go")
    assert rpc.rpc_sync(1, read_log) == []


def interrupt_then_wait(pid):
    os.kill(pid, signal.SIGINT)
    wait_event("never")


@pytest.mark.parametrize(
    "wait",
    [
        lambda *call: rpc.rpc_sync(*call),
        lambda *call: rpc.rpc_async(*call).wait(),
        lambda *call: wait_all([rpc.rpc_async(*call)]),
        lambda *call: rpc.remote(*call).to_here(),
        lambda *call: (rpc.rpc_async(*call), rpc.barrier()),
    ],
)
@pytest.mark.logs_errors("nobody looked")
def test_ctrl_c_interrupts_any_wait(cluster, wait):
    cluster()
    with pytest.raises(KeyboardInterrupt):
        wait(1, interrupt_then_wait, (os.getpid(),))
    assert rpc.rpc_sync(1, echo, (1,)) == 1


@pytest.mark.parametrize("transport", ["auto", "tcp"])  # large values are sealed over TCP
def test_interrupts_at_random_moments_leave_the_runtime_whole(launch, transport):
    script = """
        import random, signal
        import rpcfast as rpc
        from support import echo

        class Interrupt(BaseException):
            pass

        def interrupt(*_):
            raise Interrupt

        # Written inside the `try`, Python 3.14 lets a signal at the loop's jump escape it.
        def call_for_ever(value):
            while True:
                assert rpc.rpc_sync(1, echo, (value,)) == value
                assert rpc.rpc_async(1, echo, (value,)).wait() == value

        signal.signal(signal.SIGALRM, interrupt)
        chance = random.Random(1)
        values = [1, {2}, bytes(300_000)]
        with rpc.LocalCluster(1):
            for i in range(1500):
                try:
                    signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 6e-4))
                    call_for_ever(values[i % 3])
                except Interrupt:
                    pass
        print("whole")
    """
    assert "whole" in launch.script(script, env={"RPCFAST_TRANSPORT": transport}).finish()


class InterruptsItsLoader:
    def __reduce__(self):
        return load_and_interrupt, ()


def load_and_interrupt():
    if threading.current_thread() is threading.main_thread():
        raise KeyboardInterrupt
    return "loaded"


def test_an_interrupt_while_a_reply_loads_does_not_lose_it(cluster):
    cluster()
    for _ in range(200):
        call = rpc.rpc_async(1, InterruptsItsLoader)
        with contextlib.suppress(KeyboardInterrupt):
            call.wait()
        assert call.wait(30) == "loaded"


class CallsWhenFreed:
    def __call__(self):
        pass

    def __del__(self):
        if rpc.get_worker_info().id == 0:
            LOG.append(rpc.rpc_sync(1, echo, (1,)))


def test_a_finalizer_may_make_a_call(cluster):
    cluster()
    LOG.clear()
    for _ in range(300):
        cycle = [CallsWhenFreed()]
        cycle.append(cycle)
        rpc.rpc_async(1, CallsWhenFreed()).wait()
    del cycle
    eventually(lambda: gc.collect() >= 0 and LOG == [1] * 600)


class WaitsWhenFreed:
    def __call__(self):
        wait_event("go")

    def __del__(self):
        if rpc.get_worker_info().id == 0:
            LOG.append(rpc.rpc_async(1, echo, (1,)).then(Future.value).wait(PATIENCE))


def call_and_forget():
    rpc.rpc_async(1, WaitsWhenFreed())


def time_out_beside_a_local():
    _local = WaitsWhenFreed()
    with contextlib.suppress(rpc.CallTimeout):
        rpc.rpc_sync(1, wait_event, ("go",), timeout=0.2)


@pytest.mark.parametrize("start", [call_and_forget, time_out_beside_a_local])
def test_a_finalizer_that_a_reply_sets_off_may_wait(cluster, start):
    cluster()
    LOG.clear()
    start()
    rpc.rpc_async(1, set_event, ("go",))
    eventually(lambda: LOG == [1])


def raise_cancelled():
    raise rpc.CallCancelled("a nested call was")


def test_cancel_is_false_for_a_call_that_ran(cluster):
    cluster()
    call = rpc.rpc_async(1, raise_cancelled)
    call.exception()
    assert not call.cancel()


def scheduling():
    """The policy and the cores of each thread that is still there."""
    found = set()
    for thread in map(int, os.listdir("/proc/self/task")):
        with contextlib.suppress(ProcessLookupError):
            found.add((os.sched_getscheduler(thread), frozenset(os.sched_getaffinity(thread))))
    return found


@pytest.mark.skipif(sys.platform != "linux", reason="other systems' scheduling is not touched")
def test_a_quick_exchange_leaves_every_thread_scheduled_as_before(cluster):
    before = scheduling()
    cluster()
    for number in range(3000):
        assert rpc.rpc_sync(1, echo, (number,)) == number
    eventually(lambda: scheduling() == before == rpc.rpc_sync(1, scheduling))


def keep_all_threads_on(cores):
    for thread in map(int, os.listdir("/proc/self/task")):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread, cores)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems' scheduling is not touched")
def test_a_quick_exchange_keeps_to_the_cores_that_the_user_chose(cluster):
    cluster()
    for core in sorted(os.sched_getaffinity(0))[:2]:
        rpc.rpc_sync(1, time.sleep, (0.002,))  # a pause ends any exchange
        rpc.rpc_sync(1, keep_all_threads_on, ({core},))
        for number in range(1000):
            assert rpc.rpc_sync(1, echo, (number,)) == number
        eventually(lambda core=core: rpc.rpc_sync(1, scheduling) == {(0, frozenset([core]))})


def test_a_reply_that_another_thread_reads_reaches_the_thread_that_polls_for_it(cluster):
    cluster()
    loop, done = current_agent().loop, threading.Event()

    def read_like_the_control_thread():  # which does so when a worker joins or is lost
        while not done.is_set():
            loop.drain()
            time.sleep(0)

    reader = threading.Thread(target=read_like_the_control_thread)
    reader.start()
    try:
        for number in range(1000):  # a set must be unpickled, so its reply needs a thread
            assert rpc.rpc_async(1, echo, ({number},)).wait(PATIENCE) == {number}
    finally:
        done.set()
        reader.join()
