from libc.stdint cimport uint64_t

from rpcfast._wire.frames cimport Header
from rpcfast._transport.libzmq cimport zmq_msg
from rpcfast._transport.mailbox cimport Mailbox


cdef class Outlet:
    cdef object socket
    cdef void* handle
    cdef Mailbox mailbox
    cdef object on_fault
    cdef uint64_t routes


cdef class Channel:
    cdef Outlet outlet
    cdef readonly bytes endpoint
    cdef list connections
    cdef bytes route
    cdef readonly bint connected
    cdef readonly object closed_because
    cdef bint faulted
    cdef uint64_t sequence
    cdef readonly uint64_t sent_bytes

    cpdef int connect(self) except -1
    cdef int fault(self, str reason) except -1
    cdef char* begin(self, zmq_msg* frame, Header* header, size_t size) except NULL
    cdef uint64_t commit(self, zmq_msg* frame) except? 0
    cdef int signal(self, int kind, uint64_t subject) except -1
    cdef int hang_up(self, object reason) except -1
