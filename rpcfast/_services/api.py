"""Services: objects under names that the whole group knows, which outlive their workers.

Importing this module gives every later worker of this process its table of names.
"""

import contextlib
import math
import os
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from rpcfast._config.worker_info import WorkerInfo
from rpcfast._rpc.arguments import seconds_from
from rpcfast._rpc.peer import Peer
from rpcfast._rref.reference import Proxy
from rpcfast._rref.rref import RRef
from rpcfast._runtime.future import Future, try_set_exception
from rpcfast._services import host as service_host
from rpcfast._services.held_call import HeldCall
from rpcfast._services.host import ServiceHost
from rpcfast._services.router import Router, ServiceEnded, lost_error
from rpcfast._services.table import LOST, RESTARTING, RUNNING, STOPPED, Record
from rpcfast._worker import lifecycle
from rpcfast._worker.local_cluster import check_count
from rpcfast._worker.worker import Worker
from rpcfast.errors import CallTimeout, RpcError, WorkerLost

_LONGEST_NAME = 1000
_router: Router | None = None


def _install(worker: Worker) -> None:
    global _router
    _router = worker.agent.control.ask(lambda: Router(ServiceHost(worker)))


lifecycle.start_hooks.append(_install)


def _current_router() -> Router:
    worker, router = lifecycle.current_worker(), _router
    if router is None or router.host.worker is not worker:
        raise RpcError("This worker has not finished joining its group.")
    return router


def _check_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"A service's name must be a str, not {name!r}")
    if not 0 < len(name) <= _LONGEST_NAME:
        raise ValueError(f"A service's name must have 1 to {_LONGEST_NAME} characters.")
    return str.__str__(name)  # of a StrEnum, its value


def start_service(
    name: str,
    factory: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    on: str | int | WorkerInfo | None = None,
    restarts: int = 0,
) -> "Service":
    """Build `factory(*args, **kwargs)` on a worker under a name, and return its handle.

    `on` defaults to the other worker with the fewest services. If that worker is lost, the factory
    runs again on another, up to `restarts` times. A name that is in use is a ValueError.
    """
    name, restarts = _check_name(name), check_count("restarts", restarts)
    if not callable(factory):
        raise TypeError(f"factory must be callable, not {factory!r}")
    if not isinstance(args, Sequence | None) or isinstance(args, str | bytes):
        raise TypeError(f"args must be a tuple or a list, as in args=(x,), not {args!r}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict, not {kwargs!r}")
    host = _current_router().host
    agent = host.agent
    peer = _least_used(host) if on is None else agent.find(on)
    source: Any = factory, tuple(args or ()), dict(kwargs or {})
    if restarts and (source := agent.packer.dumps(None, source, False, sys.maxsize)) is None:
        raise ValueError(
            "A service with restarts cannot have an RRef among its arguments, since the RRef may "
            "not outlive its worker. Pass the value, or the handle of another service."
        )
    wanted = Record(name, int.from_bytes(os.urandom(7)), agent.own.uid, restarts)
    agent.caller.call_sync(peer, service_host.start_service, (tuple(wanted), source), None, 0)
    return Service(name, wanted.id)


def _least_used(host: ServiceHost) -> Peer:
    used = Counter(each.owner for each in list(host.table.records.values()))
    peers = host.agent.live_peers() or [host.agent.own]
    return min(peers, key=lambda peer: (peer.leaving, peer is host.agent.own, used[peer.uid]))


def lookup(name: str, timeout: float = -1) -> "Service":
    """The handle of the service with this name. It waits for the name to appear.

    `timeout` is in seconds: -1 is `Options.rpc_timeout`, and 0 is no limit.
    """
    name, router = _check_name(name), _current_router()
    table = router.host.table
    seconds = seconds_from(timeout, router.host.agent.caller.default_timeout)
    deadline = time.monotonic() + seconds
    while True:
        change, record = router.next_change, table.records.get(name)
        if router.host.has_left():
            raise RpcError(f"This worker left its group before it found the service {name!r}.")
        if record and record.state in (RUNNING, RESTARTING) and not table.is_doomed(record):
            return Service(name, record.id)
        try:
            change.wait(max(0, deadline - time.monotonic()))
        except CallTimeout:
            names = [each.name for each in list(table.records.values()) if not each.has_ended()]
            hint = f"The group has: {', '.join(map(repr, sorted(names)[:20])) or 'none'}."
            if record and record.state == LOST:
                hint = str(lost_error(record))
            raise CallTimeout(f"No service {name!r} appeared in {seconds:g} s. {hint}") from None


def list_services() -> list[dict[str, Any]]:
    """The services that have not been stopped, by name. It reads this member's own table."""
    host = _current_router().host
    return [
        {
            "name": name,
            "owner": host.name_of(record.owner),
            "restarts": record.restarts,
            "max_restarts": record.max_restarts,
            "state": RESTARTING if host.table.is_orphan(record) else record.state,
        }
        for name, record in sorted(host.table.records.copy().items())
        if record.state != STOPPED
    ]


class Service:
    """The handle of a service. It can be passed in calls, and follows the service through restarts.

    A call that is in flight when the service's worker is lost raises WorkerLost. A later one waits
    for the new instance, within its timeout.
    """

    def __init__(self, name: str, service: int) -> None:
        self.name, self._id = name, service

    def __repr__(self) -> str:
        return f"Service({self.name!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Service) and other._id == self._id

    def __hash__(self) -> int:
        return self._id

    def rpc_sync(self, timeout: float = -1) -> Any:
        """A proxy whose methods run on the service and return their results."""
        return Proxy(self._call_sync, timeout)

    def rpc_async(self, timeout: float = -1) -> Any:
        """A proxy whose methods run on the service and return futures."""
        return Proxy(self._call_async, timeout)

    def remote(self, timeout: float = -1) -> Any:
        """A proxy whose methods run on the service and return RRefs, which its worker owns."""
        return Proxy(self._call_remote, timeout)

    def stream(self, timeout: float = -1, *, ahead: int = 16) -> Any:
        """A proxy whose generator methods run on the service and return streams."""
        return Proxy(partial(self._call_stream, ahead), timeout)

    def owner(self) -> WorkerInfo:
        """The worker that runs the service. During a restart, this waits for the new one."""
        return self._resolve(-1)[0].owner()

    def stop(self) -> None:
        """End the service and free its name. Running calls finish. It may have ended already."""
        host = _current_router().host
        with contextlib.suppress(ServiceEnded):
            while True:
                owner = self._resolve(-1)[0]._owner
                try:
                    host.ask(owner, service_host.stop_service, self.name, self._id).wait()
                    return
                except WorkerLost:
                    continue  # with the next instance

    def _resolve(self, timeout: float) -> tuple[RRef[Any], float]:
        """Wait for the instance. Also returns the timeout that is left."""
        router = _current_router()
        if (instance := router.instance(self._id)) is not None:
            return instance, timeout
        seconds = seconds_from(timeout, router.host.agent.caller.default_timeout)
        deadline = time.monotonic() + seconds
        waiter: Future[RRef[Any]] = Future()
        router.wait_for(self.name, self._id, waiter)
        try:
            return waiter.wait(seconds), _left_until(deadline)
        except CallTimeout:
            raise self._timeout_error(seconds) from None
        finally:
            waiter.cancel()

    def _timeout_error(self, seconds: float) -> CallTimeout:
        return CallTimeout(
            f"Service {self.name!r} had no instance for {seconds:g} s, so the call was not sent. "
            "Pass timeout=, or 0 for no limit."
        )

    def _call_sync(self, method: str, timeout: float, args: Any, kwargs: Any) -> Any:
        instance, timeout = self._resolve(timeout)
        return instance._call_sync(method, timeout, args, kwargs)

    def _call_remote(self, method: str, timeout: float, args: Any, kwargs: Any) -> Any:
        instance, timeout = self._resolve(timeout)
        return instance._call_remote(method, timeout, args, kwargs)

    def _call_stream(self, ahead: int, method: str, timeout: float, args: Any, kwargs: Any) -> Any:
        instance, _ = self._resolve(timeout)
        return getattr(instance.stream(timeout, ahead=ahead), method)(*args, **kwargs)

    def _call_async(self, method: str, timeout: float, args: Any, kwargs: Any) -> Any:
        router = _current_router()
        if (instance := router.instance(self._id)) is not None:
            return instance._call_async(method, timeout, args, kwargs)
        agent = router.host.agent
        # Arguments are captured before this returns. Those that only a call can capture must wait.
        captured = agent.packer.dumps(agent.own, (args, kwargs), False, sys.maxsize)
        if captured is None:
            try:
                instance, timeout = self._resolve(timeout)
            except RpcError as error:
                return agent.loop.spawn(_raise, (error,))
            return instance._call_async(method, timeout, args, kwargs)
        seconds = seconds_from(timeout, agent.caller.default_timeout)
        deadline = time.monotonic() + seconds

        def send(instance: RRef[Any]) -> Future[Any]:
            values = agent.packer.loads(agent.own, captured)
            call: Future[Any] = instance._call_async(method, _left_until(deadline), *values)
            return call

        def expire(held: "weakref.ref[Future[RRef[Any]]]") -> None:
            if (waiter := held()) is not None and not waiter.done():
                agent.loop.spawn(try_set_exception, (waiter, self._timeout_error(seconds)))

        waiter: Future[RRef[Any]] = Future()
        call = HeldCall(waiter, send, agent.loop.spawn)
        router.wait_for(self.name, self._id, waiter)
        if seconds < math.inf:  # a timer that held the waiter would keep the instance alive
            agent.control.post(agent.control.after, seconds, expire, weakref.ref(waiter))
        return call


def _left_until(deadline: float) -> float:
    """As a call's timeout, for which 0 is no limit."""
    return 0 if deadline == math.inf else max(deadline - time.monotonic(), 1e-3)


def _raise(error: BaseException) -> None:
    raise error
