# What compiled code says by hand for free-threaded Python. With the GIL, all of it is nothing.
# lock.h is the runtime lock itself.

from cpython.object cimport PyObject_Call
from libc.stdint cimport int64_t, uint32_t


cdef extern from *:
    """
    #ifndef RPCFAST_HAS_LOCK
    #define rpcfast_take_lock()
    #define rpcfast_drop_lock()
    #define rpcfast_holds_lock() 0
    #endif

    #ifdef Py_GIL_DISABLED
    #define RPCFAST_FREE_THREADED 1
    typedef PyMutex rpcfast_mutex;
    #define rpcfast_acquire(mutex) PyMutex_Lock(mutex)
    #define rpcfast_release(mutex) PyMutex_Unlock(mutex)
    #define rpcfast_peek(place) __atomic_load_n(place, __ATOMIC_RELAXED)
    #define rpcfast_add(place, step) __atomic_add_fetch(place, step, __ATOMIC_RELAXED)
    #define rpcfast_exchange(place, value) __atomic_exchange_n(place, value, __ATOMIC_RELAXED)
    PyAPI_FUNC(void) _PyEval_StopTheWorld(PyInterpreterState *);
    PyAPI_FUNC(void) _PyEval_StartTheWorld(PyInterpreterState *);
    #define rpcfast_stop_others() _PyEval_StopTheWorld(PyInterpreterState_Get())
    #define rpcfast_resume_others() _PyEval_StartTheWorld(PyInterpreterState_Get())
    #else
    #define RPCFAST_FREE_THREADED 0
    #define rpcfast_stop_others()
    #define rpcfast_resume_others()
    typedef char rpcfast_mutex;
    #define rpcfast_acquire(mutex) (void)(mutex)
    #define rpcfast_release(mutex) (void)(mutex)
    #define rpcfast_peek(place) (*(place))
    #define rpcfast_add(place, step) (*(place) += (step))
    #define rpcfast_exchange(place, value) \\
        ({ int64_t before = *(place); *(place) = (value); before; })
    #endif
    """
    const bint FREE_THREADED "RPCFAST_FREE_THREADED"

    # Each lasts until the other, or until the function that says it returns. What a function
    # reads of shared objects must be in local variables before it drops the lock.
    void take_lock "rpcfast_take_lock"()
    void drop_lock "rpcfast_drop_lock"()
    bint holds_lock "rpcfast_holds_lock"()

    # Only under the runtime lock, which a stopped thread must not have. No Python code may run.
    void stop_other_threads "rpcfast_stop_others"()
    void resume_other_threads "rpcfast_resume_others"()

    # For steps that call nothing, and give up no last reference.
    ctypedef struct Mutex "rpcfast_mutex":
        pass
    void acquire "rpcfast_acquire"(Mutex* mutex)
    void release "rpcfast_release"(Mutex* mutex)

    # Counters that threads share
    int64_t peek "rpcfast_peek"(int64_t* place)
    int64_t add "rpcfast_add"(int64_t* place, int64_t step)
    uint32_t add_32 "rpcfast_add"(uint32_t* place, uint32_t step)
    int64_t exchange "rpcfast_exchange"(int64_t* place, int64_t value)


cdef inline object next_unlocked(object iterator, object default):
    """For a user's iterator."""
    drop_lock()
    return next(iterator, default)


cdef inline list list_unlocked(object iterable):
    drop_lock()
    return list(iterable)


cdef inline object call_unlocked(object function, tuple args, dict kwargs):
    """For a user's function, which may be one of those that would keep the lock."""
    drop_lock()
    return PyObject_Call(function, args, kwargs)
