"""Where a group's door is, and where a worker listens, for each kind of `init_method`."""

import contextlib
import errno
import fcntl
import json
import os
import socket
from collections.abc import Callable, Iterable, Iterator
from typing import IO, NamedTuple
from urllib.parse import parse_qsl

from rpcfast._cluster import launchers
from rpcfast._config.options import Options, split_address
from rpcfast._transport import addresses
from rpcfast._transport.rendezvous import RendezvousServer
from rpcfast.errors import StartupError

OpenDoor = Callable[[str, Iterable[int]], RendezvousServer]


class Endpoint(NamedTuple):
    """One address at which the door may be. `job` tells it from another group's door there."""

    address: str
    port: int
    job: str


def port_beside(master_port: int) -> int:
    """The door's port under `env://`, since torch takes MASTER_PORT itself.

    It has the same last four digits, and lies below the ports that systems hand out at random.
    """
    return (20000 if master_port // 10000 == 1 else 10000) + master_port % 10000


class _Settings:
    """The options that bear on addresses, with their names looked up."""

    loopback = False
    job = ""
    # How long the founder of an elastic group listens for word of one that is already running.
    signpost_seconds = 0.25

    def __init__(self, options: Options) -> None:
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


class TcpLocation(_Settings):
    def __init__(self, options: Options, host: str, port: int, job: str = "") -> None:
        super().__init__(options)
        self._host, self._port, self.job = host, port, job
        self.loopback = addresses.means_loopback(host)
        self.free_ports = [each for each in self.free_ports if each != port]
        if not self.loopback:
            self.signpost_seconds = 0.75

    def __str__(self) -> str:
        where = addresses.tcp_endpoint(self._host, self._port)
        return f"{where} (for {self.job})" if self.job else where

    def spots(self) -> list[Endpoint]:
        """Raises OSError if the host's name is not known, as yet."""
        return [self.spot_at(addresses.resolve(self._host))]

    def spot_at(self, address: str) -> Endpoint:
        return Endpoint(address, self._port, self.job)

    def _is_exact(self, door_address: str) -> bool:
        """Whether the door is here, at an address that others cannot resolve differently."""
        return self.loopback or (self._host == door_address and addresses.is_local(door_address))

    def listen_address(self, door_address: str) -> str:
        if self.bind:
            return self.bind
        if self.loopback or (self._is_exact(door_address) and not self.advertise):
            return door_address
        if self.advertise or addresses.is_local(door_address):
            return addresses.ANYWHERE
        return addresses.route_to(door_address)

    def claim(
        self, open_door: OpenDoor, spots: list[Endpoint], *, by_right: bool
    ) -> tuple[RendezvousServer, str] | None:
        """Open the door here and return it with its address, or None if that cannot be.

        `by_right` is for rank 0, whose address may be one that only others can reach.
        """
        address = spots[0].address if spots else "127.0.0.1"
        here = bool(spots) and addresses.is_local(address)
        if not here and not by_right and not (spots and address == self.advertise):
            return None
        listen_at = self.bind or addresses.ANYWHERE
        if self.bind not in addresses.WILDCARDS and (
            self._is_exact(address)
            or (self.bind and here and not addresses.means_loopback(address))
        ):
            listen_at = address
        try:
            return open_door(listen_at, [self._port]), address
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise StartupError(f"Cannot listen at {self}: {error.strerror}.") from None
            return None

    def vacate(self) -> None:
        """The door here has closed."""


class FileLocation(_Settings):
    """The door is on any port, and a file beside the given path says where."""

    def __init__(self, options: Options, path: str) -> None:
        super().__init__(options)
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

    def spots(self) -> list[Endpoint]:
        try:
            with self._locked(create=False) as file:
                return self._read(file.read())
        except FileNotFoundError:
            return []
        except OSError as error:
            raise StartupError(f"Cannot read {self._path}: {error.strerror}.") from None

    def _read(self, text: str) -> list[Endpoint]:
        if not text:
            return []
        try:
            sign = json.loads(text)
            nearby = sign["machine"] == addresses.machine_id()
            found = [sign["local"]] if nearby else sign["addresses"]
            return [
                Endpoint(address, int(sign["port"]), str(int(sign["job"]))) for address in found
            ]
        except (ValueError, KeyError, TypeError):
            raise StartupError(f"{self._path} was not written by rpcfast. Remove it.") from None

    def listen_address(self, door_address: str) -> str:
        return self.bind or addresses.ANYWHERE

    def claim(
        self, open_door: OpenDoor, spots: list[Endpoint], *, by_right: bool
    ) -> tuple[RendezvousServer, str] | None:
        """Take over from the door at `spots`, unless someone else just has."""
        local = "127.0.0.1" if self.bind in ("", *addresses.WILDCARDS) else self.bind
        reachable = [self.chosen_address] if self.chosen_address else _own_addresses()
        try:
            with self._locked(create=True) as file:
                if self._read(file.read()) not in (spots, []):
                    return None
                door = open_door(self.bind or addresses.ANYWHERE, self.free_ports)
                self.job = str(door.uid)
                where = {"local": local, "addresses": reachable, "port": door.port}
                self._written = json.dumps(
                    {"job": self.job, "machine": addresses.machine_id(), **where}
                )
                file.seek(0)
                file.truncate()
                file.write(self._written)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise StartupError("No port in port_range (RPCFAST_PORT_RANGE) is free.") from None
            raise StartupError(f"Cannot write {self._path}: {error.strerror}.") from None
        return door, local

    def vacate(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._locked(create=False) as file:
            if file.read() == self._written:
                os.unlink(self._path)


Location = TcpLocation | FileLocation


def _own_addresses() -> list[str]:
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
    if scheme == "file":
        return FileLocation(options, rest)
    if scheme == "env":
        return beside(options, *launchers.master(world_size))
    host, port = host_and_port(options.init_method)
    if os.environ.get("MASTER_PORT", "").strip() == str(port):  # torch's, as under env://
        return beside(options, host, port)
    return TcpLocation(options, host, port)


def beside(options: Options, host: str, master_port: int) -> TcpLocation:
    """The place of a group that was started with `env://`."""
    return TcpLocation(options, host, port_beside(master_port), f"MASTER_PORT={master_port}")


def host_and_port(tcp_url: str) -> tuple[str, int]:
    host, port = split_address(tcp_url.removeprefix("tcp://").partition("?")[0].rstrip("/"))
    assert port is not None
    return host, port
