cdef object running  # a ContextVar of the LocalPass that this thread runs
cdef object NOTHING
cdef object RecvNode


cdef class RemoteEdge:
    cdef object context_id
    cdef object sender  # its uid
    cdef object sent  # on the sender's clock
    cdef long long received  # on this worker's
    cdef tuple preview  # the edges behind this one, if the sender listed them

    cdef tuple reached(self, bint with_preview)
