from rpcfast._transport.mailbox cimport Mailbox


cdef class Outbox:
    cdef Mailbox mailbox
    cdef object on_first
    cdef list changes
    cdef readonly dict held

    cpdef int announce(self, owner, ref, copy, int step, slot=*) except -1


cdef class Claim:
    cdef Outbox outbox
    cdef object owner
    cdef object ref
    cdef object copy
    cdef bint is_held

    cpdef object hold(self)


cpdef Claim claim_of(Outbox outbox, owner, ref, copy)
