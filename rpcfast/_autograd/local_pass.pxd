from rpcfast._runtime.future cimport Future
from rpcfast._autograd.contexts cimport Context, Contexts
from rpcfast._autograd.edges cimport RemoteEdge
from rpcfast._autograd.leaf_gradients cimport LeafGradients
from rpcfast._rpc.peer cimport Peer


cdef class LocalPass:
    cdef Contexts contexts
    cdef readonly Context context
    cdef object id
    cdef readonly Peer leader
    cdef readonly LeafGradients leaf_gradients
    cdef readonly object nest  # leads a pass through a graph that is made during this one
    cdef object error
    cdef dict tokens  # of the Sends that the pass reaches
    cdef dict for_reply
    cdef double bound  # the `reply_bound` that the leader goes by
    cdef dict arrivals
    cdef list deliveries
    cdef set seen
    cdef set unshipped
    cdef bint has_custom_nodes
    cdef double oldest_send
    cdef unsigned long long floor  # above every Send that the pass can reach

    cdef int prepare(self, Contexts contexts, Context context, pass_id, Peer leader,
                     LeafGradients leaf_gradients) except -1
    cdef double reply_bound(self) noexcept
    cdef list mark(self, sends, list stack)
    cdef object reach_send(self, number)
    cdef int run(self, tuple roots, tuple gradients, retain_graph) except -1
    cdef Future call(self, Peer peer, function, tuple args, str label)
    cdef object await_call(self, Future call)
    cdef int ship_to(self, Peer peer, RemoteEdge remote_edge, gradient) except -1
    cdef Future arrival(self, number)
    cpdef object gradient_of(self, number)
    cpdef object check(self)
    cpdef object abort(self, error)


cdef LocalPass local_pass_for(tuple key)
