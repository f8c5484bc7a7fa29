"""Futures, and ways to combine them. Replaces `torch.futures`.

The functions here also take torch's futures and those of `concurrent.futures`.
"""

import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from rpcfast._runtime.future import Future, adopt, try_set_result
from rpcfast._runtime.thread_pool import Pool
from rpcfast._runtime.wait_all import wait_all

if TYPE_CHECKING:
    import concurrent.futures

__all__ = ["Future", "as_completed", "collect_all", "fork", "to_concurrent", "wait_all"]

_T = TypeVar("_T")
_F = TypeVar("_F")


def _new_pool() -> None:
    global _pool
    _pool = Pool("rpcfast-fork", 0)


_pool: Pool
_new_pool()
os.register_at_fork(after_in_child=_new_pool)


def fork(func: Callable[..., _T], /, *args: Any, **kwargs: Any) -> Future[_T]:
    """Run `func` on a local thread, in a copy of the current context."""
    if not callable(func):
        raise TypeError(f"fork needs a callable, not {func!r}")
    return _pool.spawn(func, args, kwargs)


def _when_done(futures: list[_F], callback: Callable[[_F, object], None]) -> None:
    for future, own in zip(futures, [adopt(each) for each in futures], strict=True):
        own.add_done_callback(partial(callback, future))


def collect_all(futures: Iterable[_F]) -> Future[list[_F]]:
    """Return a future for the list of these futures, done once each has succeeded or failed."""
    members = list(futures)
    combined: Future[list[_F]] = Future()
    finished = itertools.count(1)

    def count(_member: _F, _own: object) -> None:
        if next(finished) == len(members):
            try_set_result(combined, members)

    if not members:
        combined.set_result(members)
    _when_done(members, count)
    return combined


def as_completed(futures: Iterable[_F], timeout: float | None = None) -> Iterator[_F]:
    """Yield the futures as they finish. Raises CallTimeout `timeout` seconds after this call."""
    members = list(futures)
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    arrivals: list[Future[_F]] = [Future() for _ in members]
    unfilled = arrivals[::-1]  # two threads could get the same one from an iterator
    _when_done(members, lambda member, _own: unfilled.pop().set_result(member))
    return (arrival.wait(max(0.0, deadline - time.monotonic())) for arrival in arrivals)


def to_concurrent(future: Future[_T]) -> "concurrent.futures.Future[_T]":
    """A `concurrent.futures.Future` with the same outcome, for code that takes no other class,
    such as `asyncio.wrap_future`. Cancelling it interrupts the call."""
    from rpcfast._runtime.standard_future import StandardFuture  # which is slow to import

    own = adopt(future)
    standard: concurrent.futures.Future[_T] = StandardFuture()
    is_claimed = threading.Lock()  # waiters may be told only once

    def finish(_done: object) -> None:
        if standard.cancelled():
            own.interrupt()
        if is_claimed.acquire(blocking=False) and standard.set_running_or_notify_cancel():
            if (error := own.exception()) is None:
                standard.set_result(own.value())
            else:
                standard.set_exception(error)

    standard.add_done_callback(finish)
    own.add_done_callback(finish)
    return standard
