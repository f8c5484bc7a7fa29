"""Frames to one peer through ZeroMQ, on connections that can be replaced.

All channels share one socket. The runtime lock is its mutex: no code between a message's two parts
can release it. libzmq's own reconnection is off, because it loses and repeats messages unseen. A
frame that cannot be sent is no error here: it is retained, and the channel's reconnector sees to
the rest.
"""

cimport cython
from libc.string cimport memcpy

from rpcfast._transport.libzmq cimport (
    DONTWAIT,
    SNDMORE,
    handle_of,
    receive,
    send_bytes,
    send_message,
    zmq,
)
from rpcfast._wire.frames cimport SENDER_BYTES, ConnectionId
from rpcfast._wire.session cimport Retained

from zmq import CONNECT_ROUTING_ID, LINGER, ROUTING_ID


cdef extern from "<pthread.h>":
    int pthread_atfork(void* before, void* in_parent, void (*in_child)() noexcept nogil)

cdef int routing_id_option = ROUTING_ID, route_option = CONNECT_ROUTING_ID, linger_option = LINGER


cdef void count_fork() noexcept nogil:
    global forks
    forks += 1


pthread_atfork(NULL, NULL, count_fork)


@cython.final
@cython.no_gc
cdef class Frame(Retained):
    cdef zmq_msg message

    def __cinit__(self):
        zmq.msg_init(&self.message)

    def __dealloc__(self):
        zmq.msg_close(&self.message)


@cython.final
cdef class OutSocket:
    """The outgoing ROUTER socket. These are posted to the mailbox:

    - `on_connect(channel)`, when a channel is first used;
    - `on_fault(link, reason)`, when a peer has broken the protocol;
    - `on_notice(link, data)`, for a LINK_NOTICE.
    """

    def __init__(self, socket, Mailbox mailbox not None, on_connect, on_fault, on_notice):
        self.socket = socket
        self.handle, self.born_after = handle_of(socket), forks
        self.linger = socket.getsockopt(LINGER)
        self.mailbox = mailbox
        self.on_connect, self.on_fault, self.on_notice = on_connect, on_fault, on_notice
        self.channels = {}

    def read(self):
        """(channel, frame) for what peers have sent back. This also frees closed connections."""
        cdef zmq_msg route, frame
        cdef int _i
        frames = []
        zmq.msg_init(&route)
        zmq.msg_init(&frame)
        for _i in range(10000):
            if self.handle == NULL or receive(self.handle, &route, DONTWAIT) < 0:
                break
            while receive(self.handle, &frame, DONTWAIT) == 0 and zmq.msg_more(&frame):
                pass
            channel = self.channels.get((<char*>zmq.msg_data(&route))[:zmq.msg_size(&route)])
            if channel is not None:
                frames.append((channel, (<char*>zmq.msg_data(&frame))[:zmq.msg_size(&frame)]))
        zmq.msg_close(&route)
        zmq.msg_close(&frame)
        return frames

    def detach(self):
        """Stop using the socket and the rings. Frames sent from now on are dropped."""
        self.handle = NULL


cdef int set_option(void* socket, int option, object value) except? -1:
    cdef int number
    if type(value) is bytes:
        return zmq.setsockopt(socket, option, <char*>value, len(<bytes>value))
    number = value
    return zmq.setsockopt(socket, option, &number, sizeof(number))


@cython.final
cdef class Channel:
    """`connections` holds the socket options of each: the first carries the data, and the last
    the probes and any heartbeats. `sender` is how the peer knows us."""

    def __init__(self, OutSocket socket not None, str endpoint, bytes sender, list connections,
                 Session session not None):
        if len(sender) != SENDER_BYTES:
            raise ValueError(f"A sender is named by {SENDER_BYTES} bytes, not {len(sender)}")
        self.socket, self.sender, self.connections = socket, sender, connections
        self.endpoint = endpoint.encode()
        self.is_local = endpoint.startswith("inproc:")
        self.session = session
        self.routes = []

    cpdef int connect(self) except -1:
        """Open the connections, unless that has been done."""
        if not self.connected and not self.closed:
            open_connections(self)
            self.connected = True
            if not self.is_local:
                self.socket.mailbox.post(self.socket.on_connect, (self,))
        return 0

    def set_connections(self, list connections not None, bint open_new):
        """They apply from the next `connect` or `reconnect`, or with `open_new` at once."""
        self.connections = connections
        if open_new and self.connected and not self.closed:
            open_connections(self)

    def reconnect(self):
        """Replace the connections, and send again all that is retained."""
        cdef Frame frame
        if self.closed:
            return
        if self.socket.handle != NULL:
            # Old connections that lingered and then failed would make libzmq end the new ones.
            set_option(self.socket.handle, linger_option, 0)
            self.disconnect()
            set_option(self.socket.handle, linger_option, self.socket.linger)
        self.epoch += 1
        self.is_cut = False
        open_connections(self)
        frame = <Frame>self.session.oldest
        while frame is not None:
            self.transmit(&frame.message, 0)
            frame = <Frame>frame.next

    cdef int disconnect(self) except -1:
        if self.routes and self.socket.handle != NULL:
            # This fails only if the connections have gone by themselves.
            zmq.disconnect(self.socket.handle, self.endpoint)
        while self.routes:
            del self.socket.channels[self.routes.pop()]
        return 0

    def close(self):
        self.closed = True
        self.disconnect()
        self.connections = []
        self.session.acknowledge(self.session.sent, 0)

    cdef int send(self, zmq_msg* frame, uint64_t sequence, double time) except -1:
        """Take a numbered frame over. See `Session.retain` for `time`."""
        cdef Frame retained = Frame.__new__(Frame)
        zmq.msg_move(&retained.message, frame)
        if not self.closed and not self.is_local:
            self.session.retain(retained, sequence, zmq.msg_size(&retained.message), time)
        return self.transmit(&retained.message, 0)

    cdef int send_unnumbered(self, const Header* header, int connection) except -1:
        cdef Frame frame = Frame.__new__(Frame)
        if zmq.msg_init_size(&frame.message, sizeof(Header)) < 0:
            zmq.msg_init(&frame.message)
            raise MemoryError()
        memcpy(zmq.msg_data(&frame.message), header, sizeof(Header))
        return self.transmit(&frame.message, connection)

    cdef int transmit(self, zmq_msg* frame, int connection) except -1:
        cdef zmq_msg shared
        if not is_usable(self.socket):
            return 0
        if not self.connected:
            self.connect()
        if not self.routes:
            return 0
        cdef bytes route = self.routes[connection]
        if send_bytes(self.socket.handle, <char*>route, len(route), SNDMORE) == 0:
            zmq.msg_init(&shared)
            zmq.msg_copy(&shared, frame)  # this counts a reference, and copies no bytes
            if send_message(self.socket.handle, &shared) < 0:
                zmq.msg_close(&shared)
        else:
            self.is_cut = True
        return 0


cdef int open_connections(Channel channel) except -1:
    """Nothing here can start the collector, and with it another thread that sends."""
    cdef void* socket = channel.socket.handle
    cdef ConnectionId name
    cdef Py_ssize_t index
    cdef tuple option
    cdef int status
    if socket == NULL:
        return 0
    memcpy(name.sender, <char*>channel.sender, SENDER_BYTES)
    for index in range(len(channel.routes), len(channel.connections)):
        name.epoch, name.index = channel.epoch, index
        channel.socket.routes += 1
        route = b"r" + (<char*>&channel.socket.routes)[:sizeof(uint64_t)]
        channel.routes.append(route)
        channel.socket.channels[route] = channel
        status = zmq.setsockopt(socket, routing_id_option, &name, sizeof(name))
        for option in <list>channel.connections[index]:
            status = status or set_option(socket, option[0], option[1])
        # A failure here looks to the reconnector like a connection that never comes up.
        if not status and not set_option(socket, route_option, route):
            zmq.connect(socket, channel.endpoint)
    return 0
