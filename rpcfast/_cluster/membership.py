"""Agreement on who is in the group. No sockets, threads or clocks.

Each member keeps a log of updates: "joined" and "gone". It sends the updates that the coordinator
has not had from it, and the coordinator sends its own to everyone. No update is ever undone, so
survivors end up with the same members whichever coordinators die on the way. Nothing is accepted
from a worker that is gone; when two accuse each other, the first to reach the coordinator wins.

Of a worker that went long ago only its uid and rank are kept, so that it cannot come back.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from rpcfast._cluster import tuning

PROTOCOL = 4
Update = tuple[Any, ...]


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


class Membership:
    def __init__(
        self,
        own: int,
        members: Iterable[Member],
        send: Callable[[int, list[Update]], None],
        on_joined: Callable[[Member], None],
        on_gone: Callable[[Member, str, bool], None],
        on_forgotten: Callable[[Member], None],
        elastic: bool,
    ) -> None:
        """`on_gone(member, reason, left)`: `left` is for a worker that shut down. It may be us."""
        self.own = own
        self.live = {member.uid: member for member in members}
        self.gone: dict[int, Member] = {}  # the latest to go, oldest first
        self.departed: dict[int, int] = {}  # the ranks of all that went; -1 if we never knew it
        self._send, self._on_joined, self._on_gone = send, on_joined, on_gone
        self._on_forgotten, self._elastic = on_forgotten, elastic
        self._log: dict[int, tuple[int, Update]] = {}  # by uid, its last update; in numbered order
        self._count = 0
        self._told: dict[int, int] = {}  # the number of the last update that each was sent
        self.coordinator = self._elect()

    def _elect(self, without: int | None = None) -> int:
        others = self.live.keys() - {without}
        return min(others, key=lambda uid: (self.live[uid].seniority, uid), default=self.own)

    def may_expel_us(self, uid: int) -> bool:
        """Whether this worker coordinates the group once we are out of it."""
        return uid == self._elect(without=self.own)

    def accuse_anyone(self, updates: Iterable[Update]) -> bool:
        """Whether these updates call a live member lost."""
        return any(
            update[0] == "gone" and update[1] in self.live and not update[3] for update in updates
        )

    def history(self) -> list[Update]:
        """What a new member must learn besides the live members."""
        return [update for _, update in self._log.values()]

    def add(self, member: Member) -> None:
        self.learn([("joined", tuple(member))])

    def remove(self, uid: int, reason: str, left: bool = False) -> None:
        self.learn([("gone", uid, reason, left)])

    def learn(self, updates: Iterable[Update]) -> None:
        updates = list(updates)
        leaving = {update[1] for update in updates if update[0] == "gone"}
        for update in updates:
            if self.own not in self.live:
                return
            if update[0] == "gone":
                self._note_gone(*update[1:])
            else:
                self._note_joined(Member(*update[1]), update[1][0] in leaving)
        if self.own in self.live:
            self._disseminate()
            if leaving:
                self._forget_oldest()

    def _append(self, uid: int, update: Update) -> None:
        self._count += 1
        self._log.pop(uid, None)
        self._log[uid] = self._count, update

    def _note_joined(self, member: Member, already_gone: bool) -> None:
        if member.uid in self.live or member.uid in self.departed or already_gone:
            return
        self._append(member.uid, ("joined", tuple(member)))
        self.live[member.uid] = member
        self.coordinator = self._elect()
        self._on_joined(member)

    def _note_gone(self, uid: int, reason: str, left: bool) -> None:
        if uid in self.departed:
            return
        self._append(uid, ("gone", uid, reason, left))
        member = self.live.pop(uid, None)
        self.departed[uid] = member.rank if member else -1
        self._told.pop(uid, None)
        self.coordinator = self._elect()
        if member is not None:
            self.gone[uid] = member._replace(contact=[], definitions=[])
            self._on_gone(member, reason, left)

    def _disseminate(self) -> None:
        for uid in list(self.live) if self.coordinator == self.own else [self.coordinator]:
            told = self._told.get(uid, 0)
            if told < self._count and uid != self.own:
                self._told[uid] = self._count
                self._send(uid, self._updates_after(told))

    def _updates_after(self, number: int) -> list[Update]:
        newest = itertools.takewhile(lambda each: each[0] > number, reversed(self._log.values()))
        return [update for _, update in newest][::-1]

    def _forget_oldest(self) -> None:
        if old := list(self.gone.values())[: -tuning.DEPARTED_MEMBERS]:
            # A fixed group knows every rank for good, so its last holder stays.
            last_holders = {each.rank: each.uid for each in (self.gone | self.live).values()}
            for member in old:
                if self._elastic or last_holders[member.rank] != member.uid:
                    self._on_forgotten(self.gone.pop(member.uid))
        excess = len(self._log) - len(self.live) - len(self.gone) - tuning.DEPARTURE_UPDATES
        forgotten = (uid for uid in self._log if uid not in self.live and uid not in self.gone)
        for uid in list(itertools.islice(forgotten, max(excess, 0))):
            del self._log[uid]
