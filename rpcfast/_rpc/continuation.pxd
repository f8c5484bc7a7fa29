from rpcfast._runtime.future cimport Future
from rpcfast._runtime.pinning cimport PinnedThread
from rpcfast._runtime.thread_pool cimport Task
from rpcfast._transport.loop cimport Loop
from rpcfast._rpc.grad_modes cimport Modes
from rpcfast._rpc.packing cimport Packer
from rpcfast._rpc.plugins cimport CallInfo


cdef class CalleeState:
    cdef Loop loop
    cdef Packer packer
    cdef object control
    cdef object run_coroutine
    cdef object cancel_coroutine
    cdef dict open_batches
    cdef readonly unsigned long long batches
    cdef readonly long open_streams

    cdef int cover_for(self, Task task, bint is_pinned) except -1


cdef class Continuation(Task):
    cdef CalleeState callee
    cdef CallInfo info
    cdef Future outcome
    cdef object context
    cdef Modes modes
    cdef bint has_started
    cdef bint is_held
    cdef bint is_quiet  # whether its error stays out of the log
    cdef PinnedThread thread  # None if any will do

    cdef int attach(self, CalleeState callee, CallInfo info) except -1
    cdef int schedule(self) except -1
    cdef int work_in_context(self) except -1
    cdef int work(self) except -1
    cdef int after_work(self) except -1
    cdef int begin(self) except -1
    cdef int stop(self) except -1
    cdef CallInfo runner(self)
    cdef str stage(self)
    cdef tuple waits_behind(self)
