"""Leads calls to the present instance of each service, and holds them, in order, while it has none.

A route's target changes only on the control thread. Any thread may read it and add a waiter; one
pool thread at a time lets the waiters go.
"""

import threading
from collections import deque
from functools import partial
from typing import Any

from rpcfast._rref.rref import RRef
from rpcfast._runtime.future import Future, try_set_exception, try_set_result
from rpcfast._services.host import ServiceHost, instance_of
from rpcfast._services.table import LOST, RUNNING, Record
from rpcfast.errors import RpcError, WorkerLost


class ServiceEnded(RpcError):
    """The service was stopped, or its name has gone to another."""


class ServiceLost(ServiceEnded, WorkerLost):
    """The service's worker was lost, and it has no restart left."""


class Route:
    def __init__(self, name: str, service: int) -> None:
        self.name, self.service = name, service
        self.instance: RRef[Any] | None = None
        self.version = 0  # of the record whose instance we have, or have asked for
        self.waiters: deque[Future[RRef[Any]]] = deque()
        self.releasing = threading.Lock()
        self.is_reading = self.has_read = False  # the other members' records of its name

    def usable(self) -> RRef[Any] | None:
        instance = self.instance
        if instance is None or instance._owner.lost_because is not None:
            return None
        return None if instance._owner.leaving and not instance.is_owner() else instance


class Router:
    def __init__(self, host: ServiceHost) -> None:
        self.host, self._agent = host, host.agent
        self.next_change: Future[None] = Future()
        self._routes: dict[int, Route] = {}
        self._lock = threading.RLock()  # a route is not forgotten while it gets a waiter
        host.listeners.append(self._changed)

    def instance(self, service: int) -> RRef[Any] | None:
        """The instance, if a call can go there now without overtaking one that waits."""
        route = self._routes.get(service)
        return None if route is None or route.waiters else route.usable()

    def wait_for(self, name: str, service: int, waiter: Future[RRef[Any]]) -> None:
        """Complete `waiter` with the instance, after those that came before it."""
        with self._lock:
            route = self._routes.setdefault(service, Route(name, service))
            route.waiters.append(waiter)
        if self.host.has_left():
            self._review(route)
        else:
            self._agent.control.post(self._review, route)

    def _changed(self, name: str | None) -> None:
        done, self.next_change = self.next_change, Future()
        try_set_result(done, None)
        for route in list(self._routes.values()):
            if name in (None, route.name):
                self._review(route)

    def _review(self, route: Route) -> None:
        record = self.host.table.records.get(route.name)
        if self.host.has_left():
            self._end(route, RpcError("This worker has left its group."))
        elif record is not None and record.id == route.service:
            self._follow(route, record)
        elif route.has_read or route.version:
            self._end(route, ServiceEnded(f"Service {route.name!r} has ended."))
        elif not route.is_reading:  # a handle can arrive before its record, or long after
            route.is_reading = True
            self.host.table.claim(route.name, partial(self._read, route))

    def _read(self, route: Route) -> None:
        route.has_read = True
        self._review(route)

    def _follow(self, route: Route, record: Record) -> None:
        if record.state == LOST:
            self._end(route, lost_error(record))
        elif record.has_ended():
            self._end(route, ServiceEnded(f"Service {route.name!r} has been stopped."))
        elif record.version != route.version:
            self._drop_instance(route)
            if record.state == RUNNING and record.owner in self.host.table.members:
                route.version = record.version
                owner = self._agent.peers[record.owner]
                call = self.host.ask(owner, instance_of, route.name, route.service)
                post = self._agent.control.post
                call.add_done_callback(partial(post, self._found, route, record.version))
        elif route.waiters and route.usable():
            self._agent.loop.spawn(self._release_waiters, (route,))

    def _found(self, route: Route, version: int, call: Future[Any]) -> None:
        error = call.exception()
        if error is None and route.version == version and self._routes.get(route.service) is route:
            route.instance = call.value()  # None if it has been stopped, of which we will hear
            self._review(route)
        elif error is not None and not isinstance(error, WorkerLost):
            self._end(route, error)
        self.host.release(call)

    def _drop_instance(self, route: Route) -> None:
        if route.instance is not None:
            instance, route.instance = route.instance, None
            self.host.release(instance)

    def _end(self, route: Route, error: BaseException) -> None:
        with self._lock:
            if self._routes.get(route.service) is route:
                del self._routes[route.service]
        self._drop_instance(route)
        waiters = list(route.waiters)
        if self.host.has_left():  # the pool may have closed
            _fail(waiters, error)
        else:
            self._agent.loop.spawn(_fail, (waiters, error))

    @staticmethod
    def _release_waiters(route: Route) -> None:
        with route.releasing:
            while route.waiters and (instance := route.usable()):
                # It stays in line until its call has been sent, so that no later one overtakes.
                try_set_result(route.waiters[0], instance)
                route.waiters.popleft()


def lost_error(record: Record) -> ServiceLost:
    used = (
        f"its {record.max_restarts} restarts are used up" if record.max_restarts else "restarts=0"
    )
    return ServiceLost(f"Service {record.name!r} is lost ({used}): {record.reason}.")


def _fail(waiters: list[Future[Any]], error: BaseException) -> None:
    for waiter in waiters:
        try_set_exception(waiter, error)
