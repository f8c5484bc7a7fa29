"""Loads `compiler_support` just after torch's compiler, without importing either of them.

The compiler has no way to register for that, so it takes an import hook. The hook is installed only
when a program takes `record_function` or wraps a function, and leaves when its work is done.
"""

import contextlib
import functools
import importlib
import importlib.util
import logging
import sys
import threading
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_COMPILER = "torch._dynamo"
_searching = threading.local()


def _support_compiler() -> None:
    try:
        importlib.import_module("rpcfast._torch.compiler_support")
    except Exception as error:  # another version of torch must still be able to import its compiler
        message = "record_function will break torch.compile's graphs with this torch: %r"
        logging.getLogger("rpcfast").warning(message, error)


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        with contextlib.suppress(ValueError):  # the program has cleared its hooks
            sys.meta_path.remove(_Finder)
        _support_compiler()


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _COMPILER or getattr(_searching, "is_on", False):
            return None
        _searching.is_on = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            _searching.is_on = False
        if spec is not None:
            spec.loader = _Loader(spec.loader)
        return spec


@functools.cache
def watch_for_compiler() -> None:
    if _COMPILER in sys.modules:
        _support_compiler()
    else:
        sys.meta_path.insert(0, _Finder)
