cdef class Proxy:
    cdef object call
    cdef object timeout


cdef Proxy proxy_of(call, timeout)
cpdef object method_of(call, name, timeout)
