"""The private folder that holds a worker's ipc socket.

Its owner holds a lock on it for life, so anyone can tell the folder of a killed worker.
"""

import fcntl
import logging
import os
import tempfile
from pathlib import Path

log = logging.getLogger("rpcfast")
_PREFIX = "rpcfast-ipc-"
_LONGEST_BASE = 70  # a socket's whole path must fit in 103 bytes


def _base() -> str:
    base = tempfile.gettempdir()
    return base if len(os.fsencode(base)) <= _LONGEST_BASE else "/tmp"


def sweep() -> None:
    """Remove the folders of this user's killed workers."""
    for folder in Path(_base()).glob(f"{_PREFIX}*"):
        remove_if_abandoned(str(folder / "socket"))


class SocketFolder:
    def __init__(self) -> None:
        sweep()
        folder = tempfile.mkdtemp(prefix=_PREFIX, dir=_base())
        self._lock = os.open(folder, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.socket_path = os.path.join(folder, "socket")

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
    except (PermissionError, FileNotFoundError, NotADirectoryError):
        return
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    else:
        _remove(path)
    finally:
        os.close(lock)
