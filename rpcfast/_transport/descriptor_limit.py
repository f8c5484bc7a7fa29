"""Raises this process's limit on open files while it has workers, and puts it back afterwards."""

import os
import resource
import threading
import weakref

from rpcfast._transport import tuning

_lock = threading.RLock()
_users: weakref.WeakSet[object] = weakref.WeakSet()
_change: tuple[int, int] | None = None  # the program's own soft limit, and ours


def reserve_descriptors(links: int, user: object = None) -> None:
    """The limit stays at least until `user`, if there is one, has released it."""
    global _change
    count = max(2 * links * tuning.DESCRIPTORS_PER_LINK, tuning.LEAST_DESCRIPTORS)
    with _lock:
        if user is not None:
            _users.add(user)
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if soft != resource.RLIM_INFINITY and soft < count:
            # With no hard limit, as on macOS, the kernel has one of its own.
            is_unstated = hard == resource.RLIM_INFINITY
            raised = min(count, max(soft, tuning.UNSTATED_DESCRIPTORS) if is_unstated else hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
            _change = _change[0] if _change and _change[1] == soft else soft, raised


def release_descriptors(user: object) -> None:
    """The limit stays if the program has set its own since, or has come to need ours."""
    global _change
    with _lock:
        _users.discard(user)
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if _users or _change is None or _change[0] == soft or _change[1] != soft:
            return
        if max(map(int, os.listdir("/dev/fd"))) < _change[0]:
            resource.setrlimit(resource.RLIMIT_NOFILE, (_change[0], hard))
            _change = None


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_after_fork)
