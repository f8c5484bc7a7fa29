"""The process's current agent, and the two calls on it whose own overhead matters."""

from rpcfast._rpc.caller cimport Caller
from rpcfast._rpc.peer cimport Peer

from rpcfast._config import worker_info
from rpcfast.errors import RpcError

cdef object WorkerInfo = worker_info.WorkerInfo
cdef object current = None
cdef Caller caller = None
cdef dict directory = {}
cdef str why_missing = "rpcfast is not initialized. Call init_rpc first."


def current_agent():
    if current is None:
        raise RpcError(why_missing)
    return current


def set_current_agent(agent, why_none=""):
    global current, caller, directory, why_missing
    new_caller, new_directory = (None, {}) if agent is None else (agent.caller, agent.directory)
    why_missing, directory, caller, current = why_none, new_directory, new_caller, agent


cdef inline Peer find(to):
    key = to.name if type(to) is WorkerInfo else to
    peer = directory.get(key) if type(key) is str or type(key) is int else None
    return current_agent().find(to) if peer is None else peer


def rpc_sync(to, func, args=None, kwargs=None, timeout=-1):
    """Run `func(*args, **kwargs)` on a worker and return its result.

    `timeout` is in seconds: -1 is `Options.rpc_timeout`, and 0 is no limit.
    """
    cdef Caller own = current_agent().caller if caller is None else caller
    return own.call_sync(find(to), func, args, kwargs, timeout)


def rpc_async(to, func, args=None, kwargs=None, timeout=-1):
    """Like `rpc_sync`, but return a future. The arguments are captured before it returns."""
    cdef Caller own = current_agent().caller if caller is None else caller
    return own.call(find(to), "rpc_async", func, args, kwargs, timeout)
