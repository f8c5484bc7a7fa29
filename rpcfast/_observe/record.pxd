cimport cython
from libc.stdint cimport int64_t, uint32_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from rpcfast._runtime.future cimport Future
from rpcfast._runtime.lock cimport Mutex
from rpcfast._observe.observer cimport Audience, Observer


cdef inline int64_t now_ns() noexcept nogil:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return <int64_t>time.tv_sec * 1000000000 + time.tv_nsec


@cython.final
cdef class Strand:
    cdef void* context
    cdef void* top
    cdef Mutex* mutex


@cython.final
cdef class Notes:
    cdef object function
    cdef object count_flops
    cdef object shapes
    cdef object dtypes
    cdef object flops
    cdef object module
    cdef list listeners
    cdef list pauses
    cdef str peer
    cdef bytes call
    cdef bytes reply


@cython.final
cdef class Record:
    cdef readonly str name
    cdef readonly str overload
    cdef readonly object args
    cdef readonly tuple inputs
    cdef readonly dict keyword_inputs
    cdef readonly tuple outputs
    cdef readonly object error
    cdef readonly unsigned long thread
    cdef readonly int64_t start_ns
    cdef readonly int64_t end_ns
    cdef int kind
    cdef int phase
    cdef bint is_async
    cdef Audience audience
    cdef list states
    cdef Notes notes
    # The chain of open records. These pointers are borrowed: a record leaves before it is freed.
    cdef Mutex* mutex  # its strand's, which also guards `phase`
    cdef Strand strand
    cdef void* below
    cdef void* above
    cdef uint32_t id
    cdef uint32_t parent_id
    cdef int64_t resumed_ns
    cdef int64_t paused_ns
    cdef int64_t children_ns
    cdef int64_t recursed_ns  # of the records of its own name inside it

    cdef Notes noted(self)
    cdef int begin(self, tuple inputs, dict keyword_inputs) except -1
    cdef int set_output(self, object value) except -1
    cdef int detach(self) except -1
    cdef int close(self, object error) except -1
    cdef int notify(self) except -1
    cdef int finish(self, object error) except -1
    cdef Future finish_on(self, Future future)


cdef class Sink(Observer):
    cdef int prepare(self, Record record, tuple inputs, dict keyword_inputs) except -1
    cdef int take(self, Record record) except -1


cdef Record new_record(Audience audience, int scope, str name)
cdef void* current_context() except NULL
cdef Mutex* lock_chain(Record record) noexcept
