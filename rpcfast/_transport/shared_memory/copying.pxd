cdef void copy(char* target, const char* source, size_t size) noexcept
cdef void keep_heap_warm() noexcept
cdef bint pause_collector() noexcept
cdef bint resume_collector() noexcept
