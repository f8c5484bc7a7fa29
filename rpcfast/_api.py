"""The functions that users call, and the life of this process's one worker."""

import atexit
import copy
import numbers
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rpcfast._future import Future
from rpcfast._group import launchers
from rpcfast._group.places import query_of
from rpcfast._info import WorkerInfo, check_name
from rpcfast._options import BackendType, Options
from rpcfast._rpc.agent import current_agent, set_current_agent
from rpcfast._rpc.arguments import seconds_from
from rpcfast._rref.rref import RRef, create
from rpcfast._worker import Worker
from rpcfast.errors import RpcError

To = str | int | WorkerInfo
_FORKED = (
    "rpcfast cannot be used in this process: it is a fork of a worker, and the connections are "
    "the parent's. Make the call in the parent, or start the child with 'spawn'."
)

_worker: Worker | None = None
_previous_group: int | None = None
_lifecycle = threading.RLock()
_inherited: list[Worker] = []  # never freed: their sockets and threads are the parent's


def current_worker() -> Worker:
    worker = _worker
    if worker is None:
        current_agent()  # raises, with the reason
        raise RpcError("This worker is shutting down.")
    return worker


def is_available() -> bool:
    """Always True. Programs written for torch ask, since some of its builds have no RPC."""
    return True


def init_rpc(
    name: str | None = None,
    backend: BackendType | None = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: Options | None = None,
) -> None:
    """Join a group, and return when it is complete.

    What is left out comes from the launcher's environment, and `name` defaults to `worker{rank}`.
    With no world size anywhere the group is elastic: workers join and leave at any time.
    """
    if backend is not None and getattr(backend, "name", None) != "TENSORPIPE":
        raise TypeError(f"backend must be None or BackendType.TENSORPIPE, not {backend!r}")
    options = Options() if rpc_backend_options is None else rpc_backend_options
    if not isinstance(options, Options):
        raise TypeError(f"rpc_backend_options must be an rpcfast.Options, not {options!r}")
    query = query_of(options.init_method)
    given_rank = _count("rank", rank, 0, query)
    given_size = _count("world_size", world_size, 1, query)
    start_worker(name, *launchers.rank_and_size(given_rank, given_size), options)


def _count(argument: str, value: object, minimum: int, query: dict[str, str]) -> int | None:
    if value is None or value == -1:
        text = query.get(argument)
        if text is None:
            return None
        value = int(text) if text.isdecimal() else text
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError(f"{argument} must be an int, not {value!r}")
    if not minimum <= int(value) < 2**31:
        raise ValueError(f"{argument} must be at least {minimum} and below 2**31, not {value}")
    return int(value)


def start_worker(
    name: str | None,
    rank: int | None,
    world_size: int | None,
    options: Options,
    check: Callable[[], None] | None = None,
) -> None:
    """`init_rpc` without a look at the launcher. While it waits, `check` may raise."""
    global _worker
    if name is not None:
        check_name(name)
    with _lifecycle:
        if _worker is not None:
            raise RpcError("rpcfast is already initialized. Call shutdown first.")
        worker = Worker(copy.copy(options), world_size)
        try:
            worker.join(name, rank, _previous_group, check)
            _worker = worker
            worker.serve()
        except BaseException:
            _worker = None
            set_current_agent(None, "rpcfast is not initialized: init_rpc failed.")
            worker.close()
            raise
    # Registered anew, to run before the exit handlers of what has been imported since.
    atexit.unregister(_close_at_exit)
    atexit.register(_close_at_exit)
    if "multiprocessing.util" in sys.modules:  # its children skip atexit
        sys.modules["multiprocessing.util"].Finalize(None, _close_at_exit, exitpriority=-1)


def shutdown(graceful: bool = True, timeout: float = 0) -> None:
    """Leave the group and release everything. Does nothing if this process is not in one.

    A graceful shutdown serves until every worker has called it and all are idle; lost workers do
    not count. In an elastic group it waits only for the calls that this worker is part of.
    After `timeout` seconds (0 is no limit), or on Ctrl-C, it closes at once and raises.
    """
    seconds_from(timeout, 0)
    worker = _worker
    if worker is None:
        return
    if graceful and worker.agent.runs_this_thread():
        raise RpcError(
            "A graceful shutdown inside a handler or a callback would wait for itself. "
            "Signal the main thread, or pass graceful=False."
        )
    try:
        if graceful:
            worker.wait_for_group(max(timeout, 0))
    finally:
        _close(worker)


def _close(worker: Worker) -> None:
    global _worker, _previous_group
    with _lifecycle:
        if _worker is not worker:
            return
        try:
            worker.close()
        finally:
            _worker, _previous_group = None, worker.group.id
            set_current_agent(None, "rpcfast has shut down. Call init_rpc to start again.")


def _close_at_exit() -> None:
    shutdown(graceful=False)


def _after_fork() -> None:
    global _worker, _previous_group, _lifecycle
    _lifecycle, _previous_group = threading.RLock(), None
    if _worker is not None:
        _inherited.append(_worker)
        _worker = None
        set_current_agent(None, _FORKED)
        _inherited[-1].detach()


os.register_at_fork(after_in_child=_after_fork)


def rpc_sync(
    to: To,
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = -1,
) -> Any:
    """Run `func(*args, **kwargs)` on a worker and return its result.

    `timeout` is in seconds: -1 is `Options.rpc_timeout`, and 0 is no limit.
    """
    agent = current_agent()
    return agent.caller.call_sync(agent.find(to), func, args, kwargs, timeout)


def rpc_async(
    to: To,
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = -1,
) -> Future[Any]:
    """Like `rpc_sync`, but return a future. The arguments are captured before it returns."""
    agent = current_agent()
    return agent.caller.call(agent.find(to), "rpc_async", func, args, kwargs, timeout)


def remote(
    to: To,
    func: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = -1,
) -> RRef[Any]:
    """Like `rpc_async`, but leave the result on that worker and return a reference to it."""
    worker = current_worker()
    return create(worker.rrefs.registry, worker.agent.find(to), func, args, kwargs, timeout)


async def wait_for_room(to: To) -> None:
    """Wait, without blocking the event loop, until a call to this worker would not block."""
    agent = current_agent()
    peer = agent.find(to)
    while (room := agent.caller.room(peer)) is not None:
        await room


def get_worker_info(worker_name: To | None = None) -> WorkerInfo:
    """A worker's name and rank; this worker's by default."""
    agent = current_agent()
    return (agent.own if worker_name is None else agent.find(worker_name)).info


def get_worker_infos() -> list[WorkerInfo]:
    """The workers that are in the group now, by rank."""
    return [peer.info for peer in current_agent().live_peers() if not peer.leaving]


def all_gather(
    obj: Any, worker_names: Iterable[To] | None = None, timeout: float = -1
) -> dict[str, Any]:
    """Wait until all the workers have called this, and return each one's `obj` by name.

    The default is the whole group. Raises WorkerLost if one of them is lost.
    """
    return current_worker().gatherer.all_gather(obj, worker_names, timeout)


def barrier(worker_names: Iterable[To] | None = None, timeout: float = -1) -> None:
    """`all_gather` with nothing to gather."""
    all_gather(None, worker_names, timeout)


def subscribe(callback: Callable[[str, WorkerInfo], object]) -> Callable[[], None]:
    """Call `callback(event, worker)` on each "joined", "left" and "lost", in order.

    Returns a function that ends the subscription.
    """
    if not callable(callback):
        raise TypeError(f"subscribe needs a callable, not {callback!r}")
    return current_worker().subscribe(callback)


def debug_info() -> dict[str, Any]:
    """This worker's counts of calls, bytes and RRefs, and its calls in flight."""
    return current_worker().facts()
