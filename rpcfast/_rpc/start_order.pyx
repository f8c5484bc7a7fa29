"""Makes handlers reach their first statements in the order in which they were called.

A Python function hands over the GIL just before its first statement, if another thread has asked
for it, and a later handler could then overtake. So each handler's thread looks at the one before
it, and lets that go first if it stands at just that point. The GIL guards the state.
"""

cimport cython
from cpython.ref cimport Py_XDECREF, PyObject
from posix.unistd cimport usleep

from rpcfast._runtime.clock cimport now

from opcode import opmap


cdef extern from "Python.h":
    void* PyThreadState_Get()
    void* PyThreadState_GetFrame(void* thread)
    void* PyEval_GetFrame()
    bint PyGC_Disable()
    bint PyGC_Enable()

cdef enum:
    PAUSE_MICROSECONDS = 20

cdef double PATIENCE_SECONDS = 1  # a thread may also stand there while a compiled finalizer blocks
cdef int RESUME = opmap["RESUME"]


cdef bint is_about_to_begin(void* thread) except -1:
    cdef bint collecting = PyGC_Disable()  # a finalizer could let that thread move on
    cdef void* top = PyThreadState_GetFrame(thread)
    cdef void* own = PyEval_GetFrame()
    try:
        if top == NULL or own == NULL:
            return False
        frame = <object>top
        if frame.f_code.co_code[frame.f_lasti] != RESUME or frame.f_back is None:
            return False
        # Compiled code has no frames, so below any handler lies the frame that we are in.
        return frame.f_back.f_code is (<object>own).f_code
    finally:
        Py_XDECREF(<PyObject*>top)
        if collecting:
            PyGC_Enable()


@cython.final
cdef class StartOrder:
    cdef int enter(self) except -1:
        """Run no Python code between this and the handler."""
        cdef double until = 0
        while self.thread != NULL and is_about_to_begin(self.thread):
            until = until or now() + PATIENCE_SECONDS
            if now() > until:
                break
            with nogil:
                usleep(PAUSE_MICROSECONDS)
        self.thread = PyThreadState_Get()
        return 0

    cdef void leave(self) noexcept:
        if self.thread == PyThreadState_Get():
            self.thread = NULL
