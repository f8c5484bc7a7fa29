cdef tuple dense_fields(tensor)
cdef object make_dense(memory, dtype_name, tuple shape, strides)
