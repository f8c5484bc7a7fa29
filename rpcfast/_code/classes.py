"""Makes a class again on another worker: first empty, from a recipe, and then member by member.

Its metaclass and its bases' `__init_subclass__` have done their work at the origin, with arguments
that are lost. What they did is among the members, so they do not run again.
"""

import abc
import contextlib
import enum
import pickle
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any, NamedTuple

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
# What Python keeps in a class for itself.
BOOKKEEPING = frozenset(
    {"__slotnames__", "_abc_impl", "__annotate_func__", "__classdictcell__", "__slots__"}
    | {"__dict__", "__weakref__"}
)
_ENUM_HOOKS = "_missing_", "_ignore_", "_order_", "_boundary_"


class Recipe(NamedTuple):
    metaclass: type
    name: str
    qualname: str
    bases: tuple[type, ...]
    slots: Any
    choices: tuple[Any, ...]  # of an enum: (name, value, arguments for the type that it mixes in)
    registered: tuple[type, ...]  # the virtual subclasses of an abstract class
    members: tuple[str, ...]


def can_be_made(cls: type) -> bool:
    """False for the classes of extension modules, and of mocks, which make more when looked at."""
    is_pythons = cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    return is_pythons and cls.__module__ != "unittest.mock"


def choices_of(cls: type) -> dict[str, Any]:
    return vars(cls).get("_member_map_", {}) if isinstance(cls, enum.EnumType) else {}


def is_member(cls: type, name: object) -> bool:
    """Whether this name in a class's namespace is sent. The rest comes with the empty class."""
    if not isinstance(name, str) or name in BOOKKEEPING:
        return False
    value = vars(cls).get(name)
    if isinstance(value, MemberDescriptorType) and value.__objclass__ is cls:
        return False
    if isinstance(cls, enum.EnumType):
        is_sunder = name[:1] == name[-1:] == "_" and name[:2] != "__"
        return name in _ENUM_HOOKS or not (is_sunder or name in ("__new__", "__new_member__"))
    return True


def recipe_of(cls: type) -> Recipe:
    if sys.version_info >= (3, 14):
        with contextlib.suppress(NameError):  # they are evaluated on first use, and then a member
            cls.__annotations__  # noqa: B018
    choices = tuple(
        (name, each._value_, _new_arguments(each)) for name, each in choices_of(cls).items()
    )
    registry = abc._get_dump(cls)[0] if "_abc_impl" in vars(cls) else ()  # type: ignore[attr-defined]
    registered = tuple(filter(None, (reference() for reference in registry)))
    slots, members = vars(cls).get("__slots__"), tuple(vars(cls).copy())
    return Recipe(
        type(cls),
        cls.__name__,
        cls.__qualname__,
        cls.__bases__,
        slots,
        choices,
        registered,
        members,
    )


def _new_arguments(member: Any) -> tuple[Any, ...]:
    mixin = member._member_type_
    if hasattr(mixin, "__getnewargs__"):
        return tuple(mixin.__getnewargs__(member))
    return () if mixin.__new__ is object.__new__ else tuple(mixin.__reduce__(member)[1])


def fits(cls: Any, recipe: Recipe) -> bool:
    """Whether a class that is there already differs from the recipe's only in its members."""
    if not isinstance(cls, type) or cls.__qualname__ != recipe.qualname:
        return False
    own = recipe_of(cls)
    return own[:5] == recipe[:5] and repr(own.choices) == repr(recipe.choices)


def make(recipe: Recipe) -> type:
    with _without_subclass_hook(recipe.bases):
        cls: Any = (
            _new_enum(recipe) if issubclass(recipe.metaclass, enum.EnumType) else _new(recipe)
        )
    for subclass in recipe.registered:
        cls.register(subclass)
    return cls  # type: ignore[no-any-return]


def _new(recipe: Recipe) -> type:
    namespace = {"__qualname__": recipe.qualname}
    if recipe.slots is not None:
        namespace["__slots__"] = recipe.slots
    maker: Any = next(
        each
        for each in recipe.metaclass.__mro__
        if each is abc.ABCMeta or isinstance(vars(each).get("__new__"), BuiltinFunctionType)
    )
    cls: type = maker.__new__(recipe.metaclass, recipe.name, recipe.bases, namespace)
    if maker is not abc.ABCMeta:
        maker.__init__(cls, recipe.name, recipe.bases, namespace)
    return cls


@contextlib.contextmanager
def _without_subclass_hook(bases: tuple[type, ...]) -> Iterator[None]:
    """Python offers no way to skip it, so the first base has an empty one for a moment."""
    has_hook = any("__init_subclass__" in vars(c) for base in bases for c in base.__mro__[:-1])
    owners = [each for base in bases for each in base.__mro__ if can_be_made(each)]
    if not has_hook or not owners:
        yield
        return
    first = owners[0]
    before = vars(first).get("__init_subclass__")
    set_member(first, "__init_subclass__", classmethod(lambda cls: None))
    try:
        yield
    finally:
        if before is None:
            delete_member(first, "__init_subclass__")
        else:
            set_member(first, "__init_subclass__", before)


def _new_enum(recipe: Recipe) -> type:
    """Make the members without the enum's `__new__` and `__init__`, whose arguments are lost."""
    values = {name: (value, arguments) for name, value, arguments in recipe.choices}

    def new_member(cls: Any, key: Any) -> Any:
        mixin = cls._member_type_
        value, arguments = values[key[0] if mixin is tuple else key]
        member = mixin.__new__(cls, *arguments)
        object.__setattr__(member, "_value_", value)
        return member

    namespace: Any = enum.EnumType.__prepare__(recipe.name, recipe.bases)
    namespace["__qualname__"] = recipe.qualname
    if values:
        namespace["__new__"], namespace["__init__"] = new_member, lambda *_: None
    for key in values:
        namespace[key] = key
    cls: Any = enum.EnumType.__new__(recipe.metaclass, recipe.name, recipe.bases, namespace)
    if values:
        del cls.__init__, cls.__new_member__, cls._new_member_
    return cls  # type: ignore[no-any-return]


def _native(cls: type, method: str) -> Any:
    """The metaclass's method, less what Python code has put over it."""
    found = (vars(each).get(method) for each in type.mro(type(cls)))
    return next(each for each in found if type(each) is type(type.__setattr__))


def set_member(cls: type, name: str, value: Any) -> None:
    _native(cls, "__setattr__")(cls, name, value)


def delete_member(cls: type, name: str) -> None:
    if name in vars(cls):
        _native(cls, "__delattr__")(cls, name)


def reduce_other(cls: type) -> Any:
    """For a class that has no name, and cannot be made again."""
    if cls.__flags__ & _HEAP_TYPE:
        raise pickle.PicklingError(f"the class {cls.__qualname__} cannot be imported or rebuilt")
    return None  # cloudpickle knows the interpreter's own
