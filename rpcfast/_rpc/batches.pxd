from rpcfast._rpc.continuation cimport CalleeState, Continuation
from rpcfast._rpc.plugins cimport CallInfo


cdef Continuation batch_item(CalleeState callee, CallInfo info, object function, tuple args,
                             dict kwargs)
