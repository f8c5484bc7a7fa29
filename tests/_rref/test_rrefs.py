import asyncio
import copy
import gc
import os
import pickle
import signal
import threading
import time
import weakref

import pytest
from support import echo, eventually, is_set, kill, out_of_band, set_event, wait_event

import rpcfast as rpc
from rpcfast._rpc.agent import current_agent
from rpcfast.functions import async_execution, one_at_a_time
from rpcfast.futures import fork, wait_all

HELD = []


class Thing:
    alive = weakref.WeakSet()

    def __init__(self, after=None):
        if after:
            wait_event(after)
        self.items = []
        self.alive.add(self)

    def add(self, item, method=None, timeout=None):
        self.items.append(item)
        return len(self.items)

    async def add_async(self, item):
        await asyncio.sleep(0)
        return self.add(item)

    @async_execution
    def add_deferred(self, item):
        return fork(self.add, item)

    def __call__(self):
        return "called"

    def __len__(self):
        return len(self.items)


@one_at_a_time
class Account:
    balance = 0

    def deposit(self):
        before = self.balance
        time.sleep(0.001)
        self.balance = before + 1

    async def deposit_async(self):
        before = self.balance
        await asyncio.sleep(0.001)
        self.balance = before + 1

    def stall(self):
        wait_event("go")
        raise ValueError("stalled")


def things(to=1):
    return out_of_band(lambda: len(Thing.alive), to=to)


def hold(rref):
    HELD.append(rref)


def use_held():
    return HELD[0].rpc_sync().add("x")


def books_are_empty():
    gc.collect()
    infos = [out_of_band(rpc.debug_info, to=each) for each in rpc.get_worker_infos()]
    return not any(i["num_owner_rrefs"] + i["num_user_rrefs"] + i["num_forks"] for i in infos)


def test_owner_and_user(cluster):
    (worker,) = cluster()
    value = [1]
    ours, theirs = rpc.RRef(value), rpc.remote(worker, list, ("ab",))
    assert ours.to_here() is ours.local_value() is value
    assert (ours.is_owner(), ours.owner_name(), ours.confirmed_by_owner()) == (
        True,
        "worker0",
        True,
    )
    assert (theirs.is_owner(), theirs.owner(), theirs.to_here()) == (False, worker, ["a", "b"])
    eventually(theirs.confirmed_by_owner)
    assert rpc.rpc_sync(1, echo, (ours,)).local_value() is value
    assert rpc.rpc_sync(1, lambda r: r.to_here() is r.local_value(), (theirs,))
    with pytest.raises(rpc.RpcError, match="only on this RRef's owner, 'worker1'"):
        theirs.local_value()
    for misuse in pickle.dumps, copy.deepcopy:
        with pytest.raises(rpc.RpcError, match="outside a call"):
            misuse(ours)

    async def both():
        return await ours, await theirs

    assert asyncio.run(both()) == (value, ["a", "b"])


@pytest.mark.parametrize("owner", [0, 1])
def test_proxies(cluster, owner):
    cluster()
    thing, count = rpc.remote(owner, Thing), iter(range(1, 100))
    for method in "add", "add_async", "add_deferred":
        assert getattr(thing.rpc_sync(), method)("x") == next(count)
        assert getattr(thing.rpc_async(), method)(item="x").wait() == next(count)
        assert getattr(thing.remote(), method)("x").to_here() == next(count)
    assert thing.rpc_sync().add("x", method=1, timeout=2) == thing.rpc_sync().__len__() == 10
    assert thing.rpc_sync()() == "called"
    add = rpc.rpc_sync(1, echo, (thing.rpc_sync().add,))  # a method of a proxy can be sent
    assert add("x") == 11
    eventually(thing.confirmed_by_owner)
    for proxy in thing.rpc_sync(), thing.remote():
        with pytest.raises(AttributeError, match="misspelt"):
            proxy.misspelt()


def test_uses_before_the_value_exists_hold_no_thread_and_keep_their_order(cluster):
    cluster(2, num_worker_threads=2)
    thing = rpc.remote(1, Thing, ("go",))
    calls = [thing.rpc_async().add(i) for i in range(300)]
    derived = thing.remote().add(300)
    third_party = rpc.rpc_async(2, lambda r: type(r.to_here()), (thing,))
    assert rpc.rpc_sync(1, threading.active_count) < 20
    assert not thing.confirmed_by_owner()
    with pytest.raises(rpc.CallTimeout):
        thing.to_here(timeout=0.02)
    rpc.rpc_sync(1, set_event, ("go",))
    assert [*wait_all(calls), derived.to_here()] == list(range(1, 302))
    assert third_party.wait() is Thing


def test_one_at_a_time(cluster):
    cluster(2)
    account = rpc.remote(1, Account)

    def deposits(account):
        proxy = account.rpc_async()
        wait_all([method() for method in [proxy.deposit, proxy.deposit_async] * 25])

    wait_all([rpc.rpc_async(rank, deposits, (account,)) for rank in range(3)])
    stalled, cancelled = account.rpc_async().stall(), account.rpc_async().deposit()
    assert rpc.rpc_sync(1, echo, ("others go on",)) == "others go on"
    assert cancelled.cancel()
    rpc.rpc_sync(1, set_event, ("go",))
    assert isinstance(stalled.exception(), ValueError)
    assert account.to_here().balance == 150


def uses(rref):
    return [
        rref.to_here,
        lambda: rref.rpc_sync().add(1),
        lambda: rref.rpc_async().add(1).wait(),
        lambda: rref.remote().add(1).to_here(),
        lambda: rpc.rpc_sync(2, rpc.RRef.to_here, (rref,)),
        lambda: rpc.rpc_sync(1, rpc.RRef.local_value, (rref,)),
    ]


def test_a_failed_creation_raises_at_every_use(cluster):
    cluster(2)
    for use in uses(rpc.remote(1, int, ("x",))) * 2:
        with pytest.raises(ValueError, match="invalid literal"):
            use()


def test_a_creation_that_timed_out_stays_failed_for_everyone(cluster):
    cluster(2)
    thing = rpc.remote(1, Thing, ("go",), timeout=0.2)
    rpc.rpc_sync(2, hold, (thing,))
    for _ in range(2):
        for use in [*uses(thing), lambda: rpc.rpc_sync(2, use_held)]:
            with pytest.raises(rpc.CallTimeout, match="Thing"):
                use()
        rpc.rpc_sync(1, set_event, ("go",))


def stall_control_thread():
    current_agent().control.post(wait_event, "control")


def test_a_creation_that_timed_out_stays_failed_if_the_news_is_late(cluster):
    cluster(2)
    rpc.rpc_sync(1, stall_control_thread)
    thing = rpc.remote(1, Thing, ("go",), timeout=0.3)
    rpc.rpc_sync(2, hold, (thing,))
    with pytest.raises(rpc.CallTimeout):
        thing.to_here()
    rpc.rpc_sync(1, set_event, ("go",))
    with pytest.raises(rpc.CallTimeout, match="Thing"):
        rpc.rpc_sync(2, use_held)
    rpc.rpc_sync(1, set_event, ("control",))


def test_the_owner_awaits_no_longer_than_the_default_timeout(cluster):
    cluster(rpc_timeout=0.1, init_timeout=60)
    thing = rpc.remote(0, Thing, ("awaited",), timeout=0)

    async def value():
        return await thing

    with pytest.raises(rpc.CallTimeout, match="await_value"):
        asyncio.run(value())
    set_event("awaited")
    assert thing.local_value() is asyncio.run(value())


def test_a_value_lives_as_long_as_any_reference(cluster):
    cluster(3)
    rpc.rpc_sync(2, lambda r: rpc.rpc_sync(3, hold, (r,)), (rpc.remote(1, Thing),))
    eventually(lambda: out_of_band(rpc.debug_info)["num_forks"] == 1)
    assert rpc.rpc_sync(3, use_held) == things() == 1
    rpc.rpc_sync(3, lambda: __import__(__name__).HELD.clear())
    eventually(lambda: things() == 0)
    eventually(books_are_empty)


def test_a_value_outlives_its_forwarder_and_not_its_holder(cluster):
    cluster(3)
    rpc.rpc_sync(2, lambda: rpc.rpc_sync(3, hold, (rpc.remote(1, Thing),)))
    rpc.rpc_sync(3, use_held)
    kill(2)
    eventually(lambda: out_of_band(rpc.debug_info)["num_forks"] == 1)
    assert rpc.rpc_sync(3, use_held) == 2
    kill(3)
    eventually(lambda: things() == 0)
    eventually(books_are_empty)


class Unloadable:
    def __reduce__(self):
        return int, ("x",)


def slow_reference():
    wait_event("reply", announce="began")
    return rpc.RRef(Thing())


def test_messages_that_come_to_nothing_leak_nothing(cluster):
    cluster(2, num_worker_threads=1, max_message_bytes=1 << 20)
    thing = rpc.remote(1, Thing)
    with pytest.raises(ValueError):
        rpc.rpc_sync(2, echo, ((Unloadable(), thing),))
    with pytest.raises(ValueError):
        rpc.rpc_sync(2, lambda r: (Unloadable(), r), (thing,))
    with pytest.raises(TypeError):
        rpc.rpc_sync(2, echo, ((thing, threading.Lock()),))
    with pytest.raises(rpc.MessageTooLarge):
        rpc.remote(2, echo, ((thing, bytes(2 << 20)),))
    while not out_of_band(is_set, "began", to=2):  # it can time out before it has begun
        with pytest.raises(rpc.CallTimeout):
            rpc.rpc_sync(2, slow_reference, timeout=0.1)
    assert rpc.rpc_async(2, hold, (thing,)).cancel()
    with pytest.raises(rpc.CallTimeout):
        rpc.remote(2, hold, (thing,), timeout=0.01).to_here()
    out_of_band(set_event, "reply", to=2)
    rpc.rpc_sync(2, int)  # the one permit for a handler is free again
    del thing
    eventually(books_are_empty)
    eventually(lambda: things(1) == things(2) == 0)


def test_use_after_the_owners_death(cluster):
    cluster(2)
    thing = rpc.remote(1, Thing)
    thing.to_here()
    kill(1)
    for use in uses(thing)[:5]:
        with pytest.raises(rpc.WorkerLost, match="worker1"):
            use()


def test_a_value_whose_creator_died_before_asking_for_it(cluster):
    cluster(2, transport="tcp")
    owner = rpc.rpc_sync(1, os.getpid)

    def create_and_die():
        os.kill(owner, signal.SIGSTOP)
        rpc.rpc_sync(0, hold, (rpc.remote(1, len, (bytes(64 << 20),)),))
        os.kill(os.getpid(), signal.SIGKILL)

    assert isinstance(rpc.rpc_async(2, create_and_die).exception(), rpc.WorkerLost)
    os.kill(owner, signal.SIGCONT)
    with pytest.raises(rpc.WorkerLost):
        HELD.pop().to_here()
    eventually(books_are_empty)


def test_use_after_shutdown_even_in_a_new_group():
    with rpc.LocalCluster(1):
        old = [rpc.remote(1, list), rpc.RRef([])]
    with rpc.LocalCluster(1):
        for rref in old:
            with pytest.raises(rpc.RpcError, match="shut down"):
                rref.to_here()
            with pytest.raises(rpc.RpcError, match="shut down"):
                rpc.rpc_sync(1, echo, (rref,))


@one_at_a_time
class Weights:
    def __init__(self):
        self.memory = bytearray(8 << 20)

    def get(self):
        return self.memory

    def step(self):
        self.memory[-1] += 1


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_turn_lasts_until_the_result_has_been_copied(cluster, transport):
    cluster(transport=transport)
    proxy = rpc.remote(1, Weights).rpc_async()
    calls = [(proxy.get(), proxy.step())[0] for _ in range(10)]
    assert [memory[-1] for memory in wait_all(calls)] == list(range(10))


async def fail_later(_rref):
    raise ValueError("later")


def test_failures_need_no_collector_to_let_values_go(cluster):
    cluster(2)
    for rank in 1, 2:
        rpc.rpc_sync(rank, gc.disable)
    thing = rpc.remote(1, Thing)
    failed = rpc.remote(2, lambda _: 1 / 0, (thing,))
    assert isinstance(failed.rpc_async().anything().exception(), ZeroDivisionError)
    assert isinstance(rpc.rpc_async(2, fail_later, (thing,)).exception(), ValueError)
    del thing
    eventually(lambda: things() == 0)


def test_interrupts_leak_no_value(launch):
    script = """
        import random, signal
        import rpcfast as rpc
        from support import echo, eventually
        from test_rrefs import Thing, books_are_empty

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        chance = random.Random(1)
        with rpc.LocalCluster(1):
            for _ in range(500):
                try:
                    signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 1e-3))
                    for _ in range(20):
                        rpc.rpc_sync(1, echo, (rpc.remote(1, Thing),))
                    signal.setitimer(signal.ITIMER_REAL, 0)
                except KeyboardInterrupt:
                    pass
            eventually(books_are_empty)
        print("nothing leaked")
    """
    assert "nothing leaked" in launch.script(script).finish(seconds=60)


def test_an_attribute_of_a_proxy_says_what_to_do(workers):
    method = rpc.remote(1, complex, (1, 2)).rpc_sync().real
    assert "rref.to_here().real" in repr(method)
    uses = bool, len, list, int, float, lambda m: m + 1, lambda m: m == 1, lambda m: f"{m:.1f}"
    for use in (*uses, lambda m: m[0], lambda m: m.shape):
        with pytest.raises((TypeError, AttributeError), match=r"remote method.*call it"):
            use(method)
    assert rpc.rpc_sync(2, rpc.remote(1, complex, (1, 2)).rpc_sync().conjugate) == 1 - 2j


def test_a_device_error_while_the_value_is_stored_is_the_rrefs_error(workers):
    from rpcfast._rref import slot

    def fail():
        raise RuntimeError("device-side assert")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(slot, "finish_device_work", fail)
        for ref in rpc.remote(0, int), rpc.RRef(1):
            for use in ref.to_here, lambda ref=ref: rpc.rpc_sync(1, ref.to_here):
                with pytest.raises(RuntimeError, match="device-side assert"):
                    use()
