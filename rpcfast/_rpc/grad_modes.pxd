cdef int reset_for_handler() except -1
cpdef bint is_recording() except -1
cpdef object set_recording(bint wanted)
