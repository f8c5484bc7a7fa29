"""The door: the one well-known port of a group, where newcomers and visitors knock.

It is always encrypted. A message is a JSON object and an optional payload of bytes.
"""

import json
import logging
import socket
import time
from collections.abc import Callable, Iterable
from typing import Any

import zmq

from rpcfast._transport import addresses
from rpcfast._transport.context import SecureContext, monitor_events
from rpcfast._transport.control_thread import ControlThread

log = logging.getLogger("rpcfast")
Letter = dict[str, Any]
_MAX_KNOCK_BYTES = 16 << 20
_HANDSHAKE_SECONDS = 10


class RendezvousServer:
    """Raises OSError if the port cannot be had. Only the control thread may use it."""

    def __init__(
        self,
        context: SecureContext,
        control: ControlThread,
        address: str,
        ports: Iterable[int],
        on_knock: Callable[["RendezvousServer", bytes, Letter, bytes], None],
    ) -> None:
        self._context, self._control, self._on_knock = context, control, on_knock
        self.uid = context.uid
        self._socket = context.socket(
            zmq.ROUTER,
            [(zmq.ROUTER_MANDATORY, 1), (zmq.MAXMSGSIZE, _MAX_KNOCK_BYTES), (zmq.LINGER, 500)],
        )
        try:
            self.port = context.listen_tcp(self._socket, address, ports, encrypt=True)
        except OSError:
            context.discard(self._socket)
            raise
        control.watch(self._socket, self._read)

    def _read(self) -> None:
        visitor, *frames = self._socket.recv_multipart()
        try:
            text, payload = frames
            letter = dict(json.loads(text))
        except (ValueError, TypeError) as error:
            log.warning("Ignored a malformed message at the group's address: %s", error)
        else:
            self._on_knock(self, visitor, letter, payload)

    def answer(self, visitor: bytes, letter: Letter, payload: bytes = b"") -> bool:
        """False if the visitor has gone."""
        return self._send(visitor, json.dumps(letter).encode(), payload)

    def answer_all(self, visitors: Iterable[bytes], letter: Letter) -> list[bytes]:
        """Return the visitors that have gone."""
        text = zmq.Frame(
            json.dumps(letter).encode(), copy=True
        )  # one copy, however large the group
        return [visitor for visitor in visitors if not self._send(visitor, text, b"")]

    def _send(self, visitor: bytes, text: bytes | zmq.Frame, payload: bytes) -> bool:
        if self._socket.closed:
            return False
        try:
            # Asking for events makes libzmq take note of connections that have closed.
            self._socket.getsockopt(zmq.EVENTS)
            self._socket.send_multipart([visitor, text, payload], zmq.DONTWAIT)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            return False
        return True

    def close(self) -> None:
        self._control.unwatch(self._socket)
        self._context.discard(self._socket)


class NobodyThere(Exception):
    """Nothing listens at the address."""


class NotLetIn(Exception):
    """Something listens, but the handshake failed."""


class HungUp(Exception):
    """The door let us in, and closed the connection later."""


def speaks_zeromq(address: str, port: int) -> bool | None:
    """Tells a door that refused our secret from another program. None if nothing listens."""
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
    """One connection to a door, for use by one thread."""

    def __init__(
        self, context: SecureContext, address: str, port: int, patience: float = 30
    ) -> None:
        self._context = context
        self._let_in = False
        self._ended: Exception | None = None
        self._socket = context.socket(
            zmq.DEALER,
            [
                *context.keys.curve_client_options(),
                (zmq.IPV6, ":" in address),
                # Our own retry comes long before this. Without one, libzmq would drop an answer
                # that arrived just before the connection closed.
                (zmq.RECONNECT_IVL, 3_600_000),
                (zmq.CONNECT_TIMEOUT, 3000),
                (zmq.HANDSHAKE_IVL, _HANDSHAKE_SECONDS * 1000),
                (zmq.HEARTBEAT_IVL, int(min(patience, 3600) * 200)),
                (zmq.HEARTBEAT_TIMEOUT, int(min(patience, 3600) * 750)),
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

    def send(self, letter: Letter, payload: bytes = b"") -> None:
        try:
            self._socket.send_multipart([json.dumps(letter).encode(), payload], zmq.DONTWAIT)
        except zmq.Again:
            self._ended = NobodyThere()

    def receive(self, deadline: float) -> tuple[Letter, bytes] | None:
        """The next answer, or None at the deadline. Raises one of the three errors above."""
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
        for event, _ in monitor_events(self._monitor):
            if event == zmq.EVENT_CONNECTED:
                self._connected_at = time.monotonic()
            elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._let_in = True
            elif self._let_in:
                self._ended = HungUp()
            elif time.monotonic() - self._connected_at < _HANDSHAKE_SECONDS / 2:
                self._ended = NotLetIn()
            else:  # it refused the connection, or took it and said nothing
                self._ended = NobodyThere()
