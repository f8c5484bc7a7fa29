"""Decides when an owner may free a value. No sockets, threads or clocks.

A reference that travels makes a *copy* of itself, with a maker and a holder. The maker tells the
owner ADD, before it tells DROP for its own copy; the holder tells DROP when it is done. Nobody
waits for an answer. A DROP may overtake its ADD, and then counts as -1 until that arrives. A value
is kept while any of its copies has a count other than 0: a copy whose ADD is still on its way is
covered by the copy it was made from, whose DROP is behind that ADD.

A dead worker's ADDs may never come, and what it did announce may never have been delivered. So
when the ledger names a dead worker, it takes a *census*: each survivor lists the copies it holds
that dead workers made. That list replaces the ledger's entries for them. The copies that the dead
held go when all have answered, since until then they cover the copies that were made from them.
"""

from collections.abc import Callable, Iterable

RefId = tuple[int, int]  # (creator, number)
RefCopy = tuple[int, int, int]  # (maker, number, holder)
MAKER, HOLDER = 0, 2


class Ledger:
    def __init__(
        self,
        keep: Callable[[RefId], None],
        free: Callable[[RefId], None],
        ask: Callable[[int, int, frozenset[int]], None],
        members: Callable[[], Iterable[int]],
    ) -> None:
        """`ask(member, census, dead)` leads to `answered`, once that member holds them dead."""
        self._keep, self._free, self._ask, self._members = keep, free, ask, members
        self.copies: dict[RefId, dict[RefCopy, int]] = {}
        self._dead: set[int] = set()
        self._census = 0
        self._unanswered: set[int] = set()
        self._again = False

    def apply(self, changes: list[tuple[RefId, RefCopy, int]]) -> None:
        for ref, copy, step in changes:
            self.change(ref, copy, step)

    def change(self, ref: RefId, copy: RefCopy, step: int) -> None:
        """Count an ADD (+1) or a DROP (-1)."""
        copies = self.copies.get(ref)
        self._set(ref, copy, step if copies is None else copies.get(copy, 0) + step)
        doubtful = self._dead and (copy[MAKER] in self._dead or copy[HOLDER] in self._dead)
        if doubtful and copy in self.copies.get(ref, ()):
            if self._unanswered:
                self._again = True
            else:
                self._take_census()

    def _set(self, ref: RefId, copy: RefCopy, count: int) -> None:
        copies = self.copies.get(ref)
        if count:
            if copies is None:
                copies = self.copies[ref] = {}
                self._keep(ref)
            copies[copy] = count
        elif copies is not None:
            copies.pop(copy, None)
            if not copies:
                del self.copies[ref]
                self._free(ref)

    def _entries(self) -> list[tuple[RefId, RefCopy]]:
        return [(ref, copy) for ref, copies in self.copies.items() for copy in copies]

    def worker_died(self, uid: int) -> None:
        self._dead.add(uid)
        named = any(uid in (copy[MAKER], copy[HOLDER]) for _, copy in self._entries())
        if named or self._unanswered:
            self._take_census()

    def _take_census(self) -> None:
        self._census += 1
        self._again = False
        self._unanswered = set(self._members()).difference(self._dead)
        dead = frozenset(self._dead)
        for member in sorted(self._unanswered):
            self._ask(member, self._census, dead)
        self._close_census()  # at once, for an owner that has itself been declared lost

    def answered(self, member: int, census: int, held: Iterable[tuple[RefId, RefCopy]]) -> None:
        if census != self._census or member not in self._unanswered:
            return
        held = set(held)
        for ref, copy in held:
            self._set(ref, copy, 1)
        for ref, copy in self._entries():
            if copy[HOLDER] == member and copy[MAKER] in self._dead and (ref, copy) not in held:
                self._set(ref, copy, 0)
        self._unanswered.remove(member)
        self._close_census()

    def _close_census(self) -> None:
        if self._unanswered:
            return
        for ref, copy in self._entries():
            if copy[HOLDER] in self._dead:
                self._set(ref, copy, 0)
        if self._again:
            self._take_census()
