"""The functions through which users make calls and look at their group."""

from collections.abc import (
    AsyncIterator,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from functools import partial
from typing import Any, Protocol, TypeVar, overload, runtime_checkable

from rpcfast._config.worker_info import WorkerInfo
from rpcfast._rpc.agent import current_agent
from rpcfast._rpc.stream import Stream
from rpcfast._rref.reference import broadcast_to, start_creation
from rpcfast._rref.rref import RRef
from rpcfast._runtime.future import Future
from rpcfast._worker.debug_info import describe_worker
from rpcfast._worker.lifecycle import current_worker

To = str | int | WorkerInfo
Args = Sequence[Any] | None
Kwargs = Mapping[str, Any] | None
_T = TypeVar("_T")
Later = Coroutine[Any, Any, _T] | Future[_T]  # from an `async def`, or from `async_execution`


@overload
def remote(
    to: To,
    func: Callable[..., Later[_T]],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float = -1,
) -> RRef[_T]: ...
@overload
def remote(
    to: To, func: Callable[..., _T], args: Args = None, kwargs: Kwargs = None, timeout: float = -1
) -> RRef[_T]: ...
def remote(
    to: To,
    func: Callable[..., Any],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float = -1,
) -> RRef[Any]:
    """Like `rpc_async`, but leave the result on that worker and return a reference to it."""
    worker = current_worker()
    owner = worker.agent.find(to)
    return start_creation(RRef, worker.rrefs.registry, owner, func, args, kwargs, timeout)


def stream(
    to: To,
    func: Callable[..., Iterator[_T] | AsyncIterator[_T]],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float = -1,
    *,
    ahead: int = 16,
) -> Stream[_T]:
    """Run a generator or async generator function on a worker, and return its items as they come.

    It runs at most `ahead` items in front of the reader. `timeout` is for each wait for an item.
    """
    agent = current_agent()
    return agent.caller.stream(agent.find(to), func, args, kwargs, timeout, ahead)


@overload
def broadcast(
    targets: Iterable[To | RRef[Any]],
    func: Callable[..., Later[_T]],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float = -1,
) -> list[Future[_T]]: ...
@overload
def broadcast(
    targets: Iterable[To | RRef[Any]],
    func: Callable[..., _T],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float = -1,
) -> list[Future[_T]]: ...
def broadcast(
    targets: Iterable[To | RRef[Any]],
    func: Callable[..., Any],
    args: Args = None,
    kwargs: Kwargs = None,
    timeout: float = -1,
) -> list[Future[Any]]:
    """Call `func` on each target, and return their futures. The arguments are serialized once.

    For a target that is an RRef, `func` runs on its owner and gets its value first.
    """
    worker = current_worker()
    if isinstance(targets, str | bytes) or not isinstance(targets, Iterable):
        raise TypeError(
            f"broadcast needs a list of workers or RRefs, not {targets!r}. "
            "For one target, write [target]."
        )
    found = [each if isinstance(each, RRef) else worker.agent.find(each) for each in targets]
    return broadcast_to(worker.rrefs.registry, [*found], func, args, kwargs, timeout)


@runtime_checkable
class _Routed(Protocol):
    """A service's handle, which is defined in a higher layer."""

    def _room(self) -> Future[Any] | None: ...


async def wait_for_room(to: To | RRef[Any] | _Routed) -> None:
    """Wait, without blocking the event loop, until a call would be sent at once.

    `to` is a worker, an RRef or a service's handle.
    """
    agent = current_agent()
    if isinstance(to, _Routed):
        ask = to._room
    else:
        ask = partial(agent.caller.room, to._owner if isinstance(to, RRef) else agent.find(to))
    while (room := ask()) is not None:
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
