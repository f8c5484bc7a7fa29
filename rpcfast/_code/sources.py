"""Knows which version of each of the user's modules this process runs.

A module is the user's unless it belongs to the standard library or lies among installed packages.
Its source is read when it is first seen, since the file may be edited while the old code runs on.
A *catalog* lists the versions for other workers.

`_lock` guards the state, and is never held during an import. `note_import` takes no lock.
"""

import contextlib
import functools
import hashlib
import importlib.util
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import cloudpickle

from rpcfast._code import bytecode, names
from rpcfast._code.snapshots import Snapshot
from rpcfast._code.versions import new_id

UNKNOWN = ""  # the digest of a module whose file was edited before its source was read
LAZILY = "?"  # before the name of a module that a call may import, and need not


class Source(NamedTuple):
    digest: str
    file: str | None
    is_package: bool
    reloads: int = 0  # counts up among all modules, and so gives their order
    is_patched: bool = False  # it took the new code in place, as under IPython's autoreload


class Catalog:
    """`id` counts up at its origin. `texts` is for one that must outlast the origin."""

    def __init__(
        self,
        number: int,
        path: list[str],
        modules: dict[str, Source],
        texts: dict[str, bytes] | None = None,
    ) -> None:
        self.id, self.path, self.modules, self.texts = number, path, modules, texts

    def __reduce__(self) -> Any:
        return Catalog, (self.id, self.path, self.modules, self.texts)


class _Loaded(NamedTuple):
    source: Source
    text: bytes
    spec: Any
    functions: list[tuple["weakref.ref[FunctionType]", CodeType]]  # each with the code that it had


_lock = threading.RLock()
_loaded: dict[str, _Loaded] = {}
_seen: set[str] = set()
_sought: set[str] = set()  # since the last `refresh`
_reloaded: dict[str, None] = {}  # likewise, in order
_reloads = itertools.count(1)
_by_value: set[str] = set()
_own = Catalog(0, [], {})
_may_be_patched: list[bool] = []
_first_times: dict[str, float] = {}  # of the files that autoreload knew when we first saw it
# Packing reads these without the lock.
published: list[Catalog] = [_own]  # what a request that names the user's code brings
for_children: list[Catalog | None] = [None]  # what every request brings
revision = [0]  # counts the changes to which modules are loaded here, or should be
_has_children = False
followed: list[Catalog | None] = [None]  # a worker passes on that of the caller it follows


def _after_fork() -> None:
    global _own, _has_children
    _lock._at_fork_reinit()  # type: ignore[attr-defined]
    _own, _has_children, followed[0] = Catalog(new_id(), _own.path, _own.modules), False, None
    publish()


os.register_at_fork(after_in_child=_after_fork)


def note_import(name: str, is_reload: bool) -> None:
    _sought.add(name)
    if is_reload:
        _reloaded.pop(name, None)
        _reloaded[name] = None


def note_cell(*_: object) -> None:
    """IPython's autoreload may change a module in place before a cell, and import nothing."""
    _may_be_patched[:] = [True]
    if not _first_times and (reloader := _autoreloader()) is not None:
        _first_times.update(reloader.modules_mtimes)


def shell() -> Any:
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def _autoreloader() -> Any:
    magics = shell() and shell().magics_manager.registry.get("AutoreloadMagics")
    return getattr(magics, "_reloader", None)


def _was_autoreloaded(name: str, file: str | None) -> bool:
    """An edited constant is assigned in place, which leaves no trace but the reloader's record."""
    if file is None or (reloader := _autoreloader()) is None or file in reloader.failed:
        return False
    with contextlib.suppress(OSError):  # the file has gone
        return reloader.modules_mtimes.get(name) == os.stat(file).st_mtime != _first_times.get(name)
    return False


@functools.cache
def _library_folders() -> tuple[str, ...]:
    return os.path.dirname(os.__file__) + os.sep, str(Path(__file__).parents[1]) + os.sep


def is_users_spec(spec: ModuleSpec | None) -> bool:
    if spec is None or spec.name.partition(".")[0] == "rpcfast":
        return False
    if spec.origin is None:  # a folder without `__init__.py`
        places = list(spec.submodule_search_locations or ())
    else:
        places = [spec.origin] if spec.origin.endswith(".py") else []
    return bool(places) and not any(
        {"site-packages", "dist-packages"} & set(place.split(os.sep))
        or place.startswith(_library_folders())
        for place in places
    )


def is_users(module: str) -> bool:
    return module in _loaded


def digest_of(text: bytes) -> str:
    return hashlib.blake2b(text.replace(b"\r\n", b"\n"), digest_size=12).hexdigest()


def read(spec: ModuleSpec) -> tuple[Source, bytes] | None:
    """As its file is now. None if it has no source."""
    text = b""
    if (supplied := getattr(spec.loader, "supplied", None)) is not None:
        return supplied  # type: ignore[no-any-return]
    if spec.origin is not None:
        try:
            text = getattr(spec.loader, "get_data", lambda f: Path(f).read_bytes())(spec.origin)
        except OSError:
            return None
        if not spec.origin.endswith(".py"):
            return None
    return Source(digest_of(text), spec.origin, spec.submodule_search_locations is not None), text


def functions_in(module: Any) -> Iterator[FunctionType]:
    return (each for each in _definitions_in(module) if type(each) is FunctionType)


def classes_in(module: Any) -> Iterator[type]:
    return (each for each in _definitions_in(module) if type(each) is not FunctionType)


def _definitions_in(module: Any) -> Iterator[Any]:
    """The functions and classes that it defines at its top level and in its classes."""
    fields, seen = names.fields_of(module), set()
    pending = list(fields.values())
    for value in pending:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if issubclass(type(value), type):
            if vars(value).get("__module__") == fields.get("__name__"):
                pending += vars(value).values()
                yield value
        elif type(value) in (staticmethod, classmethod, property):
            pending += [getattr(value, name, None) for name in ("__func__", "fget", "fset")]
        elif callable(value):
            pending.append(names.fields_of(value).get("__wrapped__"))
            if type(value) is FunctionType and value.__globals__ is fields:
                yield value


def _was_edited(module: Any, spec: ModuleSpec, text: bytes) -> bool:
    """Whether the file has changed since it was imported, as far as that can be told."""
    if type(spec.loader) is not SourceFileLoader or spec.origin is None:
        return False
    with contextlib.suppress(OSError):  # nothing was cached
        cached = os.stat(spec.cached or "")
        if cached.st_mtime_ns >= os.stat(spec.origin).st_mtime_ns:
            return False
        if not sys.dont_write_bytecode and _was_compiled_otherwise(spec):
            return True
    try:
        compiled = compile(text, spec.origin, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return True
    present: dict[str, set[int]] = {}
    for code in bytecode.nested(compiled):
        present.setdefault(code.co_qualname, set()).add(bytecode.code_digest(code))
    running = (each.__code__ for each in functions_in(module))
    return any(
        bytecode.code_digest(code) not in present.get(code.co_qualname, ())
        for code in running
        if code.co_filename == spec.origin
    )


def _was_compiled_otherwise(spec: Any) -> bool:
    """The import would have rewritten a cached file that is for another time or size."""
    with open(spec.cached, "rb") as file:
        header = file.read(16)
    status = os.stat(spec.origin)
    facts = (0, int(status.st_mtime), status.st_size)
    expected = b"".join((each & 0xFFFFFFFF).to_bytes(4, "little") for each in facts)
    is_writable = os.access(os.path.dirname(spec.cached), os.W_OK)
    return is_writable and header[4:8] == expected[:4] and header[4:] != expected


def _record(name: str, module: Any, spec: ModuleSpec, is_reload: bool) -> None:
    earlier = _loaded.get(name)
    if (found := read(spec)) is None:
        _loaded.pop(name, None)
        return
    source, text = found
    if is_reload:
        was_not_run = earlier is not None and earlier.spec is spec
        is_patched = was_not_run or _is_patched(earlier)
        source = source._replace(reloads=next(_reloads), is_patched=is_patched)
    elif _was_edited(module, spec, text):
        source = source._replace(digest=UNKNOWN)
    functions = {each: each.__code__ for each in functions_in(module)}
    for reference, _ in earlier.functions if earlier else ():
        if (old := reference()) is not None:
            functions[old] = old.__code__
    _loaded[name] = _Loaded(source, text, spec, [(weakref.ref(f), c) for f, c in functions.items()])


def _is_patched(loaded: _Loaded | None) -> bool:
    functions = ((reference(), code) for reference, code in loaded.functions) if loaded else ()
    return any(each is not None and each.__code__ is not code for each, code in functions)


def refresh() -> tuple[Snapshot, bool]:
    """Take in what has changed.

    Returns what holds until something else does, and whether a name may now mean something else.
    """
    global _own, _by_value
    with _lock:
        snapshot, before = Snapshot(), {name: each.source for name, each in _loaded.items()}
        under_way = set(vars(importlib)["_RELOADING"])  # these still have their old spec
        sought, present = set(_sought) - under_way, sys.modules.copy()
        reloaded = [name for name in list(_reloaded) if name not in under_way]
        _sought.difference_update(sought)
        if _may_be_patched:
            _may_be_patched.clear()
            reloaded += [name for name in _loaded if _was_patched(name, present.get(name))]
        for name in _seen - present.keys():
            _seen.discard(name)
        for name in dict.fromkeys([*reloaded, *(sought & _seen), *(present.keys() - _seen)]):
            _reloaded.pop(name, None)
            _look_at(name, present.get(name), name in reloaded)
        snapshot.contents(_sought)
        snapshot.contents(_may_be_patched)
        snapshot.size(sys.modules)
        if _sought or len(sys.modules) != len(present):  # another thread is importing
            snapshot.expire()
        registry = cloudpickle.cloudpickle._PICKLE_BY_VALUE_MODULES
        snapshot.contents(registry)
        has_changed, _by_value = registry != _by_value, set(registry)
        path = snapshot.item(vars(sys), "path")
        if type(path) is list:
            snapshot.contents(path)
        folders = [os.path.abspath(each) for each in path if isinstance(each, str)]
        modules = {name: each.source for name, each in _loaded.items() if name in present}
        if modules != _own.modules or folders != _own.path:
            _own = Catalog(new_id(), folders, modules)
            publish()
        return snapshot, has_changed or any(modules.get(k, v) != v for k, v in before.items())


def _was_patched(name: str, module: Any) -> bool:
    loaded = _loaded[name]
    if module is None or not (_is_patched(loaded) or _was_autoreloaded(name, loaded.source.file)):
        return False
    return (found := read(loaded.spec)) is not None and found[0].digest != loaded.source.digest


def _look_at(name: str, module: Any, is_reload: bool) -> None:
    spec = names.fields_of(module).get("__spec__")
    if module is not None:
        _seen.add(name)
    if not isinstance(spec, ModuleSpec) or spec.name != name or name in names.MAIN_MODULES:
        return
    if (known := _loaded.get(name)) is not None:
        if is_reload or known.spec is not spec:  # or deleted, and imported again
            _record(name, module, spec, True)
    elif is_users_spec(spec) or hasattr(spec.loader, "supplied"):
        _record(name, module, spec, False)
    elif is_reload and name.partition(".")[0] not in sys.stdlib_module_names:
        _record(name, module, spec, False)  # a package that may have been edited or upgraded


def publish() -> None:
    with _lock:
        published[0] = followed[0] or _own
        for_children[0] = published[0] if _has_children else None
        revision[0] += 1


def catalog_for_child() -> Catalog:
    global _has_children
    _has_children = True
    refresh()
    publish()
    return published[0]


def lasting_catalog() -> Catalog:
    """It has the modules that would be imported only later too, when this process may have gone."""
    with _lock:
        catalog = followed[0] or _own
        modules = {name: each.source for name, each in _loaded.items() if name in sys.modules}
        texts = {name: _loaded[name].text for name in modules}
    main = functions_in(sys.modules.get("__main__"))
    named = {name for each in main for name in bytecode.imports_of(each.__code__)}
    named.update(*(_imports(name, modules[name], texts[name]) for name in modules))
    seen = {*modules, *names.MAIN_MODULES}
    while unseen := named - seen:
        seen |= unseen
        for name in unseen:
            if (found := look_up(name)) is not None:
                modules[name], texts[name] = found
                named |= _imports(name, *found)
    return Catalog(catalog.id, [], modules, texts)


def _imports(name: str, source: Source, text: bytes) -> set[str]:
    try:
        code = compile(text, name, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):  # importing it will say so
        return set()
    return bytecode.imports_of(code, name if source.is_package else name.rpartition(".")[0])


def named_by(modules: set[str]) -> set[str]:
    """What these loaded modules may import, whether or not they have."""
    loaded = {k: v for k, v in _loaded.copy().items() if k in modules}
    return {name for k, v in loaded.items() for name in _imports(k, v.source, v.text)}


def importers_of(modules: set[str]) -> set[str]:
    """These, and the loaded modules that import one of them, directly or not."""
    imports = {k: _imports(k, v.source, v.text) for k, v in _loaded.copy().items()}
    found = set(modules)
    while more := {name for name, named in imports.items() if name not in found and named & found}:
        found |= more
    return found


def running(name: str) -> Source | None:
    """The version of a module that is loaded here, whether or not it is the user's."""
    if (known := _loaded.get(name)) is not None:
        return known.source
    spec = names.fields_of(sys.modules.get(name)).get("__spec__")
    found = read(spec) if isinstance(spec, ModuleSpec) else None
    return found and found[0]


def loaded_names() -> list[str]:
    return [name for name in list(_loaded) if name in sys.modules]


def old_functions(name: str) -> list[FunctionType]:
    known = _loaded.get(name)
    return list(filter(None, (reference() for reference, _ in known.functions))) if known else []


def set_aside(name: str) -> tuple[Any, ...]:
    """For `put_back`. Its file may be edited by then, so what it was loaded from goes with it."""
    return sys.modules[name], _loaded.get(name)


def put_back(name: str, module: Any, loaded: _Loaded | None) -> None:
    with _lock:
        sys.modules[name] = module
        if loaded is not None:
            _loaded[name] = loaded


def forget(name: str) -> None:
    with _lock:
        _loaded.pop(name, None)
        _seen.discard(name)


def find_spec(name: str, path: Any) -> ModuleSpec | None:
    """What an import would find on this host's disk."""
    for finder in list(sys.meta_path):
        is_ours = getattr(finder, "__module__", "").startswith("rpcfast.")
        if not is_ours and (spec := finder.find_spec(name, path)) is not None:
            return spec  # type: ignore[no-any-return]
    return None


def look_up(name: str) -> tuple[Source, bytes] | None:
    """The version of a user's module that this process runs, or that it would import."""
    if name in sys.modules and (known := _loaded.get(name)) is not None:
        return known.source, known.text
    spec = _spec_without_importing(name)
    return read(spec) if spec is not None and is_users_spec(spec) else None


def _spec_without_importing(name: str) -> ModuleSpec | None:
    if name in sys.modules:
        return names.fields_of(sys.modules[name]).get("__spec__")
    package, _, last = name.rpartition(".")
    if not package:
        return find_spec(name, None)
    parent = _spec_without_importing(package)
    folders = list(parent.submodule_search_locations or ()) if parent else []
    # Under its last name, since the finder looks for the package of a full one in `sys.modules`.
    return PathFinder.find_spec(last, folders)


def imported_by(modules: tuple[str, ...]) -> set[str]:
    """These, their packages, and the user's modules that they import, at once or later."""
    found, pending = set(modules), list(modules)
    for name in pending:
        fields, package = names.fields_of(sys.modules.get(name)), name.rpartition(".")[0]
        near = {package}
        for value in list(fields.values()):
            if names.is_definition(value) or isinstance(value, type(importlib)):
                near.add(names.fields_of(value).get("__name__") or getattr(value, "__module__", ""))
                near.add(names.fields_of(value).get("__module__") or "")
        for function in old_functions(name):
            for each in bytecode.globals_of(function.__code__).names:
                near.update((each, f"{package}.{each}", f"{name}.{each}"))
        new = [each for each in near if each in _loaded and each not in found]
        found.update(new)
        pending += new
    return found
