"""Answers the door: founds the group, lets latecomers in, and serves visitors.

The coordinator keeps the door. If it is lost, its successor takes the door over where it can
(the same host, or `file://`). Everything here runs on the keeper.
"""

import logging
import pickle
import time
from functools import partial
from typing import Any

from rpcfast._future import Future, try_set_exception, try_set_result
from rpcfast._group import seating
from rpcfast._group.group import Group, Welcome
from rpcfast._group.membership import PROTOCOL, Card
from rpcfast._group.places import Place
from rpcfast._group.seating import Refusal
from rpcfast._net.door import Door, HungUp, Knock, Letter, NobodyThere, NotLetIn
from rpcfast._net.hub import Hub
from rpcfast._net.transport import Contact
from rpcfast._options import Options
from rpcfast._rpc import failures
from rpcfast._rpc.agent import Agent
from rpcfast.errors import StartupError

log = logging.getLogger("rpcfast")
_TICK_SECONDS = 0.25
_FAILURE_GRACE_SECONDS = 5  # a doomed start-up waits this long for the rest, to tell them why


class Moved(Exception):
    """The group already exists, and has a door at (address, port)."""


class Reception:
    def __init__(
        self, hub: Hub, agent: Agent, place: Place, options: Options, world_size: int | None
    ) -> None:
        self._hub, self._agent, self._place, self._options = hub, agent, place, options
        self._world_size = world_size
        self._door: Door | None = None
        self._side_door: Door | None = None
        self._signpost: Knock | None = None
        self._group: Group | None = None
        # While the group forms:
        self.founded: Future[Welcome] = Future()
        self._seats: dict[int, tuple[Card, bytes | None]] = {}
        self._refusals: dict[str, None] = {}
        self._doom: str | None = None
        self._early: list[tuple[Door, bytes, Letter, bytes]] = []
        # Afterwards: who waits at which door, and the members that have yet to meet them.
        self._latecomers: dict[int, tuple[Door, bytes, set[int]]] = {}

    def _open_door(self, address: str, *ports: int) -> Door:
        address = self._options.bind_address or address
        return Door(self._hub, self._agent.keeper, address, ports, self._knocked)

    def claim_door(self, by_right: bool) -> str | None:
        """Try to open the group's door here, and return its address."""
        claimed = self._place.claim(self._open_door, by_right=by_right)
        if claimed is None:
            return None
        self._door, address = claimed
        return address

    def _knocked(self, door: Door, visitor: bytes, letter: Letter, payload: bytes) -> None:
        kind = letter.get("kind")
        if letter.get("job") and self._place.job and letter["job"] != self._place.job:
            door.answer(visitor, {"kind": "other_job"})
        elif kind == "signpost":
            if self._group is None and letter["world_size"] == self._world_size:
                try_set_exception(self.founded, Moved(letter["address"], letter["port"]))
        elif self._group is None and (not self._seats or self.founded.done()):
            self._early.append((door, visitor, letter, payload))
        elif kind == "visit":
            self._serve_visit(door, visitor, letter, payload)
        else:
            try:
                seating.check_terms(letter, self._world_size, self._options.encrypt)
                if self._group is None:
                    self._seat_founder(Card(*letter["card"]), visitor)
                else:
                    self._admit(self._group, door, visitor, letter)
            except Refusal as refusal:
                self._refusals[str(refusal)] = None
                answer = {"kind": "refused", "reason": str(refusal), "may_pass": refusal.may_pass}
                door.answer(visitor, answer)

    def _answer_early_knocks(self) -> None:
        early, self._early = self._early, []
        for knock in early:
            self._knocked(*knock)

    # Founding

    def found(self, own: Card) -> None:
        self._seat_founder(own, None)
        self._answer_early_knocks()

    def _seat_founder(self, card: Card, visitor: bytes | None) -> None:
        if card.rank in self._seats or len(self._seats) + 1 == self._world_size:
            self._report_progress()  # which also frees the seats of those who have gone
        seated = [each for each, _ in self._seats.values()]
        seating.check_rank_is_free(card, seated)
        self._seats[card.rank] = card, visitor
        try:
            seating.check_name_is_free(card, seated)
        except Refusal as refusal:
            self._doom = f"rank {card.rank} has a {refusal}"
            self._agent.keeper.after(_FAILURE_GRACE_SECONDS, self.give_up, self._doom)
        if len(self._seats) < (self._world_size or 1):
            if len(self._seats) == 1:
                self._agent.keeper.after(_TICK_SECONDS, self._keep_reporting)
        elif self._doom:
            self.give_up(self._doom)
        else:
            cards = [each for each, _ in self._seats.values()]
            welcome = Welcome(self._hub.uid, self._world_size, cards, [])
            self._tell_founders({"kind": "welcome", "welcome": welcome})
            try_set_result(self.founded, welcome)

    def progress(self) -> str:
        missing = sorted(set(range(self._world_size or 0)) - self._seats.keys())
        refusals = "".join(f"; a worker was refused because of this: {r}" for r in self._refusals)
        return f"missing ranks: {seating.show_ranks(missing)}{refusals}"

    def _report_progress(self) -> None:
        self._tell_founders({"kind": "waiting", "reason": self.progress()})

    def _keep_reporting(self) -> None:
        if not self.founded.done():
            self._report_progress()
            self._agent.keeper.after(_TICK_SECONDS, self._keep_reporting)

    def _tell_founders(self, letter: Letter) -> None:
        for rank, (_, visitor) in list(self._seats.items()):
            if visitor and self._door and not self._door.answer(visitor, letter):
                del self._seats[rank]

    def give_up(self, reason: str, kind: type[StartupError] = StartupError) -> None:
        if not self.founded.done():
            reason = f"The group did not form: {self._doom or reason}."
            self._tell_founders({"kind": "failed", "reason": reason})
            self.founded.set_exception(kind(reason))

    # A running group

    def attend(self, group: Group) -> None:
        self._group = group
        self._seats.clear()
        group.on_met = self._met
        group.listeners.append(lambda *_: self._agent.keeper.post(self._review))
        self._agent.keeper.every(_TICK_SECONDS, self._review)
        self._answer_early_knocks()

    def _admit(self, group: Group, door: Door, visitor: bytes, letter: Letter) -> None:
        if group.ending.finished.done() or (self._world_size and letter["avoid"] == group.id):
            door.answer(visitor, {"kind": "later"})
            return
        card = seating.seat_latecomer(Card(*letter["card"]), group.membership, self._world_size)
        others = group.membership.live.keys() - {card.uid, self._hub.uid}
        # Frames from an unknown sender are dropped, so all must know it before it may speak.
        self._latecomers[card.uid] = door, visitor, others
        group.membership.add(card)
        for uid in others:
            group.send(uid, "introduce", tuple(card))
        self._review()

    def _met(self, member: int, newcomer: int) -> None:
        if newcomer in self._latecomers:
            self._latecomers[newcomer][2].discard(member)
            self._review()

    def _review(self) -> None:
        group = self._group
        if group is None or group.ending.finished.done():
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
        if group.membership.coordinator == self._hub.uid:
            self._keep_door(group)
        elif not self._latecomers:
            self.close()

    def _welcome(self, group: Group) -> Welcome:
        cards = list(group.membership.live.values())
        if Contact(*group.membership.live[self._hub.uid].contact).address:
            # The door has moved, so "the door's host" would mislead a newcomer.
            contacts = [Contact(*card.contact) for card in cards]
            cards = [
                card._replace(contact=list(c._replace(address=c.address or group.door_address)))
                for card, c in zip(cards, contacts, strict=True)
            ]
        return Welcome(group.id, self._world_size, cards, group.membership.history())

    def _keep_door(self, group: Group) -> None:
        if self._door is not None:
            return
        try:
            spots = self._place.spots()
            if self.claim_door(by_right=False) is None and self._world_size and spots:
                self._post_signpost(group, spots[0].address, spots[0].port)
        except (OSError, StartupError) as error:
            log.debug("Cannot take over the group's address yet: %s", error)

    def _post_signpost(self, group: Group, address: str, port: int) -> None:
        """A restarted rank 0 would wait for a new group at its address. Point it to this one."""
        own = Contact(*group.membership.live[self._hub.uid].contact)
        own_address = own.address or group.door_address
        if self._side_door is None:
            first, last = self._options.port_range or (0, 0)
            listen_at = own_address if self._place.loopback else "*"
            self._side_door = self._open_door(listen_at, *range(first, last + 1))
        if self._signpost is None:
            self._signpost = Knock(self._hub, address, port)
            where = {"address": own_address, "port": self._side_door.port}
            terms = {"job": self._place.job, "world_size": self._world_size}
            self._signpost.send({"kind": "signpost", **where, **terms})
        try:
            self._signpost.receive(time.monotonic())
        except (NobodyThere, NotLetIn, HungUp):
            self._signpost.close()
            self._signpost = None

    def close(self) -> None:
        if self._door:
            self._place.vacate()
        for opening in self._door, self._side_door, self._signpost:
            if opening:
                opening.close()
        self._door = self._side_door = self._signpost = None

    # Visitors

    def _serve_visit(self, door: Door, visitor: bytes, letter: Letter, payload: bytes) -> None:
        if self._group is None or letter.get("protocol") != PROTOCOL:
            forming = f"the group is still forming ({self.progress()})"
            reason = forming if self._group is None else "the group runs another version of rpcfast"
            door.answer(visitor, {"kind": "refused", "reason": reason})
            return
        answer = partial(self._agent.keeper.post, door.answer, visitor)
        self._agent.loop.fork(_run_visit, (payload, answer))


def _run_visit(payload: bytes, answer: Any) -> None:
    try:
        function, args = pickle.loads(payload)
        result = pickle.dumps(function(*args))
    except Exception as error:
        answer({"kind": "raised", "report": failures.report(error)})
    else:
        answer({"kind": "returned"}, result)
