"""One call to many targets."""

import os
import signal

import numpy as np
import pytest
from support import echo, eventually

import rpcfast as rpc
from rpcfast.futures import wait_all
from rpcfast.profiler import profile


class CountsPickling:
    count = 0

    def __reduce__(self):
        self.count += 1
        return int, (1,)


def add_in_place(array, amount):
    array += amount + rpc.get_worker_info().id
    return float(array[0]), float(array[-1])


@pytest.mark.parametrize("size", [3, 1 << 19])
def test_arguments_are_packed_once_and_each_copy_is_private(workers, size):
    for _ in range(3):
        array, one = np.zeros(size), CountsPickling()
        calls = rpc.broadcast([1, "worker2", workers[0], 0], add_in_place, (array, one))
        assert not array.any()
        array[:] = -100
        assert wait_all(calls) == [(2, 2), (3, 3), (2, 2), (1, 1)] and one.count == 1


def test_an_rref_target_gives_its_value_first_and_fails_alone(workers):
    targets = [rpc.remote(1, list, ("aab",)), rpc.remote(2, int, ("x",)), rpc.RRef(["a"])]
    for _ in range(2):  # before and after the failure is known here
        first, failed, own = rpc.broadcast(iter(targets), list.count, ("a",))
        assert (first.result(), own.result()) == (2, 1)
        assert isinstance(failed.exception(), ValueError)


def test_rrefs_among_the_arguments_live_as_long_as_they_are_used(workers):
    calls = rpc.broadcast(workers, lambda ref: ref.to_here(), kwargs={"ref": rpc.RRef("kept")})
    assert wait_all(calls) == ["kept"] * 2
    eventually(lambda: rpc.debug_info()["num_owner_rrefs"] == 0)


def test_gradients_come_back_from_every_target(workers):
    torch = pytest.importorskip("torch")
    from rpcfast import autograd

    weight = torch.ones(3, requires_grad=True)
    with autograd.context() as context:
        calls = rpc.broadcast(workers, lambda w: w * rpc.get_worker_info().id, (weight,))
        autograd.backward(context, [sum(wait_all(calls)).sum()])
        assert autograd.get_gradients(context)[weight].tolist() == [3, 3, 3]


def test_the_profile_has_a_call_for_each_target(workers):
    with profile() as prof:
        wait_all(rpc.broadcast(workers, echo, (1,)))
    names = sorted(event.name for event in prof.events())
    assert names == [f"rpc_async#echo(worker0 -> worker{n})" for n in (1, 2)]


def test_mistakes_are_named_and_send_nothing(workers):
    assert rpc.broadcast([], echo) == []
    for targets in "worker1", 1, workers[0], rpc.RRef(1):
        with pytest.raises(TypeError, match="list of workers"):
            rpc.broadcast(targets, echo)
    with pytest.raises(rpc.RpcError, match="Unknown worker 'nobody'"):
        rpc.broadcast([1, "nobody"], os._exit, (1,))
    with pytest.raises(TypeError, match="args must be a tuple"):
        rpc.broadcast(workers, echo, 1)
    with pytest.raises(TypeError, match="generator"):
        rpc.broadcast(workers, echo, [(n for n in ())])
    assert rpc.debug_info()["calls_out"] == []


def test_a_lost_target_fails_its_own_future_only(workers):
    os.kill(rpc.rpc_sync(1, os.getpid), signal.SIGKILL)
    for _ in range(2):  # before and after the loss is known here
        lost, alive = rpc.broadcast(workers, np.sum, (np.ones(1 << 19),))
        assert lost.exception().worker == "worker1" and alive.result() == 1 << 19
