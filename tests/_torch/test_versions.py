"""What depends on the version of torch, and where its private names may appear."""

import importlib
import re
import sys
from pathlib import Path

import pytest

import rpcfast as rpc
from rpcfast import autograd

torch = pytest.importorskip("torch")
internals = importlib.import_module("rpcfast._torch.internals")


def test_an_old_torch_loses_only_what_would_be_wrong(cluster, monkeypatch):
    from rpcfast.optim import DistributedOptimizer

    cluster()
    monkeypatch.setattr(internals, "VERSION", (2, 4))
    leaf = torch.ones(1, requires_grad=True)
    with autograd.context() as context_id:
        autograd.backward(context_id, [rpc.rpc_sync(1, torch.mul, (leaf, 3))])
        assert autograd.get_gradients(context_id)[leaf].item() == 3
    with pytest.raises(rpc.RpcError, match=r"DistributedOptimizer needs torch 2\.5"):
        DistributedOptimizer(torch.optim.SGD, [rpc.RRef(leaf)], lr=1)
    leaf.register_post_accumulate_grad_hook(print)
    with autograd.context() as context_id, pytest.raises(rpc.RpcError, match=r"hook.*torch 2\.7"):
        autograd.backward(context_id, [rpc.rpc_sync(1, torch.mul, (leaf, 3))])


def test_a_missing_name_raises_only_when_it_is_used():
    missing = internals._find("_C.no_such_function")
    with pytest.raises(rpc.RpcError, match=r"needs torch\._C\.no_such_function.*2\.8 and later"):
        missing(1)


def test_private_names_are_in_one_module():
    private = re.compile(r"(?<!\w)torch(\.\w+)*\._[A-Za-z]|from torch\S* import.*\b_[a-z]")
    sources = [p for p in Path(rpc.__file__).parent.rglob("*") if p.suffix in (".py", ".pyx")]
    found = {path.name: private.findall(path.read_text()) for path in sources}
    assert len(found.pop("compiler_watch.py")) == 1  # the name of the package that it waits for
    assert [name for name in found if found[name]] == ["internals.py"]


def test_without_torch_the_error_names_the_extra(launch):
    program = """if True:
        import importlib, sys
        sys.modules["torch"] = None
        for name in "optim", "nn":
            try:
                importlib.import_module(f"rpcfast.{name}")
            except ImportError as error:
                print(error)
    """
    assert launch.command(sys.executable, "-c", program).finish().count("extra 'torch'") == 2
