"""C entry points of the libzmq that pyzmq has loaded.

They need no headers to build, cost no Python call, and do not check signals, so Ctrl-C cannot
fall between the frames of one message.
"""

from libc.errno cimport EINTR, errno
from posix.dlfcn cimport RTLD_NOW, dlopen, dlsym

import os

from zmq.backend.cython import _zmq as backend


cdef extern from "<dlfcn.h>":
    int RTLD_NOLOAD

cdef void* library = dlopen(os.fsencode(backend.__file__), RTLD_NOW | RTLD_NOLOAD)


cdef int find(void* slot, bytes name) except -1:
    cdef void* function = NULL if library == NULL else dlsym(library, name)
    if function == NULL:
        raise ImportError(f"{name.decode()} was not found through {backend.__file__}")
    (<void**>slot)[0] = function
    return 0


find(&zmq.msg_init, b"zmq_msg_init")
find(&zmq.msg_init_size, b"zmq_msg_init_size")
find(&zmq.msg_move, b"zmq_msg_move")
find(&zmq.msg_copy, b"zmq_msg_copy")
find(&zmq.msg_close, b"zmq_msg_close")
find(&zmq.msg_data, b"zmq_msg_data")
find(&zmq.msg_size, b"zmq_msg_size")
find(&zmq.msg_more, b"zmq_msg_more")
find(&zmq.msg_send, b"zmq_msg_send")
find(&zmq.msg_recv, b"zmq_msg_recv")
find(&zmq.send, b"zmq_send")
find(&zmq.setsockopt, b"zmq_setsockopt")
find(&zmq.connect, b"zmq_connect")
find(&zmq.disconnect, b"zmq_disconnect")


cdef void* handle_of(object socket) except NULL:
    """The C socket of a pyzmq Socket, valid until that is closed."""
    return <void*><size_t>socket.underlying


cdef int send_bytes(void* socket, const void* data, size_t size, int flags) noexcept nogil:
    while zmq.send(socket, data, size, flags | DONTWAIT) < 0:
        if errno != EINTR:
            return -1
    return 0


cdef int send_message(void* socket, zmq_msg* message) noexcept nogil:
    while zmq.msg_send(message, socket, DONTWAIT) < 0:
        if errno != EINTR:
            return -1
    return 0


cdef int receive(void* socket, zmq_msg* message, int flags) noexcept nogil:
    while zmq.msg_recv(message, socket, flags) < 0:
        if errno != EINTR:
            return -1
    return 0
