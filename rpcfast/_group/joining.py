"""Gets a worker into its group, by hosting the door or by knocking on it.

This runs on the thread that called `init_rpc`, in short waits that Ctrl-C can interrupt.
"""

import math
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

from rpcfast._group.group import PYTHON, Welcome
from rpcfast._group.membership import PROTOCOL, Card
from rpcfast._group.places import FilePlace, Place, Spot
from rpcfast._group.reception import Moved, Reception
from rpcfast._net import addresses
from rpcfast._net.door import HungUp, Knock, NobodyThere, NotLetIn, speaks_zeromq
from rpcfast._net.hub import Hub
from rpcfast._net.keeper import Keeper
from rpcfast._net.transport import Transport
from rpcfast._options import Options, split_address
from rpcfast._rpc import definitions
from rpcfast.errors import CallTimeout, StartupError

_PATIENCE_SECONDS = 2  # for a cause that may pass, such as a seat whose holder has just died
_WRONG_SECRET_TRIES = 3  # a door that is closing also fails a handshake


class StartupTimeout(StartupError, TimeoutError):
    """The group was not complete at the deadline."""


def wrong_secret(place: Place) -> StartupError:
    return StartupError(
        f"The group at {place} refused this process: authentication failed, because its secret "
        "differs. Give every worker the same RPCFAST_SECRET, or the same secret file."
    )


@dataclass
class Applicant:
    hub: Hub
    keeper: Keeper
    transport: Transport
    reception: Reception
    place: Place
    options: Options
    name: str | None
    rank: int | None
    world_size: int | None
    previous_group: int | None  # the one that this process last left
    check: Callable[[], None] | None

    def join(self) -> tuple[Welcome, str]:
        """Return the welcome, and the address at which this worker sees the door's host."""
        limit = self.options.init_timeout
        if limit is None:
            limit = self.options.rpc_timeout and max(self.options.rpc_timeout, 5)
        self._began = time.monotonic()
        self._deadline = self._began + (limit or math.inf)
        self._status = f"rank 0 is missing: nobody answers at {self.place}"
        self._first_refusal = math.inf
        self._failed_handshakes = 0
        pause = 0.002
        while time.monotonic() < self._deadline:
            if outcome := self._try_once():
                return outcome
            time.sleep(pause)
            pause = min(pause * 1.5, 0.25)
        raise StartupTimeout(f"The group was not complete after {limit:g} s: {self._status}.")

    def _try_once(self) -> tuple[Welcome, str] | None:
        may_host = self.world_size is None or self.rank == 0
        # A port tells by itself whether it is taken. A file may be left from an earlier run.
        ask_first = isinstance(self.place, FilePlace)
        if may_host and not ask_first and (outcome := self._host()):
            return outcome
        try:
            spots = self.place.spots()
        except OSError as error:
            self._status = f"rank 0 is missing: cannot find {self.place} ({error})"
            return None
        for spot in spots:
            try:
                welcome = self._knock(spot, spot.address)
            except NobodyThere:
                continue
            return welcome and (welcome, spot.address)
        return self._host() if may_host and ask_first else None

    def _host(self) -> tuple[Welcome, str] | None:
        address = self.keeper.ask(self.reception.claim_door, self.world_size is not None)
        if address is None:
            return None
        rank = self.rank or 0
        card = self._card(address)._replace(name=self.name or f"worker{rank}", rank=rank)
        self.keeper.ask(self.reception.found, card)
        founded = self.reception.founded
        try:
            while time.monotonic() < self._deadline:
                try:
                    return founded.wait(0.1), address
                except CallTimeout:
                    if self.check:
                        self.check()
            progress = self.keeper.ask(self.reception.progress)
            reason = f"at its deadline there were {progress}"
            self.keeper.ask(self.reception.give_up, reason, StartupTimeout)
            return founded.wait(), address
        except Moved as moved:
            return self._follow(Spot(moved.args[0], moved.args[1], ""), address)

    def _follow(self, spot: Spot, door_address: str) -> tuple[Welcome, str]:
        """Join through another member's door, while keeping the group's own."""
        while time.monotonic() < self._deadline:
            try:
                if welcome := self._knock(spot, door_address):
                    return welcome, door_address
            except NobodyThere:
                break
            time.sleep(0.1)
        raise StartupError(f"The running group at {spot.address} did not let this worker rejoin.")

    def _knock(self, spot: Spot, door_address: str) -> Welcome | None:
        """None means: try again. Raises NobodyThere if this is not our group's door."""
        # After a shutdown, the old group may still be at the door for a moment.
        just_left = time.monotonic() < self._began + _PATIENCE_SECONDS
        request = {
            "kind": "join",
            "protocol": PROTOCOL,
            "job": spot.job,
            "world_size": self.world_size,
            "encrypt": self.options.encrypt,
            "avoid": self.previous_group if just_left else None,
            "card": self._card(door_address),
        }
        with Knock(self.hub, spot.address, spot.port, self.options.heartbeat_timeout) as knock:
            knock.send(request)
            try:
                while answer := knock.receive(self._deadline):
                    letter = answer[0]
                    if letter["kind"] == "welcome":
                        return Welcome(*letter["welcome"])
                    if letter["kind"] != "waiting":
                        self._turned_away(letter["kind"], letter.get("reason", ""), letter)
                        break
                    self._status = letter["reason"]
            except HungUp:
                self._status = f"rank 0 is missing: it was at {self.place}, and went away"
            except NotLetIn:
                self._handshake_failed(spot)
        return None

    def _turned_away(self, kind: str, reason: str, letter: dict[str, object]) -> None:
        if kind == "failed":
            raise StartupError(reason)
        if kind == "other_job":
            if isinstance(self.place, FilePlace):
                raise NobodyThere
            raise StartupError(f"Another job uses {self.place}. Choose another MASTER_PORT.")
        if kind == "refused":
            self._status = f"the group at {self.place} refused this worker: {reason}"
            self._fail_unless_it_passes(bool(letter["may_pass"]))

    def _fail_unless_it_passes(self, may_pass: bool) -> None:
        self._first_refusal = min(self._first_refusal, time.monotonic())
        if not may_pass or time.monotonic() > self._first_refusal + _PATIENCE_SECONDS:
            raise StartupError(f"Cannot join: {self._status}.")

    def _handshake_failed(self, spot: Spot) -> None:
        if speaks_zeromq(spot.address, spot.port):
            self._failed_handshakes += 1
            if self._failed_handshakes >= _WRONG_SECRET_TRIES:
                raise wrong_secret(self.place)
            return
        self._status = f"something other than rpcfast has the port of {self.place}"
        if self.rank == 0 and not isinstance(self.place, FilePlace):
            self._fail_unless_it_passes(may_pass=True)
        raise NobodyThere

    def _card(self, door_address: str) -> Card:
        """Open this worker's own port, on the interface that reaches the door."""
        options = self.options
        try:
            if addresses.is_local(door_address):
                listen_at, address = self.place.listen_address(door_address), ""
            else:
                listen_at = address = addresses.route_to(door_address)
            port = None
            if options.bind_address in ("*", "0.0.0.0", "::"):
                listen_at = options.bind_address
            elif options.bind_address:
                listen_at = address = addresses.resolve(options.bind_address)
            if options.advertise_address:
                host, port = split_address(options.advertise_address)
                address = addresses.resolve(host)
                if not options.bind_address and not self.place.loopback:
                    listen_at = addresses.ANYWHERE
            first, last = options.port_range or (0, 0)
            self.keeper.ask(self.transport.listen, listen_at, range(first, last + 1))
        except OSError as error:
            raise StartupError(
                f"Cannot open a port that the group at {self.place} can reach: {error}. Check "
                f"bind_address={options.bind_address!r}, advertise_address="
                f"{options.advertise_address!r} and port_range={options.port_range!r}, which "
                "RPCFAST_BIND_ADDRESS, RPCFAST_ADVERTISE_ADDRESS and RPCFAST_PORT_RANGE also set."
            ) from None
        contact = self.transport.contact(address)
        return Card(
            uid=self.hub.uid,
            name=self.name or ("" if self.rank is None else f"worker{self.rank}"),
            rank=-1 if self.rank is None else self.rank,
            seniority=self.rank or 0,
            contact=list(contact._replace(port=port or contact.port)),
            host=socket.gethostname(),
            pid=os.getpid(),
            python=PYTHON,
            definitions=definitions.manifest(),
        )
