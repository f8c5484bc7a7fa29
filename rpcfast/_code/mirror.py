"""At the receiver: loads the versions that a call uses, and installs those that the mirror lacks.

What is installed already stays as this worker left it. Nothing is ever written to a namespace of
this process's own. `namespaces.lock` guards the state.
"""

import contextlib
import os
import socket
import weakref
from collections.abc import Callable
from typing import Any

from rpcfast._code import (
    classes,
    forms,
    functions,
    generators,
    names,
    namespaces,
    overlap,
    peers,
    references,
)
from rpcfast._code.forms import Pickling
from rpcfast._code.namespaces import Globals, Members, Namespace
from rpcfast._code.references import Hold, Uses
from rpcfast._code.tuning import WAIT_SECONDS
from rpcfast._code.unsendable import Unsendable, global_error, placeholder
from rpcfast._code.versions import HEADER, MISSING, Codec, Content, Key, Version
from rpcfast._runtime.future import Future
from rpcfast.errors import CallCancelled, CallTimeout, RpcError

_UNLOADED: Any = object()
_copies: "weakref.WeakValueDictionary[int, Copy]" = weakref.WeakValueDictionary()  # by id
os.register_at_fork(after_in_child=_copies.clear)


class Copy:
    """One version on this worker, for as long as a sender or a call may name it.

    `original` is what it loaded as. `value` is what the name was bound to when another version took
    its place, which may be something that this worker has assigned.
    """

    def __init__(self, version: Version, links: list["Copy"], streams: tuple[int, ...]) -> None:
        self.version, self.streams = version, streams
        self.links = {link.version.id: link for link in links}
        self.original = self.value = _UNLOADED
        self.objects: dict[int, Any] | None = None  # by their places in the pickle's memo
        self.namespace: Namespace | None = None  # which it keeps alive, if that is a mirror
        self.is_peers_own = False
        self.cached_with: set[int] | None = None  # of a cached function: the versions that it read


def receive(content: Content, links: list[Copy], streams: tuple[int, ...]) -> Copy:
    with namespaces.lock:
        if (copy := _copies.get(content.id)) is None:
            if (binding := _own_binding(content)) is not None:  # it has come back
                content = binding.version.content
            further = tuple(generators.unrelated_streams() for _ in streams)
            version = Version(content, tuple(link.version for link in links), further)
            copy = _copies[content.id] = Copy(version, links, streams)
        return copy


def receive_here(version: Version) -> Copy:
    """For a value that was captured in this process."""
    copies: dict[int, Copy] = {}
    for each in version.with_links():
        links = [copies[link.id] for link in each.links]
        copies[each.id] = receive(each.content, links, (0,) * len(each.streams))
    return copies[version.id]


def _own_binding(content: Content) -> Any:
    namespace = namespaces.by_token.get(content.token)
    binding = namespace.bindings.get(content.name) if namespace else None
    return binding if binding and binding.version.id == content.id else None


def is_as_received(namespace: Namespace, name: str) -> bool:
    version = namespace.installed.get(name)
    copy = _copies.get(version.id) if version else None
    return copy is not None and copy.original is namespace.read(name)


def enter(
    uses: Uses,
    codec: Codec,
    hold: Hold | None,
    is_reply: bool,
    is_kept: bool,
    accepted: Callable[[int], object],
) -> Any:
    """Bring the mirror to what `uses` says, and return its root.

    A reply brings nothing older than the mirror has. Code that `is_kept`, as a service's is for its
    restarts, shows that to its own call alone. `accepted` is told each digest of a peer's that this
    process has itself.
    """
    while True:
        with namespaces.lock:
            if uses.copies is None:
                uses.copies = {each.key: receive_here(each) for each in uses.versions}
            other = overlap.assigner_in_the_way(uses, hold) if hold else None
            if other is None:
                return _Installation(uses, codec, hold, is_reply, is_kept, accepted).run()
            finished = other.finished = other.finished or Future()
        assert hold is not None
        if hold.call.is_unwanted or hold.call.peer.lost_because is not None:
            raise CallCancelled("The call was withdrawn while an earlier one used its globals.")
        with contextlib.suppress(CallTimeout):
            finished.wait(WAIT_SECONDS)


def empty(earlier: int, copy: Copy) -> None:
    """The origin has unbound a name, or set it to None, and so this worker frees its value too."""
    with namespaces.lock:
        token, name = copy.version.key
        namespace = namespaces.by_token.get(token)
        installed = namespace.installed.get(name) if namespace else None
        if namespace and installed and installed.id == earlier and not namespace.is_own:
            references.advance_clock()
            if (before := _copies.get(earlier)) is not None:
                before.value = overlap.read(namespace, name)
            form = copy.version.content.form
            copy.original = copy.value = MISSING if form is None else None
            overlap.replace(namespace, copy.version, copy.value, None)


class _Installation:
    def __init__(
        self,
        uses: Uses,
        codec: Codec,
        hold: Hold | None,
        is_reply: bool,
        is_kept: bool,
        accepted: Callable[[int], object],
    ) -> None:
        self._uses, self._codec, self._hold = uses, codec, hold
        self._is_reply, self._is_kept, self._accepted = is_reply, is_kept, accepted
        self._copies: dict[Key, Copy] = uses.copies or {}
        self._fresh: set[Key] = set()  # installed just now
        self._is_final = True  # doing this again would change nothing

    def run(self) -> Any:
        uses, root = self._uses, self._uses.root
        forms.resolvers.append(self._resolve)
        try:
            for copy in self._copies.values():
                self._install(copy)
            for copy in self._copies.values():
                self._reset_assigned(copy)
                self._clear_cache(copy)
            value = self._root()
        finally:
            forms.resolvers.pop()
        namespace = namespaces.by_token.get(root.key[0])
        if namespace is not None and namespace.is_own:
            # It must not keep alive what the origin drops, since that is what frees it.
            self._is_final &= root.key[1] == HEADER and root.kind == "value"
            uses.value, uses.is_weak = (
                (weakref.ref(value), True) if self._is_final else (None, False)
            )
        else:
            uses.value = value
        uses.entered_at = references.read_clock() if self._is_final else 0
        if self._hold is not None:
            self._hold.add(uses)
        return value

    def _root(self) -> Any:
        root = self._uses.root
        if root.home is not None:
            namespace = namespaces.globals_at(root.home)
            return namespace.variables if root.kind == "globals" else forms.module_of(namespace)
        token, name = root.key
        header = self._copies.get((token, HEADER))
        if name and header is not None and header.is_peers_own:
            value = vars(header.original)[name]
        else:
            value = self._resolve(root.key)
        return value.__func__ if root.kind == "function" else value

    def _resolve(self, key: Key) -> Any:
        if (copy := self._copies.get(key)) is not None:
            return self._load(copy)
        if key[1] == HEADER:
            return forms.class_of(key[0])
        namespace = namespaces.by_token.get(key[0])
        if namespace is None or (found := namespace.read(key[1])) is MISSING:
            raise RpcError("It needs a definition that its sender has dropped. Define it again.")
        return found

    def _namespace_of(self, copy: Copy) -> Namespace | None:
        """None for a member of a class of which this peer runs its own."""
        content = copy.version.content
        if content.home is not None:
            return namespaces.globals_at(content.home)
        if (header := self._copies.get((content.token, HEADER))) is not None:
            self._load(header)
            if header.is_peers_own:
                return None
        return namespaces.by_token.get(content.token)

    def _install(self, copy: Copy) -> None:
        version, name = copy.version, copy.version.key[1]
        try:
            namespace = self._namespace_of(copy)
        except RpcError:  # its class cannot be made, which whatever needs that class reports
            self._is_final = False
            return
        if namespace is None or namespace.is_own:
            return
        copy.namespace, present = namespace, namespace.installed.get(name)
        if name == HEADER:
            namespace.installed.setdefault(name, version)
        elif present is not None and present.id > version.id and self._is_reply:
            self._is_final = False
        elif present is not None and present.id > version.id and self._can_be_private(version.key):
            self._show_privately(namespace, copy, present)
        elif present is None or present.id != version.id:
            self._replace(namespace, copy, present)
        elif issubclass(type(overlap.read(namespace, name)), Unsendable) or self._is_now_own(copy):
            self._replace(namespace, copy, None)
        elif copy.original is _UNLOADED:  # it was dropped and sent again
            copy.original = copy.value = overlap.read(namespace, name)

    def _can_be_private(self, key: Key) -> bool:
        if not self._is_kept or self._hold is None:
            return False
        return not any(key in each.content.assigns for each in self._uses.versions)

    def _show_privately(self, namespace: Namespace, copy: Copy, present: Version) -> None:
        """As if `present` had come while this call was running."""
        assert self._hold is not None
        self._is_final = False
        self._load_or_defer(copy)
        self._hold.add(self._uses)
        overlap.replace(namespace, present, overlap.read(namespace, present.key[1]), None)

    def _load_or_defer(self, copy: Copy) -> None:
        try:
            self._load(copy)
        except RpcError as error:
            copy.value = placeholder(error)
            self._is_final &= bool(copy.version.content.left_out)  # a package may yet be installed

    def _replace(self, namespace: Namespace, copy: Copy, present: Version | None) -> None:
        name = copy.version.key[1]
        self._fresh.add(copy.version.key)
        may_be_instance = copy.version.content.runs_code and isinstance(namespace, Members)
        if may_be_instance and namespace.read(name) is MISSING:
            namespace.write(name, None)  # the `__new__` of a singleton looks there
        self._load_or_defer(copy)
        references.advance_clock()
        if present is None and copy.value is MISSING:  # what this worker has put there stays
            namespace.installed[name] = copy.version
            return
        if present is not None and (before := _copies.get(present.id)) and before is not copy:
            before.value = overlap.read(namespace, name)
        overlap.replace(namespace, copy.version, copy.value, self._hold)

    def _reset_assigned(self, copy: Copy) -> None:
        """A cell that is run again sets `table = None` as it was, which nobody can see.

        So a redefined function gets the caller's values of the globals that it assigns.
        """
        for token, path, number, assigned in copy.version.content.assigners:
            namespace = namespaces.by_token.get(token)
            if not isinstance(namespace, Globals) or namespace.is_own or self._is_reply:
                continue
            if namespace.assigners.setdefault(path, number) >= number:
                continue
            namespace.assigners[path] = number
            for key in {(token, name) for name in assigned} & self._copies.keys() - self._fresh:
                if not overlap.is_being_assigned(key, self._hold):
                    self._copies[key].original = _UNLOADED
                    self._replace(namespace, self._copies[key], self._copies[key].version)

    def _clear_cache(self, copy: Copy) -> None:
        """If what it was computed from has changed. Nobody can see the caller's `cache_clear`."""
        held = (copy.objects or {}).values() if copy.version.content.reach else ()
        if not (caches := [it for it in (copy.original, *held) if type(it) is functions.CACHED]):
            return
        reached, numbers = [copy], {copy.version.id}
        for each in reached:
            for token, listed in each.version.content.reach:
                keys = [(token, name) for name in listed] if listed is not None else self._copies
                for found in (self._copies.get(key) for key in keys if key[0] == token):
                    if found is not None and found.version.id not in numbers:
                        numbers.add(found.version.id)
                        reached.append(found)
        for cache in caches if copy.cached_with not in (None, numbers) else ():
            cache.cache_clear()
        copy.cached_with = numbers

    def _is_now_own(self, copy: Copy) -> bool:
        """A peer may reach a definition in its script later than the first call to it does."""
        offer = copy.version.content.offer
        if offer is None or copy.is_peers_own or not peers.is_enabled():
            return False
        if (match := peers.own(offer)) is None:
            self._is_final = False
            return False
        copy.original = copy.value = match.target
        copy.is_peers_own = True
        self._accepted(offer.digest)
        return True

    def _load(self, copy: Copy) -> Any:
        content = copy.version.content
        namespace = namespaces.by_token.get(content.token)
        owner = namespace.owner() if namespace else None
        if namespace is not None and namespace.is_own and owner is not None:
            if content.name == HEADER:
                return owner
            binding = _own_binding(content)
            if binding is not None and not binding.is_loose:
                return binding.value
            return self._unpickle(copy)[0]
        if self._is_now_own(copy) or copy.original is not _UNLOADED:
            return copy.original
        if content.form is None and content.offer is not None:
            raise peers.no_match(content.offer)
        if content.name == HEADER:
            value = owner or self._make_class(copy)
        else:
            value, copy.objects = (MISSING, {}) if content.form is None else self._unpickle(copy)
        copy.original = copy.value = value
        return value

    def _make_class(self, copy: Copy) -> type:
        content, main = copy.version.content, namespaces.main_globals()
        recipe = classes.Recipe(*self._unpickle(copy)[0])
        is_named = (main.token, (recipe.qualname.partition(".")[0],)) in content.reach
        cls = names.find_in(main.variables, recipe.qualname)
        if (
            main.is_imported
            and is_named
            and classes.fits(cls, recipe)
            and not forms.is_mirrored(cls)
        ):
            # The import may have registered it with a library, so it is that class which is used.
            for name in [each for each in vars(cls).copy() if classes.is_member(cls, each)]:
                if name not in recipe.members:
                    classes.delete_member(cls, name)
            copy.namespace = Members(cls, content.token)
            copy.namespace.is_imported = True
            return cls  # type: ignore[no-any-return]
        try:
            cls = classes.make(recipe)
        except Exception as error:
            raise _load_error(f"the class {recipe.qualname}", error) from error
        copy.namespace = Members(cls, content.token)
        return cls  # type: ignore[no-any-return]

    def _unpickle(self, copy: Copy) -> tuple[Any, dict[int, Any]]:
        content = copy.version.content
        namespace = namespaces.by_token.get(content.token)
        label = namespace.describe(content.name) if namespace else content.name or "a class"
        loaded, left_out = None, []
        if namespace is not None and namespace.is_imported:
            loaded = self._take_imported(namespace, content)
            left_out = namespace.left_out.get(content.name, []) if content.is_as_imported else []
        if content.left_out and [k for k, _ in content.left_out] != [
            *map(forms.type_name, left_out)
        ]:
            raise global_error(label, content.left_out)

        def stand_in(place: Any) -> Any:
            return left_out[place] if type(place) is int else self._linked(copy, *place)

        try:
            value, objects = loaded or self._codec.load_form(content.form, stand_in)
        except Exception as error:
            raise _load_error(label, error) from error
        for index, stream in zip(content.generators, copy.streams, strict=True):
            generators.enter_stream(objects[index], stream)
        return value, objects

    def _take_imported(self, namespace: Namespace, content: Content) -> Any:
        """What this worker's import made stays if it equals the caller's: others may hold it."""
        if content.name in namespace.left_out or (value := namespace.read(content.name)) is MISSING:
            return None
        if content.name in namespace.installed:
            return None
        pickling = Pickling(self._codec, value, content.name)
        form, objects = pickling.dump(True)
        namespace.left_out[content.name] = [each for each, _ in pickling.left_out.values()]
        return (value, dict(objects.values())) if form == content.form else None

    def _linked(self, copy: Copy, number: int, index: int) -> Any:
        link = copy.links[number]
        self._load(link)
        if link.objects is None:
            link.objects = self._unpickle(link)[1]
        return link.objects[index]


def _load_error(label: str, error: Exception) -> RpcError:
    if isinstance(error, RpcError):
        return RpcError(f"Cannot load {label}: {error}")
    advice = "Install that there" if isinstance(error, ImportError) else "Keep it in a module"
    return RpcError(
        f"Cannot load {label} on host {socket.gethostname()!r}: {type(error).__name__}: {error}. "
        f"{advice}, or create it on the worker."
    )
