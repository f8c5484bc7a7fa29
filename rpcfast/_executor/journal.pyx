"""Shared memory in which a worker process notes its way through a batch, for its Executor.

It outlives the process. So after a death the Executor knows which task was running, and has the
results of those before it. One word holds how many tasks have started and how many may: the worker
claims each task, and the Executor recalls tasks, by compare-and-swap on it, so only one of them can
have a task. Results follow, each after its size. The worker's task thread alone appends them, and
the Executor's manager thread alone opens and reads; any thread may recall.
"""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy

from rpcfast._wire.atomics cimport load_acquire, replace, store_release

import mmap

ctypedef struct Head:
    uint64_t progress  # how many tasks may start, in the high half; how many have, in the low
    uint64_t written  # bytes of whole results


@cython.final
cdef class Journal:
    cdef unsigned char[::1] memory
    cdef Head* head
    cdef char* results
    cdef uint64_t capacity
    cdef uint64_t read_to

    def __cinit__(self, int descriptor):
        self.memory = mmap.mmap(descriptor, 0)
        self.head = <Head*>&self.memory[0]
        self.results = <char*>&self.memory[sizeof(Head)]
        self.capacity = self.memory.shape[0] - sizeof(Head)

    def open(self, uint32_t count):
        """Begin a batch. The worker must have none."""
        self.read_to = 0
        store_release(&self.head.written, 0)
        store_release(&self.head.progress, <uint64_t>count << 32)

    def started(self):
        return <uint32_t>load_acquire(&self.head.progress)

    def recall(self, uint32_t keep):
        """Forbid all tasks but the first `keep` and those started. Returns how many that leaves."""
        cdef uint64_t word
        cdef uint32_t started, limit
        while True:
            word = load_acquire(&self.head.progress)
            started = <uint32_t>word
            limit = min(<uint32_t>(word >> 32), max(keep, started))
            if replace(&self.head.progress, word, <uint64_t>limit << 32 | started):
                return limit

    def read(self):
        """The results that have been appended since the last time."""
        cdef uint64_t written = min(load_acquire(&self.head.written), self.capacity)
        cdef uint32_t size
        cdef list found = []
        while self.read_to < written:
            memcpy(&size, self.results + self.read_to, sizeof(size))
            self.read_to += sizeof(size) + size
            if self.read_to > written:
                raise RuntimeError("A worker process has overwritten its journal.")
            found.append(PyBytes_FromStringAndSize(self.results + self.read_to - size, size))
        return found

    def claim(self):
        """Take the next task, unless there is none or it has been recalled."""
        cdef uint64_t word
        while True:
            word = load_acquire(&self.head.progress)
            if <uint32_t>word >= word >> 32:
                return False
            if replace(&self.head.progress, word, word + 1):
                return True

    def append(self, bytes result not None):
        """False if there is no room."""
        cdef uint64_t at = load_acquire(&self.head.written)
        cdef uint32_t size = len(result)
        if at + sizeof(size) + len(result) > self.capacity:
            return False
        memcpy(self.results + at, &size, sizeof(size))
        memcpy(self.results + at + sizeof(size), <char*>result, size)
        store_release(&self.head.written, at + sizeof(size) + size)
        return True
