from rpcfast._autograd.contexts cimport Context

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


cdef class LeafGradients:
    cdef Context context
    cdef dict replicated
    cdef object is_fsdps
    cdef dict wanted
    cdef list borrowed
    cdef list unhooked
    cdef tuple shown
    cdef public set left_alone  # ids of the leaves that accumulate into `.grad`
    cdef bint has_replicas

    cdef int watch(self, accumulator) except -1
    cdef int hook(self) except -1
    cdef int add(self, leaf, gradient) except -1
    cdef int hide(self) except -1
    cdef int store(self, leaf, gradient) except -1
    cdef int borrow(self) except -1
    cdef int give_back(self, bint averaged) except -1
