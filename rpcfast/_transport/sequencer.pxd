from libc.stdint cimport uint32_t, uint64_t

from rpcfast._transport.channel cimport Channel
from rpcfast._transport.libzmq cimport zmq_msg
from rpcfast._transport.reader cimport Reader, Recipient
from rpcfast._transport.shared_memory.segments cimport Region, Segment
from rpcfast._wire.frames cimport Header
from rpcfast._wire.ring cimport Doorbell, Ring
from rpcfast._wire.session cimport Session

# A frame that is being written.
cdef struct Draft:
    Header* header
    size_t size
    bint in_ring
    zmq_msg message


cdef class Sequencer(Recipient):
    cdef readonly Channel channel
    cdef readonly Session session
    cdef readonly Session sealed_session
    cdef Reader reader
    cdef readonly object closed_because
    cdef bint is_faulty
    cdef readonly uint64_t sent_bytes
    cdef readonly uint64_t received_bytes
    cdef readonly uint64_t ring_frames
    cdef size_t unacknowledged_bytes
    cdef uint64_t refused_epoch
    cdef uint64_t offer_ring_at
    cdef Segment ring_memory
    cdef Ring incoming_ring
    cdef int incoming_slot
    cdef Ring outgoing_ring
    cdef Doorbell doorbell
    cdef Region wake_pipe
    cdef int outgoing_slot

    cdef char* begin(self, Draft* draft, const Header* header, size_t size,
                     bint may_use_ring) except NULL
    cdef uint64_t commit(self, Draft* draft, double time) except? 0
    cdef int send_bytes(self, int kind, uint64_t subject, const void* data, size_t size) except -1
    cdef int signal(self, int kind, uint64_t subject) except -1
    cdef int send_unnumbered(self, int kind) except -1
    cdef int fault(self, str reason) except -1
    cdef int hang_up(self, object reason) except -1
    cdef int deliver(self, const Header* header, const char* data, size_t size) except -1
    cdef int acknowledged(self) except -1
    cdef bytes ask_to_reconnect(self, uint32_t epoch)
