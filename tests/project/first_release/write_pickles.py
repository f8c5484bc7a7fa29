"""Wrote the pickles in this folder, with release 0.1.0 on the path. They must never change."""

import pickle
from pathlib import Path

import torch

import rpcfast as rpc
from rpcfast import autograd, errors, monitor, ops
from rpcfast.optim import DistributedOptimizer
from rpcfast.profiler import profile, record_function


def raised(function, *args):
    try:
        function(*args)
    except Exception as error:
        return error
    raise AssertionError(f"{function} did not raise")


def store(name, value):
    Path(__file__).with_name(f"{name}.pickle").write_bytes(pickle.dumps(value))


options = rpc.Options(rpc_timeout=7, init_method="tcp://127.0.0.1:21234", init_timeout=0.1)
store("settings", [options, rpc.BackendType.TENSORPIPE, rpc.WorkerInfo("worker1", 1)])
found = [getattr(errors, name)("text") for name in errors.__all__]
found += [
    ops.DispatchError("text"),
    raised(rpc.WorkerInfo, "no spaces", 0),
    raised(monitor.status, options.init_method),
    raised(rpc.init_rpc, None, None, 1, 2, options),
]
with rpc.LocalCluster(1):
    store("errors", [*found, raised(rpc.rpc_sync, 1, int, ("x",)).__cause__])
    with profile(torch_ops=False) as prof, record_function("load"):
        rpc.rpc_sync(1, abs, (-1,))
    store("profile", [prof.events(), prof.key_averages()])
    parameter = torch.nn.Parameter(torch.ones(2))
    optimizer = DistributedOptimizer(torch.optim.Adam, [rpc.RRef(parameter)], lr=0.5)
    with autograd.context() as context:
        autograd.backward(context, [parameter.sum()])
        optimizer.step(context)
    store("optimizer", optimizer.state_dict())
