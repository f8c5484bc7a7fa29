import pickle
import threading

import pytest

import rpcfast as rpc

torch = pytest.importorskip("torch")

from rpcfast import autograd  # noqa: E402
from rpcfast.nn import RemoteModule  # noqa: E402


class Scale(torch.nn.Module):
    def __init__(self, factor=2.0):
        super().__init__()
        self.factor = torch.nn.Parameter(torch.tensor(factor))
        self.inner = torch.nn.Linear(1, 1)

    def forward(self, x, *, plus=0):
        return x * self.factor + plus

    def facts(self):
        return self.training, self.inner.training, str(self.factor.device)


@pytest.mark.parametrize("place", ["worker1", "worker1/cpu", "rank:1/cpu", "worker0"])
def test_forward(workers, place):
    module = RemoteModule(place, Scale, [3.0])
    assert module(torch.ones(1), plus=1).item() == 4
    assert module.forward_async(torch.ones(1), plus=2).wait().item() == 5
    assert module.get_module_rref().owner_name() == ("worker0" if "0" in place else "worker1")
    assert [len(module.remote_parameters(recurse)) for recurse in (True, False)] == [3, 1]


def test_inputs_move_to_the_device(workers):
    class Where(torch.nn.Module):
        def forward(self, box):
            return str(box["x"][0].device)

    module = RemoteModule("worker1/meta", Where)
    box = {"x": [torch.ones(1)]}
    assert module(box) == module.forward_async(box).wait() == "meta"


def test_train_and_eval_reach_it_through_a_parent(workers):
    module = RemoteModule("worker1", Scale)
    parent = torch.nn.Sequential(torch.nn.Linear(1, 1), module)
    assert parent.eval() is parent
    assert module.get_module_rref().rpc_sync().facts() == (False, False, "cpu")
    assert module.train() is module
    assert module.get_module_rref().rpc_sync().facts() == (True, True, "cpu")
    assert len(list(parent.double().parameters())) == 2


def test_it_travels_in_calls_with_gradients(workers):
    module = RemoteModule.init_from_module_rref("worker1/cpu", rpc.remote(1, Scale))
    x = torch.ones(1, requires_grad=True)
    with autograd.context() as context_id:
        result, back = rpc.rpc_sync(2, lambda module, x: (module(x), module), (module, x))
        autograd.backward(context_id, [back(result)])
        assert autograd.get_gradients(context_id)[x].item() == 4
    with pytest.raises(rpc.RpcError, match="outside a call"):
        pickle.dumps(module)


@pytest.mark.parametrize(
    ("arguments", "kind", "text"),
    [
        (("", Scale), ValueError, "must look like"),
        (("worker1/", Scale), ValueError, "must look like"),
        ((1, Scale), TypeError, "must be a str"),
        (("nobody/cpu", Scale), rpc.RpcError, "Unknown worker"),
        (("worker1/abacus", Scale), RuntimeError, "abacus"),
        (("worker1", dict), ValueError, "torch.nn.Module"),
        (("worker1", Scale, 2.0), TypeError, "tuple"),
        (("worker1", Scale, (1, 2)), TypeError, "positional"),
    ],
)
def test_bad_input(workers, arguments, kind, text):
    with pytest.raises(kind, match=text):
        RemoteModule(*arguments)


def test_a_module_that_exists_must_be_where_it_is_said_to_be(workers):
    with pytest.raises(ValueError, match="is on 'worker1'"):
        RemoteModule.init_from_module_rref("worker2", rpc.remote(1, Scale))


@pytest.mark.parametrize("method", ["parameters", "state_dict", "cuda"])
def test_methods_that_would_act_on_the_handle_are_refused(workers, method):
    module = RemoteModule("worker1", Scale)
    with pytest.raises(ValueError, match="get_module_rref"):
        getattr(module, method)()


def test_handlers_use_the_number_of_threads_that_torch_was_given(launch):
    program = """
        import ctypes, os, torch, rpcfast as rpc

        def openmp_threads():  # torch.get_num_threads() would itself set this thread up
            return ctypes.CDLL(None).omp_get_max_threads()

        if __name__ == "__main__":
            with rpc.LocalCluster(0):
                torch.set_num_threads(os.cpu_count() + 1)
                print(rpc.rpc_sync(0, openmp_threads) == openmp_threads())
    """
    assert launch.script(program).finish() == "True\n"


@rpc.functions.one_at_a_time
class OnItsThread(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.threads = {threading.get_ident()}

    def forward(self):
        return len(self.threads | {threading.get_ident()})

    def train(self, mode=True):
        self.threads.add(threading.get_ident())

    def get_extra_state(self):
        return self.forward()


def test_a_one_at_a_time_module_is_used_on_its_thread_alone(workers):
    module = RemoteModule("worker1/cpu:0", OnItsThread)
    module.eval()
    assert (module(), module.remote_state_dict()["_extra_state"]) == (1, 1)
