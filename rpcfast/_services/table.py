"""Agreement on which member runs each named service. No sockets, threads or clocks.

Every member keeps the latest *record* of each name, so no one loss takes a name with it. While a
record's owner lives, only the owner writes the next. Any other write, to start a service or to take
over an *orphan*, needs a *claim* on the name, which every live member must grant:

- A grant carries the granter's record, so the claimant has seen every write that survives.
- A member grants only when it holds the same members live as the claimant. Nothing is accepted from
  a lost member, so no write by one can turn up after that. That holds for a new member too,
  which starts with the view of one that has already heard of it.
- A member with an earlier claim of its own, by Lamport's clock, grants only after it has written.

So of two members that hold each other live, one sees the other's record before it writes, and there
is never a second instance. An orphan's *heir* follows from the record and the members. After each
change of members, whoever holds an orphan sends it there, and hears of the record that follows it.
"""

import itertools
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

STARTING, RUNNING, RESTARTING, STOPPED, LOST = (
    "starting",
    "running",
    "restarting",
    "stopped",
    "lost",
)
Ticket = tuple[int, int]  # Lamport's clock, and the claimant


class Record(NamedTuple):
    name: str
    id: int  # a name that is used again gets a new one
    starter: int
    max_restarts: int
    version: int = 0
    owner: int | None = None
    state: str = STARTING
    restarts: int = 0
    reason: str = ""  # why the last instance ended, or could not be built

    def has_ended(self) -> bool:
        return self.state in (STOPPED, LOST)

    def may_restart(self) -> bool:
        return self.state in (RUNNING, RESTARTING) and self.restarts < self.max_restarts


@dataclass
class _Claim:
    ticket: Ticket
    round: int = 0  # it is asked anew after each change of members
    ungranted: set[int] = field(default_factory=set)
    actions: list[Callable[[], None]] = field(default_factory=list)


class ServiceTable:
    def __init__(
        self,
        own: int,
        members: Iterable[int],
        send: Callable[..., None],
        on_change: Callable[[Record], None],
        describe_loss: Callable[[int], str],
    ) -> None:
        """`send(member, kind, *details)` reaches that member's `receive`.

        When `on_change` shows a record that is ours and RESTARTING, the service must be built, and
        the outcome given to `update`.
        """
        self.own, self.members = own, frozenset(members)
        self.records: dict[str, Record] = {}
        self._send, self._on_change, self._describe_loss = send, on_change, describe_loss
        self._clock = 0
        self._rounds = itertools.count(1)
        self._claims: dict[str, _Claim] = {}
        self._askers: dict[str, set[int]] = {}  # those who sent us a record that is not theirs
        self._requests: dict[tuple[int, str], tuple[Ticket, int, frozenset[int]]] = {}

    def start(self, wanted: Record, answer: Callable[[Record], None]) -> None:
        """Become a new service's owner. The answer is its record, or the one that has the name."""

        def write() -> None:
            known = self.records.get(wanted.name)
            if known is None or known.has_ended() or self.is_doomed(known):
                self._write(wanted._replace(owner=self.own))
            answer(self.records[wanted.name])

        self.claim(wanted.name, write)

    def update(self, record: Record, **changes: Any) -> bool:
        """Write the successor of a record of ours. False if it is no longer the latest."""
        if self.records.get(record.name) != record or record.owner != self.own:
            return False
        self._write(record._replace(**changes))
        return True

    def claim(self, name: str, action: Callable[[], None]) -> None:
        """Run `action` at a moment when this member has the latest record, and may write."""
        if name in self._claims:
            self._claims[name].actions.append(action)
            return
        self._clock += 1
        self._claims[name] = _Claim((self._clock, self.own), actions=[action])
        self._ask(name)

    def members_changed(self, members: Iterable[int]) -> None:
        before, self.members = self.members, frozenset(members)
        self._requests = {
            key: each for key, each in self._requests.items() if key[0] in self.members
        }
        for name in list(self._claims):
            self._ask(name)
        for record in list(self.records.values()):
            if record.owner == self.own and not record.has_ended():
                self._tell(self.members - before, record)
            self._find_heir(self.records[record.name])
        self._grant_requests()

    def receive(self, sender: int, kind: str, *details: Any) -> None:
        getattr(self, f"_on_{kind}")(sender, *details)

    def is_orphan(self, record: Record) -> bool:
        return not record.has_ended() and record.owner not in self.members

    def is_doomed(self, record: Record) -> bool:
        return self.is_orphan(record) and not record.may_restart()

    def _heir(self, record: Record) -> int:
        """The starter, which is often the driver, comes last. Each restart tries another."""
        candidates = sorted(self.members - {record.starter}) or [self.own]
        start = zlib.crc32(record.name.encode(errors="replace"))
        return candidates[(start + record.restarts) % len(candidates)]

    def _find_heir(self, record: Record) -> None:
        if not self.is_orphan(record):
            return
        if self._heir(record) == self.own:
            self.claim(record.name, lambda: self._inherit(record.name))
        else:
            self._tell([self._heir(record)], record)

    def _inherit(self, name: str) -> None:
        record = self.records[name]
        if not self.is_orphan(record):
            self._tell(self.members, record)  # whoever sent us the orphan is behind
            return
        reason = record.reason if record.owner is None else self._describe_loss(record.owner)
        if record.may_restart():
            changes = {"owner": self.own, "state": RESTARTING, "restarts": record.restarts + 1}
        else:
            changes = {"owner": None, "state": LOST}
        self._write(record._replace(reason=reason, **changes))  # type: ignore[arg-type]

    def _write(self, record: Record) -> None:
        known = self.records.get(record.name)
        record = record._replace(version=1 + (known.version if known else 0))
        self._tell(self.members, record)
        self._askers.pop(record.name, None)
        self._store(record)

    def _store(self, record: Record) -> None:
        self.records[record.name] = record
        self._on_change(record)
        self._find_heir(record)

    def _tell(self, members: Iterable[int], record: Record) -> None:
        for member in sorted(members):
            if member != self.own:
                self._send(member, "record", tuple(record))

    def _on_record(self, sender: int, fields: tuple[Any, ...]) -> None:
        record = Record(*fields)
        known = self.records.get(record.name)
        if known is None or known.version < record.version:
            # Its writer may have died before it had told them all.
            self._tell(self.members & self._askers.pop(record.name, set()), record)
            self._store(record)
        elif known.version > record.version:
            self._tell([sender], known)
        if (
            self.records[record.name] == record
            and not record.has_ended()
            and sender != record.owner
        ):
            self._askers.setdefault(record.name, set()).add(sender)

    def _ask(self, name: str) -> None:
        claim = self._claims[name]
        claim.round, claim.ungranted = next(self._rounds), set(self.members - {self.own})
        for member in sorted(claim.ungranted):
            self._send(member, "claim", name, claim.ticket, claim.round, self.members)
        self._act_if_granted(name)

    def _on_claim(
        self, sender: int, name: str, ticket: Ticket, number: int, members: frozenset[int]
    ) -> None:
        self._clock = max(self._clock, ticket[0])
        self._requests[sender, name] = ticket, number, members
        self._grant_requests()

    def _grant_requests(self) -> None:
        for (member, name), (ticket, number, members) in list(self._requests.items()):
            own_claim = self._claims.get(name)
            if members == self.members and (own_claim is None or ticket < own_claim.ticket):
                del self._requests[member, name]
                record = self.records.get(name)
                self._send(member, "grant", name, number, record and tuple(record))

    def _on_grant(
        self, sender: int, name: str, number: int, fields: tuple[Any, ...] | None
    ) -> None:
        if fields is not None:
            self._on_record(sender, fields)
        claim = self._claims.get(name)
        if claim is not None and claim.round == number:
            claim.ungranted.discard(sender)
            self._act_if_granted(name)

    def _act_if_granted(self, name: str) -> None:
        claim = self._claims[name]
        if claim.ungranted:
            return
        while claim.actions:
            claim.actions.pop(0)()
        del self._claims[name]
        self._grant_requests()
