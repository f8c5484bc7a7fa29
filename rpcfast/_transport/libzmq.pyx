"""C entry points of the libzmq that pyzmq has loaded, and what needs nothing but them.

They need no headers to build, cost no Python call, and do not check signals, so Ctrl-C cannot
fall between the frames of one message.
"""

from libc.errno cimport EINTR, errno
from libc.string cimport memcmp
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


def receive_all(socket):
    """The frames that are waiting. pyzmq would let go of the GIL for each, and on a crowded host
    getting it back costs far more than the frame."""
    cdef void* handle = handle_of(socket)
    cdef zmq_msg frame
    cdef list frames = []
    zmq.msg_init(&frame)
    try:
        while receive(handle, &frame, DONTWAIT) == 0:
            frames.append((<char*>zmq.msg_data(&frame))[:zmq.msg_size(&frame)])
    finally:
        zmq.msg_close(&frame)
    return frames


# Authentication requests (ZAP, RFC 27) are answered without the GIL, so that a worker that is busy
# in C code still accepts connections.

cdef enum:
    # The frames of a request that matter here. CURVE's key, or PLAIN's password, comes last.
    REQUEST_ID = 1
    MECHANISM = 5
    FIRST_CREDENTIAL = 6
    FRAMES = 8
    KEY_SIZE = 32


cdef bint holds(zmq_msg* frame, const char* expected) noexcept nogil:
    if zmq.msg_size(frame) != KEY_SIZE:
        return False
    cdef const char* given = <const char*>zmq.msg_data(frame)
    cdef char difference = 0
    cdef int i
    for i in range(KEY_SIZE):
        difference |= given[i] ^ expected[i]
    return difference == 0


cdef bint admits(zmq_msg* frames, int count, const char* keys, const char* password) noexcept nogil:
    if count <= FIRST_CREDENTIAL or zmq.msg_size(&frames[MECHANISM]) != 5:
        return False
    cdef void* mechanism = zmq.msg_data(&frames[MECHANISM])
    if memcmp(mechanism, b"CURVE", 5) == 0:
        return holds(&frames[count - 1], keys) or holds(&frames[count - 1], keys + KEY_SIZE)
    return memcmp(mechanism, b"PLAIN", 5) == 0 and holds(&frames[count - 1], password)


cdef bint answer_one(void* socket, zmq_msg* frames, const char* keys, const char* password
                     ) noexcept nogil:
    cdef int count = 0
    while count == 0 or zmq.msg_more(&frames[count - 1]):
        count = min(count + 1, <int>FRAMES)
        if receive(socket, &frames[count - 1], 0) < 0:
            return False
    cdef zmq_msg* request = &frames[REQUEST_ID]
    send_bytes(socket, b"1.0", 3, SNDMORE)
    send_bytes(socket, zmq.msg_data(request), zmq.msg_size(request), SNDMORE)
    if admits(frames, count, keys, password):
        send_bytes(socket, b"200", 3, SNDMORE)
    else:
        send_bytes(socket, b"400", 3, SNDMORE)
    send_bytes(socket, b"", 0, SNDMORE)
    send_bytes(socket, b"", 0, SNDMORE)
    send_bytes(socket, b"", 0, 0)
    return True


def serve_authentication(socket, bytes client_keys, bytes password):
    """Serve a bound REP socket until its context ends, then close it. It admits two CURVE keys."""
    if len(client_keys) != 2 * KEY_SIZE or len(password) != KEY_SIZE:
        raise ValueError("Each key, and the password, must be 32 bytes")
    cdef void* handle = handle_of(socket)
    cdef const char* key_bytes = client_keys
    cdef const char* password_bytes = password
    cdef zmq_msg frames[FRAMES]
    cdef int i
    with nogil:
        for i in range(FRAMES):
            zmq.msg_init(&frames[i])
        while answer_one(handle, frames, key_bytes, password_bytes):
            pass
        for i in range(FRAMES):
            zmq.msg_close(&frames[i])
    socket.close(0)
