"""Keeps one channel connected: tells its Recovery what happens, and does what that decides.

Everything here runs on the control thread.
"""

import errno
import os
import select
import socket
from collections.abc import Callable
from typing import Protocol

import zmq

from rpcfast._transport.channel import Channel
from rpcfast._transport.control_thread import ControlThread
from rpcfast._transport.link import Link
from rpcfast._transport.security.context import SocketOptions
from rpcfast._wire.recovery import Recovery, State

EVENTS = (
    zmq.EVENT_CONNECTED
    | zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_DISCONNECTED
    | zmq.EVENT_CLOSED
)


class LinkOwner(Protocol):
    def restored(self, link: Link, seconds: float) -> None: ...

    def confirms_loss(self, link: Link, seconds: float) -> bool: ...

    def give_up(self, link: Link, reason: str, is_certain: bool) -> None: ...


class Reconnector:
    """`address` is the channel's, as a path or as a host and a port.

    A channel with `on_up` is one that its link can do without, until it has come up.
    """

    on_up: Callable[[], object] | None = None

    def __init__(
        self,
        link: Link,
        channel: Channel,
        address: str | tuple[str, int],
        timeout: float,
        control: ControlThread,
        owner: LinkOwner,
    ) -> None:
        self.link, self.channel, self._address = link, channel, address
        self._control, self._owner, self.on_lost = control, owner, owner.give_up
        self._recovery = Recovery(channel.session, 1, timeout, self)
        self._check: socket.socket | None = None
        self._ticked_at: float | None = None  # None while it is settled
        self._connections = self._connecting = 1
        self._abandoned = 0  # attempts to connect that we ended, which libzmq reports as closed
        self._heartbeat_descriptor = -1
        self._is_planned = False  # the connections are changing, though none has failed
        self._has_ended = self.is_watched = False

    def is_repairing(self) -> bool:
        return not self._has_ended and self._recovery.state is not State.UP

    def is_in_a_hurry(self) -> bool:
        """Whether its next step waits for a tick, and not for libzmq."""
        return self.is_repairing() and self._recovery.state is not State.CONNECTING

    def is_settled(self) -> bool:
        """If so it needs no ticks, until a frame is sent or there is an event."""
        return self._has_ended or (self._recovery.is_settled() and not self.channel.is_cut)

    def awaits_answer(self) -> bool:
        return not self._has_ended and self._recovery.awaits_answer()

    def outage(self) -> float | None:
        """For how long this channel has kept its link down."""
        return self._recovery.outage if self.is_repairing() and not self.on_up else None

    def add_heartbeat(self, connections: list[SocketOptions], silence: float) -> None:
        state = self._recovery.state
        self._is_planned |= state is State.UP
        self.is_watched, self._connections = True, 2
        self._connecting += state in (State.UP, State.CONNECTING)
        self._recovery.add_connection(silence)
        self.channel.set_connections(connections, state in (State.UP, State.CONNECTING))
        self.channel.connect()

    def remove_heartbeat(self, connections: list[SocketOptions]) -> bool:
        """False if the channel is at work, and keeps it."""
        if self._has_ended or not self.is_settled():
            return False
        self._is_planned, self._heartbeat_descriptor = True, -1
        self.is_watched, self._connections = False, 1
        self.channel.set_connections(connections, False)
        self._recovery.remove_connection()
        return True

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
            self.tick()
            self._recovery.failed("its connection lost or changed data")

    def tick(self) -> None:
        now = self._control.clock
        seconds, self._ticked_at = 0 if self._ticked_at is None else now - self._ticked_at, now
        if self._has_ended:
            return
        if self.channel.is_cut:
            self._recovery.failed("its connection closed")
        self._read_check()
        if not self._has_ended:
            self._recovery.tick(seconds)
        self.channel.is_down = self.is_repairing()

    def rest(self) -> None:
        """It gets no ticks for now, and that time does not count."""
        self._ticked_at = None

    def close(self) -> None:
        self._has_ended = True
        self._end_check()
        self.channel.close()

    # What the Recovery asks for

    def check_address(self) -> None:
        """libzmq does not say why a connection failed, so make one of our own."""
        self._is_planned = False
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
        if not self._is_planned:
            self._owner.restored(self.link, seconds)

    def is_confirmed(self, seconds: float) -> bool:
        return bool(self.on_up) or self._owner.confirms_loss(self.link, seconds)

    def lost(self, reason: str, is_certain: bool = False) -> None:
        self._has_ended = True
        self._end_check()
        self.on_lost(self.link, reason, is_certain)
