import asyncio
import contextvars
import gc
import inspect
import math
import pickle
import subprocess
import sys
import threading

import cloudpickle
import pytest
from support import on_another_thread

from rpcfast import observers
from rpcfast.errors import RpcError
from rpcfast.futures import Future, fork
from rpcfast.profiler import record_function


@pytest.fixture
def watch():
    """Add an observer, and return it with the list of the records that it saw end."""
    added = []

    def add(**settings):
        ended = []
        added.append(observers.add(None, lambda record, _: ended.append(record), **settings))
        return added[-1], ended

    yield add
    for observer in added:
        observer.remove()


def mark(name="a"):
    with record_function(name):
        pass


def names(records):
    return [record.name for record in records]


@record_function("scaled", args="by two")
def scaled(value: int, *, factor: int = 2) -> int:
    """Multiply."""
    return value * factor


def test_importing_loads_nothing_heavy_and_starts_no_thread():
    code = (
        "import sys, threading, rpcfast.observers, rpcfast.ops, rpcfast.profiler\n"
        "assert not {'torch', 'numpy'} & set(sys.modules) and threading.active_count() == 1"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_state_goes_from_start_to_end_and_ends_run_in_reverse():
    log = []
    with (
        observers.add(lambda record: 1, lambda record, state: log.append(state)),
        observers.add(lambda record: 2, lambda record, state: log.append(state)),
    ):
        mark()
    mark()
    assert log == [2, 1]


def test_record_fields(watch):
    _, ended = watch()
    with pytest.raises(KeyError) as caught, record_function("a", args="x"):
        raise KeyError(1)
    (record,) = ended
    assert (record.name, record.overload, record.args, record.scope) == ("a", "", "x", "user")
    assert record.error is caught.value
    assert record.thread == threading.get_ident()
    assert 0 < record.start_ns <= record.end_ns


def test_enable_disable_remove(watch):
    observer, ended = watch()
    observer.disable()
    mark("off")
    observer.enable()
    with record_function("on"):
        observer.remove()
    observer.remove()
    mark("gone")
    assert names(ended) == ["on"]
    with pytest.raises(ValueError, match="removed"):
        observer.enable()


def test_scopes_filter(watch):
    (_, calls), (_, users) = watch(scopes=["call", "operator"]), watch(scopes="user")
    mark()
    assert (calls, names(users)) == ([], ["a"])


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"sampling_prob": 1.5}, ValueError),
        ({"sampling_prob": math.nan}, ValueError),
        ({"sampling_prob": "1"}, TypeError),
        ({"scopes": ["users"]}, ValueError),
        ({"scopes": []}, ValueError),
        ({"seed": "x"}, TypeError),
        ({"end": 3}, TypeError),
    ],
)
def test_bad_settings(settings, error):
    with pytest.raises(error, match=next(iter(settings)).replace("end", "callable")):
        observers.add(print, **settings)


def test_bad_scope_name():
    with pytest.raises(TypeError, match=r"Write @record_function\("):
        record_function(mark)


def test_each_observer_is_sampled_at_its_own_rate(watch):
    seen = {
        rate: watch(sampling_prob=rate, seed=7 + index)[1]
        for index, rate in enumerate((0.0, 0.001, 0.05, 0.5))
    }
    for _ in range(100_000):
        mark()
    for rate, ended in seen.items():
        assert abs(len(ended) - 100_000 * rate) <= 4 * math.sqrt(100_000 * rate * (1 - rate))


def test_a_seed_fixes_the_sample_whatever_other_observers_do(watch):
    def sample(disturb):
        observer, ended = watch(sampling_prob=0.02, seed=1)
        for index in range(3000):
            if disturb and index % 7 == 0:
                with observers.add(id, sampling_prob=0.5):
                    mark(str(index))
            else:
                mark(str(index))
        observer.remove()
        return names(ended)

    assert sample(False) == sample(True) != []


def test_inputs_and_outputs_only_for_an_observer_that_is_due(watch):
    _, ended = watch()
    greedy, _ = watch(needs_inputs=True, needs_outputs=True)
    watch(needs_inputs=True, sampling_prob=1e-12)
    scaled(3, factor=4)
    greedy.disable()
    scaled(3)
    full, bare = ended
    assert (full.inputs, full.keyword_inputs, full.outputs) == ((3,), {"factor": 4}, (12,))
    assert (bare.inputs, bare.outputs) == (None, None)


def test_a_record_ends_once_on_any_thread(watch):
    _, ended = watch(thread_local=True)
    scope = record_function("a").start()
    on_another_thread(scope.end)
    scope.end()
    assert names(ended) == ["a"]


def test_one_scope_object_can_nest_and_be_shared(watch):
    _, ended = watch()
    scope = record_function("a")

    def use():
        with scope, scope:
            pass

    with scope:
        on_another_thread(use)
        assert len(ended) == 2
    assert [record.thread == threading.get_ident() for record in ended] == [False, False, True]


@pytest.mark.parametrize("observed", [False, True])
def test_end_on(watch, observed):
    ended = watch(needs_outputs=True, sampling_prob=float(observed))[1]
    future = Future()
    with record_function("a") as scope:
        attached = scope.end_on(future)
        with pytest.raises(RpcError, match="only one"):
            scope.end_on(future)
    counts = attached.then(lambda _: len(ended))
    assert not ended
    on_another_thread(lambda: future.set_result(5))
    assert (attached.wait(), counts.wait()) == (5, int(observed))
    assert [record.outputs for record in ended] == [(5,)] * observed


def test_end_on_passes_the_error_of_a_fork(watch):
    _, ended = watch()
    with record_function("a") as scope:
        attached = scope._call_end_callbacks_on_future(fork(int, "x"))
    assert isinstance(attached.exception(), ValueError)
    assert ended[0].error is attached.exception()
    with pytest.raises(RpcError, match="open"):
        record_function("b").end_on(Future())


def test_local_observers_and_debug_info_follow_the_work(watch):
    def work(name):
        mark(name)
        return observers.get_debug_info()

    async def in_task():
        return await asyncio.create_task(asyncio.to_thread(work, "task"))

    _, ended = watch(thread_local=True)
    future = Future()
    with observers.debug_info("outer"):
        chained = future.then(lambda _: work("callback"))
        assert fork(work, "fork").wait() == asyncio.run(in_task()) == "outer"
        assert on_another_thread(lambda: work("stranger")) is None
    on_another_thread(lambda: future.set_result(None))
    assert (chained.wait(), observers.get_debug_info()) == ("outer", None)
    assert names(ended) == ["fork", "task", "callback"]


def test_a_local_observer_ends_with_its_last_context():
    observer = contextvars.Context().run(observers.add, id, thread_local=True)
    gc.collect()
    assert not observer.enabled


def test_paused_covers_the_block_and_what_it_starts(watch):
    _, ended = watch()
    with observers.paused():
        mark("hidden")
        fork(mark, "hidden").wait()
        on_another_thread(lambda: mark("other"))
    mark("after")
    assert names(ended) == ["other", "after"]


@pytest.mark.logs_errors("is now disabled")
@pytest.mark.parametrize("side", ["start", "end"])
def test_an_observer_that_raises_is_logged_and_disabled(watch, caplog, side):
    def broken(*_):
        raise OSError("full")

    with observers.add(**{"start": None, side: broken}) as observer:
        _, ended = watch()
        assert [scaled(1), scaled(2)] == [2, 4]
        assert not observer.enabled
    assert len(ended) == 2
    assert [type(each.exc_info[1]) for each in caplog.records] == [OSError]


def test_observers_do_not_observe_themselves():
    seen = []

    def start(record):
        seen.append(record.name)
        mark("inside")
        fork(mark, "forked").wait()

    with observers.add(start, lambda *_: mark("inside")):
        mark()
    assert seen == ["a"]


def test_changes_from_callbacks_and_threads_keep_starts_and_ends_paired():
    starts, ends = [], []

    def start(record):
        starts.append(record)
        observers.add(id).remove()

    def churn():
        for _ in range(500):
            with observers.add(start, lambda record, _: ends.append(record)) as observer:
                mark()
                observer.disable()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for future in [fork(churn) for _ in range(4)]:
            future.wait()
    finally:
        sys.setswitchinterval(interval)
    assert len(starts) == len(ends) >= 2000


def test_records_can_end_inside_the_garbage_collector():
    code = """
import contextvars, gc
from rpcfast import observers
from rpcfast.profiler import record_function

@record_function("a")
def produce():
    yield

variable, ends = contextvars.ContextVar("variable"), []
observers.add(None, lambda *_: ends.append(1))
for index in range(5000):
    gc.set_threshold(1 + index % 23)
    cycle = [produce()]
    next(cycle[0])
    cycle.append(cycle)
    del cycle
    for _ in range(5):
        variable.set(index)
gc.collect()
assert len(ends) == 5000, len(ends)
"""
    subprocess.run([sys.executable, "-X", "dev", "-c", code], check=True)


def test_the_decorator_stands_in_for_the_function(watch):
    class Box:
        @record_function("method")
        def method(self, value):
            return self, value

        @record_function("static")
        @staticmethod
        def static(value):
            return value

        @classmethod
        @record_function("class")
        def maker(cls):
            return cls

    _, ended = watch()
    box = Box()
    bound = box.method
    assert box.method(1) == bound(1) == Box.method(box, value=1) == (box, 1)
    assert (box.static(2), box.maker()) == (2, Box)
    assert names(ended) == ["method"] * 3 + ["static", "class"]
    assert str(inspect.signature(scaled)) == "(value: int, *, factor: int = 2) -> int"
    assert (scaled.__name__, scaled.__doc__) == ("scaled", "Multiply.")
    with pytest.raises(TypeError, match="value"):
        scaled()
    assert isinstance(ended[-1].error, TypeError)


def test_decorated_functions_pickle_by_name_or_by_value(watch):
    _, ended = watch()
    assert pickle.loads(pickle.dumps(scaled)) is scaled
    local = cloudpickle.loads(cloudpickle.dumps(record_function("local")(lambda x: x + 1)))
    assert (local(1), local.__name__, names(ended)) == (2, "<lambda>", ["local"])


def test_a_decorated_coroutine_lasts_until_its_result(watch):
    @record_function("co")
    async def work():
        await asyncio.sleep(0)
        assert not ended
        return 1

    _, ended = watch(needs_outputs=True)
    assert inspect.iscoroutinefunction(work)
    assert asyncio.run(cloudpickle.loads(cloudpickle.dumps(work))()) == 1
    assert ended[0].outputs == (1,)


def test_a_decorated_generator_keeps_its_protocol(watch):
    @record_function("gen")
    def work():
        try:
            got = yield 1
            yield got
        except KeyError:
            yield "caught"
        return "done"

    _, ended = watch()
    assert inspect.isgeneratorfunction(work)
    generator = work()
    assert [next(generator), generator.send(5), generator.throw(KeyError())] == [1, 5, "caught"]
    assert not ended
    with pytest.raises(StopIteration, match="done"):
        next(generator)
    abandoned = work()
    next(abandoned)
    abandoned.close()
    assert [record.error for record in ended] == [None, None]


def test_a_decorated_async_generator_keeps_its_protocol(watch):
    @record_function("gen")
    async def work():
        yield (yield 1)

    async def main():
        generator = work()
        first = [await anext(generator), await generator.asend(5)]
        await generator.aclose()
        return first + [item async for item in work()]

    _, ended = watch()
    assert inspect.isasyncgenfunction(work)
    assert asyncio.run(main()) == [1, 5, 1, None]
    assert [record.error for record in ended] == [None, None]


def test_an_abandoned_async_generator_is_closed_once(watch, caplog):
    kept = []

    @record_function("gen")
    async def work():
        try:
            yield
        finally:
            await asyncio.sleep(0)
            kept.append("closed")

    async def main():
        kept.append(work())
        await anext(kept[0])

    _, ended = watch()
    asyncio.run(main())
    assert (kept[1:], names(ended), caplog.records) == (["closed"], ["gen"], [])
