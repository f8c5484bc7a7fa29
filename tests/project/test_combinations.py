"""Features that are tested alone elsewhere, used together."""

import asyncio
import contextlib
import os
import signal

import numpy as np
import pytest
from _transport.test_reconnection import Relayed, reconnections
from support import PATIENCE, eventually, is_set, set_event, wait_event

import rpcfast as rpc
from rpcfast.functions import batched, one_at_a_time
from rpcfast.futures import wait_all
from rpcfast.profiler import profile, record_function


def item(n):
    return np.full(300_000 if n % 20 == 0 else 3, n) if n % 2 == 0 else n


def items():
    try:
        yield from map(item, range(10**9))
    finally:
        set_event("closed")


def test_a_stream_loses_and_repeats_nothing_across_resets(launch):
    """The near end produces too, so that both items and credit pass the relay."""
    with contextlib.ExitStack() as stack:
        group = Relayed(launch, stack)
        group.far("import test_combinations as t ;; theirs = rpc.stream('near', t.items) ;; None")
        with rpc.stream("far", items, ahead=8) as ours:
            for start in range(0, 120, 40):
                group.far.begin(
                    "all(t.np.array_equal(next(theirs), t.item(n)) "
                    f"for n in range({start}, {start + 40}))"
                )
                for n in range(start, start + 40):
                    assert np.array_equal(next(ours), item(n))
                    if n % 40 == 15:
                        group.main.cut()
                        group.sealed.cut()
                assert group.far.result()
            group.main.cut()
        eventually(lambda: rpc.rpc_sync("far", is_set, ("closed",)))
        assert reconnections() >= 1


@one_at_a_time
class Model:
    @batched(2, 1000)
    def plain(self, names):
        wait_event(f"{names[0]} may end", f"{names[0]} began")
        return [(name, rpc.current_call().interrupted) for name in names]

    @batched(2, 1000)
    async def awaiting(self, names):
        set_event(f"{names[0]} began")
        while not is_set(f"{names[0]} may end"):
            await asyncio.sleep(0.005)
        return [(name, rpc.current_call().interrupted) for name in names]

    def double(self, x):
        with record_function("doubling"):
            return 2 * x


def sum_on_others(count):
    with rpc.Executor(initializer=os.getpid) as pool:
        return sum(pool.map(abs, range(count)))


def ask_for_sum(worker):
    return rpc.rpc_sync(worker, sum_on_others, (5,), timeout=PATIENCE)


class TestOnOneGroup:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def group(cls, base_options):
        with rpc.LocalCluster(2, rpc.Options(**base_options)):
            yield

    def interrupted_batch(self, method, count):
        """The calls of a running batch of two, and what lets it end."""
        name, model = f"{method}{count}", rpc.remote(1, Model)
        calls = [getattr(model.rpc_async(), method)(each) for each in (name, "other")]
        rpc.rpc_sync(1, wait_event, (f"{name} began",))
        for call in calls[:count]:
            call.interrupt()
        return model, calls, lambda: rpc.rpc_sync(1, set_event, (f"{name} may end",))

    @pytest.mark.parametrize(("method", "count"), [("plain", 1), ("plain", 2), ("awaiting", 1)])
    def test_an_interrupt_inside_a_batch_spares_the_other_items(self, method, count):
        _, calls, finish = self.interrupted_batch(method, count)
        finish()
        assert wait_all(calls) == [(f"{method}{count}", count == 2), ("other", count == 2)]

    def test_an_async_batch_is_cancelled_once_all_its_items_are_interrupted(self):
        model, calls, finish = self.interrupted_batch("awaiting", 2)
        try:
            for call in calls:
                with pytest.raises(rpc.CallCancelled):
                    call.result(PATIENCE)
            assert model.rpc_sync().double(1) == 2
        finally:
            finish()

    def test_a_task_may_call_a_handler_that_has_an_executor(self):
        """The inner Executor must not wait for worker 2, whose task is waiting for it."""
        with rpc.Executor([2]) as pool:
            assert pool.submit(ask_for_sum, 1).result() == 10

    def test_gradients_come_back_from_a_first_call_to_a_service(self):
        """Such a call is held until the instance is found, and is sent by another thread."""
        torch = pytest.importorskip("torch")
        from rpcfast import autograd

        service, weight = rpc.start_service("m", Model, on=1), torch.ones(2, requires_grad=True)
        with autograd.context() as context:
            autograd.backward(context, [service.rpc_async().double(weight).wait().sum()])
            assert autograd.get_gradients(context)[weight].tolist() == [2, 2]
        service.stop()


def test_a_service_restarts_under_a_profile(cluster):
    cluster(2)
    service = rpc.start_service("model", Model, on=1, restarts=1)
    with profile() as prof:
        assert service.rpc_async().double(1).wait() == 2
        os.kill(rpc.rpc_sync(1, os.getpid), signal.SIGKILL)
        eventually(lambda: len(rpc.get_worker_infos()) == 2)
        assert wait_all([service.rpc_async().double(n) for n in (2, 3)]) == [4, 6]
    names = [event.name for event in prof.events() if "double" in event.name]
    calls = [name for name in names if name.endswith(")")]
    assert ["worker2" in name for name in calls] == [False, True, True]
    assert sum(name.endswith(": doubling") for name in names) == 3
