cdef enum:
    # The forms of a body
    AS_PLAIN, AS_OUTLINE, AS_PICKLE

cdef enum:
    PER_PEER = 0  # the key of attachments that belong to no plugin


cdef class Serializer:
    cdef object find_reducer
    cdef dict reducers
    cdef list spare

    cdef object reducer_for(self, object cls)


cdef class Captured:
    cdef list parts
    cdef int form
    cdef readonly size_t size
    cdef readonly dict attachments
    cdef bint has_arrived  # so that what differs by peer has been worked out
    cdef tuple uses
    cdef readonly object catalog
    cdef object kept
    cdef object flatten


cdef class Body:
    cdef Serializer serializer
    cdef list parts
    cdef dict reduced

    cdef int serialize(self, object value) except -1
    cdef bint add_outline(self, object value) except -1
    cdef int add_pickle(self, object value) except -1
    cdef int add_pickle_with(self, object value, object persistent_id, dict memo) except -1
    cdef object reduce_code(self, object value)
    cdef object reduce_class_plainly(self, object cls)
    cdef object reduce_captured(self, Captured captured)


cdef class Load:
    cdef dict attachments

    cdef object run(self, list parts, int form)
    cdef tuple run_with(self, list parts, object persistent_load)


cpdef bint is_wrapper(object value) except -1
cdef int form_of_any(object part) noexcept
cdef list copy_parts(list parts)
cdef Load load_in_progress()
cdef tuple attachment_reduction(object key, Py_ssize_t index)
