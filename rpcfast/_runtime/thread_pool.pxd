from rpcfast._runtime.future cimport Future, Latch
from rpcfast._runtime.permits cimport CALLBACK, LANES, NESTED, OUTER, SERVICE, Permits

cdef class Pool
cdef class PoolThread


cdef class TaskTiming:
    cdef bint slow
    cdef bint brief


cdef class Task:
    cdef Task next
    cdef TaskTiming timing
    cdef PoolThread home  # a pinned thread that may take it from the common queue
    cdef int lane
    cdef unsigned int depth
    cdef unsigned long long ticket
    cdef int run(self, Pool pool) except -1
    cdef int discard(self, object error) except -1


cdef class PoolThread:
    cdef Pool pool
    cdef object tasks
    cdef Latch latch
    cdef int pins
    cdef bint is_pinned
    cdef int lane
    cdef unsigned int depth
    cdef int nesting
    cdef int cpu_clock
    cdef bint has_cpu_clock
    cdef bint is_waiting
    cdef bint is_reading

    cdef int pin(self) except -1
    cdef int submit(self, Task task) except -1
    cdef bint is_free(self) except -1
    cdef int return_tasks(self) except -1


cdef class Pool(Permits):
    cdef str name
    cdef list firsts
    cdef list lasts
    cdef int queued
    cdef int blocked
    cdef int waking
    cdef unsigned long long tickets
    cdef list parked
    cdef dict threads
    cdef list pinned_threads
    cdef int pinned_limit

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
    cdef PoolThread thread_to_pin(self)


cdef PoolThread current_pool_thread()
