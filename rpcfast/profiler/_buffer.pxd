cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t

cdef enum:
    # Event.flags. The low two bits are the scope.
    SCOPE_BITS = 3
    IS_ASYNC = 4
    FROM_TORCH = 8

cdef enum:
    # The positions in a tuple of details. `Detail` in _timelines.py names them for Python.
    D_ARGS = 0
    D_ERROR = 1
    D_SHAPES = 2
    D_DTYPES = 3
    D_FLOPS = 4
    D_MODULE = 5
    D_MEMORY = 6
    D_SELF_MEMORY = 7
    D_PAUSED_NS = 8
    D_PAUSES = 9
    D_PEER = 10
    D_CALL = 11
    D_REPLY = 12

cdef struct Event:
    int64_t start
    int64_t end
    int64_t self_ns
    uint32_t id
    uint32_t parent
    uint32_t label  # these three are indexes into the buffer's lists
    uint32_t thread
    uint32_t detail
    uint32_t flags

# The callee's side of a call, by the callee's clock. All zero if it did not answer.
cdef struct CalleeFacts:
    int64_t received
    int64_t began  # a thread took it, and loaded the arguments
    int64_t started
    int64_t finished
    int64_t replied
    uint64_t thread
    int64_t events
    int64_t dropped
    int64_t batch_size  # 0 for a call that was in no batch

cdef struct CallFacts:
    bint is_served
    bint is_unfinished  # it was still running when the profile ended
    bint was_awaited  # a thread or a task was waiting for it when it ended
    bint had_callbacks
    int64_t peer
    int64_t number
    int64_t request_bytes
    int64_t reply_bytes
    int64_t sent
    int64_t answered
    CalleeFacts callee

cdef struct Breakdown:
    int64_t serializing
    int64_t in_transit
    int64_t queued
    int64_t running


@cython.final
cdef class Buffer:
    cdef Event* events
    cdef Py_ssize_t size
    cdef Py_ssize_t room
    cdef readonly list labels
    cdef readonly list threads
    cdef readonly list details
    cdef dict label_indexes
    cdef dict thread_indexes
    cdef object last_label
    cdef uint32_t last_label_index
    cdef unsigned long last_thread
    cdef uint32_t last_thread_index

    cdef int reserve(self, Py_ssize_t room) except -1
    cdef int append(self, Event* event, label, unsigned long thread, tuple detail) except -1
    cdef tuple pack(self)


cdef Breakdown breakdown_of(const CallFacts* call, int64_t total) noexcept
cdef bytes parent_indexes(Buffer buffer)
