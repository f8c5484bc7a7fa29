"""Leads calls to the replicas of each service, and holds them, in order, while it has none.

The usual call never gets here: see `interceptors.Balancer`. One lock guards all routes, and no
future is completed under it.
"""

import contextlib
import itertools
import math
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from rpcfast._rpc.arguments import seconds_from
from rpcfast._rpc.call import wait_or_give_up
from rpcfast._rref.rref import RRef, create
from rpcfast._runtime.future import Future, try_set_exception, try_set_result
from rpcfast._runtime.interop import is_on_asyncio_loop
from rpcfast._runtime.threads import OwnThread
from rpcfast._services.factory_turn import step_aside, stepping_aside
from rpcfast._services.host import ServiceHost
from rpcfast._services.interceptors import Attempt, Balancer, Endpoint
from rpcfast._services.routed_call import Budget, HeldStream, RoutedCall
from rpcfast._services.table import LOST, Entry
from rpcfast._worker.lifecycle import current_worker
from rpcfast.errors import CallTimeout, Overloaded, RpcError, ServiceEnded, ServiceLost


class _Held(NamedTuple):
    waiter: Future[Endpoint]
    size: int


class Route(Balancer):
    """The way to one service. `error` is None, or makes what each call must now fail with."""

    def __init__(self, router: "Router", name: str, service: int) -> None:
        self.host, self.agent, self._lock = router.host, router.host.agent, router.lock
        super().__init__(self.agent.caller, self.agent.own)
        self.name, self.service = name, service
        self.entry: Entry | None = None
        self.error: Callable[[], RpcError] | None = None
        self.has_ended = False
        self.numbers = itertools.count()  # the order of calls
        self._held: OrderedDict[int, _Held] = OrderedDict()
        self._held_bytes = 0
        self._is_sorted, self._is_releasing = True, False
        self._may_return: dict[Endpoint, int] = {}  # how many calls there would be sent again

    def follow(self, entry: Entry | None, is_up_to_date: bool) -> None:
        """Take the table's entry for this name. A handle may arrive before the entry does."""
        with self._lock:
            if self.has_ended:
                return
            is_ours = entry is not None and entry.id == self.service
            if obstacle := self.host.obstacle():
                self.has_ended = self.host.has_left()
                self.error = partial(type(obstacle), *obstacle.args)
            elif entry is not None and is_ours and entry.state == LOST:
                self.has_ended, self.error = True, partial(lost_error, entry)
            elif not is_ours and (is_up_to_date or self.entry is not None):
                self.has_ended = True
                self.error = partial(ServiceEnded, f"Service {self.name!r} has been stopped.")
            else:
                self.error, self.entry = None, entry if is_ours else None
            self._find_endpoints()
            self._review()

    def _find_endpoints(self) -> None:
        entry, known = self.entry, {each.replica: each for each in self.endpoints}
        replicas = entry.running() if entry and not self.error else []
        self.endpoints = tuple(
            known.get(each.id) or Endpoint(peer, each.id)
            for each in replicas
            if (peer := self.agent.peers.get(each.owner or 0))
        )
        self.may_resend = entry is not None and bool(
            entry.retries or (entry.max_queued and len(entry.replicas) > 1)
        )

    # Calls that wait

    def hold(self, number: int, size: int, budget: Budget) -> Future[Endpoint]:
        """A future for a replica, which comes after those of all calls with lower numbers."""
        waiter: Future[Endpoint] = Future()
        with self._lock:
            entry = self.entry
            limit = (entry.max_queued or 0) * len(entry.replicas) if entry else 0
            is_full = 0 < limit <= len(self._held) and not (budget.may_have_run or self.error)
            if not is_full:
                self._is_sorted &= not self._held or next(reversed(self._held)) < number
                self._held[number] = _Held(waiter, size)
                self._held_bytes += size
                self.hold_shutdown(1)
                self._review()
        if is_full:
            waiter.set_exception(self.overloaded(f"{limit} calls wait for it already"))
            return waiter
        waiter.add_done_callback(lambda _: self._forget(number, waiter))
        return waiter

    def expire_at(self, waiter: Future[Endpoint], budget: Budget) -> None:
        def expire(held: "weakref.ref[Future[Endpoint]]") -> None:
            if (waiter := held()) is not None and not waiter.done():
                self.agent.loop.spawn(try_set_exception, (waiter, self._timeout_error(budget)))

        if budget.deadline < math.inf:  # a timer that held the waiter would keep the arguments
            control = self.agent.control
            control.post(control.after, budget.left(), expire, weakref.ref(waiter))

    def _forget(self, number: int, waiter: Future[Endpoint]) -> None:
        with self._lock:
            if number in self._held and self._held[number].waiter is waiter:
                self._held_bytes -= self._held.pop(number).size
                self._review()
        self.hold_shutdown(-1)

    def expect_back(self, endpoint: Endpoint, calls: int) -> None:
        """Count the calls that will be held again if this replica is lost, ahead of later ones."""
        with self._lock:
            if count := self._may_return.pop(endpoint, 0) + calls:
                self._may_return[endpoint] = count
            if self.is_holding:
                self._review()

    def _awaits_returns(self) -> bool:
        return any(each not in self.endpoints for each in self._may_return)

    def _review(self) -> None:
        self.is_holding = bool(self._held or self._is_releasing or self._awaits_returns())
        if self._held and not self._is_releasing and self._next_outcome() is not None:
            self._is_releasing = True
            if self.host.has_left():  # the pool may have closed
                OwnThread("rpcfast-release", self._release).start()
            else:
                self.agent.loop.spawn(self._release)

    def _next_outcome(self) -> Endpoint | RpcError | None:
        if self.error is not None:
            return self.error()
        return None if self._awaits_returns() else self.least_busy()

    def _release(self) -> None:
        """Completing a waiter sends its call, unless a thread waits to do that itself."""
        while True:
            with self._lock:
                if not self._held or (outcome := self._next_outcome()) is None:
                    self._is_releasing = False
                    self._review()
                    return
                if not self._is_sorted:
                    self._held, self._is_sorted = OrderedDict(sorted(self._held.items())), True
                waiter, size = self._held.popitem(last=False)[1]
                self._held_bytes -= size
            if isinstance(outcome, Endpoint):
                try_set_result(waiter, outcome)
            else:
                try_set_exception(waiter, outcome)

    def overloaded(self, reason: str) -> Overloaded:
        return Overloaded(
            f"Service {self.name!r} has no instance just now, and {reason}. The call has not run. "
            "Try again later, or first await wait_for_room(service)."
        )

    def _timeout_error(self, budget: Budget) -> CallTimeout:
        fate = "was not sent again" if budget.may_have_run else "was not sent"
        return CallTimeout(
            f"Service {self.name!r} had no instance for {budget.seconds:g} s, so the call {fate}. "
            "Pass timeout=, or 0 for no limit."
        )

    def budget_for(self, timeout: float) -> Budget:
        current_worker()  # which raises in a fork, where nothing would end a wait
        return Budget(seconds_from(timeout, self.agent.caller.default_timeout))

    def wait_for_endpoint(self, budget: Budget) -> Endpoint:
        if endpoint := self.choose():
            return endpoint
        waiter = self.hold(next(self.numbers), 0, budget)
        try:
            with stepping_aside(), contextlib.suppress(CallTimeout):
                endpoint = waiter.wait(None if budget.deadline == math.inf else budget.left())
                return self.least_busy() or endpoint
        finally:
            waiter.cancel()
        raise self._timeout_error(budget)

    def room(self) -> Future[Any] | None:
        """None if a call would not wait here, and otherwise a future for when to ask again."""
        change = self.host.next_change
        if endpoint := self.choose():
            return self.agent.caller.room(endpoint.peer)
        if self.error is not None:
            return None
        with self._lock:
            last = next(reversed(self._held.values()), None)
        if last is None and self.is_holding:  # only for moments
            return self.agent.loop.spawn(time.sleep, (0.001,))
        return change if last is None else last.waiter.then(Future.exception)

    # The four kinds of call

    def wait_and_call(
        self,
        method: str,
        timeout: float,
        args: Any,
        kwargs: Any,
        attempt: Attempt | None,
        error: RpcError | None,
    ) -> Any:
        """An `rpc_sync` that could not be sent at once, or whose `attempt` has failed."""
        budget = self.budget_for(timeout)
        budget.deadline -= time.monotonic() - attempt.began if attempt else 0
        try:
            while True:
                if attempt is not None and error is not None and not budget.allows(attempt, self):
                    raise error
                attempt = Attempt(budget.take_alternative() or self.wait_for_endpoint(budget))
                try:
                    call = self.send(attempt, "rpc_sync", method, budget.as_timeout(), args, kwargs)
                    return wait_or_give_up(call)
                except RpcError as failure:
                    error = failure
        finally:
            error = None  # with its traceback it would close a cycle

    def route_call(
        self, method: str, timeout: float, args: Any, kwargs: Any, ahead: int | None = None
    ) -> Future[Any]:
        """An `rpc_async` that may be sent later, or again. With `ahead`, it opens a stream."""
        budget = self.budget_for(timeout)

        def send(attempt: Attempt, args: Any, kwargs: Any) -> Future[Any]:
            if ahead is None:
                return self.send(attempt, "rpc_async", method, budget.as_timeout(), args, kwargs)
            opened: Future[Any] = Future()
            opened.set_result(self._open_stream(attempt, ahead, method, timeout, args, kwargs))
            return opened

        call = RoutedCall(self, budget, send, args, kwargs)
        endpoint = self.choose()
        if endpoint is None and self._held_bytes >= self.host.worker.options.max_pending_bytes:
            try:
                if is_on_asyncio_loop():
                    raise self.overloaded("the calls that wait for it have used max_pending_bytes")
                endpoint = self.wait_for_endpoint(budget)
            except RpcError as error:
                call.set_exception(error)
                return call
        if endpoint is None:
            step_aside()
        call.start(endpoint, args, kwargs)
        return call

    def call_stream(self, ahead: int, method: str, timeout: float, args: Any, kwargs: Any) -> Any:
        if self.choose() is None and is_on_asyncio_loop():
            return HeldStream(self.route_call(method, timeout, args, kwargs, ahead))
        attempt = Attempt(self.wait_for_endpoint(self.budget_for(timeout)))
        return self._open_stream(attempt, ahead, method, timeout, args, kwargs)

    def _open_stream(
        self, attempt: Attempt, ahead: int, method: str, timeout: float, args: Any, kwargs: Any
    ) -> Any:
        peer, caller = attempt.endpoint.peer, self.agent.caller
        return caller.stream(peer, None, args, kwargs or None, timeout, ahead, attempt, method)

    def call_remote(self, method: str, timeout: float, args: Any, kwargs: Any) -> RRef[Any]:
        budget = self.budget_for(timeout)
        if self.choose() is None and self.error is None and is_on_asyncio_loop():
            raise self.overloaded("an RRef needs its owner at once")
        attempt = Attempt(self.wait_for_endpoint(budget))
        registry, peer = self.host.worker.rrefs.registry, attempt.endpoint.peer
        timeout = budget.as_timeout()
        return create(registry, peer, None, args, kwargs, timeout, None, method, attempt.creating)


class Router:
    def __init__(self, host: ServiceHost) -> None:
        self.host = host
        self.lock = threading.RLock()  # a finalizer may make a call
        self._routes: dict[int, Route] = {}
        host.listeners.append(self._changed)

    def route(self, name: str, service: int) -> Route:
        with self.lock:
            if (route := self._routes.get(service)) is None:
                route = self._routes[service] = Route(self, name, service)
                self._follow(route)
                if route.entry is None and not route.has_ended:
                    self.host.post_request(None, partial(self._follow, route, True))
        return route

    def _changed(self, names: list[str] | None) -> None:
        if names != []:
            with self.lock:
                for route in list(self._routes.values()):
                    if names is None or route.name in names:
                        self._follow(route)

    def _follow(self, route: Route, is_up_to_date: bool = False) -> None:
        with self.lock:
            route.follow(self.host.entries.get(route.name), is_up_to_date)
            if route.has_ended and self._routes.get(route.service) is route:
                del self._routes[route.service]


def lost_error(entry: Entry) -> ServiceLost:
    used = f"its {entry.max_restarts} restarts are used up" if entry.max_restarts else "restarts=0"
    return ServiceLost(f"Service {entry.name!r} is lost ({used}): {entry.reason}.")
