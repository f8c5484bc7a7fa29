"""Decides when an owner may free a value. No sockets, threads or clocks.

Each copy of a reference that travels is a *fork*, with a maker and a holder. The maker tells the
owner ADD, before it tells DROP for its own fork; the holder tells DROP when it is done. Nobody
waits for an answer. A DROP may overtake its ADD, and then counts as -1 until that arrives. A value
is kept while any of its forks has a count other than 0: a fork whose ADD is still on its way is
covered by the fork it was made from, whose DROP is behind that ADD.

A dead worker's ADDs may never come, and what it did announce may never have been delivered. So
when the ledger names a dead worker, it takes a *census*: each survivor lists the forks it holds
that dead workers made. That list replaces the ledger's entries for them. The forks that the dead
held go when all have answered, since until then they cover the forks that were made from them.
"""

cimport cython

RefId = tuple[int, int]  # (creator, number)
Fork = tuple[int, int, int]  # (maker, number, holder)
MAKER, HOLDER = 0, 2


@cython.final
cdef class Ledger:
    cdef readonly dict forks
    cdef object _keep, _free, _ask, _members
    cdef frozenset _dead
    cdef long long _census
    cdef set _unanswered
    cdef bint _again

    def __init__(self, keep, free, ask, members):
        """`ask(member, census, dead)` leads to `answered`, once that member holds them dead."""
        self._keep, self._free, self._ask, self._members = keep, free, ask, members
        self.forks, self._dead, self._unanswered = {}, frozenset(), set()

    def apply(self, list changes not None):
        for ref, fork, step in changes:
            self.change(ref, fork, step)

    cpdef change(self, ref, fork, long step):
        """Count an ADD (+1) or a DROP (-1)."""
        cdef dict forks = self.forks.get(ref)
        self._set(ref, forks, fork, step if forks is None else forks.get(fork, 0) + step)
        doubtful = self._dead and (fork[MAKER] in self._dead or fork[HOLDER] in self._dead)
        if doubtful and fork in self.forks.get(ref, ()):
            if self._unanswered:
                self._again = True
            else:
                self._take_census()

    cdef _set(self, ref, dict forks, fork, long count):
        if count:
            if forks is None:
                forks = self.forks[ref] = {}
                self._keep(ref)
            forks[fork] = count
        elif forks is not None:
            forks.pop(fork, None)
            if not forks:
                del self.forks[ref]
                self._free(ref)

    def _entries(self):
        return [(ref, fork) for ref, forks in self.forks.items() for fork in forks]

    def worker_died(self, uid):
        self._dead |= {uid}
        named = any(uid in (fork[MAKER], fork[HOLDER]) for _, fork in self._entries())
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
        for ref, fork in held:
            self._set(ref, self.forks.get(ref), fork, 1)
        for ref, fork in self._entries():
            if fork[HOLDER] == member and fork[MAKER] in self._dead and (ref, fork) not in held:
                self._set(ref, self.forks.get(ref), fork, 0)
        self._unanswered.remove(member)
        self._close_census()

    def _close_census(self):
        if self._unanswered:
            return
        for ref, fork in self._entries():
            if fork[HOLDER] in self._dead:
                self._set(ref, self.forks.get(ref), fork, 0)
        if self._again:
            self._take_census()
