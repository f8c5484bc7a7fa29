"""Tells other workers which modules this process runs, and keeps its children in step with it.

The *report* has a fingerprint of each of the user's modules that a call has named or that was
reloaded. A request carries it until the callee has acknowledged its `stamp`. A callee whose module
differs logs a warning, and so does the caller.

A process that has started children adds an *update*: its reloads, its `sys.path` and the class
settings that it has changed. Its children apply that, and pass it on to one another.

The state is the process's, and `_lock` guards it. The import hook takes no lock.
"""

import functools
import hashlib
import importlib
import logging
import marshal
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from rpcfast._serialize import names
from rpcfast._serialize.snapshots import Snapshot

log = logging.getLogger("rpcfast")
_EDITED = "edited since it was imported"


class Update(NamedTuple):
    parent: int
    serial: int
    path: list[str]
    reloads: dict[str, int]  # the number of each module's latest, in order
    settings: dict[str, dict[str, bytes]]


_lock = threading.RLock()
_identity = int.from_bytes(os.urandom(7))
_began = 0.0
_sought: set[str] = set()  # since the last `refresh`
_reloading: list[tuple[str, str | None]] = []
_sought_at: dict[str, float] = {}
_specs: dict[str, Any] = {}
_fingerprints: dict[str, str | None] = {}
_named: set[str] = set()
_claims: dict[str, tuple[str, str, Callable[[str], object]]] = {}  # about modules yet to be loaded
_warned: set[tuple[str, str, str | None, str]] = set()
_serial = 0
_has_children = False
_own = Update(_identity, 0, [], {}, {})
_followed: Update | None = None

reloaded: dict[str, str | None] = {}  # the fingerprints of those that were
_reload_count = 0


# Packing reads this one item, (stamp, report), without the lock. At first there is no stamp.
published: list[tuple[int | None, Any]] = [(None, None)]


class _ImportWatcher:
    """A finder that finds nothing. Only `importlib.reload` passes a target."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if target is not None:
            _note_reload(name, target)
        _sought_at[name] = time.time()
        _sought.add(name)


def identity() -> int:
    """Tells this process from every other."""
    return _identity


def _after_fork() -> None:
    global _lock, _identity, _own, _has_children
    _lock, _identity, _has_children = threading.RLock(), int.from_bytes(os.urandom(7)), False
    _own = _own._replace(parent=_identity)
    _publish()


def start() -> None:
    """Begin to watch imports, if that has not begun."""
    global _began
    with _lock:
        if not _began:
            _began = time.time()
            _specs.update({name: _field(name, "__spec__") for name in list(sys.modules)})
            sys.meta_path.insert(0, _ImportWatcher)
            os.register_at_fork(after_in_child=_after_fork)


def _field(module: str, name: str) -> Any:
    try:  # getattr would wake a lazy module
        return object.__getattribute__(sys.modules.get(module), "__dict__").get(name)
    except AttributeError:
        return None


@functools.cache
def _library_folders() -> tuple[str, ...]:
    return os.path.dirname(os.__file__) + os.sep, str(Path(__file__).parents[1]) + os.sep


def _is_users(file: Any) -> bool:
    if not isinstance(file, str) or not file.endswith(".py"):
        return False
    is_installed = {"site-packages", "dist-packages"} & set(file.split(os.sep))
    return not is_installed and not file.startswith(_library_folders())


def _read_fingerprint(file: Any, loaded_at: float) -> str | None:
    try:
        if os.stat(file).st_mtime > loaded_at:
            return _EDITED
        source = Path(file).read_bytes().replace(b"\r\n", b"\n")
    except (OSError, TypeError):  # it has no file of its own
        return None
    return hashlib.blake2b(source, digest_size=8).hexdigest()


def _fingerprint(module: str) -> str | None:
    if module not in _fingerprints:
        loaded_at = _sought_at.get(module, _began)
        _fingerprints[module] = _read_fingerprint(_field(module, "__file__"), loaded_at)
    return _fingerprints[module]


def _note_reload(name: str, module: Any) -> None:
    """Libraries reload modules for reasons of their own, so theirs count only once edited."""
    file = getattr(module, "__file__", None)
    if _is_users(file) or _read_fingerprint(file, _began) == _EDITED:
        _reloading.append((name, _read_fingerprint(file, float("inf"))))


def epoch() -> Any:
    """When this changes, so may the name of anything."""
    return _reload_count, cloudpickle.list_registry_pickle_by_value()


def refresh() -> tuple[Snapshot, Any]:
    """Take in what has changed. Returns what holds until something else does, and the epoch."""
    global _own, _reload_count
    with _lock:
        snapshot = Snapshot()
        while _sought:
            name = _sought.pop()
            if (spec := _field(name, "__spec__")) is not None:
                is_again = (_specs.get(name) or spec) is not spec
                if is_again and all(name != each for each, _ in _reloading):  # after a `del`
                    _note_reload(name, sys.modules[name])
                _specs[name] = spec
        before = _own
        while _reloading:
            name, fingerprint = _reloading.pop(0)
            _reload_count += 1
            reloaded[name] = _fingerprints[name] = fingerprint
            _named.add(name)
            earlier = {key: number for key, number in _own.reloads.items() if key != name}
            _own = _own._replace(reloads=earlier | {name: _reload_count})
        if snapshot.contents(_sought):  # another thread is importing, so look again next time
            snapshot.is_partial = True
        snapshot.contents(cloudpickle.cloudpickle._PICKLE_BY_VALUE_MODULES)
        path = snapshot.item(vars(sys), "path")
        folders = snapshot.contents(path) if type(path) is list else path
        _own = _own._replace(path=[os.path.abspath(f) for f in folders if isinstance(f, str)])
        if _own.reloads != before.reloads or (_has_children and _own.path != before.path):
            _publish()
        for name in [name for name in _claims if name in sys.modules]:
            _compare(name, *_claims.pop(name))
        return snapshot, epoch()


def _publish() -> None:
    global _serial, _own
    _serial += 1
    _own = _own._replace(serial=_serial)
    fingerprints = {name: _fingerprint(name) for name in _named if _fingerprint(name)}
    updates = [tuple(each) for each in (_has_children and _own, _followed) if each and each.serial]
    is_empty = not fingerprints and not updates
    published[0] = None if is_empty else _identity + _serial, (fingerprints, updates)


def note_module(name: str) -> None:
    """A call names something in this module."""
    if name not in _named and _is_users(_field(name, "__file__")):
        with _lock:
            _named.add(name)
            _publish()


def note_settings(classes: dict[str, dict[str, bytes]]) -> None:
    """A call uses these classes of `__main__`, whose settings have been changed like this."""
    global _own
    changed = {k: v for k, v in classes.items() if v != _own.settings.get(k, {})}
    if changed:
        with _lock:
            _own = _own._replace(settings=_own.settings | changed)
            _publish()


def lead() -> tuple[Any, ...]:
    """What a new child passes to `follow`. It will import the modules as they are now."""
    global _has_children
    start()
    with _lock:
        refresh()
        if not _has_children:
            _has_children = True
            if _own.settings:
                _publish()
        return tuple(_own._replace(serial=0, settings={}))


def follow(start_from: tuple[Any, ...]) -> None:
    global _followed
    start()
    _followed = Update(*start_from)


def receive(report: Any, sender: str, tell_sender: Callable[[str], object]) -> None:
    """At the callee, before the request is loaded."""
    fingerprints, updates = report
    with _lock:
        for update in map(Update._make, updates):
            if _followed and update.parent == _followed.parent and update.serial > _followed.serial:
                _apply(_followed, update)
        refresh()
        for name, theirs in fingerprints.items():
            if name in sys.modules:
                _compare(name, theirs, sender, tell_sender)
            else:
                _claims[name] = theirs, sender, tell_sender


def _apply(old: Update, new: Update) -> None:
    global _followed
    _followed = new
    if new.path != old.path:
        inherited = {*old.path, *new.path}
        first = next((n for n, folder in enumerate(sys.path) if folder in inherited), 0)
        later = [folder for folder in sys.path[first:] if folder not in inherited]
        sys.path[:] = [*sys.path[:first], *new.path, *later]
    importlib.invalidate_caches()
    for name, number in new.reloads.items():
        if number != old.reloads.get(name) and name in sys.modules:
            try:
                importlib.reload(sys.modules[name])
            except Exception as error:  # it may have failed in the parent too
                log.warning("Module %r may be stale: reloading it raised %r", name, error)
    for path, settings in new.settings.items():
        if isinstance(cls := names.find(sys.modules["__main__"], path), type):
            for name, value in settings.items():
                if value != old.settings.get(path, {}).get(name):
                    setattr(cls, name, marshal.loads(value))
    _publish()


def _compare(name: str, theirs: str, sender: str, tell_sender: Callable[[str], object]) -> None:
    ours = _fingerprint(name)
    if ours not in (None, theirs) and (name, theirs, ours, sender) not in _warned:
        _warned.add((name, theirs, ours, sender))
        warn_of_stale(name, sender)
        tell_sender(name)


def warn_of_stale(module: str, other: str) -> None:
    log.warning(
        "Module %r differs between this worker and %r, so one of them runs stale code. Reload it "
        "or restart there, or send it with cloudpickle.register_pickle_by_value.",
        module,
        other,
    )
