"""Decorators for the functions and classes that calls reach."""

import functools
import inspect
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from rpcfast._config.checks import check_count, check_seconds
from rpcfast._rpc.batches import check_results
from rpcfast._rpc.plugins import name_of
from rpcfast._rpc.targets import DEFERRED_MARK
from rpcfast._runtime.pinning import SERIAL_MARK

__all__ = ["async_execution", "batched", "one_at_a_time"]

_P = ParamSpec("_P")
_R = TypeVar("_R")
_C = TypeVar("_C", bound=type)


def async_execution(fn: Callable[_P, _R]) -> Callable[_P, _R]:
    """Mark a function that returns a future. Its call is answered when that future is done, and
    holds no thread meanwhile. Put `@staticmethod` or `@classmethod` above this decorator."""
    if not callable(fn) or isinstance(fn, staticmethod):
        raise TypeError(
            f"async_execution needs a function, not {fn!r}. "
            "@staticmethod and @classmethod go above it."
        )

    @functools.wraps(fn)
    def deferred(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return fn(*args, **kwargs)

    setattr(deferred, DEFERRED_MARK, fn)
    return deferred


def one_at_a_time(cls: _C) -> _C:
    """Mark a class whose methods, when called through an RRef's proxies, must not overlap.

    They run in order of arrival, on the thread that built the object. A deferred or `async def`
    method keeps its turn until it ends.
    """
    if not isinstance(cls, type):
        raise TypeError(f"one_at_a_time decorates a class, not {cls!r}")
    setattr(cls, SERIAL_MARK, True)
    return cls


class _Batching(Protocol):
    @overload
    def __call__(
        self, fn: Callable[..., Coroutine[Any, Any, Sequence[_R]]], /
    ) -> Callable[..., Coroutine[Any, Any, _R]]: ...
    @overload
    def __call__(self, fn: Callable[..., Sequence[_R]], /) -> Callable[..., _R]: ...
    @overload
    def __call__(self, fn: Callable[..., Any], /) -> Callable[..., Any]: ...


def batched(max_size: int, max_wait: float) -> _Batching:
    """Turn a function or method from a list of items to a list of results into one of one item.

    Remote calls to it are gathered, and run together once there are `max_size` of them, or
    `max_wait` seconds after the first. A local call is a batch of one. An exception among the
    results is raised for that item alone.
    """
    max_size, max_wait = check_count("max_size", max_size, 1), check_seconds("max_wait", max_wait)

    def decorate(fn: Any, /) -> Any:
        arity = _batched_arity(fn)
        single = (_single_async if inspect.iscoroutinefunction(fn) else _single)(fn, arity)
        functools.update_wrapper(single, fn)
        setattr(single, DEFERRED_MARK, (fn, max_size, max_wait, arity))
        return single

    return decorate


def _batched_arity(fn: Any) -> int:
    """1 for a function, and 2 for a method."""
    if not callable(fn) or isinstance(fn, staticmethod | type):
        raise TypeError(
            f"batched decorates a function, not {fn!r}. @staticmethod and @classmethod go above it."
        )
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError(f"A batched function returns a list, but {name_of(fn)} is a generator.")
    if hasattr(fn, DEFERRED_MARK):
        raise TypeError(f"{name_of(fn)} is batched or async_execution already. Use `async def`.")
    required = [
        each
        for each in inspect.signature(fn).parameters.values()
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    if len(required) not in (1, 2) or required[-1].kind is inspect.Parameter.KEYWORD_ONLY:
        raise TypeError(
            "A batched function takes one list of items, after `self` if it is a method, but "
            f"{name_of(fn)} takes {inspect.signature(fn)}. Put several values in one tuple."
        )
    return len(required)


def _batch_of_one(fn: Any, arity: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs or len(args) != arity:
        raise TypeError(
            f"{name_of(fn)} is batched, so each call passes one item, by position. "
            "Put several values in one tuple."
        )
    return fn(*args[:-1], [args[-1]])


def _only_result(fn: Any, results: Any) -> Any:
    (result,) = check_results(name_of(fn), results, 1)
    if isinstance(result, Exception):
        raise result
    return result


def _single(fn: Any, arity: int) -> Callable[..., Any]:
    def single(*args: Any, **kwargs: Any) -> Any:
        return _only_result(fn, _batch_of_one(fn, arity, args, kwargs))

    return single


def _single_async(fn: Any, arity: int) -> Callable[..., Any]:
    async def single(*args: Any, **kwargs: Any) -> Any:
        return _only_result(fn, await _batch_of_one(fn, arity, args, kwargs))

    return single
