"""Runs a program written for torch.distributed.rpc on rpcfast, with no other edit.

import rpcfast.compat; rpcfast.compat.install()
"""

import functools
import importlib
import sys
from typing import Any

import rpcfast
from rpcfast._rpc import agent
from rpcfast._rpc.arguments import seconds_from
from rpcfast.errors import RpcError

__all__ = ["install"]

_CALLS = "shutdown", "rpc_sync", "rpc_async", "remote", "get_worker_info", "RRef"


class _Agent:
    """What clients ask of torch's RpcAgent."""

    get_worker_info = staticmethod(rpcfast.get_worker_info)
    get_worker_infos = staticmethod(rpcfast.get_worker_infos)

    def get_debug_info(self) -> dict[str, str]:
        return {key: str(value) for key, value in rpcfast.debug_info().items()}

    get_metrics = get_debug_info

    def _get_device_map(self, to: rpcfast.WorkerInfo) -> dict[Any, Any]:
        from torch import device

        pairs = agent.current_agent().device_maps.get(to.name, {})
        return {device(ours): device(theirs) for ours, theirs in pairs.items()}


def _get_agent() -> _Agent:
    agent.current_agent()  # which raises outside a group
    return _Agent()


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
    from rpcfast._torch.internals import RPC_BINDINGS, RPC_FUNCTIONS

    def private(**by_role: Any) -> dict[str, Any]:
        return {RPC_FUNCTIONS[role]: function for role, function in by_role.items()}

    bindings = {
        "PyRRef": rpcfast.RRef,
        "WorkerInfo": rpcfast.WorkerInfo,
        "get_rpc_timeout": _get_rpc_timeout,
        **private(agent=_get_agent, is_initialized=_is_initialized, set_timeout=_set_rpc_timeout),
    }
    calls = {name: getattr(rpcfast, name) for name in _CALLS} | bindings
    gathering = private(
        all_gather=rpcfast.all_gather, barrier=rpcfast.barrier, wait_all_workers=_wait_all_workers
    )
    options = {"TensorPipeRpcBackendOptions": rpcfast.Options}
    backends = {"BackendType": rpcfast.BackendType}
    start = {"init_rpc": rpcfast.init_rpc, **private(debug_info=rpcfast.debug_info)}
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
        RPC_BINDINGS: bindings,  # last, since importing torch.distributed.rpc makes it
    }


@functools.cache
def install() -> None:
    """Point torch's RPC names at rpcfast, in this process. Calling it again changes nothing.

    Modules that have already imported one of those names get rpcfast's too.
    """
    replacements = _replacements()
    # All are imported first, since some of them build on the originals as they load.
    modules = [importlib.import_module(name) for name in replacements]
    replaced: dict[int, tuple[Any, Any]] = {}  # (torch's, ours), by the id of the first
    for module, names in zip(modules, replacements.values(), strict=True):
        for name in names.keys() & vars(module).keys():
            replaced[id(vars(module)[name])] = vars(module)[name], names[name]
        vars(module).update(names)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] != "torch":  # TorchScript must go on knowing its own RRef
            _rebind(module, replaced)


def _rebind(module: object, replaced: dict[int, tuple[Any, Any]]) -> None:
    try:  # `vars` would wake a lazy module
        names = object.__getattribute__(module, "__dict__")
    except AttributeError:
        return
    for name, value in list(names.items()) if type(names) is dict else ():
        if id(value) in replaced:
            names[name] = replaced[id(value)][1]
