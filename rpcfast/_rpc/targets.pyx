"""The functions that requests call: their names, kinds and counts, and the order of their starts.

The runtime lock guards all state.
"""

cimport cython
from cpython.ref cimport Py_XDECREF, PyObject
from posix.unistd cimport usleep

from rpcfast._runtime.clock cimport now
from rpcfast._runtime.lock cimport FREE_THREADED
from rpcfast._runtime.thread_pool cimport current_pool_thread
from rpcfast._rpc.tuning cimport (
    COUNTED_FUNCTIONS,
    HEAD_START_US,
    LONGEST_LABEL,
    START_PATIENCE_MS,
    START_PAUSE_US,
)

import functools
import types
from collections.abc import Coroutine


cdef extern from "Python.h":
    ctypedef struct PyCodeObject:
        int co_flags
    ctypedef struct PyFunctionObject:
        void* func_dict
    void* PyFunction_GET_CODE(object function)
    int CO_COROUTINE
    # Unlike hasattr on a type, this makes no exception for a name that is missing.
    void* type_attribute "_PyType_Lookup"(type kind, object name)
    void* PyThreadState_Get()
    void* PyThreadState_GetFrame(void* thread)
    void* PyEval_GetFrame()
    bint PyCode_Addr2Location(void* code, int offset, int* line, int* column, int* end_line,
                              int* end_column)
    bint PyGC_Disable()
    bint PyGC_Enable()

cdef extern from *:
    """
    #ifdef Py_GIL_DISABLED
    #define is_blocked(thread) (!rpcfast_peek(&((PyThreadState *)thread)->state))
    #else
    #define is_blocked(thread) 0
    #endif
    """
    bint is_blocked(void* thread)

# torch's own decorator leaves the same mark, so functions that use it work too.
DEFERRED_MARK = "_wrapped_async_rpc_function"
cdef str deferred_mark = DEFERRED_MARK
cdef object partial = functools.partial, CoroutineType = types.CoroutineType
cdef object FunctionType = types.FunctionType, MethodType = types.MethodType

# The upper bound of each bucket. One more, the last, counts what took longer.
BUCKET_SECONDS = 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 60.0

cdef double[BUCKETS] bounds = BUCKET_SECONDS


@cython.final
cdef class Target(TaskTiming):
    """What is remembered about a name that requests call. Never its function: it can be rebound."""

    def __init__(self, bytes name not None):
        cdef FunctionName parsed = FunctionName(name)
        self.label = parsed.label
        self.name = parsed if parsed.module else None


cdef object deferred_mark_of(function):
    """None for a function that returns its result, and a tuple for a batched one."""
    while type(function) is partial:
        function = function.func
    if type(function) is MethodType:  # which would ask its function, and raise to say no
        function = function.__func__
    if type(function) is FunctionType and (<PyFunctionObject*><void*>function).func_dict == NULL:
        return None
    return getattr(function, deferred_mark, None)


cdef bint is_coroutine_function(function) except -1:
    if type(function) is MethodType:
        function = function.__func__
    if type(function) is not FunctionType:
        return False
    return (<PyCodeObject*>PyFunction_GET_CODE(function)).co_flags & CO_COROUTINE != 0


cdef bint is_coroutine(result) except -1:
    kind = type(result)
    if result is None or kind is int or kind is float or kind is str or kind is tuple:
        return False
    if kind is CoroutineType:
        return True
    return type_attribute(kind, "throw") != NULL and isinstance(result, Coroutine)


@cython.final
cdef class FunctionCounter:
    cdef void count(self, double seconds, bint failed) noexcept:
        cdef int bucket = 0
        while bucket < BUCKETS and seconds > bounds[bucket]:
            bucket += 1
        self.buckets[bucket] += 1
        self.served += 1
        self.failed += failed
        self.seconds += seconds


@cython.final
cdef class Counters:
    """The calls that a worker has served, and their times, by function."""

    def __cinit__(self):
        self.by_label = {}

    cdef FunctionCounter of(self, str label):
        label = label[:LONGEST_LABEL]
        counter = self.by_label.get(label)
        if counter is not None:
            return counter
        if len(self.by_label) >= COUNTED_FUNCTIONS:
            label = "(other)"
        return self.by_label.setdefault(label, FunctionCounter.__new__(FunctionCounter))

    cdef dict read(self):
        cdef FunctionCounter counter
        return {
            label: (counter.served, counter.failed, counter.seconds, counter.buckets)
            for label, counter in list(self.by_label.items())
        }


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
    """Makes handlers reach their first statements in the order in which they were called.

    A Python function hands over the GIL just before its first statement, if another thread has
    asked for it, and a later handler could then overtake. No wait of a fixed length prevents that
    on a busy host. So when handlers overlap, the later one asks Python for the earlier one's
    position in the source, as a traceback does, and lets it go first if it has not begun.

    Without the GIL the two would run side by side from their first statements. There the later one
    waits until the earlier has returned, has blocked, or has computed for a moment.
    """

    cdef int enter(self) except -1:
        """Run no Python code between this and the handler."""
        cdef double until = 0
        while self.thread != NULL and self.is_earlier_behind():
            until = until or now() + START_PATIENCE_MS * 1e-3
            if now() > until:
                break
            with nogil:
                usleep(START_PAUSE_US)
        self.thread = PyThreadState_Get()
        if FREE_THREADED:
            self.pool_thread, self.has_begun_at = current_pool_thread(), 0
        return 0

    cdef bint is_earlier_behind(self) except -1:
        if not FREE_THREADED:
            return is_about_to_begin(self.thread)
        if self.pool_thread in (None, current_pool_thread()) or is_blocked(self.thread):
            return False
        cdef double used = self.pool_thread.cpu_seconds() or now()
        self.has_begun_at = self.has_begun_at or used + HEAD_START_US * 1e-6
        return used < self.has_begun_at

    cdef void leave(self) noexcept:
        if self.thread == PyThreadState_Get():
            self.thread, self.pool_thread = NULL, None
