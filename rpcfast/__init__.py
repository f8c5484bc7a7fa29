"""Fast calls, remote references and training between Python processes, seen in one profile."""

import importlib
from typing import TYPE_CHECKING

try:
    from rpcfast import futures
except ModuleNotFoundError as error:
    if error.name != "rpcfast._runtime.future":
        raise
    raise ImportError("rpcfast's extensions are not built. In its checkout, run: make") from error

from rpcfast import functions
from rpcfast._config import released_paths
from rpcfast._config.options import BackendType, Options
from rpcfast._config.worker_info import WorkerInfo
from rpcfast._rpc.callee import current_call
from rpcfast._rpc.caller import rpc_async, rpc_sync
from rpcfast._rpc.stream import Stream
from rpcfast._rref.rref import RRef
from rpcfast._services.api import lookup, start_service
from rpcfast._worker.api import (
    all_gather,
    barrier,
    broadcast,
    debug_info,
    get_worker_info,
    get_worker_infos,
    remote,
    stream,
    subscribe,
    wait_for_room,
)
from rpcfast._worker.client import connect
from rpcfast._worker.lifecycle import init_rpc, is_available, shutdown
from rpcfast.errors import (
    CallCancelled,
    CallTimeout,
    MessageTooLarge,
    Overloaded,
    RemoteError,
    RpcError,
    ServiceEnded,
    StartupError,
    WorkerLost,
)

# These load on first use, since they need modules that are slow to import.
_LAZY = {
    "Cluster": "rpcfast._processes.cluster",
    "Executor": "rpcfast._executor.executor",
    "LocalCluster": "rpcfast._processes.local_cluster",
    "forward_logs": "rpcfast._monitor.logs",
    "share": "rpcfast._share.copying",
    "worker_index": "rpcfast._executor.task_thread",
}

if TYPE_CHECKING:
    from rpcfast._executor.executor import Executor
    from rpcfast._executor.task_thread import worker_index
    from rpcfast._monitor.logs import forward_logs
    from rpcfast._processes.cluster import Cluster
    from rpcfast._processes.local_cluster import LocalCluster
    from rpcfast._share.copying import share
else:  # hidden from type checkers, which would take any misspelt name for a lazy one

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})


TensorPipeRpcBackendOptions = Options
released_paths.install()

# Pickles and reprs name the public module, so that the private ones are free to move.
for _public in BackendType, Options, RRef, WorkerInfo:
    _public.__module__ = __name__

__all__ = [
    "BackendType",
    "CallCancelled",
    "CallTimeout",
    "Cluster",
    "Executor",
    "LocalCluster",
    "MessageTooLarge",
    "Options",
    "Overloaded",
    "RRef",
    "RemoteError",
    "RpcError",
    "ServiceEnded",
    "StartupError",
    "Stream",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "WorkerLost",
    "all_gather",
    "barrier",
    "broadcast",
    "connect",
    "current_call",
    "debug_info",
    "forward_logs",
    "functions",
    "futures",
    "get_worker_info",
    "get_worker_infos",
    "init_rpc",
    "is_available",
    "lookup",
    "remote",
    "rpc_async",
    "rpc_sync",
    "share",
    "shutdown",
    "start_service",
    "stream",
    "subscribe",
    "wait_for_room",
    "worker_index",
]
