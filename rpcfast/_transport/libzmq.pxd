cdef enum:
    DONTWAIT = 1
    SNDMORE = 2

cdef struct zmq_msg:
    long long opaque[8]

cdef struct Functions:
    int (*msg_init)(zmq_msg*) noexcept nogil
    int (*msg_init_size)(zmq_msg*, size_t) noexcept nogil
    int (*msg_move)(zmq_msg*, zmq_msg*) noexcept nogil
    int (*msg_copy)(zmq_msg*, zmq_msg*) noexcept nogil
    int (*msg_close)(zmq_msg*) noexcept nogil
    void* (*msg_data)(zmq_msg*) noexcept nogil
    size_t (*msg_size)(zmq_msg*) noexcept nogil
    int (*msg_more)(zmq_msg*) noexcept nogil
    int (*msg_send)(zmq_msg*, void*, int) noexcept nogil
    int (*msg_recv)(zmq_msg*, void*, int) noexcept nogil
    int (*send)(void*, const void*, size_t, int) noexcept nogil
    int (*setsockopt)(void*, int, const void*, size_t) noexcept nogil
    int (*connect)(void*, const char*) noexcept nogil
    int (*disconnect)(void*, const char*) noexcept nogil

cdef Functions zmq

cdef void* handle_of(object socket) except NULL
cdef int send_bytes(void* socket, const void* data, size_t size, int flags) noexcept nogil
cdef int send_message(void* socket, zmq_msg* message) noexcept nogil
cdef int receive(void* socket, zmq_msg* message, int flags) noexcept nogil
