"""The profiler's reach into other threads: who takes the samples of each, and running code on one.

Every request under a profile that samples stacks opens a taker. A sample goes to the profiles that
the sampled thread's `contextvars` context names. So it follows a request through its callbacks,
tasks and nested handlers, at no cost to any of them. It also goes to the profiles of all threads,
unless it will reach them in a reply.

The runtime lock guards the state here. Only the sampler's thread adds to the counts.
"""

cimport cython
from cpython.object cimport PyObject
from cpython.pythread cimport PyThread_get_thread_ident
from posix.dlfcn cimport RTLD_LAZY, dlopen, dlsym

from rpcfast._runtime.lock cimport FREE_THREADED, resume_other_threads, stop_other_threads

from contextvars import ContextVar
from threading import main_thread
from time import monotonic


cdef extern from "Python.h":
    ctypedef struct ThreadState "PyThreadState":
        unsigned long thread_id
        PyObject* context
        void* c_tracefunc
        void* c_profilefunc
    int Py_AddPendingCall(int (*function)(void*) except -1, void* argument)
    ThreadState* PyThreadState_Get()
    void* PyInterpreterState_Get()
    ThreadState* PyInterpreterState_ThreadHead(void* interpreter)
    ThreadState* PyThreadState_Next(ThreadState* state)

followed = ContextVar("rpcfast.samples", default=())
of_all_threads = {}  # each Samples with its profile's sink

cdef Py_ssize_t open_count = 0
cdef double last_opened = 0
cdef bint has_sampler = False


@cython.final
cdef class Samples:
    """The counts of one profile or one request. `reports_to(sink)` is a request's."""

    cdef readonly dict counts
    cdef readonly object reports_to
    cdef readonly double opened
    cdef readonly bint is_open

    def __cinit__(self, reports_to=None):
        global open_count, last_opened
        self.counts, self.reports_to = {}, reports_to
        self.opened = last_opened = monotonic()
        self.is_open = True
        open_count += 1

    def __dealloc__(self):
        global open_count
        open_count -= self.is_open  # a request that is never answered must not keep the sampler

    def follow_context(self):
        cdef Samples other
        cdef tuple takers = (self,)
        for other in <tuple>followed.get():
            if other.is_open:
                takers += (other,)
        followed.set(takers)

    def follow_all_threads(self, sink):
        of_all_threads[self] = sink

    def close(self):
        """Return whether there is any sample."""
        global open_count
        open_count -= self.is_open
        self.is_open, self.reports_to = False, None
        of_all_threads.pop(self, None)
        return bool(self.counts)


def any_open():
    return open_count > 0


def claim_sampler():
    """Whether the caller must start the sampler's thread."""
    global has_sampler
    had_sampler, has_sampler = has_sampler, True
    return not had_sampler


def release_sampler():
    global has_sampler
    has_sampler = False


def keep_sampler(double idle_seconds):
    """Whether the sampler's thread is still wanted. If not, the next to claim it starts another."""
    global has_sampler
    cdef double time = monotonic()
    has_sampler = open_count > 0 or time < last_opened + idle_seconds
    return has_sampler


def read_at_once(reads):
    """Exhaust an iterator while no other thread runs. It must be made of builtins alone.

    Without the GIL, a look at another thread's frames, coroutines or context can crash unless that
    thread stands still. Python code could wait for such a thread, so none may run in between.
    """
    stop_other_threads()
    try:
        return list(reads)
    finally:
        resume_other_threads()


def thread_contexts():
    """The `contextvars` context that each thread is in, by its ident. Python has no such call."""
    cdef dict contexts = {}
    stop_other_threads()  # a thread removes its state only while it runs
    cdef ThreadState* state = PyInterpreterState_ThreadHead(PyInterpreterState_Get())
    try:
        while state != NULL:
            if state.context != NULL:
                contexts[state.thread_id] = <object>state.context
            state = PyThreadState_Next(state)
    finally:
        resume_other_threads()
    return contexts


# Python has a public way to interrupt the main thread only. Another gets a trace or a profile
# function for one event, by the setters that debuggers use, which not every version exports.
ctypedef int (*HookSetter)(ThreadState* state, void* function, PyObject* argument) except -1
cdef HookSetter set_trace = <HookSetter>dlsym(dlopen(NULL, RTLD_LAZY), "_PyEval_SetTrace")
cdef HookSetter set_profile = <HookSetter>dlsym(dlopen(NULL, RTLD_LAZY), "_PyEval_SetProfile")
cdef dict requests = {}  # by thread


def run_soon(unsigned long thread, function, set_frame_hook):
    """Have a thread call the function in the course of its Python code, if there is a way.

    Meanwhile `set_frame_hook`, which returns the former one, keeps a compiler from tracing it.
    """
    cdef bint is_main = thread == main_thread().ident, is_asked = thread in requests
    requests[thread] = function, set_frame_hook
    if is_main:
        if not is_asked and Py_AddPendingCall(run_request, NULL) < 0:
            del requests[thread]
        return
    cdef ThreadState* state = NULL
    if not FREE_THREADED:  # or else the thread could end, and free its state, at any moment
        state = PyInterpreterState_ThreadHead(PyInterpreterState_Get())
    while state != NULL and state.thread_id != thread:
        state = PyThreadState_Next(state)
    if state == NULL:
        del requests[thread]
    elif state.c_tracefunc == <void*>on_event or state.c_profilefunc == <void*>on_event:
        return
    elif state.c_tracefunc == NULL and set_trace != NULL:
        set_trace(state, <void*>on_event, NULL)
    elif state.c_profilefunc == NULL and set_profile != NULL:
        set_profile(state, <void*>on_event, NULL)


cdef int on_event(PyObject* _argument, void* _frame, int _kind, PyObject* _value) except -1:
    cdef ThreadState* state = PyThreadState_Get()
    (set_trace if state.c_tracefunc == <void*>on_event else set_profile)(state, NULL, NULL)
    return run_request(NULL)


cdef int run_request(void* _unused) except -1:
    request = requests.pop(<unsigned long>PyThread_get_thread_ident(), None)
    if request is not None:
        function, set_frame_hook = request
        hook = set_frame_hook(None)
        try:
            function()
        finally:
            set_frame_hook(hook)
    return 0
