"""The private folder that holds a worker's ipc socket.

Its owner holds a lock on it for life, so anyone can tell the folder of a killed worker. A lock
on a folder is not seen by other clients of NFS, so its name says which machine may judge it.
"""

import contextlib
import fcntl
import glob
import logging
import os
import socket
import tempfile
from pathlib import Path

from rpcfast._transport import addresses

log = logging.getLogger("rpcfast")
_LONGEST_BASE = 66  # a socket's whole path must fit in 103 bytes


def _prefix() -> str:
    return f"rpcfast-ipc-{addresses.machine_id()[:8]}-"


def _base() -> str | None:
    try:
        preferred = tempfile.gettempdir()
    except FileNotFoundError:  # it found no writable folder, and /tmp is among those it tried
        return None
    return preferred if len(os.fsencode(preferred)) <= _LONGEST_BASE else "/tmp"


def sweep() -> None:
    """Remove the folders of this user's killed workers on this machine."""
    if base := _base():
        for folder in glob.glob(f"{_prefix()}*", root_dir=base):
            remove_if_abandoned(os.path.join(base, folder, "socket"))


class SocketFolder:
    @classmethod
    def create(cls) -> "SocketFolder | None":
        """None if no temporary folder can hold a socket, so that the worker must use TCP."""
        try:
            return cls()
        except OSError as error:
            log.info("Workers on this machine will use TCP, with no shared memory: %s", error)
            return None

    def __init__(self) -> None:
        sweep()
        folder = tempfile.mkdtemp(prefix=_prefix(), dir=_base())
        self.socket_path = os.path.join(folder, "socket")
        with contextlib.ExitStack() as undo:
            undo.callback(_remove, Path(self.socket_path))
            self._lock = os.open(folder, os.O_RDONLY)
            undo.callback(self.let_go)
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            with socket.socket(socket.AF_UNIX) as probe:  # some shared file systems have no sockets
                probe.bind(self.socket_path)
            os.unlink(self.socket_path)
            undo.pop_all()

    def remove(self) -> None:
        _remove(Path(self.socket_path))
        self.let_go()

    def let_go(self) -> None:
        os.close(self._lock)


def _remove(socket_path: Path) -> None:
    try:
        socket_path.unlink(missing_ok=True)
        socket_path.parent.rmdir()
    except OSError as error:
        log.debug("Could not remove %s: %s", socket_path.parent, error)


def remove_if_abandoned(socket_path: str) -> None:
    path = Path(socket_path)
    try:
        # A folder with no socket yet may be one whose owner is about to lock it.
        if not path.is_socket() or path.stat().st_uid != os.geteuid():
            return
        lock = os.open(path.parent, os.O_RDONLY | os.O_NOFOLLOW)
    except OSError:  # it is another user's, or has just gone
        return
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:  # its owner lives, or this file system cannot tell
        return
    else:
        _remove(path)
    finally:
        os.close(lock)
