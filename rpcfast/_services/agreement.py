"""Keeps the same table of services on every member. No sockets, threads or clocks.

The senior member is the *leader*. It makes one write at a time, and the next once every member has
acknowledged the last, so no loss takes a finished write with it. After each change of members:

1. The leader *proposes* its list of members. Each *agrees* when it has the same list and, if a
   voter is only suspected, when its promises to outsiders have run out (see `lease`). It sends its
   table along, if that is newer. Nothing is accepted from a lost member, so no newer can turn up.
2. If they are a quorum, the leader writes the newest table, with them as a second electorate.
3. It writes that they are the only one, and replaces the replicas of those who are gone.

Step 2 makes a later quorum count both the old voters and the new, whoever dies half way. It also
shows that all were alive after the wait. So no outsider has a lease at step 3, or gets one again.

Members that are no quorum go on all the same if every other voter is certainly dead. Those may have
started successors before they died, so every replica is then built anew. They may also have
admitted workers that we never heard of, so a member that stood still meanwhile does not go on.

A group that has never had a service sends no messages. A client has no part in any of this: it
watches the leader's copy of the table.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from rpcfast._services.lease import RENEWALS, Lease, Voters, is_quorum
from rpcfast._services.table import Changes, Entry, Loss, Planner, decode, encode

_OUT_OF_TOUCH = Loss("its worker was out of touch with a majority that has since died", False)


class Surroundings(Protocol):
    def now(self) -> float: ...

    def after(self, seconds: float, function: Callable[[], object]) -> None: ...

    def send(self, uid: int, *message: Any) -> None:
        """Reaches that worker's `receive`, later and in order. It may be this worker."""

    def is_dead(self, uid: int) -> bool:
        """Whether it is certain that this member has died or left."""

    def loss_of(self, uid: int) -> Loss: ...

    def workers(self) -> dict[int, str]:
        """The members that may be given a replica, with their names."""

    def changed(self, names: Iterable[str]) -> None:
        """These entries have changed, or with no names the lease or the quorum has."""


@dataclass
class _Round:
    """The leader's work since the last change of members."""

    number: int
    awaited: set[int]  # those whose answer to the last step is missing
    then: Callable[[], None] | None
    witnessed: set[int] = field(default_factory=set)
    was_stopped: bool = False
    is_settled: bool = False


class Agreement:
    def __init__(self, own: int, members: Voters, lease_seconds: float, host: Surroundings) -> None:
        self.own, self.members, self._host = own, members, host
        self.lease = Lease(own, host.now)
        self.lease.seconds = lease_seconds
        self.version = 0
        self.electorates: tuple[Voters, ...] = (members,)
        self.entries: dict[str, Entry] = {}
        self.is_cut_off = False  # this side has been no quorum for a while
        self._lacked_quorum = self._is_in_use = False
        self._numbers = itertools.count(1)
        self._following: int | None = None  # whose writes we take
        self._proposals: dict[int, tuple[int, Voters, int]] = {}  # with the sender's version
        self._pending: dict[int, tuple[Any, Callable[[], object]]] = {}  # our own requests
        self._requests: dict[tuple[int, int], Any] = {}  # those that we have been sent
        self._round: _Round | None = None
        self._watchers: set[int] = set()

    @property
    def leader(self) -> int | None:
        return self.members[0] if self.members else None

    def receive(self, sender: int, kind: str, *details: Any) -> None:
        getattr(self, f"_on_{kind}")(sender, *details)

    def members_changed(self, members: Voters) -> None:
        """Also when a suspected member has proved dead."""
        leader, self.members = self.leader, members
        if self.version:
            self._count_deaths()
        elif is_quorum(members, self.electorates, dead := self._dead()):
            # Until the first write each member counts by itself. Only a quorum gains voters.
            voters = dict.fromkeys(self.electorates[0] + members)
            self.electorates = (tuple(uid for uid in voters if uid not in dead),)
        self._round, self._lacked_quorum = None, False
        if self._is_in_use:
            self._start()
        if self.leader != leader:
            for number in self._pending:
                self._on_again(self.own, number)
        self._agree()

    def _dead(self) -> set[int]:
        return set(filter(self._host.is_dead, set().union(*self.electorates) - set(self.members)))

    def _suspects(self) -> set[int]:
        return set().union(*self.electorates) - set(self.members) - self._dead()

    def _may_go_on(self, witnessed: set[int], was_stopped: bool) -> bool:
        if not self.version:
            return is_quorum(self.members, self.electorates, self._dead())
        are_others_dead = not self._suspects() and not was_stopped
        return are_others_dead or is_quorum(self.members, self.electorates, witnessed)

    def _count_deaths(self) -> None:
        self.lease.set_electorates(self.electorates, self._dead())

    # Requests, from members and clients

    def use(self) -> None:
        """From now on, keep the table up to date."""
        if not self._is_in_use:
            self._start_ticking()
            self._start()

    def request(self, command: tuple[Any, ...] | None, then: Callable[[], object]) -> None:
        """`then` is called when every member has the outcome, and all that came before."""
        self.use()
        self._pending[number := next(self._numbers)] = command, then
        self._on_again(self.own, number)

    def _on_again(self, _sender: int, number: int) -> None:
        if number in self._pending and self.leader is not None:
            self._host.send(self.leader, "request", number, self._pending[number][0])

    def _on_answer(self, _sender: int, number: int) -> None:
        if number in self._pending:
            self._pending.pop(number)[1]()

    def _on_request(self, sender: int, number: int, command: Any) -> None:
        self._requests[sender, number] = command
        self.use()
        self._serve()

    def _on_watch(self, sender: int) -> None:
        self._watchers.add(sender)
        if self.version:
            self._host.send(sender, "table", None, self._snapshot())

    def client_left(self, uid: int) -> None:
        self._watchers.discard(uid)

    # The leader

    def _start(self) -> None:
        if self.leader is None:
            return
        if self.own not in self.members:
            if self._following != self.leader:
                self._following = self.leader
                self._host.send(self.leader, "watch")
        elif self.leader != self.own:
            self._host.send(self.leader, "use")  # it may be a newcomer
        else:
            self._round = _Round(next(self._numbers), set(self.members), self._take_over)
            self._host.after(0, partial(self._propose, self._round))  # losses often come together

    def _propose(self, current: _Round) -> None:
        if current is self._round:
            self._tell_all("propose", current.number, self.members, self._snapshot())

    def _on_use(self, _sender: int) -> None:
        self.use()

    def _tell_all(self, *message: Any) -> None:
        for member in self.members:
            self._host.send(member, *message)

    def _on_agreed(
        self, sender: int, number: int, snapshot: Any, witnessed: set[int], was_stopped: bool
    ) -> None:
        if self._round is not None and self._round.number == number:
            if snapshot is not None and snapshot[0] > self.version:
                self._load(snapshot)
            elif snapshot is not None and not self.version:  # each has counted by itself so far
                self.electorates = (*dict.fromkeys([*self.electorates, *snapshot[1]]),)
            self._round.witnessed |= witnessed
            self._round.was_stopped |= was_stopped
            self._on_written(sender, number)

    def _on_written(self, sender: int, number: int) -> None:
        current = self._round
        if current is not None and current.number == number:
            current.awaited.discard(sender)
            if not current.awaited and current.then is not None:
                then, current.then = current.then, None
                then()

    def _write(self, then: Callable[[], None], kind: str, *details: Any) -> None:
        assert self._round is not None
        self._round.awaited, self._round.then = set(self.members), then
        self._tell_all(kind, self._round.number, *details)

    def _take_over(self) -> None:
        current = self._round
        assert current is not None
        if not self._may_go_on(current.witnessed, current.was_stopped):
            return
        is_majority = is_quorum(self.members, self.electorates, current.witnessed)

        def loss_of(uid: int) -> Loss | None:
            if uid not in self.members:
                return self._host.loss_of(uid)
            return None if is_majority else _OUT_OF_TOUCH

        def settle() -> None:
            current.is_settled = True
            changes = Planner(self.entries, self._host.workers()).recover(loss_of)
            self._write_changes(changes, self._serve)

        both = (*dict.fromkeys([*self.electorates, self.members]),)
        self._write(settle, "table", (self.version + 1, both, *self._snapshot()[2:]))

    def _write_changes(self, changes: Changes, then: Callable[[], None]) -> None:
        encoded = {name: encode(entry) for name, entry in changes.items()}
        self._write(then, "changes", self.version + 1, (self.members,), encoded)

    def _serve(self) -> None:
        current = self._round
        if current is None or not current.is_settled or current.awaited or not self._requests:
            return
        # All that have gathered during the last write share the next.
        requests, entries, workers = dict(self._requests), dict(self.entries), self._host.workers()
        changes: Changes = {}
        for command in filter(None, requests.values()):
            changes |= (change := Planner(entries, workers).obey(*command))
            _apply(entries, change)

        def answer() -> None:
            for sender, number in requests:
                self._requests.pop((sender, number), None)
                self._host.send(sender, "answer", number)
            self._serve()

        if changes:
            self._write_changes(changes, answer)
        else:
            answer()

    # Every member

    def _on_propose(self, sender: int, number: int, members: Voters, snapshot: Any) -> None:
        if snapshot[0] and not self.version:  # a newcomer must know that it has no vote yet
            self._load(snapshot)
        if not self._is_in_use:
            self._start_ticking()
        self._proposals[sender] = number, members, snapshot[0]
        self._agree()

    def _agree(self) -> None:
        self._proposals = {uid: it for uid, it in self._proposals.items() if uid in self.members}
        if self.leader not in self._proposals:
            return
        number, members, version = self._proposals[self.leader]
        if members != self.members:
            return
        wait = self.lease.promises_end(members) - self._host.now()
        if wait > 0 and self._suspects():
            self._host.after(wait, self._agree)
            return
        del self._proposals[self.leader]
        self._following = self.leader
        newer = self._snapshot() if self.version > version or not version else None
        facts = self.lease.witnessed, self.lease.was_stopped()
        self._host.send(self.leader, "agreed", number, newer, *facts)

    def _snapshot(self) -> tuple[Any, ...]:
        entries = {name: encode(entry) for name, entry in self.entries.items()}
        return self.version, self.electorates, self.lease.seconds, entries

    def _load(self, snapshot: tuple[Any, ...]) -> None:
        version, electorates, self.lease.seconds, entries = snapshot
        self._store(version, electorates, dict.fromkeys(self.entries) | entries)

    def _on_table(self, sender: int, number: int | None, snapshot: tuple[Any, ...]) -> None:
        if sender == self._following:
            self._load(snapshot)
            self._acknowledge(sender, number)

    def _on_changes(self, sender: int, number: int | None, *write: Any) -> None:
        if sender == self._following:
            self._store(*write)
            self._acknowledge(sender, number)

    def _acknowledge(self, sender: int, number: int | None) -> None:
        if number is not None:
            self._host.send(sender, "written", number)

    def _store(self, version: int, electorates: tuple[Voters, ...], encoded: Any) -> None:
        for client in self._watchers:
            self._host.send(client, "changes", None, version, electorates, encoded)
        decoded = {name: decode(fields) for name, fields in encoded.items()}
        changes = {name: it for name, it in decoded.items() if it != self.entries.get(name)}
        self.version, self.electorates, self.is_cut_off = version, electorates, False
        _apply(self.entries, changes)
        self._host.changed(changes)  # first, so that no replaced replica serves under a new lease
        if self.own in self.members:
            self._count_deaths()
            if self.lease.is_low():
                self._renew()

    # Leases

    def _start_ticking(self) -> None:
        self._is_in_use = True
        self._host.after(self.lease.seconds / RENEWALS, self._tick)

    def _tick(self) -> None:
        if self.own not in self.members:
            return
        self._host.after(self.lease.seconds / RENEWALS, self._tick)
        if self.leader != self.own:  # their senders may have found the leader since
            for sender, number in self._requests:
                self._host.send(sender, "again", number)
            self._requests.clear()
        lacks_quorum = not self._may_go_on(self.lease.witnessed, self.lease.was_stopped())
        if self.is_cut_off != (lacks_quorum and self._lacked_quorum):
            self.is_cut_off = not self.is_cut_off
            self._host.changed(())
        self._lacked_quorum = lacks_quorum
        self.lease.forget_old_promises()
        if self.version:
            self._renew()

    def _renew(self) -> None:
        owners = (each.owner for entry in self.entries.values() for each in entry.replicas)
        if self.leader == self.own or (self.lease.is_low() and self.own in owners):
            self._tell_all("renew", self._host.now())
        elif self.leader is not None:
            self._host.send(self.leader, "renew", self._host.now())

    def _on_renew(self, sender: int, asked_at: float) -> None:
        self.lease.promise(sender)
        self._host.send(sender, "promised", asked_at, self.version, self.lease.left())

    def _on_promised(self, sender: int, asked_at: float, version: int, left: float) -> None:
        expiry = self.lease.expiry
        # A lease under a table that we have not seen says nothing about our replicas.
        self.lease.granted(sender, asked_at, left if version <= self.version else 0)
        if self.lease.expiry > expiry:
            self._host.changed(())


def _apply(entries: dict[str, Entry], changes: Changes) -> None:
    for name, entry in changes.items():
        if entry is None:
            entries.pop(name, None)
        else:
            entries[name] = entry
