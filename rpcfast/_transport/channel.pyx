"""Numbered frames to one peer, over the socket that all outgoing channels ref.

The GIL is that socket's mutex: no code between a message's two frames can release it. A channel
connects on first use and never again, because a reconnect can lose or repeat messages unseen.
"""

from libc.errno cimport errno
from libc.string cimport memcpy, memset

from rpcfast._transport.libzmq cimport (
    DONTWAIT,
    SNDMORE,
    handle_of,
    receive,
    send_bytes,
    send_message,
    zmq,
)

from zmq import CONNECT_ROUTING_ID, strerror


cdef class Outlet:
    """The outgoing ROUTER socket. `on_fault(channel, reason)` is posted to the mailbox."""

    def __init__(self, socket, Mailbox mailbox not None, on_fault):
        self.socket = socket
        self.handle = handle_of(socket)
        self.mailbox = mailbox
        self.on_fault = on_fault

    def read(self):
        """Return what peers have sent back. Reading also lets libzmq free closed connections."""
        cdef zmq_msg frame
        cdef int _i
        frames = []
        zmq.msg_init(&frame)
        for _i in range(1000):
            if self.handle == NULL or receive(self.handle, &frame, DONTWAIT) < 0:
                break
            if not zmq.msg_more(&frame):
                frames.append((<char*>zmq.msg_data(&frame))[:zmq.msg_size(&frame)])
        zmq.msg_close(&frame)
        return frames

    def detach(self):
        """Stop using the socket. Frames sent from now on are dropped."""
        self.handle = NULL


cdef int set_option(void* socket, int option, object value) except? -1:
    cdef int number
    if type(value) is bytes:
        return zmq.setsockopt(socket, option, <char*>value, len(<bytes>value))
    number = value
    return zmq.setsockopt(socket, option, &number, sizeof(number))


cdef class Channel:
    """`connections` holds socket options: for the data connection, then for an idle one."""

    def __init__(self, Outlet outlet not None, str endpoint, list connections):
        self.outlet = outlet
        self.endpoint = endpoint.encode()
        self.connections = []
        for options in connections:
            outlet.routes += 1
            route = b"%d" % outlet.routes
            self.route = self.route or route
            self.connections.append([*options, (int(CONNECT_ROUTING_ID), route)])

    cpdef int connect(self) except -1:
        cdef void* socket = self.outlet.handle
        cdef list options
        cdef tuple option
        cdef int status = 0
        if self.connected or self.closed_because is not None or socket == NULL:
            return 0
        self.connected = True
        for options in self.connections:
            for option in options:
                status = status or set_option(socket, option[0], option[1])
            status = status or zmq.connect(socket, self.endpoint)
        if status:
            status = errno
            self.fault(f"connecting to {self.endpoint.decode()} failed: {strerror(status)}")
        return 0

    cdef int fault(self, str reason) except -1:
        if not self.faulted and self.closed_because is None:
            self.faulted = True
            self.outlet.mailbox.post(self.outlet.on_fault, (self, reason))
        return 0

    cdef char* begin(self, zmq_msg* frame, Header* header, size_t size) except NULL:
        """Start a frame with `size` bytes after its header, and return where they go."""
        if not self.connected:
            self.connect()
        if zmq.msg_init_size(frame, sizeof(Header) + size) < 0:
            raise MemoryError()
        cdef char* data = <char*>zmq.msg_data(frame)
        memcpy(data, header, sizeof(Header))
        return data + sizeof(Header)

    cdef uint64_t commit(self, zmq_msg* frame) except? 0:
        """Send a frame and return its number. Loss shows as a fault, not as an error here."""
        cdef void* socket = self.outlet.handle
        self.sequence += 1
        cdef uint64_t sequence = self.sequence
        (<Header*>zmq.msg_data(frame)).sequence = sequence
        self.sent_bytes += zmq.msg_size(frame)
        if socket == NULL or self.closed_because is not None:
            zmq.msg_close(frame)
        elif (
            send_bytes(socket, <char*>self.route, len(self.route), SNDMORE) < 0
            or send_message(socket, frame) < 0
        ):
            zmq.msg_close(frame)
            self.fault("its connection closed")
        return sequence

    cdef int signal(self, int kind, uint64_t subject) except -1:
        """Send a frame that is only a header."""
        cdef zmq_msg frame
        cdef Header header
        memset(&header, 0, sizeof(Header))
        header.kind = kind
        header.id = subject
        self.begin(&frame, &header, 0)
        self.commit(&frame)
        return 0

    cdef int hang_up(self, object reason) except -1:
        self.closed_because = reason
        if self.connected and self.outlet.handle != NULL:
            # This fails only if the connection has gone by itself.
            zmq.disconnect(self.outlet.handle, self.endpoint)
        return 0
