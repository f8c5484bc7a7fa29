"""A worker's two sockets, its links, and the signs that a peer is gone.

Messages come in on one ROUTER and go out on another. Each link has two outgoing connections: one
for data and an idle one, on which libzmq's own thread exchanges heartbeats whatever the GIL and
the data do. After `start`, only the control thread may call the methods here, apart from `close`.
"""

import os
import resource
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import zmq

from rpcfast._config.options import Options
from rpcfast._transport import addresses
from rpcfast._transport.blocks import keep_spares
from rpcfast._transport.channel import Outlet
from rpcfast._transport.context import SecureContext, SocketOptions, monitor_events
from rpcfast._transport.control_thread import ControlThread
from rpcfast._transport.link import FRAME_LIMIT, Link, drop_idle_segments
from rpcfast._transport.loop import Loop
from rpcfast._transport.segments import SegmentPool
from rpcfast._transport.socket_folder import SocketFolder, remove_if_abandoned
from rpcfast.errors import RpcError

# What a peer sent just before its connection closed may still be on the way in.
_GRACE_SECONDS = 0.05
_TICK_SECONDS = 0.25
_SPARE_SECONDS = 1
_LINGER_MILLISECONDS = 500
_DESCRIPTORS_PER_LINK = 4
_SPARE_DESCRIPTORS = 768
_OWN_ENDPOINT = "inproc://self"


class Contact(NamedTuple):
    """How to reach one incarnation of a worker."""

    uid: int
    machine: str
    ipc_path: str | None
    address: str  # empty for the host of the group's address, however each peer resolves it
    port: int


class Transport:
    """`on_broken(link, reason)` and `on_rejected(link, by_coordinator)` run on the control thread."""

    on_broken: Callable[[Link, str], None]
    on_rejected: Callable[[Link, bool], None]

    def __init__(self, context: SecureContext, control: ControlThread, options: Options) -> None:
        self._context, self._control = context, control
        self._encrypt = options.encrypt
        self._heartbeat_ms = min(int(options.heartbeat_timeout * 1000), 2**31 - 1)
        self._machine = addresses.machine_id()
        self._links: dict[bytes, Link] = {}
        self._verdicts: dict[bytes, tuple[Link, bool]] = {}
        self.segments = SegmentPool(options.shared_memory_bytes)
        self._port = 0

        self._incoming = context.socket(zmq.ROUTER, [(zmq.MAXMSGSIZE, FRAME_LIMIT)])
        self._incoming.bind(_OWN_ENDPOINT)
        outgoing = context.socket(
            zmq.ROUTER,
            [
                (zmq.ROUTER_MANDATORY, 1),
                (zmq.RECONNECT_IVL, -1),
                (zmq.LINGER, _LINGER_MILLISECONDS),
                (zmq.RCVHWM, 16),
                (zmq.MAXMSGSIZE, 4096),
                (zmq.TCP_KEEPALIVE, 1),
                (zmq.TCP_KEEPALIVE_IDLE, 60),
                (zmq.CONNECT_TIMEOUT, self._heartbeat_ms),
                (zmq.HANDSHAKE_IVL, self._heartbeat_ms),
                (zmq.HEARTBEAT_TIMEOUT, self._heartbeat_ms * 3 // 4),
            ],
        )
        self._monitor = context.monitor(outgoing, zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED)
        self._outlet = Outlet(outgoing, control.mailbox, self._suspect)
        handler_limit = min(options.num_worker_threads, 1 << 20)
        self.loop = Loop(self._incoming, control.mailbox, handler_limit)
        self._folder = SocketFolder() if options.transport == "auto" else None
        if self._folder:
            context.listen_ipc(self._incoming, self._folder.socket_path)
        control.watch(self._monitor, self._read_monitor)
        keep_spares(_SPARE_SECONDS)
        control.every(_TICK_SECONDS, self._tick)

    def listen(self, address: str, ports: Iterable[int]) -> None:
        """Open the TCP port, unless it is open. Raises OSError."""
        if not self._port:
            self._port = self._context.listen_tcp(self._incoming, address, ports, self._encrypt)

    def contact(self, address: str) -> Contact:
        ipc_path = self._folder.socket_path if self._folder else None
        return Contact(self._context.uid, self._machine, ipc_path, address, self._port)

    def open_link(self, peer: Contact) -> Link:
        """Accept a peer's messages. Connections to it are made on first use."""
        keys, own = self._context.keys, self._context.uid
        nearby = bool(
            self._folder
            and peer.machine == self._machine
            and peer.ipc_path
            and os.path.exists(peer.ipc_path)
        )
        security: SocketOptions = keys.plain_client_options(peer.uid)
        if nearby:
            endpoint = f"ipc://{peer.ipc_path}"
        else:
            endpoint = addresses.tcp_endpoint(peer.address, peer.port)
            if self._encrypt:
                security = keys.curve_client_options()
        connections: list[SocketOptions] = [
            [
                *security,
                (zmq.IPV6, ":" in peer.address),
                (zmq.ROUTING_ID, keys.routing_id(purpose, own, peer.uid)),
                (zmq.HEARTBEAT_IVL, interval),
            ]
            for purpose, interval in (("data", 0), ("idle", max(1, self._heartbeat_ms // 5)))
        ]
        if peer.uid == own:
            endpoint, connections = _OWN_ENDPOINT, connections[:1]
        else:
            self.loop.spinner.io_thread = self._context.io_thread
        segments = self.segments if nearby else None
        link = Link(self._outlet, endpoint, connections, peer.uid, segments, self.loop)
        self._read_monitor()  # old events must not be taken for this link's
        if link.endpoint in self._links:
            self.on_broken(self._links[link.endpoint], "another worker has its address")
        self._links[link.endpoint] = link
        for by_coordinator in False, True:
            self._verdicts[_verdict(self._context, peer.uid, own, by_coordinator)] = (
                link,
                by_coordinator,
            )
        self.loop.route(keys.routing_id("data", peer.uid, own), link)
        reserve_descriptors(len(self._links))
        return link

    def close_link(self, link: Link, reason: str) -> None:
        link.close(reason)
        own = self._context.uid
        self.loop.route(self._context.keys.routing_id("data", link.uid, own), None)
        if self._links.get(link.endpoint) is link:
            del self._links[link.endpoint]
        for by_coordinator in False, True:
            self._verdicts.pop(_verdict(self._context, link.uid, own, by_coordinator), None)
        if link.endpoint.startswith(b"ipc://"):
            remove_if_abandoned(link.endpoint.decode().removeprefix("ipc://"))

    def reject(self, link: Link, as_coordinator: bool) -> None:
        """Tell the peer of a closed link that it counts as lost, now and if it calls again."""
        own = self._context.uid
        routing_id = self._context.keys.routing_id("data", link.uid, own)
        verdict = _verdict(self._context, own, link.uid, as_coordinator)
        tell = partial(self.loop.send_back, routing_id, verdict)
        told = -_TICK_SECONDS

        def tell_again() -> None:
            nonlocal told
            if time.monotonic() - told > _TICK_SECONDS:
                told = time.monotonic()
                tell()

        self.loop.route(routing_id, tell_again)
        tell()

    def _read_monitor(self) -> None:
        for event, endpoint in monitor_events(self._monitor):
            if link := self._links.get(endpoint):
                if event == zmq.EVENT_CLOSED:
                    self._suspect(link, f"it cannot be reached at {endpoint.decode()}")
                else:
                    self._suspect(link, "its connection closed or its heartbeat stopped")

    def _suspect(self, link: Link, reason: str) -> None:
        self._control.after(_GRACE_SECONDS, self._take_last_words, link, reason)

    def _take_last_words(self, link: Link, reason: str) -> None:
        self._read_verdicts()
        self.loop.drain()
        # Posted, so that it comes after the notices that were just read.
        self._control.post(self.on_broken, link, reason)

    def _read_verdicts(self) -> None:
        found = [self._verdicts[frame] for frame in self._outlet.read() if frame in self._verdicts]
        for link, by_coordinator in sorted(found, key=lambda verdict: not verdict[1]):
            self.on_rejected(link, by_coordinator)

    def _tick(self) -> None:
        self._read_verdicts()
        drop_idle_segments(self.segments)
        keep_spares(_SPARE_SECONDS)

    def close(self, patience: float) -> None:
        """Stop the pool and forget the sockets. The control thread must have stopped."""
        for link in self._links.values():
            link.close("this worker has shut down")
        self._links.clear()
        self._verdicts.clear()
        self._outlet.detach()
        keep_spares(0)
        self.loop.close(RpcError("This worker has shut down."), patience)
        if self._folder:
            self._folder.remove()

    def detach(self) -> None:
        """In a forked child: never touch the parent's sockets again."""
        self._outlet.detach()
        self.loop.detach()
        if self._folder:
            self._folder.let_go()


def _verdict(context: SecureContext, judge: int, accused: int, by_coordinator: bool) -> bytes:
    return context.keys.routing_id(f"verdict {by_coordinator}", judge, accused)


def reserve_descriptors(links: int) -> None:
    count = links * _DESCRIPTORS_PER_LINK + _SPARE_DESCRIPTORS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft != resource.RLIM_INFINITY and soft < count:
        wanted = 2 * count if hard == resource.RLIM_INFINITY else min(2 * count, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
