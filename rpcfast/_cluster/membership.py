"""Agreement on who is in the group. No sockets, threads or clocks.

Each member keeps a log of facts: "joined" and "gone". It sends the facts that the coordinator
has not had from it, and the coordinator sends its own to everyone. Facts only accumulate, so
survivors end up with the same ones whichever coordinators die on the way. Nothing is accepted
from a worker that is gone; when two accuse each other, the first to reach the coordinator wins.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

PROTOCOL = 3
Fact = tuple[Any, ...]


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
    at_door: bool = True  # it can listen at the group's address


class Membership:
    def __init__(
        self,
        own: int,
        cards: Iterable[Member],
        send: Callable[[int, list[Fact]], None],
        on_joined: Callable[[Member], None],
        on_gone: Callable[[Member, str, bool], None],
    ) -> None:
        """`on_gone(card, reason, left)`: `left` is for a worker that shut down. It may be us."""
        self.own = own
        self.live = {card.uid: card for card in cards}
        self.gone: dict[int, Member | None] = {}
        self._send, self._on_joined, self._on_gone = send, on_joined, on_gone
        self._log: list[Fact] = []
        self._told: dict[int, int] = {}
        self.coordinator = self._elect()

    def _elect(self, without: int | None = None) -> int:
        others = self.live.keys() - {without}
        return min(others, key=lambda uid: (self.live[uid].seniority, uid), default=self.own)

    def may_expel_us(self, uid: int) -> bool:
        """Whether this worker coordinates the group once we are out of it."""
        return uid == self._elect(without=self.own)

    def accuse_anyone(self, facts: Iterable[Fact]) -> bool:
        """Whether these facts call a live member lost."""
        return any(fact[0] == "gone" and fact[1] in self.live and not fact[3] for fact in facts)

    def history(self) -> list[Fact]:
        """What a newcomer must learn besides the live members."""
        return list(self._log)

    def add(self, card: Member) -> None:
        self.learn([("joined", tuple(card))])

    def remove(self, uid: int, reason: str, left: bool = False) -> None:
        self.learn([("gone", uid, reason, left)])

    def learn(self, facts: Iterable[Fact]) -> None:
        facts = list(facts)
        leaving = {fact[1] for fact in facts if fact[0] == "gone"}
        for fact in facts:
            if self.own not in self.live:
                return
            if fact[0] == "gone":
                self._note_gone(*fact[1:])
            else:
                self._note_joined(Member(*fact[1]), fact[1][0] in leaving)
        if self.own in self.live:
            self._spread()

    def _note_joined(self, card: Member, already_gone: bool) -> None:
        if card.uid in self.live or card.uid in self.gone or already_gone:
            return
        self._log.append(("joined", tuple(card)))
        self.live[card.uid] = card
        self.coordinator = self._elect()
        self._on_joined(card)

    def _note_gone(self, uid: int, reason: str, left: bool) -> None:
        if uid in self.gone:
            return
        self._log.append(("gone", uid, reason, left))
        card = self.gone[uid] = self.live.pop(uid, None)
        self._told.pop(uid, None)
        self.coordinator = self._elect()
        if card is not None:
            self._on_gone(card, reason, left)

    def _spread(self) -> None:
        for uid in list(self.live) if self.coordinator == self.own else [self.coordinator]:
            news = self._log[self._told.get(uid, 0) :]
            if news and uid != self.own:
                self._told[uid] = len(self._log)
                self._send(uid, news)
