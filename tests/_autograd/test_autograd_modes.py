"""torch's modes belong to a thread, and must not pass from one caller's code to another's."""

import asyncio
import contextlib

import pytest
from support import set_event, wait_event

import rpcfast as rpc
from rpcfast.functions import async_execution, batched, one_at_a_time
from rpcfast.futures import Future, fork

torch = pytest.importorskip("torch")

from rpcfast import autograd  # noqa: E402
from rpcfast.nn import RemoteModule  # noqa: E402

MODES = {
    "plain": (contextlib.nullcontext, (True, False, torch.float32)),
    "no_grad": (torch.no_grad, (False, False, torch.float32)),
    "inference": (torch.inference_mode, (False, True, torch.float32)),
    "bfloat16": (lambda: torch.autocast("cpu"), (True, False, torch.bfloat16)),
    "float16": (lambda: torch.autocast("cpu", torch.float16), (True, False, torch.float16)),
}
gates = {}


def gate(name):
    return gates.setdefault(name, Future())


def open_gate(name, mode="plain"):
    with MODES[mode][0]():
        gate(name).set_result(None)


def modes():
    product = torch.ones(1, 1) @ torch.ones(1, 1)
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), product.dtype


def slope_of(function):
    x = torch.ones(1, requires_grad=True)
    with autograd.context() as context_id:
        autograd.backward(context_id, [(rpc.rpc_sync(1, function, (x,)) + x).sum()])
        return autograd.get_gradients(context_id)[x].item() - 1


async def double(x):
    return x * 2


async def async_modes():
    return modes()


async def wait_inside(mode, name):
    with MODES[mode][0]():
        await gate(name)
        inside = [modes(), *await asyncio.gather(async_modes())]
    return inside, modes()


@pytest.mark.parametrize("first", ["no_grad", "inference", "bfloat16"])
@pytest.mark.parametrize("second", MODES)
def test_async_handlers_keep_their_own_modes(workers, first, second):
    waiting = [(mode, f"{first} {second} {place}") for place, mode in enumerate((first, second))]
    calls = [rpc.rpc_async(1, wait_inside, each) for each in waiting]
    for (mode, name), call in zip(waiting, calls, strict=True):
        assert slope_of(double) == 2
        rpc.rpc_sync(1, open_gate, (name,))
        assert call.wait() == ([MODES[mode][1]] * 2, MODES["plain"][1])
    assert slope_of(double) == 2


@batched(max_size=8, max_wait=0.02)
def batched_modes(items):
    return [modes()] * len(items)


def streamed_modes():
    yield modes()
    yield modes()


@pytest.mark.parametrize("mode", MODES)
def test_the_callers_modes_cover_each_call_in_a_context_and_no_other(workers, mode):
    block, expected = MODES[mode]
    plain = MODES["plain"][1]
    with autograd.context():
        beside = rpc.rpc_async(1, batched_modes, (0,))
        with block():
            assert rpc.rpc_sync(1, batched_modes, (0,)) == expected
            assert rpc.rpc_sync(1, modes) == rpc.rpc_sync(1, async_modes) == expected
            assert rpc.rpc_sync(1, rpc.rpc_sync, (2, modes)) == expected
            assert list(rpc.stream(1, streamed_modes)) == [expected] * 2
        assert beside.wait() == plain
    with block():
        assert rpc.rpc_sync(1, modes) == rpc.rpc_sync(1, async_modes) == plain


class Reporter(torch.nn.Module):
    def forward(self):
        return modes()


@pytest.mark.parametrize("place", ["worker1", "worker1/meta"])
def test_a_remote_module_follows_the_callers_modes_without_a_context(workers, place):
    module = RemoteModule(place, Reporter)
    for block, expected in MODES.values():
        with block():
            assert module() == module.forward_async().wait() == expected
        assert module() == MODES["plain"][1]


def test_a_handler_that_turns_gradients_off_does_so_for_itself_alone(workers):
    for _ in range(10):
        rpc.rpc_sync(1, lambda: bool(torch.set_grad_enabled(False)))
        assert slope_of(lambda x: x * 2) == 2


@pytest.mark.parametrize("mode", ["no_grad", "inference"])
def test_a_callback_ignores_the_mode_of_who_completes_its_future(workers, mode):
    @async_execution
    def double_later(x):
        doubled = gate(mode).then(lambda _: x * 2)
        set_event(mode)
        return doubled

    slope = fork(slope_of, double_later)
    rpc.rpc_sync(1, wait_event, (mode,))
    rpc.rpc_sync(1, open_gate, (mode, mode))
    assert slope.wait() == 2


class Tokens:
    def __init__(self, block):
        self.tokens = self.generate(block)

    def generate(self, block):
        with block():
            yield 1

    def take(self):
        return next(self.tokens)


def in_bfloat16():
    return torch.autocast("cpu")


@pytest.mark.parametrize("block", [torch.inference_mode, in_bfloat16])
def test_a_mode_that_a_handler_leaves_on_reaches_no_other(workers, block):
    def is_in_default_modes():
        return not (torch.is_inference_mode_enabled() or torch.is_autocast_enabled("cpu"))

    tokens = rpc.remote(1, one_at_a_time(Tokens), (block,))
    assert tokens.rpc_sync().take() == 1
    (call,) = rpc.broadcast([tokens], lambda _: is_in_default_modes())
    assert call.wait()


@batched(2, 0.05)
def doubled_elsewhere(items):
    return [rpc.rpc_sync(2, torch.mul, (item, 2)) for item in items]


def test_a_batch_loses_no_gradient_to_a_call_from_outside_the_context(workers):
    outside = rpc.rpc_async(1, doubled_elsewhere, (torch.ones(()),))
    with autograd.context() as context_id:
        x = torch.ones((), requires_grad=True)
        autograd.backward(context_id, [rpc.rpc_sync(1, doubled_elsewhere, (x,)) + x])
        assert autograd.get_gradients(context_id)[x] == 3
    assert outside.wait() == 2
