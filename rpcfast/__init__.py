"""Fast calls, remote references and training between Python processes, seen in one profile."""

try:
    from rpcfast import futures
except ModuleNotFoundError as error:
    if error.name != "rpcfast._future":
        raise
    raise ImportError("rpcfast's extensions are not built. In its checkout, run: make") from error

from rpcfast import functions
from rpcfast._api import (
    all_gather,
    barrier,
    debug_info,
    get_worker_info,
    get_worker_infos,
    init_rpc,
    is_available,
    remote,
    rpc_async,
    rpc_sync,
    shutdown,
    subscribe,
    wait_for_room,
)
from rpcfast._info import WorkerInfo
from rpcfast._local import LocalCluster
from rpcfast._options import BackendType, Options
from rpcfast._rref.rref import RRef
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
