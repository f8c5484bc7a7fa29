"""The sockets of a group's rendezvous port, to which joining workers and monitors connect.

It is always encrypted. A message is a header in JSON and an optional payload of bytes.
"""

import json
import logging
import socket
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import zmq

from rpcfast._transport import addresses
from rpcfast._transport.control_thread import ControlThread
from rpcfast._transport.security.context import SecureContext, monitor_events

log = logging.getLogger("rpcfast")
Header = dict[str, Any]
_MAX_REQUEST_BYTES = 16 << 20  # far above any real request, and little to allocate
_HANDSHAKE_SECONDS = 10  # rank 0 may be shaking hands with a thousand others
STANDING_CONNECTIONS = 3
# Each is far below the time for which the first worker of a group listens for one.
_STANDING_RETRY_MILLISECONDS = 100
_STANDING_PING_MILLISECONDS = 250
_STANDING_PATIENCE_MILLISECONDS = 750


class RendezvousRequest(NamedTuple):
    server: "RendezvousServer"
    client: bytes  # its routing id
    header: Header
    payload: bytes

    def reply(self, header: Header, payload: bytes = b"") -> bool:
        """False if the client has gone."""
        return self.server.reply(self.client, header, payload)


class RendezvousServer:
    """Raises OSError if the port cannot be had. Only the control thread may use it."""

    def __init__(
        self,
        context: SecureContext,
        control: ControlThread,
        address: str,
        ports: Iterable[int],
        on_request: Callable[[RendezvousRequest], None],
    ) -> None:
        self._context, self._control, self._on_request = context, control, on_request
        self.uid = context.uid
        self._socket = context.socket(
            zmq.ROUTER,
            [(zmq.ROUTER_MANDATORY, 1), (zmq.MAXMSGSIZE, _MAX_REQUEST_BYTES), (zmq.LINGER, 500)],
        )
        try:
            self.port = context.listen_tcp(self._socket, address, ports, encrypt=True)
        except OSError:
            context.discard(self._socket)
            raise
        control.watch(self._socket, self._read)

    def _read(self) -> None:
        client, *frames = self._socket.recv_multipart()
        try:
            text, payload = frames
            header = dict(json.loads(text))
        except (ValueError, TypeError) as error:
            log.warning("Ignored a malformed message at the group's address: %s", error)
        else:
            self._on_request(RendezvousRequest(self, client, header, payload))

    def reply(self, client: bytes, header: Header, payload: bytes = b"") -> bool:
        """False if the client has gone."""
        return self._send(client, json.dumps(header).encode(), payload)

    def reply_to_all(self, clients: Iterable[bytes], header: Header) -> list[bytes]:
        """Return the clients that have gone."""
        text = zmq.Frame(json.dumps(header).encode(), copy=True)  # one copy for the whole group
        return [client for client in clients if not self._send(client, text, b"")]

    def has_standing_connection(self) -> bool:
        return any(self._send(_standing_id(n), b"", b"") for n in range(STANDING_CONNECTIONS))

    def _send(self, client: bytes, text: bytes | zmq.Frame, payload: bytes) -> bool:
        if self._socket.closed:
            return False
        try:
            # Asking for events makes libzmq take note of connections that have closed.
            self._socket.getsockopt(zmq.EVENTS)
            self._socket.send_multipart([client, text, payload], zmq.DONTWAIT)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            return False
        return True

    def close(self) -> None:
        self._control.unwatch(self._socket)
        self._context.discard(self._socket)


def _standing_id(number: int) -> bytes:
    return b"member %d" % number


class StandingConnection:
    """A member's connection to the rendezvous port, which libzmq makes anew without the GIL.

    It carries nothing. Whoever holds the port knows it by its routing id.
    """

    def __init__(self, context: SecureContext, address: str, port: int, number: int) -> None:
        self._context, self.number = context, number
        self._socket = context.socket(
            zmq.DEALER,
            [
                *context.keys.curve_client_options(),
                (zmq.IPV6, ":" in address),
                (zmq.ROUTING_ID, _standing_id(number)),
                (zmq.RECONNECT_IVL, _STANDING_RETRY_MILLISECONDS),
                (zmq.CONNECT_TIMEOUT, _STANDING_PATIENCE_MILLISECONDS),
                (zmq.HEARTBEAT_IVL, _STANDING_PING_MILLISECONDS),
                (zmq.HEARTBEAT_TIMEOUT, _STANDING_PATIENCE_MILLISECONDS),
            ],
        )
        self._socket.connect(addresses.tcp_endpoint(address, port))

    def drain(self) -> None:
        while self._socket.poll(0):
            self._socket.recv_multipart()

    def close(self) -> None:
        self._context.discard(self._socket)


class NotListening(Exception):
    """Nothing listens at the address."""


class HandshakeFailed(Exception):
    """Something listens, but the handshake failed."""


class Disconnected(Exception):
    """The handshake succeeded, and the connection closed later."""


def speaks_zeromq(address: str, port: int) -> bool | None:
    """Tells a server that refused our secret from another program. None if nothing listens."""
    try:
        connection = socket.create_connection((address, port), timeout=1)
    except OSError:
        return None
    try:
        with connection:
            return connection.recv(1) == b"\xff"
    except OSError:
        return False


class RendezvousClient:
    """One connection to a rendezvous port, for use by one thread."""

    def __init__(
        self, context: SecureContext, address: str, port: int, heartbeat_timeout: float = 30
    ) -> None:
        self._context = context
        self._authenticated = False
        self._ended: Exception | None = None
        self._socket = context.socket(
            zmq.DEALER,
            [
                *context.keys.curve_client_options(),
                (zmq.IPV6, ":" in address),
                # Our own retry comes long before this. Without one, libzmq would drop a reply
                # that arrived just before the connection closed.
                (zmq.RECONNECT_IVL, 3_600_000),
                (zmq.CONNECT_TIMEOUT, 3000),
                (zmq.HANDSHAKE_IVL, _HANDSHAKE_SECONDS * 1000),
                (zmq.HEARTBEAT_IVL, int(min(heartbeat_timeout, 3600) * 200)),
                (zmq.HEARTBEAT_TIMEOUT, int(min(heartbeat_timeout, 3600) * 750)),
            ],
        )
        self._monitor = context.monitor(
            self._socket,
            zmq.EVENT_HANDSHAKE_SUCCEEDED
            | zmq.EVENT_CONNECTED
            | zmq.EVENT_DISCONNECTED
            | zmq.EVENT_CLOSED,
        )
        self._connected_at = 0.0
        self._socket.connect(addresses.tcp_endpoint(address, port))

    def __enter__(self) -> "RendezvousClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._socket.disable_monitor()
        self._context.discard(self._socket)
        self._context.discard(self._monitor)

    def send(self, header: Header, payload: bytes = b"") -> None:
        try:
            self._socket.send_multipart([json.dumps(header).encode(), payload], zmq.DONTWAIT)
        except zmq.Again:
            self._ended = NotListening()

    def receive(self, deadline: float) -> tuple[Header, bytes] | None:
        """The next reply, or None at the deadline. Raises one of the three errors above."""
        poller = zmq.Poller()
        poller.register(self._socket, zmq.POLLIN)
        poller.register(self._monitor, zmq.POLLIN)
        while True:
            self._read_monitor()
            if self._socket.poll(0):
                text, payload = self._socket.recv_multipart()
                return json.loads(text), payload
            if self._ended:
                raise self._ended
            left = deadline - time.monotonic()
            if left <= 0:
                return None
            poller.poll(int(min(left, 0.1) * 1000) + 1)

    def _read_monitor(self) -> None:
        for event, _, _ in monitor_events(self._monitor):
            if event == zmq.EVENT_CONNECTED:
                self._connected_at = time.monotonic()
            elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._authenticated = True
            elif self._authenticated:
                self._ended = Disconnected()
            elif time.monotonic() - self._connected_at < _HANDSHAKE_SECONDS / 2:
                self._ended = HandshakeFailed()
            else:  # it refused the connection, or took it and said nothing
                self._ended = NotListening()
