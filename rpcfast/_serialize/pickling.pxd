from rpcfast._serialize.snapshots cimport Snapshot


cdef enum:
    # The forms of a body
    AS_PLAIN, AS_OUTLINE, AS_PICKLE


cdef class Reference:
    cdef object target
    cdef Snapshot snapshot
    cdef bytes name  # as a request's target
    cdef object version  # None outside __main__
    cdef object offer
    cdef tuple reduction


cdef class Serializer:
    cdef object find_reducer
    cdef dict reducers
    cdef list spare

    cdef object reducer_for(self, object cls)


cdef class Body:
    cdef Serializer serializer
    cdef object known  # the versions that the receiver has; None if it must take names on trust
    cdef list all_known  # the same for each of several receivers
    cdef list parts
    cdef dict reduced

    cdef int serialize(self, object value) except -1
    cdef bint add_outline(self, object value) except -1
    cdef int add_pickle(self, object value) except -1
    cdef bint has_definition(self, object version) except -1
    cdef bint has_copy(self, object record) except -1


cdef class Load:
    cdef object known
    cdef dict attachments

    cdef int acknowledge(self, object version) except -1
    cdef object run(self, list parts, int form)


cdef int follow_changes() except -1
cdef Reference reference_to(object target)
cdef object own_match(object version)
cdef tuple attachment_reduction(object key, Py_ssize_t index)
