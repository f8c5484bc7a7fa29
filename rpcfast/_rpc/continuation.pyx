"""What a request goes on as when its handler is no single function call: a stream, a batch, or
an Executor's tasks.

To its request a continuation is a future, `outcome`. It holds no permit between its pieces of work,
and each piece takes its turn on a `one_at_a_time` object. The runtime lock guards all state.
"""

from cpython.pythread cimport PyThread_get_thread_ident

from rpcfast._runtime.future cimport PyContext_CopyCurrent, PyContext_Enter, PyContext_Exit
from rpcfast._runtime.thread_pool cimport NESTED, OUTER, Pool, current_pool_thread
from rpcfast._rpc.grad_modes cimport reset_for_handler
from rpcfast._rpc.plugins cimport Interceptor, deepest_waiter_for


cdef class CalleeState:
    """The part of the callee that requests and continuations share."""

    cdef int cover_for(self, Task task, bint is_pinned) except -1:
        """See that what was just enqueued gets a thread, if this one stays busy with `task`."""
        if not is_pinned:
            return self.loop.cover_for(task)
        return self.loop.summon() if self.loop.next_lane() >= 0 else 0


cdef class Continuation(Task):
    cdef int attach(self, CalleeState callee, CallInfo info) except -1:
        """In the request's context and modes, which the work then has too."""
        self.callee, self.info = callee, info
        self.outcome = Future.__new__(Future)
        self.context, self.modes = PyContext_CopyCurrent(), Modes.__new__(Modes)
        self.lane, self.depth = NESTED if info.depth else OUTER, info.depth
        self.thread = None if info.turns is None else info.turns.thread
        return 0

    cdef int schedule(self) except -1:
        """Have `work` called, once it has the turn and a thread."""
        if self.info.turns is None or self.info.turns.take_turn(self.info, self):
            self.resume()
        else:
            self.is_held = True
        return 0

    def resume(self):
        self.is_held = False
        if self.thread is None:
            self.callee.loop.submit(self)
        else:
            self.thread.submit(self)

    cdef unsigned int deepest_waiter(self) noexcept:
        return deepest_waiter_for(self.info)

    cdef int run(self, Pool pool) except -1:
        try:
            self.work_in_context()
            self.after_work()
        except BaseException as error:
            if not self.outcome.fail(error):
                raise
        return 0

    cdef int work_in_context(self) except -1:
        cdef CallInfo info = self.info
        cdef Interceptor interceptor
        cdef list interceptors = info.interceptors or []
        context = self.context.copy()  # the last piece of work may not have left its own yet
        PyContext_Enter(context)
        self.context = context
        info.thread = PyThread_get_thread_ident()
        try:
            for interceptor in interceptors:
                interceptor.resumed(info)
            if not current_pool_thread().nesting:
                reset_for_handler()
            self.work()
        finally:
            try:
                for interceptor in reversed(interceptors):
                    interceptor.suspended(info)
            finally:
                if info.thread == <unsigned long>PyThread_get_thread_ident():
                    info.thread = 0
                PyContext_Exit(context)
        return 0

    cdef int work(self) except -1:
        return 0

    cdef int after_work(self) except -1:
        """The interceptors are done with that piece, so the next, and the reply, may follow."""
        return 0

    cdef int begin(self) except -1:
        """The request has left its handler, and waits for the outcome."""
        return 0

    cdef int stop(self) except -1:
        """The caller does not want it any more. This runs no Python code."""
        return 0

    cdef CallInfo runner(self):
        """Whose `thread` and `task` do the work."""
        return self.info

    cdef str stage(self):
        return "running"

    cdef tuple waits_behind(self):
        """As an interceptor's `held_by`."""
        return (self.info.turns.obstacle(), self.info.turns.holder) if self.is_held else None
