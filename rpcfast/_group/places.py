"""Where a group's door is, for each kind of `init_method`."""

import contextlib
import errno
import fcntl
import json
import os
import socket
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple
from urllib.parse import parse_qsl

from rpcfast._group import launchers
from rpcfast._net import addresses
from rpcfast._net.door import Door
from rpcfast._options import split_address
from rpcfast.errors import StartupError

OpenDoor = Callable[[str, int], Door]


class Spot(NamedTuple):
    """One address at which the door may be. `job` tells it from another group's door there."""

    address: str
    port: int
    job: str


def port_beside(master_port: int) -> int:
    """The door's port under `env://`, since torch takes MASTER_PORT itself.

    It has the same last four digits, and lies below the ports that systems hand out at random.
    """
    return (20000 if master_port // 10000 == 1 else 10000) + master_port % 10000


class TcpPlace:
    def __init__(self, host: str, port: int, job: str = "") -> None:
        self._host, self._port, self.job = host, port, job
        self.loopback = addresses.means_loopback(host)

    def __str__(self) -> str:
        return addresses.tcp_endpoint(self._host, self._port)

    def spots(self) -> list[Spot]:
        """Raises OSError if the host's name is not known, as yet."""
        return [Spot(addresses.resolve(self._host), self._port, self.job)]

    def listen_address(self, door_address: str) -> str:
        """Where a worker on the door's own host listens. Others may resolve a name differently."""
        literal = self._host == door_address and addresses.is_local(door_address)
        return door_address if self.loopback or literal else addresses.ANYWHERE

    def claim(self, open_door: OpenDoor, *, by_right: bool) -> tuple[Door, str] | None:
        """Open the door here and return it with its address, or None if that cannot be.

        `by_right` is for rank 0, whose address may be one that only others can reach.
        """
        try:
            address = addresses.resolve(self._host)
        except OSError:
            if not by_right:
                return None
            address = "127.0.0.1"
        if not by_right and not addresses.is_local(address):
            return None
        try:
            return open_door(self.listen_address(address), self._port), address
        except OSError as error:
            if error.errno != errno.EADDRINUSE and by_right:
                raise StartupError(f"Cannot listen at {self}: {error.strerror}") from None
            return None

    def vacate(self) -> None:
        """The door here has closed."""


class FilePlace:
    """The door is on any port, and a file beside the given path says where."""

    loopback = False

    def __init__(self, path: str) -> None:
        self._path = f"{os.path.abspath(path)}.rpcfast"
        self._seen = ""
        self.job = ""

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

    def spots(self) -> list[Spot]:
        try:
            with self._locked(create=False) as file:
                self._seen = file.read()
        except FileNotFoundError:
            self._seen = ""
        if not self._seen:
            return []
        try:
            sign = json.loads(self._seen)
            found = (
                ["127.0.0.1"] if sign["machine"] == addresses.machine_id() else sign["addresses"]
            )
            return [Spot(address, sign["port"], sign["job"]) for address in found]
        except (ValueError, KeyError, TypeError):
            raise StartupError(f"{self._path} was not written by rpcfast. Remove it.") from None

    def listen_address(self, door_address: str) -> str:
        return addresses.ANYWHERE

    def claim(self, open_door: OpenDoor, *, by_right: bool) -> tuple[Door, str] | None:
        """Take over from the door that `spots` last read, unless someone else just has."""
        try:
            with self._locked(create=True) as file:
                if file.read() not in (self._seen, ""):
                    return None
                door = open_door(addresses.ANYWHERE, 0)
                self.job = os.urandom(8).hex()
                self._seen = json.dumps(
                    {
                        "job": self.job,
                        "machine": addresses.machine_id(),
                        "addresses": _own_addresses(),
                        "port": door.port,
                    }
                )
                file.seek(0)
                file.truncate()
                file.write(self._seen)
        except OSError as error:
            raise StartupError(f"Cannot write {self._path}: {error.strerror}") from None
        return door, "127.0.0.1"

    def vacate(self) -> None:
        with contextlib.suppress(FileNotFoundError), self._locked(create=False) as file:
            if file.read() == self._seen:
                os.unlink(self._path)


Place = TcpPlace | FilePlace


def _own_addresses() -> list[str]:
    """This host's addresses, with the one that its name stands for first."""
    found = addresses.interface_addresses()
    if len(found) == 1:
        return found
    try:
        named = addresses.resolve(socket.gethostname())
    except OSError:
        return found
    return found if addresses.means_loopback(named) else [named, *(set(found) - {named})]


def query_of(init_method: str) -> dict[str, str]:
    """torch allows `?rank=0&world_size=2` at the end."""
    return dict(parse_qsl(init_method.partition("?")[2]))


def place_of(init_method: str, world_size: int | None) -> Place:
    scheme, _, rest = init_method.partition("?")[0].partition("://")
    if scheme == "file":
        return FilePlace(rest)
    if scheme == "env":
        host, master_port = launchers.master(world_size)
        return TcpPlace(host, port_beside(master_port), f"MASTER_PORT={master_port}")
    host, port = split_address(rest.rstrip("/"))
    assert port is not None
    if os.environ.get("MASTER_PORT", "").strip() == str(port):  # torch's, as under env://
        return TcpPlace(host, port_beside(port), f"MASTER_PORT={port}")
    return TcpPlace(host, port)
