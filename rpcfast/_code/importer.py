"""Lets a worker run the caller's version of the user's modules, or say why it cannot.

Any worker imports from its caller a module that it lacks. It reloads what that caller has reloaded,
and changes over to the next caller's version once nobody needs the last one's. A worker that only
*serves*, having no program of its own, does so with the modules on its own disk too, and *follows*
a caller: it passes that one's catalog on. Any other raises where its own modules differ.

`_lock` guards the changes. The finder takes no lock, since Python's import lock is held around it.
"""

import contextlib
import importlib
import linecache
import logging
import os
import sys
import threading
import weakref
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import decode_source
from types import ModuleType
from typing import Any, NamedTuple

from rpcfast._code import names, references, reloading, sources
from rpcfast._code.sources import Catalog, Source
from rpcfast._code.versions import origin_of, own_origin
from rpcfast._serialize.exceptions import name_host_in_import_errors
from rpcfast.errors import RpcError

log = logging.getLogger("rpcfast")
Found = tuple[Source, bytes] | None


class Supplier(NamedTuple):
    """A caller. `fetch` asks it for modules by name, and `name` is what an error calls it."""

    catalog: Catalog | None
    fetch: Callable[[list[str]], list[Found]]
    name: str


_lock = threading.RLock()
_serves = False
_parent: int | None = None  # its origin
_shares_disk = False  # with the parent
_followed: Supplier | None = None
_users: dict[int, Supplier] = {}  # by origin: the callers whose versions are loaded
# Those of the services that run here, the one that was last built at the end. Each has the modules
# that the next one displaced.
_lasting: "weakref.WeakKeyDictionary[Catalog, dict[str, Any]]" = weakref.WeakKeyDictionary()
_CELL_EVENTS = "pre_run_cell", "post_run_cell"
_workers = 0
current_supplier: list[Callable[[], Supplier | None]] = []  # that of the call that is served


def _after_fork() -> None:
    global _serves, _parent, _followed, _workers
    _lock._at_fork_reinit()  # type: ignore[attr-defined]
    _serves, _parent, _followed, _workers = False, None, None, 0
    _users.clear()


os.register_at_fork(after_in_child=_after_fork)


def serve_only() -> None:
    """This process has no program of its own, so its modules are its callers' to choose."""
    global _serves
    _serves = True
    name_host_in_import_errors(True)


def follow_parent(catalog: Catalog, shares_disk: bool) -> None:
    global _parent, _shares_disk
    serve_only()
    name_host_in_import_errors(not shares_disk)
    _parent, _shares_disk = origin_of(catalog.id), shares_disk
    # As if from before any other, so that the first call compares what the script has imported.
    _follow(Supplier(Catalog(_parent << 48, catalog.path, catalog.modules), _nothing, "its parent"))


def is_parents(catalog: Catalog) -> bool:
    return origin_of(catalog.id) == _parent


def _nothing(modules: list[str]) -> list[Found]:
    return [None] * len(modules)


def _follow(supplier: Supplier | None) -> None:
    global _followed
    if supplier and supplier.catalog and supplier.catalog.texts is None:
        _users[origin_of(supplier.catalog.id)] = supplier
    if not _serves:
        return
    _followed = supplier
    if sources.followed[0] is not (catalog := supplier and supplier.catalog):
        sources.followed[0] = catalog
        sources.publish()


class _Loader:
    """Runs the source that a caller has sent."""

    def __init__(self, found: tuple[Source, bytes]) -> None:
        self.supplied = found

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def get_source(self, name: str) -> str:
        return decode_source(self.supplied[1])

    def exec_module(self, module: ModuleType) -> None:
        source, text = self.supplied
        if source.file is not None:
            lines = decode_source(text).splitlines(keepends=True)
            linecache.cache[source.file] = len(text), None, lines, source.file
            exec(compile(text, source.file, "exec", dont_inherit=True), vars(module))


class _Finder:
    """Notices each import and reload, and takes the user's modules from the caller."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        sources.note_import(name, target is not None)
        served = current_supplier[0]() if current_supplier else None
        followed = _followed
        if followed and followed.catalog and not (served and _is_other(served, followed, name)):
            served = followed
        if served is None or served.catalog is None or name not in served.catalog.modules:
            kept = _kept_for(name, served)
            served = lasting_supplier(kept) if kept else served
        if served is None or not _may_be_users(name, served):
            return None
        theirs = served.catalog.modules.get(name) if served.catalog else None
        local = sources.find_spec(name, path)
        if local is not None and not _serves:
            return None
        is_parents_disk = _shares_disk and served.catalog is not None and is_parents(served.catalog)
        if theirs is None and (is_parents_disk or (local and not sources.is_users_spec(local))):
            return None
        if target is None and _has_digest(local, theirs):
            return None
        try:
            (found,) = served.fetch([name])
        except RpcError as error:
            if theirs is None:  # its caller has left, and this worker may have the module itself
                return None
            raise ImportError(
                f"Cannot get {name!r} from {served.name}: {error}", name=name
            ) from error
        if found is None or (target is None and _has_digest(local, found[0])):
            return None
        if found[0].digest == sources.UNKNOWN:
            raise ImportError(str(_edited_error(name, served)), name=name)
        spec = ModuleSpec(name, _Loader(found), origin=found[0].file)  # type: ignore[arg-type]
        spec.has_location = found[0].file is not None
        if found[0].is_package:  # this host may have its extension modules
            spec.submodule_search_locations = list(
                (local and local.submodule_search_locations) or ()
            )
        return spec


def _kept_for(name: str, caller: Supplier | None) -> Catalog | None:
    """The service that supplies a module. None of its own does so for a caller."""
    kept = next((each for each in reversed(list(_lasting)) if name in each.modules), None)
    if kept and caller and caller.catalog and caller.catalog.texts is None:
        return None if origin_of(kept.id) == origin_of(caller.catalog.id) else kept
    return kept


def _is_other(served: Supplier, followed: Supplier, name: str) -> bool:
    """Whether this module is a caller's own, and not one of those that this worker follows."""
    if served.catalog is None or followed.catalog is None:
        return False
    origin = origin_of(served.catalog.id)
    if origin == origin_of(followed.catalog.id):
        return served.catalog.id >= followed.catalog.id
    return origin in _users or (_lists(served, {name}) and not _lists(followed, {name}))


def _may_be_users(name: str, supplier: Supplier) -> bool:
    top = name.partition(".")[0]
    if supplier.catalog is not None and name in supplier.catalog.modules:
        return True
    if top != name:
        spec = names.fields_of(sys.modules.get(top)).get("__spec__")
        return sources.is_users_spec(spec) or hasattr(getattr(spec, "loader", None), "supplied")
    return top not in sys.stdlib_module_names and top != "rpcfast"


def _has_digest(spec: ModuleSpec | None, source: Source | None) -> bool:
    found = sources.read(spec) if spec is not None and source is not None else None
    return found is not None and source is not None and found[0].digest == source.digest


def start() -> None:
    """For each worker of this process. The last `stop` undoes it."""
    global _workers
    with _lock:
        _workers += 1
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)  # type: ignore[arg-type]
            for event in _CELL_EVENTS if (shell := sources.shell()) else ():
                shell.events.register(event, sources.note_cell)


def stop() -> bool:
    """Returns whether this was the last worker."""
    global _workers
    with _lock:
        _workers -= 1
        if _workers > 0:
            return False
        with contextlib.suppress(ValueError):  # the program has removed them
            sys.meta_path.remove(_Finder)  # type: ignore[arg-type]
            for event in _CELL_EVENTS if (shell := sources.shell()) else ():
                shell.events.unregister(event, sources.note_cell)
        return True


def require(supplier: Supplier, modules: tuple[str, ...]) -> None:
    """A call names these modules. Let them be the caller's versions, or raise."""
    catalog = supplier.catalog
    if catalog is None or origin_of(catalog.id) == own_origin():
        return
    with _lock:
        _change_over(supplier, catalog)
    needed = tuple(name for name in modules if name in catalog.modules)
    for name in needed:
        with contextlib.suppress(ImportError):  # it is raised again where the module is used
            importlib.import_module(name)
    present = followed.catalog if (followed := _followed) else None
    if present and origin_of(present.id) == origin_of(catalog.id) and present.id > catalog.id:
        return
    sources.refresh()
    reached = sources.imported_by(tuple(name.removeprefix(sources.LAZILY) for name in modules))
    theirs = dict(catalog.modules)
    if catalog.texts is None and (_lasting or _users.keys() - {origin_of(catalog.id)}):
        # Another may have loaded what this caller imports only when its function runs.
        theirs |= _versions_at(supplier, list(filter(sources.is_users, reached - theirs.keys())))
    differing = reached & _differing(theirs)
    if catalog.texts is None and _lasting:  # nor may a service's version be what it would import
        later = (reached | sources.named_by(reached)) - sys.modules.keys() - catalog.modules.keys()
        kept = {name: each.modules[name] for name in later if (each := _kept_for(name, supplier))}
        theirs |= (asked := _versions_at(supplier, list(kept)))
        differing.update(name for name in asked if asked[name].digest != kept[name].digest)
    for name in sorted(differing):
        if theirs[name].digest == sources.UNKNOWN:
            raise _edited_error(name, supplier)
        cure = "Reload it or restart there"
        if _may_change(name) or name not in sys.modules:
            cure = "Another caller or a service still uses that one. Stop or update it"
        raise RpcError(
            f"This worker runs another version of the module {name!r} than {supplier.name} does. "
            f"{cure}, or send the module with cloudpickle.register_pickle_by_value."
        )


def _versions_at(supplier: Supplier, modules: list[str]) -> dict[str, Source]:
    found = zip(modules, supplier.fetch(modules) if modules else (), strict=True)
    return {name: each[0] for name, each in found if each is not None}


def _edited_error(name: str, supplier: Supplier) -> RpcError:
    return RpcError(
        f"The file of the module {name!r} was edited after {supplier.name} had imported it, so no "
        "worker can run the same code. Reload it there with importlib.reload."
    )


def _differing(modules: dict[str, Source]) -> set[str]:
    ours = {name: sources.running(name) for name in modules if name in sys.modules}
    return {name for name, each in ours.items() if each and each.digest != modules[name].digest}


def _change_over(supplier: Supplier, catalog: Catalog) -> None:
    origin = origin_of(catalog.id)
    earlier = _users[origin].catalog if origin in _users else None
    if earlier is not None and earlier.id >= catalog.id:
        if earlier.id == catalog.id and catalog.texts is None:
            _follow(supplier)
        return
    sources.refresh()
    wanted = dict(catalog.modules)
    if earlier is None:  # what the last caller's code imported lazily may have been edited too
        unlisted = [name for name in sources.loaded_names() if name not in wanted]
        wanted |= _versions_at(supplier, list(filter(_may_change, unlisted)))
    stale = {name for name in _differing(wanted) if wanted[name].digest != sources.UNKNOWN}
    stale = set(filter(_may_change, stale))
    in_use = _modules_in_use(besides=origin)
    if catalog.texts is not None:  # a service is started or updated, and must get its code
        _drop_users(stale, besides=origin)
    elif stale & in_use and earlier is None:
        return
    references.advance_clock()
    _follow(supplier)
    if earlier is not None:
        _reload(earlier, catalog, stale if catalog.texts is not None else stale - in_use)
    elif stale:
        kept = in_use if catalog.texts is None else in_use - sources.importers_of(stale)
        going = list(filter(_may_change, {*sources.loaded_names(), *stale} - kept))
        if catalog.texts is not None:
            for displaced in list(_lasting.values())[-1:]:
                displaced |= {n: sources.set_aside(n) for n in going if n not in displaced}
        _unload(going)
    importlib.invalidate_caches()


def _drop_users(modules: set[str], besides: int | None = None) -> None:
    """They have other versions of these modules, which their next calls find out."""
    for other in [k for k, each in _users.items() if k != besides and _lists(each, modules)]:
        del _users[other]


def _was_supplied(name: str) -> bool:
    return isinstance(names.fields_of(sys.modules.get(name)).get("__loader__"), _Loader)


def _may_change(name: str) -> bool:
    """A worker with a program of its own keeps the modules that it found by itself."""
    return _serves or _was_supplied(name)


def _lists(supplier: Supplier, modules: set[str]) -> bool:
    return supplier.catalog is not None and bool(modules & supplier.catalog.modules.keys())


def _modules_in_use(besides: int | None = None) -> set[str]:
    catalogs = [*_lasting, *(each.catalog for each in _users.values())]
    others = [each for each in catalogs if each and origin_of(each.id) != besides]
    return {name for each in others for name in each.modules}


def _reload(earlier: Catalog, catalog: Catalog, stale: set[str]) -> None:
    if is_parents(catalog) and _shares_disk and catalog.texts is None:
        inherited = {*earlier.path, *catalog.path}
        first = next((n for n, folder in enumerate(sys.path) if folder in inherited), 0)
        later = [folder for folder in sys.path[first:] if folder not in inherited]
        sys.path[:] = [*sys.path[:first], *catalog.path, *later]
    importlib.invalidate_caches()
    modules = catalog.modules
    again = {k for k, v in modules.items() if v.reloads > earlier.modules.get(k, v).reloads}
    for name in sorted(stale | again, key=lambda name: (modules[name].reloads, name)):
        if name in sys.modules and _may_change(name):
            reload = reloading.reload_in_place if modules[name].is_patched else importlib.reload
            try:
                reload(sys.modules[name])
            except Exception as error:  # it may have failed at the caller too
                log.warning("Reloading the module %r raised %r", name, error)


def _unload(modules: list[str]) -> None:
    for name in modules:
        if _was_supplied(name):
            linecache.cache.pop(vars(sys.modules[name]).get("__file__", ""), None)
        module, (package, _, last) = sys.modules.pop(name, None), name.rpartition(".")
        if package not in modules and names.fields_of(sys.modules.get(package)).get(last) is module:
            names.fields_of(sys.modules.get(package)).pop(last, None)
        sources.forget(name)


def caller_left(origin: int) -> None:
    """Unload what was sent for it and nobody else needs."""
    with _lock:
        if _users.pop(origin, None) is None:
            return
        if _followed and _followed.catalog and origin_of(_followed.catalog.id) == origin:
            kept = [lasting_supplier(each) for each in reversed(list(_lasting))]
            _follow(next(iter([*_users.values(), *kept]), None))
        sources.refresh()
        in_use = _modules_in_use()
        packages = {name.partition(".")[0] for name in in_use}
        sent = filter(_was_supplied, sources.loaded_names())
        _unload([name for name in sent if name.partition(".")[0] not in packages])
        references.advance_clock()


def lasting_supplier(catalog: Catalog, fallback: Supplier | None = None) -> Supplier:
    """For a catalog that has the sources with it. It does not keep that catalog alive."""
    copy = Catalog(catalog.id, catalog.path, catalog.modules, catalog.texts)

    def fetch(modules: list[str]) -> list[Found]:
        texts = copy.texts or {}
        missing = [name for name in modules if name not in texts]
        asked = fallback.fetch(missing) if fallback and missing else _nothing(missing)
        others = dict(zip(missing, asked, strict=True))
        return [(copy.modules[n], texts[n]) if n in texts else others[n] for n in modules]

    return Supplier(copy, fetch, "the program that sent it")


def keep(catalog: Catalog, caller: Supplier | None) -> None:
    """Change over to a catalog that has the sources. They stay for as long as it is kept."""
    if origin_of(catalog.id) == own_origin():
        return
    with _lock:
        _change_over(lasting_supplier(catalog, caller), catalog)
        _lasting.pop(catalog, None)
        _lasting[catalog] = {}


def withdraw(catalog: Catalog) -> None:
    """Its update has failed, or its service has ended: put back the modules that it displaced."""
    with _lock:
        if _lasting.pop(catalog, None) is None:
            return
        # Its instances may still be finishing their calls, so it stays, behind the others.
        others = list(_lasting.items())
        _lasting.clear()
        _lasting.update([(catalog, {}), *others])
        if not others or not others[-1][1]:
            return
        last, displaced = others[-1]
        sources.refresh()
        going = sources.importers_of(set(displaced))
        _drop_users(going)
        _unload(list(filter(_may_change, going)))
        for name, aside in displaced.items():
            sources.put_back(name, *aside)
        for name, (module, _) in displaced.items():
            package, _, attribute = name.rpartition(".")
            if package in sys.modules:
                setattr(sys.modules[package], attribute, module)
        displaced.clear()
        references.advance_clock()
        _follow(lasting_supplier(last))
        sources.refresh()


def supply(modules: list[str]) -> list[Found]:
    """Answers another worker's `fetch`."""
    sources.refresh()
    supplier = _followed
    found = [sources.look_up(n) if supplier is None or n in sys.modules else None for n in modules]
    missing = [name for name, each in zip(modules, found, strict=True) if each is None]
    if supplier is not None and missing:
        asked = dict(zip(missing, supplier.fetch(missing), strict=True))
        found = [each or asked[name] for name, each in zip(modules, found, strict=True)]
    return found
