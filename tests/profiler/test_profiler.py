import asyncio
import gzip
import json
import random
import threading
import time
import tracemalloc
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from support import event_names, on_another_thread

import rpcfast.profiler
from rpcfast.errors import RpcError
from rpcfast.futures import Future, fork
from rpcfast.profiler import record_function

profile = partial(rpcfast.profiler.profile, torch_ops=False)


def mark(name="a"):
    with record_function(name):
        pass


def parents(prof):
    return {event.name: event.cpu_parent and event.cpu_parent.name for event in prof.events()}


def assert_times_add_up(prof):
    for event in prof.events():
        children = sum(child.cpu_time_total for child in event.cpu_children)
        assert event.self_cpu_time_total + children == pytest.approx(event.cpu_time_total)


def test_events_nest_and_come_in_order_of_start():
    with profile() as prof, record_function("outer", args="note"):
        mark("first")
        with pytest.raises(KeyError), record_function("second"):
            raise KeyError
    outer, first, second = prof.function_events
    assert outer.cpu_children == [first, second]
    assert (outer.args, second.error, first.count, first.node_id) == ("note", "KeyError", 1, -1)
    assert outer.time_range.elapsed_us() == pytest.approx(outer.cpu_time_total)
    assert_times_add_up(prof)


@pytest.mark.parametrize("seed", range(3))
def test_parents_are_right_across_threads_and_coroutines(seed, tmp_path):
    chance = random.Random(seed)

    async def tree(name):
        with record_function(name):
            for index in range(chance.randrange(3) if len(name) < 8 else 0):
                await asyncio.sleep(0)
                await tree(f"{name}/{index}")
            await asyncio.sleep(0)

    async def forest(thread):
        await asyncio.gather(*(tree(f"{thread}{index}") for index in range(5)))

    with profile() as prof, ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda thread: asyncio.run(forest(thread)), "abc"))
    assert len(prof.events()) > 15
    assert parents(prof) == {name: name.rpartition("/")[0] or None for name in event_names(prof)}
    assert_times_add_up(prof)

    prof.export_chrome_trace(tmp_path / "trace.json")
    lanes = defaultdict(list)
    for each in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]:
        if each["ph"] == "X":
            lanes[each["tid"]].append((each["ts"], each["ts"] + each["dur"], each["name"]))
    for slices in lanes.values():
        for start, end, name in slices:
            assert all(other.startswith(name) for at, _, other in slices if start < at < end)


def test_a_generator_is_not_charged_for_its_consumer():
    @record_function("generator")
    def produce():
        with record_function("inside"):
            for item in range(2):
                mark("step")
                yield item

    with profile() as prof, record_function("loop"):
        for _ in produce():
            with record_function("consume"):
                time.sleep(0.005)
    assert parents(prof) == {
        "loop": None,
        "generator": "loop",
        "inside": "generator",
        "step": "inside",
        "consume": "loop",
    }
    generator = prof.events()[1]
    assert generator.time_range.elapsed_us() - generator.cpu_time_total >= 10_000
    assert_times_add_up(prof)


def test_a_handle_can_leave_the_generator_that_started_it():
    @record_function("generator")
    def produce():
        yield record_function("handle").start()

    with profile() as prof, record_function("loop"):
        for handle in produce():
            handle.end()
    assert parents(prof) == {"loop": None, "generator": "loop", "handle": "generator"}
    assert_times_add_up(prof)


def test_a_span_on_a_future_is_there_when_the_future_is_done():
    future = Future()
    with profile() as prof:
        with record_function("outer"):
            with record_function("span") as scope:
                scope.end_on(future)
            mark("after")
        seen = future.then(lambda _: event_names(prof))
        on_another_thread(future.set_result, 1)
    assert seen.wait() == ["outer", "span", "after"]
    assert [event.is_async for event in prof.events()] == [False, True, False]
    assert parents(prof) == {"outer": None, "span": None, "after": "outer"}


def test_a_handle_that_is_dropped_leaves_the_nesting_whole():
    with profile() as prof, record_function("outer"):
        record_function("lost").start()
        mark("inner")
    assert parents(prof) == {"outer": None, "inner": "outer"}


def test_profiles_overlap_and_stop_from_any_thread():
    first, second = profile(), profile()
    first.start()
    mark("1")
    second.start()
    mark("2")
    on_another_thread(first.stop)
    mark("3")
    second.stop()
    second.stop()
    assert (event_names(first), event_names(second)) == (["1", "2"], ["2", "3"])


def test_all_threads_false_records_only_what_this_context_causes():
    with profile() as everything, profile(all_threads=False) as mine:
        on_another_thread(mark, "stranger")
        fork(mark, "fork").wait()
    assert (event_names(everything), event_names(mine)) == (["stranger", "fork"], ["fork"])


def test_misuse():
    with pytest.raises(RpcError, match="not been started"):
        profile().key_averages()
    with profile(aggregate=True) as prof, pytest.raises(RpcError, match="started before"):
        prof.start()
    with pytest.raises(RpcError, match="keeps no events"):
        prof.events()
    with pytest.raises(ValueError, match="sort_by must be one of"):
        prof.key_averages().table(sort_by="speed")
    for settings in {"sampling_prob": 0.5}, {"max_events": -1}, {"aggregate": 1, "with_modules": 1}:
        with pytest.raises(ValueError, match=next(iter(settings))):
            profile(**settings)


def test_the_cap_counts_and_reports_what_it_drops(caplog):
    with profile(max_events=10) as prof:
        for _ in range(25):
            mark()
    assert (len(prof.events()), prof.dropped) == (10, 15)
    assert "15 events were dropped" in prof.key_averages().table()
    assert "dropped 15" in caplog.text


def growth(prof, count):
    tracemalloc.start()
    try:
        with prof:
            for _ in range(count):
                mark()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_memory():
    growth(profile(aggregate=True), 1)
    assert growth(profile(), 50_000) <= 64 * 50_000
    assert growth(profile(aggregate=True), 50_000) < 20_000


def test_aggregate_sums_and_percentiles_agree_with_the_events():
    with profile(aggregate=True) as sums, profile() as full:
        for index in range(3000):
            with record_function("a"):
                sum(range(index % 200))
    durations = sorted(event.cpu_time_total for event in full.events())
    for (row,) in sums.key_averages(), full.key_averages():
        assert (row.key, row.count, row.max_us) == ("a", 3000, durations[-1])
        assert row.cpu_time_total == pytest.approx(sum(durations))
        assert (row.p50_us, row.p99_us) == pytest.approx((durations[1499], durations[2969]), 0.04)


def test_aggregate_estimates_from_a_sample_and_bounds_its_names():
    with profile(aggregate=True, sampling_prob=0.1, seed=1) as prof:
        for _ in range(20_000):
            mark()
    (row,) = prof.key_averages()
    assert row.count == row.samples * 10 == pytest.approx(20_000, 0.1)
    with profile(aggregate=True) as prof:
        for index in range(5000):
            mark(str(index))
    assert {row.key: row.count for row in prof.key_averages()}["(other names)"] == 5000 - 4096


def test_shapes_and_grouping_by_them():
    numpy = pytest.importorskip("numpy")
    work = record_function("work")(lambda *args, **kwargs: None)
    with profile(record_shapes=True) as prof, profile() as plain:
        for rows in 2, 2, 5:
            work(numpy.ones((rows, 3), "float32"), by=4)
    first = prof.events()[0]
    assert (first.input_shapes, first.input_dtypes) == ([[2, 3], []], ["float32", "int"])
    assert plain.events()[0].input_shapes == []
    rows = prof.key_averages(group_by_input_shape=True)
    assert [(row.input_shapes[0], row.count) for row in rows] == [([2, 3], 2), ([5, 3], 1)]
    assert "[[5, 3], []]" in rows.table()


class Part:
    @record_function("part")
    def run(self):
        mark("leaf")


class Machine:
    def __init__(self):
        self.left, self.spares = Part(), [Part()]

    @record_function("run")
    def run(self, left):
        self._impl(left)

    @record_function("impl")
    def _impl(self, left):
        (self.left if left else self.spares[0]).run()


def test_module_paths_of_plain_classes():
    with profile(with_modules=True) as prof:
        Machine().run(True)
        Machine().run(False)
    top = "TOP(Machine)::run.SELF(Machine)::_impl"
    paths = {(row.key, row.module_hierarchy) for row in prof.key_averages(group_by_module=True)}
    assert paths == {("run", "TOP(Machine)::run"), ("impl", top)} | {
        (name, f"{top}.{part}(Part)::run")
        for name in ("part", "leaf")
        for part in ("left", "spares.0")
    }


@pytest.mark.parametrize("width", [40, 80, 200])
def test_the_table_sorts_and_fits(width, monkeypatch):
    monkeypatch.setenv("COLUMNS", str(width))
    with profile() as prof:
        for name in "long" * 80 + "end", "<b>\n", "<b>\n":
            mark(name)
    lines = prof.key_averages().table(sort_by="count").splitlines()
    assert max(map(len, lines)) <= width
    assert lines[2].startswith("<b>\\n") and "end" in lines[3]
    assert "1 more rows" in prof.key_averages().table(row_limit=1)
    assert "&lt;b&gt;" in prof.key_averages()._repr_html_()


@pytest.mark.parametrize("file", ["trace.json", "trace.json.gz"])
def test_the_trace_keeps_any_name(tmp_path, file):
    odd = ['"q"', "a\\b\n\0", "数据 🙂", "\ud800", ""]
    with profile() as prof:
        for name in odd:
            mark(name)
    prof.export_chrome_trace(tmp_path / file)
    with (gzip.open if file.endswith(".gz") else open)(tmp_path / file, "rt") as opened:
        events = json.load(opened)["traceEvents"]
    assert sorted(each["name"] for each in events if each["ph"] == "X") == sorted(odd)
    assert {"name": threading.current_thread().name} in [each["args"] for each in events]


def test_a_failed_export_leaves_the_old_file(tmp_path):
    class Interrupting:
        def __str__(self):
            raise KeyboardInterrupt

    with profile() as prof, record_function("a", Interrupting()):
        pass
    (tmp_path / "trace.json").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        prof.export_chrome_trace(tmp_path / "trace.json")
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("trace.json", "old")]
    with pytest.raises(FileNotFoundError, match="missing"):
        prof.export_chrome_trace(tmp_path / "missing" / "trace.json")


@record_function("even")
def even(depth):
    return odd(depth - 1) if depth else time.sleep(0.002)


@record_function("odd")
def odd(depth):
    even(depth - 1)
    even(0)


@pytest.mark.parametrize("aggregate", [False, True])
def test_recursion_counts_no_moment_twice_in_a_total(aggregate):
    with profile(aggregate=aggregate) as prof, record_function("all"):
        even(6)
        even(2)
    rows = {row.key: row for row in prof.key_averages()}
    assert (rows["even"].count, rows["odd"].count) == (10, 4)
    inside = rows["all"].cpu_time_total - rows["all"].self_cpu_time_total
    assert rows["even"].cpu_time_total == pytest.approx(inside)
    assert 8000 <= rows["odd"].cpu_time_total < inside
    assert rows["even"].min_us <= rows["even"].cpu_time <= rows["even"].max_us
