cdef bytes to_marshal(object value)
cdef object from_marshal(object part)
cdef object from_short_at_once(object part)
cdef bint fits_an_outline(object value, dict reducers) except -1
cdef object outline_of(object value, list objects)
cdef tuple describe(object reduction, list parts)
cdef tuple describe_with_class(tuple reduction, tuple class_description)
cdef tuple describe_instance(object instance, tuple class_description)
cdef bytes marshal_outline(object outline, list descriptions)
cdef object from_outline(list parts)
cdef bint is_simple(object kind) noexcept
