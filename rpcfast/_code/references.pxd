from rpcfast._code.snapshots cimport Snapshot


cdef class Uses:
    cdef object __weakref__
    cdef readonly object id
    cdef readonly object root
    cdef readonly tuple versions
    cdef readonly frozenset assigns
    cdef readonly tuple modules
    cdef public dict copies
    cdef public object value
    cdef public bint is_weak
    cdef public long long entered_at


cdef class CodeReference:
    cdef public object target
    cdef public Snapshot snapshot
    cdef public tuple costly
    cdef public Uses uses
    cdef public bytes name
    cdef public object reduction
    cdef public bint is_lasting
    cdef public bint is_left_to_pickle
    cdef public bint needs_catalog
    cdef public object captured

    cdef bint is_current(self, object codec, long long stamp) except -1


cdef class Receivers:
    cdef object __weakref__
    cdef readonly dict references
    cdef readonly object origin
    cdef readonly tuple manifests
    cdef readonly bint by_source


cdef class Hold:
    cdef readonly list uses
    cdef readonly object call
    cdef public object finished

    cpdef add(self, Uses uses)
    cdef int end(self) except -1


cdef Hold hold_for(object call)
cdef long long clock_now() noexcept
cdef object enter_quickly(Uses uses, Hold hold)
