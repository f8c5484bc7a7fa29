"""Each structure that threads share, used by many at once. Without the GIL they truly collide."""

import collections
import contextlib
import dataclasses
import gc
import operator
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import FREE_THREADED, event_names, eventually

import rpcfast as rpc
from rpcfast import observers
from rpcfast._core import holds_runtime_lock
from rpcfast.futures import Future, wait_all
from rpcfast.profiler import profile, record_function

THREADS = 6
free_threaded = pytest.mark.skipif(not FREE_THREADED, reason="needs free-threaded Python")
STARTED = set()
LOCK_WAS_HELD = {}


@pytest.fixture
def rounds(long):
    return 3000 if long else 150


def joined(lists):
    return [item for each in lists for item in each]


def together(work):
    """The results of `work(number)` on several threads that start at the same moment."""
    start = threading.Barrier(THREADS)

    def run(number):
        start.wait()
        return work(number)

    with ThreadPoolExecutor(THREADS) as threads:
        return list(threads.map(run, range(THREADS)))


@contextlib.contextmanager
def meanwhile(step):
    is_over = threading.Event()

    def repeat():
        while not is_over.is_set():
            step()
            time.sleep(0)

    with ThreadPoolExecutor(1) as thread:
        repeating = thread.submit(repeat)
        try:
            yield
        finally:
            is_over.set()
        repeating.result()


def test_a_future_ends_once_and_runs_each_callback_once(rounds):
    futures = [Future() for _ in range(rounds * 10)]
    seen = []

    def race(number):
        wins = 0
        for future in futures:
            future.add_done_callback(seen.append)
            with contextlib.suppress(rpc.RpcError):
                future.set_result(number)
                wins += 1
        return wins

    wins = together(race)
    assert collections.Counter(wait_all(futures)) == +collections.Counter(dict(enumerate(wins)))
    assert collections.Counter(seen) == dict.fromkeys(futures, THREADS)


@pytest.mark.parametrize("aggregate", [False, True])
def test_a_profile_has_every_scope_while_it_is_read(rounds, aggregate):
    shared = record_function("shared")

    def steps():
        with record_function("generator"):
            yield

    def record(_number):
        for _ in range(rounds * 5):
            with shared, record_function("inner"):
                pass
            list(record_function("stepped")(steps)())

    with profile(aggregate=aggregate) as prof, meanwhile(prof.key_averages):
        together(record)
    counts = {row.key: row.count for row in prof.key_averages()}
    assert counts == dict.fromkeys(
        ["shared", "inner", "generator", "stepped"], THREADS * rounds * 5
    )


def test_events_keep_their_names_while_the_profile_is_read(rounds):
    def record(number):
        for turn in range(rounds * 5):
            with record_function(name := f"{number} {turn}", name):
                pass

    with profile() as prof, meanwhile(lambda: prof._recorder.buffer.copy()):
        together(record)
    assert [event.name for event in prof.events()] == [event.args for event in prof.events()]


def test_an_open_scope_is_dropped_while_another_thread_ends_its_child(rounds):
    with profile() as prof:
        pairs = [[record_function(name).start() for name in "ab"] for _ in range(rounds * 10)]
        parents, children = map(list, zip(*pairs, strict=True))
        del pairs
        together(lambda number: [each.end() for each in children] if number else parents.clear())
    assert len(prof.events()) == len(children)


def test_a_scope_that_several_threads_end_is_recorded_once(rounds):
    with profile() as prof:
        scopes = [record_function("open").start() for _ in range(rounds * 10)]
        together(lambda number: [scope.end() for scope in scopes[:: (-1) ** number]])
    assert len(prof.events()) == len(scopes)


def test_sampling_keeps_its_rate_while_observers_come_and_go(rounds):
    sampled, total = [], THREADS * rounds * 100

    def mark(_number):
        for _ in range(rounds * 100):
            with record_function("step"):
                pass

    with (
        observers.add(sampled.append, sampling_prob=0.25, seed=1),
        meanwhile(lambda: observers.add(id, sampling_prob=0.001).remove()),
    ):
        together(mark)
    assert len(sampled) / total == pytest.approx(0.25, abs=0.02)


def test_calls_of_every_size_and_their_callbacks(workers, rounds):
    arrays = [np.arange(size) for size in (1, 100, 5000, 100_000)]

    def call(number):
        for turn in range(rounds):
            worker, array = workers[turn % 2], arrays[turn // 2 % 4]
            later = rpc.rpc_async(worker, np.add, (array, number)).then(lambda f: f.value()[-1])
            assert rpc.rpc_sync(worker, operator.add, (turn, number)) == turn + number
            assert later.wait() == array[-1] + number

    with meanwhile(lambda: rpc.rpc_async(workers[0], gc.collect, (0,)).wait()):
        together(call)


def test_calls_that_are_cancelled_or_time_out_leave_nothing(workers, rounds):
    def call(_number):
        for _ in range(rounds // 3):
            calls = [rpc.rpc_async(workers[0], abs, (-1,), timeout=each) for each in (1e-4, 0)]
            was_stopped = calls[1].cancel()
            assert isinstance(calls[0].exception(), rpc.CallTimeout | None)
            assert isinstance(calls[1].exception(), rpc.CallCancelled) == was_stopped

    together(call)
    eventually(lambda: not rpc.debug_info()["calls_out"])


@rpc.functions.one_at_a_time
class Tally:
    count = 0

    def add(self):
        before = self.count
        self.count = before + 1
        return before


def test_references_are_exact_and_all_freed(workers, rounds):
    def use(tally):
        for turn in range(rounds // 3):
            passed_on = rpc.remote(workers[0], list, ([turn],))
            assert rpc.rpc_sync(workers[1], rpc.RRef.to_here, (passed_on,)) == [turn]
            yield tally.rpc_sync().add()

    tallies = [rpc.remote(workers[0], Tally)]
    tickets = joined(together(lambda _: list(use(tallies[0]))))
    assert sorted(tickets) == list(range(len(tickets)))
    tallies.clear()
    eventually(lambda: not rpc.rpc_sync(workers[0], rpc.debug_info)["num_owner_rrefs"])


def count_to(limit):
    yield from range(limit)


def test_each_item_of_a_stream_goes_to_one_reader(workers, rounds):
    items = rpc.stream(workers[0], count_to, (rounds * 20,))
    assert sorted(joined(together(lambda _: list(items)))) == list(range(rounds * 20))


@rpc.functions.batched(max_size=4, max_wait=0.001)
def negate(numbers):
    return [-number for number in numbers]


def test_batches_and_services_answer_each_caller(workers, rounds):
    tally = rpc.start_service("tally", Tally)

    def call(number):
        for turn in range(rounds // 3):
            assert rpc.rpc_sync(workers[1], negate, (turn * 10 + number,)) == -turn * 10 - number
            yield tally.rpc_sync().add()

    tickets = joined(together(lambda number: list(call(number))))
    assert sorted(tickets) == list(range(len(tickets)))
    tally.stop()


def test_an_executor_that_threads_share(workers, rounds):
    def submit(number):
        tasks = [pool.submit(operator.mul, number, turn) for turn in range(rounds)]
        assert list(pool.map(abs, range(-rounds, 0))) == list(range(rounds, 0, -1))
        assert [task.result() for task in tasks] == [number * turn for turn in range(rounds)]

    with rpc.Executor(workers=workers) as pool:
        together(submit)


@dataclasses.dataclass
class Box:
    content: object


@pytest.mark.parametrize("wrap", [lambda each: each, Box, lambda each: [each, "x" * 5000]])
def test_a_value_that_changes_while_it_is_sent_gives_a_value_or_an_error(workers, rounds, wrap):
    rows, names = [], {}

    def change():
        for number in range(12):
            rows.append(str(number) * 3)
            names[str(number)] = [number]
        rows.clear()
        names.clear()

    def send(_number):
        arrived = 0
        for _ in range(rounds):
            with contextlib.suppress(RuntimeError, IndexError):
                arrived += bool(rpc.rpc_sync(workers[0], bool, (wrap((rows, names)),)))
        return arrived

    with meanwhile(change):
        assert sum(together(send))


def test_a_global_that_changes_while_it_is_sent(workers, rounds):
    names = {"__name__": "__main__", "ROWS": [0]}
    exec("def total(): return sum(ROWS)", names)

    def change():
        names["ROWS"].extend([0] * 50)
        del names["ROWS"][1:]

    with meanwhile(change):
        totals = together(
            lambda _: {rpc.rpc_sync(workers[0], names["total"]) for _ in range(rounds // 3)}
        )
    assert totals == [{0}] * THREADS


def test_stacks_are_sampled_while_handlers_run(workers, rounds):
    with profile(sample_stacks=True) as prof:
        together(lambda _: [rpc.rpc_sync(workers[0], sum, (range(20_000),)) for _ in range(rounds)])
    assert sum(name.startswith("rpc_sync#") for name in event_names(prof)) == THREADS * rounds


def note_lock(place):
    LOCK_WAS_HELD[place] = LOCK_WAS_HELD.get(place, False) or holds_runtime_lock()


class Witness:
    """Notes whether the lock is held wherever rpcfast runs its code."""

    def __reduce__(self):
        note_lock("pickling")
        return load_witness, ()

    def __del__(self):
        note_lock("finalizer")

    def __iter__(self):
        note_lock("iteration")
        yield self

    @property
    def method(self):
        note_lock("property")
        return lambda: note_lock("handler")

    async def items(self):
        note_lock("coroutine")
        yield self


def load_witness():
    note_lock("unpickling")
    return Witness()


@free_threaded
def test_no_code_of_the_users_runs_under_the_runtime_lock(workers):
    own = rpc.get_worker_info()
    with observers.add(lambda _: note_lock("observer")):
        rpc.rpc_async(own, list, (Witness(),)).then(lambda _: note_lock("callback")).wait()
        rpc.rpc_sync(own, operator.is_, (Witness(),) * 2)
        witness = rpc.remote(own, Witness)
        witness.rpc_sync().method()
        assert len([*witness.stream().items(), *rpc.stream(own, iter, (Witness(),))]) == 2
    places = "pickling unpickling finalizer iteration property handler coroutine observer callback"
    eventually(lambda: len(LOCK_WAS_HELD) == len(places.split()))
    assert dict.fromkeys(places.split(), False) == LOCK_WAS_HELD


def wait_for_the_other(name):
    """It computes meanwhile, and never blocks."""
    STARTED.add(name)
    while len(STARTED) < 2:
        pass
    return sys._is_gil_enabled()


@free_threaded
def test_two_handlers_compute_at_once(workers):
    calls = [rpc.rpc_async(workers[1], wait_for_the_other, (name,)) for name in "ab"]
    assert wait_all(calls) == [False, False]
