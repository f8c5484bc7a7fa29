"""Autograd when workers are lost, busy or have not loaded torch."""

import _thread
import math
import os
import signal
from functools import partial

import pytest
from support import echo, event, eventually, wait_event

import rpcfast as rpc

torch = pytest.importorskip("torch")

from rpcfast import autograd  # noqa: E402


def die(_gradient=None):
    os.kill(os.getpid(), signal.SIGKILL)


def doomed(x):
    x.register_hook(die)
    return x * 2


def contexts_on(rank):
    return rpc.rpc_sync(rank, rpc.debug_info)["num_autograd_contexts"]


def test_a_worker_lost_in_backward_is_named_and_the_rest_go_on(cluster):
    cluster(2)
    x = torch.ones(1, requires_grad=True)
    with autograd.context() as context_id:
        loss = rpc.rpc_sync(1, rpc.rpc_sync, (2, doomed, (x,)))
        for _ in range(2):
            with pytest.raises(rpc.WorkerLost, match="worker2"):
                autograd.backward(context_id, [loss], retain_graph=True)
        autograd.backward(context_id, [rpc.rpc_sync(1, torch.mul, (x, 3))])
        assert autograd.get_gradients(context_id)[x].item() == 3
    eventually(lambda: contexts_on(1) == 0)


def test_a_context_is_released_when_its_creator_or_a_relay_dies(cluster):
    cluster(3)

    def create_and_die():
        with autograd.context():
            assert rpc.rpc_sync(3, rpc.debug_info)["num_autograd_contexts"] == 1
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(rpc.WorkerLost):
        rpc.rpc_sync(1, create_and_die)
    eventually(lambda: contexts_on(3) == 0)

    with autograd.context():
        assert rpc.rpc_sync(2, rpc.rpc_sync, (3, rpc.debug_info))["num_autograd_contexts"] == 1
        with pytest.raises(rpc.WorkerLost):
            rpc.rpc_sync(2, os._exit, (1,))
    eventually(lambda: contexts_on(3) == 0)
    assert not rpc.rpc_sync(3, eval, ("'torch' in __import__('sys').modules",))


def announcing(x):
    x.register_hook(lambda _: event("backward ran").set())
    return x.sum()


def test_backward_needs_no_free_handler_and_yields_to_ctrl_c(cluster):
    cluster(1, num_worker_threads=1)
    x = torch.ones(1, requires_grad=True)
    with autograd.context() as context_id:
        loss = rpc.rpc_sync(1, announcing, (x,))
        blocked = rpc.rpc_async(1, wait_event, ("backward ran",))
        autograd.backward(context_id, [loss])
        blocked.wait()

        pid = os.getpid()

        def interrupting(x):
            x.register_hook(lambda _: (os.kill(pid, signal.SIGINT), wait_event("never"))[1])
            return x.sum()

        with pytest.raises(KeyboardInterrupt):
            autograd.backward(context_id, [rpc.rpc_sync(1, interrupting, (x,))])
        autograd.backward(context_id, [rpc.rpc_sync(1, echo, (x,))])
        assert autograd.get_gradients(context_id)[x].item() == 2


def test_ctrl_c_stops_a_pass_that_runs_no_python_code(cluster):
    cluster()
    leaves = [torch.ones(1, requires_grad=True) for _ in range(20)]
    with autograd.context() as context_id:
        loss = math.prod(leaves)
        loss.register_hook(partial(next, map(_thread.interrupt_main, [signal.SIGINT])))
        with pytest.raises(KeyboardInterrupt):
            autograd.backward(context_id, [loss])
        assert len(autograd.get_gradients(context_id)) < len(leaves)
