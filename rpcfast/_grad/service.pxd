from rpcfast._grad.contexts cimport Context


cdef class Scope:
    cdef Context context
    cdef bint records_reply
