"""Fast calls, remote references and training between Python processes, seen in one profile."""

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
from rpcfast._rref.rref import RRef
from rpcfast._worker.api import (
    all_gather,
    barrier,
    debug_info,
    get_worker_info,
    get_worker_infos,
    remote,
    rpc_async,
    rpc_sync,
    subscribe,
    wait_for_room,
)
from rpcfast._worker.lifecycle import init_rpc, is_available, shutdown
from rpcfast._worker.local_cluster import LocalCluster
from rpcfast.errors import (
    CallCancelled,
    CallTimeout,
    MessageTooLarge,
    RemoteError,
    RpcError,
    StartupError,
    WorkerLost,
)

TensorPipeRpcBackendOptions = Options
released_paths.install()

__all__ = [
    "BackendType",
    "CallCancelled",
    "CallTimeout",
    "LocalCluster",
    "MessageTooLarge",
    "Options",
    "RRef",
    "RemoteError",
    "RpcError",
    "StartupError",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "WorkerLost",
    "all_gather",
    "barrier",
    "debug_info",
    "functions",
    "futures",
    "get_worker_info",
    "get_worker_infos",
    "init_rpc",
    "is_available",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
    "subscribe",
    "wait_for_room",
]
