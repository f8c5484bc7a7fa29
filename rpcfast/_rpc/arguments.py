"""Checks of what users pass to a call. The usual cases are dealt with before they get here."""

import math
import numbers
from typing import Any


def seconds_from(timeout: Any, default: float) -> float:
    """A call's timeout as a positive number: -1 is the default, and 0 is infinity."""
    if not isinstance(timeout, numbers.Real):
        raise TypeError(f"timeout must be a number of seconds, not {timeout!r}")
    seconds = default if timeout == -1 else float(timeout)
    if not seconds >= 0:
        raise ValueError(f"timeout must be positive, 0 for none or -1 for the default: {timeout}")
    return seconds or math.inf


def as_arguments(args: object) -> tuple[Any, ...]:
    if args is None:
        return ()
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"args must be a tuple or a list, not {type(args).__name__}. "
            "For one argument, write args=(value,)."
        )
    return tuple(args)


def as_keywords(kwargs: Any) -> dict[str, Any]:
    if not hasattr(kwargs, "keys"):
        raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")
    return dict(kwargs)


def check_callable(function: object) -> None:
    if not callable(function):
        raise TypeError(f"The function to call must be callable, not {function!r}")
