"""Marks by which the members of an elastic group show that it lives, whatever their GIL does.

A worker that finds the rendezvous port vacant may be the first of its group, or the replacement of
a host that has died. The survivors tell it which, but only once their Python code runs. So each
also holds a mark that needs none, and that goes with its process. While one is held, the newcomer
begins no group.
"""

import contextlib
import errno
import fcntl
import os

from rpcfast._transport import addresses

_held: set["PortMark | FileMark"] = set()


class PortMark:
    """For members on the rendezvous host: they share the UDP port with the group's number.

    Raises OSError. The socket is connected to itself, so it accepts nothing from anyone else.
    """

    def __init__(self, address: str, port: int) -> None:
        self._socket = addresses.bind_udp(address, port, shared=True)
        self._socket.connect(self._socket.getsockname())
        _held.add(self)

    def let_go(self) -> None:
        _held.discard(self)
        self._socket.close()

    close = let_go

    @staticmethod
    def is_held(address: str, port: int) -> bool:
        """A port that cannot even be shared is some other program's."""
        return _is_in_use(address, port, shared=False) and not _is_in_use(
            address, port, shared=True
        )


def _is_in_use(address: str, port: int, shared: bool) -> bool:
    try:
        addresses.bind_udp(address, port, shared).close()
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False


class FileMark:
    """For a group that meets through a file: members share a lock. Raises OSError."""

    def __init__(self, path: str) -> None:
        self._path = path
        while True:
            with contextlib.ExitStack() as undo:
                self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
                undo.callback(os.close, self._descriptor)
                fcntl.flock(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
                if os.fstat(self._descriptor).st_nlink:  # or the last holder has just removed it
                    undo.pop_all()
                    _held.add(self)
                    return

    def close(self) -> None:
        self.let_go()
        with contextlib.suppress(OSError), open(self._path, "r+") as file:  # others still hold it
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(file.fileno()).st_nlink:
                os.unlink(self._path)

    def let_go(self) -> None:
        _held.discard(self)
        os.close(self._descriptor)

    @staticmethod
    def is_held(path: str) -> bool:
        try:
            with open(path, "r+") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True
        return False


def _after_fork() -> None:
    """A child is no member, and may outlive the group."""
    for mark in list(_held):
        mark.let_go()


os.register_at_fork(after_in_child=_after_fork)
