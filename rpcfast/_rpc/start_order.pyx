"""Keeps a handler from overtaking the one that started just before it.

A Python function hands over the GIL before its first statement, if another thread has asked for it.
So a thread answers such a request before it takes its place in the order. And a handler that is
known to be brief, which only such a hand-over can have stopped, may end before the next begins.
The GIL guards the state.
"""

cimport cython
from posix.unistd cimport usleep

from rpcfast._runtime.clock cimport now
from rpcfast._runtime.thread_pool cimport current_pool_thread
from rpcfast._rpc.tuning cimport START_PATIENCE_MS, START_PAUSE_US

cdef object offer_gil = eval("lambda: None")  # only interpreted code looks for requests


@cython.final
cdef class StartOrder:
    cdef int enter(self, Target target) except -1:
        """Run no Python code between this and the handler."""
        cdef PoolThread own = current_pool_thread()
        cdef double until = 0
        offer_gil()
        while self.thread is not None and self.thread is not own and not self.thread.is_waiting:
            until = until or now() + START_PATIENCE_MS * 1e-3
            if now() > until:
                self.target.may_block = True
                break
            with nogil:
                usleep(START_PAUSE_US)
        self.thread = own if target.was_brief and not target.may_block else None
        self.target = target
        return 0

    cdef void leave(self) noexcept:
        if self.thread is current_pool_thread():
            self.thread = None
