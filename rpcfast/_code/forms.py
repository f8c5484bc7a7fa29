"""Pickles the value of one name, and finds out what it reaches and how it can change.

Functions go by value, and classes as tokens. What cannot be pickled is left out and numbered, so
that a worker which has imported the script can put its own in that place.
"""

import enum
import functools
import logging
import sys
import weakref
from collections.abc import Callable
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from rpcfast._code import bytecode, classes, functions, names, namespaces, peers, sentinels, sources
from rpcfast._code.functions import Reduced
from rpcfast._code.namespaces import Globals
from rpcfast._code.snapshots import Snapshot, has_only_a_dict, lasting_objects, name_in
from rpcfast._code.tuning import WATCHED_ARRAY_BYTES
from rpcfast._code.versions import HEADER, Codec, Key, Reach, new_id
from rpcfast.errors import RpcError

Objects = dict[int, tuple[int, Any]]  # by id: the place in the pickle's memo, and the object

_CONSTANTS = (type, ModuleType, enum.Enum, logging.Logger, staticmethod, classmethod, property)
_VALUE_LIBRARIES = {*sys.stdlib_module_names, "numpy", "torch"}
_NAMED = {"dtype", "layout", "memory_format", "ufunc", "_ArrayFunctionDispatcher"}
_CONTAINERS = (dict, list, tuple, set, frozenset, CellType, FunctionType, MethodType, type)
_HOLDERS = (*_CONTAINERS, SimpleNamespace, functools.partial, staticmethod, classmethod, property)

_assigners: "weakref.WeakKeyDictionary[FunctionType, int]" = weakref.WeakKeyDictionary()
# While a version is loaded: gives the value of a name among those that the call uses.
resolvers: list[Callable[[Key], Any]] = []


@functools.lru_cache(maxsize=1024)
def _is_constant_kind(module: str, name: str, hashes_by_value: bool) -> bool:
    library = module.partition(".")[0]
    if library in ("typing", "typing_extensions", "annotationlib", "dataclasses"):
        return True
    return library in _VALUE_LIBRARIES and (hashes_by_value or name in _NAMED)


def is_constant(value: Any) -> bool:
    """Whether nothing in it can change, apart from other objects that its pickle holds."""
    kind = type(value)
    if kind is object or issubclass(kind, _CONSTANTS):
        return True
    if issubclass(kind, tuple | frozenset) and not kind.__dictoffset__:
        return True
    if (kind is FunctionType or _is_routine(value)) and names.import_path(value) is not None:
        return True
    hashes_by_value = kind.__hash__ not in (None, object.__hash__) and not kind.__dictoffset__
    return _is_constant_kind(str(kind.__module__), kind.__name__, hashes_by_value)


def _is_constant_throughout(value: Any) -> bool:
    if value is None or type(value) in (str, bytes, int, float, bool):
        return True
    items = value if isinstance(value, tuple | frozenset) else ()
    return is_constant(value) and all(map(_is_constant_throughout, items))


def _is_routine(value: Any) -> bool:
    return callable(value) and (names.is_wrapper(value) or not classes.can_be_made(type(value)))


def is_mirrored(cls: type) -> bool:
    return namespaces.known_members(cls) is not None


def imported_class(cls: type) -> Any:
    """For a class that a child's import of the script made and that no call has used yet."""
    main = namespaces.main_globals()
    if main.is_imported and not is_mirrored(cls) and (path := names.main_path(cls)):
        return _find_global, (main.home, path)
    return None


def _find_global(home: tuple[Any, ...], path: str) -> Any:
    found = names.find_in(namespaces.globals_at(home).variables, path)
    if found is None:
        raise AttributeError(f"__main__ has no {path}")
    return found


def _resolve(token: int, name: str) -> Any:
    return resolvers[-1]((token, name))


def _resolve_definition(token: int, name: str, _digest: int) -> Any:
    """With the digest in it, a pickle changes when the definition does."""
    return _resolve(token, name)


def class_of(token: int) -> Any:
    namespace = namespaces.by_token.get(token)
    if namespace is None or (cls := namespace.owner()) is None:
        raise RpcError("It needs a class that this process has dropped. Define it again.")
    return cls


def load_globals(home: tuple[Any, ...]) -> dict[str, Any]:
    return namespaces.globals_at(home).variables


def _load_module(home: tuple[Any, ...]) -> Any:
    return module_of(namespaces.globals_at(home))


def module_of(namespace: Globals) -> Any:
    return namespace.module or sys.modules[namespace.variables["__name__"]]


def _is_method(value: Any) -> bool:
    if type(value) is BuiltinFunctionType:
        return not isinstance(value.__self__, ModuleType | None)
    return type(value) is MethodType


def by_name(value: Any) -> tuple[str, str] | None:
    if _is_method(value):
        # Such as `random.seed`, which must not take a copy of the module's generator along.
        module = type(value.__self__).__module__
        is_listed = names.fields_of(sys.modules.get(module)).get(value.__name__) is value
        return (module, value.__name__) if is_listed and names.is_importable(module) else None
    return names.import_path(value)


def is_own_name(value: Any, path: str) -> bool:
    """Whether pickle would find it by this path too."""
    return not _is_method(value) and path == getattr(value, "__qualname__", None)


def _as_installed(value: Any) -> Any:
    """An object that its own library exports, such as `os.environ`, is that process's own."""
    module = str(type(value).__module__)
    if module != "builtins" and names.is_importable(module) and not sources.is_users(module):
        name = name_in(names.fields_of(sys.modules[module]), value)
        if name is not None and not isinstance(value, type):
            return Reduced((names.load, (module, name)))
    return value


class Pickling:
    """One value, pickled. `left_out` may list what is known to be unpicklable in it."""

    def __init__(
        self, codec: Codec, value: Any, name: str = "", left_out: dict[int, Any] | None = None
    ) -> None:
        self._codec, self._value, self._name = codec, value, name
        self.left_out: dict[int, tuple[Any, str]] = dict(left_out or {})  # by id, with the cause
        self.snapshot = Snapshot()
        self.reach: dict[Reach, Any] = {}  # with what keeps each namespace alive
        self.assigns: set[Key] = set()
        self.assigners: set[tuple[int, str, int, tuple[str, ...]]] = set()
        self.traits: set[str] = set()
        self.modules: set[str] = set()
        self._of_peers: set[int] = set()  # definitions that are pickled as names
        self._looks_for_unpicklable = False

    def dump(
        self, keep: bool, links: dict[int, Any] | None = None, with_gradients: bool = False
    ) -> tuple[Any, Objects]:
        """The form, and with `keep` its objects. Without, it borrows the value's buffers.

        `links` has what stands for objects that other versions own. `with_gradients`, tensors join
        the current autograd context, and so pickle differently each time.
        """
        try:
            form, memo = self._dump(keep, links or {}, with_gradients)
        except Exception:
            self._looks_for_unpicklable = True
            try:
                form, memo = self._dump(keep, links or {}, with_gradients)
            except Exception as error:  # such as nesting that is too deep
                self.left_out = {id(self._value): (self._value, _cause(error))}
                form, memo = self._dump(keep, {}, with_gradients)
            finally:
                self._looks_for_unpicklable = False
        if not keep:
            return form, {}
        named = self._of_peers
        return form, lasting_objects(memo, lambda each: id(each) in named or is_constant(each))

    def _dump(self, keep: bool, links: dict[int, Any], with_gradients: bool) -> tuple[Any, Any]:
        numbers: dict[int, int] = {key: index for index, key in enumerate(self.left_out)}

        def stand_in(value: Any) -> Any:
            key = id(value)
            if self._looks_for_unpicklable and key not in numbers and self._fails(value):
                numbers[key] = len(numbers)
            return numbers[key] if key in numbers else links.get(key)

        hook = stand_in if numbers or links or self._looks_for_unpicklable else None
        value = _as_installed(self._value)
        return self._codec.dump_form(value, self.reduce, hook, keep, with_gradients)

    def describe_left_out(self) -> tuple[tuple[str, str], ...]:
        return tuple((type_name(each), cause) for each, cause in self.left_out.values())

    def _fails(self, value: Any) -> bool:
        """A library's object is taken whole, since its parts make no sense without each other."""
        kind = type(value)
        if kind in (str, int, float, bytes) or kind in _HOLDERS or is_mirrored(kind):
            return False
        if kind.__module__ in (*names.MAIN_MODULES, "argparse", "collections"):
            return False
        try:
            self._codec.dump_form(value, Pickling(self._codec, value).reduce, None, False, False)
        except Exception as error:
            self.left_out[id(value)] = value, _cause(error)
            return True
        return False

    def reduce(self, value: Any) -> Any:
        """For a function, a class, a module or the like. None leaves it to cloudpickle."""
        kind = type(value)
        if kind is object:
            return sentinels.reduce(value, True)
        if (found := by_name(value)) is not None:
            names.watch(self.snapshot, *found)
            self._note_module(found[0])
            return NotImplemented if is_own_name(value, found[1]) else (names.load, found)
        if kind in (MethodType, BuiltinFunctionType):
            return NotImplemented
        if issubclass(kind, type):
            return self._reduce_class(value)
        if issubclass(kind, ModuleType):
            namespace = namespaces.globals_of(vars(value))
            self.reach[namespace.token, None] = namespace
            return _load_module, (namespace.home,)
        if offer := peers.offer_for(value, self.snapshot):  # a peer must be able to take its own
            main = namespaces.main_globals()
            if "." not in offer.path and offer.path != self._name and main.is_own:
                self._of_peers.add(id(value))
                self.reach[main.token, (offer.path,)] = main
                return _resolve_definition, (main.token, offer.path, offer.digest)
        if kind is not FunctionType:
            return functions.reduce_wrapper(value)
        variables = self._globals_for(value)
        return functions.reduce_function(value, variables, self.snapshot, self._as_global)

    def _as_global(self, function: FunctionType, default: Any) -> Any:
        """So that `mode is AUTO` holds in `def f(mode=AUTO)`. Only what can change has links."""
        if default is None or isinstance(default, int | float) or callable(default):
            return default
        if not _is_constant_throughout(default):  # or it could hold the function that waits for it
            return default
        used = bytecode.globals_of(function.__code__).used or ()
        name = next((n for n in used if dict.get(function.__globals__, n) is default), None)
        if name is None or functions.module_globals(function) is not None:
            return default
        if not (namespace := namespaces.globals_of(function.__globals__)).is_own:
            return default
        namespace.watch(self.snapshot, name)
        return Reduced((_resolve, (namespace.token, name)))

    def _note_module(self, module: str) -> None:
        if sources.is_users(module):
            self.modules.add(module)

    def _reduce_class(self, cls: type) -> Any:
        if not classes.can_be_made(cls):
            return classes.reduce_other(cls)
        if (reduction := imported_class(cls)) is not None:
            return reduction
        token = namespaces.members_of(cls).token
        self.reach[token, None] = cls
        return _resolve, (token, HEADER)

    def _globals_for(self, function: FunctionType) -> Any:
        if (found := functions.module_globals(function)) is not None:
            self._note_module(found[0])
            return found[1]
        namespace = namespaces.globals_of(function.__globals__)
        used, assigned, _ = bytecode.globals_of(function.__code__)
        self.reach[namespace.token, used] = namespace
        if assigned:
            self.assigns.update((namespace.token, name) for name in assigned)
        if assigned and "<locals>" not in function.__qualname__:
            number = _assigners.setdefault(function, new_id())
            self.assigners.add((namespace.token, function.__qualname__, number, assigned))
        self.traits |= bytecode.traits_of(function.__code__)
        imported = filter(sources.look_up, bytecode.imports_of(function.__code__))
        self.modules.update(sources.LAZILY + name for name in imported)
        return Reduced((load_globals, (namespace.home,)))

    def watch(self, objects: Objects) -> None:
        """Let the snapshot fail when one of them changes, or mark it partial."""
        snapshot = self.snapshot
        for _, each in objects.values():
            kind = type(each)
            if kind is dict or kind is list or kind is set:
                snapshot.contents(each)
            elif kind is FunctionType and not functions.is_dispatcher(each):
                snapshot.function(each)
            elif kind is CellType:
                snapshot.cell(each)
            elif has_only_a_dict(kind) or kind is SimpleNamespace or functions.is_transparent(each):
                snapshot.contents(snapshot.attribute(each, "__dict__"))
                snapshot.attribute(each, "__class__")
            elif _is_small_array(each):
                snapshot.buffer(each)
            else:
                snapshot.is_partial = True
        for key in [key for key, (_, each) in objects.items() if type(each) is MappingProxyType]:
            del objects[key]  # it is pickled as a copy, so there is nothing to share


def _is_small_array(value: Any) -> bool:
    if type(value) is not getattr(sys.modules.get("numpy"), "ndarray", None):
        return False
    is_plain = value.dtype.kind in "biufc" and value.flags.c_contiguous
    return bool(is_plain and value.nbytes <= WATCHED_ARRAY_BYTES)


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def type_name(value: Any) -> str:
    module = type(value).__module__
    prefix = "" if module in ("builtins", *names.MAIN_MODULES) else f"{module}."
    return prefix + type(value).__qualname__
