"""Decorator wrappers for functions whose work starts after the call has returned.

Each is a real function of the same kind as the one that it wraps, so that `inspect` and asyncio
recognize it. A coroutine is timed from its first step to its result, waits included. A generator
is timed only while it runs: what the consumer does between items is not its time, nor its child.
"""

import sys
from collections.abc import AsyncGenerator, Callable, Generator
from types import CodeType
from typing import Any


def code_of(function: Any) -> CodeType | None:
    """The code that runs in the end, beneath any other decorators."""
    import inspect

    code = getattr(inspect.unwrap(function), "__code__", None)
    return code if isinstance(code, CodeType) else None


def wrap_resumable(function: Any, site: Any) -> Callable[..., Any] | None:
    """Return a wrapper that records through `site`, or None for an ordinary function."""
    import inspect

    if inspect.iscoroutinefunction(function):
        return _wrap_coroutine(function, site)
    if inspect.isgeneratorfunction(function):
        return _wrap_generator(function, site)
    if inspect.isasyncgenfunction(function):
        return _wrap_async_generator(function, site)
    return None


def wrap_in_function(site: Any) -> Callable[..., Any]:
    """For an ordinary function, where nothing but a real function will do."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return site(*args, **kwargs)

    # torch.compile keeps a limited number of graphs for each code object.
    wrapper.__code__ = wrapper.__code__.replace()
    return wrapper


def _wrap_coroutine(function: Any, site: Any) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        record = site._begin(args, kwargs)
        if record is None:
            return await function(*args, **kwargs)
        try:
            value = await function(*args, **kwargs)
        except BaseException as error:
            record._finish(error, None)
            raise
        record._finish(None, value)
        return value

    return wrapper


def _wrap_generator(function: Any, site: Any) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        generator = function(*args, **kwargs)
        record = site._begin(args, kwargs)
        if record is None:
            return (yield from generator)
        step, given = generator.send, None
        while True:
            try:
                item = step(given)
            except StopIteration as stop:
                record._finish(None, stop.value)
                return stop.value
            except BaseException as error:
                record._finish(None if isinstance(error, GeneratorExit) else error, None)
                raise
            record._suspend()
            try:
                step, given = generator.send, (yield item)
            except BaseException as error:
                step, given = generator.throw, error
            record._resume()

    return wrapper


def _wrap_async_generator(function: Any, site: Any) -> Callable[..., Any]:
    async def wrapper(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
        generator = function(*args, **kwargs)
        record = site._begin(args, kwargs)
        step = _first_step(generator)
        while True:
            try:
                item = await step
            except BaseException as error:
                ended = isinstance(error, StopAsyncIteration | GeneratorExit)
                if record is not None:
                    record._finish(None if ended else error, None)
                if isinstance(error, StopAsyncIteration):
                    return
                raise
            if record is not None:
                record._suspend()
            try:
                step = generator.asend((yield item))
            except BaseException as error:
                step = generator.athrow(error)
            if record is not None:
                record._resume()

    return wrapper


def _first_step(generator: AsyncGenerator[Any, Any]) -> Any:
    """Start a generator unknown to the event loop, which closes the wrapper and so closes this."""
    hooks = sys.get_asyncgen_hooks()
    sys.set_asyncgen_hooks(None, lambda _: None)
    try:
        return generator.asend(None)
    finally:
        sys.set_asyncgen_hooks(*hooks)
