"""A round trip over ZeroMQ with nothing else: no Python, no pickle, no sleeping."""

from rpcfast._runtime.clock cimport now
from rpcfast._transport.libzmq cimport DONTWAIT, handle_of, receive, send_bytes, zmq, zmq_msg


cdef extern from "<sched.h>":
    int sched_yield()


cdef void poll_for_one(void* socket) noexcept:
    cdef zmq_msg frame
    zmq.msg_init(&frame)
    while receive(socket, &frame, DONTWAIT) < 0:
        sched_yield()
    zmq.msg_close(&frame)


def answer(socket, int count):
    cdef void* handle = handle_of(socket)
    for _ in range(count):
        poll_for_one(handle)
        send_bytes(handle, b"pong", 4, 0)


def ask(socket, int count):
    cdef void* handle = handle_of(socket)
    cdef double start
    seconds = []
    for _ in range(count):
        start = now()
        send_bytes(handle, b"ping", 4, 0)
        poll_for_one(handle)
        seconds.append(now() - start)
    return seconds
