"""Sends a class by value, so that it is defined once on each worker and then keeps its state.

A class has a random *token* from its *origin*, the process that defined it. Each other process
makes one copy for that token. The origin counts a *revision* for each change that it makes to the
class, and a copy takes only what is newer than it has: so a copy keeps its state, and nothing
that comes back can alter the original.

`_lock` guards the tables and each class while it is filled.
"""

import enum
import functools
import os
import threading
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from rpcfast._serialize import bytecode, names, walks
from rpcfast._serialize.snapshots import Snapshot
from rpcfast._serialize.tuning import KEPT_LOCAL_CLASSES, WATCHED_OBJECTS

_lock = threading.RLock()
_records: dict[int, "Record"] = {}  # by the id of the class
_by_token: dict[int, "Record"] = {}
_kept: dict[int, tuple[type, "_Watch | None"]] = {}  # by token
_kept_local: dict[int, tuple[type, "_Watch | None"]] = {}  # oldest first


def _after_fork() -> None:
    """The child's classes are its own from now on, and must not pass for its parent's."""
    global _lock
    _lock = threading.RLock()
    for record in list(_records.values()):
        record.is_lasting = False  # which tells the caches that hold it to ask again
    for table in _records, _by_token, _kept, _kept_local:
        table.clear()


os.register_at_fork(after_in_child=_after_fork)


class _CopyWalk(walks.Walk):
    """Watches all that would travel with some code."""

    def __init__(self, visit: Callable[["_CopyWalk"], object]) -> None:
        super().__init__(WATCHED_OBJECTS)
        try:
            visit(self)
        except (walks.TooLarge, RecursionError):
            self.snapshot.is_partial = True
        self._seen.clear()

    def globals(self, function: FunctionType) -> None:
        used, assigned = bytecode.globals_of(function.__code__)
        for name in used:
            value = self.snapshot.item(function.__globals__, name)
            if name not in assigned:
                self.facts(value)

    def settings(self, cls: type, attributes: list[str]) -> None:
        for name in attributes:
            self.setting(cls, name)

    def setting(self, cls: type, name: str) -> None:
        """A change inside what cannot be watched goes unseen, since sending it would reset it."""
        was_partial = self.snapshot.is_partial
        value = self.snapshot.item(cls, name)
        try:
            self.facts(value)
        except walks.TooLarge:
            return
        finally:
            self.snapshot.is_partial = was_partial

    def state(self, owner: Any, value: Any) -> None:
        return None

    def opaque(self, value: Any) -> None:
        self.snapshot.is_partial |= not walks.is_steady(value) and not walks.is_code(value)


class _Watch:
    """At the origin: one snapshot for a class's code, and one for each of its settings."""

    def __init__(self, cls: type) -> None:
        self.code = _CopyWalk(lambda walk: walk.of_class(cls, with_settings=False)).snapshot
        self.code_names, settings, _ = walks.split_members(cls)
        self.settings = {
            name: _CopyWalk(functools.partial(_CopyWalk.setting, cls=cls, name=name)).snapshot
            for name in settings
        }
        self.whole = Snapshot()
        for snapshot in self.code, *self.settings.values():
            self.whole.extend(snapshot)


class Header(NamedTuple):
    """What a message says about a class ahead of its copy."""

    token: int
    revision: int
    is_original: bool
    is_lasting: bool
    offer: Any  # the original's version and offer, if it has a name in `__main__`


class Record:
    """`changed` has the revision of each member's last change. State has none, and is sent once.

    A class that `is_lasting` is kept for good, so it may be named by its token alone.
    """

    def __init__(self, cls: type, token: int, is_original: bool, is_lasting: bool) -> None:
        self.token, self.is_original, self.is_lasting = token, is_original, is_lasting
        self.revision = 0
        self.changed: dict[str, int] = {}
        self.offer: Any = None  # a copy's, as in its header
        self.cls = weakref.ref(cls, functools.partial(_forget, id(cls), token))
        _records[id(cls)] = _by_token[token] = self

    def header(self, offer: Any) -> tuple[Any, ...]:
        return self.token, self.revision, self.is_original, self.is_lasting, offer or self.offer

    def recall(self, revision: int) -> type | None:
        """The class, unless it is a copy older than this."""
        with _lock:
            cls = self.cls()
            if cls is None or self.is_original:
                return cls
            self.keep(cls)
            return cls if revision <= self.revision else None

    def fill(self, revision: int, changed: dict[str, int], contents: Any) -> None:
        set_members, members, rest, attributes = contents
        cls: Any = self.cls()
        with _lock:
            if self.recall(revision) is not None:
                return
            if self.revision:
                newer = [name for name, number in changed.items() if number > self.revision]
                for name in newer:
                    if name not in members and name in vars(cls):
                        delattr(cls, name)
                members = {name: members[name] for name in newer if name in members}
            elif attributes:
                for name, values in attributes.items():
                    vars(cls[name]).update(values)
            set_members(cls, (members, rest))
            self.revision, self.changed = revision, changed

    def keep(self, cls: type, watch: _Watch | None = None) -> None:
        table = _kept if self.is_lasting else _kept_local
        table.pop(self.token, None)
        table[self.token] = cls, watch
        if len(_kept_local) > KEPT_LOCAL_CLASSES:
            del _kept_local[next(iter(_kept_local))]

    def revise(self, cls: type) -> Snapshot:
        """Count a revision if the original has changed. The result holds until it does again."""
        if not self.is_original:
            return Snapshot()
        with _lock:
            old = new = (_kept.get(self.token) or _kept_local.get(self.token) or (cls, None))[1]
            changed: list[str] = []
            is_changed = old is None or not old.whole.holds()
            if new is None or is_changed:
                new = _Watch(cls)
                before = old.settings if old else {}
                changed = [k for k in new.settings if k not in before or not before[k].holds()]
                changed += [k for k in before if k not in vars(cls)]
                changed += [k for k in (old.code_names if old else ()) if k not in vars(cls)]
            if old is None or old.code.is_partial or not old.code.holds():
                changed += new.code_names  # all of it, since methods share one copy of the globals
                is_changed = True
            if is_changed:
                # Revisions start at 2: an acknowledgement drops the one before, and 0 is taken.
                self.revision = max(self.revision, 1) + 1
                self.changed = self.changed | dict.fromkeys(changed, self.revision)
            self.keep(cls, new)
            return new.whole


def _forget(class_id: int, token: int, reference: Any) -> None:
    for table, key in (_records, class_id), (_by_token, token):
        if (record := table.get(key)) is not None and record.cls is reference:
            del table[key]


def record_of(cls: type) -> Record:
    with _lock:
        if (record := _records.get(id(cls))) is None:
            is_lasting = names.main_path(cls) is not None or (
                cls.__module__ not in names.MAIN_MODULES and names.goes_by_value(cls.__module__)
            )
            is_lasting = is_lasting and "<" not in cls.__qualname__
            record = Record(cls, int.from_bytes(os.urandom(7)), True, is_lasting)
        return record


def find(token: int) -> Record | None:
    return _by_token.get(token)


def reduce_class(cls: type, reduction: Any) -> tuple[Any, Any, Any]:
    """From cloudpickle's reduction: how to make the empty class, and how to fill it."""
    make, arguments, (members, rest), _, _, set_members = reduction
    attributes = None
    members = {name: value for name, value in members.items() if name != "__slotnames__"}
    if isinstance(cls, enum.EnumType):
        choices: Any = cls.__members__
        members = {name: value for name, value in members.items() if name not in choices}
        attributes = {name: walks.member_attributes(member) for name, member in choices.items()}
        values = {name: (each._value_, _new_arguments(each)) for name, each in choices.items()}
        mixin = vars(cls)["_member_type_"]
        make, arguments = _new_enum, (type(cls), cls.__name__, cls.__bases__, mixin, values)
    elif vars(cls).get("__slots__"):  # cloudpickle gives a copy a `__dict__` in their place
        namespace = {**arguments[3], "__slots__": vars(cls)["__slots__"]}
        arguments = (*arguments[:3], namespace, *arguments[4:])
    members["__qualname__"] = cls.__qualname__
    return make, arguments, (set_members, members, rest, attributes)


def empty_class(header: Header, make: Any, arguments: Any) -> type:
    with _lock:
        record = _by_token.get(header.token)
        cls = record.cls() if record else None
        if cls is None:
            if make is not _new_enum:  # cloudpickle's own id would lead it to a fork's original
                arguments = (*arguments[:4], None, *arguments[5:])
            cls = make(*arguments)
            Record(cls, header.token, False, header.is_lasting).keep(cls)
        return cls


def _new_arguments(member: Any) -> tuple[Any, ...]:
    """What the type that an enum mixes in needs to make a member."""
    mixin = member._member_type_
    if hasattr(mixin, "__getnewargs__"):
        return mixin.__getnewargs__(member)
    return () if mixin.__new__ is object.__new__ else mixin.__reduce__(member)[1]


def _new_enum(metaclass: Any, name: str, bases: Any, mixin: Any, values: dict[str, Any]) -> type:
    """Make the members without the enum's `__new__` and `__init__`, whose arguments are lost."""

    def new_member(cls: type, key: Any) -> Any:
        value, arguments = values[key[0] if mixin is tuple else key]
        member = mixin.__new__(cls, *arguments)
        object.__setattr__(member, "_value_", value)
        return member

    namespace = metaclass.__prepare__(name, bases)
    if values:
        namespace["__new__"], namespace["__init__"] = new_member, lambda *_: None
    for key in values:
        namespace[key] = key
    cls = metaclass.__new__(metaclass, name, bases, namespace)
    if values:
        del cls.__init__, cls.__new_member__, cls._new_member_
    return cls
