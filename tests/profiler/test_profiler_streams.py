"""Streams, batches and broadcasts in a profile."""

import asyncio
import contextlib
import json

import pytest
from support import event_names, eventually

import rpcfast as rpc
from rpcfast.profiler import profile, record_function

pytestmark = pytest.mark.usefixtures("workers")
STEPS = 12


def work():
    with record_function("step"):
        pass


def steps():
    for _ in range(STEPS):
        yield work()


async def async_steps():
    for _ in range(STEPS):
        await asyncio.sleep(0)
        yield work()


@pytest.mark.parametrize("generator", [steps, async_steps])
def test_a_stream_is_one_call_with_all_its_steps(generator, tmp_path):
    with profile(torch_ops=False) as prof:
        assert len(list(rpc.stream(1, generator, ahead=2))) == STEPS
    call = f"stream#{generator.__name__}(worker0 -> worker1)"
    assert event_names(prof) == [call] + [f"{call}#remote_op: step"] * STEPS
    assert [event.name for event in prof.critical_path()] == event_names(prof)
    prof.export_chrome_trace(path := tmp_path / "trace.json")
    assert [each["name"] for each in json.loads(path.read_text())["traceEvents"]].count(
        "step"
    ) == STEPS


def test_an_open_stream_is_unfinished_and_a_closed_one_is_no_error():
    with profile(torch_ops=False) as longer:
        with profile(torch_ops=False) as shorter:
            next(items := rpc.stream(1, steps, ahead=1))
        items.close()
        eventually(longer.events)
    assert [event.is_unfinished for event in shorter.events()] == [True]
    assert (longer.events()[0].is_unfinished, longer.events()[0].error) == (False, None)


@rpc.functions.batched(2, 60)
def pair(items):
    work()
    return items


def test_each_item_of_a_batch_and_each_target_of_a_broadcast_is_a_call():
    with profile(torch_ops=False) as prof:
        rpc.futures.wait_all(rpc.broadcast([1, 1], pair, args=(0,)))
    call = "rpc_async#pair(worker0 -> worker1)"
    assert event_names(prof) == [call, call, f"{call}#remote_op: step"]


def sines():
    import torch

    for _ in range(STEPS):
        yield torch.ones(2).sin()


async def async_sines():
    for sine in sines():
        await asyncio.sleep(0)
        yield sine


@pytest.mark.parametrize("generator", [sines, async_sines])
def test_torch_operators_of_every_step(generator):
    pytest.importorskip("torch")
    list(rpc.stream(1, sines))  # the worker imports torch
    with profile(torch_ops=True) as prof:
        list(rpc.stream(1, generator, ahead=2))
    assert sum(name.endswith("#remote_op: aten::sin") for name in event_names(prof)) == STEPS


def sines_and_cosine(fails):
    yield from sines()
    next(sines()).cos()
    if fails:
        raise ValueError("at the end")


@pytest.mark.parametrize("fails", [False, True])
def test_torch_operators_of_the_step_that_ends_a_stream(fails):
    pytest.importorskip("torch")
    list(rpc.stream(1, sines))
    with profile(torch_ops=True) as prof, contextlib.suppress(ValueError):
        list(rpc.stream(1, sines_and_cosine, (fails,), ahead=2))
    assert sum(name.endswith("#remote_op: aten::cos") for name in event_names(prof)) == 1


@rpc.functions.batched(2, 60)
def sine_of_each(items):
    return [next(sines()) for _ in items]


@rpc.functions.batched(2, 60)
async def async_sine_of_each(items):
    await asyncio.sleep(0)
    return [next(sines()) for _ in items]


@pytest.mark.parametrize("function", [sine_of_each, async_sine_of_each])
def test_torch_operators_of_a_batch(function):
    pytest.importorskip("torch")
    list(rpc.stream(1, sines))
    with profile(torch_ops=True) as prof:
        rpc.futures.wait_all(rpc.broadcast([1, 1], function, args=(0,)))
    assert sum(name.endswith("#remote_op: aten::sin") for name in event_names(prof)) == 2
