cdef int reset_for_handler() except -1
cdef bint is_recording() except -1
cdef tuple present_modes()
cdef tuple enter_callers_modes(tuple modes)
cdef tuple leave_modes(tuple entered)
cdef object run_apart(object function)


cdef class Modes:
    cdef tuple value

    cdef object call(self, function, tuple args, bint is_isolated)
    cdef object run_isolated(self, function)
