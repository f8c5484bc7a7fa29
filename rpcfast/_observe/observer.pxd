from libc.stdint cimport int64_t, uint64_t

from rpcfast._runtime.lock cimport FREE_THREADED, add, peek

cdef enum:
    OPERATOR = 0
    USER = 1
    CALL = 2
    SCOPES = 3

cdef enum:
    # What an observer wants. A request carries these bits to the callee.
    INPUTS = 1
    OUTPUTS = 2
    SHAPES = 4
    FLOPS = 8
    MODULES = 16
    MEMORY = 32
    TORCH = 64
    REMOTE_EVENTS = 128
    RECURSION = 256  # a record's `recursed_ns`

cdef int64_t countdown[3]


cdef inline bint maybe_due(int scope) noexcept:
    """The whole cost of a record that nobody wants. After True, call `select`."""
    if FREE_THREADED and peek(&countdown[scope]) >> 62 > 0:
        return False  # with nobody to count for, threads need not pass the counter between cores
    return add(&countdown[scope], -1) <= 0


cdef class Observer:
    cdef int wants
    cdef readonly bint enabled
    cdef readonly double sampling_prob
    cdef uint64_t key
    cdef int scopes
    cdef bint is_sink
    cdef bint is_local
    cdef bint in_python  # whether the end of a record runs Python code
    cdef bint failed
    cdef uint64_t random
    cdef int64_t left[3]

    cdef object on_start(self, object record)
    cdef int on_end(self, object record, object state) except -1
    cdef bint replaces(self, Observer other) noexcept
    cdef int64_t draw(self) noexcept


cdef class Audience:
    cdef tuple callbacks
    cdef tuple sinks
    cdef int wants
    cdef bint in_python


ctypedef Observer (*CollectorFinder)()

cdef Audience select(int scope)
cdef Audience audience_of(list observers)
cdef int install(Observer observer, int scopes, double probability, seed, bint local) except -1
cdef int open_collector(Observer collector, CollectorFinder finder) except -1
cdef int close_collector(Observer collector) except -1
cdef int mute_thread(int change) noexcept
cdef bint may_set_variables() noexcept
cdef object mute_context()
cdef int unmute_context(object token) except -1
