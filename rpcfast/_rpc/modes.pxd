cdef int reset_for_handler() except -1
