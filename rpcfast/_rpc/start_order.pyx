"""Makes handlers reach their first statements in the order in which they were called.

A Python function hands over the GIL just before its first statement, if another thread has asked
for it, and a later handler could then overtake. No wait of a fixed length prevents that on a busy
host. So when handlers overlap, the later one asks Python for the earlier one's position in the
source, as a traceback does, and lets it go first if it has not begun. The GIL guards the state.
"""

cimport cython
from cpython.ref cimport Py_XDECREF, PyObject
from posix.unistd cimport usleep

from rpcfast._runtime.clock cimport now
from rpcfast._rpc.tuning cimport START_PATIENCE_MS, START_PAUSE_US


cdef extern from "Python.h":
    void* PyThreadState_Get()
    void* PyThreadState_GetFrame(void* thread)
    void* PyEval_GetFrame()
    bint PyCode_Addr2Location(void* code, int offset, int* line, int* column, int* end_line,
                              int* end_column)
    bint PyGC_Disable()
    bint PyGC_Enable()


cdef bint is_at_its_start(frame) except -1:
    """A function's entry has an empty range, at the left edge of its first line."""
    cdef int line, column, end_line, end_column
    code = frame.f_code
    PyCode_Addr2Location(<void*>code, frame.f_lasti, &line, &column, &end_line, &end_column)
    return column == end_column == 0 and line == code.co_firstlineno


cdef bint is_about_to_begin(void* thread) except -1:
    cdef bint collecting = PyGC_Disable()  # a finalizer could let that thread move on
    cdef void* top = PyThreadState_GetFrame(thread)
    cdef void* own = PyEval_GetFrame()
    try:
        if top == NULL or own == NULL or not is_at_its_start(<object>top):
            return False
        # Compiled code has no frames, so below any handler lies the frame that we are in.
        below = (<object>top).f_back
        return below is not None and below.f_code is (<object>own).f_code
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
            until = until or now() + START_PATIENCE_MS * 1e-3
            if now() > until:
                break
            with nogil:
                usleep(START_PAUSE_US)
        self.thread = PyThreadState_Get()
        return 0

    cdef void leave(self) noexcept:
        if self.thread == PyThreadState_Get():
            self.thread = NULL
