from rpcfast._autograd.contexts cimport Context


cdef class LeafGradients:
    cdef Context context
    cdef dict replicated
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
