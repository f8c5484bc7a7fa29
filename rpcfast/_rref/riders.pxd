from rpcfast._rpc.seams cimport Rider


cpdef Rider asking(registry, pinned, tuple data)
