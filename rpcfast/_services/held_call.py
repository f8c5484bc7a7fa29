"""The future of a call that waits for its service to have an instance."""

import contextlib
from collections.abc import Callable, Generator
from typing import Any

from rpcfast._rpc.plugins import call_being_served
from rpcfast._rref.rref import RRef
from rpcfast._runtime.future import Future, try_set_exception, try_set_result


class HeldCall(Future[Any]):
    """Once `waiter` has the instance, `send(instance)` makes the call, and this stands for it.

    Whichever completes the waiter first, its instance or a cancellation, decides if it is sent.
    """

    def __init__(
        self,
        waiter: Future[RRef[Any]],
        send: Callable[[RRef[Any]], Future[Any]],
        spawn: Callable[..., object],
    ) -> None:
        super().__init__()
        self._waiter: Future[RRef[Any]] | None = waiter
        self._call: Future[Future[Any]] = Future()
        waiter.add_done_callback(lambda found: self._begin(found, send, spawn))

    def _begin(
        self,
        found: Future[RRef[Any]],
        send: Callable[[RRef[Any]], Future[Any]],
        spawn: Callable[..., object],
    ) -> None:
        self._waiter = None  # it would keep the instance alive
        call: Future[Any] = found
        if found.exception() is None:
            try:
                call = send(found.value())
            except Exception as error:
                call = Future()
                call.set_exception(error)
        self._call.set_result(call)
        if call is not found and call.done():
            spawn(self._end, (call,))  # a user's callback must not hold up the calls behind it
        else:
            call.add_done_callback(self._end)

    def _end(self, call: Future[Any]) -> None:
        if (error := call.exception()) is None:
            try_set_result(self, call.value())
        else:
            try_set_exception(self, error)

    def _withdraw(self) -> bool:
        waiter = self._waiter
        return waiter is not None and waiter.cancel()

    def cancel(self) -> bool:
        """Stop the call if it has not started, and say whether it was stopped."""
        was_stopped = self._withdraw() or self._call.wait().cancel()
        if was_stopped:
            self._end(self._call.wait())
        return was_stopped

    def cancelled(self) -> bool:
        return self.done() and self._call.wait().cancelled()

    def interrupt(self) -> None:
        """Ask the service to stop the call, and return at once."""
        if not self._withdraw():
            self._call.add_done_callback(lambda call: call.value().interrupt())

    def __await__(self) -> Generator[Any, None, Any]:
        # The call itself is awaited, since it knows what a cancelled awaiter means for it.
        try:
            call = yield from self._call.__await__()
        except BaseException:
            served = call_being_served()
            if served is not None and served.is_stopping:
                self.interrupt()  # it may have been sent since the task last ran
            else:
                self._withdraw()
            raise
        with contextlib.suppress(Exception):  # this future gets the error too
            yield from call.__await__()
        return (yield from super().__await__())
