"""Checks of the counts and the times that users pass. Each returns a plain int or float."""

import math
import numbers
from collections.abc import Callable
from typing import Any, TypeVar

_T = TypeVar("_T")


def as_count(value: Any, minimum: int = 0, bits: int = 62) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool):
        raise TypeError("must be an int")
    if int(value) < minimum:
        raise ValueError(f"must be at least {minimum}" if minimum else "must not be negative")
    if int(value) >= 1 << bits:
        raise ValueError(f"must be below 2**{bits}")
    return int(value)


def as_seconds(value: Any, minimum: float = 0, positive: bool = False) -> float:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError("must be a number of seconds")
    if not minimum <= float(value) < math.inf or (positive and not value):
        raise ValueError(f"must be finite and {'above' if positive else 'at least'} {minimum}")
    return float(value)


def check_count(name: str, value: object, minimum: int = 0, *, bits: int = 62) -> int:
    return _named(name, as_count, value, minimum, bits)


def check_seconds(name: str, value: object, *, positive: bool = False) -> float:
    return _named(name, as_seconds, value, 0, positive)


def _named(name: str, convert: Callable[..., _T], value: object, *limits: object) -> _T:
    try:
        return convert(value, *limits)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} {error}, but is {value!r}") from None
