cimport cython
from libc.stdint cimport uint32_t, uint64_t

from rpcfast._transport.libzmq cimport zmq_msg
from rpcfast._transport.mailbox cimport Mailbox
from rpcfast._wire.frames cimport Header
from rpcfast._wire.session cimport Session


@cython.final
cdef class OutSocket:
    cdef object socket
    cdef void* handle
    cdef int born_after  # this many forks
    cdef int linger
    cdef Mailbox mailbox
    cdef object on_connect
    cdef object on_fault
    cdef object on_notice
    cdef uint64_t routes
    cdef dict channels


cdef int forks  # between the first process and this one


cdef inline bint is_usable(OutSocket socket) noexcept:
    """A forked child frees what other threads held before Python can tell it to `detach`, and a
    frame that it sent then would take the place of its parent's next."""
    return socket.handle != NULL and socket.born_after == forks


@cython.final
cdef class Channel:
    cdef OutSocket socket
    cdef readonly Session session
    cdef readonly bytes endpoint
    cdef bytes sender
    cdef list connections
    cdef list routes
    cdef uint32_t epoch
    cdef bint is_local
    cdef readonly bint connected
    cdef readonly bint closed
    cdef readonly bint is_cut  # libzmq has refused a frame, so these connections have gone
    cdef public bint is_down  # as its reconnector sees it

    cpdef int connect(self) except -1
    cdef int disconnect(self) except -1
    cdef int send(self, zmq_msg* frame, uint64_t sequence, double time) except -1
    cdef int send_unnumbered(self, const Header* header, int connection) except -1
    cdef int transmit(self, zmq_msg* frame, int connection) except -1
