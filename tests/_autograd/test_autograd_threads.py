"""Gradients beside other threads: their calls, and their steps."""

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import PATIENCE, echo, eventually, on_another_thread

import rpcfast as rpc

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from rpcfast import autograd  # noqa: E402
from rpcfast._autograd import saved_parameters  # noqa: E402
from rpcfast._torch import internals  # noqa: E402
from rpcfast.nn import RemoteModule  # noqa: E402
from rpcfast.optim import DistributedOptimizer  # noqa: E402

pytestmark = pytest.mark.usefixtures("workers")
keeps_old_values = pytest.mark.skipif(not internals.SHOWS_SAVED_TENSORS, reason="torch is too old")


def parameter(value=3.0):
    return torch.nn.Parameter(torch.full((1, 1), value))


def from_a_handlers_thread(x):
    return on_another_thread(rpc.rpc_sync, 2, torch.mul, (x, 5))


STRAYS = {
    "result": lambda x: on_another_thread(rpc.rpc_sync, 1, torch.mul, (x, 5)),
    "leaf": lambda x: on_another_thread(rpc.rpc_sync, 1, echo, (x,)),
    "argument": lambda x: on_another_thread(rpc.remote, 1, torch.mul, (x, 5)).to_here(),
    "to_here": lambda _: on_another_thread(rpc.remote(1, parameter).to_here),
    "module": lambda x: on_another_thread(
        RemoteModule("worker1", torch.nn.Linear, (1, 1)), x.detach()
    ),
    "handler": lambda x: rpc.rpc_sync(1, from_a_handlers_thread, (x,)),
}


@pytest.mark.parametrize("way", STRAYS)
def test_a_gradient_through_another_threads_call_is_refused(way):
    x = parameter()
    with autograd.context() as context_id, pytest.raises(rpc.RpcError, match="another thread"):
        autograd.backward(context_id, [(STRAYS[way](x) + x).sum()])


def test_a_thread_with_a_copy_of_the_variables_carries_the_gradient():
    x = parameter()
    with autograd.context() as context_id:
        far = on_another_thread(contextvars.copy_context().run, rpc.rpc_sync, 1, torch.mul, (x, 5))
        autograd.backward(context_id, [(far + x).sum()])
        assert autograd.get_gradients(context_id)[x].item() == 6


def test_a_thread_that_inherited_a_context_can_open_its_own_and_loses_no_later_gradient():
    def train():
        with autograd.context() as own:
            autograd.backward(own, [rpc.rpc_sync(1, torch.mul, (x, 5)).sum()])
            return autograd.get_gradients(own)[x].item()

    x = parameter()
    with autograd.context():
        inherited = contextvars.copy_context()
        assert on_another_thread(inherited.run, train) == 5
    with autograd.context() as later, pytest.raises(rpc.RpcError, match="another thread"):
        far = on_another_thread(inherited.run, rpc.rpc_sync, 1, torch.mul, (x, 5))
        autograd.backward(later, [(far + x).sum()])


def test_leaves_that_other_threads_fetch_can_be_trained():
    with autograd.context() as context_id:
        for_later = on_another_thread(rpc.rpc_sync, 1, parameter)
        on_purpose = on_another_thread(torch.no_grad()(rpc.rpc_sync), 1, parameter)
        autograd.backward(context_id, [on_purpose.sum()])
    assert type(for_later) is torch.nn.Parameter
    for_later.sum().backward()
    with autograd.context() as context_id:
        autograd.backward(context_id, [for_later.sum()])
        assert autograd.get_gradients(context_id)[for_later].item() == 1


class Square(torch.autograd.Function):
    @staticmethod
    def forward(node, x):
        node.save_for_backward(torch.ones(1), x)
        return x * x

    @staticmethod
    def backward(node, gradient):
        return 2 * node.saved_tensors[1] * gradient


SQUARES = {
    "itself": lambda p: p**2,
    "view": lambda p: torch.nn.functional.linear(p, p),
    "detached": lambda p: 2 * p * p.detach(),
    "function": lambda p: Square.apply(p),
    "checkpoint": lambda p: checkpoint(lambda x: x * p, p * 1, use_reentrant=False),
    "reentrant": lambda p: checkpoint(lambda x: x * p, p * 1, use_reentrant=True),
}


def square(rref, way="itself"):
    return SQUARES[way](rref.local_value()).sum()


def gradient_of(rref, context_id):
    return autograd.get_gradients(context_id)[rref.local_value()].item()


class Shared:
    """A parameter that begins at 3, and falls by 1 with each step of another trainer."""

    def __init__(self, owner):
        self.owner, self.rref = owner, rpc.remote(owner, parameter)
        self.optimizer = DistributedOptimizer(torch.optim.SGD, [self.rref], lr=1)

    def step(self):
        with autograd.context() as context_id:
            autograd.backward(context_id, [self.rref.rpc_sync().sum()])
            self.optimizer.step(context_id)

    def loss(self, way="itself"):
        return rpc.rpc_sync(self.owner, square, (self.rref, way))

    def gradient(self, context_id, loss):
        autograd.backward(context_id, [loss])
        return rpc.rpc_sync(self.owner, gradient_of, (self.rref, context_id))


@keeps_old_values
@pytest.mark.parametrize("owner", [0, 1])
@pytest.mark.parametrize("way", ["itself", "view", "detached", "function"])
def test_each_forward_gets_its_own_gradient_among_other_trainers_steps(owner, way):
    shared = Shared(owner)
    with autograd.context() as context_id:
        at_three = shared.loss(way)
        on_another_thread(shared.step)
        at_two = shared.loss(way)
        for _ in range(3):
            on_another_thread(shared.step)
        loss = at_three + 10 * at_two + 100 * shared.loss(way)
        assert shared.gradient(context_id, loss) == 6 + 40 - 200


def test_a_torch_that_hides_saved_tensors_refuses_after_another_trainers_step(monkeypatch):
    monkeypatch.setattr(internals, "SHOWS_SAVED_TENSORS", False)
    shared = Shared(0)
    with autograd.context() as context_id:
        loss = shared.loss("detached")
        on_another_thread(shared.step)
        with pytest.raises(RuntimeError, match=r"inplace|upgrade"):
            shared.gradient(context_id, loss)
    with autograd.context() as context_id:
        assert shared.gradient(context_id, shared.loss()) == 4


@keeps_old_values
@pytest.mark.parametrize("way", ["checkpoint", "reentrant"])
def test_a_checkpoint_is_refused_after_another_trainers_step(way):
    shared = Shared(1)
    with autograd.context() as context_id:
        loss = shared.loss(way)
        on_another_thread(shared.step)
        with pytest.raises(rpc.RpcError, match="checkpoint"):
            shared.gradient(context_id, loss)


def open_contexts():
    return rpc.debug_info()["num_autograd_contexts"]


@keeps_old_values
@pytest.mark.parametrize("begins_alone", [True, False])
def test_a_step_in_the_middle_of_a_pass_does_not_change_it(begins_alone):
    shared, is_running, is_ready = Shared(0), threading.Event(), threading.Event()

    def other():
        if begins_alone:
            assert is_running.wait(PATIENCE)
        with autograd.context() as context_id:
            autograd.backward(context_id, [shared.rref.local_value().sum()])
            is_ready.set()
            assert is_running.wait(PATIENCE)
            shared.optimizer.step(context_id)

    def pause(_gradient):
        is_running.set()
        assert is_ready.wait(PATIENCE)
        if begins_alone:
            with pytest.raises(TimeoutError):
                stepping.result(0.05)
        else:
            stepping.result(PATIENCE)

    eventually(lambda: open_contexts() == 0)
    with ThreadPoolExecutor(1) as threads:
        stepping = threads.submit(other)
        assert begins_alone or is_ready.wait(PATIENCE)
        with autograd.context() as context_id:
            loss = square(shared.rref)
            loss.register_hook(pause)
            assert shared.gradient(context_id, loss) == 6
        stepping.result()
    assert shared.rref.local_value().item() == 2


@keeps_old_values
def test_a_forward_in_the_middle_of_a_step_gets_its_own_gradient(monkeypatch):
    from rpcfast._autograd import optimizer_shard

    shared, step_bare, losses = Shared(0), optimizer_shard._step_bare, []

    def step_with_forwards(optimizer):
        losses.append(variables.run(square, shared.rref))
        step_bare(optimizer)
        losses.append(variables.run(square, shared.rref))

    monkeypatch.setattr(optimizer_shard, "_step_bare", step_with_forwards)
    with autograd.context() as context_id:
        variables = contextvars.copy_context()
        on_another_thread(shared.step)
        expected = sum(2 * loss.sqrt().item() for loss in losses)
        assert shared.gradient(context_id, sum(losses)) == expected
    assert shared.rref.local_value().item() == 2


def copies_of(rref):
    return len(saved_parameters.history_of(rref.local_value()).copies)


def test_only_what_a_graph_may_need_is_copied_and_only_for_its_context():
    shared = Shared(1)
    with autograd.context():
        shared.rref.rpc_sync().sum()  # which saves nothing
        on_another_thread(shared.step)
        assert rpc.rpc_sync(1, copies_of, (shared.rref,)) == 0
        shared.loss()
        for _ in range(5):
            on_another_thread(shared.step)
        assert rpc.rpc_sync(1, copies_of, (shared.rref,)) == 1
    eventually(lambda: rpc.rpc_sync(1, copies_of, (shared.rref,)) == 0)


@keeps_old_values
def test_a_long_context_keeps_a_bounded_number_of_copies(monkeypatch):
    monkeypatch.setattr(saved_parameters, "KEPT_VERSIONS", 4)
    shared = Shared(0)
    with autograd.context() as context_id:
        losses = []
        for _ in range(8):
            losses.append(square(shared.rref))
            on_another_thread(shared.step)
        assert copies_of(shared.rref) == 4
        assert shared.gradient(context_id, losses[0] + losses[7]) == 6 - 8
        with pytest.raises(RuntimeError, match="inplace"):
            autograd.backward(context_id, [losses[4]])
