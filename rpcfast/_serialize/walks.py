"""Walks through all that a function or class is made of, and takes a snapshot on the way.

What a definition holds is one of three things:

- *Code*: bytecode, defaults, annotations, closures, methods and bases.
- A *setting*: a class attribute that holds data.
- *State*: whatever the definition's own code assigns or changes in place, such as a counter or a
  cache. Each worker has its own, so no snapshot watches it.

A walk returns *facts*, a value that marshal takes. Subclasses say what to make of globals,
settings, state and objects that cannot be looked into.
"""

import copyreg
import enum
import functools
from collections.abc import Iterator
from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

from rpcfast._serialize import bytecode, names
from rpcfast._serialize.snapshots import Snapshot

CONSTANTS = frozenset({type(None), bool, int, float, complex, str, bytes, type(...)})
_PRIVATE_PREFIX = "_rpcfast_"  # cells and attributes of our own decorators that differ by process
_HEAP_TYPE = 1 << 9
# Python adds these by itself, or they say where the class stands.
_BOOKKEEPING = frozenset(
    {"__dict__", "__weakref__", "__module__", "__doc__", "__slotnames__", "__firstlineno__"}
    | {"_abc_impl", "__annotations__", "__annotations_cache__", "__annotate_func__"}
)
_DECLARED = {"__slots__", "__dataclass_fields__", "__dataclass_params__", "__orig_bases__"}
_DECLARED |= {"__match_args__", "_fields", "_field_defaults"}
_FUNCTIONS_INSIDE: dict[type, tuple[str, ...]] = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
    functools.singledispatchmethod: ("dispatcher",),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.partial: ("func", "args", "keywords"),
    MethodType: ("__func__", "__self__"),
}
_PICKLING_HOOKS = "__reduce_ex__", "__reduce__", "__getstate__", "__new__"
_STEADY_MODULES = {"typing", "logging", "dataclasses", "_thread", "threading"}


class TooLarge(Exception):
    """The walk met more objects than its limit."""


def _inner_names(value: Any) -> tuple[str, ...]:
    return next((_FUNCTIONS_INSIDE[k] for k in type(value).__mro__ if k in _FUNCTIONS_INSIDE), ())


def is_code(value: Any) -> bool:
    is_builtin = type(value) is BuiltinFunctionType
    return is_builtin or names.is_definition(value) or bool(_inner_names(value))


def is_dispatcher(function: FunctionType) -> bool:
    """Whether `functools.singledispatch` made it."""
    return function.__globals__ is vars(functools) and "registry" in vars(function)


def functions_in(member: Any, depth: int = 8) -> Iterator[FunctionType]:
    """A function, or those inside a property or a decorator."""
    if type(member) is FunctionType:
        yield member
    inner = [getattr(member, name) for name in _inner_names(member)]
    if type(member) is FunctionType or names.is_wrapper(member):
        inner.append(vars(member).get("__wrapped__"))
    for each in filter(lambda each: depth and each is not None, inner):
        yield from functions_in(each, depth - 1)


def split_members(cls: type) -> tuple[list[str], list[str], frozenset[str]]:
    """The names of a class's code, of its settings, and of all that is not to be watched."""
    code: list[str] = []
    data: list[str] = []
    is_enum = isinstance(cls, enum.EnumType)
    for name, member in list(vars(cls).items()):
        if name in _BOOKKEEPING or type(member) in (MemberDescriptorType, GetSetDescriptorType):
            continue
        if is_enum and (name in vars(cls)["_member_map_"] or _is_sunder(name, member)):
            continue
        (code if name in _DECLARED or is_code(member) else data).append(name)
    state: set[str] = set()
    for owner in cls.__mro__:
        if owner is cls or (owner.__flags__ & _HEAP_TYPE and not names.import_path(owner)):
            for member in list(vars(owner).values()):
                for function in functions_in(member):
                    if set(function.__code__.co_names) - set(code):
                        writes = bytecode.writes_of(function.__code__)
                        state |= writes.assigned | (writes.mutated & set(data))
    code, data = ([name for name in each if name not in state] for each in (code, data))
    unwatched = _BOOKKEEPING | state | (vars(cls).keys() - {*code, *data})
    return sorted(code), sorted(data), frozenset(unwatched)


def _is_sunder(name: str, member: Any) -> bool:
    """Whether it is one of an enum's own tables."""
    return name[:1] == name[-1:] == "_" and name[1:2] != "_" and not is_code(member)


def member_attributes(member: enum.Enum) -> dict[str, Any]:
    """What an enum's `__new__` or `__init__` gave to a member."""
    own = vars(member).items()
    return {k: v for k, v in own if k != "__objclass__" and not _is_sunder(k, None)}


def is_steady(value: Any) -> bool:
    """Whether an object that cannot be watched may be trusted not to change."""
    kind = type(value)
    has_own_hash = kind.__hash__ not in (None, object.__hash__)
    is_immutable = has_own_hash and not hasattr(kind, "__setitem__")
    return is_immutable or kind is object or kind.__module__ in _STEADY_MODULES


def _has_only_a_dict(kind: type) -> bool:
    is_ordinary = all(getattr(kind, hook) is getattr(object, hook) for hook in _PICKLING_HOOKS)
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    is_registered = kind in copyreg.dispatch_table
    return is_ordinary and bool(kind.__dictoffset__) and not has_slots and not is_registered


def _annotations(owner: Any) -> Any:
    try:
        return owner.__annotations__
    except NameError:  # from Python 3.14 they are worked out now, and may name what is not there
        return None


class Walk:
    def __init__(self, limit: int) -> None:
        self.snapshot = Snapshot()
        self._left = limit
        self._seen: dict[int, tuple[int, Any]] = {}

    def globals(self, function: FunctionType) -> Any:
        raise NotImplementedError

    def settings(self, cls: type, attributes: list[str]) -> Any:
        raise NotImplementedError

    def state(self, owner: Any, value: Any) -> Any:
        raise NotImplementedError

    def opaque(self, value: Any) -> Any:
        raise NotImplementedError

    def imported(self, module: str, path: str) -> Any:
        return "import", module, path

    def expect(self, count: int) -> None:
        if count > self._left:
            raise TooLarge

    def each(self, values: Any) -> list[Any]:
        return [self.facts(value) for value in values]

    def facts(self, value: Any) -> Any:
        self.expect(1)
        self._left -= 1
        kind = type(value)
        if kind in CONSTANTS:
            return value
        if kind is tuple:  # which of them are one object is up to the compiler
            return "tuple", self.each(value)
        if id(value) in self._seen:
            return "again", self._seen[id(value)][0]
        if issubclass(kind, ModuleType):
            name = object.__getattribute__(value, "__dict__").get("__name__")  # it may be lazy
            return self.imported("__main__" if name in names.MAIN_MODULES else name, "")
        is_named = kind is BuiltinFunctionType or names.is_definition(value)
        if is_named and (path := names.import_path(value)):
            return self.imported(*path)
        if is_named or not is_steady(value):
            self._seen[id(value)] = len(self._seen), value
        return self._inside(value, kind)

    def _inside(self, value: Any, kind: type) -> Any:
        if kind in (list, dict, set):
            self.expect(len(value))
            inside = self.each(self.snapshot.contents(value))
            return kind.__name__, sorted(map(bytecode.digest_of, inside)) if kind is set else inside
        if kind is frozenset:
            return "frozenset", sorted(map(bytecode.digest_of, self.each(value)))
        if kind is MappingProxyType:
            return "mapping", self.each(value.items())
        if kind is FunctionType:
            return self._dispatcher(value) if is_dispatcher(value) else self._function(value)
        if issubclass(kind, type):
            return self.of_class(value) if value.__flags__ & _HEAP_TYPE else repr(value)
        if issubclass(kind, enum.Enum):
            return "member", self.facts(kind), value._name_ or self.facts(value._value_)
        if inner := _inner_names(value):
            return self.facts(kind), self.each(self.snapshot.attribute(value, n) for n in inner)
        if hasattr(kind, "_reduce_by_value"):
            return self.facts(kind), self.each(value._reduce_by_value()[1:])
        if names.is_wrapper(value) and hasattr(value, "cache_parameters"):
            return "lru_cache", value.cache_parameters(), self.facts(value.__wrapped__)
        if _has_only_a_dict(kind) and kind.__module__ not in _STEADY_MODULES:
            return self.facts(kind), self.facts(self.snapshot.attribute(value, "__dict__"))
        return self.opaque(value)

    def _dispatcher(self, function: Any) -> Any:
        """Its closure has a cache beside the registry, which is the only dict there."""
        held = [cell.cell_contents for cell in function.dispatch.__closure__]
        return "singledispatch", self.each(each for each in held if type(each) is dict)

    def _function(self, function: FunctionType) -> Any:
        annotations, attributes = _annotations(function), vars(function)  # made on first use
        self.snapshot.function(function)
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        parameters = code.co_varnames[: code.co_argcount][::-1]
        defaults = dict(zip(parameters, (function.__defaults__ or ())[::-1], strict=False))
        if function.__kwdefaults__ is not None:
            flat = self.snapshot.contents(function.__kwdefaults__)
            defaults.update(zip(flat[::2], flat[1::2], strict=True))
        can_write = cells or attributes or {type(each) for each in defaults.values()} - CONSTANTS
        assigned, mutated = bytecode.writes_of(code) if can_write else (frozenset(), frozenset())

        def held(name: str, value: Any) -> Any:
            if name.startswith(_PRIVATE_PREFIX):
                return None
            is_state = name in mutated and not is_code(value) and type(value) not in CONSTANTS
            return name, self.state(value, value) if is_state else self.facts(value)

        facts = [held(name, value) for name, value in defaults.items()]
        for name, cell in cells.items():
            if name not in assigned:
                self.snapshot.cell(cell)
            try:
                value = cell.cell_contents
            except ValueError:  # not yet assigned
                facts.append(name)
            else:
                facts.append(self.state(cell, value) if name in assigned else held(name, value))
        for name in self.snapshot.keys(attributes, assigned):
            facts.append(held(name, self.snapshot.item(attributes, name)))
        if assigned:
            facts.append(self.state(function, {k: attributes.get(k) for k in sorted(assigned)}))
        identity = function.__name__, function.__qualname__, bytecode.code_digest(code)
        return identity, facts, self.facts(annotations), self.globals(function)

    def of_class(self, cls: type, with_settings: bool = True) -> Any:
        self._seen.setdefault(id(cls), (len(self._seen), cls))
        annotations = _annotations(cls)
        code, settings, unwatched = split_members(cls)
        self.snapshot.keys(cls, unwatched)
        facts = [cls.__qualname__, self.facts(type(cls)), self.facts(annotations)]
        facts.append(self.facts(self.snapshot.attribute(cls, "__bases__")))
        facts += [(name, self.facts(self.snapshot.item(cls, name))) for name in code]
        if isinstance(cls, enum.EnumType):
            members: Any = cls.__members__
            for name, member in members.items():
                facts.append((name, self.state(member, (member.value, member_attributes(member)))))
        return facts, with_settings and self.settings(cls, settings)
