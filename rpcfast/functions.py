"""Decorators for the functions and classes that calls reach."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from rpcfast._rpc.targets import DEFERRED_MARK
from rpcfast._rref.slot import SERIAL_MARK

__all__ = ["async_execution", "one_at_a_time"]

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

    They run in order of arrival. A deferred or `async def` method keeps its turn until it ends.
    """
    if not isinstance(cls, type):
        raise TypeError(f"one_at_a_time decorates a class, not {cls!r}")
    setattr(cls, SERIAL_MARK, True)
    return cls
