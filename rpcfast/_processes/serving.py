"""The life of a worker that was started only to serve, from its joining to its exit."""

import atexit
import contextlib
import gc
import io
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator

from rpcfast._config.options import Options
from rpcfast._config.worker_info import WorkerInfo
from rpcfast._processes import main_thread, spawn
from rpcfast._worker import handler_threads, lifecycle
from rpcfast._worker.worker import Worker

# A serving worker that dies of this is started again at once, and uses up no restart. It is how
# a worker gets rid of a task that will not stop, whoever submitted that.
REPLACE_SIGNAL: int = signal.SIGRTMAX - 1 if hasattr(signal, "SIGRTMAX") else signal.SIGUSR2
_is_supervised = False


def is_supervised() -> bool:
    """Whether this is a serving worker whose parent heeds REPLACE_SIGNAL."""
    return _is_supervised


def mark_supervised() -> None:
    global _is_supervised
    _is_supervised = True


@contextlib.contextmanager
def loopback_url() -> Iterator[str]:
    """An address for a new group, which no other program can take while the block runs."""
    # Bound but not listening, this reserves the port and still lets the rendezvous have it.
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        url = f"tcp://127.0.0.1:{reservation.getsockname()[1]}"
        if sys.platform != "linux":
            reservation.close()
        yield url


def serve(rank: int, options: Options, world_size: int) -> None:
    """All that a cluster's worker does."""
    mark_supervised()
    finish_with_parent(lifecycle.start_worker(None, rank, world_size, options))
    main_thread.keep_free(lifecycle.serve_until_shutdown)
    wait_for_user_code()


def finish_with_parent(worker: Worker) -> None:
    """Let this worker's shutdown finish as soon as rank 0 has gone from its group."""
    group = worker.group

    def check(_event: str = "", _worker: WorkerInfo | None = None) -> None:
        if all(member.rank for member in group.membership.live.values()):
            group.shutdown.finish()

    def announce(_finished: object) -> None:
        if not any(peer.busy for peer in list(worker.agent.peers.values())):
            spawn.report(spawn.STOPPED_SERVING)

    group.shutdown.finished.add_done_callback(announce)
    group.listeners.append(check)
    worker.agent.control.post(check)


def wait_for_user_code(patient: bool = True, code: int = 0) -> None:
    """Call this last, once the worker has closed. If user code will not end, it exits with `code`.

    It then does all that an exit does, except to tear the interpreter down under that code.
    """
    threading._shutdown()  # type: ignore[attr-defined]
    if handler_threads.end_all(patient):
        return
    atexit._run_exitfuncs()
    for each in gc.get_objects():
        # By type, since a proxy may act on a look at its class. A pipe could block.
        if issubclass(type(each), io.TextIOWrapper | io.BufferedWriter | io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):  # closed, and as silent as a finalizer
                if each.seekable() or each in (sys.stdout, sys.stderr):
                    each.flush()
    os._exit(code)
