"""A ZeroMQ context whose listening sockets admit only holders of the secret."""

import contextlib
import errno
import os
import socket
import stat
import struct
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

import zmq

from rpcfast._runtime.threads import OwnThread
from rpcfast._transport import addresses
from rpcfast._transport.libzmq import receive_all, serve_authentication
from rpcfast._transport.security.keys import Keys

SocketOptions = list[tuple[int, int | bytes]]

_THREAD_PREFIXES = 10**6  # Linux keeps 15 characters of a thread's name


class SecureContext:
    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        self.uid = int.from_bytes(os.urandom(8)) >> 2
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._context.set(zmq.THREAD_NAME_PREFIX, self.uid % _THREAD_PREFIXES)
        self._sockets: set[zmq.Socket[bytes]] = set()
        self._ports: set[int] = set()
        self._paths: set[str] = set()
        self._authenticator: OwnThread | None = None

    @cached_property
    def io_thread(self) -> int:
        """The id of libzmq's I/O thread, which names itself before it moves its first message.

        It is 0 where threads cannot be listed, and if the user has chosen a scheduling policy.
        """
        prefix = f"{self.uid % _THREAD_PREFIXES}/ZMQbg/IO".encode()
        for task in Path("/proc/self/task").glob("*"):
            with contextlib.suppress(OSError):  # another thread has just ended
                if (task / "comm").read_bytes().startswith(prefix):
                    thread = int(task.name)
                    return thread if os.sched_getscheduler(thread) == os.SCHED_OTHER else 0
        return 0

    def socket(self, kind: int, options: Iterable[tuple[int, int | bytes]] = ()) -> zmq.Socket:
        made = self._context.socket(kind)
        self._sockets.add(made)
        # Flow is controlled in bytes, above: at its own limit ZeroMQ would drop or stall.
        configure(made, [(zmq.LINGER, 0), (zmq.SNDHWM, 0), (zmq.RCVHWM, 0), *options])
        return made

    def discard(self, socket: zmq.Socket[bytes]) -> None:
        self._sockets.discard(socket)
        socket.close()

    def monitor(self, watched: zmq.Socket[bytes], events: int) -> zmq.Socket[bytes]:
        endpoint = f"inproc://monitor-{os.urandom(8).hex()}"
        watched.monitor(endpoint, events)
        reader = self.socket(zmq.PAIR)
        reader.connect(endpoint)
        return reader

    def _secure(self, listener: zmq.Socket[bytes], encrypt: bool) -> None:
        if self._authenticator is None:
            requests = self._context.socket(zmq.REP)
            requests.bind("inproc://zeromq.zap.01")
            client_keys = self.keys.client_key + self.keys.client_key_for(self.uid)
            self._authenticator = OwnThread(
                "rpcfast-auth",
                serve_authentication,
                requests,
                client_keys,
                self.keys.password(self.uid),
            )
            self._authenticator.start()
        configure(listener, [*self.keys.server_options(encrypt), (zmq.BACKLOG, 4096)])

    def listen_ipc(self, listener: zmq.Socket[bytes], path: str) -> None:
        self._secure(listener, encrypt=False)
        listener.bind(f"ipc://{path}")
        self._paths.add(path)

    def listen_tcp(
        self, listener: zmq.Socket[bytes], address: str, ports: Iterable[int], encrypt: bool
    ) -> int:
        """Bind the first free port, where 0 is any, and return it. Raises OSError."""
        self._secure(listener, encrypt)
        listener.setsockopt(zmq.IPV6, addresses.needs_ipv6(address))
        for port in ports:
            try:
                listener.bind(addresses.tcp_endpoint(address, port or "*"))
            except zmq.ZMQError as error:
                if error.errno != errno.EADDRINUSE:
                    raise OSError(error.errno, error.strerror) from None
            else:
                bound = int(listener.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
                self._ports.add(bound)
                return bound
        raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))

    def close(self) -> None:
        while self._sockets:
            self._sockets.pop().close()
        self._context.term()
        if self._authenticator is not None:
            self._authenticator.join()

    def detach(self) -> None:
        """In a forked child: let go of the parent's listeners and of the connections they took.

        Otherwise peers would not see the parent die while the child lives.
        """
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in map(int, os.listdir("/dev/fd")):
            name = _socket_name(descriptor)
            if name in self._paths or (isinstance(name, tuple) and name[1] in self._ports):
                # Replaced rather than closed, so that libzmq's number stays taken.
                os.dup2(nothing, descriptor, inheritable=False)
        os.close(nothing)


def _socket_name(descriptor: int) -> object:
    try:
        if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            return None
    except OSError:  # the descriptor that listed the others
        return None
    # With SOCK_NONBLOCK and no default timeout applied, wrapping changes none of its flags.
    wrapper = socket.socket(type=socket.SOCK_STREAM | _NONBLOCK, fileno=descriptor)
    try:
        return wrapper.getsockname()
    finally:
        wrapper.detach()


_NONBLOCK = getattr(socket, "SOCK_NONBLOCK", 0)


def configure(target: zmq.Socket[bytes], options: Iterable[tuple[int, int | bytes]]) -> None:
    for option, value in options:
        target.setsockopt(option, value)


def monitor_events(reader: zmq.Socket[bytes]) -> Iterator[tuple[int, int, bytes]]:
    """Each (event, value, endpoint) that is waiting. Most values are descriptors."""
    frames = receive_all(reader)
    for head, endpoint in zip(frames[::2], frames[1::2], strict=True):
        event, value = struct.unpack("=HI", head)
        yield event, value, endpoint
