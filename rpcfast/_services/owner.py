"""Builds the replicas that the table gives to this worker, and keeps the recipes for them.

A member fetches a recipe when it must build it, or at once if the service has restarts. The
replicas and recipes change only on the control thread. Each build has a thread of its own, from
which the factory runs as a call from this worker to itself.
"""

import contextlib
import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rpcfast._code import importer
from rpcfast._processes.restarts import restart_delay
from rpcfast._rpc.agent import RREF, current_agent
from rpcfast._rref.rref import RRef, create
from rpcfast._runtime.future import Future
from rpcfast._runtime.threads import OwnThread
from rpcfast._serialize.pickling import Captured
from rpcfast._services.factory_turn import FactoryTurn, current_turn
from rpcfast._services.host import ServiceHost
from rpcfast._services.interceptors import Gate
from rpcfast._services.table import Entry, Replica
from rpcfast._worker.lifecycle import current_worker
from rpcfast.errors import RpcError, ServiceEnded, WorkerLost

log = logging.getLogger("rpcfast")
Construction = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
Recipe = bytes | Captured | None  # a Construction with its code, or None if nobody has it
_KEPT_FAILURES = 16  # until their authors have asked for them
_constructions: dict[int, tuple[bytes | Captured, FactoryTurn]] = {}
_owner: "Owner | None" = None


@dataclass
class _Hosted:
    service: int
    number: int
    gate: Gate
    instances: dict[int, RRef[Any] | None] = field(default_factory=dict)  # None during the build
    was_tried: threading.Event = field(default_factory=threading.Event)  # its first build


class Owner:
    def __init__(self, host: ServiceHost) -> None:
        global _owner
        _owner, self.host, self._agent = self, host, host.agent
        self.offered: dict[int, Recipe] = {}  # those of our own starts and updates
        self.recipes: dict[str, dict[int, Future[Recipe]]] = {}
        self.failures: deque[tuple[int, BaseException]] = deque(maxlen=_KEPT_FAILURES)
        self._hosted: dict[str, dict[int, _Hosted]] = {}
        self._stopped: weakref.WeakSet[Gate] = weakref.WeakSet()  # those that still have calls
        host.listeners.append(self._changed)
        host.worker.group.shutdown.on_leaving_alone.append(self._hand_over_recipes)

    def describe(self) -> list[dict[str, Any]]:
        """The figures of each replica that runs here."""
        rows = []
        for name, replicas in self._hosted.copy().items():
            for hosted in list(replicas.values()):
                if (gate := hosted.gate).instance is not None:
                    queued = gate.count_waiting()
                    row = {"service": name, "replica": hosted.number, "queued": queued}
                    row |= {"running": gate.unanswered - queued, "served": gate.served}
                    rows.append(row | {"refused": gate.refused})
        return rows

    @contextlib.contextmanager
    def offering(self, construction: Construction, has_restarts: bool) -> Iterator[int]:
        """Capture a recipe, and let the members fetch it by the number that this gives."""
        recipe = self._agent.packer.capture(construction, lasting=True)
        if has_restarts and isinstance(recipe, Captured) and RREF in (recipe.attachments or ()):
            raise ValueError(
                "A service with restarts cannot have an RRef among its arguments, since the RRef "
                "may not outlive its worker. Pass the value, or the handle of another service."
            )
        if self._agent.own.is_client:  # a member can call only a client that has called it
            self.host.ask_all(self._agent.live_peers(), int)
        self.offered[number := new_id()] = recipe
        try:
            yield number
        finally:
            del self.offered[number]

    def publish(self, entry: Entry) -> None:
        """Wait until every member has this entry and, if it may need that, the recipe."""
        self.host.catch_up()
        if entry.max_restarts:
            self.host.ask_all(self._agent.live_peers(), _keep_recipe, entry.name, entry.recipe)

    def failure_of(self, entry: Entry, recipe: int) -> BaseException:
        """The error that a new recipe ended with."""
        failed, holder = entry.failure or (None, None)
        peer = self._agent.peers.get(holder or 0) if failed == recipe else None
        error = self.host.ask(peer, _raise_failure, recipe).exception() if peer else None
        if error is None:
            return WorkerLost(f"Service {entry.name!r} could not be built: {entry.reason}.")
        return error

    # On the control thread

    def _changed(self, names: list[str] | None) -> None:
        if self.host.has_left():
            self._hosted, self.recipes = {}, {}
        elif not self._agent.own.is_client:
            for name in names or ():
                self._follow(name)

    def _follow(self, name: str) -> None:
        entry = self.host.entries.get(name)
        wanted = entry.recipes() if entry else []
        ours = (
            [each for each in entry.replicas if each.owner == self._agent.own.uid] if entry else []
        )
        # Other threads read both tables, and must not miss what stays in them.
        known = self.recipes.get(name, {})
        if dropped := [known.pop(number) for number in known.keys() - wanted]:
            self._agent.loop.spawn(_drop, (dropped,))
        if not known:
            self.recipes.pop(name, None)
        hosted = self._hosted.get(name, {})
        for gone in hosted.keys() - {each.id for each in ours}:
            self._remove(gone, hosted.pop(gone), entry)
        if not hosted:
            self._hosted.pop(name, None)
        if entry is None:
            return
        for gate in [each for each in self._stopped if each.name == name]:
            gate.closed = partial(ServiceEnded, f"Service {name!r} has been stopped.")
        for number in wanted if entry.max_restarts else ():
            self.fetch(name, number)
        for replica in ours:
            if replica.id not in hosted:
                hosted[replica.id] = _Hosted(entry.id, replica.number, Gate(name, entry.max_queued))
            self._bring_up_to_date(entry, replica, hosted[replica.id])
        if hosted:
            self._hosted[name] = hosted

    def _remove(self, replica: int, hosted: _Hosted, entry: Entry | None) -> None:
        """The calls that a stopped service has taken run, unless its name gets a new one first."""
        gate = hosted.gate
        self.host.gates.pop(replica, None)
        if entry is not None and entry.id == hosted.service:
            gate.closed = partial(WorkerLost, f"Service {gate.name!r} has moved: {entry.reason}.")
        self._stopped.add(gate)
        hosted.instances = {}

    def _bring_up_to_date(self, entry: Entry, replica: Replica, hosted: _Hosted) -> None:
        instances = hosted.instances
        hosted.instances = {number: instances.get(number) for number in entry.recipes()}
        # Failing that, a successor: callers may hear before we do that the update has ended.
        current = next((each for each in hosted.instances.values() if each is not None), None)
        if current is not None and current is not hosted.gate.instance:
            hosted.gate.install(current)
            self.host.gates[replica.id] = hosted.gate
        for number in hosted.instances.keys() - instances.keys():
            arguments = entry, replica.id, hosted, number, self.fetch(entry.name, number)
            OwnThread("rpcfast-factory", self._build, *arguments).start()

    def _built(self, entry: Entry, replica: int, hosted: _Hosted, number: int, made: Any) -> None:
        if number in hosted.instances and not self.host.has_left():
            hosted.instances[number] = made
            self._follow(entry.name)
            self.host.post_request(("built", entry.name, entry.id, replica, number))

    def fetch(self, name: str, number: int) -> Future[Recipe] | None:
        """A future for the recipe, or for None if no member has it. None if it is not in use."""
        entry = self.host.entries.get(name)
        if entry is None or number not in entry.recipes():
            return None
        known = self.recipes.setdefault(name, {})
        if number not in known or (known[number].done() and _value_of(known[number]) is None):
            known[number] = self._agent.loop.spawn(self._search, (entry, number))
        return known[number]

    def _hand_over_recipes(self) -> None:
        """A service without restarts has its recipe only here, and is about to move."""
        others = [uid for uid in self.host.workers() if uid != self._agent.own.uid]
        for name in self._hosted if others else ():
            number = self.host.entries[name].recipe
            call = self.host.ask(self._agent.peers[others[0]], _keep_recipe, name, number)
            call.add_done_callback(Future.exception)

    # On other threads

    def _search(self, entry: Entry, number: int) -> Recipe:
        likely = [entry.author] if entry.is_new(number) else [it.owner for it in entry.running()]
        members = [peer.uid for peer in self._agent.live_peers()]
        for uid in dict.fromkeys(likely + members):
            if peer := self._agent.peers.get(uid or 0):
                with contextlib.suppress(WorkerLost):
                    recipe = self.host.ask(peer, _recipe, entry.name, number).wait()
                    if recipe is not None:
                        return recipe
        return None

    def _build(
        self, entry: Entry, replica: int, hosted: _Hosted, number: int, recipe: Future[Recipe]
    ) -> None:
        own, began = self._agent.own, time.monotonic()
        who = f"service {entry.name!r} on {own.name!r}"
        if not entry.is_new(number):
            used = f"{entry.restarts} of {entry.max_restarts} restarts"
            log.warning("Building %s again (%s used), because %s", who, used, entry.reason)
        if number == entry.staged:  # the modules that are loaded last are those that stay
            hosted.was_tried.wait()
        try:
            if (captured := recipe.wait()) is None:
                raise RpcError("No live worker has the service's factory.")
            with (turn := FactoryTurn()):
                self.host.wait_until_allowed(hosted.gate, None)
                if number in hosted.instances:
                    made = self._construct(captured, turn)
                    self._agent.control.post(self._built, entry, replica, hosted, number, made)
            hosted.was_tried.set()
        except BaseException as error:  # an import may raise SystemExit
            hosted.was_tried.set()
            if self.host.has_left() or own.leaving:
                return
            if entry.is_new(number):
                self.failures.append((number, error))
            else:
                log.warning("Could not build %s", who, exc_info=error)
                if entry.restarts < entry.max_restarts:
                    time.sleep(max(began + restart_delay(entry.restarts) - time.monotonic(), 0))
            reason = f"its factory raised {error!r:.500} on {own.name!r}"
            self.host.post_request(("failed", entry.name, entry.id, replica, number, reason))

    def _construct(self, recipe: bytes | Captured, turn: FactoryTurn) -> RRef[Any]:
        _constructions[id(turn)] = recipe, turn
        try:
            # As `remote` would build it, so that `one_at_a_time` and async factories work.
            registry = self.host.worker.rrefs.registry
            instance = create(registry, self._agent.own, build_service, (id(turn),), None, 0)
            assert instance._creation is not None
            instance._creation.wait()
            # The recipe keeps the instance's code here, also after an update or a stop.
            value = instance.local_value()
            holder = value if type(value).__weakrefoffset__ else instance._slot
            weakref.finalize(holder, id, recipe).atexit = False
            return instance
        finally:
            del _constructions[id(turn)]


def new_id() -> int:
    return int.from_bytes(os.urandom(7)) + 1


def _value_of(future: Future[Recipe]) -> Recipe:
    return future.value() if future.done() and future.exception() is None else None


def _drop(recipes: list[Future[Recipe]]) -> None:
    """On a pool thread, since they may be all that keeps objects alive."""
    while recipes:
        if isinstance(recipe := _value_of(recipes.pop()), Captured) and recipe.catalog:
            importer.withdraw(recipe.catalog)


def current_owner() -> Owner:
    worker, owner = current_worker(), _owner
    if owner is None or owner.host.worker is not worker:
        raise RpcError("This worker has not finished joining its group.")
    return owner


# What workers call on each other.


def build_service(key: int) -> Any:
    recipe, turn = _constructions[key]
    current_turn.set(turn)
    factory, args, kwargs = current_agent().packer.restore(recipe)
    return factory(*args, **kwargs)


def _recipe(name: str, number: int) -> Recipe:
    owner = current_owner()
    if (recipe := owner.offered.get(number)) is None:
        fetched = owner.recipes.get(name, {}).get(number)
        recipe = None if fetched is None else _value_of(fetched)
    return recipe


def _keep_recipe(name: str, number: int) -> None:
    owner = current_owner()
    if fetched := owner.host.agent.control.ask(owner.fetch, name, number):
        fetched.wait()


def _raise_failure(number: int) -> None:
    for failed, error in current_owner().failures.copy():
        if failed == number:
            raise error
