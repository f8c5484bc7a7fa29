"""The queue of ADDs and DROPs, and the claim that stands for a held copy.

These steps are compiled so that neither Ctrl-C nor another thread can fall between their halves.
Any thread and any finalizer may add to the outbox. Only the control thread empties it.
"""

cimport cython


@cython.final
cdef class Outbox:
    """`on_first()` is posted to the mailbox when the outbox stops being empty."""

    def __init__(self, Mailbox mailbox not None, on_first):
        self.mailbox = mailbox
        self.on_first = on_first
        self.changes = []
        self.held = {}

    cpdef int announce(self, owner, ref, copy, int step, slot=None) except -1:
        """Queue an ADD (+1) or a DROP (-1). A slot given here lives until that is counted."""
        change = owner, ref, copy, step, slot
        if self.changes is not None:
            self.changes.append(change)
            if len(self.changes) == 1:
                self.mailbox.post(self.on_first, ())
        return 0

    def announce_exported(self, list rrefs, list exported):
        for rref, (owner, ref, copy, _) in zip(rrefs, exported):
            self.announce(owner[0], ref, copy, 1, rref._slot)

    def take(self, list slots not None):
        """The changes for each owner, in order. The slots that they kept alive go to the list."""
        cdef list fresh = [], changes
        cdef dict batches = {}
        changes, self.changes = self.changes, fresh
        for owner, ref, copy, step, slot in changes:
            if step < 0:
                self.held.pop(copy, None)
            if slot is not None:
                slots.append(slot)
            if owner not in batches:
                batches[owner] = []
            (<list>batches[owner]).append((ref, copy, step))
        changes.clear()  # without the GIL, the list itself may wait for the thread that made it
        return batches

    def close(self):
        self.changes = self.on_first = None


@cython.final
@cython.no_gc
cdef class Claim:
    """Once `hold` has been called, freeing this drops the copy."""

    cpdef object hold(self):
        self.outbox.held[self.copy] = self.owner, self.ref
        self.is_held = True

    def __dealloc__(self):
        if self.is_held:
            self.outbox.announce(self.owner, self.ref, self.copy, -1)


cpdef Claim claim_of(Outbox outbox, owner, ref, copy):
    cdef Claim claim = Claim.__new__(Claim)
    claim.outbox, claim.owner, claim.ref, claim.copy = outbox, owner, ref, copy
    return claim
