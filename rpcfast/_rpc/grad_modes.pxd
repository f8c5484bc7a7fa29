cdef int reset_for_handler() except -1
cpdef bint is_recording() except -1
cpdef object set_recording(bint wanted)
cdef object run_apart(object function)


cdef class Modes:
    cdef bint records
    cdef bint infers
    cdef list autocasts
    cdef int autocast_depth

    cdef int read(self) except -1
    cdef object call(self, function, tuple args)
    cdef object run_isolated(self, function)
