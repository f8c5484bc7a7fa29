from rpcfast._code.references cimport CodeReference, Receivers, Uses
from rpcfast._serialize.pickling cimport Body, Captured, Serializer
from rpcfast._transport.message cimport Message
from rpcfast._rpc.peer cimport Peer
from rpcfast._rpc.plugins cimport CallInfo
from rpcfast._rpc.unpacking cimport FunctionName


cdef class Packer(Serializer):
    cdef dict plugins
    cdef readonly size_t max_bytes
    cdef public object exchanges
    cdef public Receivers any_receivers
    cdef Payload last_short
    cdef str last_label
    cdef bytes last_target
    cdef readonly set host_mapped_callees  # the names for which our device map names the CPU
    cdef set host_mapping_callers  # and those of workers whose map for us does

    cdef Payload pack(self, Peer peer, object value, bint is_reply)
    cdef Payload pack_request(self, Peer peer, function, tuple args, dict kwargs, str label)
    cdef list pack_for_all(self, list peers, function, tuple args, dict kwargs)
    cdef object unpack(self, Peer peer, Message message, dict meta)
    cdef object resolve(self, CallInfo info, FunctionName name)
    cdef dict adopt(self, Peer peer, dict meta)
    cpdef object capture(self, object value, bint lasting=*)
    cpdef object restore(self, object captured, bint consume=*)


cdef class Payload(Body):
    cdef readonly Peer peer
    cdef readonly list peers  # None unless it is packed for several at once
    cdef readonly bint is_reply
    cdef readonly bint maps_host
    cdef readonly bint is_global  # it is the value of a name, for the mirror
    cdef readonly bint takes_no_gradients
    cdef bytes target
    cdef int flags
    cdef size_t size
    cdef dict attachments
    cdef dict meta
    cdef Receivers receivers
    cdef long long stamp
    cdef list uses
    cdef list references
    cdef bint needs_catalog
    cdef object code_reducer

    cdef int fill(self, object value) except -1
    cdef int use(self, CodeReference reference) except -1
    cdef int address(self) except -1
    cdef int put_meta(self, int key, object data) except -1
    cdef bytes meta_bytes(self)
    cdef int confirm(self) except -1


cdef dict meta_of(Message message)
