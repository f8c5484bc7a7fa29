from rpcfast._rpc.packing cimport Packer, Payload
from rpcfast._rpc.plugins cimport CallInfo


cdef int conclude(CallInfo info) except -1
cdef Payload pack_outcome(Packer packer, CallInfo info)
cdef int send_reply(Packer packer, CallInfo info, Payload payload,
                    unsigned long long released) except -1
cdef int tell_replied(CallInfo info) except -1
