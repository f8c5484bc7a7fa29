"""Sums and percentiles per name, in memory that does not grow with the number of events.

A set of counters keeps its first durations as they are, so small counts have exact percentiles. Once they
would outgrow a histogram it becomes one, with 16 cells to each doubling: within about 3%.
"""

cimport cython
from cpython.mem cimport PyMem_Calloc, PyMem_Free, PyMem_Realloc
from libc.math cimport ceil
from libc.string cimport memcpy

from rpcfast.profiler._buffer cimport (
    Buffer,
    CallFacts,
    D_CALL,
    D_ERROR,
    D_FLOPS,
    D_MEMORY,
    D_PAUSED_NS,
    D_SELF_MEMORY,
    Event,
    breakdown_of,
)


cdef extern from *:
    int leading_zeros "__builtin_clzll"(unsigned long long value)

cdef enum:
    CELLS = 768  # reaches 26 days

OTHER_NAMES = "(other names)"


cdef inline Py_ssize_t cell_of(int64_t duration) noexcept:
    if duration < 32:
        return max(0, duration)
    cdef int shift = 59 - leading_zeros(duration)
    return min(CELLS - 1, shift * 16 + (duration >> shift))


cdef int64_t middle_of(Py_ssize_t cell) noexcept:
    if cell < 32:
        return cell
    cdef int shift = cell // 16 - 1
    return (<int64_t>(cell % 16 + 16) << shift) + (<int64_t>1 << shift) // 2


@cython.final
cdef class Counters:
    def __dealloc__(self):
        PyMem_Free(self.cells)

    cdef int add(self, int64_t span, int64_t self_ns, tuple detail) except -1:
        if detail is not None:
            span -= <int64_t>detail[D_PAUSED_NS]
            add_detail(self, span, detail)
        if self.count == self.room and self.count <= CELLS:
            grow(self)
        if self.count < CELLS:
            self.cells[self.count] = span
        else:
            self.cells[cell_of(span)] += 1
        self.least = span if self.count == 0 else min(self.least, span)
        self.most = max(self.most, span)
        self.count += 1
        self.total_ns += span
        self.self_ns += self_ns
        return 0

    def read(self):
        """(sums, spread): what grows with the count, and (least, p50, p99, most) in ns."""
        sums = (
            self.count, self.total_ns, self.self_ns, self.flops, self.memory, self.self_memory,
            self.errors, self.parts.serializing, self.parts.in_transit, self.parts.queued,
            self.parts.running, self.request_bytes, self.reply_bytes,
        )
        return sums, (self.least, percentile(self, 0.5), percentile(self, 0.99), self.most)


cdef int grow(Counters counters) except -1:
    cdef int64_t* cells
    cdef Py_ssize_t index, room = min(CELLS, counters.room * 4 + 2)
    if counters.count < CELLS:
        cells = <int64_t*>PyMem_Realloc(counters.cells, room * sizeof(int64_t))
    else:
        cells = <int64_t*>PyMem_Calloc(CELLS, sizeof(int64_t))
    if cells == NULL:
        raise MemoryError()
    if counters.count == CELLS:
        for index in range(CELLS):
            cells[cell_of(counters.cells[index])] += 1
        PyMem_Free(counters.cells)
    counters.cells, counters.room = cells, room
    return 0


cdef int64_t percentile(Counters counters, double fraction) except? -1:
    cdef list exact = []
    cdef int64_t left = <int64_t>ceil(counters.count * fraction)
    cdef Py_ssize_t index
    if counters.count <= CELLS:
        for index in range(counters.count):
            exact.append(counters.cells[index])
        exact.sort()
        return exact[left - 1] if exact else 0
    for index in range(CELLS):
        left -= counters.cells[index]
        if left <= 0:
            break
    return min(counters.most, max(counters.least, middle_of(index)))


cdef int add_detail(Counters counters, int64_t total, tuple detail) except -1:
    cdef CallFacts call
    cdef Breakdown parts
    counters.flops += <double>detail[D_FLOPS]
    counters.memory += <int64_t>detail[D_MEMORY]
    counters.self_memory += <int64_t>detail[D_SELF_MEMORY]
    counters.errors += detail[D_ERROR] is not None
    if detail[D_CALL] is not None:
        memcpy(&call, <char*><bytes>detail[D_CALL], sizeof(CallFacts))
        parts = breakdown_of(&call, total)
        counters.parts.serializing += parts.serializing
        counters.parts.in_transit += parts.in_transit
        counters.parts.queued += parts.queued
        counters.parts.running += parts.running
        counters.request_bytes += call.request_bytes
        counters.reply_bytes += call.reply_bytes
    return 0


@cython.final
cdef class Totals:
    """Tallies by key. Keys past `limit` share one counters, if there is a limit."""

    def __cinit__(self, Py_ssize_t limit=0):
        self.counters_by_key = {}
        self.limit = limit

    cdef Counters counters_for(self, key, node, bint is_remote):
        cdef Counters counters = <Counters>self.counters_by_key.get(key)
        if counters is None:
            if self.limit and len(self.counters_by_key) >= self.limit:
                key = OTHER_NAMES
            counters = Counters.__new__(Counters)
            counters.node, counters.is_remote = node, is_remote
            counters = <Counters>self.counters_by_key.setdefault(key, counters)
        if counters.node != node:
            counters.node = -1
        return counters

    def add_buffer(self, Buffer buffer not None, key_of, bint by_detail, node, bint is_remote):
        """Add each event under `key_of(label, detail)`. The detail is None unless `by_detail`."""
        cdef list known = [None] * len(buffer.labels)
        cdef Py_ssize_t index
        cdef Event event
        cdef Counters counters
        for index in range(buffer.size):
            event = buffer.events[index]
            detail = buffer.details[event.detail]
            if by_detail and detail is not None:
                counters = self.counters_for(key_of(buffer.labels[event.label], detail), node, is_remote)
            else:
                counters = <Counters>known[event.label]
                if counters is None:
                    counters = self.counters_for(key_of(buffer.labels[event.label], None), node, is_remote)
                    known[event.label] = counters
            counters.add(event.end - event.start, event.self_ns, detail)
