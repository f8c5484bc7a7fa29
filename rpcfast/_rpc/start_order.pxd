cdef class StartOrder:
    cdef void* thread  # the state of the last thread to enter, until it leaves

    cdef int enter(self) except -1
    cdef void leave(self) noexcept
