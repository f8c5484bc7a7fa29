from rpcfast._code.references cimport Uses
from rpcfast._serialize.pickling cimport Load
from rpcfast._rpc.peer cimport Peer
from rpcfast._rpc.plugins cimport CallInfo


cdef class FunctionName:
    cdef readonly str label
    cdef readonly str module  # empty if something else supplies the function
    cdef list path
    cdef object uses  # the number of a mirrored function's
    cdef object offer  # for a definition that a peer must have itself


cdef class Unpacking(Load):
    cdef object exchanges
    cdef Peer peer
    cdef CallInfo call
    cdef dict uses
    cdef object catalog  # of the user's modules, if they are not those of the call's peer

    cdef Uses find_uses(self, object number)


cdef int follow_imports() except -1
cdef Unpacking new_unpacking(object exchanges, Peer peer, CallInfo call)
cdef Uses uses_from(Peer peer, object number)
cdef object enter(object exchanges, Peer peer, CallInfo call, Uses uses, object catalog)
cdef int end_hold(CallInfo info) except -1
cdef int require(Peer peer, str module) except -1
cdef object own_definition(object exchanges, Peer peer, offer, bint is_called)
cdef object find_imported(str module, list path)
cdef object unflatten(object exchanges, bytes data)
