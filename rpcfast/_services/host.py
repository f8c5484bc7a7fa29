"""Connects the table of services to the group, its clock and its control thread.

The table changes only on the control thread. Any thread may read it, and wait for it.
"""

import contextlib
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from rpcfast._cluster.membership import Cause
from rpcfast._rpc.agent import SERVICES
from rpcfast._rpc.peer import Peer
from rpcfast._rpc.plugins import CallInfo
from rpcfast._runtime.future import Future, try_set_exception, try_set_result
from rpcfast._services.agreement import Agreement
from rpcfast._services.factory_turn import stepping_aside
from rpcfast._services.interceptors import Gate, Gatekeeper, lease_time
from rpcfast._services.table import Entry, Loss
from rpcfast._worker.worker import Worker
from rpcfast.errors import CallCancelled, CallTimeout, RpcError, WorkerLost

_T = TypeVar("_T")
_SHORTEST_LEASE_SECONDS = 2  # or a busy host would keep letting it lapse
_KILL_SECONDS = 5  # for a supervisor to reap a lost worker, whose host may be out of reach
_WITHDRAWAL_SECONDS = 0.1  # how soon a call that waits for the lease notices that it is unwanted


class ServiceHost(Gatekeeper):
    """`listeners` are given, on the control thread, the names whose entries have changed.

    They are given None when the members have changed, or whether this worker is cut off has.
    """

    def __init__(self, worker: Worker) -> None:
        super().__init__(worker.rrefs, self.wait_until_allowed)
        self.worker, self.agent = worker, worker.agent
        self.listeners: list[Callable[[list[str] | None], None]] = []
        self.next_change: Future[None] = Future()
        self._membership = worker.group.membership
        self._waits: set[Future[Any]] = set()
        self._was_cut_off = False
        seconds = max(worker.options.heartbeat_timeout, _SHORTEST_LEASE_SECONDS)
        self.agreement = Agreement(self.agent.own.uid, self._members(), seconds, self)
        self.entries = self.agreement.entries
        worker.group.listeners.append(self._joined_or_gone)
        worker.group.departure_listeners.append(self._departed)
        worker.group.shutdown.finished.add_done_callback(lambda _: self.changed(()))
        self.agent.callee.admits = self.admits
        self.agent.add_plugin(self)

    def has_left(self) -> bool:
        return self.worker.group.shutdown.finished.done()

    def obstacle(self) -> RpcError | None:
        """Why this worker cannot expect any service to start or to serve."""
        if self.has_left():
            return RpcError("This worker has left its group, or has been declared lost.")
        if self.agreement.is_cut_off:
            return WorkerLost(
                f"Worker {self.agent.own.name!r} has lost touch with most of its group, where "
                "services may be going on, so none may run here. Restart it to join them."
            )
        return None

    def ask(self, peer: Peer, function: Callable[..., Any], *args: Any) -> Future[Any]:
        call: Future[Any] = self.agent.caller.call(peer, None, function, args, None, 0)
        return call

    def ask_all(self, peers: Iterable[Peer], function: Callable[..., Any], *args: Any) -> None:
        for call in [self.ask(peer, function, *args) for peer in peers]:
            with contextlib.suppress(WorkerLost):
                call.wait()

    def name_of(self, uid: int | None) -> str | None:
        peer = self.agent.peers.get(uid or 0)
        return peer.name if peer else None

    # On any thread but the control thread

    def wait_until_allowed(self, gate: Gate, call: CallInfo | None) -> None:
        """Return when this worker holds its lease, and the replica is still the group's."""
        while True:
            change = self.next_change
            if error := (gate.closed() if gate.closed else self.obstacle()):
                raise error
            if lease_time() < self.expiry:
                return
            if call is not None and call.is_unwanted:
                raise CallCancelled(f"{call.name()} was cancelled before it started.")
            with contextlib.suppress(CallTimeout):
                change.wait(_WITHDRAWAL_SECONDS)

    def perform(
        self, command: tuple[Any, ...], outcome_of: Callable[[Entry | None, bool], _T | None]
    ) -> _T:
        """Have the leader obey a command, and wait for its outcome.

        `outcome_of(entry, is_obeyed)` sees each state of the command's entry until it returns one.
        """
        outcome: Future[_T] = Future()
        obeyed: Future[None] = Future()

        def look(_news: object) -> None:
            if (found := outcome_of(self.entries.get(command[1]), obeyed.done())) is not None:
                try_set_result(outcome, found)

        obeyed.add_done_callback(look)
        self.listeners.append(look)
        try:
            self.post_request(command, partial(obeyed.set_result, None))
            return self._wait(outcome)
        finally:
            with contextlib.suppress(ValueError):  # this worker has closed
                self.listeners.remove(look)

    def catch_up(self) -> None:
        """Wait until this worker has each finished write, and every member each that it has."""
        answer: Future[None] = Future()
        self.post_request(None, partial(try_set_result, answer, None))
        self._wait(answer)

    def post_request(
        self, command: tuple[Any, ...] | None, then: Callable[[], object] = int
    ) -> None:
        self.agent.control.post(self.agreement.request, command, then)

    def _wait(self, future: Future[_T]) -> _T:
        self._waits.add(future)
        try:
            if error := self.obstacle():
                raise error
            with stepping_aside():
                return future.wait()
        finally:
            self._waits.discard(future)

    # On the control thread

    def _members(self) -> tuple[int, ...]:
        live = self._membership.live
        return tuple(sorted(live, key=lambda uid: (live[uid].seniority, uid)))

    def _joined_or_gone(self, event: str, _worker: object) -> None:
        if event == "joined":
            self._members_changed()

    def _departed(self, uid: int, cause: Cause) -> None:
        supervised = sys.modules.get("rpcfast._processes.supervised")  # only a cluster loads it
        if cause == Cause.SUSPECTED and supervised and supervised.find(self.worker, uid):
            self.agreement.lease.promise(uid, _KILL_SECONDS)  # its threads must end first
        self._members_changed()

    def _members_changed(self) -> None:
        if not self.has_left():
            self.agreement.members_changed(self._members())
            self._announce(None)

    def notice(self, peer: Peer, data: Any) -> None:
        if not self.has_left():
            self.agreement.receive(peer.uid, *data)

    def peer_lost(self, peer: Peer) -> None:
        self.agreement.client_left(peer.uid)

    def close(self) -> None:
        self.gates.clear()
        self.listeners.clear()

    def _announce(self, names: list[str] | None) -> None:
        for listener in list(self.listeners):
            listener(names)
        done, self.next_change = self.next_change, Future()
        try_set_result(done, None)

    # What the Agreement asks for

    def now(self) -> float:
        return lease_time()

    def after(self, seconds: float, function: Callable[[], object]) -> None:
        if not self.has_left():
            self.agent.control.after(seconds, function)

    def send(self, uid: int, *message: Any) -> None:
        if uid == self.agent.own.uid:
            self.agent.control.post(self.notice, self.agent.own, message)
        elif (peer := self.agent.peers.get(uid)) and not self.has_left():
            self.agent.caller.notify(peer, SERVICES, message)

    def _cause(self, uid: int) -> Cause | None:
        departure = self._membership.departed.get(uid)
        return departure.cause if departure else None

    def is_dead(self, uid: int) -> bool:
        return self._cause(uid) in (Cause.DEAD, Cause.LEFT)

    def loss_of(self, uid: int) -> Loss:
        peer = self.agent.peers.get(uid)
        reason = (
            f"worker {peer.name!r} is gone: {peer.lost_because}" if peer else "its worker is gone"
        )
        return Loss(reason, self._cause(uid) == Cause.LEFT)

    def workers(self) -> dict[int, str]:
        return {peer.uid: peer.name for peer in self.agent.live_peers() if not peer.leaving}

    def changed(self, names: Iterable[str]) -> None:
        self.expiry = 0 if self.has_left() else self.agreement.lease.expiry
        if error := self.obstacle():
            for wait in list(self._waits):
                try_set_exception(wait, type(error)(*error.args))
        was_cut_off, self._was_cut_off = self._was_cut_off, error is not None
        self._announce(list(names))
        if error or was_cut_off:
            self._announce(None)
