from rpcfast._runtime.future cimport Future, Scheduler

cdef enum:
    # Each lane is a queue with its own limit, so that one kind of work cannot hold up another.
    OUTER = 0  # handlers of calls made from outside any handler
    NESTED = 1  # handlers of calls made by handlers
    SERVICE = 2  # loading replies, and the library's own requests
    CALLBACK = 3  # users' callbacks and forks
    LANES = 4

cdef class Pool


cdef class TaskTiming:
    cdef bint slow
    cdef bint brief


cdef class Task:
    cdef Task next
    cdef TaskTiming timing
    cdef int lane
    cdef unsigned long long ticket
    cdef int run(self, Pool pool) except -1
    cdef int discard(self, object error) except -1


cdef class Pool(Scheduler):
    cdef str name
    cdef list firsts
    cdef list lasts
    cdef int running[4]
    cdef int handler_limit
    cdef int queued
    cdef int blocked
    cdef int waking
    cdef unsigned long long tickets
    cdef list parked
    cdef set threads
    cdef bint closed

    cpdef bint is_own_thread(self) noexcept
    cdef int enqueue(self, Task task) except -1
    cdef int submit(self, Task task) except -1
    cdef int settle(self, Future future, object value, object error) except -1
    cdef int next_lane(self) noexcept
    cdef int summon(self) except -1
    cdef int add_thread(self) except -1
    cdef int before_task(self, Task task) except -1
    cdef bint attend(self) except -1
