from rpcfast._runtime.future cimport Future, Latch, Scheduler

cdef enum:
    # Each lane is a queue with its own limit, so that one kind of work cannot hold up another.
    OUTER = 0  # handlers of calls made from outside any handler
    NESTED = 1  # handlers of calls made by handlers
    SYSTEM = 2  # loading replies, and the library's own requests
    CALLBACK = 3  # users' callbacks, and `futures.fork`
    LANES = 4

cdef class Pool
cdef class PoolThread
cdef class Assignment


cdef class TaskTiming:
    cdef bint slow
    cdef bint brief


cdef class Task:
    cdef Task next
    cdef TaskTiming timing
    cdef Assignment home  # a pinned thread that may take it from the common queue
    cdef int lane
    cdef unsigned int depth
    cdef unsigned long long ticket
    cdef int run(self, Pool pool) except -1
    cdef int discard(self, object error) except -1
    cdef unsigned int deepest_waiter(self) noexcept


cdef class Assignment:
    cdef int serve(self) except -1
    cdef int sleep_on(self, Future future, Latch latch, double seconds) except -1
    cdef int wake(self) except -1


cdef class PoolThread:
    cdef Pool pool
    cdef Assignment assignment
    cdef int lane
    cdef unsigned int depth
    cdef int nesting  # tasks that it is running inside the waits of others
    cdef int cpu_clock
    cdef bint has_cpu_clock
    cdef bint is_waiting
    cdef double cpu_seconds(self) noexcept


cdef class Pool(Scheduler):
    cdef int running[4]
    cdef int handler_limit
    cdef bint closed
    cdef int permit_waiters
    cdef object resuming
    cdef object starting
    cdef double stall_seconds
    cdef double stalled_at
    cdef str name
    cdef list firsts
    cdef list lasts
    cdef int queued
    cdef int blocked
    cdef int waking
    cdef unsigned long long tickets
    cdef list parked
    cdef dict threads
    cdef set assignments

    cpdef bint is_own_thread(self) noexcept
    cdef int enqueue(self, Task task) except -1
    cdef int submit(self, Task task) except -1
    cdef int settle(self, Future future, object value, object error) except -1
    cdef int next_lane(self) noexcept
    cdef int summon(self) except -1
    cdef int add_thread(self) except -1
    cdef int before_task(self, Task task) except -1
    cdef bint attend(self) except -1
    cdef int take_over_reading(self) except -1
    cdef int start_thread(self, PoolThread state) except -1
    cdef int run_first(self, PoolThread thread, int lane) except -1
    cdef int leave_lane(self, int lane) except -1
    cdef int free_permits(self) noexcept
    cdef int permit_to_resume(self, int lane) except -1
    cdef int permit_to_start(self, int lane, unsigned long long ticket) except -1
    cdef int grant_permits(self) except -1
    cdef bint is_next_to_start(self, unsigned long long ticket) except -1
    cdef double handlers_cpu_seconds(self) except -1


cdef PoolThread current_pool_thread()
