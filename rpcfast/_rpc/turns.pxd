from rpcfast._runtime.thread_pool cimport Pool, PoolThread


cdef class Pin:
    cdef object value
    cdef PoolThread thread
    cdef object __weakref__

    cdef PoolThread thread_in(self, Pool pool)


cdef class Turns:
    cdef object holder
    cdef object queue
    cdef Pin pin  # only a one_at_a_time object has one

    cdef bint take_turn(self, holder, waiter) except -1
    cdef object pass_turn(self, holder)
    cdef int leave(self, holder) except -1
    cdef str obstacle(self)


cdef bint is_one_at_a_time(object kind) except -1
cdef Pin pin_for(object value, Pool pool, object builder)
cdef bint builds_pinned(object builder) except -1
