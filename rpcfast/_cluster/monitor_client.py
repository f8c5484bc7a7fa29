"""Runs a function on a group's rendezvous host, from a process that has the secret but no rank."""

import math
import pickle
import time
from collections.abc import Callable
from typing import Any

from rpcfast._cluster import launchers, tuning
from rpcfast._cluster.join import wrong_secret
from rpcfast._cluster.launchers import JobIdentity
from rpcfast._cluster.membership import PROTOCOL
from rpcfast._cluster.rendezvous_location import (
    GroupEndpoint,
    Location,
    TcpLocation,
    beside,
    host_and_port,
    location_of,
)
from rpcfast._config.options import Options
from rpcfast._serialize import exceptions
from rpcfast._transport.rendezvous import (
    Disconnected,
    HandshakeFailed,
    NotListening,
    RendezvousClient,
    speaks_zeromq,
)
from rpcfast._transport.security.context import SecureContext
from rpcfast._transport.security.keys import Keys, find_secret
from rpcfast.errors import CallTimeout, NoGroup, StartupError, WorkerLost


def query_group(
    url: str,
    function: Callable[..., Any],
    args: tuple[Any, ...] = (),
    *,
    secret: str | bytes | None = None,
    timeout: float = math.inf,
) -> Any:
    """`function` must be importable there. `tcp://HOST:MASTER_PORT` also finds an env:// group."""
    return query_locations(_locations(url), function, args, secret=secret, timeout=timeout)


def find_group(url: str, secret: str | bytes | None, deadline: float) -> str:
    """Wait for a complete group at a URL, and return the `init_method` that leads to its port."""
    locations, began = _locations(url), time.monotonic()
    while True:
        patience = max(deadline - time.monotonic(), tuning.LEAST_CONNECT_SECONDS)
        try:
            found = _query(locations, int, (), secret, patience)[0]
        except (NoGroup, WorkerLost, CallTimeout) as error:
            if time.monotonic() >= deadline:
                raise NoGroup(f"Could not connect in {deadline - began:.3g} s. {error}") from None
            time.sleep(tuning.LONGEST_RETRY_SECONDS)
        else:
            return found.url if isinstance(found, TcpLocation) else url


def _locations(url: str) -> list[Location]:
    options = Options(init_method=url)
    options.bind_address = options.advertise_address = None  # a monitor does not listen
    if options.init_method.startswith("tcp:"):
        host, port = host_and_port(options.init_method)
        # In this order, so that torch's store on MASTER_PORT is left in peace.
        return [
            beside(options, host, port, JobIdentity()),
            TcpLocation(options, host, port, JobIdentity()),
        ]
    if options.init_method.startswith("env:"):
        return [beside(options, *each) for each in launchers.monitored_addresses()]
    return [location_of(options, None)]


def query_locations(
    locations: list[Location],
    function: Callable[..., Any],
    args: tuple[Any, ...] = (),
    *,
    secret: str | bytes | None,
    timeout: float,
) -> Any:
    """Ask the first of the locations that has a group."""
    return _query(locations, function, args, secret, timeout)[1]


def _query(
    locations: list[Location],
    function: Callable[..., Any],
    args: tuple[Any, ...],
    secret: str | bytes | None,
    timeout: float,
) -> tuple[Location, Any]:
    request = pickle.dumps((function, args))
    failure: StartupError = NoGroup(f"No group answers at {locations[-1]}.")
    context = SecureContext(Keys(find_secret(secret)))
    try:
        for location in locations:
            try:
                endpoints = location.endpoints()
            except OSError as error:
                failure, endpoints = NoGroup(f"Cannot find {locations[-1]}: {error}."), []
            for endpoint in endpoints:
                try:
                    return location, _ask(context, location, endpoint, request, timeout)
                except HandshakeFailed:
                    if speaks_zeromq(endpoint.address, endpoint.port):
                        failure = wrong_secret(location, secret)
                except NotListening:
                    continue
        raise failure
    finally:
        context.close()


def _ask(
    context: SecureContext,
    location: Location,
    endpoint: GroupEndpoint,
    request: bytes,
    timeout: float,
) -> Any:
    with RendezvousClient(context, endpoint.address, endpoint.port) as client:
        client.send(location.header("query", endpoint) | {"protocol": PROTOCOL}, request)
        try:
            reply = client.receive(time.monotonic() + timeout)
        except Disconnected:
            raise WorkerLost(f"The worker at {location} went away before it answered.") from None
    if reply is None:
        error = CallTimeout(
            f"The worker at {location} gave no answer in {timeout:g} s. It may be frozen, or busy "
            "in code that holds the GIL."
        )
        error.endpoint = endpoint.address, endpoint.port  # type: ignore[attr-defined]
        raise error
    header, payload = reply
    if header["kind"] in ("other_group", "other_job"):
        raise NotListening
    if header["kind"] == "waiting":
        raise NoGroup(f"The group at {location} is still forming, with {header['reason']}.")
    if header["kind"] == "refused":
        raise StartupError(f"At {location}, {header['reason']}.")
    if header["kind"] == "raised":
        raise exceptions.arrive(None, header["report"], str(location))
    return pickle.loads(payload)
