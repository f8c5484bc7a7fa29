"""Ties membership to links and calls. Everything here runs on the control thread."""

import logging
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from rpcfast._cluster import tuning
from rpcfast._cluster.failure_detector import FailureDetector
from rpcfast._cluster.membership import Cause, Member, Membership, Update
from rpcfast._cluster.shutdown import ClientShutdown, GroupShutdown, Shutdown, SoloShutdown
from rpcfast._config.worker_info import FIRST_CLIENT_RANK, WorkerInfo
from rpcfast._rpc.agent import GROUP, Agent
from rpcfast._rpc.peer import Peer
from rpcfast._rpc.plugins import Plugin
from rpcfast._runtime.future import Future, try_set_result
from rpcfast._transport import addresses
from rpcfast._transport.link import Link
from rpcfast._transport.transport import Contact, Transport

log = logging.getLogger("rpcfast")
PYTHON = f"{sys.implementation.name} {sys.version_info[0]}.{sys.version_info[1]}"


class GroupState(NamedTuple):
    """What a worker is told when it is admitted."""

    group_id: int
    world_size: int | None
    members: list[Any]
    history: list[Any]


class Group(Plugin):
    """`listeners` hear of each member that has "joined", "left" or is "lost", and
    `client_listeners` of each client. `departure_listeners` get the uid and the Cause of each
    member that goes, and get them again if a suspicion later proves true.
    """

    def __init__(
        self,
        agent: Agent,
        transport: Transport,
        own: int,
        state: GroupState,
        rendezvous_address: str,
        is_star: bool,
    ) -> None:
        """With `is_star`, members deal with the coordinator alone."""
        self.is_star = is_star
        self.key = GROUP
        self._agent, self._transport = agent, transport
        self.id, self.world_size = state.group_id, state.world_size
        self.rendezvous_address = rendezvous_address
        self.highest_log_level = logging.WARNING  # for the loss of another member
        self.listeners: list[Callable[[str, WorkerInfo], None]] = []
        self.client_listeners: list[Callable[[str, WorkerInfo], None]] = []
        self.departure_listeners: list[Callable[[int, Cause], None]] = []
        self.reached: Future[bool] = Future()  # whether the coordinator can connect to a client
        self.on_member_added: Callable[[int, int], None] | None = None
        self._goodbye_done: Future[None] = Future()
        self._yet_to_answer: set[int] | None = None  # of those we said goodbye to

        members = [Member(*fields) for fields in state.members]
        elastic = self.world_size is None
        self.membership = Membership(
            own,
            members,
            self._send_updates,
            self._joined,
            self._gone,
            self._departed,
            self._forgotten,
            elastic,
        )
        of_member = SoloShutdown if elastic else GroupShutdown
        self.shutdown: Shutdown = (ClientShutdown if self.membership.is_client else of_member)(
            agent, self.membership, self.send
        )
        self._detector = FailureDetector(
            self.membership, transport.timeout, self, self.send, is_star
        )
        transport.confirms = self._detector.confirms
        self.shutdown.finished.add_done_callback(lambda _: try_set_result(self.reached, False))
        transport.on_broken, transport.on_rejected = self._broken, self._rejected
        for member in members:
            self._open(member)
        agent.own = agent.peers[own]
        contact = Contact(*next(each for each in members if each.uid == own).contact)
        self.own_address = contact.address or rendezvous_address
        self.own_endpoint = addresses.tcp_endpoint(self.own_address, contact.port)
        self.membership.learn(map(tuple, state.history))
        self._connect()
        self.tick_listeners = transport.tick_listeners
        self.tick_listeners.append(self._tick)

    def send(self, uid: int, kind: str, *details: Any) -> None:
        if peer := self._agent.peers.get(uid):
            self._agent.caller.notify(peer, GROUP, (kind, *details))

    def notice(self, peer: Peer, data: Any) -> None:
        kind, *details = data
        # Interned, or Python's cache of attributes would keep thousands of copies of these names.
        ours, shutdowns = sys.intern(f"_on_{kind}"), sys.intern(f"on_{kind}")
        handler = getattr(self, ours, None) or getattr(self.shutdown, shutdowns)
        handler(peer.uid, *details)

    def _send_updates(self, uid: int, updates: list[Update]) -> None:
        self.send(uid, "updates", updates)

    def _on_updates(self, sender: int, updates: list[Update]) -> None:
        # A worker that can send but not receive accuses everyone, so it must show that it hears.
        membership = self.membership
        if sender != membership.coordinator and membership.accuse_anyone(updates):
            self.send(sender, "challenge", updates)
        else:
            self._on_confirmed_updates(sender, updates)

    def _on_challenge(self, sender: int, updates: list[Update]) -> None:
        self.send(sender, "confirmed_updates", updates)

    def _on_confirmed_updates(self, sender: int, updates: list[Update]) -> None:
        if not self.shutdown.finished.done():
            self._agent.loop.drain()  # news of a loss must not overtake a worker's last replies
            self.membership.learn(updates, sender)

    def _on_add_member(self, sender: int, member: tuple[Any, ...]) -> None:
        self.membership.add(Member(*member))
        self.send(sender, "member_added", member[0])

    def _on_member_added(self, sender: int, added: int) -> None:
        if self.on_member_added:
            self.on_member_added(sender, added)

    def _on_ping(self, sender: int) -> None:
        self.send(sender, "pong")

    def _on_pong(self, _sender: int) -> None:
        try_set_result(self.reached, True)

    def _open(self, member: Member) -> Peer:
        contact = Contact(*member.contact)
        link = self._transport.open_link(
            contact._replace(address=contact.address or self.rendezvous_address)
        )
        link.name = member.name
        # Code cannot travel by value between versions of Python, so there it goes by name.
        known = set(member.definitions) if member.python == PYTHON else None
        peer = self._agent.add_peer(link, WorkerInfo(member.name, member.rank), known)
        self._transport.accept(link)
        return peer

    def _connect(self) -> None:
        """The coordinator and each of the others see one another die, even if they never talk."""
        membership = self.membership
        if not membership.live:
            return
        self._detector.members_changed()
        leading = membership.coordinator == membership.own
        for uid in [*membership.live, *membership.clients] if leading else [membership.coordinator]:
            self._agent.peers[uid].link.connect()
        if membership.is_client and not self.reached.done():
            self.send(membership.coordinator, "ping")  # it may be a new one

    def watch(self, uid: int, silence: float) -> None:
        link = self._agent.peers[uid].link
        self._transport.watch(link, silence)
        if not link.sent_bytes:
            self.send(uid, "hello")

    def unwatch(self, uid: int) -> bool:
        return self._transport.unwatch(self._agent.peers[uid].link)

    def _on_hello(self, _sender: int) -> None:
        """A worker says goodbye to those it has heard from, so a watcher makes itself heard."""

    def _tick(self) -> None:
        peers = self._agent.peers
        waiting = {uid: peer.link.received_bytes for uid, peer in peers.items() if peer.awaited}
        waiting |= self._transport.unanswered()
        waiting.pop(self.membership.own, None)
        if not self.shutdown.finished.done():
            self._detector.tick(self._agent.control.clock, self._transport.outages(), waiting)

    def _on_check(self, sender: int, suspect: int, seconds: float) -> None:
        self._detector.on_check(sender, suspect, seconds)

    def _on_checked(self, sender: int, suspect: int, reached: bool) -> None:
        self._detector.on_checked(sender, suspect, reached)

    def _joined(self, member: Member) -> None:
        log.info("Worker %r joined as rank %d", member.name, member.rank)
        peer = self._open(member)
        # A newcomer is admitted without waiting for clients. So it may have written to this client
        # already, and a member may name it to a client that the coordinator has yet to tell.
        if self.membership.is_client:
            self._transport.ask_to_resend(peer.link)
        elif self.membership.coordinator != self.membership.own:
            for uid in self.membership.clients:
                if self._agent.peers[uid].link.connected:
                    self._send_updates(uid, [("joined", tuple(member))])
        self._changed("joined", peer.info)

    def _gone(self, member: Member, reason: str, cause: Cause) -> None:
        membership, left = self.membership, cause is Cause.LEFT
        if member.uid == membership.own:
            self._expelled(reason)
            return
        level = logging.INFO if left or member.is_client else logging.WARNING
        level = min(level, self.highest_log_level)
        log.log(level, "Lost %r: %s (reported by %r)", member.name, reason, self._agent.own.name)
        peer = self._agent.peers[member.uid]
        self._drop(peer, reason)
        if not left:
            self._transport.reject(peer.link, membership.coordinator == membership.own)
        if not membership.live:  # a client has outlived its group
            self.shutdown.finish()
        self._changed("left" if left else "lost", peer.info)
        self._departed(member.uid, cause)

    def _departed(self, uid: int, cause: Cause) -> None:
        if 0 <= self.membership.departed[uid].rank < FIRST_CLIENT_RANK:
            for listener in list(self.departure_listeners):
                listener(uid, cause)

    def _forgotten(self, member: Member) -> None:
        self._agent.forget_peer(member.uid)

    def _drop(self, peer: Peer, reason: str) -> None:
        if peer.lost_because is None:
            self._transport.close_link(peer.link, reason)
            self._agent.lose_peer(peer, reason, self.membership.is_out)

    def _changed(self, event: str, worker: WorkerInfo) -> None:
        self._connect()
        self.shutdown.members_changed()
        self._announce(event, worker)

    def _announce(self, event: str, worker: WorkerInfo) -> None:
        is_other_client = worker.id >= FIRST_CLIENT_RANK and worker != self._agent.own.info
        for listener in list(self.client_listeners if is_other_client else self.listeners):
            listener(event, worker)

    def _expelled(self, reason: str) -> None:
        name = self._agent.own.name
        log.error("The group has declared this worker, %r, lost: %s", name, reason)
        for peer in self._agent.live_peers(clients=True):
            self._drop(peer, f"the group has declared this worker, {name!r}, lost")
            if peer is not self._agent.own:  # or one that missed the news would wait on us
                self._transport.reject(peer.link, False)
        self.shutdown.finish()
        self._announce("lost", self._agent.own.info)

    def _broken(self, link: Link, reason: str, is_certain: bool) -> None:
        if self.shutdown.finished.done():
            self._on_goodbye_ack(link.uid)
        else:
            self.membership.remove(link.uid, reason, Cause.DEAD if is_certain else Cause.SUSPECTED)

    def _rejected(self, link: Link, by_coordinator: bool, may_wait: bool = True) -> None:
        """A peer holds us lost. Only a coordinator speaks for the group."""
        if not self.membership.find(link.uid) or self.shutdown.finished.done():
            return
        if (by_coordinator or self.membership.is_client) and self.membership.may_expel_us(link.uid):
            accuser = self._agent.peers[link.uid].name
            self.membership.remove(self.membership.own, f"{accuser!r} could not reach it")
        elif may_wait:
            # Unless it hears nobody, the group is about to agree with it, or we are about to notice
            # that those senior to it have gone. To accuse it now would cost the group both of us.
            self._agent.control.after(
                tuning.CATCH_UP_SECONDS, self._rejected, link, by_coordinator, False
            )
        else:
            self.membership.remove(link.uid, f"it could not reach {self._agent.own.name!r}")

    def say_goodbye(self) -> Future[None]:
        """Tell those we have dealt with. The future is done when all such members have heard."""
        group_is_done = self.shutdown.finished.done() and isinstance(self.shutdown, GroupShutdown)
        self.shutdown.finish()
        self._yet_to_answer = set()
        for peer in self._agent.live_peers(clients=True):
            if peer is not self._agent.own and (peer.link.connected or peer.link.received_bytes):
                self.send(peer.uid, "goodbye", group_is_done)
                if not peer.is_client:
                    self._yet_to_answer.add(peer.uid)
        self._on_goodbye_ack(self.membership.own)
        return self._goodbye_done

    def _on_goodbye(self, sender: int, group_is_done: bool) -> None:
        self.send(sender, "goodbye_ack")
        if group_is_done and self.membership.is_client:
            live = self.membership.live
            self._on_confirmed_updates(
                sender, [("gone", uid, "it has shut down", Cause.LEFT.value) for uid in live]
            )
        elif group_is_done:
            self.shutdown.finish()
        if self.shutdown.finished.done():
            self._drop(self._agent.peers[sender], "it has shut down")
            self._on_goodbye_ack(sender)
        else:
            self.membership.remove(sender, "it has shut down", Cause.LEFT)

    def _on_goodbye_ack(self, sender: int) -> None:
        if self._yet_to_answer is not None:
            self._yet_to_answer.discard(sender)
            if not self._yet_to_answer:
                try_set_result(self._goodbye_done, None)
