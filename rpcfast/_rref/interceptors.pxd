from rpcfast._rpc.plugins cimport Interceptor


cpdef Interceptor asking(registry, pinned, tuple data)
