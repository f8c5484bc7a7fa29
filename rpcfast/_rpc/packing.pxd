from rpcfast._serialize.pickling cimport Body, Serializer
from rpcfast._transport.message cimport Message
from rpcfast._rpc.peer cimport Peer


cdef class FunctionName:
    cdef readonly str label
    cdef readonly str module  # empty if something else supplies the function
    cdef list path
    cdef object version  # of a definition of __main__
    cdef bint imported


cdef class Packer(Serializer):
    cdef dict plugins
    cdef object notify
    cdef size_t max_bytes
    cdef Payload last_short
    cdef str last_label
    cdef bytes last_target
    cdef readonly set host_mapped_callees  # the names for which our device map names the CPU
    cdef set host_mapping_callers  # and those of workers whose map for us does

    cdef Payload pack(self, Peer peer, object value, bint is_reply)
    cdef list pack_for_all(self, list peers, object value)
    cdef bytes target_of(self, Peer peer, object function)
    cdef bytes target_for_label(self, str label)
    cdef object resolve(self, Peer peer, FunctionName name)
    cdef object unpack(self, Peer peer, Message message, dict meta)
    cdef dict adopt(self, Peer peer, dict meta)


cdef class Payload(Body):
    cdef readonly Peer peer
    cdef readonly list peers  # None unless it is packed for several at once
    cdef readonly bint is_reply
    cdef readonly bint maps_host
    cdef int flags
    cdef size_t size
    cdef dict attachments
    cdef dict meta

    cdef int fill(self, object value) except -1
    cdef int address(self) except -1
    cdef int put_meta(self, int key, object data) except -1
    cdef bytes meta_bytes(self)
    cdef int confirm(self) except -1


cdef dict meta_of(Message message)
