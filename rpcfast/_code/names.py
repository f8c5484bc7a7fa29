"""Finds functions and classes by name, and says whether a name leads to one."""

import contextlib
import importlib
import sys
from types import FunctionType, MethodType, ModuleType
from typing import Any

import cloudpickle

from rpcfast._code.snapshots import Snapshot
from rpcfast._serialize.pickling import is_wrapper

MAIN_MODULES = ("__main__", "__mp_main__")


def find(owner: Any, path: str) -> Any:
    """The object at a dotted path, or None."""
    for name in path.split("."):
        owner = getattr(owner, name, None)
    return owner


def find_in(names: dict[str, Any], path: str) -> Any:
    first, _, rest = path.partition(".")
    found = dict.get(names, first)
    return find(found, rest) if rest else found


def watch(snapshot: Snapshot, module: str, path: str) -> Any:
    """Find an object, and record each step that leads to it."""
    found = snapshot.item(sys.modules, module)
    for name in path.split(".") if path else ():
        names = getattr(found, "__dict__", None)
        if isinstance(names, dict) and name in names:
            found = snapshot.item(names, name)
        elif MethodType in (type(found), type(getattr(found, name, None))):
            found = getattr(found, name, None)  # a method is a new object at each access
        else:
            found = snapshot.attribute(found, name)
    return found


def load(module: str, path: str) -> Any:
    target = importlib.import_module(module)
    for name in path.split(".") if path else ():
        target = getattr(target, name)
    return target


def fields_of(value: Any) -> dict[str, Any]:
    """Its `__dict__`. `getattr` would wake a lazy module or proxy."""
    try:
        fields: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return fields


def is_definition(target: Any) -> bool:
    return issubclass(type(target), FunctionType | type) or is_wrapper(target)


def main_path(target: Any) -> str | None:
    """The name of a definition of `__main__`, if that name still leads to it."""
    if is_definition(target) and getattr(target, "__module__", None) in MAIN_MODULES:
        path = getattr(target, "__qualname__", None)
        if isinstance(path, str) and find(sys.modules["__main__"], path) is target:
            return path
    return None


def is_importable(module: object) -> bool:
    """Whether a module of this name goes by name, and is not mirrored."""
    if not isinstance(module, str) or module in MAIN_MODULES or module not in sys.modules:
        return False
    packages = cloudpickle.list_registry_pickle_by_value()
    return not any(module == package or module.startswith(f"{package}.") for package in packages)


def import_path(target: Any) -> tuple[str, str] | None:
    """(module, dotted path) under which any process can import this very object."""
    if issubclass(type(target), ModuleType):
        name = fields_of(target).get("__name__")
        # Some libraries put another object in their module's place.
        is_listed = "__spec__" in fields_of(sys.modules.get(name or ""))
        is_copy = "__rpcfast__" in fields_of(target)
        return (str(name), "") if is_importable(name) and is_listed and not is_copy else None
    module = getattr(target, "__module__", None)
    if not isinstance(module, str):
        return None
    package = module.partition(".")[0]
    if module not in sys.modules and is_importable(package):  # it may be loaded lazily
        with contextlib.suppress(ImportError):  # or the name may be made up
            importlib.import_module(module)
    if not is_importable(module):
        return None
    for attribute in "__qualname__", "__name__":
        path = getattr(target, attribute, None)
        if isinstance(path, str) and "<" not in path:
            found = find(sys.modules[module], path)
            if found is target:
                return module, path
            if type(found) is MethodType and found.__func__ is target:
                return module, f"{path}.__func__"
    return None
