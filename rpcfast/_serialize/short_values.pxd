cdef enum:
    SHORT_FORMAT = 1  # the first byte; marshal has no such type code

cdef int learn_numpy() except -1
cdef bytes write_short(object value)
cdef object read_short(const char* data, size_t size, bint may_import)
