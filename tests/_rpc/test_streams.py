"""Streams: order, back-pressure, and every way in which one ends."""

import asyncio
import contextvars
import re
import threading
import time

import numpy as np
import pytest
from cases import check, names_in
from support import TESTS, echo, eventually, is_set, set_event, wait_event

import rpcfast as rpc
from rpcfast.futures import fork, wait_all
from rpcfast.profiler import profile, record_function

MADE = {}
VARIABLE = contextvars.ContextVar("variable", default="unset")


@pytest.fixture(scope="module")
def worker(base_options):
    with rpc.LocalCluster(1, rpc.Options(**base_options, num_worker_threads=2)) as started:
        yield started[0]


def give(items, error=None):
    yield from items
    if error:
        raise error


async def give_async(items, error=None):
    for item in items:
        yield item
    if error:
        raise error


def endless(name):
    try:
        while True:
            MADE[name] = MADE.get(name, 0) + 1
            yield MADE[name]
    finally:
        set_event(name)


async def endless_async(name):
    try:
        while True:
            MADE[name] = MADE.get(name, 0) + 1
            yield MADE[name]
    finally:
        await asyncio.sleep(0)
        set_event(name)


def made(name):
    return MADE.get(name)


def stages():
    return [call["stage"] for call in rpc.debug_info()["calls_in"] if call["function"] != "stages"]


def owned():
    return rpc.debug_info()["num_owner_rrefs"]


both_finite = pytest.mark.parametrize("source", [give, give_async])
both_endless = pytest.mark.parametrize("source", [endless, endless_async])


@both_finite
@pytest.mark.parametrize("ahead", [1, 2, 16, 1000])
def test_items_of_every_kind_come_in_order_and_then_the_error(worker, source, ahead):
    kinds = [1, "a", None, (1, 2), (b"x",), [1.5], {"k": 1}, 1 << 80, "x" * 5000, bytes(200_000)]
    items, got = [*kinds, range(3), "\ud800", *range(200)] * 2, []
    with pytest.raises(KeyError, match="dry"):
        got.extend(rpc.stream(worker, source, (items, KeyError("dry")), ahead=ahead))
    assert got == items


def test_an_item_is_captured_when_it_is_yielded(worker):
    def reuse():
        row, array = [0], np.zeros(300_000)
        for n in range(5):
            row[0] = array[:] = n
            yield row
            yield array

    assert [item[-1] for item in rpc.stream(worker, reuse)] == [n // 2 for n in range(10)]


def test_rrefs_among_the_items_are_freed_whether_or_not_they_are_read(worker):
    with rpc.stream(worker, lambda: (rpc.RRef([n]) for n in range(100))) as refs:
        assert [next(refs).to_here() for _ in range(3)] == [[0], [1], [2]]
    eventually(lambda: rpc.rpc_sync(worker, owned) == 0)


@both_endless
def test_waiting_streams_keep_to_their_credit_and_hold_up_no_handler(worker, source):
    names = [f"credit {source.__name__} {n}" for n in range(20)]
    streams = [rpc.stream(worker, source, (name,), ahead=4) for name in names]
    eventually(lambda: rpc.rpc_sync(worker, stages) == ["waiting for its reader"] * 20)
    assert [rpc.rpc_sync(worker, made, (name,)) for name in names] == [4] * 20
    assert [next(streams[0]) for _ in range(50)] == list(range(1, 51))
    assert rpc.rpc_sync(worker, made, (names[0],)) <= 54
    del streams
    eventually(lambda: all(rpc.rpc_sync(worker, is_set, (name,)) for name in names))


@both_endless
def test_closing_runs_the_generators_finally(worker, source):
    with rpc.stream(worker, source, (source.__name__,)) as items:
        assert next(items) == 1
    assert list(items) == [] and "closed" in repr(items)
    eventually(lambda: rpc.rpc_sync(worker, is_set, (source.__name__,)))


def test_quick_items_do_not_wait_for_a_slow_one_and_a_timeout_loses_nothing(worker):
    def stall():
        yield from range(5)
        wait_event("unstall")
        yield 5

    items, got = rpc.stream(worker, stall, timeout=0.05), []
    while len(got) < 5:
        with pytest.raises(rpc.CallTimeout, match="gave no item"):
            got.extend(items)
    rpc.rpc_sync(worker, set_event, ("unstall",))
    eventually(lambda: rpc.rpc_sync(worker, stages) == [])
    assert got + list(items) == list(range(6))


def test_threads_and_tasks_share_a_stream_without_loss(worker):
    items = rpc.stream(worker, give, (range(3000),))

    async def read():
        return [item async for item in items]

    readers = [fork(list, items), fork(list, items), fork(asyncio.run, read())]
    assert sorted(item for part in wait_all(readers) for item in part) == list(range(3000))


def test_a_plain_generator_takes_each_step_and_closes_on_one_thread(worker):
    def locked():
        with threading.RLock():
            while True:
                yield threading.get_ident()

    with rpc.stream(worker, locked, ahead=1) as items:
        home = next(items)
        for _ in range(50):
            assert rpc.rpc_sync(worker, threading.get_ident) != home == next(items)
    eventually(lambda: rpc.rpc_sync(worker, stages) == [])


def scoped():
    token = VARIABLE.set("set")
    for _ in range(4):
        yield VARIABLE.get(), rpc.current_call().caller.name
    VARIABLE.reset(token)
    yield VARIABLE.get()


def test_a_generator_keeps_its_context_between_steps(worker):
    assert list(rpc.stream(worker, scoped, ahead=1)) == [("set", "worker0")] * 4 + ["unset"]


def test_a_generators_no_grad_stays_its_own(worker):
    torch = pytest.importorskip("torch")

    def generate():
        with torch.no_grad():
            for n in range(4):
                yield torch.tensor([n]), torch.is_grad_enabled()

    for n, (tensor, records) in enumerate(rpc.stream(worker, generate, ahead=1)):
        assert tensor.item() == n and not records
        assert rpc.rpc_sync(worker, torch.is_grad_enabled)


@rpc.functions.one_at_a_time
class Serial:
    def __init__(self):
        self.thread, self.inside = threading.get_ident(), 0

    def step(self):
        self.inside += 1
        time.sleep(0.001)
        self.inside -= 1
        return self.inside == 0 and threading.get_ident() == self.thread

    def steps(self, count):
        for _ in range(count):
            yield self.step()

    async def steps_async(self, count):
        for _ in range(count):
            self.inside += 1
            await asyncio.sleep(0.001)
            self.inside -= 1
            yield self.inside == 0


def test_each_step_takes_its_turn_on_a_one_at_a_time_object(worker):
    serial = rpc.remote(worker, Serial)
    streams = [serial.stream(ahead=2).steps(20), serial.stream(ahead=2).steps_async(20)]
    assert serial.rpc_sync().step()  # while both are open
    calls = [serial.rpc_async().step() for _ in range(20)]
    assert wait_all([fork(list, items) for items in streams]) == [[True] * 20] * 2
    assert all(wait_all(calls))


def test_a_stray_stop_iteration_is_an_error_and_not_the_end(worker):
    class Unloadable:
        def __reduce__(self):
            return next, (iter([]),)

    def stops_async():
        yield 1
        raise StopAsyncIteration

    async def read(source):
        return [item async for item in rpc.stream(worker, source)]

    for source in lambda: next(iter([])), lambda: iter([1, Unloadable(), 3]):
        with pytest.raises(RuntimeError, match="raised StopIteration"):
            list(rpc.stream(worker, source))
    with pytest.raises(RuntimeError, match="raised StopAsyncIteration"):
        asyncio.run(read(stops_async))


def test_mistakes_are_named(worker):
    for source in give, give_async:
        with pytest.raises(TypeError, match=r"rpcfast\.stream"):
            rpc.rpc_sync(worker, source, ([1],))
    with pytest.raises(TypeError, match="needs a generator, but echo returned int"):
        next(rpc.stream(worker, echo, (1,)))
    with pytest.raises(ValueError, match="ahead"):
        rpc.stream(worker, give, ahead=0)
    with pytest.raises(TypeError, match="ahead"):
        rpc.stream(worker, give, ahead=1.5)
    with pytest.raises(TypeError, match="callable"):
        rpc.stream(worker, give([1]))
    with pytest.raises(AttributeError, match="missing"):
        next(rpc.remote(worker, list).stream().missing())
    items = rpc.stream(worker, lambda: iter([1, threading.Lock()]))
    assert next(items) == 1
    with pytest.raises(TypeError, match="lock"):
        next(items)
    with pytest.raises(rpc.RpcError, match="cannot be pickled"):
        rpc.rpc_sync(worker, echo, (items,))


def test_the_profile_has_the_stream_and_each_of_its_steps(worker):
    def tokens():
        with record_function("all tokens"):
            for n in range(6):
                with record_function("token"):
                    pass
                yield n

    with profile() as prof:
        assert len(list(rpc.stream(worker, tokens, ahead=1))) == 6
    names = [event.name for event in prof.events()]
    assert all(name.startswith("stream#") for name in names)
    assert sum(name.endswith(": token") for name in names) == 6
    assert sum(name.endswith(": all tokens") for name in names) == 1


ENDINGS = """
    import os, pytest, rpcfast as rpc
    from cases import cases_in, report
    from support import eventually, is_set
    from test_streams import endless, endless_async

    def read_a_little():
        global kept
        kept = [rpc.stream(1, each, (each.__name__,)) for each in (endless, endless_async)]
        return [next(each) for each in kept]

    def case_a_lost_producer_fails_its_reader():
        doomed = rpc.stream(2, endless, ("doomed",), ahead=4)
        assert next(doomed) == 1
        os.kill(cluster.pid(2), 9)
        with pytest.raises(rpc.WorkerLost) as caught:
            list(doomed)
        assert caught.value.worker == "worker2"

    def case_a_lost_reader_closes_its_generators():
        for name in "endless", "endless_async":
            eventually(lambda: rpc.rpc_sync(1, is_set, (name,)))

    def case_shutdown_closes_open_streams_and_does_not_wait():
        left = [rpc.stream(1, each, ("left",)) for each in (endless, endless_async)]
        own = [rpc.stream(0, each, (each.__name__,)) for each in (endless, endless_async)]
        assert all([next(each) > 0 for each in left + own])
        cluster.close()
        assert is_set("endless") and is_set("endless_async")
        with pytest.raises(rpc.RpcError):
            list(left[0])

    if __name__ == "__main__":
        cluster = rpc.LocalCluster(2)
        cluster.start()
        rpc.rpc_sync(2, read_a_little)
        report(*cases_in(globals()))
"""


@pytest.fixture(scope="module")
def endings(launch_once):
    return launch_once.script(ENDINGS).finish()


@pytest.mark.parametrize("name", names_in(ENDINGS))
def test_a_stream_ends_with_either_side(endings, name):
    check(endings, name)
    assert not re.search("^Traceback", endings, re.M)


def test_the_streamed_tokens_example(launch):
    output = launch.script(TESTS.parent / "examples" / "streamed_tokens.py").finish()
    assert "two otters slid down their muddy bank again and again until darkness came ." in output
    assert "one owl watched every field from (leaves)" in output
    assert re.search(r"stopped 'one owl' after [4-6] tokens", output) and "Traceback" not in output
    tokens, passes = map(int, re.search(r"(\d+) tokens in (\d+) passes", output).groups())
    assert passes < tokens
