"""Gets a worker into its group, by hosting the rendezvous or by connecting to its host.

This runs on the thread that called `init_rpc`, in short waits that Ctrl-C can interrupt.
"""

import contextlib
import math
import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

from rpcfast._cluster import tuning
from rpcfast._cluster.bootstrap import Redirected
from rpcfast._cluster.group import PYTHON, GroupState
from rpcfast._cluster.membership import PROTOCOL, Member
from rpcfast._cluster.rendezvous_host import RendezvousHost
from rpcfast._cluster.rendezvous_location import FileLocation, GroupEndpoint, Location
from rpcfast._code import peers
from rpcfast._config.options import Options
from rpcfast._config.worker_info import FIRST_CLIENT_RANK
from rpcfast._transport import addresses
from rpcfast._transport.control_thread import ControlThread
from rpcfast._transport.descriptor_limit import reserve_descriptors
from rpcfast._transport.rendezvous import (
    Disconnected,
    HandshakeFailed,
    Header,
    NotListening,
    RendezvousClient,
    speaks_zeromq,
)
from rpcfast._transport.security.context import SecureContext
from rpcfast._transport.security.keys import secret_source
from rpcfast._transport.transport import Contact, Transport
from rpcfast.errors import CallTimeout, StartupError, StartupTimeout


def wrong_secret(location: Location, given: str | bytes | None) -> StartupError:
    return StartupError(
        f"The group at {location} refused this process: authentication failed, because its secret "
        f"differs. The secret here {secret_source(given)}. Give every worker the same "
        "RPCFAST_SECRET, or the same secret file."
    )


@dataclass
class Joiner:
    context: SecureContext
    control: ControlThread
    transport: Transport
    rendezvous_host: RendezvousHost
    location: Location
    options: Options
    name: str | None
    rank: int | None
    world_size: int | None
    previous_group: int | None  # the one that this process last left
    check: Callable[[], None] | None  # called while waiting, and may raise

    def join(self) -> tuple[GroupState, str]:
        """Return the group's state, and the address at which this worker sees its host."""
        limit = self.options.init_timeout
        if limit is None:
            limit = self.options.rpc_timeout and max(
                self.options.rpc_timeout, tuning.MIN_INIT_SECONDS
            )
        self._began = time.monotonic()
        self._deadline = self._began + (limit or math.inf)
        self._absent = "rank 0 is missing" if self.world_size else "the group is missing"
        self._status = f"{self._absent}: nobody answers at {self.location}"
        self._first_refusal = math.inf
        self._failed_handshakes = 0
        self._definitions = peers.manifest()
        reserve_descriptors(self.world_size or 0)
        pause = tuning.FIRST_RETRY_SECONDS
        while not (outcome := self._try_once()):
            if not self._has_time():
                raise StartupTimeout(f"The group did not form in {limit:g} s: {self._status}.")
            time.sleep(pause)
            pause = min(pause * 1.3, tuning.LONGEST_RETRY_SECONDS)
        return outcome

    def _has_time(self) -> bool:
        if self.check:
            self.check()
        return time.monotonic() < self._deadline

    def _avoids(self) -> int | None:
        """After a shutdown, the rest of a fixed group may still be there for a moment."""
        just_left = time.monotonic() < self._began + tuning.REFUSAL_GRACE_SECONDS
        return self.previous_group if just_left and self.world_size else None

    def _try_once(self) -> tuple[GroupState, str] | None:
        try:
            endpoints = self.location.endpoints()
        except OSError as error:
            self._status, endpoints = f"{self._absent}: cannot find {self.location} ({error})", []
        is_client = (self.rank or 0) >= FIRST_CLIENT_RANK
        may_host = (self.world_size is None or self.rank == 0) and not is_client
        # A port tells by itself whether it is taken. A file may be left from an earlier run.
        ask_first = isinstance(self.location, FileLocation)
        if may_host and not ask_first and (outcome := self._host(endpoints)):
            return outcome
        for endpoint in endpoints:
            if may_host and not ask_first and self._another_program_has(endpoint):
                return None
            try:
                state = self._ask_to_join(endpoint, self._own_record(endpoint.address))
            except NotListening:
                continue
            return state and (state, endpoint.address)
        return self._host(endpoints) if may_host and ask_first else None

    def _host(self, endpoints: list[GroupEndpoint]) -> tuple[GroupState, str] | None:
        address = self.control.ask(
            self.rendezvous_host.claim, endpoints, self.world_size is not None
        )
        if address is None:
            return None
        member, rank = self._own_record(address, hosting=True), self.rank or 0
        own = member._replace(name=self.name or f"worker{rank}", rank=rank)
        while True:
            bootstrap = self.control.ask(
                self.rendezvous_host.form_group, own, address, self._avoids
            )
            try:
                while self._has_time():
                    with contextlib.suppress(CallTimeout):
                        return bootstrap.outcome.wait(tuning.CHECK_SECONDS), address
                if self.world_size:
                    self.control.ask(bootstrap.give_up)
                elif self.control.ask(self.rendezvous_host.group_lives, address):
                    self._status = (
                        f"members of an earlier group at {self.location} are still running, and "
                        "have not let this worker in. They may be frozen, hold the GIL, or have "
                        "another secret"
                    )
                    return None
                else:
                    self.control.ask(bootstrap.complete)
                return bootstrap.outcome.wait(), address
            except Redirected as redirected:
                if state := self._follow(
                    GroupEndpoint(redirected.args[0], redirected.args[1], ""), member, address
                ):
                    return state, address

    def _follow(
        self, endpoint: GroupEndpoint, member: Member, rendezvous_address: str
    ) -> GroupState | None:
        """Join through a member's fallback port, while holding the group's own. None if it ends."""
        contact = Contact(*member.contact)
        listens_anywhere = self.location.listen_address(rendezvous_address) in addresses.WILDCARDS
        if not contact.address and listens_anywhere and not addresses.is_local(endpoint.address):
            # The members may remember the group's name as standing for another address.
            member = member._replace(
                contact=list(contact._replace(address=addresses.route_to(endpoint.address)))
            )
        with contextlib.suppress(NotListening):
            while self._has_time():
                if state := self._ask_to_join(endpoint, member):
                    return state
                time.sleep(tuning.CHECK_SECONDS / 2)
        return None

    def _ask_to_join(self, endpoint: GroupEndpoint, member: Member) -> GroupState | None:
        """None means: try again. Raises NotListening if this is not our group's port."""
        request = self.location.header("join", endpoint) | {
            "protocol": PROTOCOL,
            "world_size": self.world_size,
            "encrypt": self.options.encrypt,
            "avoid": self._avoids(),
            "member": member,
        }
        with RendezvousClient(
            self.context, endpoint.address, endpoint.port, self.options.heartbeat_timeout
        ) as client:
            client.send(request)
            try:
                while True:
                    if reply := client.receive(time.monotonic() + tuning.CHECK_SECONDS):
                        header, self._failed_handshakes = reply[0], 0
                        if header["kind"] == "admitted":
                            return GroupState(*header["state"])
                        if header["kind"] != "waiting":
                            self._not_admitted(header)
                            break
                        self._status = header["reason"]
                    if not self._has_time():
                        break
            except Disconnected:
                self._status = f"{self._absent}: it was at {self.location}, and went away"
            except HandshakeFailed:
                self._handshake_failed(endpoint)
        return None

    def _not_admitted(self, header: Header) -> None:
        if header["kind"] == "failed":
            raise (StartupTimeout if header["timed_out"] else StartupError)(header["reason"])
        if header["kind"] == "other_job":
            theirs, ours = (", ".join(names) for names in (header["job"], self.location.job.names))
            raise StartupError(
                f"Another job ({theirs}) uses {self.location}, and this is {ours}. Give each job a "
                "MASTER_PORT or an init_method of its own."
            )
        if header["kind"] == "other_group":
            if isinstance(self.location, FileLocation):
                raise NotListening
            raise StartupError(f"Another job uses {self.location}. Choose another MASTER_PORT.")
        if header["kind"] == "refused":
            self._status = f"the group at {self.location} refused this worker: {header['reason']}"
            self._fail_unless_it_passes(header["may_pass"])
        else:
            self._status = f"an earlier group is still shutting down at {self.location}"

    def _fail_unless_it_passes(self, may_pass: bool) -> None:
        self._first_refusal = min(self._first_refusal, time.monotonic())
        if not may_pass or time.monotonic() > self._first_refusal + tuning.REFUSAL_GRACE_SECONDS:
            raise StartupError(f"Cannot join: {self._status}.")

    def _another_program_has(self, endpoint: GroupEndpoint) -> bool:
        """Whether that is why the port could not be opened here."""
        if not addresses.is_local(endpoint.address):
            return False
        if speaks_zeromq(endpoint.address, endpoint.port) is not False:
            return False
        self._status = f"another program has the port of {self.location}, or a frozen worker does"
        self._fail_unless_it_passes(may_pass=True)
        return True

    def _handshake_failed(self, endpoint: GroupEndpoint) -> None:
        if not speaks_zeromq(endpoint.address, endpoint.port):
            raise NotListening
        self._failed_handshakes += 1
        if self._failed_handshakes >= tuning.WRONG_SECRET_TRIES:
            raise wrong_secret(self.location, self.options.secret)

    def _own_record(self, rendezvous_address: str, hosting: bool = False) -> Member:
        """Open this worker's own port, on the interface that reaches the rendezvous host."""
        location = self.location
        local = addresses.is_local(rendezvous_address)
        try:
            address = location.chosen_address or (
                "" if local else addresses.route_to(rendezvous_address)
            )
            listen_at = location.listen_address(rendezvous_address)
        except OSError as error:
            self._status = (
                f"{self._absent}: this host has no route to {location} ({error.strerror})"
            )
            if hosting:
                raise StartupError(f"This host has no route to {location}.") from None
            raise NotListening from None
        try:
            self.control.ask(self.transport.listen, listen_at, location.free_ports)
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
            contact=list(contact._replace(port=location.advertised_port or contact.port)),
            host=socket.gethostname(),
            pid=os.getpid(),
            python=PYTHON,
            definitions=self._definitions,
            can_host=local or hosting or isinstance(location, FileLocation),
        )
