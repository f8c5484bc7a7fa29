"""`share`: copies a value by pickling it, with its arrays and tensors going into a shared file."""

import io
import pickle
import sys
from types import FunctionType, ModuleType
from typing import Any, TypeVar

from rpcfast._rref.rref import RRef
from rpcfast._share import inherited
from rpcfast._share.files import SharedFile

_T = TypeVar("_T")


def share(value: _T) -> _T:
    """An equal value whose arrays and tensors are read-only, and in shared memory.

    Calls and tasks send them, and slices of them, as references. Their bytes go once to each host,
    and are freed with the last use. A tensor that has been changed raises when it is next sent.
    """
    stream = io.BytesIO()
    pickler = _Pickler(stream)
    pickler.dump(value)
    stream.seek(0)
    copy: _T = _Unpickler(stream, pickler.kept).load()
    return copy


share.__module__ = "rpcfast"


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.kept: list[Any] = []  # what the copy refers to as it is
        self._file = SharedFile()

    def reducer_override(self, value: Any) -> Any:
        numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
        if value is _kept:
            return NotImplemented
        if numpy and isinstance(value, numpy.ndarray):
            from rpcfast._share import arrays

            return arrays.refer(value) or arrays.store(value, self._file) or NotImplemented
        if torch and type(value) is torch.Tensor:
            from rpcfast._share import tensors

            if value.is_cpu:
                return tensors.store(value, self._file) or NotImplemented
        elif not _has_identity(value):
            return NotImplemented
        self.kept.append(value)
        return _kept, (len(self.kept) - 1,)


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, kept: list[Any]) -> None:
        super().__init__(stream)
        self._kept = kept

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _kept.__name__):
            return self._kept.__getitem__
        return super().find_class(module, name)


def _kept(_index: int) -> None:
    """Its name stands for a look-up in the pickler's `kept`."""


def _has_identity(value: Any) -> bool:
    kinds = type, FunctionType, ModuleType, SharedFile, RRef
    return isinstance(value, kinds) or inherited.is_inherited(value)
