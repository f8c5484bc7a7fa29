"""The table of services, and the decisions that the leader makes about it.

Each decision is a function from an entry to the next. A command may arrive twice, since it is sent
again to each new leader, so the second time it changes nothing.

A *recipe* is a factory with its arguments. The table holds only its number. An owner builds the
`recipe` of its entry and, during an update, the `staged` one, and reports each outcome.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

STARTING, RUNNING, LOST = "starting", "running", "lost"
_NO_WORKER = "none of the workers that it may run on is in the group"


class Replica(NamedTuple):
    number: int  # its successors have the same
    id: int  # and each has another of these
    owner: int | None = None  # None while no worker may take it
    built: tuple[int, ...] = ()  # recipes


class Entry(NamedTuple):
    name: str
    id: int  # a name that is used again gets a new one
    starter: int
    author: int  # who has the newest recipe, while it is being built for the first time
    recipe: int
    replicas: tuple[Replica, ...]
    workers: tuple[str, ...] | None = None  # those that it is bound to
    max_restarts: int = 0
    retries: int = 0
    max_queued: int | None = None
    state: str = STARTING
    staged: int | None = None
    restarts: int = 0
    last_replica: int = 0  # the id that was given last
    reason: str = ""  # why the last replica ended, or the last update failed
    failure: tuple[int, int | None] | None = None  # a recipe that failed, and who has its error

    def recipes(self) -> list[int]:
        return [each for each in (self.recipe, self.staged) if each and self.state != LOST]

    def is_new(self, recipe: int) -> bool:
        return recipe == self.staged or self.state == STARTING

    def running(self) -> list[Replica]:
        return [each for each in self.replicas if self.recipe in each.built]


Changes = dict[str, Entry | None]


def encode(entry: Entry | None) -> Any:
    """As plain tuples, which a notice can carry."""
    return entry and tuple(
        [*map(tuple, entry.replicas)] if field is entry.replicas else field for field in entry
    )


def decode(fields: Any) -> Entry | None:
    if fields is None:
        return None
    entry = Entry(*fields)
    return entry._replace(replicas=tuple(Replica(*each) for each in entry.replicas))


class Loss(NamedTuple):
    reason: str
    is_clean: bool  # the worker left, which costs no restart


class Planner:
    """Makes the decisions for one state of the table. `workers` may be given replicas."""

    def __init__(self, entries: Mapping[str, Entry], workers: Mapping[int, str]) -> None:
        self._entries, self._workers = entries, workers
        self._load = Counter(each.owner for entry in entries.values() for each in entry.replicas)

    def obey(self, kind: str, name: str, *details: Any) -> Changes:
        known = self._entries.get(name)
        entry = known
        if kind == "start":
            entry = self._start(known, *details)
        elif known is not None and known.id == details[0]:
            entry = getattr(self, f"_{kind}")(known, *details[1:])
        return {} if entry == known else {name: entry}

    def recover(self, loss_of: Callable[[int], Loss | None]) -> Changes:
        """Replace the replicas of workers that are gone, and place those that have no worker."""
        changes: Changes = {}
        for known in self._entries.values():
            entry = known
            for replica in known.replicas:
                if replica.owner is not None and (loss := loss_of(replica.owner)):
                    entry = self._replace(entry, replica, loss)
            if (entry := self._place(entry)) != known:
                changes[entry.name] = entry
        return changes

    def _start(self, known: Entry | None, fields: Any, count: int, first: int | None) -> Entry:
        wanted = decode(fields)
        assert wanted is not None
        if known is not None and (known.state != LOST or known.id == wanted.id):
            return known
        replicas = [Replica(number, wanted.id + number) for number in range(count)]
        if first in self._workers:
            replicas[0] = replicas[0]._replace(owner=first)
        return self._place(wanted._replace(replicas=(*replicas,), last_replica=replicas[-1].id))

    def _stop(self, _entry: Entry) -> None:
        return None

    def _update(self, entry: Entry, recipe: int, author: int) -> Entry:
        has_had_it = recipe in (entry.recipe, entry.failure and entry.failure[0])
        if has_had_it or entry.staged is not None or entry.state != RUNNING:
            return entry
        return _advance(entry._replace(staged=recipe, author=author))

    def _withdraw(self, entry: Entry, recipe: int) -> Entry:
        return _abandon_update(entry, "it was interrupted") if entry.staged == recipe else entry

    def _built(self, entry: Entry, replica: int, recipe: int) -> Entry:
        if recipe not in (entry.recipe, entry.staged):
            return entry
        replicas = (
            each._replace(built=(*each.built, recipe))
            if each.id == replica and recipe not in each.built
            else each
            for each in entry.replicas
        )
        return _advance(entry._replace(replicas=(*replicas,)))

    def _failed(self, entry: Entry, replica_id: int, recipe: int, reason: str) -> Entry:
        replica = next((each for each in entry.replicas if each.id == replica_id), None)
        if replica is None or recipe not in (entry.recipe, entry.staged):
            return entry
        if recipe == entry.staged:
            return _abandon_update(entry, reason, replica.owner)
        if entry.state == STARTING:
            return _lost(entry, reason)._replace(failure=(recipe, replica.owner))
        return self._place(self._replace(entry, replica, Loss(reason, False)), avoid=replica.owner)

    def _replace(self, entry: Entry, replica: Replica, loss: Loss) -> Entry:
        if entry.state == LOST:
            return entry
        replicas = [each for each in entry.replicas if each != replica]
        if loss.is_clean or entry.restarts < entry.max_restarts:
            replicas = sorted([*replicas, Replica(replica.number, entry.last_replica + 1)])
        if not replicas or (entry.state == STARTING and not loss.is_clean):
            return _lost(entry, loss.reason)
        entry = entry._replace(
            replicas=(*replicas,),
            restarts=min(entry.restarts + (not loss.is_clean), entry.max_restarts),
            last_replica=entry.last_replica + 1,
            reason=loss.reason,
        )
        if entry.staged is not None and not loss.is_clean and not entry.running():
            # The new factory may be what kills its workers, and must not use up the restarts.
            return _abandon_update(entry, loss.reason)
        return entry

    def _place(self, entry: Entry, avoid: int | None = None) -> Entry:
        """The starter, which is often the driver, comes last unless the service is bound to it."""
        allowed = [
            uid
            for uid, name in self._workers.items()
            if entry.workers is None or name in entry.workers
        ]
        starter = entry.starter if entry.workers is None else None
        replicas = list(entry.replicas)
        siblings = Counter(each.owner for each in replicas)
        for index, replica in enumerate(replicas):
            if replica.owner is None and allowed:
                owner = min(
                    allowed,
                    key=lambda uid: (uid == starter, uid == avoid, siblings[uid], self._load[uid]),
                )
                replicas[index] = replica._replace(owner=owner)
                siblings[owner] += 1
                self._load[owner] += 1
        return _advance(entry._replace(replicas=(*replicas,)))


def _advance(entry: Entry) -> Entry:
    """End a start or an update once every replica has been built."""
    placed = [each for each in entry.replicas if each.owner is not None]
    if entry.state == STARTING and not placed:
        return _lost(entry, _NO_WORKER)
    if entry.state == STARTING and all(entry.recipe in each.built for each in placed):
        return entry._replace(state=RUNNING)
    if entry.staged is not None and not placed:
        return _abandon_update(entry, _NO_WORKER)
    if entry.staged is not None and all(entry.staged in each.built for each in placed):
        return _keep_only(entry._replace(recipe=entry.staged))
    return entry


def _keep_only(entry: Entry) -> Entry:
    replicas = (
        each._replace(built=(entry.recipe,) * (entry.recipe in each.built))
        for each in entry.replicas
    )
    return entry._replace(replicas=(*replicas,), staged=None)


def _abandon_update(entry: Entry, reason: str, holder: int | None = None) -> Entry:
    assert entry.staged is not None
    return _keep_only(entry._replace(failure=(entry.staged, holder), reason=reason))


def _lost(entry: Entry, reason: str) -> Entry:
    return entry._replace(state=LOST, replicas=(), staged=None, reason=reason)
