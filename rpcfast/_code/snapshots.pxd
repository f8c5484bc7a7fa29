from cpython.object cimport PyObject


cdef struct Check:
    int kind
    void* subject
    PyObject* key
    PyObject* expected
    Py_ssize_t size


cdef class Snapshot:
    cdef Check* checks
    cdef Py_ssize_t count
    cdef Py_ssize_t capacity
    cdef list kept
    cdef PyObject* expired
    cdef public bint is_partial
    cdef readonly Py_ssize_t weight

    cdef int add(self, int kind, void* subject, PyObject* key, PyObject* expected,
                 Py_ssize_t size) except -1
    cdef int add_field(self, object owner, PyObject** field) except -1
    cpdef bint holds(self) except -1
