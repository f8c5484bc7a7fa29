cdef enum:
    ALIGNMENT = 64
    # What a received part becomes.
    AS_BLOCK = 0
    AS_BYTES = 1
    AS_BYTEARRAY = 2


cdef class Block:
    cdef char* data
    cdef size_t size
    cdef size_t mapped
    cdef object owner


cdef Block allocate(size_t size)
cdef Block window(object owner, char* data, size_t size)
cpdef Block view_of(object exporter)
cdef object new_part(int form, size_t size)
cdef char* data_of(object part) noexcept
cdef size_t size_of(object part) noexcept
cdef int form_of(object part) noexcept
cdef void copy(char* target, const char* source, size_t size) noexcept
cdef void keep_heap_warm() noexcept
cdef bint pause_collector() noexcept
cdef bint resume_collector() noexcept
