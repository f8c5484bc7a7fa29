"""Agreement on who is in the group. No sockets, threads or clocks.

Each member keeps a log of updates: "joined" and "gone". It sends the updates that the coordinator
has not had from it, and the coordinator sends its own to everyone. No update is ever undone, so
survivors end up with the same members whichever coordinators die on the way. Nothing is accepted
from a worker that is gone; when two accuse each other, the first to reach the coordinator wins.

A client joins and goes by the same updates, and hears them all. It never coordinates and never
sends any, so what it believes about a member binds nobody else.

Of a worker that went long ago only its uid and a Departure are kept, so that it cannot come back.
"""

import enum
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from rpcfast._cluster import tuning
from rpcfast._config.worker_info import FIRST_CLIENT_RANK

PROTOCOL = 5
Update = tuple[Any, ...]


class Cause(enum.StrEnum):
    """Why a worker is out of the group. Only a suspicion can change, into one of the others."""

    LEFT = "left"  # it shut down, and said so
    DEAD = "dead"  # its host refuses connections to it, or its supervisor has reaped it
    SUSPECTED = "suspected"  # it could not be reached, and may still be running


class Departure(NamedTuple):
    rank: int  # -1 if we never knew it
    cause: Cause


class Member(NamedTuple):
    """What the group knows about one incarnation of a worker. It is plain data, to travel."""

    uid: int
    name: str
    rank: int
    seniority: int  # the lowest is the coordinator
    contact: list[Any]
    host: str
    pid: int
    python: str
    definitions: list[int]
    can_host: bool = True  # it can listen at the group's address

    @property
    def is_client(self) -> bool:
        return self.rank >= FIRST_CLIENT_RANK


class Membership:
    def __init__(
        self,
        own: int,
        members: Iterable[Member],
        send: Callable[[int, list[Update]], None],
        on_joined: Callable[[Member], None],
        on_gone: Callable[[Member, str, Cause], None],
        on_certain: Callable[[int, Cause], None],
        on_forgotten: Callable[[Member], None],
        elastic: bool,
    ) -> None:
        """`on_gone(member, reason, cause)` may be about us. `on_certain(uid, cause)` follows it
        if a suspicion later proves true."""
        self.own = own
        self.live: dict[int, Member] = {}
        self.clients: dict[int, Member] = {}
        for member in members:
            (self.clients if member.is_client else self.live)[member.uid] = member
        self.is_client = own in self.clients
        self.gone: dict[int, Member] = {}  # the latest members to go, oldest first
        self._gone_clients: dict[int, Member] = {}  # apart, since they would crowd the others out
        self.departed: dict[int, Departure] = {}  # all that went
        self._send, self._on_joined, self._on_gone = send, on_joined, on_gone
        self._on_certain, self._on_forgotten, self._elastic = on_certain, on_forgotten, elastic
        self._log: dict[int, tuple[int, Update]] = {}  # by uid, its last update; in numbered order
        self._count = self._largest_size = 0
        self._told: dict[int, int] = {}  # the number of the last update that each was sent
        self.coordinator = self._elect()

    def find(self, uid: int) -> Member | None:
        """A member or a client that has not gone."""
        return self.live.get(uid) or self.clients.get(uid)

    @property
    def is_out(self) -> bool:
        """Whether this worker itself has been declared gone."""
        return self.own in self.departed

    def _elect(self, without: int | None = None) -> int:
        others = self.live.keys() - {without}
        return min(others, key=lambda uid: (self.live[uid].seniority, uid), default=self.own)

    def may_expel_us(self, uid: int) -> bool:
        """Any member may expel a client. A member yields only to the next coordinator."""
        return uid in self.live if self.is_client else uid == self._elect(without=self.own)

    def accuse_anyone(self, updates: Iterable[Update]) -> bool:
        """Whether these updates call a live member lost."""
        return any(
            update[0] == "gone" and update[1] in self.live and update[3] != Cause.LEFT
            for update in updates
        )

    def history(self) -> list[Update]:
        """What a new member must learn besides the live members."""
        return [update for _, update in self._log.values()]

    def add(self, member: Member) -> None:
        self.learn([("joined", tuple(member))])

    def remove(self, uid: int, reason: str, cause: Cause = Cause.SUSPECTED) -> None:
        self.learn([("gone", uid, reason, cause.value)])

    def learn(self, updates: Iterable[Update], sender: int | None = None) -> None:
        updates, count = list(updates), self._count
        self._largest_size = max(self._largest_size, len(self.live) + len(self.clients))
        leaving = {update[1] for update in updates if update[0] == "gone"}
        for update in updates:
            if self.is_out:
                return
            if update[0] == "gone":
                self._note_gone(update[1], update[2], Cause(update[3]))
            else:
                self._note_joined(Member(*update[1]), update[1][0] in leaving)
        if sender == self.coordinator and self._told.get(self.coordinator, 0) == count:
            self._told[self.coordinator] = self._count  # it needs no echo of its own news
        if not self.is_out:
            if not self.is_client:
                self._disseminate()
            if leaving:
                self._forget_oldest()

    def _append(self, uid: int, update: Update) -> None:
        self._count += 1
        self._log.pop(uid, None)
        self._log[uid] = self._count, update

    def _note_joined(self, member: Member, already_gone: bool) -> None:
        if self.find(member.uid) or member.uid in self.departed or already_gone:
            return
        self._append(member.uid, ("joined", tuple(member)))
        (self.clients if member.is_client else self.live)[member.uid] = member
        self.coordinator = self._elect()
        self._on_joined(member)

    def _note_gone(self, uid: int, reason: str, cause: Cause) -> None:
        known = self.departed.get(uid)
        if known and (known.cause is not Cause.SUSPECTED or cause is Cause.SUSPECTED):
            return
        self._append(uid, ("gone", uid, reason, cause.value))
        if known:
            self.departed[uid] = known._replace(cause=cause)
            self._on_certain(uid, cause)
            return
        member = self.live.pop(uid, None) or self.clients.pop(uid, None)
        self.departed[uid] = Departure(member.rank if member else -1, cause)
        self._told.pop(uid, None)
        self.coordinator = self._elect()
        if member is not None:
            gone = self._gone_clients if member.is_client else self.gone
            gone[uid] = member._replace(contact=[], definitions=[])
            self._on_gone(member, reason, cause)

    def _disseminate(self) -> None:
        leading = self.coordinator == self.own
        for uid in [*self.live, *self.clients] if leading else [self.coordinator]:
            told = self._told.get(uid, 0)
            if told < self._count and uid != self.own:
                self._told[uid] = self._count
                self._send(uid, self._updates_after(told))

    def _updates_after(self, number: int) -> list[Update]:
        newest = itertools.takewhile(lambda each: each[0] > number, reversed(self._log.values()))
        return [update for _, update in newest][::-1]

    def _forget_oldest(self) -> None:
        for uid in list(self._gone_clients)[: -tuning.DEPARTED_MEMBERS]:
            self._on_forgotten(self._gone_clients.pop(uid))
        if old := list(self.gone.values())[: -tuning.DEPARTED_MEMBERS]:
            # A fixed group knows every rank for good, so its last holder stays.
            last_holders = {each.rank: each.uid for each in (self.gone | self.live).values()}
            for member in old:
                if self._elastic or last_holders[member.rank] != member.uid:
                    self._on_forgotten(self.gone.pop(member.uid))
        # A member may miss updates when the coordinator dies. Nobody joins until it has heard, so
        # it misses no more departures than the group was large.
        kept = self.live, self.clients, self.gone
        excess = len(self._log) - sum(map(len, kept)) - self._largest_size
        forgotten = (uid for uid in self._log if not self.find(uid) and uid not in self.gone)
        for uid in list(itertools.islice(forgotten, max(excess, 0))):
            del self._log[uid]
