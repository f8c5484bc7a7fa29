"""`record_function` inside code that `torch.compile` traces."""

import sys

import pytest

from rpcfast.profiler import profile, record_function

torch = pytest.importorskip("torch")


@record_function("function")
def decorated(x):
    return x.sin()


class Helper:
    @record_function("method")
    def apply(self, x):
        return x.cos()


class Net(torch.nn.Module):
    helper = Helper()

    @record_function("forward")
    def forward(self, x):
        with record_function("block", args={"size": 1}):
            x = decorated(x)
        scope = record_function("handle").start()
        x = self.helper.apply(x)
        scope.end()
        return x


def test_every_form_compiles_to_one_graph_and_still_records_outside():
    net, x = Net(), torch.ones(3)
    for target in net, decorated, lambda x: net(x) + 1:
        assert torch.equal(torch.compile(target, backend="eager", fullgraph=True)(x), target(x))
    with profile(torch_ops=False) as prof:
        net(x)
        Helper.apply.__get__(net.helper).__call__(x)
    names = ["forward", "block", "function", "handle", "method", "method"]
    assert [event.name for event in prof.events()] == names


def test_the_compiler_may_be_imported_first(launch):
    program = """if True:
        import torch, torch._dynamo
        from rpcfast.profiler import record_function

        def layer(x):
            with record_function("layer"):
                return x + 1

        print(torch.compile(layer, backend="eager", fullgraph=True)(torch.ones(1)).item())
    """
    assert "2.0" in launch.command(sys.executable, "-c", program).finish(seconds=90)


def test_the_import_hook_is_there_only_between_the_first_scope_and_the_compiler(launch):
    program = """if True:
        import gc, sys

        def hooks():
            return [each for each in sys.meta_path + gc.callbacks if "rpcfast" in each.__module__]

        import rpcfast, rpcfast.profiler
        assert not hooks()
        import pickle
        record_function = pickle.loads(b"crpcfast.profiler\\nrecord_function\\n.")
        assert b"rpcfast.profiler" in pickle.dumps(record_function) and len(hooks()) == 1
        import torch

        def layer(x):
            with record_function("layer"):
                return x + 1

        print(torch.compile(layer, backend="eager", fullgraph=True)(torch.ones(1)).item(), hooks())
    """
    assert "2.0 []" in launch.command(sys.executable, "-c", program).finish(seconds=90)
