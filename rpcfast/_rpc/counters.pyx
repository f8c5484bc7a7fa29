"""Counts the calls that a worker has served, and their times, by function. The GIL guards it."""

cimport cython

from rpcfast._rpc.tuning cimport COUNTED_FUNCTIONS, LONGEST_LABEL

# The upper bound of each bucket. One more, the last, counts what took longer.
BUCKET_SECONDS = 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 60.0

cdef double[BUCKETS] bounds = BUCKET_SECONDS


@cython.final
cdef class FunctionCounter:
    cdef void count(self, double seconds, bint failed) noexcept:
        cdef int bucket = 0
        while bucket < BUCKETS and seconds > bounds[bucket]:
            bucket += 1
        self.buckets[bucket] += 1
        self.served += 1
        self.failed += failed
        self.seconds += seconds


@cython.final
cdef class Counters:
    def __cinit__(self):
        self.by_label = {}

    cdef FunctionCounter of(self, str label):
        label = label[:LONGEST_LABEL]
        counter = self.by_label.get(label)
        if counter is not None:
            return counter
        if len(self.by_label) >= COUNTED_FUNCTIONS:
            label = "(other)"
        return self.by_label.setdefault(label, FunctionCounter.__new__(FunctionCounter))

    cdef dict read(self):
        cdef FunctionCounter counter
        return {
            label: (counter.served, counter.failed, counter.seconds, counter.buckets)
            for label, counter in list(self.by_label.items())
        }
