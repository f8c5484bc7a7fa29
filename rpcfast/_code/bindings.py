"""At the origin: tells whether a name has changed since its last version, and makes the next.

A name has changed if it is bound to another object, if an object inside has been replaced, or if
it pickles differently. Two names can share objects, as a model and its optimizer do. Each is
compared by a pickle of its own, but the later version *links* to the objects of the earlier one, so
that they are shared on the worker too.

All of this runs under `namespaces.lock`, except for `Binding.is_current`.
"""

import logging
import random
import sys
import time
import weakref
from typing import Any

from rpcfast._code import classes, forms, generators, names, namespaces, peers
from rpcfast._code.forms import Objects, Pickling
from rpcfast._code.namespaces import Members, Namespace
from rpcfast._code.snapshots import Snapshot
from rpcfast._code.tuning import QUICK_CHECKS, SLOW_CHECK_SECONDS
from rpcfast._code.versions import HEADER, MISSING, Codec, Content, Offer, Version, new_id

log = logging.getLogger("rpcfast")
# By the id of each object that can change: a binding that holds it.
_holders: dict[int, "weakref.ref[Binding]"] = {}
_reported: set[str] = set()
# By id: the tensors that an optimizer steps in this process, which their gradients must reach.
trained_here: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class Binding:
    """`version` is what `value` was. `snapshot` holds for as long as no pointer in it has moved.

    A binding that is *loose* has let go of its objects, so that their class can be collected.
    """

    version: Version
    _form: Any

    def __init__(self, namespace: Namespace, name: str, codec: Codec, stamp: int) -> None:
        self._namespace, self._name = namespace, name
        self._reference = weakref.ref(self)
        self._places: dict[int, tuple[Version, int]] = {}  # where each object is in its owner
        self._sharers: weakref.WeakSet[Binding] = weakref.WeakSet()
        self._slow_checks = 0
        self._has_gradient_edges = self._is_withdrawn = False
        self.bound = Snapshot()
        self.value = namespace.watch(self.bound, self._name)
        self._address, self._checked_for = id(self.value), stamp
        self._pickling = pickling = Pickling(codec, self.value, name)
        self.snapshot = pickling.snapshot
        self.snapshot.extend(self.bound)
        self.offer = peers.offer_for(self.value, self.snapshot, self._name)
        self._form, self._objects = (None, {}) if self.value is MISSING else pickling.dump(True)
        pickling.watch(self._objects)
        if isinstance(namespace, Members) and namespaces.is_dunder(self._name):
            self.snapshot.is_partial = False  # what a metaclass or a decorator has built
        elif self._objects and not self.snapshot.is_partial and not self._pickles_the_same(codec):
            self.snapshot.expire()  # another thread changed it before the snapshot was complete

    @property
    def is_quick(self) -> bool:
        """Whether its snapshot alone tells that it is current, and in no time."""
        return not self.snapshot.is_partial and self.snapshot.weight <= QUICK_CHECKS

    def is_current(self, codec: Codec, stamp: int) -> bool:
        """`stamp` stands for a message, for which one look is enough."""
        if self.is_quick:
            return self.snapshot.holds()
        if self._checked_for == stamp:
            return self.bound.holds()
        if self._has_gradient_edges:  # each call needs its own
            return False
        began = time.thread_time()
        if not self.snapshot.holds():
            return False
        if self.snapshot.is_partial and not self._pickles_the_same(codec):
            return False
        self._checked_for = stamp
        self._note_cost(time.thread_time() - began)
        return True

    def _pickles_the_same(self, codec: Codec) -> bool:
        again = Pickling(codec, self.value, self._name, self._pickling.left_out)
        is_trained = bool(trained_here) and any(key in trained_here for key in self._objects)
        return bool(again.dump(False, with_gradients=is_trained)[0] == self._form)

    def _note_cost(self, seconds: float) -> None:
        self._slow_checks = self._slow_checks + 1 if seconds > SLOW_CHECK_SECONDS else 0
        if (
            self._slow_checks == 2
            and (label := self._namespace.describe(self._name)) not in _reported
        ):
            _reported.add(label)
            log.warning(
                "Each call spends %.1f ms on checking whether %s has changed. If it does not "
                "change, wrap it in rpcfast.share(), or load it in an initializer.",
                seconds * 1e3,
                label,
            )

    def inherit(self, old: "Binding", codec: Codec) -> bool:
        """Take over the version, if the value turns out to be as it was."""
        is_same = self._address == old._address and self.offer == old.offer
        if not is_same or old._has_gradient_edges or self._form != old._form:
            return False
        if trained_here and self._objects and not self._pickles_the_same(codec):
            return False
        if not old._objects.keys() <= self._objects.keys() or not self._leaves_out_as(old):
            return False
        self.version, self._form = old.version, old._form
        self._places = old._places or ({} if old.version.links else self._own_places(self._objects))
        self._pickling.reach.update(old._pickling.reach)
        for sharer in old._sharers:
            self._share_with(sharer)
        return True

    def _leaves_out_as(self, old: "Binding") -> bool:
        return self._pickling.left_out.keys() == old._pickling.left_out.keys() or old.is_loose

    def _own_places(self, objects: Objects) -> dict[int, tuple[Version, int]]:
        return {key: (self.version, index) for key, (index, _) in objects.items()}

    def _share_with(self, other: "Binding") -> None:
        self._sharers.add(other)
        other._sharers.add(self)

    def make_version(self, codec: Codec, stamp: int, old: "Binding | None") -> None:
        namespace, pickling = self._namespace, self._pickling
        form, owned = self._form, self._objects
        shared = self._find_shared(codec, stamp)
        stand_ins = {key: (version.id, index) for key, (version, index) in shared.items()}
        needs_gradients = any(_requires_grad(each) for _, each in owned.values())
        if shared or needs_gradients:
            form, owned = pickling.dump(True, stand_ins, with_gradients=True)
        if needs_gradients and form != pickling.dump(False, stand_ins)[0]:
            self._has_gradient_edges = self.snapshot.is_partial = True
        kinds = generators.kinds()
        drawn = [
            (index, each)
            for index, each in owned.values()
            if issubclass(type(each), kinds) and type(each) is not random.SystemRandom
        ]
        is_as_imported = self._name not in namespace.sent_before or (
            old is not None and old.version.content.is_as_imported and self._leaves_out_as(old)
        )
        content = Content(
            new_id(),
            namespace.token,
            self._name,
            namespace.home,
            form,
            tuple(pickling.reach),
            tuple(pickling.assigns),
            tuple(pickling.modules),
            self.offer,
            pickling.describe_left_out(),
            is_as_imported,
            any(forms.is_mirrored(type(each)) for _, each in self._objects.values()),
            tuple(index for index, _ in drawn),
            tuple(pickling.assigners),
            tuple(pickling.traits),
        )
        links = tuple({version.id: version for version, _ in shared.values()}.values())
        streams = tuple(generators.streams_of(each) for _, each in drawn)
        self.version = Version(content, links, streams)
        self._places = self._own_places(owned) | shared
        namespace.sent_before.add(self._name)

    def _find_shared(self, codec: Codec, stamp: int) -> dict[int, tuple[Version, int]]:
        """The places of our objects that other names hold too, and that have not changed."""
        shared, checked = {}, set()
        for key in list(filter(_holders.__contains__, self._objects)):  # `__del__` takes no lock
            while (other := _holder_of(key)) is not None:
                if other in checked or other.is_current(codec, stamp):
                    if other not in checked:
                        checked.add(other)
                        self._share_with(other)
                        self._pickling.reach.update(other._pickling.reach)
                    shared[key] = other._places[key]
                    break
                other._withdraw()
                if other.bound.holds():  # its next version will own them
                    binding_for(other._namespace, other._name, codec, stamp)
        return shared

    def publish(self) -> None:
        """Let later versions link to its objects."""
        for key in self._places.keys() & self._objects.keys():
            if _holder_of(key) is None:
                _holders[key] = self._reference

    def _withdraw(self) -> None:
        """It is out of date. Those that share its objects stand for them from now on."""
        self._is_withdrawn = True
        for key in self._objects:
            if _holders.get(key) is self._reference:
                del _holders[key]
        for sharer in list(self._sharers):
            if not sharer._is_withdrawn:
                sharer.publish()

    def release(self) -> None:
        self._withdraw()
        self.bound.expire()
        self.snapshot.expire()

    @property
    def is_loose(self) -> bool:
        return self._pickling is _NOTHING

    def loosen(self) -> None:
        self.release()
        self.value, self._pickling, self._objects, self._places = None, _NOTHING, {}, {}
        self.bound = self.snapshot = _NOTHING.snapshot

    def __del__(self) -> None:
        for key in self.__dict__.get("_objects", ()):
            if (_holders or {}).get(key) is self._reference:  # None while Python exits
                del _holders[key]


_NOTHING = Pickling(None, None)  # type: ignore[arg-type]
_NOTHING.snapshot.expire()


def _holder_of(key: int) -> Binding | None:
    reference = _holders.get(key)
    return None if reference is None else reference()


def _requires_grad(value: Any) -> bool:
    return hasattr(type(value), "requires_grad") and value.requires_grad is True


def binding_for(namespace: Namespace, name: str, codec: Codec, stamp: int) -> Binding:
    """As the name is now."""
    old: Binding | None = namespace.bindings.get(name)
    if old is not None and old.is_current(codec, stamp):
        return old
    new = Binding(namespace, name, codec, stamp)
    if old is not None:
        old.release()
    if old is None or not new.inherit(old, codec):
        new.make_version(codec, stamp, old)
    new.publish()
    namespace.bindings[name] = new
    return new


def header_of(namespace: Members, codec: Codec, offer: Offer | None) -> Version:
    """The version from which a worker makes the empty class."""
    known = namespace.installed.get(HEADER)
    if known is None or known.content.offer != offer:
        pickling = Pickling(codec, tuple(classes.recipe_of(namespace.owner())))
        form, _ = pickling.dump(True)
        left_out = pickling.describe_left_out()
        if (home := home_of(namespace.owner())) is not None:  # so that plain pickle finds it there
            pickling.reach[home.token, (namespace.owner().__qualname__.partition(".")[0],)] = home
        reach, modules = tuple(pickling.reach), tuple(pickling.modules)
        content = Content(new_id(), namespace.token, HEADER, None, form, reach, (), modules, offer)
        known = namespace.installed[HEADER] = Version(content._replace(left_out=left_out))
    return known


def home_of(cls: type) -> namespaces.Globals | None:
    """The globals in which a name leads to this class."""
    module = sys.modules.get(cls.__module__)
    if module is None or names.is_importable(cls.__module__):
        return None
    is_named = names.find(module, cls.__qualname__) is cls
    return namespaces.globals_of(vars(module)) if is_named else None


def sweep(codec: Codec) -> list[tuple[Version, Version]]:
    """Forget what the program has dropped.

    Returns the versions for names that are now unbound or None, each after the one before.
    """
    emptied = []
    for namespace in namespaces.own():
        owner = namespace.owner()
        if owner is None or not namespace.bindings:
            continue
        is_unnamed = isinstance(namespace, Members) and home_of(owner) is None
        for name, binding in list(namespace.bindings.items()):
            if binding.is_loose or (binding.bound.holds() and not is_unnamed):
                continue
            if is_unnamed:
                binding.loosen()
            elif (value := namespace.read(name)) is MISSING or value is None:
                emptied.append((binding.version, binding_for(namespace, name, codec, 0).version))
            else:
                namespace.bindings.pop(name).release()
    return emptied


def expire_all() -> None:
    for namespace in namespaces.own():
        for binding in namespace.bindings.values():
            binding.snapshot.expire()


def forget_all() -> None:
    for namespace in namespaces.own():
        while namespace.bindings:
            namespace.bindings.popitem()[1].release()
        namespace.sent_before.clear()
