"""Where a group's rendezvous port is, and where a worker listens, for each `init_method`."""

import contextlib
import errno
import fcntl
import json
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from typing import IO, NamedTuple
from urllib.parse import parse_qsl

from rpcfast._cluster import launchers, tuning
from rpcfast._cluster.launchers import JobIdentity
from rpcfast._cluster.presence import FileMark, PortMark
from rpcfast._config.options import Options, split_address
from rpcfast._transport import addresses
from rpcfast._transport.rendezvous import Header, RendezvousServer
from rpcfast.errors import StartupError

Listen = Callable[[str, Iterable[int]], RendezvousServer]


class GroupEndpoint(NamedTuple):
    """One address at which the group may be. `token` tells it from another group there."""

    address: str
    port: int
    token: str


def port_beside(master_port: int) -> int:
    """The rendezvous port under `env://`, since torch takes MASTER_PORT itself.

    It has the same last four digits, and lies below the ports that systems hand out at random.
    """
    return (20000 if master_port // 10000 == 1 else 10000) + master_port % 10000


class _BaseLocation:
    """The options that bear on addresses, with their names looked up."""

    loopback = False
    token = ""
    redirect_seconds = tuning.LOCAL_REDIRECT_SECONDS
    alias: "TcpLocation | None" = None  # where a running group listens too, if that port is free

    def __init__(self, options: Options, job: JobIdentity) -> None:
        self.job = job
        self.bind = self.advertise = ""
        self.advertised_port: int | None = None
        first, last = options.port_range or (0, 0)
        self.free_ports: Iterable[int] = range(first, last + 1)
        if options.bind_address:
            self.bind = _look_up(options.bind_address, "bind_address")
            if self.bind not in addresses.WILDCARDS and not addresses.is_local(self.bind):
                raise StartupError(
                    f"bind_address (RPCFAST_BIND_ADDRESS) is {options.bind_address!r}, which is "
                    "not an address of this host."
                )
        if options.advertise_address:
            host, self.advertised_port = split_address(options.advertise_address)
            address = _look_up(host, "advertise_address")
            # A host's own name often maps to loopback on that host alone.
            if addresses.means_loopback(host) or not addresses.means_loopback(address):
                self.advertise = address

    def header(self, kind: str, endpoint: GroupEndpoint) -> Header:
        """The start of a request, by which a server that has another group knows to refuse it."""
        return {"kind": kind, "token": endpoint.token, "job": self.job.names}

    @property
    def chosen_address(self) -> str:
        """What the options tell this worker to advertise, if anything."""
        return self.advertise or ("" if self.bind in addresses.WILDCARDS else self.bind)


def _look_up(host: str, option: str) -> str:
    try:
        return addresses.resolve_own(host)
    except OSError as error:
        raise StartupError(
            f"{option} (RPCFAST_{option.upper()}) is {host!r}, which is neither a known host nor "
            f"an interface with an address: {error}."
        ) from None


class TcpLocation(_BaseLocation):
    def __init__(
        self, options: Options, host: str, port: int, job: JobIdentity, token: str = ""
    ) -> None:
        super().__init__(options, job)
        self._host, self._port, self.token = host, port, token
        self.url = addresses.tcp_endpoint(host, port)
        self.loopback = addresses.means_loopback(host)
        self.free_ports = [each for each in self.free_ports if each != port]
        if not self.loopback:
            self.redirect_seconds = tuning.REMOTE_REDIRECT_SECONDS

    def __str__(self) -> str:
        return f"{self.url} (for {self.token})" if self.token else self.url

    def endpoints(self) -> list[GroupEndpoint]:
        """Raises OSError if the host's name is not known, as yet."""
        return [self.endpoint_at(addresses.resolve(self._host))]

    def endpoint_at(self, address: str) -> GroupEndpoint:
        return GroupEndpoint(address, self._port, self.token)

    def _is_exact(self, rendezvous_address: str) -> bool:
        """Whether the group's address is this host's, and others cannot resolve it differently."""
        return self.loopback or (
            self._host == rendezvous_address and addresses.is_local(rendezvous_address)
        )

    def listen_address(self, rendezvous_address: str) -> str:
        if self.bind:
            return self.bind
        if self.loopback or (self._is_exact(rendezvous_address) and not self.advertise):
            return rendezvous_address
        if self.advertise or addresses.is_local(rendezvous_address):
            return addresses.ANYWHERE
        return addresses.route_to(rendezvous_address)

    def claim(
        self, listen: Listen, endpoints: list[GroupEndpoint], *, as_rank_0: bool
    ) -> tuple[RendezvousServer, str] | None:
        """Listen here and return the server with its address, or None if that cannot be.

        The address of rank 0 may be one that only others can reach.
        """
        address = endpoints[0].address if endpoints else "127.0.0.1"
        here = bool(endpoints) and addresses.is_local(address)
        if not here and not as_rank_0 and not (endpoints and address == self.advertise):
            return None
        listen_at = self.bind or addresses.ANYWHERE
        if self.bind not in addresses.WILDCARDS and (
            self._is_exact(address)
            or (self.bind and here and not addresses.means_loopback(address))
        ):
            listen_at = address
        try:
            return listen(listen_at, [self._port]), address
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise StartupError(f"Cannot listen at {self}: {error.strerror}.") from None
            return None

    def release(self) -> None:
        """The server here has closed."""

    def mark(self, rendezvous_address: str) -> PortMark | None:
        """None on another host than the group's. Raises OSError."""
        is_here = addresses.is_local(rendezvous_address)
        return PortMark(rendezvous_address, self._port) if is_here else None

    def is_marked(self, rendezvous_address: str) -> bool:
        return PortMark.is_held(rendezvous_address, self._port)


class FileLocation(_BaseLocation):
    """The server is on any port, and a file beside the given path says where."""

    def __init__(self, options: Options, path: str, job: JobIdentity) -> None:
        super().__init__(options, job)
        self._path = f"{os.path.abspath(path)}.rpcfast"
        self._written = ""

    def __str__(self) -> str:
        return f"the address in {self._path}"

    @contextlib.contextmanager
    def _locked(self, create: bool) -> Iterator[IO[str]]:
        while True:
            flags = os.O_RDWR | (os.O_CREAT if create else 0)
            with open(os.open(self._path, flags, 0o600), "r+", errors="replace") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                if os.fstat(file.fileno()).st_nlink:  # else it was removed while we waited
                    yield file
                    return

    def endpoints(self) -> list[GroupEndpoint]:
        try:
            with self._locked(create=False) as file:
                return self._read(file.read())
        except FileNotFoundError:
            return []
        except OSError as error:
            raise StartupError(f"Cannot read {self._path}: {error.strerror}.") from None

    def _read(self, text: str) -> list[GroupEndpoint]:
        if not text:
            return []
        try:
            stored = json.loads(text)
            nearby = stored["machine"] == addresses.machine_id()
            found = [stored["local"]] if nearby else stored["addresses"]
            return [
                GroupEndpoint(address, int(stored["port"]), str(int(stored["job"])))
                for address in found
            ]
        except (ValueError, KeyError, TypeError):
            raise StartupError(f"{self._path} was not written by rpcfast. Remove it.") from None

    def listen_address(self, rendezvous_address: str) -> str:
        return self.bind or addresses.ANYWHERE

    def claim(
        self, listen: Listen, endpoints: list[GroupEndpoint], *, as_rank_0: bool
    ) -> tuple[RendezvousServer, str] | None:
        """Take over from the server at `endpoints`, unless someone else just has."""
        local = "127.0.0.1" if self.bind in ("", *addresses.WILDCARDS) else self.bind
        reachable = [self.chosen_address] if self.chosen_address else own_addresses()
        try:
            with self._locked(create=True) as file:
                if self._read(file.read()) not in (endpoints, []):
                    return None
                server = listen(self.bind or addresses.ANYWHERE, self.free_ports)
                self.token = str(server.uid)
                where = {"local": local, "addresses": reachable, "port": server.port}
                self._written = json.dumps(
                    {"job": self.token, "machine": addresses.machine_id(), **where}
                )
                file.seek(0)
                file.truncate()
                file.write(self._written)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise StartupError("No port in port_range (RPCFAST_PORT_RANGE) is free.") from None
            raise StartupError(f"Cannot write {self._path}: {error.strerror}.") from None
        return server, local

    def release(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._locked(create=False) as file:
            if file.read() == self._written:
                os.unlink(self._path)

    def mark(self, rendezvous_address: str) -> FileMark:
        """Raises OSError."""
        return FileMark(f"{self._path}.members")

    def is_marked(self, rendezvous_address: str) -> bool:
        return FileMark.is_held(f"{self._path}.members")


Location = TcpLocation | FileLocation


def own_addresses() -> list[str]:
    """This host's addresses, with the one that its name stands for first."""
    found = addresses.interface_addresses()
    if len(found) == 1:
        return found
    try:
        named = addresses.resolve(socket.gethostname())
    except OSError:
        return found
    return sorted(found, key=lambda address: address != named)


def query_of(init_method: str) -> dict[str, str]:
    """torch allows `?rank=0&world_size=2` at the end."""
    pairs = parse_qsl(init_method.partition("?")[2])
    return {name.strip().lower(): value.strip() for name, value in pairs}


def location_of(options: Options, world_size: int | None) -> Location:
    scheme, _, rest = options.init_method.partition("?")[0].partition("://")
    job = launchers.job(world_size, from_environment=scheme == "env")
    if scheme == "file":
        return FileLocation(options, rest, job)
    if scheme == "env":
        host, given_port = launchers.master_host(world_size), launchers.given_port()
        location = beside(options, host, given_port or job.port, job)
        if not given_port and job.port != launchers.DEFAULT_PORT:
            # For the commands of a user who does not know the job's port.
            location.alias = beside(options, host, launchers.DEFAULT_PORT, job)
        return location
    host, port = host_and_port(options.init_method)
    if os.environ.get("MASTER_PORT", "").strip() == str(port):  # torch's, as under env://
        return beside(options, host, port, job)
    return TcpLocation(options, host, port, job)


def beside(options: Options, host: str, master_port: int, job: JobIdentity) -> TcpLocation:
    """The location of a group that was started with `env://`."""
    return TcpLocation(options, host, port_beside(master_port), job, f"MASTER_PORT={master_port}")


def host_and_port(tcp_url: str) -> tuple[str, int]:
    host, port = split_address(tcp_url.removeprefix("tcp://").partition("?")[0].rstrip("/"))
    assert port is not None
    return host, port
