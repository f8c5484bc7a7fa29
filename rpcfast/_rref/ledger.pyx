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

cimport cython

RefId = tuple[int, int]  # (creator, number)
RefCopy = tuple[int, int, int]  # (maker, number, holder)
MAKER, HOLDER = 0, 2


@cython.final
cdef class Ledger:
    cdef readonly dict copies
    cdef object _keep, _free, _ask, _members
    cdef frozenset _dead
    cdef long long _census
    cdef set _unanswered
    cdef bint _again

    def __init__(self, keep, free, ask, members):
        """`ask(member, census, dead)` leads to `answered`, once that member holds them dead."""
        self._keep, self._free, self._ask, self._members = keep, free, ask, members
        self.copies, self._dead, self._unanswered = {}, frozenset(), set()

    def apply(self, list changes not None):
        for ref, copy, step in changes:
            self.change(ref, copy, step)

    cpdef change(self, ref, copy, long step):
        """Count an ADD (+1) or a DROP (-1)."""
        cdef dict copies = self.copies.get(ref)
        self._set(ref, copies, copy, step if copies is None else copies.get(copy, 0) + step)
        doubtful = self._dead and (copy[MAKER] in self._dead or copy[HOLDER] in self._dead)
        if doubtful and copy in self.copies.get(ref, ()):
            if self._unanswered:
                self._again = True
            else:
                self._take_census()

    cdef _set(self, ref, dict copies, copy, long count):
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

    def _entries(self):
        return [(ref, copy) for ref, copies in self.copies.items() for copy in copies]

    def worker_died(self, uid):
        self._dead |= {uid}
        named = any(uid in (copy[MAKER], copy[HOLDER]) for _, copy in self._entries())
        if named or self._unanswered:
            self._take_census()

    def _take_census(self):
        self._census += 1
        self._again = False
        self._unanswered = set(self._members()).difference(self._dead)
        for member in sorted(self._unanswered):
            self._ask(member, self._census, self._dead)
        self._close_census()  # at once, for an owner that has itself been declared lost

    def answered(self, member, census, held):
        if census != self._census or member not in self._unanswered:
            return
        held = set(held)
        for ref, copy in held:
            self._set(ref, self.copies.get(ref), copy, 1)
        for ref, copy in self._entries():
            if copy[HOLDER] == member and copy[MAKER] in self._dead and (ref, copy) not in held:
                self._set(ref, self.copies.get(ref), copy, 0)
        self._unanswered.remove(member)
        self._close_census()

    def _close_census(self):
        if self._unanswered:
            return
        for ref, copy in self._entries():
            if copy[HOLDER] in self._dead:
                self._set(ref, self.copies.get(ref), copy, 0)
        if self._again:
            self._take_census()
