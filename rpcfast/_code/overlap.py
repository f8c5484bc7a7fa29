"""Lets calls that run at once each see a name as it was when that call was made.

A mirror has one value for each name. When a later call replaces one that a running call uses, the
name is *contested* until that call ends, and reading it finds the value of the call that reads. For
a member of a class a descriptor does that. For a global, the dict becomes an instance of a
subclass, whose `__getitem__` Python then calls. That is slower, so it lasts no longer than it must.

Python stores a global without asking the dict, and a thread that a call starts is not known as that
call's. So a call waits if it would replace a global of a running call that assigns it, or that
starts threads. `namespaces.lock` guards the changes, and a read takes no lock.
"""

import os
from collections.abc import Callable
from typing import Any

from rpcfast._code import classes, namespaces, references
from rpcfast._code.namespaces import Globals, Namespace
from rpcfast._code.references import Hold, Uses
from rpcfast._code.versions import MISSING, Key

# With the id of the version that the name shows, which is None while that is being replaced.
_contested: dict[Key, tuple[Namespace, int | None]] = {}
_by_dict: dict[int, Globals] = {}
current_hold: list[Callable[[], Hold | None]] = []  # the layer of calls says which call is served


def _copy_in(hold: Hold | None, key: Key) -> Any:
    for uses in reversed(hold.uses) if hold else ():
        if (copy := (uses.copies or {}).get(key)) is not None:
            return copy
    return None


def _visible(key: Key, shown: dict[str, Any], entry: str) -> Any:
    """`shown[entry]`, or the current call's own value if another has taken its place there."""
    while True:
        state, value = _contested.get(key), dict.get(shown, entry, MISSING)
        if state is _contested.get(key):  # or else the value may be of another version
            copy = state and _copy_in(current_hold[0](), key)
            return copy.value if state and copy and copy.version.id != state[1] else value


class _ContestedGlobals(dict[str, Any]):
    __slots__ = ()

    def __getitem__(self, name: str) -> Any:
        if (namespace := _by_dict.get(id(self))) is None:
            return dict.__getitem__(self, name)
        if (value := _visible((namespace.token, name), self, name)) is MISSING:
            raise KeyError(name)
        return value


class _ContestedMember:
    def __init__(self, namespace: Namespace, name: str, value: Any) -> None:
        self._namespace, self._name, self.value = namespace, name, value

    def _visible(self) -> Any:
        return _visible((self._namespace.token, self._name), vars(self), "value")

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if (value := self._visible()) is MISSING:
            inherited = super(self._namespace.owner(), owner if instance is None else instance)
            return getattr(inherited, self._name)
        bind = getattr(type(value), "__get__", None)
        return value if bind is None else bind(value, instance, owner)


class _ContestedProperty(_ContestedMember):
    def __set__(self, instance: Any, value: Any) -> None:
        if hasattr(type(member := self._visible()), "__set__"):
            member.__set__(instance, value)
        else:
            vars(instance)[self._name] = value


def read(namespace: Namespace, name: str) -> Any:
    value = namespace.read(name)
    return value.value if type(value) in (_ContestedMember, _ContestedProperty) else value


def _is_used_otherwise(key: Key, number: int, besides: Hold | None = None) -> bool:
    copies = (_copy_in(hold, key) for hold in list(references.holds) if hold is not besides)
    return any(copy is not None and copy.version.id != number for copy in copies)


def replace(namespace: Namespace, version: Any, value: Any, hold: Hold | None) -> None:
    """Install a version, out of the sight of other calls that use another."""
    key, name = version.key, version.key[1]
    if is_contested := key in _contested or _is_used_otherwise(key, version.id, hold):
        _contested[key] = namespace, None
        references.after_hold[:] = [_settle]
        if isinstance(namespace, Globals):
            _by_dict[id(namespace.variables)] = namespace
            references.set_class(namespace.variables, _ContestedGlobals)
        elif _can_be_a_descriptor(namespace, name, value):
            kind = _ContestedProperty if hasattr(type(value), "__set__") else _ContestedMember
            if type(member := namespace.read(name)) in (_ContestedMember, _ContestedProperty):
                member.__class__ = kind  # the same one, which a reader may have found already
            else:
                namespace.write(name, kind(namespace, name, member))
    namespace.installed[name] = version
    if type(member := namespace.read(name)) in (_ContestedMember, _ContestedProperty):
        member.value = value
    else:
        namespace.write(name, value)
    if is_contested:
        _contested[key] = namespace, version.id
    if references.after_hold:
        _settle(hold)


def _can_be_a_descriptor(namespace: Namespace, name: str, value: Any) -> bool:
    is_read_directly = namespaces.is_dunder(name) and not hasattr(type(value), "__get__")
    return not is_read_directly and name not in classes.choices_of(namespace.owner())


def _settle(entering: Hold | None = None) -> None:
    with namespaces.lock:
        for key, (namespace, _) in list(_contested.items()):
            if not _is_used_otherwise(key, namespace.installed[key[1]].id, entering):
                if namespace.read(key[1]) is not (value := read(namespace, key[1])):
                    namespace.write(key[1], value)
                del _contested[key]
        for number, variables in list(_by_dict.items()):
            if not any(namespace is variables for namespace, _ in _contested.values()):
                references.set_class(variables.variables, dict)
                del _by_dict[number]
        if not _contested:
            references.after_hold.clear()


def assigner_in_the_way(uses: Uses, hold: Hold) -> Hold | None:
    """A running call that may assign a global of which this one needs another version."""
    for other in list(references.holds):
        for earlier in other.uses if other is not hold else ():
            for key in earlier.assigns:
                ours, theirs = (uses.copies or {}).get(key), _copy_in(other, key)
                if ours and theirs and ours.version.id != theirs.version.id:
                    return other
    return None


def is_being_assigned(key: Key, besides: Hold | None) -> bool:
    others = (hold for hold in list(references.holds) if hold is not besides)
    return any(key in uses.assigns for hold in others for uses in hold.uses)


def _after_fork() -> None:
    references.holds.clear()
    _settle()


os.register_at_fork(after_in_child=_after_fork)
