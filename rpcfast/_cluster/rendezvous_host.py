"""Answers the door: founds the group, lets latecomers in, and serves visitors.

The door is kept by the senior member among those that can listen at the group's address. When no
such member is left, the coordinator opens a side door and keeps a signpost to it at that address.
Everything here runs on the control thread.
"""

import logging
import pickle
from collections.abc import Callable, Iterable
from functools import partial

from rpcfast._cluster import rank_assignment
from rpcfast._cluster.bootstrap import Bootstrap, Moved
from rpcfast._cluster.group import Group, Welcome
from rpcfast._cluster.locations import Endpoint, FileLocation, Location
from rpcfast._cluster.membership import PROTOCOL, Member
from rpcfast._cluster.rank_assignment import Refusal
from rpcfast._cluster.redirect import Redirect
from rpcfast._config.options import Options
from rpcfast._rpc.agent import Agent
from rpcfast._serialize import exceptions
from rpcfast._transport import addresses
from rpcfast._transport.context import SecureContext
from rpcfast._transport.rendezvous import Letter, RendezvousServer
from rpcfast._transport.transport import Contact
from rpcfast.errors import StartupError

log = logging.getLogger("rpcfast")
_TICK_SECONDS = 0.25


class RendezvousHost:
    def __init__(
        self,
        context: SecureContext,
        agent: Agent,
        place: Location,
        options: Options,
        world_size: int | None,
    ) -> None:
        self._context, self._agent, self._place, self._options = context, agent, place, options
        self._world_size = world_size
        self._door: RendezvousServer | None = None
        self._side_door: RendezvousServer | None = None
        self._signpost: Redirect | None = None
        self._group: Group | None = None
        # While the group forms:
        self._founding: Bootstrap | None = None
        self._avoids: Callable[[], int | None] = lambda: None
        self._early: list[tuple[RendezvousServer, bytes, Letter, bytes]] = []
        # Afterwards: who waits at which door, and the members that have yet to meet them.
        self._latecomers: dict[int, tuple[RendezvousServer, bytes, set[int]]] = {}

    def _open_door(self, address: str, ports: Iterable[int]) -> RendezvousServer:
        return RendezvousServer(self._context, self._agent.control, address, ports, self._knocked)

    def claim_door(self, spots: list[Endpoint], by_right: bool) -> str | None:
        """Try to open the group's door here, and return its address."""
        claimed = self._place.claim(self._open_door, spots, by_right=by_right)
        if claimed is None:
            return None
        self._door, address = claimed
        return address

    def _knocked(
        self, door: RendezvousServer, visitor: bytes, letter: Letter, payload: bytes
    ) -> None:
        kind, founding = letter.get("kind"), self._founding
        forming = founding is not None and not founding.outcome.done()
        if letter.get("job") and self._place.job and letter["job"] != self._place.job:
            door.answer(visitor, {"kind": "other_job"})
        elif self._group is None and not (forming and (self._world_size or kind == "signpost")):
            self._early.append((door, visitor, letter, payload))
        elif kind == "signpost":
            self._read_signpost(door, visitor, letter)
        elif kind == "visit":
            self._serve_visit(door, visitor, letter, payload)
        else:
            try:
                rank_assignment.check_terms(letter, self._world_size, self._options.encrypt)
                if self._group:
                    self._admit(self._group, door, visitor, letter)
                elif founding:
                    founding.seat(Member(*letter["card"]), visitor)
            except Refusal as refusal:
                if founding:
                    founding.note_refusal(refusal)
                answer = {"kind": "refused", "reason": str(refusal), "may_pass": refusal.may_pass}
                door.answer(visitor, answer)

    def _answer_early_knocks(self) -> None:
        early, self._early = self._early, []
        for knock in early:
            self._knocked(*knock)

    # Bootstrap

    def found(self, own: Member, avoids: Callable[[], int | None]) -> Bootstrap:
        """`avoids()` is a group that this worker must not be led back into."""
        assert self._door is not None
        founding = Bootstrap(self._agent.control, self._door, own, self._world_size)
        self._founding, self._avoids = founding, avoids
        if self._world_size == 1:
            founding.complete()
        elif self._world_size is None:
            self._agent.control.after(self._place.signpost_seconds, founding.complete)
        self._answer_early_knocks()
        return founding

    def _read_signpost(self, door: RendezvousServer, visitor: bytes, letter: Letter) -> None:
        door.answer(visitor, {"kind": "noted", "group": self._group and self._group.id})
        fits = letter.get("protocol") == PROTOCOL and letter["world_size"] == self._world_size
        if self._founding and fits and letter["group"] != self._avoids():
            self._founding.call_off(Moved(letter["address"], letter["port"]))

    # A running group

    def attend(self, group: Group) -> None:
        self._group, self._founding = group, None
        group.on_met = self._met
        group.listeners.append(lambda *_: self._agent.control.post(self._review))
        self._agent.control.every(_TICK_SECONDS, self._review)
        self._answer_early_knocks()

    def _admit(self, group: Group, door: RendezvousServer, visitor: bytes, letter: Letter) -> None:
        if group.shutdown.finished.done() or letter["avoid"] == group.id:
            door.answer(visitor, {"kind": "later"})
            return
        card = rank_assignment.seat_latecomer(
            Member(*letter["card"]), group.membership, self._world_size
        )
        if door is self._door and not addresses.is_local(group.door_address):
            card = _with_address(card, self._own_address(group))  # the door has changed hosts
        others = group.membership.live.keys() - {card.uid, self._context.uid}
        # Frames from an unknown sender are dropped, so all must know it before it may speak.
        self._latecomers[card.uid] = door, visitor, others
        group.membership.add(card)
        for uid in others:
            group.send(uid, "introduce", tuple(card))
        self._review()

    def _met(self, member: int, newcomer: int) -> None:
        if newcomer in self._latecomers:
            self._latecomers[newcomer][2].discard(member)
            if not self._latecomers[newcomer][2]:
                self._review()

    def _review(self) -> None:
        group = self._group
        if group is None or group.shutdown.finished.done():
            self.close()
            return
        live = group.membership.live
        for uid, (door, visitor, others) in list(self._latecomers.items()):
            busy = [live[other].name for other in others if other in live]
            if uid in live and busy:
                reason = f"these members have not answered: {', '.join(busy)}"
                door.answer(visitor, {"kind": "waiting", "reason": reason})
                continue
            del self._latecomers[uid]
            if uid not in live:
                door.answer(visitor, {"kind": "later"})
            elif not door.answer(visitor, {"kind": "welcome", "welcome": self._welcome(group)}):
                group.membership.remove(uid, "it gave up joining", left=True)
        doorkeeper = min(live.values(), key=lambda c: (not c.at_door, c.seniority, c.uid))
        if doorkeeper.uid == self._context.uid:
            self._keep_door(group, doorkeeper.at_door)
        elif not self._latecomers:
            self.close()

    def _own_address(self, group: Group) -> str:
        return (
            Contact(*group.membership.live[self._context.uid].contact).address or group.door_address
        )

    def _welcome(self, group: Group) -> Welcome:
        cards = list(group.membership.live.values())
        if not addresses.is_local(group.door_address):
            # The door has changed hosts, so "the door's host" would mislead a newcomer.
            cards = [_with_address(card, group.door_address) for card in cards]
        return Welcome(group.id, self._world_size, cards, group.membership.history())

    def _keep_door(self, group: Group, at_door: bool) -> None:
        if self._door is not None:
            return
        try:
            place = self._place
            if isinstance(place, FileLocation):
                # A port tells by itself whether it is taken. A file may name a door long gone.
                spots = place.spots()
                vacant = all(int(spot.job) in group.membership.gone for spot in spots)
                vacant |= bool(self._signpost and self._signpost.found_nobody)
            else:
                spots, vacant = [place.spot_at(group.door_address)], at_door
            if vacant and self.claim_door(spots, by_right=False):
                self._take_down_signpost()
            else:
                self._signpost = self._signpost or self._put_up_signpost(group, spots)
                self._signpost.tend()
        except (OSError, StartupError) as error:
            log.debug("Cannot take over the group's address yet: %s", error)

    def _put_up_signpost(self, group: Group, spots: list[Endpoint]) -> Redirect:
        if self._side_door is None:
            listen_at = self._place.listen_address(group.door_address)
            self._side_door = self._open_door(listen_at, self._place.free_ports)
        where = {"address": self._own_address(group), "port": self._side_door.port}
        terms = {"protocol": PROTOCOL, "world_size": self._world_size, "group": group.id}
        return Redirect(self._context, self._place, spots, where | terms)

    def _take_down_signpost(self) -> None:
        if self._signpost:
            self._signpost.close()
            self._signpost = None

    def close(self) -> None:
        self._take_down_signpost()
        if self._door:
            self._place.vacate()
        for door in self._door, self._side_door:
            if door:
                door.close()
        self._door = self._side_door = None

    # Visitors

    def _serve_visit(
        self, door: RendezvousServer, visitor: bytes, letter: Letter, payload: bytes
    ) -> None:
        if letter.get("protocol") != PROTOCOL:
            reason = "the group speaks another protocol version; install the same rpcfast here"
            door.answer(visitor, {"kind": "refused", "reason": reason})
        elif self._founding:
            door.answer(visitor, {"kind": "waiting", "reason": self._founding.progress()})
        else:
            answer = partial(self._agent.control.post, door.answer, visitor)
            self._agent.loop.spawn(_run_visit, (payload, answer))


def _with_address(card: Member, address: str) -> Member:
    contact = Contact(*card.contact)
    return card._replace(contact=list(contact._replace(address=contact.address or address)))


def _run_visit(payload: bytes, answer: Callable[..., None]) -> None:
    try:
        function, args = pickle.loads(payload)
        result = pickle.dumps(function(*args))
    except Exception as error:
        answer({"kind": "raised", "report": exceptions.report(error)})
    else:
        answer({"kind": "returned"}, result)
