"""What lets asyncio and concurrent.futures wait for our futures. It imports neither."""

import sys
import threading
from collections.abc import Callable
from typing import Any


def is_on_asyncio_loop() -> bool:
    """Whether an event loop is running on this thread."""
    running_loop = getattr(sys.modules.get("asyncio"), "_get_running_loop", None)
    return running_loop is not None and running_loop() is not None


def do_nothing() -> None:
    """Entering any Python function lets the interpreter catch up with its chores."""


def call_on_loop(loop: Any, function: Callable[..., object], *args: object) -> None:
    """From any thread. A loop that has closed has nobody left to tell."""
    try:
        loop.call_soon_threadsafe(function, *args)
    except RuntimeError:
        if not loop.is_closed():
            raise


class LoopSignal:
    """Wakes the asyncio task that awaits a future."""

    __slots__ = ("loop", "signal")

    def __init__(self, loop: Any, signal: Any) -> None:
        self.loop, self.signal = loop, signal

    def __call__(self, _future: object) -> None:
        call_on_loop(self.loop, self._fire)

    def _fire(self) -> None:
        if not self.signal.done():
            self.signal.set_result(None)


class LoopCallback:
    """A done-callback that runs on the asyncio loop which added it. It equals that callback."""

    def __init__(self, callback: Callable[[Any], object]) -> None:
        self._loop, self._callback = sys.modules["asyncio"].get_running_loop(), callback

    def __call__(self, future: object) -> None:
        call_on_loop(self._loop, self._callback, future)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._callback

    def __hash__(self) -> int:
        return hash(self._callback)


class StandardState:
    """A future's state as concurrent.futures keeps it: it changes only under the condition."""

    def __init__(self) -> None:
        self.condition = threading.Condition()
        self.name = "PENDING"
        self.waiters: list[Any] = []

    def update(self, future: Any) -> None:
        with self.condition:
            if self.name != "PENDING" or not future.done():
                return
            self.name = "FINISHED"
            for waiter in self.waiters:
                if future.cancelled():
                    waiter.add_cancelled(future)
                elif future.exception() is None:
                    waiter.add_result(future)
                else:
                    waiter.add_exception(future)
