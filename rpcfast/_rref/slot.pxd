from rpcfast._runtime.future cimport Future


cdef class Slot:
    cdef readonly Future future
    cdef public bint is_claimed  # whether the request that creates the value has arrived
    cdef public str maker  # the name of the function that made the value
    cdef object turn
    cdef object queue
    cdef object __weakref__

    cpdef object settle(self, value, error)
    cdef bint is_serial(self) except -1
    cdef bint take_turn(self, visitor, request) except -1
    cdef object pass_turn(self, visitor)
    cdef int leave(self, visitor) except -1
