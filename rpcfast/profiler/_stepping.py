"""Listens to torch during each step of an `async def` handler, and not while it waits.

All such handlers share one thread, so only the step says whose operators are running.
"""

import inspect
import types
from collections.abc import Callable, Generator
from typing import Any

from rpcfast.profiler._sinks import Store

_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def with_listeners(function: Any, stores: list[Store]) -> Callable[..., Any] | None:
    """Return a stand-in for an `async def` function, or None for any other."""
    plain = function.__func__ if type(function) is types.MethodType else function
    # The checks below would take a tenth of a profiled call. They also look for a mark.
    is_ordinary = type(plain) is types.FunctionType and not plain.__code__.co_flags & _ASYNC
    if is_ordinary and not plain.__dict__:
        return None
    if inspect.isasyncgenfunction(function):
        return lambda *args, **kwargs: _Items(function(*args, **kwargs), stores)
    if not inspect.iscoroutinefunction(function):
        return None

    async def stepped(*args: Any, **kwargs: Any) -> Any:
        return await _steps(function(*args, **kwargs), stores)

    return stepped


class _Items:
    """As much of an async generator as a stream uses."""

    def __init__(self, generator: Any, stores: list[Store]) -> None:
        self._generator, self._stores = generator, stores

    def __anext__(self) -> Any:
        return _steps(self._generator.__anext__(), self._stores)

    def aclose(self) -> Any:
        return _steps(self._generator.aclose(), self._stores)


@types.coroutine
def _steps(coroutine: Any, stores: list[Store]) -> Generator[Any, Any, Any]:
    step, given = coroutine.send, None
    while True:
        listeners = [store.listen() for store in stores]
        try:
            awaited = step(given)
        except StopIteration as stop:
            return stop.value
        finally:
            for listener in filter(None, listeners):
                listener.close()
        try:
            step, given = coroutine.send, (yield awaited)
        except BaseException as error:
            step, given = coroutine.throw, error
