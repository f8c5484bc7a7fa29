"""Runs a function on the member that keeps a group's door, with the secret but without a seat."""

import math
import pickle
import time
from collections.abc import Callable
from typing import Any

from rpcfast._cluster.join import wrong_secret
from rpcfast._cluster.locations import (
    Endpoint,
    Location,
    TcpLocation,
    beside,
    host_and_port,
    location_of,
)
from rpcfast._cluster.membership import PROTOCOL
from rpcfast._config.options import Options
from rpcfast._serialize import exceptions
from rpcfast._transport.context import SecureContext
from rpcfast._transport.keys import Keys, find_secret
from rpcfast._transport.rendezvous import (
    HungUp,
    NobodyThere,
    NotLetIn,
    RendezvousClient,
    speaks_zeromq,
)
from rpcfast.errors import CallTimeout, StartupError, WorkerLost


class NoGroup(StartupError, ConnectionError):
    """No complete group is at the address."""


def query_group(
    url: str,
    function: Callable[..., Any],
    args: tuple[Any, ...] = (),
    *,
    secret: str | bytes | None = None,
    timeout: float = math.inf,
) -> Any:
    """`function` must be importable there. `tcp://HOST:MASTER_PORT` also finds an env:// group."""
    options = Options(init_method=url, secret=secret)
    options.bind_address = options.advertise_address = None  # a visitor does not listen
    places = [location_of(options, None)]
    if options.init_method.startswith("tcp:"):
        host, port = host_and_port(options.init_method)
        # In this order, so that torch's store on MASTER_PORT is left in peace.
        places = [beside(options, host, port), TcpLocation(options, host, port)]
    return query_locations(places, function, args, secret=secret, timeout=timeout)


def query_locations(
    places: list[Location],
    function: Callable[..., Any],
    args: tuple[Any, ...] = (),
    *,
    secret: str | bytes | None,
    timeout: float,
) -> Any:
    """Visit the first of the places that has a group."""
    request = pickle.dumps((function, args))
    failure: StartupError = NoGroup(f"No group answers at {places[-1]}.")
    context = SecureContext(Keys(find_secret(secret)))
    try:
        for place in places:
            try:
                spots = place.spots()
            except OSError as error:
                raise NoGroup(f"Cannot find {places[-1]}: {error}.") from None
            for spot in spots:
                try:
                    return _ask(context, place, spot, request, timeout)
                except NotLetIn:
                    if speaks_zeromq(spot.address, spot.port):
                        failure = wrong_secret(place, secret)
                except NobodyThere:
                    continue
        raise failure
    finally:
        context.close()


def _ask(
    context: SecureContext, place: Location, spot: Endpoint, request: bytes, timeout: float
) -> Any:
    with RendezvousClient(context, spot.address, spot.port) as knock:
        knock.send({"kind": "visit", "protocol": PROTOCOL, "job": spot.job}, request)
        try:
            answer = knock.receive(time.monotonic() + timeout)
        except HungUp:
            raise WorkerLost(f"The worker at {place} went away before it answered.") from None
    if answer is None:
        raise CallTimeout(
            f"The worker at {place} gave no answer in {timeout:g} s. It may be frozen, or busy in "
            "code that holds the GIL."
        )
    letter, payload = answer
    if letter["kind"] == "other_job":
        raise NobodyThere
    if letter["kind"] == "waiting":
        raise NoGroup(f"The group at {place} is still forming, with {letter['reason']}.")
    if letter["kind"] == "refused":
        raise StartupError(f"At {place}, {letter['reason']}.")
    if letter["kind"] == "raised":
        raise exceptions.arrive(None, letter["report"], str(place))
    return pickle.loads(payload)
