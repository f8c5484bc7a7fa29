cdef enum:
    PLAIN_LENGTH = 16384

cdef bytes to_marshal(object value)
cdef object from_marshal(object part)
cdef bytes to_hollow(object value, dict reducers, list others)
cdef object from_hollow(list parts)
cdef tuple describe(object reduction, list parts)
