"""Lets `torch.compile` trace through `record_function`. Importing this module sets that up.

The compiler cannot look inside an extension, so it is shown Python that does the same less the
recording.
"""

import functools
from types import MethodType
from typing import Any, Self

import torch

from rpcfast._core import record_function, set_traced_methods
from rpcfast._torch import internals


class _UnrecordedScope:
    def __init__(self, name: str, args: object) -> None:
        self.name, self.args = name, args

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        return None

    def __call__(self, function: Any) -> Any:
        return function

    def start(self) -> Self:
        return self

    def end(self, error: BaseException | None = None) -> None:
        return None

    def end_on(self, future: Any) -> Any:
        return future

    _call_end_callbacks_on_future = end_on


def _new_scope(name: str, args: object = None) -> _UnrecordedScope:
    return _UnrecordedScope(name, args)


def _call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return self.__wrapped__(*args, **kwargs)
    return self(*args, **kwargs)


def _bind(self: Any, instance: Any, owner: Any = None) -> Any:
    if instance is None:
        return self
    if torch.compiler.is_compiling():
        return functools.partial(self.__wrapped__, instance)
    return MethodType(self, instance)


internals.substitute_class(record_function, _new_scope)
set_traced_methods({"__call__": _call, "__get__": _bind})
