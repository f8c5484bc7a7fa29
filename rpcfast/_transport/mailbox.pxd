cdef class Mailbox:
    cdef object letters
    cdef int reading
    cdef int writing
    cdef bint rung
    cpdef int post(self, object function, tuple args) except -1
