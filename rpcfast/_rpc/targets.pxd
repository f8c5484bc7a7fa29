from rpcfast._runtime.thread_pool cimport PoolThread, TaskTiming
from rpcfast._rpc.unpacking cimport FunctionName

cdef enum:
    BUCKETS = 14


cdef class FunctionCounter:
    cdef unsigned long long served
    cdef unsigned long long failed
    cdef double seconds
    cdef unsigned long long buckets[BUCKETS + 1]

    cdef void count(self, double seconds, bint failed) noexcept


cdef class Counters:
    cdef dict by_label

    cdef FunctionCounter of(self, str label)
    cdef dict read(self)


cdef class StartOrder:
    cdef void* thread  # the state of the last thread to enter, until it leaves
    cdef PoolThread pool_thread  # the same thread
    cdef double has_begun_at  # by its CPU clock, or 0 until someone has looked

    cdef int enter(self) except -1
    cdef bint is_earlier_behind(self) except -1
    cdef void leave(self) noexcept


cdef class Target(TaskTiming):
    cdef str label
    cdef FunctionName name  # None unless the function is to be looked up
    cdef FunctionCounter counter


cdef object deferred_mark_of(function)
cdef bint is_coroutine_function(function) except -1
cdef bint is_coroutine(result) except -1
