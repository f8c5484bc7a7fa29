"""Decides whether a function or class travels by name or by value.

What can be imported goes by name. What is defined in `__main__` goes by name if the receiver's
`__main__` has the same definition, so that it sees the receiver's globals; otherwise by value.
Workers list the digests of their definitions when they join. For one that is not listed both
forms are sent, and a receiver that turns out to have it says so.
"""

import hashlib
import importlib
import marshal
import sys
import weakref
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

MAIN_MODULES = ("__main__", "__mp_main__")
_CONSTANT = (type(None), bool, int, float, str, bytes)
_digests: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def find(module: Any, path: str) -> Any:
    """The object at a dotted path in a module, or None."""
    for name in path.split("."):
        module = getattr(module, name, None)
    return module


def import_path(target: Any) -> tuple[str, str] | None:
    """(module, dotted path) under which any process can import this very object."""
    name = getattr(target, "__module__", None)
    if not isinstance(name, str) or name in MAIN_MODULES or name not in sys.modules:
        return None
    by_value = cloudpickle.list_registry_pickle_by_value()
    if any(name == package or name.startswith(f"{package}.") for package in by_value):
        return None
    for attribute in "__qualname__", "__name__":
        path = getattr(target, attribute, None)
        if isinstance(path, str) and find(sys.modules[name], path) is target:
            return name, path
    return None


def load(module: str, path: str) -> Any:
    target = importlib.import_module(module)
    for name in path.split("."):
        target = getattr(target, name)
    return target


def is_main_definition(target: Any) -> bool:
    return (
        isinstance(target, FunctionType | type)
        and target.__module__ in MAIN_MODULES
        and "<" not in target.__qualname__
    )


def _code_facts(code: CodeType) -> tuple[Any, ...]:
    constants = [
        _code_facts(each)
        if isinstance(each, CodeType)
        else repr(sorted(map(repr, each)) if isinstance(each, frozenset) else each)
        for each in code.co_consts
    ]
    return code.co_code, code.co_names, code.co_varnames, constants


def _members(cls: type) -> Iterator[tuple[str, Any]]:
    for name, member in sorted(vars(cls).items()):
        inner = member.fget if isinstance(member, property) else member
        inner = inner.__func__ if isinstance(inner, staticmethod | classmethod) else inner
        if isinstance(inner, FunctionType | type) or "__wrapped__" in _attributes(inner):
            yield name, inner


def _attributes(target: Any) -> Any:
    return getattr(target, "__dict__", ()) if callable(target) else ()


def _facts(target: Any) -> Any:
    if isinstance(target, type):
        methods = [(name, _facts(m)) for name, m in _members(target) if not isinstance(m, type)]
        fields = list(vars(target).get("__annotations__", ()))
        choices = list(vars(target).get("_member_names_", ()))
        return methods, fields, choices, [base.__name__ for base in target.__bases__]
    wrapped = _facts(target.__wrapped__) if "__wrapped__" in _attributes(target) else None
    if not isinstance(target, FunctionType):
        return wrapped
    defaults = [*(target.__defaults__ or ()), *(target.__kwdefaults__ or {}).values()]
    constants = [repr(value) for value in defaults if type(value) in _CONSTANT]
    return _code_facts(target.__code__), constants, wrapped


def digest(target: Any) -> int:
    """Equal for the same source in two processes. It leaves out state, such as class attributes."""
    if target not in _digests:
        # Version 2 writes no back-references, which depend on reference counts.
        facts = marshal.dumps((target.__qualname__, _facts(target)), 2)
        _digests[target] = int.from_bytes(hashlib.blake2b(facts, digest_size=7).digest())
    return _digests[target]


def own_version(path: str, wanted: int | None) -> Any:
    """This process's definition of a name, if it has the wanted digest."""
    found = find(sys.modules["__main__"], path)
    if found is None or wanted is None:
        return found
    return found if is_main_definition(found) and digest(found) == wanted else None


def manifest() -> list[int]:
    """The digests of what `__main__` defines now."""
    found = [each for each in list(vars(sys.modules["__main__"]).values()) if _is_bound(each)]
    for target in found:
        if isinstance(target, type):
            found += [
                member
                for name, member in _members(target)
                if _is_bound(member) and member.__qualname__ == f"{target.__qualname__}.{name}"
            ]
    return [digest(target) for target in found]


def _is_bound(target: Any) -> bool:
    # isinstance would ask lazy proxies for their __class__, and so wake them.
    return (
        issubclass(type(target), FunctionType | type)
        and is_main_definition(target)
        and find(sys.modules["__main__"], target.__qualname__) is target
    )
