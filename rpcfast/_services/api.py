"""Services: objects under names that the whole group knows, which outlive their workers.

Importing this module gives every later worker of this process its table of names.
"""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from rpcfast._config.checks import check_count
from rpcfast._config.worker_info import WorkerInfo
from rpcfast._rpc.agent import Agent
from rpcfast._rpc.arguments import seconds_from
from rpcfast._rpc.peer import Peer
from rpcfast._rref.reference import Proxy
from rpcfast._runtime.future import Future
from rpcfast._services.factory_turn import stepping_aside
from rpcfast._services.host import ServiceHost
from rpcfast._services.owner import Construction, Owner, current_owner, new_id
from rpcfast._services.router import Route, Router, lost_error
from rpcfast._services.table import LOST, RUNNING, STARTING, Entry, encode
from rpcfast._worker import lifecycle
from rpcfast._worker.worker import Worker
from rpcfast.errors import CallTimeout, ServiceEnded

To = str | int | WorkerInfo
_LONGEST_NAME = 1000
_MOST_REPLICAS = 1000
_routers: list[Router] = []  # that of the latest worker


def _install(worker: Worker) -> None:
    def install() -> None:
        host = ServiceHost(worker)
        Owner(host)
        _routers[:] = [Router(host)]

    worker.agent.control.ask(install)


lifecycle.start_hooks.append(_install)


def _check_name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"A service's name must be a str, not {name!r}")
    if not 0 < len(name) <= _LONGEST_NAME:
        raise ValueError(f"A service's name must have 1 to {_LONGEST_NAME} characters.")
    return str.__str__(name)  # of a StrEnum, its value


def _construction(factory: Any, args: Any, kwargs: Any) -> Construction:
    if not callable(factory):
        raise TypeError(f"factory must be callable, not {factory!r}")
    if not isinstance(args, Sequence | None) or isinstance(args, str | bytes):
        raise TypeError(f"args must be a tuple or a list, as in args=(x,), not {args!r}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict, not {kwargs!r}")
    return factory, tuple(args or ()), dict(kwargs or {})


def _find_workers(agent: Agent, workers: Iterable[object]) -> list[Peer]:
    peers = [agent.find(each) for each in workers]
    if not peers:
        raise ValueError("`on` must name at least one worker. Pass None for any.")
    for peer in peers:
        if peer.is_client:
            raise ValueError(f"{peer.name!r} is a client, and a service runs only on workers.")
    if all(peer.lost_because is not None or peer.leaving for peer in peers):
        raise peers[0].lost_error("Starting the service")
    return peers


def start_service(
    name: str,
    factory: Callable[..., Any],
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    on: To | Iterable[To] | None = None,
    restarts: int = 0,
    replicas: int = 1,
    retries: int = 0,
    max_queued: int | None = None,
) -> "Service":
    """Build `factory(*args, **kwargs)` on `replicas` workers under a name, and return its handle.

    `on` is a list of the workers that it may ever run on, or one worker as its first place. The
    default is the other workers with the fewest services. A lost instance is built again, up to
    `restarts` times in all, and a call that was in flight there is sent again up to `retries`
    times. A call raises Overloaded if `max_queued` are waiting at each instance. A name that is in
    use is a ValueError.
    """
    name, construction = _check_name(name), _construction(factory, args, kwargs)
    restarts, retries = check_count("restarts", restarts), check_count("retries", retries)
    if (replicas := check_count("replicas", replicas, 1)) > _MOST_REPLICAS:
        raise ValueError(f"replicas must be at most {_MOST_REPLICAS}, not {replicas}")
    if max_queued is not None:
        max_queued = check_count("max_queued", max_queued, 1)
    owner = current_owner()
    host, own, service = owner.host, owner.host.agent.own.uid, new_id()
    first = workers = None
    if isinstance(on, Iterable) and not isinstance(on, str | bytes | WorkerInfo):
        workers = tuple(peer.name for peer in _find_workers(host.agent, on))
    elif on is not None:
        first = _find_workers(host.agent, [on])[0].uid

    def outcome_of(entry: Entry | None, is_obeyed: bool) -> Entry | bool | None:
        if entry is not None and entry.id == service:
            return None if entry.state == STARTING else entry
        return (entry or False) if is_obeyed else None

    with owner.offering(construction, bool(restarts)) as recipe:
        wanted = Entry(name, service, own, own, recipe, (), workers, restarts, retries, max_queued)
        try:
            entry = host.perform(("start", name, encode(wanted), replicas, first), outcome_of)
            if not isinstance(entry, Entry) or entry.id != service:
                raise _name_in_use(host, name)
            if entry.state == LOST:
                raise owner.failure_of(entry, recipe)
            owner.publish(entry)
        except BaseException:
            host.post_request(("stop", name, service))
            raise
    return Service(name, service)


def _name_in_use(host: ServiceHost, name: str) -> ValueError:
    entry = host.entries.get(name)
    where = host.name_of(entry.replicas[0].owner) if entry and entry.replicas else None
    return ValueError(
        f"The name {name!r} is in use by a service{f' on {where!r}' * bool(where)}. "
        "Get its handle with lookup(), or stop it first."
    )


def lookup(name: str, timeout: float = -1) -> "Service":
    """The handle of the service with this name. It waits for the name to appear.

    `timeout` is in seconds: -1 is `Options.rpc_timeout`, and 0 is no limit.
    """
    name, host = _check_name(name), current_owner().host
    seconds = seconds_from(timeout, host.agent.caller.default_timeout)
    deadline = time.monotonic() + seconds
    if host.agent.own.is_client and name not in host.entries:
        host.agent.control.post(host.agreement.use)
    while True:
        change, entry = host.next_change, host.entries.get(name)
        if error := host.obstacle():
            raise error
        if entry and entry.state == RUNNING and not _is_doomed(host, entry):
            return Service(name, entry.id)
        try:
            with stepping_aside():
                change.wait(max(0, deadline - time.monotonic()))
        except CallTimeout:
            names = [each.name for each in list(host.entries.values()) if each.state != LOST]
            hint = f"The group has: {', '.join(map(repr, sorted(names)[:20])) or 'none'}."
            if entry and entry.state == LOST:
                hint = str(lost_error(entry))
            raise CallTimeout(f"No service {name!r} appeared in {seconds:g} s. {hint}") from None


def _is_doomed(host: ServiceHost, entry: Entry) -> bool:
    """Whether its last worker is lost for good, though the table does not say so yet."""
    owners = [each.owner for each in entry.replicas]
    return entry.restarts >= entry.max_restarts and not any(
        uid is None or uid in host.agreement.members or host.loss_of(uid).is_clean for uid in owners
    )


def list_services() -> list[dict[str, Any]]:
    """The services that have not been stopped, by name. It reads this member's own table."""
    host, rows = current_owner().host, []
    for name, entry in sorted(host.entries.copy().items()):
        running = [each for each in entry.running() if each.owner in host.agreement.members]
        waiting = "restarting" if entry.state == RUNNING else entry.state
        state = "updating" if entry.staged else entry.state
        replicas = [
            {
                "replica": each.number,
                "owner": host.name_of(each.owner),
                "state": RUNNING if each in running else waiting,
            }
            for each in entry.replicas
        ]
        rows.append(
            {
                "name": name,
                "owner": replicas[0]["owner"] if replicas else None,
                "restarts": entry.restarts,
                "max_restarts": entry.max_restarts,
                "state": state if running else waiting,
                "replicas": replicas,
            }
        )
    return rows


class Service:
    """The handle of a service. It can be passed in calls, and follows the service through restarts.

    Each call goes to the replica at which this process has the fewest calls. While there is none,
    calls wait, in order and within their timeouts.
    """

    def __init__(self, name: str, service: int) -> None:
        self.name, self._id = name, service
        self._known_route: Route | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Service, (self.name, self._id)

    def __repr__(self) -> str:
        return f"Service({self.name!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Service) and other._id == self._id

    def __hash__(self) -> int:
        return self._id

    def _route(self) -> Route:
        route = self._known_route
        if route is None or route.has_ended:
            current_owner()  # which raises if there is no group
            route = self._known_route = _routers[0].route(self.name, self._id)
        return route

    def _room(self) -> Future[Any] | None:
        return self._route().room()

    def rpc_sync(self, timeout: float = -1) -> Any:
        """A proxy whose methods run on the service and return their results."""
        return Proxy(self._route().call_sync, timeout)

    def rpc_async(self, timeout: float = -1) -> Any:
        """A proxy whose methods run on the service and return futures."""
        return Proxy(self._route().call_async, timeout)

    def remote(self, timeout: float = -1) -> Any:
        """A proxy whose methods run on the service and return RRefs, which its worker owns."""
        return Proxy(self._route().call_remote, timeout)

    def stream(self, timeout: float = -1, *, ahead: int = 16) -> Any:
        """A proxy whose generator methods run on the service and return streams."""
        return Proxy(partial(self._route().call_stream, ahead), timeout)

    def owner(self) -> WorkerInfo:
        """The worker that runs the service's first replica. While none runs, this waits."""
        route = self._route()
        chosen = route.wait_for_endpoint(route.budget_for(-1))
        return next(iter(self.owners()), chosen.peer.info)

    def owners(self) -> list[WorkerInfo]:
        """The worker of each replica that runs now."""
        route = self._route()
        if route.entry is None and route.error is None:
            route.host.catch_up()
        if (make_error := route.error) is not None:
            raise make_error()
        return [each.peer.info for each in route.endpoints if each.peer.lost_because is None]

    def update(
        self,
        factory: Callable[..., Any],
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        """Replace each instance with `factory(*args, **kwargs)`, built on the same worker.

        The old ones serve until all the new ones are built, and then finish their calls and
        streams. If the factory raises, the error is raised here and the old ones go on.
        """
        construction, owner = _construction(factory, args, kwargs), current_owner()
        host = owner.host
        host.catch_up()

        def outcome_of(entry: Entry | None, is_obeyed: bool) -> Entry | None:
            if entry is None or entry.id != self._id or entry.state == LOST:
                return known._replace(state=LOST)
            is_over = recipe in (entry.recipe, entry.failure and entry.failure[0])
            return entry if is_over or (is_obeyed and entry.staged is None) else None

        known = self._entry(host)
        with owner.offering(construction, bool(known.max_restarts)) as recipe:
            command = "update", self.name, self._id, recipe, host.agent.own.uid
            try:
                while (entry := host.perform(command, outcome_of)).recipe != recipe:
                    self._entry(host)
                    if entry.failure and entry.failure[0] == recipe:
                        raise owner.failure_of(entry, recipe)
                    # Another update was under way, and this one comes next.
            except BaseException:
                host.post_request(("withdraw", self.name, self._id, recipe))
                raise
            owner.publish(entry)

    def _entry(self, host: ServiceHost) -> Entry:
        entry = host.entries.get(self.name)
        if entry is None or entry.id != self._id:
            raise ServiceEnded(f"Service {self.name!r} has been stopped.")
        if entry.state == LOST:
            raise lost_error(entry)
        return entry

    def stop(self) -> None:
        """End the service and free its name. Calls that have reached it finish.

        It may have ended already.
        """
        route = self._route()
        # Each of these arrives after the calls that we have sent there.
        route.host.ask_all([each.peer for each in route.endpoints if each.busy], int)
        route.host.perform(("stop", self.name, self._id), lambda _, is_obeyed: is_obeyed or None)
