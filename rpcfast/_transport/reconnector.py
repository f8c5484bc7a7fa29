"""Keeps one channel connected: tells its Recovery what happens, and does what that decides.

Everything here runs on the control thread.
"""

import errno
import os
import select
import socket
import time
from collections.abc import Callable

import zmq

from rpcfast._transport import tuning
from rpcfast._transport.channel import Channel
from rpcfast._transport.link import Link
from rpcfast._wire.recovery import Recovery, State

EVENTS = (
    zmq.EVENT_CONNECTED
    | zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_DISCONNECTED
    | zmq.EVENT_CLOSED
)


class Reconnector:
    """`address` is the channel's, as a path or as a host and a port."""

    on_up: Callable[[], object] | None = None

    def __init__(
        self,
        link: Link,
        channel: Channel,
        address: str | tuple[str, int],
        connections: int,
        timeout: float,
        on_restored: Callable[[Link, float], None],
        on_lost: Callable[[Link, str, bool], None],
    ) -> None:
        self.link, self.channel, self._address = link, channel, address
        self._on_restored, self.on_lost = on_restored, on_lost
        self._recovery = Recovery(channel.session, connections, timeout, self)
        self._check: socket.socket | None = None
        self._ticked_at: float | None = None
        self._connections = self._connecting = connections
        self._abandoned = 0  # attempts to connect that we ended, which libzmq reports as closed
        self._heartbeat_descriptor = -1
        self._has_ended = False

    def is_repairing(self) -> bool:
        return not self._has_ended and self._recovery.state is not State.UP

    def take_event(self, event: int, descriptor: int) -> None:
        recovery = self._recovery
        if self._has_ended:
            return
        if event == zmq.EVENT_CONNECTED:
            self._connecting -= 1
            if self._connections > 1 and not self._connecting:  # they are made in order
                self._heartbeat_descriptor = descriptor
            recovery.connected()
        elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            recovery.authenticated()
            if recovery.state is State.UP and self.on_up:
                self.on_up()
        elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
            recovery.credentials_refused()
        elif event == zmq.EVENT_DISCONNECTED:
            self.tick()  # so that the time before the break does not count as part of it
            if not self._has_ended:
                recovery.closed(descriptor == self._heartbeat_descriptor)
        elif self._abandoned:
            self._abandoned -= 1
        else:
            self._connecting -= 1
            recovery.failed("no connection to it could be made")
        self.channel.is_down = self.is_repairing()

    def answered(self) -> None:
        self._recovery.answered()

    def asked_to_reconnect(self) -> None:
        if not self._has_ended:
            self._recovery.failed("its connection lost or changed data")

    def tick(self) -> None:
        now = time.monotonic()
        seconds, self._ticked_at = now - (self._ticked_at or now), now
        if self._has_ended:
            return
        if self.channel.is_cut:
            self._recovery.failed("its connection closed")
        self._read_check()
        if not self._has_ended:
            self._recovery.tick(min(seconds, tuning.LONGEST_TICK_SECONDS))
        self.channel.is_down = self.is_repairing()

    def close(self) -> None:
        self._has_ended = True
        self._end_check()
        self.channel.close()

    # What the Recovery asks for

    def check_address(self) -> None:
        """libzmq does not say why a connection failed, so make one of our own."""
        self._end_check()
        if isinstance(self._address, str):
            family = socket.AF_UNIX
        else:
            family = socket.AF_INET6 if ":" in self._address[0] else socket.AF_INET
        try:
            self._check = socket.socket(family)
            self._check.setblocking(False)
            status = self._check.connect_ex(self._address)
        except OSError as error:
            self._end_check()
            self._recovery.address_fails(error.strerror or str(error))
            return
        if status == errno.EINPROGRESS:
            self._read_check()
        else:
            self._checked(status)

    def _read_check(self) -> None:
        if self._check is not None:
            poller = select.poll()
            poller.register(self._check, select.POLLOUT)
            if poller.poll(0):
                self._checked(self._check.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))

    def _checked(self, status: int) -> None:
        self._end_check()
        if status == 0:
            self._recovery.address_accepts()
        elif status in (errno.ECONNREFUSED, errno.ENOENT):
            self._recovery.address_refuses()
        else:
            self._recovery.address_fails(os.strerror(status))

    def _end_check(self) -> None:
        if self._check is not None:
            self._check.close()
            self._check = None

    def reconnect(self) -> None:
        self._abandoned, self._connecting = max(self._connecting, 0), self._connections
        self.channel.reconnect()

    def probe(self) -> None:
        self.link.probe()

    def restored(self, seconds: float) -> None:
        self._abandoned = 0
        self.link.resume()
        self._on_restored(self.link, seconds)

    def lost(self, reason: str, is_certain: bool = False) -> None:
        self._has_ended = True
        self._end_check()
        self.on_lost(self.link, reason, is_certain)
