cdef enum:
    PLAIN_ITEMS = 256
    PLAIN_LENGTH = 16384

cdef bytes to_marshal(object value)
cdef object from_marshal(object part)
cdef int spend_on(object value, int budget, dict reducers, list others) except -2
cdef object substitute(object value, list stand_ins)
cdef tuple describe(object reduction, list parts)
cdef object rebuild(tuple description, list parts)
