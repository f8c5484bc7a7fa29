"""Runs a function on a group's coordinator from outside, with the secret but without a seat."""

import math
import pickle
import time
from collections.abc import Callable
from typing import Any

from rpcfast._group.joining import wrong_secret
from rpcfast._group.membership import PROTOCOL
from rpcfast._group.places import Place, Spot, place_of, port_beside
from rpcfast._net.door import HungUp, Knock, NobodyThere, NotLetIn, speaks_zeromq
from rpcfast._net.hub import Hub
from rpcfast._net.keys import Keys, find_secret
from rpcfast._options import Options
from rpcfast._rpc import failures
from rpcfast.errors import CallTimeout, StartupError, WorkerLost


def visit(
    url: str,
    function: Callable[..., Any],
    args: tuple[Any, ...] = (),
    *,
    secret: str | bytes | None = None,
    timeout: float = math.inf,
) -> Any:
    """`function` must be importable there. `tcp://HOST:MASTER_PORT` also finds an env:// group."""
    place = place_of(Options(init_method=url).init_method, None)
    try:
        spots = place.spots()
    except OSError as error:
        raise StartupError(f"Cannot find {place}: {error}") from None
    if url.strip().lower().startswith("tcp:"):
        address, port, _ = spots[0]
        beside = Spot(address, port_beside(port), f"MASTER_PORT={port}")
        spots.insert(0, beside)  # first, so that torch's store on MASTER_PORT is left in peace
    request, deadline = pickle.dumps((function, args)), time.monotonic() + timeout
    hub = Hub(Keys(find_secret(secret)))
    failure = StartupError(f"No group answers at {place}.")
    try:
        for spot in spots:
            try:
                return _ask(hub, place, spot, request, deadline)
            except NotLetIn:
                if speaks_zeromq(spot.address, spot.port):
                    failure = wrong_secret(place)
            except NobodyThere:
                continue
        raise failure
    finally:
        hub.close()


def _ask(hub: Hub, place: Place, spot: Spot, request: bytes, deadline: float) -> Any:
    with Knock(hub, spot.address, spot.port) as knock:
        knock.send({"kind": "visit", "protocol": PROTOCOL, "job": spot.job}, request)
        try:
            answer = knock.receive(deadline)
        except HungUp:
            raise WorkerLost(f"The coordinator at {place} went away before it answered.") from None
    if answer is None:
        raise CallTimeout(f"The coordinator at {place} did not answer in time.")
    letter, payload = answer
    if letter["kind"] == "other_job":
        raise NobodyThere
    if letter["kind"] == "refused":
        raise StartupError(f"At {place}, {letter['reason']}.")
    if letter["kind"] == "raised":
        raise failures.arrive(None, letter["report"], "the coordinator")
    return pickle.loads(payload)
