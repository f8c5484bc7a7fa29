"""Runs a program written for torch.distributed.rpc on rpcfast, with no other edit.

import rpcfast.compat; rpcfast.compat.install()
"""

import importlib
from typing import Any

import rpcfast
from rpcfast._rpc import agent
from rpcfast._rpc.arguments import seconds_from
from rpcfast.errors import RpcError

__all__ = ["install"]

_CALLS = "shutdown", "rpc_sync", "rpc_async", "remote", "get_worker_info", "RRef", "WorkerInfo"


def _is_initialized() -> bool:
    try:
        agent.current_agent()
    except RpcError:
        return False
    return True


def _get_rpc_timeout() -> float:
    return agent.current_agent().caller.default_timeout


def _set_rpc_timeout(seconds: float) -> None:
    caller = agent.current_agent().caller
    seconds_from(seconds, -1)
    caller.default_timeout = seconds


def _wait_all_workers(timeout: float = 0) -> None:
    rpcfast.barrier(timeout=timeout)


def _replacements() -> dict[str, dict[str, Any]]:
    """For each of torch's modules, the names to rebind there."""
    from rpcfast import autograd, futures, nn, optim

    calls = {name: getattr(rpcfast, name) for name in _CALLS} | {
        "PyRRef": rpcfast.RRef,
        "_is_current_rpc_agent_set": _is_initialized,
        "get_rpc_timeout": _get_rpc_timeout,
        "_set_rpc_timeout": _set_rpc_timeout,
    }
    gathering = {
        "_all_gather": rpcfast.all_gather,
        "_barrier": rpcfast.barrier,
        "_wait_all_workers": _wait_all_workers,
    }
    options = {"TensorPipeRpcBackendOptions": rpcfast.Options}
    backends = {"BackendType": rpcfast.BackendType}
    start = {"init_rpc": rpcfast.init_rpc, "_get_debug_info": rpcfast.debug_info}
    optimizer = {"DistributedOptimizer": optim.DistributedOptimizer}
    module = {"RemoteModule": nn.RemoteModule}
    return {
        "torch.distributed.rpc": {**calls, **options, **backends, **start},
        "torch.distributed.rpc.api": {**calls, **gathering},
        "torch.distributed.rpc.options": options,
        "torch.distributed.rpc.backend_registry": backends,
        "torch.distributed.rpc.functions": {"async_execution": rpcfast.functions.async_execution},
        "torch.distributed.autograd": {name: getattr(autograd, name) for name in autograd.__all__},
        "torch.distributed.optim": optimizer,
        "torch.distributed.optim.optimizer": optimizer,
        "torch.distributed.nn": module,
        "torch.distributed.nn.api.remote_module": module,
        # Future stays torch's: collectives and DDP's hooks need that class, and rpcfast takes it.
        "torch.futures": {"wait_all": futures.wait_all, "collect_all": futures.collect_all},
        # DDP looks inside the RRefs that a module returns.
        "torch.nn.parallel.distributed": {"RRef": rpcfast.RRef},
    }


def install() -> None:
    """Point torch's RPC names at rpcfast, in this process. Calling it again changes nothing.

    Call it before `from torch... import name`, which would keep torch's own object.
    """
    replacements = _replacements()
    # All are imported first, since some of them build on the originals as they load.
    modules = [importlib.import_module(name) for name in replacements]
    for module, names in zip(modules, replacements.values(), strict=True):
        vars(module).update(names)
