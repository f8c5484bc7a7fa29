"""Reloads a module as IPython's autoreload does: its old functions and classes take the new code.

Objects, other modules and the mirror's globals refer to those, and must not be left behind.
"""

import abc
import builtins
import contextlib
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
    new = {each.__code__.co_qualname: each for each in sources.functions_in(module)}
    for function in old:
        successor = new.get(function.__code__.co_qualname)
        if successor and successor.__code__.co_freevars == function.__code__.co_freevars:
            for field in "__code__", "__defaults__", "__kwdefaults__":
                setattr(function, field, getattr(successor, field))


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
        _take_members(old, type(name, (), namespace))
        if (cell := namespace.get("__classcell__")) is not None:  # where `super()` looks
            cell.cell_contents = old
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
