"""Decides whether two workers have the same definition in `__main__`. See docs/sending-code.md.

A definition's *shape* is a digest of its code. Its *offer* lists its own shape and that of each
global name that leads from it to other code, and its *version* is a digest of the offer. Workers
list their versions when they join. For one that is not listed the sender adds the offer and a
copy, and a receiver that accepts the offer says so.

Any thread may call in. A race only repeats work.
"""

import builtins
import contextlib
import marshal
import os
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from rpcfast._serialize import bytecode, code_updates, main_source, names, walks
from rpcfast._serialize.snapshots import Snapshot
from rpcfast._serialize.tuning import COMPARED_OBJECTS, LONGEST_SETTING
from rpcfast.errors import RpcError

# The definition's path, and for it and each dependency (shape, whether the receiver must have it).
Offer = tuple[str, dict[str, tuple[int, bool]]]

_shapes: dict[str, "_Shape"] = {}
_first_seen: dict[int, tuple[Any, Any]] = {}  # facts about state, by the id of what holds it
_first_settings: dict[int, tuple[type, dict[str, bytes | None]]] = {}
accepted: dict[int, "Match"] = {}  # by version: what this process has told others that it has


class _Shape(walks.Walk):
    def __init__(self, target: Any) -> None:
        super().__init__(COMPARED_OBJECTS)
        self.target = target
        self.global_names: set[str] = set()
        self.modules: set[str] = set()
        self.classes: dict[str, dict[str, bytes]] = {}  # their changed settings, by path
        self.epoch = code_updates.epoch()
        try:
            self.digest = bytecode.digest_of(self.facts(target))
        except (walks.TooLarge, RecursionError):
            self.digest = int.from_bytes(os.urandom(7))  # in doubt, so equal to no other
        self._seen.clear()

    def is_current(self, target: Any) -> bool:
        is_same = target is self.target and self.epoch == code_updates.epoch()
        return is_same and not self.snapshot.is_partial and self.snapshot.holds()

    def imported(self, module: str, path: str) -> Any:
        self.modules.add(module)
        return module, path, code_updates.reloaded.get(module) if path else None

    def globals(self, function: FunctionType) -> Any:
        module = function.__globals__.get("__name__")
        if module not in names.MAIN_MODULES:
            return module
        self.global_names |= bytecode.globals_of(function.__code__).used
        return None

    def state(self, owner: Any, value: Any) -> Any:
        """As it was when first seen: two counters differ if they start from different numbers."""
        if id(owner) not in _first_seen:
            _first_seen[id(owner)] = owner, None  # it may hold the definition itself
            _first_seen[id(owner)] = (
                owner,
                _Shape([*value] if type(value) is list else value).digest,
            )
        return _first_seen[id(owner)][1]

    def settings(self, cls: type, attributes: list[str]) -> Any:
        """Their values may differ by worker, so the class statement is compared in their place."""
        path = names.main_path(cls)
        statement = main_source.class_statement(path) if path else None
        if path is None:
            return [(name, self.facts(self.snapshot.item(cls, name))) for name in attributes]
        present = {name: self._setting(self.snapshot.item(cls, name)) for name in attributes}
        if id(cls) not in _first_settings:
            literals = statement.literals if statement else {}
            declared = {name: _marshalled(value) for name, value in literals.items()}
            _first_settings[id(cls)] = cls, present | declared
        first = _first_settings[id(cls)][1]
        self.classes[path] = {k: v for k, v in present.items() if v and v != first.get(k)}
        first.update(dict.fromkeys(self.classes[path]))  # changing one back is a change too
        if statement:
            return statement.declarations
        data = [(k, v) for k, v in list(vars(cls).items()) if k[:2] != "__" and k[-1:] != "_"]
        return self.state(cls, tuple(p for p in data if p[0] != "_abc_impl" and _is_data(p[1])))

    def _setting(self, value: Any) -> bytes | None:
        if not _is_plain(value, [LONGEST_SETTING // 8]):
            return None
        watcher = _Shape(value)
        self.snapshot.extend(watcher.snapshot)
        return _marshalled(value)

    def opaque(self, value: Any) -> Any:
        kind = type(value)
        self.snapshot.is_partial |= not walks.is_steady(value)
        try:
            if hasattr(kind, "numel"):  # a tensor's pickle holds the address of its memory
                self.expect(value.numel())
                return repr((kind.__name__, value.dtype, value.requires_grad, value.tolist()))
            reduction = value.__reduce_ex__(4)
        except (walks.TooLarge, RecursionError):
            raise
        except Exception:  # a lock, say, which could not go by value either
            return self.facts(kind)
        if isinstance(reduction, str):
            return self.facts(kind), reduction, self.facts(getattr(value, "__wrapped__", None))
        return self.each(tuple(each) if isinstance(each, Iterator) else each for each in reduction)


def _is_data(value: Any) -> bool:
    return not walks.is_code(value) and not hasattr(type(value), "__objclass__")


def _is_plain(value: Any, budget: list[int]) -> bool:
    budget[0] -= 1
    if type(value) in (tuple, list, set, frozenset, dict) and len(value) <= budget[0]:
        inside = [*value, *value.values()] if type(value) is dict else list(value)
        return all(each is not value and _is_plain(each, budget) for each in inside)
    return type(value) in walks.CONSTANTS and budget[0] >= 0


def _marshalled(value: Any) -> bytes | None:
    data = marshal.dumps(value, 2)
    return data if len(data) <= LONGEST_SETTING else None


def _shape(path: str, target: Any) -> _Shape:
    shape = _shapes.get(path)
    if shape is None or not shape.is_current(target):
        shape = _shapes[path] = _Shape(target)
    return shape


def _bound_definitions() -> list[Any]:
    found = [each for each in list(vars(sys.modules["__main__"]).values()) if names.main_path(each)]
    for target in found:
        if issubclass(type(target), type):
            for name, member in list(vars(target).items()):
                inner = member.__func__ if type(member) is staticmethod else member
                if names.main_path(inner) == f"{target.__qualname__}.{name}":
                    found.append(inner)
    return found


def _variables() -> set[str]:
    """The globals that some function assigns. They are state, even while they hold code."""
    found: set[str] = set()
    for target in _bound_definitions():
        for member in list(vars(target).values()) if isinstance(target, type) else [target]:
            for function in walks.functions_in(member):
                found |= bytecode.globals_of(function.__code__).assigned
    return found


class Definition:
    """One of `__main__` as it is now, for as long as its snapshot holds."""

    def __init__(self, target: Any, path: str, variables: set[str] | None = None) -> None:
        self.snapshot = Snapshot()
        self.classes: dict[str, dict[str, bytes]] = {}
        self.modules: set[str] = set()
        names.watch(self.snapshot, "__main__", path)
        main = vars(sys.modules["__main__"])
        shapes: dict[str, tuple[int, bool]] = {}
        pending, seen = [(path, target)], {path}
        for name, value in pending:
            shape = _shape(name, value)
            self.snapshot.extend(shape.snapshot)
            self.classes |= shape.classes
            self.modules |= shape.modules
            is_import = isinstance(value, ModuleType) or names.import_path(value) is not None
            shapes[name] = shape.digest, not is_import or hasattr(builtins, name)
            for used in sorted(shape.global_names - seen):
                seen.add(used)
                if used in main and not _is_dependency(main[used]):
                    continue
                if used in main:
                    variables = _variables() if variables is None else variables
                    if used in variables:
                        continue
                if (found := self.snapshot.item(main, used)) is not None:
                    pending.append((used, found))
        self.offer: Offer = path, shapes
        self.version = bytecode.digest_of(self.offer)


def _is_dependency(value: Any) -> bool:
    return issubclass(type(value), ModuleType) or walks.is_code(value)


class Match:
    """The definition that a version names here. `bindings` holds while nothing is redefined."""

    def __init__(self, offer: Offer) -> None:
        self.offer = offer
        self.bindings, self.bound = _bindings(offer)
        self.target = self.bound[offer[0]]
        self.redefined: list[str] = []
        self.is_unfit = False  # a class stays fit: its instances must keep their identity

    def refresh(self) -> None:
        """If it was defined again in the same way, use the new one. If not, keep the old."""
        bindings, bound = _bindings(self.offer)
        if _fits(self.offer, bound):
            self.bound, self.target = bound, bound[self.offer[0]]
        self.redefined = [
            name
            for name, old in self.bound.items()
            if name != self.offer[0] and old is not None and bound[name] is not old
        ]
        self.is_unfit = bool(self.redefined) and not isinstance(self.target, type)
        self.bindings = bindings

    def error(self) -> RpcError:
        return RpcError(
            f"The callee has redefined {', '.join(self.redefined)}, which {self.offer[0]} uses, so "
            "it would not run the caller's code. From now on the function is sent by value: call "
            "again."
        )


def _bindings(offer: Offer) -> tuple[Snapshot, dict[str, Any]]:
    snapshot = Snapshot()
    return snapshot, {name: names.watch(snapshot, "__main__", name) for name in offer[1]}


def _fits(offer: Offer, bound: dict[str, Any]) -> bool:
    return all(
        not is_required if bound[name] is None else _shape(name, bound[name]).digest == digest
        for name, (digest, is_required) in offer[1].items()
    )


def accept(version: int, offer: Offer) -> Match | None:
    """This process's own definition for another's offer, if it has one."""
    if version in accepted:
        return accepted[version]
    if names.main_path(names.find(sys.modules["__main__"], offer[0])) != offer[0]:
        return None
    match = Match(offer)
    return accepted.setdefault(version, match) if _fits(offer, match.bound) else None


def has_definitions() -> bool:
    return bool(_bound_definitions())


def manifest() -> list[int]:
    """The versions of what `__main__` defines now."""
    versions, variables = [], _variables()
    for target in _bound_definitions():
        # One that cannot be looked at is left out, and raises if it is ever sent.
        with contextlib.suppress(Exception):
            definition = Definition(target, target.__qualname__, variables)
            accepted[definition.version] = Match(definition.offer)
            versions.append(definition.version)
    return versions
