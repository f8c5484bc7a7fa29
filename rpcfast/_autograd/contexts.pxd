from rpcfast._rpc.caller cimport Caller
from rpcfast._rpc.peer cimport Peer


cdef class Context:
    cdef readonly object id
    cdef object creator
    cdef object own_uid
    cdef bint ended
    cdef set callers
    cdef set callees
    cdef long long clock  # numbers the tensors sent and received, in one series
    cdef dict sends
    cdef readonly dict passes  # this worker's part in each backward pass under way
    cdef set aborted  # passes, since their requests may still come
    cdef readonly dict gradients  # (leaf, gradient) by the leaf's id, as tensors hash slowly
    cdef object gradients_lock
    cdef readonly dict stepped  # by id, the parameters that other trainers have changed meanwhile
    cdef Py_ssize_t handlers  # of its calls, which are running here
    cdef long long answered  # how many have ended

    cdef long long tick(self) noexcept
    cpdef object clear(self)


cdef class Contexts:
    cdef object agent
    cdef Caller caller
    cdef Peer own
    cdef dict peers
    cdef readonly object lock
    cdef readonly dict open
    cdef long long last_id
    cdef object ended
    cdef dict outbox
    cdef bint flush_is_due

    cdef object new_id(self)
    cdef Context join(self, context_id, creator, Peer caller)
    cpdef Context end(self, context_id, str why=*)
    cdef int release_at(self, Peer peer, context_id) except -1
    cdef list releases_for(self, Peer peer)
    cdef int clear_later(self, list ended) except -1


cpdef Contexts current_contexts()
