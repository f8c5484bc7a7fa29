cdef enum:
    BUCKETS = 14


cdef class FunctionCounter:
    cdef unsigned long long served
    cdef unsigned long long failed
    cdef double seconds
    cdef unsigned long long buckets[BUCKETS + 1]

    cdef void count(self, double seconds, bint failed) noexcept


cdef class Counters:
    cdef dict by_label

    cdef FunctionCounter of(self, str label)
    cdef dict read(self)
