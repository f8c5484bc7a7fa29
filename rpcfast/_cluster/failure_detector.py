"""Decides which links get heartbeats, and whether a link that is down proves its peer lost.

No sockets, threads or clocks. Time comes from a clock that slows down while this worker is starved,
so a worker that is itself overloaded is in no hurry to accuse others.

A worker always watches the next two members by seniority, in a ring, so an idle group's heartbeats
do not grow with its size. It also watches a peer that keeps it waiting. When the last of those that
it watches in the ring is in doubt it watches twice as many, which finds the far side of a split in
a few steps. With any peer in doubt it does the same from the top, to find a living coordinator.

A peer is *in doubt* once its link has been down for half the timeout. Up to three *witnesses* then
try to reach it. At the timeout it is lost if a witness missed it and none reached it, or if there
is no witness to ask. Otherwise the link gets until three timeouts, after which one of its two ends
has to go, or calls between them would wait for ever.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from rpcfast._cluster.membership import Membership

NEIGHBOURS = 2
WITNESSES = 3
# As shares of the timeout:
_SILENCE = 0.3  # as long as a heartbeat would have taken to fail
_WATCH_PAUSE = 0.03  # between new watches of slow peers, which under overload are all of them
_DOUBT = 0.5
_CHECK = 0.4  # so that the answers are in by the timeout
_LONGEST_OUTAGE = 3


class Heartbeats(Protocol):
    def watch(self, uid: int, silence: float) -> None:
        """Until its first handshake, the link counts as having been down for `silence`."""

    def unwatch(self, uid: int) -> bool:
        """False if the link is busy, and stays watched."""


@dataclass
class _Doubt:
    asked_at: dict[int, float] = field(default_factory=dict)  # by witness
    reached: dict[int, bool] = field(default_factory=dict)


class FailureDetector:
    def __init__(
        self,
        membership: Membership,
        timeout: float,
        heartbeats: Heartbeats,
        send: Callable[..., None],
        is_star: bool = False,
    ) -> None:
        """`send(uid, kind, *details)` reaches that worker's `on_check` or `on_checked`.

        With `is_star`, members deal with the coordinator alone.
        """
        self._membership, self._timeout = membership, timeout
        self._heartbeats, self._send = heartbeats, send
        self._is_star = is_star
        self._now = self._next_watch_at = 0.0
        self._seniors: list[int] = []  # the other members, from the top
        self._ring: list[int] = []  # the same, from the one after us
        self._always: list[int] = []
        self._needed_at: dict[int, float] = {}  # when each watched link was last needed
        self._waiting: dict[int, tuple[object, float]] = {}  # its progress, and since when
        self._doubts: dict[int, _Doubt] = {}
        self._witnesses: list[int] = []
        self._checks: dict[tuple[int, int], float] = {}  # when to answer, by asker and suspect

    def members_changed(self) -> None:
        membership = self._membership
        order = sorted(membership.live, key=lambda uid: (membership.live[uid].seniority, uid))
        place = order.index(membership.own) if membership.own in membership.live else len(order)
        self._seniors = order[:place] + order[place + 1 :]
        self._ring = order[place + 1 :] + order[:place]
        leads = membership.coordinator == membership.own
        if membership.is_client or self._is_star:
            self._always, self._ring = self._seniors if leads else self._seniors[:1], []
        else:
            self._always = self._ring[:NEIGHBOURS]
        if leads:
            self._always = [*self._always, *membership.clients]
        self._watch(self._always, 0)

    def tick(self, now: float, down: Mapping[int, float], waiting: Mapping[int, object]) -> None:
        """`down` has the seconds for which each link has been down. `waiting` has the peers from
        which we expect something, each with a value that changes whenever it makes progress."""
        self._now, timeout = now, self._timeout
        self._waiting = {
            uid: known if (known := self._waiting.get(uid)) and known[0] == mark else (mark, now)
            for uid, mark in waiting.items()
        }
        self._watch_slow_peers()
        self._watch(self._always, 0)
        self._doubts = {
            uid: self._doubts.get(uid) or _Doubt()
            for uid, seconds in down.items()
            if seconds >= _DOUBT * timeout
        }
        if self._doubts:
            self._ask_witnesses()
        for (asker, suspect), due in list(self._checks.items()):
            if now >= due:
                del self._checks[asker, suspect]
                reached = suspect not in down and self._membership.find(suspect) is not None
                self._send(asker, "checked", suspect, reached)
        for uid, needed_at in list(self._needed_at.items()):
            if not self._membership.find(uid) or (
                now - needed_at > timeout and self._heartbeats.unwatch(uid)
            ):
                del self._needed_at[uid]

    def _watch(self, uids: Iterable[int], silence: float) -> None:
        for uid in uids:
            if self._membership.find(uid):
                if uid not in self._needed_at:
                    self._heartbeats.watch(uid, silence)
                self._needed_at[uid] = self._now

    def _watch_slow_peers(self) -> None:
        silence = _SILENCE * self._timeout
        slow = [uid for uid, (_, since) in self._waiting.items() if self._now - since > silence]
        self._watch([uid for uid in slow if uid in self._needed_at], 0)
        new = next((uid for uid in slow if uid not in self._needed_at), None)
        if new is not None and self._now >= self._next_watch_at:
            self._next_watch_at = self._now + _WATCH_PAUSE * self._timeout
            self._watch([new], silence)

    def _span(self, order: list[int]) -> list[int]:
        """The first few, up to one that is not in doubt."""
        count = NEIGHBOURS
        while count < len(order) and order[count - 1] in self._doubts:
            count *= 2
        return order[:count]

    def _ask_witnesses(self) -> None:
        seniors = self._seniors[:1] if self._is_star else self._span(self._seniors)
        near = dict.fromkeys(self._span(self._ring) + seniors)
        self._watch(near, _DOUBT * self._timeout)
        self._witnesses = [] if self._is_star else [uid for uid in near if uid not in self._doubts]
        for suspect, doubt in self._doubts.items():
            for witness in self._witnesses[:WITNESSES]:
                asked_at = doubt.asked_at.get(witness)
                if asked_at is None or self._now - asked_at > _DOUBT * self._timeout:
                    doubt.asked_at[witness] = self._now
                    self._send(witness, "check", suspect, _CHECK * self._timeout)

    def on_check(self, sender: int, suspect: int, seconds: float) -> None:
        self._watch([suspect], 0)
        self._checks.setdefault((sender, suspect), self._now + seconds)

    def on_checked(self, sender: int, suspect: int, reached: bool) -> None:
        if doubt := self._doubts.get(suspect):
            doubt.reached[sender] = reached

    def confirms(self, uid: int, seconds: float) -> bool:
        """Whether a peer is lost, now that its link has been down for at least the timeout."""
        if seconds >= _LONGEST_OUTAGE * self._timeout:
            return True
        doubt = self._doubts.get(uid)
        if doubt is None:  # nobody has been asked yet
            return False
        answers = [reached for each, reached in doubt.reached.items() if each not in self._doubts]
        return not any(answers) if answers else not self._witnesses
