"""Host names, interfaces and ZeroMQ endpoints."""

import errno
import fcntl
import hashlib
import ipaddress
import os
import socket
import struct
import sys
from pathlib import Path

ANYWHERE = "*"
_SIOCGIFADDR = 0x8915 if sys.platform == "linux" else 0xC0206921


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


def means_loopback(host: str) -> bool:
    """Whether every machine reads this as itself. A name that only maps to loopback does not."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() in ("localhost", "ip6-localhost")


def _probe(address: str) -> socket.socket:
    return socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM)


def is_local(address: str) -> bool:
    try:
        with _probe(address) as probe:
            probe.bind((address, 0))
    except OSError as error:
        if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
            raise
        return False
    return True


def route_to(address: str) -> str:
    """The address of the interface that reaches `address`. Nothing is sent."""
    with _probe(address) as probe:
        probe.connect((address, 9))
        return str(probe.getsockname()[0])


def interface_addresses() -> list[str]:
    """The IPv4 addresses of this machine's interfaces, without loopback."""
    found = []
    with _probe("0.0.0.0") as probe:
        for _, name in socket.if_nameindex():
            try:
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
            except OSError as error:
                if error.errno not in (errno.EADDRNOTAVAIL, errno.ENODEV):
                    raise
            else:
                found.append(socket.inet_ntoa(answer[20:24]))
    return [address for address in found if not means_loopback(address)]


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
