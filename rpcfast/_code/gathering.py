"""At the sender: works out how a function or a class travels, and which versions it uses.

A worker that passes on what it has mirrored gives the versions as it received them.
"""

import builtins
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

from rpcfast._code import (
    bindings,
    bytecode,
    classes,
    forms,
    mirror,
    names,
    namespaces,
    peers,
    sentinels,
    sources,
)
from rpcfast._code.namespaces import Globals, Members, Namespace
from rpcfast._code.references import CodeReference, Receivers, Uses, advance_clock
from rpcfast._code.snapshots import Snapshot, name_in
from rpcfast._code.tuning import CACHED_REFERENCES, FAMILY_CLASSES
from rpcfast._code.versions import (
    HEADER,
    MISSING,
    Codec,
    Content,
    Key,
    Offer,
    Reach,
    Root,
    Version,
    new_id,
    origin_of,
)

_all_receivers: "weakref.WeakSet[Receivers]" = weakref.WeakSet()
_has_gathered = False


def new_receivers(
    origin: int | None = None, manifests: tuple[set[int], ...] = (), by_source: bool = False
) -> Receivers:
    receivers = Receivers(origin, manifests, by_source)
    with namespaces.lock:
        _all_receivers.add(receivers)
    return receivers


def forget_references(keep_lasting: bool = False) -> None:
    with namespaces.lock:
        for receivers in list(_all_receivers):
            for key, each in list(receivers.references.items()):
                if not (keep_lasting and each.is_lasting and each.snapshot.holds()):
                    receivers.references.pop(key, None)


def may_hold_garbage() -> bool:
    """Whether a sweep could find anything. Any thread may ask, with no lock."""
    return _has_gathered or sentinels.is_in_use()


class Gatherer:
    """Makes the references of one message. `loaders` has the functions that a pickle may name."""

    def __init__(self, receivers: Receivers, codec: Codec, stamp: int, loaders: Any) -> None:
        self._receivers, self._codec, self._stamp, self._loaders = receivers, codec, stamp, loaders

    def reference_to(self, target: Any) -> CodeReference | None:
        """None for what goes by value, as any other argument does."""
        reference = CodeReference(target)
        if (found := forms.by_name(target)) is not None:
            self._by_name(reference, *found)
        elif type(target) in (MethodType, BuiltinFunctionType):
            return None
        elif not self._by_digest(reference):
            with namespaces.lock:
                if not self._by_mirror(reference):
                    return None
                self._keep(id(target), reference)
                self._share_with_family(reference)
                return reference
        return self._keep(id(target), reference)

    def reference_to_globals(self, function: FunctionType) -> CodeReference:
        """For a function that goes by value: a reference that loads as its globals."""
        code = function.__code__
        used, assigned, _ = bytecode.globals_of(code)
        reference = CodeReference((code, function.__globals__))
        with namespaces.lock:
            namespace = namespaces.globals_of(function.__globals__)
            root = Root("globals", (namespace.token, HEADER), namespace.home)
            assigns = [(namespace.token, name) for name in assigned]
            self._gather(
                reference, root, (namespace.token, used), assigns, bytecode.traits_of(code)
            )
        if reference.uses is not None and not reference.uses.versions:
            reference.uses, reference.reduction = None, (forms.load_globals, (namespace.home,))
        return self._keep(id(code), reference)

    def _keep(self, key: int, reference: CodeReference) -> CodeReference:
        if len(self._receivers.references) >= CACHED_REFERENCES:
            self._receivers.references.clear()
        self._receivers.references[key] = reference
        return reference

    def _share_with_family(self, reference: CodeReference) -> None:
        """Classes that reach each other, as in a registry, use the same. One search serves all."""
        if (uses := reference.uses) is None or not issubclass(type(reference.target), type):
            return
        for token in _family_of(uses):
            member = CodeReference(forms.class_of(token))
            member.snapshot, member.costly, member.uses = reference.snapshot, reference.costly, uses
            member.is_lasting, member.needs_catalog = reference.is_lasting, True
            member.reduction = self._loaders.mirrored, (uses.id, token)
            self._receivers.references[id(member.target)] = member

    def _by_name(self, reference: CodeReference, module: str, path: str) -> None:
        names.watch(reference.snapshot, module, path)
        reference.name = f"{module}:{path}".encode() if path else None
        reference.reduction, reference.is_lasting = (self._loaders.imported, (module, path)), True
        reference.needs_catalog = sources.is_users(module)
        is_own_name = forms.is_own_name(reference.target, path)
        reference.is_left_to_pickle = is_own_name and not reference.needs_catalog

    def _by_digest(self, reference: CodeReference) -> bool:
        receivers, snapshot = self._receivers, Snapshot()
        if not receivers.manifests and not receivers.by_source:
            return False
        offer = peers.offer_for(reference.target, snapshot, None, receivers.by_source)
        if offer is None or not (offer.by_source or self._all_have(offer)):
            return False
        reference.snapshot, reference.is_lasting = snapshot, True
        reference.name = f"__main__:{offer.path}@{offer.digest}@{offer.by_source:d}".encode()
        reference.reduction = self._loaders.shared, tuple(offer)
        reference.needs_catalog = peers.names_modules(offer)
        return True

    def _all_have(self, offer: Offer | None) -> bool:
        manifests = self._receivers.manifests
        return bool(offer and manifests and all(offer.digest in each for each in manifests))

    def _by_mirror(self, reference: CodeReference) -> bool:
        target = reference.target
        reach: Reach
        if issubclass(type(target), ModuleType):
            home = namespaces.globals_of(vars(target))
            root, reach = Root("module", (home.token, HEADER), home.home), (home.token, None)
        elif issubclass(type(target), type):
            if not classes.can_be_made(target):
                return False
            if (reduction := forms.imported_class(target)) is not None:
                reference.reduction = reduction
                reference.snapshot.expire()  # a call may bring the class at any time
                return True
            token = namespaces.members_of(target).token
            root, reach = Root("value", (token, HEADER)), (token, None)
            reference.is_lasting = bindings.home_of(target) is not None
            if reference.is_lasting:
                names.watch(reference.snapshot, target.__module__, target.__qualname__)
        elif (found := _locate(target)) is not None:
            namespace, name, kind = found
            root = Root(kind, (namespace.token, name))
            reach = namespace.token, (name,) if isinstance(namespace, Globals) else None
            namespace.watch(reference.snapshot, name)
            reference.is_lasting = _is_in_a_module(namespace, reference.snapshot)
        else:
            return False
        self._gather(reference, root, reach)
        if root.kind != "module" and isinstance(label := getattr(target, "__qualname__", 0), str):
            assert reference.uses is not None
            reference.name = f"__main__:{label}#{reference.uses.id}".encode("utf-8", "replace")
        return True

    def _gather(
        self,
        reference: CodeReference,
        root: Root,
        reach: Reach,
        assigns: Iterable[Key] = (),
        traits: Iterable[str] = (),
    ) -> None:
        global _has_gathered
        _has_gathered = True
        search = _Search(self, root.key)
        search.run(reach)
        traits = {*traits, *(each for version in search.found for each in version.content.traits)}
        if bytecode.LISTS_SUBCLASSES in traits:
            search.add_subclasses()
        reference.snapshot.extend(search.snapshot)
        reference.costly, reference.needs_catalog = tuple(search.costly), True
        # Classes come first, and then what is loaded without running their methods.
        versions = sorted(search.found, key=lambda v: (v.key[1] != HEADER, v.content.runs_code))
        contents = [each.content for version in versions for each in version.with_links()]
        assigned = frozenset(assigns).union(*(each.assigns for each in contents))
        if bytecode.STARTS_THREADS in traits:  # they would see a later call's values
            assigned = frozenset(version.key for version in versions)
        modules = {name for each in contents for name in each.modules}
        reference.uses = Uses(new_id(), root, tuple(versions), assigned, tuple(modules))
        reference.reduction = self._loaders.mirrored, (reference.uses.id,)


class _Search:
    """Finds the versions that some names reach, each after those that it reaches itself."""

    def __init__(self, gatherer: Gatherer, root: Key) -> None:
        self._gatherer, self._root = gatherer, root
        self.snapshot = Snapshot()
        self.costly: list[bindings.Binding] = []
        self.found: list[Version] = []
        self._expanded: set[Reach] = set()
        self._seen: set[Key] = set()

    def run(self, reach: Reach) -> None:
        seen = self._seen
        stack: list[tuple[Version | None, Iterator[tuple[Namespace, str]]]]
        stack = [(None, self._names([reach]))]
        while stack:
            for namespace, name in stack[-1][1]:
                if (namespace.token, name) not in seen:
                    seen.add((namespace.token, name))
                    if (version := self._version(namespace, name)) is not None:
                        linked = version.with_links()
                        further = [each for link in linked for each in link.content.reach]
                        stack.append((version, self._names(further)))
                        break
            else:
                if (finished := stack.pop()[0]) is not None:
                    self.found.append(finished)

    def add_subclasses(self) -> None:
        self.snapshot.expire()  # nothing tells of a new one
        for version in self.found:
            namespace = namespaces.by_token.get(version.key[0])
            if version.key[1] == HEADER and isinstance(namespace, Members):
                for subclass in type.__subclasses__(namespace.owner()):
                    if forms.by_name(subclass) is None and not forms.imported_class(subclass):
                        self.run((namespaces.members_of(subclass).token, None))

    def _names(self, reaches: list[Reach]) -> Iterator[tuple[Namespace, str]]:
        for reach in reaches:
            token, listed = reach
            namespace = namespaces.by_token.get(token)
            if reach in self._expanded or namespace is None or namespace.owner() is None:
                continue
            self._expanded.add(reach)
            if isinstance(namespace, Members):
                yield namespace, HEADER
                if self._stub(namespace, HEADER, namespace.owner()) is not None:
                    continue
            elif origin_of(token) == self._gatherer._receivers.origin:
                listed = (self._root[1],) if token == self._root[0] and self._root[1] else ()
            if listed is None and namespace.is_own:
                listed = (*namespace.watch_names(self.snapshot), *namespace.sent_before)
            elif listed is None:
                self.snapshot.size(namespace.installed)
                listed = tuple(namespace.installed)
            yield from ((namespace, name) for name in listed)

    def _version(self, namespace: Namespace, name: str) -> Version | None:
        codec, stamp = self._gatherer._codec, self._gatherer._stamp
        if not namespace.is_own:
            return self.snapshot.item(namespace.installed, name)  # type: ignore[no-any-return]
        if name == HEADER and isinstance(namespace, Members):
            stub = self._stub(namespace, name, namespace.owner())
            offer = peers.offer_for(namespace.owner(), self.snapshot)
            return stub or bindings.header_of(namespace, codec, offer)
        value = namespace.read(name)
        if value is MISSING and name not in namespace.sent_before and hasattr(builtins, name):
            namespace.watch(self.snapshot, name)
            return None
        if (stub := self._stub(namespace, name, value)) is not None:
            return stub
        binding = bindings.binding_for(namespace, name, codec, stamp)
        self.snapshot.extend(binding.snapshot if binding.is_quick else binding.bound)
        if not binding.is_quick:
            self.costly.append(binding)
        return binding.version

    def _stub(self, namespace: Namespace, name: str, value: Any) -> Version | None:
        """For a definition that the receivers have themselves, whose globals are not looked at."""
        if not self._gatherer._receivers.manifests or not namespace.is_own:
            return None
        offer = peers.offer_for(value, self.snapshot, name or None)
        if not self._gatherer._all_have(offer):
            return None
        stub = namespace.stubs.get(name)
        if stub is None or stub.content.offer != offer:
            content = Content(new_id(), namespace.token, name, namespace.home, offer=offer)
            stub = namespace.stubs[name] = Version(content)
        return stub


def _family_of(uses: Uses) -> set[int]:
    """The other classes that lead back to the root, if they are many. A peer may have its own."""
    root = uses.root.key[0]
    headers = [each for each in uses.versions if each.key[1] == HEADER]
    if len(headers) < FAMILY_CLASSES or any(each.content.offer for each in headers):
        return set()
    users: dict[tuple[int, str | None], list[Key]] = {}
    for version in uses.versions:
        for token, listed in version.content.reach:
            for name in (None,) if listed is None else listed:
                users.setdefault((token, name), []).append(version.key)
    reached = users.pop((root, None), [])
    for token, name in reached:
        reached += users.pop((token, name), []) + users.pop((token, None), [])
    family = {token for token, _ in reached} & {each.key[0] for each in headers}
    return {token for token in family - {root} if origin_of(token) == origin_of(root)}


def _locate(function: Any) -> tuple[Namespace, str, str] | None:
    """The name in a mirrored namespace that is bound to a function, and the kind of that root."""
    inner = function
    for _ in range(100):
        if (wrapped := names.fields_of(inner).get("__wrapped__")) is None:
            break
        inner = wrapped
    path, _, name = str(getattr(function, "__qualname__", "")).rpartition(".")
    places = [inner.__globals__] if type(inner) is FunctionType else []
    places.append(vars(sys.modules["__main__"]))
    for variables in places:
        module = dict.get(variables, "__name__", "")
        if names.fields_of(sys.modules.get(module)) is variables and names.is_importable(module):
            continue
        found: tuple[Namespace, str, str] | None = None
        if path and "<" not in path and isinstance(cls := names.find_in(variables, path), type):
            member = vars(cls).get(name)
            is_inside = type(member) in (staticmethod, classmethod) and member.__func__ is function  # type: ignore[union-attr]
            if (member is function or is_inside) and not forms.imported_class(cls):
                found = namespaces.members_of(cls), name, "function" if is_inside else "value"
        bound = name if dict.get(variables, name) is function else name_in(variables, function)
        if found is None and bound is not None:
            found = namespaces.globals_of(variables), bound, "value"
        if found is not None and (found[0].is_own or mirror.is_as_received(found[0], found[1])):
            return found
    return None


def _is_in_a_module(namespace: Namespace, snapshot: Snapshot) -> bool:
    if isinstance(namespace, Globals):
        return namespace.keeper is not None
    cls = namespace.owner()
    return names.watch(snapshot, cls.__module__, cls.__qualname__) is cls


def follow_imports() -> Snapshot:
    """Take in imports, reloads and `register_pickle_by_value`. The result holds until the next."""
    snapshot, names_have_changed = sources.refresh()
    if names_have_changed:
        with namespaces.lock:
            bindings.expire_all()
            forget_references()
            advance_clock()
    return snapshot
