"""What travels: the versions of names, and the sets of them that calls use.

These hold no object of the user's, so keeping them keeps no function or class alive. Nothing in a
Version changes once it is made.
"""

import itertools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

HEADER = ""  # the name under which a class has the recipe for its empty self
Key = tuple[int, str]  # a namespace's token, and a name in it
Reach = tuple[int, tuple[str, ...] | None]  # a token, and some of its names; None for all

_origin = 0
_numbers = itertools.count(1)


def _begin() -> None:
    global _origin
    _origin = int.from_bytes(os.urandom(8))


_begin()
os.register_at_fork(after_in_child=_begin)


def own_origin() -> int:
    return _origin


def new_id() -> int:
    """Unique among all processes. Those of one process count up."""
    return _origin << 48 | next(_numbers)


def origin_of(number: int) -> int:
    return number >> 48


class _Missing:
    def __repr__(self) -> str:
        return "MISSING"


MISSING: Any = _Missing()  # the value of a name that is not bound


class Codec(Protocol):
    """Pickles with the reducers of a worker: for tensors, RRefs and the like."""

    def dump_form(
        self, value: Any, reduce_code: Any, persistent_id: Any, keep: bool, with_gradients: bool
    ) -> tuple[Any, Any]: ...

    def load_form(self, form: Any, persistent_load: Any) -> tuple[Any, dict[int, Any]]: ...


class Offer(NamedTuple):
    """Asks a peer whether it has the same definition."""

    path: str
    digest: int
    by_source: bool


class Content(NamedTuple):
    """A Version, less what leads to other objects of this process."""

    id: int
    token: int
    name: str
    home: tuple[Any, ...] | None = None  # how to make the namespace, unless it is a class
    form: Any = None  # the pickle; None if the name is unbound, or the receiver must have its own
    reach: tuple[Reach, ...] = ()
    assigns: tuple[Key, ...] = ()
    modules: tuple[str, ...] = ()  # the user's, which it names
    offer: Offer | None = None
    left_out: tuple[tuple[str, str], ...] = ()  # what could not be pickled: its type, and why
    is_as_imported: bool = False  # and whether a worker's own import may stand in for that
    runs_code: bool = False  # loading it may run methods of the mirror
    generators: tuple[int, ...] = ()  # the places of random generators in the pickle's memo
    # The functions in it that assign globals: a token, a qualified name, an id and those globals
    assigners: tuple[tuple[int, str, int, tuple[str, ...]], ...] = ()
    traits: tuple[str, ...] = ()  # of its code


class Version:
    """`links` are the versions that own objects which this one shares."""

    __slots__ = "__weakref__", "content", "id", "key", "links", "streams"

    def __init__(
        self,
        content: Content,
        links: tuple["Version", ...] = (),
        streams: tuple[Iterator[int], ...] = (),
    ) -> None:
        self.content, self.links = content, links
        self.id, self.key = content.id, (content.token, content.name)
        self.streams = streams  # for each generator, the numbers for the next receivers

    def with_links(self) -> list["Version"]:
        """Each once, and after those that it links to."""
        found, pending = {self.id: self}, [self]
        for version in pending:
            for link in version.links:
                if link.id not in found:
                    found[link.id] = link
                    pending.append(link)
        return sorted(found.values(), key=lambda version: version.id)


class Root(NamedTuple):
    """What a message means by the number of a Uses."""

    kind: str  # "value", "function" for one inside a descriptor, "globals" or "module"
    key: Key
    home: tuple[Any, ...] | None = None
