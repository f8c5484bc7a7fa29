"""Finds functions and classes by name, and says whether a name leads to one."""

import importlib
import sys
from types import FunctionType
from typing import Any

import cloudpickle

from rpcfast._serialize.snapshots import Snapshot

MAIN_MODULES = ("__main__", "__mp_main__")


def find(owner: Any, path: str) -> Any:
    """The object at a dotted path, or None."""
    for name in path.split("."):
        owner = getattr(owner, name, None)
    return owner


def watch(snapshot: Snapshot, module: str, path: str) -> Any:
    """Find an object, and record each step that leads to it."""
    found = snapshot.item(sys.modules, module)
    for name in path.split("."):
        names = getattr(found, "__dict__", None)
        if type(names) is dict and name in names:
            found = snapshot.item(names, name)
        else:
            found = snapshot.attribute(found, name)
    return found


def load(module: str, path: str) -> Any:
    target = importlib.import_module(module)
    for name in path.split("."):
        target = getattr(target, name)
    return target


def is_wrapper(target: Any) -> bool:
    """Whether it is an object that stands in for a function, such as that of `lru_cache`."""
    if not callable(target) or issubclass(type(target), FunctionType | type | staticmethod):
        return False
    try:  # getattr and isinstance would wake a lazy proxy
        return "__wrapped__" in object.__getattribute__(target, "__dict__")
    except AttributeError:
        return False


def is_definition(target: Any) -> bool:
    return issubclass(type(target), FunctionType | type) or is_wrapper(target)


def is_main_class(target: Any) -> bool:
    return issubclass(type(target), type) and getattr(target, "__module__", None) in MAIN_MODULES


def main_path(target: Any) -> str | None:
    """The name of a definition of `__main__`, if that name still leads to it."""
    if is_definition(target) and getattr(target, "__module__", None) in MAIN_MODULES:
        path = getattr(target, "__qualname__", None)
        if isinstance(path, str) and find(sys.modules["__main__"], path) is target:
            return path
    return None


def goes_by_value(module: str) -> bool:
    packages = cloudpickle.list_registry_pickle_by_value()
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def import_path(target: Any) -> tuple[str, str] | None:
    """(module, dotted path) under which any process can import this very object."""
    module = getattr(target, "__module__", None)
    if not isinstance(module, str) or module in MAIN_MODULES or module not in sys.modules:
        return None
    for attribute in "__qualname__", "__name__":
        path = getattr(target, attribute, None)
        if isinstance(path, str) and find(sys.modules[module], path) is target:
            return None if goes_by_value(module) else (module, path)
    return None
