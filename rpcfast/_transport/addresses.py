"""Host names, interfaces and ZeroMQ endpoints."""

import contextlib
import errno
import hashlib
import ipaddress
import os
import socket
from pathlib import Path
from typing import Any

ANYWHERE = "*"
WILDCARDS = (ANYWHERE, "0.0.0.0", "::")


def resolve(host: str) -> str:
    """The numeric address of a host, IPv4 if it has both kinds. Raises OSError."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        try:
            found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except UnicodeError as error:
            raise OSError(f"{host!r} is not a host name") from error
        return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
    return host


def resolve_own(host: str) -> str:
    """`resolve` for one of this host's addresses, which may also be given as an interface."""
    if host in WILDCARDS:
        return host
    if host.partition(":")[0] not in (name for _, name in socket.if_nameindex()):
        return resolve(host)
    return next((address for name, address in _interfaces() if name == host), "") or resolve(host)


def means_loopback(host: str) -> bool:
    """Whether every machine reads this as itself. A name that only maps to loopback does not."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().rstrip(".") in ("localhost", "localhost.localdomain", "ip6-localhost")


def _probe(address: str) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM)


def _with_port(address: str, port: int) -> Any:
    """Unlike a pair, this keeps the zone of an address such as fe80::1%eth0."""
    return socket.getaddrinfo(address, port, flags=socket.AI_NUMERICHOST)[0][4]


def bind_udp(address: str, port: int, shared: bool) -> socket.socket:
    """Raises OSError."""
    with contextlib.ExitStack() as undo:
        made = undo.enter_context(_probe(address))
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
        made.bind(_with_port(address, port))
        undo.pop_all()
    return made


def is_local(address: str) -> bool:
    try:
        with _probe(address) as probe:
            probe.bind(_with_port(address, 0))
    except OSError as error:
        if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT, errno.EINVAL):
            raise
        return False
    # That proves nothing where ip_nonlocal_bind is set, as it is on many load balancers' hosts.
    parsed = ipaddress.ip_address(address.partition("%")[0])
    if isinstance(parsed, ipaddress.IPv6Address):
        parsed = parsed.ipv4_mapped or parsed
    if parsed.is_unspecified or (parsed.version == 4 and parsed.is_loopback):
        return True
    with contextlib.suppress(OSError):  # then the interfaces decide
        if route_to(address).partition("%")[0] == str(parsed):
            return True
    # The route to a second address of an interface starts at its first.
    return any(str(parsed) == each for _, each in _interfaces())


def route_to(address: str) -> str:
    """The address of the interface that reaches `address`. Nothing is sent."""
    with _probe(address) as probe:
        probe.connect(_with_port(address, 9))
        return str(probe.getsockname()[0])


def interface_addresses() -> list[str]:
    """The addresses of this machine's interfaces, without loopback, IPv4 first."""
    return [address for _, address in _interfaces() if not means_loopback(address)]


def _interfaces() -> list[tuple[str, str]]:
    import psutil  # slow to import, and a group on loopback never needs it

    entries = [(name, each) for name, found in psutil.net_if_addrs().items() for each in found]
    return [
        (name, entry.address)
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, entry in entries
        if entry.family == family and not entry.address.lower().startswith("fe80:")
    ]


def tcp_endpoint(address: str, port: int | str) -> str:
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"


def needs_ipv6(address: str) -> bool:
    return ":" in address or (address == ANYWHERE and is_local("::1"))


def machine_id() -> str:
    """Equal for processes of one user that share a kernel and a network."""
    boot, network = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/ns/net")
    if boot.exists() and network.exists():
        facts = f"{boot.read_text()} {network.stat().st_ino} {os.geteuid()}"
    else:
        facts = f"{socket.gethostname()} {os.geteuid()}"
    return hashlib.blake2b(facts.encode(), digest_size=8).hexdigest()
