from rpcfast._runtime.future cimport Latch
from rpcfast._runtime.thread_pool cimport Assignment, Pool, PoolThread, Task


cdef class PinnedThread(Assignment):
    cdef Pool pool
    cdef PoolThread thread
    cdef object tasks
    cdef Latch latch  # what the thread sleeps on, whenever a task of its own could wake it
    cdef int pins
    cdef bint is_reading
    cdef bint is_building  # whether the task that is running has pinned something here

    cdef int unpin(self) except -1
    cdef int submit(self, Task task) except -1
    cdef bint is_current(self) noexcept
    cdef bint is_free(self) except -1
    cdef int run(self, list only_task) except -1


cdef class Turns:
    cdef object holder
    cdef object queue
    cdef unsigned int deepest  # among those that have joined the queue since it was empty
    cdef PinnedThread thread  # only a one_at_a_time object has one

    cdef bint take_turn(self, holder, Task waiter) except -1
    cdef object pass_turn(self, holder)
    cdef int leave(self, holder) except -1
    cdef str obstacle(self)


cdef class PinnedValue:
    cdef object value
    cdef Turns turns


cdef PinnedThread pin_thread(Pool pool)
cdef PinnedValue pin_if_marked(object value, Pool pool)
