"""The functions through which users make calls and look at their group."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rpcfast._config.worker_info import WorkerInfo
from rpcfast._rpc.agent import current_agent
from rpcfast._rref.rref import RRef, create
from rpcfast._runtime.future import Future
from rpcfast._worker.debug_info import describe_worker
from rpcfast._worker.lifecycle import current_worker

To = str | int | WorkerInfo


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
    return current_worker().barriers.all_gather(obj, worker_names, timeout)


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
    return describe_worker(current_worker())
