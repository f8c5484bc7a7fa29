from rpcfast._runtime.thread_pool cimport PoolThread
from rpcfast._rpc.targets cimport Target


cdef class StartOrder:
    cdef PoolThread thread  # the last one to enter a brief handler, until it leaves
    cdef Target target

    cdef int enter(self, Target target) except -1
    cdef void leave(self) noexcept
