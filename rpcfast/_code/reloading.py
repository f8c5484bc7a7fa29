"""Reloads a module as IPython's autoreload does: its old functions and classes take the new code.

Objects, other modules and the mirror's globals refer to those, and must not be left behind.
"""

import abc
import builtins
import contextlib
import gc
import importlib
import types
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from rpcfast._code import classes, sources


def reload_in_place(module: ModuleType) -> None:
    old = sources.old_functions(module.__name__)
    with _keeping_classes(module):
        importlib.reload(module)
    new: dict[str, list[FunctionType]] = {}
    for each in sources.functions_in(module):
        new.setdefault(each.__code__.co_qualname, []).append(each)
    for function in old:
        found = new.get(function.__code__.co_qualname, [])
        if len(found) > 1:  # such as a property's getter and setter, or two generated `__init__`
            found = [each for each in found if _marks(each) == _marks(function)]
        successor = found[0] if len(found) == 1 else None
        if successor and successor.__code__.co_freevars == function.__code__.co_freevars:
            for field in "__code__", "__defaults__", "__kwdefaults__":
                setattr(function, field, getattr(successor, field))


def _marks(function: FunctionType) -> tuple[str, int]:
    return function.__qualname__, function.__code__.co_argcount


@contextlib.contextmanager
def _keeping_classes(module: ModuleType) -> Iterator[None]:
    """A class statement of the module gives the class that it gave before, if that fits."""
    build, fields = builtins.__build_class__, vars(module)
    known = {each.__qualname__: each for each in sources.classes_in(module)}

    def build_or_update(body: FunctionType, name: str, /, *bases: Any, **keywords: Any) -> Any:
        old = known.pop(body.__qualname__, None) if body.__globals__ is fields else None
        if old is not None and _is_plain(old, bases, keywords):
            return build(body, name, *bases, **keywords | {"metaclass": _updater(old)})
        new = build(body, name, *bases, **keywords)
        is_enum = old is not None and isinstance(new, type) and classes.choices_of(new)
        if old is None or not is_enum or not classes.fits(old, classes.recipe_of(new)):
            return new
        _take_members(old, new)
        for cell in gc.get_referrers(new):  # where `super()` looks, however a method is wrapped
            if type(cell) is types.CellType:
                cell.cell_contents = old
        return old

    builtins.__build_class__ = build_or_update  # type: ignore[assignment]
    try:
        yield
    finally:
        builtins.__build_class__ = build


def _is_plain(cls: type, bases: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Another metaclass may keep anything anywhere, and slots cannot change."""
    if type(cls) not in (type, abc.ABCMeta) or "__slots__" in vars(cls):
        return False
    has_same_bases = (types.resolve_bases(bases) or (object,)) == cls.__bases__
    return has_same_bases and keywords.get("metaclass", type(cls)) is type(cls)


def _updater(old: Any) -> Any:
    def update(name: str, _bases: Any, namespace: dict[str, Any], **keywords: Any) -> Any:
        named = {k: v for k, v in namespace.items() if hasattr(type(v), "__set_name__")}
        _take_members(old, type(name, (), namespace | dict.fromkeys(named)))
        for key, value in named.items():
            classes.set_member(old, key, value)
        if (cell := namespace.get("__classcell__")) is not None:  # where `super()` looks
            cell.cell_contents = old
        for key, value in named.items():  # they must learn of the class that stays
            type(value).__set_name__(value, old, key)
        super(old, old).__init_subclass__(**keywords)
        return abc.update_abstractmethods(old)

    return update


def _take_members(old: type, new: type) -> None:
    for name in vars(old).keys() - vars(new).keys():
        if classes.is_member(old, name) and name != "__abstractmethods__":
            classes.delete_member(old, name)
    for name, value in vars(new).items():
        is_sent = classes.is_member(new, name) and name not in classes.choices_of(new)
        if is_sent or name == "__annotate_func__":
            classes.set_member(old, name, value)
