cimport cython
from libc.stdint cimport uint32_t, uint64_t

from rpcfast._transport.channel cimport Channel
from rpcfast._transport.message cimport Transfer
from rpcfast._transport.reader cimport Recipient
from rpcfast._transport.sequencer cimport Sequencer


@cython.final
cdef class ChunkSender:
    cdef Sequencer link
    cdef list transfers
    cdef bint is_at_work
    cdef bint wants_sealing
    cdef Channel sealed_channel
    cdef object cipher

    cdef int add(self, Transfer transfer) except -1
    cdef int send(self) except -1
    cdef int abort(self, Transfer transfer) except -1


cdef class ChunkSink(Sequencer):
    cdef list early_chunks
    cdef Transfer incoming_transfer(self, uint64_t transfer_id)
    cdef int take_chunk(self, uint64_t transfer_id, const char* data, size_t size) except -1
    cdef int take_early_chunks(self) except -1


@cython.final
cdef class Unsealer(Recipient):
    cdef ChunkSink link
    cdef object cipher
    cdef uint64_t refused_epoch
