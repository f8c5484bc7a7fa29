"""The namespaces that this process knows: its own, and its mirrors of other processes'.

`lock` guards them, and all else that the mirror keeps. No table here keeps a class, a module or
another process's globals alive.
"""

import abc
import builtins
import os
import sys
import threading
import weakref
from types import ModuleType
from typing import Any

from rpcfast._code import classes, names
from rpcfast._code.snapshots import Snapshot
from rpcfast._code.versions import MISSING, Version, new_id

lock = threading.RLock()
by_token: "weakref.WeakValueDictionary[int, Namespace]" = weakref.WeakValueDictionary()
_by_owner: dict[int, "Namespace"] = {}  # by the id of a class or a module, while that lives
_SELF = "__rpcfast__"  # where globals that belong to no loaded module keep their Namespace
_BASES, _REGISTERED = "__bases__", "__registered__"  # they travel as a class's members do
_HOME_FIELDS = "__name__", "__file__", "__package__"


class Namespace:
    """At its origin `bindings` is in use, and in a mirror `installed`."""

    home: tuple[Any, ...] | None = None

    def __init__(self, token: int | None) -> None:
        self.token = token or new_id()
        self.is_own = token is None
        self.is_imported = False  # a mirror that this process began by running the script itself
        self.bindings: dict[str, Any] = {}
        self.installed: dict[str, Version] = {}
        self.stubs: dict[str, Version] = {}  # for peers that have the definition themselves
        self.sent_before: set[str] = set()
        self.left_out: dict[str, list[Any]] = {}  # what the import made and is not picklable
        by_token[self.token] = self

    def owner(self) -> Any:
        """The dict or the class."""
        raise NotImplementedError

    def watch(self, snapshot: Snapshot, name: str) -> Any:
        """Read a name, and record that it is bound so."""
        return snapshot.item(self.owner(), name, MISSING)

    def watch_names(self, snapshot: Snapshot) -> list[str]:
        raise NotImplementedError

    def read(self, name: str) -> Any:
        return self.watch(Snapshot(), name)

    def write(self, name: str, value: Any) -> None:
        raise NotImplementedError

    def describe(self, name: str) -> str:
        raise NotImplementedError


class Globals(Namespace):
    def __init__(self, variables: dict[str, Any], token: int | None = None) -> None:
        super().__init__(token)
        self.variables = variables
        self.module: ModuleType | None = None  # of a mirror
        fields = (dict.get(variables, field) for field in _HOME_FIELDS)
        self.home = self.token, *(each if type(each) is str else None for each in fields)
        self.keeper: Any = None  # of a loaded module's own: what removes it with the module
        # In a mirror, by qualified name: the id of the latest function that assigns a global.
        self.assigners: dict[str, int] = {}

    def __reduce__(self) -> Any:
        """Only for a program that pickles its globals by itself."""
        return type(None), ()

    def owner(self) -> dict[str, Any]:
        return self.variables

    def watch_names(self, snapshot: Snapshot) -> list[str]:
        present = snapshot.keys(self.variables, frozenset())
        return [name for name in present if isinstance(name, str) and not is_dunder(name)]

    def write(self, name: str, value: Any) -> None:
        if value is MISSING:
            self.variables.pop(name, None)
        else:
            self.variables[name] = value

    def describe(self, name: str) -> str:
        return f"the global {name!r}"


class Members(Namespace):
    """In an enum, the name of a choice stands for that choice's attributes."""

    def __init__(self, cls: type, token: int | None = None) -> None:
        super().__init__(token)
        self._cls = _keep_with(cls, self)
        self._qualname = cls.__qualname__
        self._abc_token: object = None
        self._registry: set[Any] = set()

    def owner(self) -> Any:
        return self._cls()

    @property
    def registry(self) -> set[Any]:
        """Weak references to its virtual subclasses: the same set for as long as it gains none."""
        token, cls = abc.get_cache_token(), self.owner()
        if token != self._abc_token and cls is not None:
            if (present := abc._get_dump(cls)[0]) - self._registry:  # type: ignore[attr-defined]
                self._registry = present
            self._abc_token = token
        return self._registry

    def watch(self, snapshot: Snapshot, name: str) -> Any:
        if name == _BASES:
            return snapshot.attribute(self.owner(), name)
        if name == _REGISTERED:
            found = [reference() for reference in snapshot.attribute(self, "registry")]
            return tuple(each for each in found if each is not None)
        if (choice := classes.choices_of(self.owner()).get(name)) is not None:
            return vars(choice)
        return super().watch(snapshot, name)

    def watch_names(self, snapshot: Snapshot) -> list[str]:
        cls = self.owner()
        present = snapshot.keys(cls, classes.BOOKKEEPING)
        members = [name for name in present if classes.is_member(cls, name)]
        if cls.__bases__ != (object,):  # Python lets no other take the place of that one
            members.append(_BASES)
        if "_abc_impl" in vars(cls) and snapshot.attribute(self, "registry"):
            members.append(_REGISTERED)
        return list(dict.fromkeys([*members, *classes.choices_of(cls)]))

    def write(self, name: str, value: Any) -> None:
        cls = self.owner()
        if (choice := classes.choices_of(cls).get(name)) is not None:
            vars(choice).update(value if type(value) is dict else {})
        elif name == _REGISTERED:
            for subclass in value if type(value) is tuple else ():
                abc.ABCMeta.register(cls, subclass)
        elif name == _BASES:
            if type(value) is tuple and value != cls.__bases__:
                classes.set_member(cls, name, value)
        elif value is MISSING:
            classes.delete_member(cls, name)
        else:
            classes.set_member(cls, name, value)

    def describe(self, name: str) -> str:
        return f"{self._qualname}.{name}" if name else f"the class {self._qualname}"


def is_dunder(name: str) -> bool:
    return name[:2] == name[-2:] == "__"


def _keep_with(owner: Any, namespace: Namespace) -> Any:
    key, table = id(owner), _by_owner
    table[key] = namespace
    return weakref.ref(owner, lambda _: table.pop(key, None))


def known_members(cls: type) -> Members | None:
    found = _by_owner.get(id(cls))
    return found if isinstance(found, Members) else None


def members_of(cls: type) -> Members:
    with lock:
        return known_members(cls) or Members(cls)


def globals_of(variables: dict[str, Any]) -> Globals:
    with lock:
        found = dict.get(variables, _SELF)
        if isinstance(found, Globals) and found.variables is variables and _is_in_use(found):
            return found
        module = sys.modules.get(dict.get(variables, "__name__", ""))
        if names.fields_of(module) is not variables:
            found = variables[_SELF] = Globals(variables)
        elif not isinstance(found := _by_owner.get(id(module)), Globals):
            found = Globals(variables)
            found.keeper = _keep_with(module, found)
        return found


def _is_in_use(namespace: Namespace) -> bool:
    """False for one that a fork has inherited."""
    return by_token.get(namespace.token) is namespace


def main_globals() -> Globals:
    return globals_of(vars(sys.modules["__main__"]))


def globals_at(home: tuple[Any, ...]) -> Globals:
    """The namespace that a message describes. A mirror is made if there is none."""
    with lock:
        if isinstance(found := by_token.get(home[0]), Globals):
            return found
        module = ModuleType(home[1] or "")
        vars(module).update(zip(_HOME_FIELDS[1:], home[2:], strict=True))
        return _mirror_in(module, home)


def _mirror_in(module: ModuleType, home: tuple[Any, ...]) -> Globals:
    mirror = vars(module)[_SELF] = Globals(vars(module), home[0])
    vars(module).setdefault("__builtins__", vars(builtins))
    mirror.module, mirror.home = module, home
    return mirror


def mirror_in_main(home: tuple[Any, ...], is_imported: bool) -> None:
    """In a child: let its own `__main__` be the mirror of its parent's."""
    with lock:
        if is_imported:
            _mirror_in(sys.modules["__main__"], home).is_imported = True
        else:
            sys.modules["__main__"] = sys.modules["__mp_main__"] = globals_at(home).module  # type: ignore[assignment]


def own() -> list[Namespace]:
    return [each for each in list(by_token.values()) if each.is_own]


def _after_fork() -> None:
    """What the child has is its own from now on, and must not pass for its parent's."""
    lock._at_fork_reinit()  # type: ignore[attr-defined]
    by_token.clear()
    _by_owner.clear()


os.register_at_fork(after_in_child=_after_fork)
