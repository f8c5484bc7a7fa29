from rpcfast._runtime.future cimport Future, Scheduler as Poller
from rpcfast._rpc.packing cimport Packer

cdef class Job
cdef class Batch

cdef enum:
    # What `Job.deliver` is given for a run of tasks
    VALUE  # the result of one
    CAPTURED  # the same, yet to be restored
    RECORDS  # their records in a journal
    ERROR  # the error of them all


cdef class Queue:
    cdef readonly object lock
    cdef readonly object batches
    cdef readonly Py_ssize_t queued_bytes
    cdef readonly Py_ssize_t open_futures
    cdef Packer packer
    cdef Poller poller
    cdef readonly object post

    cpdef object capture(self, object value)
    cdef int push(self, Job job, object rows, Py_ssize_t size) except -1
    cdef int answered(self, object lane) except -1
    cdef bint is_running(self, Job job, Py_ssize_t index, object stop_error) except -1
    cpdef object dispatch(self)
    cpdef object stop(self, Job job, object error)


cdef class Job:
    cdef Queue queue
    cdef object function
    cdef str label
    cdef str full_name
    cdef bytes folder
    cdef object context
    cdef bint is_cancelled  # so that no more of its tasks start
    cdef bint loads_records  # as they are delivered, which runs code that Ctrl-C could cut short
    cdef Py_ssize_t pushed
    cdef Py_ssize_t batch_size
    cdef Py_ssize_t chunksize
    cdef Future changed  # what a thread waits on
    cdef list answered  # lanes whose replies the waiting thread is to handle

    cdef int prepare(self, Queue queue, object function) except -1
    cdef Py_ssize_t wanted(self, Py_ssize_t first, Py_ssize_t most) except -1
    cdef int start(self, Py_ssize_t index) except -1
    cdef int deliver(self, Py_ssize_t first, Py_ssize_t count, int kind, object content) except -1
    cdef bint is_ready(self, Py_ssize_t index) except -1
    cdef bint wait(self, Py_ssize_t index, double deadline) except -1
    cdef int notify(self) except -1


cdef class Batch:
    cdef Job job
    cdef Py_ssize_t first
    cdef object rows
    cdef Py_ssize_t size
    cdef int deaths
    cdef int unstarted_deaths

    cdef Batch split(self, Py_ssize_t count, Py_ssize_t most_bytes)
    cdef int fail(self, object error) except -1
