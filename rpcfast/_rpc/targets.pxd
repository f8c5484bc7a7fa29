from rpcfast._rpc.counters cimport FunctionCounter
from rpcfast._runtime.thread_pool cimport TaskTiming


cdef class Target(TaskTiming):
    cdef str label
    cdef str module_name
    cdef list path
    cdef bint imported
    cdef FunctionCounter counter
    cdef object resolve(self)


cdef bint is_deferred(function) except -1
cdef bint is_coroutine_function(function) except -1
cdef bint is_coroutine(result) except -1
