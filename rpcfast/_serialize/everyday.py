"""Reducers for everyday values of the standard library, which let them travel in an outline.

Pickle spends most of its time for such a value on looking up its class by name, on both sides.
"""

import enum
import sys
from collections.abc import Callable
from typing import Any

from rpcfast._serialize.plain import plain_loader

Reducer = Callable[[Any, Any], Any]
_HOOKS = "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getnewargs_ex__"
# Each of these exact classes is called with the plain arguments that its own `__reduce__` gives.
_CALLED = {
    "datetime": {"date", "datetime", "time", "timedelta"},
    "decimal": {"Decimal"},
    "fractions": {"Fraction"},
    "pathlib": {"PosixPath", "PurePosixPath"},
    "builtins": {"range", "slice"},
}


def find_reducer(cls: type) -> Reducer | None:
    if cls.__name__ in _CALLED.get(library := str(cls.__module__).partition(".")[0], ()):
        return _reduce_called if getattr(sys.modules[library], cls.__name__) is cls else None
    if issubclass(cls, enum.Enum) and _has_hooks_of(cls, enum.Enum):
        return _reduce_choice
    if issubclass(cls, tuple) and not cls.__dictoffset__ and _has_hooks_of(cls, tuple):
        get_arguments = getattr(cls, "__getnewargs__", None)
        if getattr(get_arguments, "__module__", None) == "collections":
            return _reduce_named_tuple
    return None


def _has_hooks_of(cls: type, base: type) -> bool:
    own = [hook for hook in _HOOKS if base is tuple or hook == "__reduce_ex__"]
    return all(getattr(cls, hook, None) is getattr(base, hook, None) for hook in own)


def _reduce_called(value: Any, _payload: object) -> Any:
    cls, arguments = value.__reduce_ex__(5)
    return _call, (cls, *arguments)


@plain_loader
def _call(cls: Any, *arguments: Any) -> Any:
    return cls(*arguments)


def _reduce_choice(choice: Any, _payload: object) -> Any:
    cls = type(choice)
    if cls._member_map_.get(choice._name_) is not choice:  # a combination of flags
        return NotImplemented
    return _choice, (cls, choice._name_)


@plain_loader
def _choice(cls: Any, name: str) -> Any:
    return cls._member_map_[name]


def _reduce_named_tuple(value: Any, _payload: object) -> Any:
    return _named_tuple, (type(value), *value)


@plain_loader
def _named_tuple(cls: Any, *fields: Any) -> Any:
    return cls.__new__(cls, *fields)
