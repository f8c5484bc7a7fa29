from libc.stdint cimport uint32_t, uint64_t

from rpcfast._rpc.packing cimport Packer

cdef enum:
    # A reply is (one of these, a value, the seconds that the tasks took, the earlier results)
    RETURNED = 0  # the value is the result of the last task that started
    RAISED = 1  # it is that task's error, since a call that failed could not bring the earlier
    RECORDED = 2  # all results are in the journal
    BUSY = 3  # nothing was started, since the worker is not ready for this Executor


cdef struct Head:
    uint64_t progress  # how many tasks may start, in the high half; how many have, in the low
    uint64_t written  # how many records are whole, in the high half; their bytes, in the low


cdef class Journal:
    cdef unsigned char[::1] memory
    cdef Head* head
    cdef char* records
    cdef uint64_t capacity
    cdef uint64_t read_to

    cdef void open(self, uint32_t count) noexcept
    cdef uint32_t started(self) noexcept
    cdef uint32_t recall(self, uint32_t keep) noexcept
    cdef tuple read(self)
    cdef bint claim(self) noexcept
    cdef bint append(self, object result) except -1


cdef object next_result(bytes records, Py_ssize_t* offset, Packer packer)


cdef inline bint is_scalar(object value) noexcept:
    """Whether it cannot change, and so needs no capture."""
    kind = type(value)
    return kind is int or kind is float or kind is str or kind is bool or value is None


cdef inline Py_ssize_t size_of_row(object row) except -1:
    if type(row) is bytes or type(row) is str:
        return len(row)
    return 0 if is_scalar(row) else row.size
