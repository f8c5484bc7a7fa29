"""A call to a service that is sent later, or more than once."""

import contextvars
import math
import sys
import time
from collections.abc import Callable, Generator
from functools import partial
from typing import Any, Protocol, Self

from rpcfast._rpc.agent import Agent
from rpcfast._rpc.plugins import call_being_served
from rpcfast._runtime.future import Future, try_set_exception, try_set_result
from rpcfast._services.interceptors import Attempt, Endpoint, give_up_awaiting
from rpcfast._services.table import Entry
from rpcfast.errors import CallCancelled

_IMMUTABLE = frozenset([int, float, bool, str, bytes, type(None)])
_CALL_BYTES = 4096  # about what a held call takes, besides its arguments


class Way(Protocol):
    """What a call needs of its `router.Route`."""

    agent: Agent
    entry: Entry | None
    numbers: Any

    def least_busy(self, excluded: tuple[Endpoint, ...] = ()) -> Endpoint | None: ...
    def hold(self, number: int, size: int, budget: "Budget") -> Future[Endpoint]: ...
    def expire_at(self, waiter: Future[Endpoint], budget: "Budget") -> None: ...
    def expect_back(self, endpoint: Endpoint, calls: int) -> None: ...


class Budget:
    """The time and the attempts that one call has left."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.deadline = seconds, time.monotonic() + seconds
        self._losses = 0
        self._refusers: tuple[Endpoint, ...] = ()
        self._alternative: Endpoint | None = None

    @property
    def may_have_run(self) -> bool:
        return self._losses > 0

    def left(self) -> float:
        return max(self.deadline - time.monotonic(), 1e-3)

    def as_timeout(self) -> float:
        return 0 if self.deadline == math.inf else round(self.left(), 3)

    def allows(self, failed: Attempt, route: Way) -> bool:
        """Whether to make another attempt. After a refusal it goes to `take_alternative()`."""
        if failed.was_refused:
            self._refusers += (failed.endpoint,)
            self._alternative = route.least_busy(self._refusers)
            return self._alternative is not None
        self._losses += failed.was_lost and failed.was_sent
        return failed.was_lost and self._losses <= (route.entry.retries if route.entry else 0)

    def take_alternative(self) -> Endpoint | None:
        endpoint, self._alternative = self._alternative, None
        return endpoint


def _save(agent: Agent, args: Any, kwargs: Any) -> tuple[Callable[[], Any], int]:
    """A function that gives the arguments as they are now, and their size."""
    if not kwargs and _IMMUTABLE.issuperset(map(type, args)):
        return lambda: (args, kwargs), sum(map(sys.getsizeof, args))
    captured = agent.packer.capture((args, kwargs))
    size = len(captured) if isinstance(captured, bytes) else captured.size
    return partial(agent.packer.restore, captured), size


class RoutedCall(Future[Any]):
    """Stands for each attempt in turn. `send(attempt, args, kwargs)` makes one.

    Whichever completes a waiter first, a replica or a cancellation, decides if the call is sent.
    """

    def __init__(
        self,
        route: Way,
        budget: Budget,
        send: Callable[[Attempt, Any, Any], Future[Any]],
        args: Any,
        kwargs: Any,
    ) -> None:
        super().__init__()
        self._route, self._budget, self._send = route, budget, send
        self._load: Callable[[], Any] | None
        self._load, self._size = _save(route.agent, args, kwargs)
        self._number, self._series = next(route.numbers), route.agent.caller.series()
        self._context = contextvars.copy_context()
        self._waiter: Future[Endpoint] | None = None
        self._call: Future[Any] | None = None
        self._withdraw: Callable[[Future[Any]], object] | None = None  # once it is unwanted
        self._was_cancelled = False

    def start(self, endpoint: Endpoint | None, args: Any, kwargs: Any) -> None:
        if endpoint is None:
            self._hold()
        else:
            self._attempt(endpoint, args, kwargs)

    def _hold(self) -> None:
        self._call = None
        waiter = self._route.hold(self._number, self._size + _CALL_BYTES, self._budget)
        self._waiter = waiter
        self._route.expire_at(waiter, self._budget)
        # The thread that releases the calls in order must find this there, or none has come yet.
        waiter.add_done_callback(self._released)

    def _released(self, waiter: Future[Endpoint]) -> None:
        if waiter.exception() is None:
            self._send_saved(waiter.value())
        else:
            self._finish_later(waiter)

    def _send_saved(self, endpoint: Endpoint) -> None:
        """As the thread that made the call would send it, so that it keeps its place in order."""
        caller = self._route.agent.caller
        own_series = caller.series(self._series)
        try:
            if self._withdraw is not None or self._load is None:
                raise CallCancelled("The call was cancelled before it was sent.")
            self._context.copy().run(self._attempt, endpoint, *self._load())
        except Exception as error:
            failed: Future[Any] = Future()
            failed.set_exception(error)
            self._finish_later(failed)
        finally:
            caller.series(own_series)

    def _attempt(self, endpoint: Endpoint, args: Any, kwargs: Any) -> None:
        attempt = Attempt(endpoint)
        self._route.expect_back(endpoint, 1)
        try:
            call = self._call = self._send(attempt, args, kwargs)
        except BaseException:
            self._route.expect_back(endpoint, -1)
            raise
        if self._withdraw is not None:
            self._withdraw(call)
        if call.done():  # and a user's callback must not hold up the calls behind it
            self._attempt_ended(attempt, call, self._finish_later)
        else:
            call.add_done_callback(lambda _: self._attempt_ended(attempt, call, self._finish))

    def _attempt_ended(
        self, attempt: Attempt, call: Future[Any], finish: Callable[[Future[Any]], object]
    ) -> None:
        goes_on = self._withdraw is None and self._budget.allows(attempt, self._route)
        if goes_on:
            call.exception()
            if endpoint := self._budget.take_alternative():
                self._send_saved(endpoint)
            else:
                self._hold()
        self._route.expect_back(attempt.endpoint, -1)
        if not goes_on:
            finish(call)

    def _finish_later(self, source: Future[Any]) -> None:
        source.exception()
        if self._route.agent.own.lost_because is None:
            self._route.agent.loop.spawn(self._finish, (source,))
        else:
            self._finish(source)

    def _finish(self, source: Future[Any]) -> None:
        self._was_cancelled = source.cancelled()
        self._load = self._call = self._waiter = None
        if (error := source.exception()) is None:
            try_set_result(self, source.value())
        else:
            try_set_exception(self, error)

    def _give_up(self, withdraw: Callable[[Future[Any]], object]) -> None:
        """The call is sent no more. `withdraw` is applied to an attempt that is on its way."""
        self._withdraw = withdraw
        if (call := self._call) is not None:
            withdraw(call)
        elif (waiter := self._waiter) is not None:
            waiter.cancel()

    def cancel(self) -> bool:
        """Stop the call if it has not started, and say whether it was stopped."""
        if self._budget.may_have_run:
            return False
        waiter, source = self._waiter, self._call
        if waiter is not None and waiter.cancel():
            source = waiter
        elif source is None or not source.cancel():
            return self.cancelled()
        self._finish(source)
        return True

    def cancelled(self) -> bool:
        return self.done() and self._was_cancelled

    def interrupt(self) -> None:
        """Ask the service to stop the call, and return at once."""
        self._give_up(lambda call: call.interrupt())

    def __await__(self) -> Generator[Any, None, Any]:
        try:
            return (yield from super().__await__())
        except BaseException:
            served = call_being_served()
            if served is not None and served.is_stopping:
                self.interrupt()
            elif not self.done():
                self._give_up(give_up_awaiting)
            raise


class HeldStream:
    """A stream that was asked for on an asyncio loop while its service had no instance."""

    def __init__(self, opening: Future[Any]) -> None:
        self._opening = opening

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._opening.wait())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        # By way of another future, since a wait that is cancelled does not end a stream.
        return await anext(await self._opening.then(Future.value))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_error: object) -> None:
        self.close()

    def close(self) -> None:
        self._opening.interrupt()
        self._opening.add_done_callback(lambda done: done.exception() or done.value().close())

    async def aclose(self) -> None:
        self.close()
