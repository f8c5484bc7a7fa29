"""A worker's two sockets and its links.

Messages come in on one ROUTER and go out on another. A link has one outgoing connection. While it
is *watched* it has a second, idle one, on which libzmq's own thread exchanges heartbeats whatever
the GIL and the data do. After `start`, only the control thread may call the methods here, apart
from `close`.
"""

import logging
import math
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import zmq

from rpcfast._config.options import Options, split_address
from rpcfast._runtime import cgroup
from rpcfast._transport import addresses, tuning
from rpcfast._transport.channel import Channel, OutSocket
from rpcfast._transport.control_thread import ControlThread
from rpcfast._transport.descriptor_limit import reserve_descriptors
from rpcfast._transport.link import FRAME_LIMIT, Link, drop_idle_segments
from rpcfast._transport.loop import Loop
from rpcfast._transport.message import trim_sparse_segments
from rpcfast._transport.reader import Reader, Rejection
from rpcfast._transport.reconnector import EVENTS, Reconnector
from rpcfast._transport.security import sealing
from rpcfast._transport.security.context import SecureContext, SocketOptions, monitor_events
from rpcfast._transport.shared_memory.blocks import keep_spares
from rpcfast._transport.shared_memory.segments import SegmentPool
from rpcfast._transport.socket_folder import SocketFolder, remove_if_abandoned
from rpcfast._wire.recovery import HEARTBEAT_INTERVAL, HEARTBEAT_PATIENCE
from rpcfast._wire.session import Session
from rpcfast.errors import RpcError

log = logging.getLogger("rpcfast")
_OWN_ENDPOINT = "inproc://self"


class Contact(NamedTuple):
    """How to reach one incarnation of a worker."""

    uid: int
    machine: str
    ipc_path: str | None
    address: str  # empty for the host of the group's address, however each peer resolves it
    port: int


@dataclass
class _LinkState:
    peer: Contact
    is_encrypted: bool
    security: SocketOptions
    notices: set[bool] = field(default_factory=set)  # a request for a key, an offer of one
    reconnectors: list[Reconnector] = field(default_factory=list)
    warned_at: float = -math.inf


class Transport:
    """The control thread calls `on_broken(link, reason, is_certain)`, where the last says that the
    peer's process is known to have ended, and `on_rejected(link, by_coordinator)`. A link that
    is down for longer than the timeout is broken once `confirms(uid, seconds)`."""

    on_broken: Callable[[Link, str, bool], None]
    on_rejected: Callable[[Link, bool], None]
    confirms: Callable[[int, float], bool]

    def __init__(self, context: SecureContext, control: ControlThread, options: Options) -> None:
        reserve_descriptors(0, self)
        self._context, self._control = context, control
        self._encrypt, self.timeout = options.encrypt, options.heartbeat_timeout
        self._machine = addresses.machine_id()
        self._links: dict[Link, _LinkState] = {}
        self._reconnectors: dict[bytes, Reconnector] = {}  # by endpoint
        self._unsettled: dict[Reconnector, None] = {}  # they get ticks in turn
        self._is_repairing = False
        self._rejected: dict[int, None] = {}  # uids, oldest first
        self._folder = SocketFolder.create() if options.transport == "auto" else None
        self._shares_memory = bool(self._folder and options.shared_memory_bytes)
        self.segments = SegmentPool(options.shared_memory_bytes)
        self._listen_address, self._port, self._sealed_port = "", 0, 0
        # Whoever names the ports may have opened or forwarded no others.
        advertised_port = split_address(options.advertise_address or "host")[1]
        self._may_open_port = options.encrypt and not (options.port_range or advertised_port)

        keepalive = [(zmq.TCP_KEEPALIVE, 1), (zmq.TCP_KEEPALIVE_IDLE, tuning.KEEPALIVE_SECONDS)]
        handshake = zmq.HANDSHAKE_IVL, self._milliseconds(tuning.HANDSHAKE_TIMEOUTS)
        both: SocketOptions = [*keepalive, handshake]
        self._incoming = context.socket(zmq.ROUTER, [(zmq.MAXMSGSIZE, FRAME_LIMIT), *both])
        self._incoming.bind(_OWN_ENDPOINT)
        outgoing = context.socket(
            zmq.ROUTER,
            [
                (zmq.ROUTER_MANDATORY, 1),
                (zmq.RECONNECT_IVL, -1),
                (zmq.LINGER, tuning.LINGER_MILLISECONDS),
                (zmq.RCVHWM, 16),
                (zmq.MAXMSGSIZE, 4096),
                *both,
                (zmq.HEARTBEAT_TIMEOUT, self._milliseconds(HEARTBEAT_PATIENCE)),
            ],
        )
        self._monitor = context.monitor(outgoing, EVENTS)
        self._outgoing = OutSocket(
            outgoing, control.mailbox, self._connecting, self.give_up, self._take_notice
        )
        self._reader = Reader(self._incoming, self._shares_memory)
        handler_limit = min(options.num_worker_threads, 1 << 20)
        self.loop = Loop(self._reader, handler_limit, options.polling, cgroup.has_cpu_quota())
        if self._folder:
            context.listen_ipc(self._incoming, self._folder.socket_path)
        control.watch(self._monitor, self._read_monitor)
        keep_spares(tuning.SPARE_BLOCK_SECONDS)
        self.tick_listeners: list[Callable[[], object]] = []  # for other periodic work
        control.after(tuning.TICK_SECONDS, self._tick)

    def _milliseconds(self, share_of_timeout: float) -> int:
        return min(math.ceil(self.timeout * share_of_timeout * 1000), 2**31 - 1)

    def listen(self, address: str, ports: Iterable[int]) -> None:
        """Open the TCP port, unless it is open. Raises OSError."""
        if not self._port:
            self._port = self._context.listen_tcp(self._incoming, address, ports, self._encrypt)
            self._listen_address = address

    def contact(self, address: str) -> Contact:
        ipc_path = self._folder.socket_path if self._folder else None
        return Contact(self._context.uid, self._machine, ipc_path, address, self._port)

    def _name(self, purpose: str, sender: int, receiver: int) -> bytes:
        return self._context.keys.routing_id(purpose, sender, receiver)

    def open_link(self, peer: Contact) -> Link:
        """Connections to the peer are made on first use, and it is heard after `accept`."""
        keys, own = self._context.keys, self._context.uid
        on_this_machine = self._folder and peer.machine == self._machine
        path = peer.ipc_path if on_this_machine and os.path.exists(peer.ipc_path or "") else None
        is_remote = not path and peer.uid != own
        encrypts = is_remote and self._encrypt
        security = (keys.curve_client_options if encrypts else keys.plain_client_options)(peer.uid)
        if peer.uid == own:
            endpoint = _OWN_ENDPOINT
        else:
            endpoint = f"ipc://{path}" if path else addresses.tcp_endpoint(peer.address, peer.port)
        sender = self._name("data", own, peer.uid)
        channel = Channel(
            self._outgoing, endpoint, sender, [_connection(peer, security, 0)], Session()
        )
        segments = self.segments if path and self._shares_memory else None
        link = Link(channel, self._reader, peer.uid, segments, encrypts, self.loop)
        self._links[link] = _LinkState(peer, encrypts, security)
        if peer.uid != own:
            self.loop.spinner.placement.io_thread = self._context.io_thread
            self._supervise(link, channel, path or (peer.address, peer.port))
        reserve_descriptors(len(self._links))
        return link

    def accept(self, link: Link) -> None:
        """Any thread may read its messages from now on, so it must have its inbox."""
        self._reader.route(self._name("data", link.uid, self._context.uid), link)

    def _supervise(
        self, link: Link, channel: Channel, address: str | tuple[str, int]
    ) -> Reconnector:
        self._read_monitor()  # old events must not be taken for this channel's
        if previous := self._reconnectors.get(channel.endpoint):
            previous.on_lost(previous.link, "another worker has its address", True)
            previous.close()
        reconnector = Reconnector(link, channel, address, self.timeout, self._control, self)
        self._reconnectors[channel.endpoint] = reconnector
        self._links[link].reconnectors.append(reconnector)
        return reconnector

    def watch(self, link: Link, silence: float) -> None:
        """Until the heartbeats begin, the link counts as having been down for `silence`."""
        if state := self._links.get(link):
            intervals = 0, self._milliseconds(HEARTBEAT_INTERVAL)
            connections = [_connection(state.peer, state.security, each) for each in intervals]
            state.reconnectors[0].add_heartbeat(connections, silence)
            self._attend(state.reconnectors[0])

    def unwatch(self, link: Link) -> bool:
        """False if the link is at work, and stays watched."""
        if state := self._links.get(link):
            self._read_monitor()
            if not state.reconnectors[0].remove_heartbeat(
                [_connection(state.peer, state.security, 0)]
            ):
                return False
            self._attend(state.reconnectors[0])
        return True

    def outages(self) -> dict[int, float]:
        """By uid, for how long each link that is down has been so."""
        found: dict[int, float] = {}
        for reconnector in self._unsettled:
            if (seconds := reconnector.outage()) is not None:
                found[reconnector.link.uid] = max(seconds, found.get(reconnector.link.uid, 0))
        return found

    def unanswered(self) -> dict[int, int]:
        """By uid, the last frame acknowledged on each link that has been probed in vain so far."""
        probed = (each for each in self._unsettled if each.awaits_answer())
        return {each.link.uid: each.channel.session.acknowledged for each in probed}

    def close_link(self, link: Link, reason: str) -> None:
        link.close(reason)
        if (state := self._links.pop(link, None)) is None:
            return
        for purpose in "data", "sealed":
            self._reader.route(self._name(purpose, link.uid, self._context.uid), None)
        for reconnector in state.reconnectors:
            reconnector.close()
            if self._reconnectors.get(reconnector.channel.endpoint) is reconnector:
                del self._reconnectors[reconnector.channel.endpoint]
        if state.peer.ipc_path and link.channel.endpoint.startswith(b"ipc://"):
            remove_if_abandoned(state.peer.ipc_path)

    def reject(self, link: Link, as_coordinator: bool) -> None:
        """Tell the peer of a closed link that it counts as lost, now and if it calls again."""
        own = self._context.uid
        sender = self._name("data", link.uid, own)
        rejection = self._name(f"rejection {as_coordinator}", own, link.uid)
        self._reader.route(sender, Rejection(rejection))
        self._reader.send_back(sender, link.session.peer_epoch, rejection)
        self._rejected[link.uid] = None
        if len(self._rejected) > tuning.REJECTED_PEERS:
            del self._rejected[oldest := next(iter(self._rejected))]
            self._reader.route(self._name("data", oldest, own), None)
        self.loop.drain()

    def ask_to_resend(self, link: Link) -> None:
        """If the peer had connected before its link was opened here, its frames were dropped."""
        self._reader.send_back(self._name("data", link.uid, self._context.uid), 0, b"")
        self.loop.drain()

    # Sealed chunks

    def _take_notice(self, link: Link, data: bytes) -> None:
        if link not in self._links:
            return
        state = self._links[link]
        if not state.is_encrypted or bool(data) in state.notices:
            self.give_up(link, "a message from it could not be read (a notice out of place)")
            return
        state.notices.add(bool(data))
        if data:
            sealing.accept_offer(link, data, partial(self._open_sealed_channel, link))
        elif self._open_sealed_port():
            sender = self._name("sealed", link.uid, self._context.uid)
            self._reader.route(sender, sealing.offer_key(link, self._sealed_port))

    def _open_sealed_port(self) -> bool:
        if self._may_open_port and not self._sealed_port:
            self._reader.pause()  # two threads must never be in one socket
            try:
                self._sealed_port = self._context.listen_tcp(
                    self._incoming, self._listen_address, [0], encrypt=False
                )
            except OSError as error:
                log.info("Large transfers stay on the main port: %s", error)
            finally:
                self._reader.start()
            self.loop.drain()  # binding may have swallowed the socket's signal
        return bool(self._sealed_port)

    def _open_sealed_channel(self, link: Link, port: int) -> Reconnector:
        peer = self._links[link].peer
        channel = Channel(
            self._outgoing,
            addresses.tcp_endpoint(peer.address, port),
            self._name("sealed", self._context.uid, peer.uid),
            [_connection(peer, self._context.keys.plain_client_options(peer.uid), 0)],
            link.sealed_session,
        )
        return self._supervise(link, channel, (peer.address, port))

    # Supervision

    def _connecting(self, channel: Channel) -> None:
        if reconnector := self._reconnectors.get(channel.endpoint):
            self._attend(reconnector)

    def _attend(self, reconnector: Reconnector) -> None:
        """Give it ticks until it has settled."""
        if reconnector not in self._unsettled:
            self._unsettled[reconnector] = None
            reconnector.tick()
        if not self._is_repairing and reconnector.is_in_a_hurry():
            self._is_repairing = True
            self._control.after(tuning.REPAIR_TICK_SECONDS, self._repair)

    def _read_monitor(self) -> None:
        for event, descriptor, endpoint in monitor_events(self._monitor):
            reconnector = self._reconnectors.get(endpoint)
            if reconnector and reconnector.channel.connected:
                reconnector.take_event(event, descriptor)
                self._attend(reconnector)

    def _read_answers(self) -> None:
        """Read what peers have sent against the flow of our connections."""
        rejections = []
        for channel, frame in self._outgoing.read():
            reconnector = self._reconnectors.get(channel.endpoint)
            if reconnector is None or reconnector.channel is not channel:
                continue
            link = reconnector.link
            if not frame:
                reconnector.asked_to_reconnect()
                self._attend(reconnector)
            elif channel is not link.channel:  # nothing else on a sealed channel can be trusted
                continue
            elif link.take_progress(frame):
                for each in self._links[link].reconnectors:
                    each.answered()
            else:
                for by_coordinator in True, False:
                    purpose = f"rejection {by_coordinator}"
                    if frame == self._name(purpose, link.uid, self._context.uid):
                        rejections.append((link, by_coordinator))
        for link, by_coordinator in sorted(rejections, key=lambda each: not each[1]):
            self.on_rejected(link, by_coordinator)

    def restored(self, link: Link, seconds: float) -> None:
        link.reconnections += 1
        state, level = self._links[link], logging.INFO
        if time.monotonic() - state.warned_at > tuning.RECONNECTION_WARNING_SECONDS:
            state.warned_at, level = time.monotonic(), logging.WARNING
        log.log(level, "Restored the connection to %r after %.2f s", link.name, seconds)

    def confirms_loss(self, link: Link, seconds: float) -> bool:
        return self.confirms(link.uid, seconds)

    def give_up(self, link: Link, reason: str, is_certain: bool = False) -> None:
        self._control.post(self._take_last_words, link, reason, is_certain)

    def _take_last_words(self, link: Link, reason: str, is_certain: bool) -> None:
        self._read_answers()
        self.loop.drain()
        # Posted, so that it comes after the notices that were just read.
        self._control.post(self.on_broken, link, reason, is_certain)

    def _repair(self) -> None:
        self._is_repairing = False
        self._read_monitor()
        for reconnector in list(self._unsettled):
            if reconnector.is_in_a_hurry():
                reconnector.tick()
                self._attend(reconnector)

    def _tick(self) -> None:
        # A tick looks at every link, so with many they come less often.
        pause = min(len(self._links) / tuning.LINKS_PER_SECOND, self.timeout / tuning.LEAST_TICKS)
        self._control.after(max(pause, tuning.TICK_SECONDS), self._tick)
        self._read_monitor()
        self._read_answers()
        for reconnector in self._reconnectors.values():
            if reconnector.channel.session.retained_bytes:
                self._unsettled[reconnector] = None
        for place, reconnector in enumerate(list(self._unsettled)):
            if place >= tuning.CHANNELS_PER_TICK and not reconnector.is_watched:
                continue
            reconnector.tick()
            del self._unsettled[reconnector]
            if reconnector.is_settled():
                reconnector.rest()
            else:
                self._unsettled[reconnector] = None  # at the back of the queue
                self._attend(reconnector)
        self.loop.read_unannounced()
        drop_idle_segments(self.segments)
        trim_sparse_segments()
        keep_spares(tuning.SPARE_BLOCK_SECONDS)
        for listener in self.tick_listeners:
            listener()

    def close(self, patience: float) -> None:
        """Stop the pool and forget the sockets. The control thread must have stopped."""
        for link in list(self._links):
            self.close_link(link, "this worker has shut down")
        self._outgoing.detach()
        keep_spares(0)
        self.loop.close(RpcError("This worker has shut down."), patience)
        if self._folder:
            self._folder.remove()

    def detach(self) -> None:
        """In a forked child: never touch the parent's sockets again."""
        self._outgoing.detach()
        self.loop.detach()
        if self._folder:
            self._folder.let_go()


def _connection(peer: Contact, security: SocketOptions, heartbeat_ms: int) -> SocketOptions:
    return [*security, (zmq.IPV6, ":" in peer.address), (zmq.HEARTBEAT_IVL, heartbeat_ms)]
