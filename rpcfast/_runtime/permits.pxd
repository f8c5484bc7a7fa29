from rpcfast._runtime.future cimport Scheduler

cdef enum:
    # Each lane is a queue with its own limit, so that one kind of work cannot hold up another.
    OUTER = 0  # handlers of calls made from outside any handler
    NESTED = 1  # handlers of calls made by handlers
    SERVICE = 2  # loading replies, and the library's own requests
    CALLBACK = 3  # users' callbacks, and `futures.fork`
    LANES = 4


cdef class Permits(Scheduler):
    cdef int running[4]
    cdef int handler_limit
    cdef bint closed
    cdef int permit_waiters
    cdef object resuming
    cdef object starting
    cdef double stall_seconds
    cdef double stalled_at

    cdef int free_permits(self) noexcept
    cdef int permit_to_resume(self, int lane) except -1
    cdef int permit_to_start(self, int lane, unsigned long long ticket) except -1
    cdef int grant_permits(self) except -1
    cdef bint is_next_to_start(self, unsigned long long ticket) except -1
    cdef double handlers_cpu_seconds(self) except -1
