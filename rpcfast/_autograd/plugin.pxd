from rpcfast._autograd.contexts cimport Context


cdef class Scope:
    cdef Context context
    cdef bint records_reply
