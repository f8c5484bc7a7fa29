"""Shared memory in which a worker notes its way through a batch, for an Executor on its host.

It outlives the process. So after a death the Executor knows which task was running, and has the
results of those before it. One word holds how many tasks have started and how many may: the worker
claims each task, and the Executor recalls tasks, by compare-and-swap on it, so only one of them can
have a task. A record of each result follows. The worker's task thread alone claims and appends, and
the Executor does the rest under its scheduler's lock.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.string cimport memcpy

from rpcfast._wire.atomics cimport load_acquire, replace, store_release

import mmap


cdef extern from "Python.h":
    long long PyLong_AsLongLongAndOverflow(object number, int* overflow)

cdef enum:
    # A record begins with one of these, or with the size of a captured value.
    NONE = -1
    INT = -2
    FLOAT = -3


@cython.final
cdef class Journal:
    def __cinit__(self, int descriptor):
        self.memory = mmap.mmap(descriptor, 0)
        self.head = <Head*>&self.memory[0]
        self.records = <char*>&self.memory[sizeof(Head)]
        self.capacity = self.memory.shape[0] - sizeof(Head)

    cdef void open(self, uint32_t count) noexcept:
        """Begin a batch. The worker must have none."""
        self.read_to = 0
        store_release(&self.head.written, 0)
        store_release(&self.head.progress, <uint64_t>count << 32)

    cdef uint32_t started(self) noexcept:
        return <uint32_t>load_acquire(&self.head.progress)

    cdef uint32_t recall(self, uint32_t keep) noexcept:
        """Forbid all tasks but the first `keep` and those started. Returns how many that leaves."""
        cdef uint64_t word
        cdef uint32_t started, limit
        while True:
            word = load_acquire(&self.head.progress)
            started = <uint32_t>word
            limit = min(<uint32_t>(word >> 32), max(keep, started))
            if replace(&self.head.progress, word, <uint64_t>limit << 32 | started):
                return limit

    cdef tuple read(self):
        """The records that are new since the last time, and their count. None if there are none."""
        cdef uint64_t written = load_acquire(&self.head.written), earlier = self.read_to
        cdef uint32_t start = <uint32_t>earlier, end = <uint32_t>written
        if end <= start or end > self.capacity:
            return None
        self.read_to = written
        records = PyBytes_FromStringAndSize(self.records + start, end - start)
        return records, (written >> 32) - (earlier >> 32)

    cdef bint claim(self) noexcept:
        """Take the next task, unless there is none or it has been recalled."""
        cdef uint64_t word
        while True:
            word = load_acquire(&self.head.progress)
            if <uint32_t>word >= word >> 32:
                return False
            if replace(&self.head.progress, word, word + 1):
                return True

    cdef bint append(self, object result) except -1:
        """For None, an int, a float, or a captured value's bytes. False if it does not fit."""
        cdef uint64_t written = load_acquire(&self.head.written)
        cdef size_t at = <uint32_t>written, size = 8
        cdef int kind, overflow = 0
        cdef long long whole
        cdef double real
        cdef const void* content = &whole
        if result is None:
            kind, size = NONE, 0
        elif type(result) is int:
            kind, whole = INT, PyLong_AsLongLongAndOverflow(result, &overflow)
        elif type(result) is float:
            kind, real, content = FLOAT, result, &real
        else:
            size, content = len(<bytes?>result), PyBytes_AS_STRING(result)
            kind = size
        if overflow or at + sizeof(kind) + size > self.capacity:
            return False
        memcpy(self.records + at, &kind, sizeof(kind))
        memcpy(self.records + at + sizeof(kind), content, size)
        store_release(&self.head.written, written + (<uint64_t>1 << 32) + sizeof(kind) + size)
        return True


cdef object next_result(bytes records, Py_ssize_t* offset, Packer packer):
    """Load the record at the offset, which moves on even if that fails."""
    cdef const char* content = PyBytes_AS_STRING(records) + offset[0] + sizeof(int)
    cdef Py_ssize_t left = len(records) - offset[0] - <Py_ssize_t>sizeof(int)
    cdef int kind = NONE
    cdef long long whole
    cdef double real
    if left >= 0:
        memcpy(&kind, content - sizeof(int), sizeof(int))
    cdef Py_ssize_t size = 0 if kind == NONE else 8 if kind < 0 else kind
    if size > left:
        raise RuntimeError("A worker process has overwritten its journal.")
    offset[0] += sizeof(int) + size
    if kind == INT:
        memcpy(&whole, content, 8)
        return whole
    if kind == FLOAT:
        memcpy(&real, content, 8)
        return real
    return None if kind == NONE else packer.restore(PyBytes_FromStringAndSize(content, size))
