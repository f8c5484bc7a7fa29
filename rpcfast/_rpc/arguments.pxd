cpdef double seconds_from(timeout, double default) except -1
cdef tuple as_arguments(args)
cdef dict as_keywords(kwargs)
