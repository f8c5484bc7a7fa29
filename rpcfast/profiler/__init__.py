"""One profile of scopes, operators and calls, across workers."""

from typing import TYPE_CHECKING

import rpcfast._core as _core
from rpcfast._torch.compiler_watch import watch_for_compiler
from rpcfast.profiler._group import profile_group
from rpcfast.profiler._profile import profile

if TYPE_CHECKING:
    from rpcfast._core import record_function
    from rpcfast.profiler._critical_path import CriticalPath
    from rpcfast.profiler._events import Average, Averages, CallStats, FunctionEvent, Interval

__all__ = [
    "Average",
    "Averages",
    "CallStats",
    "CriticalPath",
    "FunctionEvent",
    "Interval",
    "profile",
    "profile_group",
    "record_function",
]

_core.wrap_hooks.append(watch_for_compiler)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """The classes of results are loaded on first use, to keep a worker's start quick."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name == "record_function":
            watch_for_compiler()
            globals()[name] = _core.record_function
            return _core.record_function
        from rpcfast.profiler import _critical_path, _events

        return getattr(_critical_path if name == "CriticalPath" else _events, name)
