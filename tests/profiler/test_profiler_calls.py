import asyncio
import json
import subprocess
import sys
import threading
import time
from functools import partial

import pytest
from cases import check, names_in
from support import event_names, eventually, set_event, wait_event

import rpcfast as rpc
import rpcfast.profiler
from rpcfast import observers, ops
from rpcfast.futures import fork, wait_all
from rpcfast.profiler import profile_group, record_function
from rpcfast.profiler._table import show_time

profile = partial(rpcfast.profiler.profile, torch_ops=False)
OP = "#remote_op: "


@pytest.fixture(scope="module", autouse=True)
def _group():
    with rpc.LocalCluster(2):
        yield


def name(mode, function, source, target):
    source, target = (rpc.get_worker_info(rank).name for rank in (source, target))
    return f"{mode}#{function}({source} -> {target})"


def mark(label="work", count=1):
    for _ in range(count):
        with record_function(label):
            pass
    return label


def fail():
    with record_function("work"):
        raise KeyError("no")


def hop(*ranks):
    mark(f"on {rpc.get_worker_info().id}")
    if ranks:
        rpc.rpc_sync(ranks[0], hop, args=ranks[1:])


@rpc.functions.async_execution
def relay():
    return rpc.rpc_async(2, mark).then(lambda _: mark("callback")).then_async(lambda _: fork(mark))


async def interleave(label):
    with record_function(label):
        await asyncio.sleep(0.01)
        await asyncio.create_task(asyncio.to_thread(mark, f"{label} task"))


@record_function("decorated")
def decorated(value):
    return value


@ops.register("calls::twice.int")
def twice(value: int):
    return 2 * value


def assert_nested(prof):
    for event in prof.events():
        if event.cpu_parent is not None:
            assert event.cpu_parent.time_range.start <= event.time_range.start
            assert event.time_range.end <= event.cpu_parent.time_range.end


def test_a_call_brings_back_its_events_before_wait_returns():
    with profile() as prof, record_function("outer"):
        rpc.rpc_async(1, mark).wait()
        call = name("rpc_async", "mark", 0, 1)
        assert event_names(prof) == [call, f"{call}{OP}work"]
        rpc.rpc_sync(2, decorated, args=(1,))
    outer, first, work, second, far = prof.events()
    assert [(each.node_id, each.is_remote) for each in (first, work, far)] == [
        (0, False),
        (1, True),
        (2, True),
    ]
    assert (first.is_async, second.is_async) == (True, False)
    assert [each.cpu_parent for each in (first, work, second, far)] == [None, first, outer, second]
    assert second.self_cpu_time_total + far.cpu_time_total == pytest.approx(second.cpu_time_total)
    assert_nested(prof)


def test_deferred_work_comes_back():
    with profile() as prof:
        rpc.rpc_sync(1, relay)
    first = name("rpc_sync", "relay", 0, 1)
    second = first + OP + name("rpc_async", "mark", 1, 2)
    assert [(each.name, each.node_id) for each in prof.events()] == [
        (first, 0),
        (second, 1),
        (f"{second}{OP}work", 2),
        (f"{first}{OP}callback", 1),
        (f"{first}{OP}work", 1),
    ]
    assert_nested(prof)


@pytest.mark.parametrize("all_threads", [True, False])
@pytest.mark.parametrize("route", [(0,), (1, 0), (1, 0, 1, 1, 2, 0)])
def test_calls_that_come_back_here_are_seen_once(route, all_threads):
    with profile(all_threads=all_threads) as prof, profile() as overlapping:
        hop(*route)
    marks = [each for each in prof.events() if each.scope == "user"]
    assert [each.node_id for each in marks] == [0, *route]
    assert [each.name.count(OP) for each in marks] == list(range(len(route) + 1))
    assert len(prof.events()) == 2 * len(route) + 1
    assert event_names(overlapping) == event_names(prof)


def test_concurrent_requests_do_not_mix():
    with profile() as prof:
        with observers.paused():
            strangers = [rpc.rpc_async(1, interleave, args=("stranger",)) for _ in range(5)]
        wait_all([rpc.rpc_async(1, interleave, args=(str(i),)) for i in range(20)] + strangers)
    calls = [each for each in prof.events() if not each.is_remote]
    caused = [[child.name.split(OP)[1] for child in call.cpu_children] for call in calls]
    assert caused == [[str(index), f"{index} task"] for index in range(20)]


def test_calls_that_fail_time_out_or_cannot_be_sent():
    with profile() as prof:
        with pytest.raises(KeyError):
            rpc.rpc_sync(1, fail)
        with pytest.raises(TimeoutError):
            rpc.rpc_sync(2, wait_event, args=("timed out",), timeout=0.02)
        with pytest.raises(TypeError):
            rpc.rpc_async(1, mark, args=(threading.Lock(),))
    rpc.rpc_sync(2, set_event, args=("timed out",))
    assert [(each.error, each.node_id) for each in prof.events()] == [
        ("KeyError", 0),
        ("KeyError", 1),
        ("CallTimeout", 0),
        ("TypeError", 0),
    ]
    assert "Errors" in prof.key_averages().table(width=200)


def wait_for(path):
    while not path.exists():
        time.sleep(0.005)


def test_a_cancelled_call_is_an_event(tmp_path):
    with observers.paused():
        # All handlers are busy, so the next call is still queued when it is cancelled.
        count = rpc.Options().num_worker_threads
        busy = [rpc.rpc_async(1, wait_for, args=(tmp_path / "go",)) for _ in range(count)]
    with profile() as prof:
        assert rpc.rpc_async(1, mark).cancel()
    assert profile_group(0).missing == {}
    (tmp_path / "go").touch()
    wait_all(busy)
    assert [(each.error, each.call.running_us) for each in prof.events()] == [("CallCancelled", 0)]


class Counter:
    @record_function("bump")
    def bump(self):
        return 1


def test_methods_of_a_reference():
    counter = rpc.remote(1, Counter)
    counter.to_here()
    with profile() as prof:
        assert counter.rpc_sync().bump() == 1
    call = name("rpc_sync", "bump", 0, 1)
    assert event_names(prof) == [call, f"{call}{OP}bump"]


def test_remote_is_an_event():
    with profile() as prof:
        rref = rpc.remote(1, mark)
        rref._get_profiling_future().wait()
    call = name("remote", "mark", 0, 1)
    assert event_names(prof) == [call, f"{call}{OP}work"]


def test_a_call_shows_where_its_time_went():
    with profile() as prof:
        rpc.rpc_sync(1, time.sleep, args=(0.02,))
        rpc.rpc_sync(1, bytes.upper, args=(bytes(100_000),))
    slow, large = prof.events()
    assert slow.call.running_us >= 20_000 and min(slow.call[:4]) > 0
    assert sum(slow.call[:4]) == pytest.approx(slow.cpu_time_total)
    assert (large.call.request_bytes, large.call.reply_bytes) == pytest.approx((1e5, 1e5), 0.01)
    assert "Transit" in prof.key_averages().table()


def call_back():
    return rpc.rpc_sync(0, mark)


def test_served_requests_are_recorded_by_default():
    with profile() as everything, profile(all_threads=False) as mine, observers.paused():
        rpc.rpc_sync(1, call_back)
    assert (event_names(everything), event_names(mine)) == (
        [name("serve", "mark", 1, 0), "work"],
        [],
    )
    assert everything.events()[1].cpu_parent is everything.events()[0]


def test_observers_see_calls_and_end_on_takes_one():
    ended = []
    settings = {"needs_inputs": True, "needs_outputs": True}
    with observers.add(None, lambda record, _: ended.append(record), **settings):
        with record_function("span") as scope:
            attached = scope.end_on(rpc.rpc_async(1, mark, args=("x",)))
        assert attached.wait() == "x"
    assert [(each.name, each.scope, each.inputs, each.outputs) for each in ended] == [
        (name("rpc_async", "mark", 0, 1), "call", ("x",), ("x",)),
        ("span", "user", (), ("x",)),
    ]


def test_an_operator_as_a_target():
    rpc.rpc_sync(1, mark)  # imports this module there
    with profile() as prof:
        assert rpc.rpc_sync(1, ops.get("calls::twice"), args=(2,)) == 4
    call = name("rpc_sync", "calls::twice", 0, 1)
    assert event_names(prof) == [call, f"{call}{OP}calls::twice"]
    assert prof.events()[1].overload_name == "int"
    with pytest.raises(ops.DispatchError, match="value must be int, not str"):
        rpc.rpc_sync(1, ops.get("calls::twice"), args=("2",))


def test_remote_events_count_toward_the_cap_and_into_sums():
    with profile(max_events=10) as capped, profile(aggregate=True) as sums:
        rpc.rpc_sync(1, mark, args=("work", 5))
        rpc.rpc_sync(1, mark, args=("work", 100_000))
    assert (len(capped.events()), capped.dropped) == (7, 100_000)
    call = name("rpc_sync", "mark", 0, 1)
    rows = {row.key: (row.count, row.node_id) for row in sums.key_averages()}
    assert rows == {call: (2, 0), f"{call}{OP}work": (100_005, 1)}


def arrows(prof, folder):
    """The (from, to) slices of each arrow in the trace."""
    prof.export_chrome_trace(folder / "trace.json")
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    slices = {(each["tid"], each["ts"]): each for each in events if each["ph"] == "X"}
    ends = {(e["id"], e["ph"]): slices[e["tid"], e["ts"]] for e in events if e["ph"] in "sf"}
    return [(ends[key, "s"], ends[key, "f"]) for key, phase in ends if phase == "s"]


def test_the_trace_has_an_arrow_for_each_call(tmp_path):
    with profile() as prof:
        hop(1, 2)
    (first, served), (second, last) = arrows(prof, tmp_path)
    assert [each["name"] for each in (served, last)] == [
        name("serve", "hop", 0, 1),
        name("serve", "hop", 1, 2),
    ]
    assert first["ts"] < served["ts"] < second["ts"] < last["ts"]
    assert first["pid"] != served["pid"] == second["pid"] != last["pid"]


def test_a_group_is_profiled_whoever_makes_the_calls(tmp_path):
    done = threading.Event()

    def keep_busy():
        while not done.wait(0.002):
            hop(1, 2)

    def capture_of_whole_calls():
        prof = profile_group(0.3, torch_ops=False)
        return event_names(prof).count("on 0") >= 3 and prof

    busy = fork(keep_busy)
    try:
        prof = eventually(capture_of_whole_calls)
    finally:
        done.set()
        busy.wait()
    rows = {(row.key, row.node_id) for row in prof.key_averages(group_by_node=True)}
    assert rows == {(f"on {rank}", rank) for rank in range(3)} | {
        (name(mode, "hop", rank, rank + 1), rank + (mode == "serve"))
        for mode in ("rpc_sync", "serve")
        for rank in (0, 1)
    }
    pairs = arrows(prof, tmp_path)
    assert pairs and all(source["ts"] < target["ts"] for source, target in pairs)
    assert prof.missing == {}


def multiply():
    import torch

    with torch.profiler.record_function("theirs"):
        return (torch.ones(2, 3) @ torch.ones(3, 4)).sum().item()


async def negate(size):
    import torch

    await asyncio.sleep(0.01)
    torch.ones(size).neg()


def test_torch_operators_of_a_callee():
    pytest.importorskip("torch")
    rpc.rpc_sync(1, multiply)
    with profile(torch_ops=True, with_flops=True, profile_memory=True) as prof, profile() as plain:
        rpc.rpc_sync(1, multiply)
        wait_all([rpc.rpc_async(1, negate, args=(size,)) for size in (1, 2, 3)])
    (product,) = [each for each in prof.events() if each.name.endswith(f"{OP}aten::mm")]
    assert (product.node_id, product.flops, product.cpu_memory_usage) == (1, 48, 32)
    assert product.cpu_parent.cpu_parent.name.endswith(f"{OP}theirs")
    calls = [each for each in prof.events() if each.is_async]
    assert [call.cpu_children[-1].input_shapes for call in calls] == [[[1]], [[2]], [[3]]]
    assert [len(call.cpu_children) for call in calls] == [2, 2, 2]
    assert len(plain.events()) == 4
    assert_nested(prof)


SCRIPT = """
import sys, threading
import rpcfast as rpc
from cases import cases_in, report
from rpcfast.profiler import profile, profile_group, record_function

calls, lock = [], threading.Lock()

@record_function("shared")
def shared():
    with lock:
        calls.append(1)
    return len(calls)

def assert_remote_events(prof, name):
    remote = [each for each in prof.events() if each.is_remote]
    assert [each.name.split(": ")[1] for each in remote] == [name] * 3
    for each in remote:
        assert each.cpu_parent.time_range.start <= each.time_range.start
        assert each.time_range.end <= each.cpu_parent.time_range.end

def case_a_function_that_both_have():
    with profile() as prof:
        assert [rpc.rpc_sync(1, shared) for _ in range(3)] == [1, 2, 3]
    assert_remote_events(prof, "shared")

def case_a_function_that_is_sent():
    global late
    @record_function("late")
    def late(depth):
        return depth and 1 + late(depth - 1)

    with profile() as prof:
        assert rpc.rpc_sync(1, late, args=(2,)) == 2
    assert_remote_events(prof, "late")

def case_a_whole_group():
    events = []
    while len(events) < 3:  # until the call falls inside both workers' captures
        timer = threading.Timer(0.1, rpc.rpc_sync, (1, shared))
        timer.start()
        events = profile_group(0.3).events()
        timer.join()
    call, served, _ = events
    assert call.time_range.start <= served.time_range.start <= call.time_range.end

rank = int(sys.argv[1])
options = rpc.Options(init_method=sys.argv[2])
rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=options)
if rank == 0:
    report(*cases_in(globals()))
rpc.shutdown()
"""


@pytest.fixture(scope="module", params=["one clock", "clocks far apart"])
def two_peers(launch_once, request):
    skew = ["unshare", "--time", "--monotonic", "5000", "--fork", "--kill-child"]
    if request.param == "one clock":
        skew = []
    elif subprocess.run(" ".join([*skew, "true"]), shell=True).returncode:
        pytest.skip("a time namespace cannot be made here")
    script = launch_once.write(SCRIPT)
    url = f"file://{script}.group"
    callee = launch_once.command(*skew, sys.executable, script, 1, url)
    return launch_once.script(script, 0, url).finish(seconds=60) + callee.finish()


@pytest.mark.parametrize("name", names_in(SCRIPT))
def test_remote_events_of_a_script_lie_within_their_calls(two_peers, name):
    check(two_peers, name)


@rpc.functions.batched(max_size=3, max_wait=0.1)
def in_batches(items):
    return items


def test_the_wait_for_a_batch_is_queued_and_sizes_show(tmp_path):
    with profile() as prof:
        wait_all([rpc.rpc_async(1, in_batches, (number,)) for number in range(3)])
        rpc.rpc_async(1, in_batches, (3,)).wait()
    sizes = [event.batch_size for event in prof.events()]
    alone = prof.events()[-1]
    assert sizes[-1] == 1 and alone.call.queued_us >= 100_000 > alone.call.running_us
    (row,) = prof.key_averages()
    assert row.batch_size == pytest.approx(4 / sum(1 / size for size in sizes), 1e-4) != 1
    assert "Batch" in prof.key_averages().table(width=200)
    prof.export_chrome_trace(path := tmp_path / "trace.json")
    assert '"batch_size":1' in path.read_text()


def test_the_means_of_a_call_leave_out_those_with_no_reply():
    with profile() as prof:
        unfinished = [rpc.rpc_async(1, wait_event, ("no mean",)) for _ in range(3)]
        rpc.rpc_sync(1, set_event, ("one mean",))
        rpc.rpc_async(1, wait_event, ("one mean",)).wait()
    rpc.rpc_sync(1, set_event, ("no mean",))
    wait_all(unfinished)
    (row,) = [each for each in prof.key_averages() if "wait_event" in each.key]
    assert (row.count, row.unfinished, row.answered) == (4, 3, 1)
    means = prof.key_averages().table(width=200).partition("Mean per call")[2]
    (line,) = [each for each in means.splitlines() if "wait_event" in each]
    assert line.split()[-3] == show_time(row.call.running_us)


async def block_the_loop(seconds):
    time.sleep(seconds)


@pytest.mark.parametrize("behind", ["the asyncio loop", "an executor's task"])
def test_the_wait_for_a_busy_thread_is_queued(behind):
    with rpc.Executor([1]) as pool:
        pool.submit(int).result()
        submit = partial(pool.submit, time.sleep)
        if behind == "the asyncio loop":
            submit = lambda seconds: rpc.rpc_async(1, block_the_loop, (seconds,))  # noqa: E731
        with profile() as prof:
            for future in [submit(0.3), submit(0)]:
                future.result()
    running = sum(event.call.running_us for event in prof.events() if event.call)
    assert 300_000 <= running < 550_000
