from rpcfast._rpc.packing cimport Packer


cpdef bytes current_folder()
cpdef object task_error(object error)
cdef object unpack_error(Packer packer, tuple packed, str worker)
cdef object with_cause(object error, object cause)
cdef bint is_definition(object function) except -1
