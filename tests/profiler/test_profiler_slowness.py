"""Sampled stacks, the critical path and unfinished calls."""

import asyncio
import json
import threading
import time
from functools import partial

import pytest
from support import eventually, set_event, wait_event

import rpcfast as rpc
import rpcfast.profiler
from rpcfast.futures import wait_all
from rpcfast.profiler import record_function

pytestmark = pytest.mark.usefixtures("workers")
profile = partial(rpcfast.profiler.profile, torch_ops=False)


def until_sampled():
    """Stay until the sampler has seen this frame."""
    from rpcfast.profiler._samples import followed, of_all_threads

    takers = [*followed.get(), *of_all_threads]
    eventually(lambda: any("until_sampled" in str(each.counts) for each in takers))


def outer():
    rpc.rpc_sync(2, until_sampled)


async def coroutine():
    await asyncio.sleep(0)
    until_sampled()


def folded(prof, tmp_path):
    prof.export_stacks(path := tmp_path / "stacks.txt")
    lines = [line.rpartition(" ") for line in path.read_text(encoding="utf-8").split("\n")[:-1]]
    assert all(int(count) > 0 for *_, count in lines)
    return [[frame.rpartition(" (")[0] or frame for frame in s.split(";")] for s, *_ in lines]


def test_samples_follow_nested_and_async_calls_and_no_others(tmp_path):
    unrelated = rpc.rpc_async(2, wait_event, args=("sampled",))
    with profile(sample_stacks=True) as prof:
        rpc.rpc_sync(1, outer)
        rpc.rpc_sync(1, coroutine)
    rpc.rpc_sync(2, set_event, args=("sampled",))
    unrelated.wait()
    stacks = folded(prof, tmp_path)
    assert ["worker2", "until_sampled"] in [stack[:2] for stack in stacks]
    assert ["worker1", "coroutine", "until_sampled"] in [stack[:3] for stack in stacks]
    assert not any("wait_event" in stack for stack in stacks)


def test_a_name_stays_one_frame_of_one_line(tmp_path):
    def odd():
        until_sampled()

    odd.__code__ = odd.__code__.replace(co_qualname="a;b 7\né\udc80")
    with profile(sample_stacks=True) as prof:
        odd()
    assert any("a\\x3bb 7\\né\\udc80" in stack for stack in folded(prof, tmp_path))


def is_sampling():
    return "rpcfast-sampler" in [thread.name for thread in threading.enumerate()]


def test_nothing_samples_unless_asked(tmp_path):
    eventually(lambda: not is_sampling() and not rpc.rpc_sync(1, is_sampling))
    with profile() as prof:
        assert not is_sampling() and not rpc.rpc_sync(1, is_sampling)
    with pytest.raises(rpc.RpcError, match="sample_stacks=True"):
        prof.export_stacks(tmp_path / "stacks.txt")


def stage(name, gate=None):
    with record_function(name):
        wait_event(gate) if gate else time.sleep(0.01)


def stages(events):
    return [e.name.rpartition(" ")[2] for e in events if e.name.endswith("_stage")]


def test_the_critical_path_follows_the_straggler(tmp_path):
    with profile() as prof:
        slow = rpc.rpc_async(2, stage, args=("slow_stage", "straggler"))
        quick = rpc.rpc_async(1, stage, args=("quick_stage",))
        opened = quick.then_async(lambda _: rpc.rpc_async(2, open_later, args=("straggler",)))
        wait_all([quick, slow])
        stage("merge_stage")
    opened.wait()
    path = prof.critical_path()
    assert stages(path) == ["slow_stage", "merge_stage"]
    header, *_, summary = path.table(width=120).strip().splitlines()
    assert header.split()[-3:] == ["Queueing", "Transfer", "Running"] and "in all" in summary
    prof.export_chrome_trace(trace := tmp_path / "trace.json")
    events = json.loads(trace.read_text())["traceEvents"]
    marked = {e["name"] for e in events if e.get("args", {}).get("critical_path")}
    assert {name for name in marked if name.endswith("_stage")} == {"slow_stage", "merge_stage"}


def open_later(gate):
    threading.Timer(0.2, set_event, (gate,)).start()


def test_a_call_that_nobody_waited_for_is_not_on_the_path():
    with profile() as prof, record_function("step"):
        ignored = rpc.rpc_async(1, stage, args=("ignored_stage",))
        eventually(ignored.done)
        time.sleep(0.05)
        rpc.rpc_sync(2, stage, args=("awaited_stage",))
    assert stages(prof.critical_path()) == ["awaited_stage"]


def test_the_path_of_an_empty_profile():
    with profile() as prof:
        pass
    assert prof.critical_path() == [] and "No events" in str(prof.critical_path())


def test_a_call_that_outlasts_the_profile_is_unfinished():
    with profile() as prof:
        rpc.rpc_sync(1, int)
        running = rpc.rpc_async(1, wait_event, args=("unfinished",))
    rpc.rpc_sync(1, set_event, args=("unfinished",))
    running.wait()
    assert [event.is_unfinished for event in prof.events()] == [False, True]
    assert "Unfinished" in prof.key_averages().table(width=200)
