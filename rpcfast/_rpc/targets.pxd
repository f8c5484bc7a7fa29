from rpcfast._runtime.thread_pool cimport TaskTiming
from rpcfast._rpc.counters cimport FunctionCounter
from rpcfast._rpc.packing cimport FunctionName


cdef class Target(TaskTiming):
    cdef str label
    cdef FunctionName name  # None unless the function is to be looked up
    cdef FunctionCounter counter


cdef object deferred_mark_of(function)
cdef bint is_coroutine_function(function) except -1
cdef bint is_coroutine(result) except -1
