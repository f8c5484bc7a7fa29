"""Connects the table of services to the group, and builds the services that this worker owns.

The table, the instances and the recipes change only on the control thread; any thread may read
them. Factories run as calls from this worker to itself. A *recipe* is a factory with its arguments,
as bytes that every member keeps, but that only a member who must build the service loads.
"""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from rpcfast._config.worker_info import WorkerInfo
from rpcfast._rpc.agent import SERVICES, current_agent
from rpcfast._rpc.peer import Peer
from rpcfast._rpc.plugins import Plugin
from rpcfast._rref.rref import RRef, create
from rpcfast._runtime.future import Future, try_set_exception, try_set_result
from rpcfast._services.table import RESTARTING, RUNNING, STOPPED, Record, ServiceTable
from rpcfast._worker.processes import restart_delay
from rpcfast._worker.worker import Worker
from rpcfast.errors import RpcError, WorkerLost

log = logging.getLogger("rpcfast")
Construction = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
_constructions: dict[int, Construction] = {}
_numbers = itertools.count()


class ServiceHost(Plugin):
    """`listeners` hear, on the control thread, of each change of a record or of the members."""

    def __init__(self, worker: Worker) -> None:
        self.key = SERVICES
        self.worker, self.agent = worker, worker.agent
        self.listeners: list[Callable[[str | None], None]] = []  # given the name, or None for all
        self.instances: dict[str, tuple[int, RRef[Any]]] = {}  # with the service's id
        self.recipes: dict[str, tuple[int, bytes]] = {}
        self._starts: set[Future[Record]] = set()
        membership = worker.group.membership
        self.table = ServiceTable(
            membership.own, membership.live, self._send, self._changed, self._describe_loss
        )
        worker.group.listeners.append(self._members_changed)
        worker.group.shutdown.finished.add_done_callback(self._finished)
        self.agent.add_plugin(self)

    def has_left(self) -> bool:
        return self.worker.group.shutdown.finished.done()

    def ask(self, peer: Peer, function: Callable[..., Any], *args: Any) -> Future[Any]:
        call: Future[Any] = self.agent.caller.call(peer, None, function, args, None, 0)
        return call

    def name_of(self, uid: int | None) -> str | None:
        peer = self.agent.peers.get(uid or 0)
        return peer.name if peer else None

    def release(self, value: object) -> None:
        """A service's finalizer is user code, so the last reference is dropped on the pool."""
        self.agent.loop.spawn([value].clear)

    # On the control thread

    def _send(self, uid: int, *message: Any) -> None:
        self.agent.caller.notify(self.agent.peers[uid], SERVICES, message)

    def notice(self, peer: Peer, data: Any) -> None:
        if not self.has_left():
            self.table.receive(peer.uid, *data)

    def _describe_loss(self, uid: int) -> str:
        peer = self.agent.peers.get(uid)
        return (
            f"worker {peer.name!r} is gone: {peer.lost_because}" if peer else "its worker is gone"
        )

    def _members_changed(self, event: str, info: WorkerInfo) -> None:
        if self.has_left():
            return
        self.table.members_changed(self.worker.group.membership.live)
        if event == "joined":
            for name in self.instances.keys() & self.recipes.keys():
                call = self.ask(self.agent.find(info), _keep_recipe, name, *self.recipes[name])
                call.add_done_callback(_expect_only_loss)
        self._notify(None)

    def _finished(self, _finished: object) -> None:
        for start in list(self._starts):
            try_set_exception(start, RpcError("This worker has left its group."))
        self._notify(None)

    def _notify(self, name: str | None) -> None:
        for listener in self.listeners:
            listener(name)

    def _changed(self, record: Record) -> None:
        name, is_ours = record.name, record.owner == self.table.own
        if name in self.recipes and (record.has_ended() or self.recipes[name][0] != record.id):
            del self.recipes[name]
        if name in self.instances and not (is_ours and record.state == RUNNING):
            self.release(self.instances.pop(name))
        if is_ours and record.state == RESTARTING:
            self.agent.loop.spawn(self._rebuild, (record,))
        self._notify(name)

    def keep_recipe(self, name: str, service: int, recipe: bytes | None) -> None:
        record = self.table.records.get(name)
        if recipe is not None and record and record.id == service and not record.has_ended():
            self.recipes[name] = service, recipe

    def _install(self, record: Record, instance: RRef[Any], recipe: bytes | None) -> None:
        self.instances[record.name] = record.id, instance
        self.keep_recipe(record.name, record.id, recipe)
        self.table.update(record, state=RUNNING)

    def _stop(self, name: str, service: int) -> bool:
        record = self.table.records[name]
        return record.id == service and self.table.update(record, state=STOPPED, owner=None)

    def close(self) -> None:
        self.instances.clear()
        self.recipes.clear()

    # On pool threads

    def start(self, wanted: Record, source: bytes | Construction) -> None:
        answer: Future[Record] = Future()
        self._starts.add(answer)
        try:
            self.agent.control.ask(self.table.start, wanted, partial(try_set_result, answer))
            if self.has_left():
                raise RpcError("This worker has left its group.")
            record = answer.wait()
        finally:
            self._starts.discard(answer)
        if record.id != wanted.id:
            where = self.name_of(record.owner)
            raise ValueError(
                f"The name {wanted.name!r} is in use by a service{f' on {where!r}' * bool(where)}. "
                "Get its handle with lookup(), or stop it first."
            )
        try:
            self._build(record, source)
        except BaseException:
            self.stop(record.name, record.id)
            raise

    def stop(self, name: str, service: int) -> None:
        if self.agent.control.ask(self._stop, name, service):
            self._wait_until_known(name, service, None)

    def _build(self, record: Record, source: bytes | Construction) -> None:
        recipe = source if isinstance(source, bytes) else None
        number = next(_numbers)
        packer = self.agent.packer
        _constructions[number] = packer.loads(None, source) if isinstance(source, bytes) else source
        try:
            # As `remote` would build it, so that `one_at_a_time` and async factories work.
            registry, own = self.worker.rrefs.registry, self.agent.own
            instance = create(registry, own, build_service, (number,), None, 0)
            assert instance._creation is not None
            instance._creation.wait()
        finally:
            del _constructions[number]
        if recipe is not None:  # first, so that a service that anyone has seen can be restarted
            self._wait_until_known(record.name, record.id, recipe)
        self.agent.control.ask(self._install, record, instance, recipe)
        self._wait_until_known(record.name, record.id, None)

    def _wait_until_known(self, name: str, service: int, recipe: bytes | None) -> None:
        """Each call arrives after the record that was sent before it."""
        others = [peer for peer in self.agent.live_peers() if peer is not self.agent.own]
        for call in [self.ask(peer, _keep_recipe, name, service, recipe) for peer in others]:
            _expect_only_loss(call)

    def _rebuild(self, record: Record) -> None:
        who = f"service {record.name!r} on {self.agent.own.name!r}"
        count = f"{record.restarts} of {record.max_restarts}"
        log.warning("Restart %s of %s, because %s", count, who, record.reason)
        began = time.monotonic()
        try:
            self._build(record, self._find_recipe(record))
        except Exception as error:
            if self.has_left():
                return
            log.warning("Could not build %s", who, exc_info=error)
            reason = f"its factory raised {error!r:.500} on {self.agent.own.name!r}"
            give_up = partial(self.table.update, record, owner=None, reason=reason)
            delay = restart_delay(record.restarts) if record.may_restart() else 0
            control = self.agent.control
            control.post(control.after, began + delay - time.monotonic(), give_up)

    def _find_recipe(self, record: Record) -> bytes:
        """A worker that joined as the owner died has none of its own."""
        for peer in self.agent.own, *self.agent.live_peers():
            with contextlib.suppress(WorkerLost):
                recipe: bytes | None = self.ask(peer, _recipe, record.name, record.id).wait()
                if recipe is not None:
                    return recipe
        raise RpcError("No live worker has the service's factory.")


def current_host() -> ServiceHost:
    host = current_agent().plugins[SERVICES]
    assert isinstance(host, ServiceHost)
    return host


def _expect_only_loss(call: Future[Any]) -> None:
    with contextlib.suppress(WorkerLost):
        call.wait()


# What members call on each other.


def start_service(wanted: tuple[Any, ...], source: bytes | Construction) -> None:
    current_host().start(Record(*wanted), source)


def stop_service(name: str, service: int) -> None:
    current_host().stop(name, service)


def build_service(number: int) -> Any:
    factory, args, kwargs = _constructions[number]
    return factory(*args, **kwargs)


def instance_of(name: str, service: int) -> RRef[Any] | None:
    held, instance = current_host().instances.get(name, (None, None))
    return instance if held == service else None


def _keep_recipe(name: str, service: int, recipe: bytes | None) -> None:
    host = current_host()
    host.agent.control.ask(host.keep_recipe, name, service, recipe)


def _recipe(name: str, service: int) -> bytes | None:
    held, recipe = current_host().recipes.get(name, (None, None))
    return recipe if held == service else None
