"""Gets a worker into its group, by hosting the door or by knocking on it.

This runs on the thread that called `init_rpc`, in short waits that Ctrl-C can interrupt.
"""

import contextlib
import math
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

from rpcfast._cluster.bootstrap import Moved, StartupTimeout
from rpcfast._cluster.group import PYTHON, Welcome
from rpcfast._cluster.locations import Endpoint, FileLocation, Location
from rpcfast._cluster.membership import PROTOCOL, Member
from rpcfast._cluster.rendezvous_host import RendezvousHost
from rpcfast._config.options import Options
from rpcfast._serialize import definitions
from rpcfast._transport import addresses
from rpcfast._transport.context import SecureContext
from rpcfast._transport.control_thread import ControlThread
from rpcfast._transport.keys import secret_source
from rpcfast._transport.rendezvous import (
    HungUp,
    Letter,
    NobodyThere,
    NotLetIn,
    RendezvousClient,
    speaks_zeromq,
)
from rpcfast._transport.transport import Contact, Transport, reserve_descriptors
from rpcfast.errors import CallTimeout, StartupError

_PATIENCE_SECONDS = 2  # for a cause that may pass, such as a seat whose holder has just died
_WRONG_SECRET_TRIES = 3  # a door that is closing also fails a handshake
_CHECK_SECONDS = 0.1


def wrong_secret(place: Location, given: str | bytes | None) -> StartupError:
    return StartupError(
        f"The group at {place} refused this process: authentication failed, because its secret "
        f"differs. The secret here {secret_source(given)}. Give every worker the same "
        "RPCFAST_SECRET, or the same secret file."
    )


@dataclass
class Joiner:
    context: SecureContext
    control: ControlThread
    transport: Transport
    rendezvous_host: RendezvousHost
    place: Location
    options: Options
    name: str | None
    rank: int | None
    world_size: int | None
    previous_group: int | None  # the one that this process last left
    check: Callable[[], None] | None  # called while waiting, and may raise

    def join(self) -> tuple[Welcome, str]:
        """Return the welcome, and the address at which this worker sees the door's host."""
        limit = self.options.init_timeout
        if limit is None:
            limit = self.options.rpc_timeout and max(self.options.rpc_timeout, 5)
        self._began = time.monotonic()
        self._deadline = self._began + (limit or math.inf)
        self._absent = "rank 0 is missing" if self.world_size else "the group is missing"
        self._status = f"{self._absent}: nobody answers at {self.place}"
        self._first_refusal = math.inf
        self._failed_handshakes = 0
        self._definitions = definitions.manifest()
        reserve_descriptors(self.world_size or 0)
        pause = 0.002
        while not (outcome := self._try_once()):
            if not self._has_time():
                raise StartupTimeout(f"The group did not form in {limit:g} s: {self._status}.")
            time.sleep(pause)
            pause = min(pause * 1.3, 0.25)
        return outcome

    def _has_time(self) -> bool:
        if self.check:
            self.check()
        return time.monotonic() < self._deadline

    def _avoids(self) -> int | None:
        """After a shutdown, the rest of a fixed group may still be there for a moment."""
        just_left = time.monotonic() < self._began + _PATIENCE_SECONDS
        return self.previous_group if just_left and self.world_size else None

    def _try_once(self) -> tuple[Welcome, str] | None:
        try:
            spots = self.place.spots()
        except OSError as error:
            self._status, spots = f"{self._absent}: cannot find {self.place} ({error})", []
        may_host = self.world_size is None or self.rank == 0
        # A port tells by itself whether it is taken. A file may be left from an earlier run.
        ask_first = isinstance(self.place, FileLocation)
        if may_host and not ask_first and (outcome := self._host(spots)):
            return outcome
        for spot in spots:
            if may_host and not ask_first and self._another_program_has(spot):
                return None
            try:
                welcome = self._knock(spot, self._card(spot.address))
            except NobodyThere:
                continue
            return welcome and (welcome, spot.address)
        return self._host(spots) if may_host and ask_first else None

    def _host(self, spots: list[Endpoint]) -> tuple[Welcome, str] | None:
        address = self.control.ask(
            self.rendezvous_host.claim_door, spots, self.world_size is not None
        )
        if address is None:
            return None
        card, rank = self._card(address, hosting=True), self.rank or 0
        founder = card._replace(name=self.name or f"worker{rank}", rank=rank)
        while True:
            founding = self.control.ask(self.rendezvous_host.found, founder, self._avoids)
            try:
                while self._has_time():
                    with contextlib.suppress(CallTimeout):
                        return founding.outcome.wait(_CHECK_SECONDS), address
                self.control.ask(founding.give_up if self.world_size else founding.complete)
                return founding.outcome.wait(), address
            except Moved as moved:
                if welcome := self._follow(
                    Endpoint(moved.args[0], moved.args[1], ""), card, address
                ):
                    return welcome, address

    def _follow(self, spot: Endpoint, card: Member, door_address: str) -> Welcome | None:
        """Join through another member's door, while keeping the group's own. None if it ends."""
        contact = Contact(*card.contact)
        listens_anywhere = self.place.listen_address(door_address) in addresses.WILDCARDS
        if not contact.address and listens_anywhere and not addresses.is_local(spot.address):
            # The members may remember the group's name as standing for another address.
            card = card._replace(
                contact=list(contact._replace(address=addresses.route_to(spot.address)))
            )
        with contextlib.suppress(NobodyThere):
            while self._has_time():
                if welcome := self._knock(spot, card):
                    return welcome
                time.sleep(0.05)
        return None

    def _knock(self, spot: Endpoint, card: Member) -> Welcome | None:
        """None means: try again. Raises NobodyThere if this is not our group's door."""
        request = {
            "kind": "join",
            "protocol": PROTOCOL,
            "job": spot.job,
            "world_size": self.world_size,
            "encrypt": self.options.encrypt,
            "avoid": self._avoids(),
            "card": card,
        }
        with RendezvousClient(
            self.context, spot.address, spot.port, self.options.heartbeat_timeout
        ) as knock:
            knock.send(request)
            try:
                while True:
                    if answer := knock.receive(time.monotonic() + _CHECK_SECONDS):
                        letter, self._failed_handshakes = answer[0], 0
                        if letter["kind"] == "welcome":
                            return Welcome(*letter["welcome"])
                        if letter["kind"] != "waiting":
                            self._turned_away(letter)
                            break
                        self._status = letter["reason"]
                    if not self._has_time():
                        break
            except HungUp:
                self._status = f"{self._absent}: it was at {self.place}, and went away"
            except NotLetIn:
                self._handshake_failed(spot)
        return None

    def _turned_away(self, letter: Letter) -> None:
        if letter["kind"] == "failed":
            raise (StartupTimeout if letter["timed_out"] else StartupError)(letter["reason"])
        if letter["kind"] == "other_job":
            if isinstance(self.place, FileLocation):
                raise NobodyThere
            raise StartupError(f"Another job uses {self.place}. Choose another MASTER_PORT.")
        if letter["kind"] == "refused":
            self._status = f"the group at {self.place} refused this worker: {letter['reason']}"
            self._fail_unless_it_passes(letter["may_pass"])
        else:
            self._status = f"an earlier group is still shutting down at {self.place}"

    def _fail_unless_it_passes(self, may_pass: bool) -> None:
        self._first_refusal = min(self._first_refusal, time.monotonic())
        if not may_pass or time.monotonic() > self._first_refusal + _PATIENCE_SECONDS:
            raise StartupError(f"Cannot join: {self._status}.")

    def _another_program_has(self, spot: Endpoint) -> bool:
        """Whether that is why the door could not be opened here."""
        if not addresses.is_local(spot.address):
            return False
        if speaks_zeromq(spot.address, spot.port) is not False:
            return False
        self._status = f"another program has the port of {self.place}, or a frozen worker does"
        self._fail_unless_it_passes(may_pass=True)
        return True

    def _handshake_failed(self, spot: Endpoint) -> None:
        if not speaks_zeromq(spot.address, spot.port):
            raise NobodyThere
        self._failed_handshakes += 1
        if self._failed_handshakes >= _WRONG_SECRET_TRIES:
            raise wrong_secret(self.place, self.options.secret)

    def _card(self, door_address: str, hosting: bool = False) -> Member:
        """Open this worker's own port, on the interface that reaches the door."""
        place = self.place
        local = addresses.is_local(door_address)
        try:
            address = place.chosen_address or ("" if local else addresses.route_to(door_address))
            listen_at = place.listen_address(door_address)
        except OSError as error:
            self._status = f"{self._absent}: this host has no route to {place} ({error.strerror})"
            if hosting:
                raise StartupError(f"This host has no route to {place}.") from None
            raise NobodyThere from None
        try:
            self.control.ask(self.transport.listen, listen_at, place.free_ports)
        except OSError as error:
            raise StartupError(
                f"Cannot open a port on {listen_at}: {error.strerror}. Check port_range="
                f"{self.options.port_range!r} (RPCFAST_PORT_RANGE) and bind_address="
                f"{self.options.bind_address!r} (RPCFAST_BIND_ADDRESS)."
            ) from None
        contact = self.transport.contact(address)
        return Member(
            uid=self.context.uid,
            name=self.name or ("" if self.rank is None else f"worker{self.rank}"),
            rank=-1 if self.rank is None else self.rank,
            seniority=self.rank or 0,
            contact=list(contact._replace(port=place.advertised_port or contact.port)),
            host=socket.gethostname(),
            pid=os.getpid(),
            python=PYTHON,
            definitions=self._definitions,
            at_door=local or hosting or isinstance(place, FileLocation),
        )
