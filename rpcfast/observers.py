"""Callbacks on the start and end of scopes, operators and calls.

Everything here may be used from any thread, and from inside a callback.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from rpcfast._observe.observer import Observer, add_callbacks, paused
from rpcfast._observe.record import SCOPE_NAMES, Record

__all__ = ["Observer", "Record", "add", "debug_info", "get_debug_info", "paused"]

_debug_info: ContextVar[Any] = ContextVar("rpcfast_debug_info", default=None)


def add(
    start: Callable[[Record], Any] | None,
    end: Callable[[Record, Any], object] | None = None,
    *,
    sampling_prob: float = 1.0,
    scopes: str | Iterable[str] | None = None,
    needs_inputs: bool = False,
    needs_outputs: bool = False,
    thread_local: bool = False,
    seed: int | None = None,
) -> Observer:
    """Register an observer. What `start(record)` returns is the `state` of `end(record, state)`.

    `scopes` chooses among "operator", "user" and "call". Each record is observed with probability
    `sampling_prob`, and a `seed` makes that choice repeatable. A `thread_local` observer sees this
    thread, and the callbacks, forks and tasks that it starts from now on.
    """
    for callback in start, end:
        if callback is not None and not callable(callback):
            raise TypeError(f"An observer's callback must be callable or None, not {callback!r}")
    if start is None and end is None:
        raise TypeError("An observer needs a start callback, an end callback or both")
    if not hasattr(sampling_prob, "__float__"):
        raise TypeError(f"sampling_prob must be a number from 0 to 1, not {sampling_prob!r}")
    return add_callbacks(
        start, end, _mask(scopes), sampling_prob, seed, needs_inputs, needs_outputs, thread_local
    )


def _mask(scopes: str | Iterable[str] | None) -> int:
    names = SCOPE_NAMES if scopes is None else [scopes] if isinstance(scopes, str) else list(scopes)
    if not names or any(name not in SCOPE_NAMES for name in names):
        raise ValueError(f"scopes must be one or more of {SCOPE_NAMES}, not {scopes!r}")
    return sum(1 << SCOPE_NAMES.index(name) for name in set(names))


@contextmanager
def debug_info(value: object) -> Iterator[None]:
    """Hold `value` for the block, and for the callbacks, forks and tasks that it starts."""
    token = _debug_info.set(value)
    try:
        yield
    finally:
        _debug_info.reset(token)


def get_debug_info() -> Any:
    """Return the value of the innermost `debug_info` block, or None."""
    return _debug_info.get()
