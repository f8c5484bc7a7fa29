"""Stopping a running call, and what a handler knows of its call."""

import asyncio
import concurrent.futures
import os
import signal

import pytest
from support import echo, eventually, is_set, out_of_band, set_event, wait_event

import rpcfast as rpc
from rpcfast.futures import to_concurrent
from rpcfast.profiler import profile


@pytest.fixture(scope="module")
def workers(base_options):
    with rpc.LocalCluster(3, rpc.Options(**base_options, num_worker_threads=1)) as started:
        yield started


def wait_until_set(name, to=1):
    eventually(lambda: out_of_band(is_set, name, to=to))


async def nap(name):
    set_event(name)
    try:
        await asyncio.sleep(1000)
    finally:
        await asyncio.sleep(0.01)
        set_event(f"{name} ended")


async def relay(name):
    await rpc.rpc_async(2, nap, (name,))


def work(name):
    call = rpc.current_call()
    set_event(name)
    eventually(lambda: call.interrupted)
    set_event(f"{name} ended")
    return call.caller.name


def test_a_coroutine_is_cancelled_once_and_cleans_up_before_the_future_ends(workers):
    with profile() as prof:
        call = rpc.rpc_async(1, nap, ("nap",))
        wait_until_set("nap")
        assert not call.cancel()
        call.interrupt()
        call.interrupt()
        assert isinstance(call.exception(), rpc.CallCancelled) and call.cancelled()
    assert rpc.rpc_sync(1, is_set, ("nap ended",))
    (event,) = [event for event in prof.events() if event.name.startswith("rpc_async#nap")]
    assert "CallCancelled" in event.error


def test_awaited_calls_are_interrupted_in_turn(workers):
    call = rpc.rpc_async(1, relay, ("inner",))
    wait_until_set("inner", to=2)
    call.interrupt()
    assert isinstance(call.exception(), rpc.CallCancelled)
    wait_until_set("inner ended", to=2)


def test_an_interrupt_at_any_moment_ends_the_call(workers):
    for n in range(200):
        call = rpc.rpc_async(1, asyncio.sleep, (1000,))
        for _ in range(n % 3):
            rpc.rpc_sync(2, echo, (n,))
        call.interrupt()
        assert isinstance(call.exception(30), rpc.CallCancelled)


def test_a_plain_handlers_outcome_stands_and_a_queued_call_is_cancelled(workers):
    running, queued = rpc.rpc_async(1, work, ("plain",)), rpc.rpc_async(1, set_event, ("never",))
    wait_until_set("plain")
    queued.interrupt()
    assert isinstance(queued.exception(), rpc.CallCancelled) and not running.done()
    running.interrupt()
    assert running.result() == "worker0" and not running.cancelled()
    assert not rpc.rpc_sync(1, is_set, ("never",)) and rpc.current_call() is None


def test_a_handler_sees_a_timeout_but_not_a_refused_cancel(workers):
    def interrupted_by_now():
        wait_event("look", announce="looking")
        return rpc.current_call().interrupted

    call = rpc.rpc_async(1, interrupted_by_now)
    wait_until_set("looking")
    assert not call.cancel()
    out_of_band(set_event, "look")
    assert call.result() is False
    with pytest.raises(rpc.CallTimeout):
        rpc.rpc_sync(1, work, ("late",), timeout=0.3)
    wait_until_set("late ended")


@pytest.mark.parametrize("call", [rpc.rpc_sync, lambda *a, **k: rpc.rpc_async(*a, **k).wait()])
def test_a_timeout_says_whether_the_call_had_started(workers, call):
    def message(*args):
        with pytest.raises(rpc.CallTimeout) as caught:
            call(1, *args, timeout=0.05)
        return str(caught.value)

    # On a busy host the callee's answer can be too late, and the message then says neither.
    eventually(lambda: "It had started" in message(work, ("timed",)))
    busy = rpc.rpc_async(1, work, (f"busy {call}",))
    wait_until_set(f"busy {call}")
    eventually(lambda: "It had not started" in message(echo, (1,)))
    busy.interrupt()
    busy.wait()


def test_the_standard_library_waits_for_calls(workers):
    async def in_asyncio():
        quick, slow = rpc.rpc_async(1, echo, (1,)), rpc.rpc_async(1, nap, ("wait",))
        done, pending = await asyncio.wait([quick, slow], return_when=asyncio.FIRST_COMPLETED)
        assert (done, pending) == ({quick}, {slow})
        slow.interrupt()
        assert await asyncio.wait([slow]) == ({slow}, set())
        return await asyncio.wrap_future(to_concurrent(rpc.rpc_async(1, echo, (2,))))

    assert asyncio.run(in_asyncio()) == 2
    slow, failing = rpc.rpc_async(1, nap, ("standard",)), rpc.rpc_async(1, int, ("x",))
    first_error = concurrent.futures.FIRST_EXCEPTION
    assert concurrent.futures.wait([slow, failing], 30, first_error) == ({failing}, {slow})
    assert to_concurrent(slow).cancel()
    assert list(concurrent.futures.as_completed([slow], 30)) == [slow] and slow.cancelled()


def test_a_handler_sees_that_its_caller_is_lost(workers):
    pid = rpc.rpc_sync(3, os.getpid)
    outer = rpc.rpc_async(3, rpc.rpc_sync, (1, work, ("orphan",)))
    wait_until_set("orphan")
    os.kill(pid, signal.SIGKILL)
    wait_until_set("orphan ended")
    assert outer.exception().worker == "worker3"
