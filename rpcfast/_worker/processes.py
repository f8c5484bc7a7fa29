"""Child processes that serve their parent and never outlive it, for LocalCluster and Executor.

Each child has a thread in the parent that waits for its exit, and in a notebook two more that copy
its output. Any thread may use a `Child`.
"""

import codecs
import contextlib
import io
import logging
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import IO, Any

from rpcfast._config.options import Options
from rpcfast._config.worker_info import WorkerInfo
from rpcfast._serialize.main_module import adopt_main, describe_main
from rpcfast._worker import tuning
from rpcfast._worker.parent_watch import die_with
from rpcfast._worker.worker import Worker

log = logging.getLogger("rpcfast")

# Ctrl-C reaches the whole process group, and is the parent's to deal with. The path comes before
# the import, so that the child finds the same rpcfast as its parent.
_BOOT = """
import pickle, signal, sys
signal.signal(signal.SIGINT, lambda *_: None)
sys.path[:] = pickle.load(sys.stdin.buffer)
from rpcfast._worker.processes import _main
_main(*pickle.load(sys.stdin.buffer))
"""
_exit_pipe = -1  # in a child, where it tells its parent that it has stopped serving


def describe_exit(status: int) -> str:
    """What became of a process, from its `Popen.returncode`."""
    if status >= 0:
        return f"exited with code {status}"
    names = {number.value: f"{number.name}, " for number in signal.Signals}
    return f"was ended by signal {-status} ({names.get(-status, '')}{signal.strsignal(-status)})"


def restart_delay(failed_starts: int) -> float:
    """How long to wait before a new start, after so many in a row have failed."""
    if not failed_starts:
        return 0
    delay = tuning.FIRST_RESTART_DELAY_SECONDS * 2.0 ** min(failed_starts - 1, 32)
    return min(delay, tuning.LONGEST_RESTART_DELAY_SECONDS)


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


class Child:
    """A process that runs `serve(rank, options, *args)`, and is to join as that rank.

    `on_exit(child)` runs on a thread of its own, once `status` is set.
    """

    def __init__(
        self,
        serve: Callable[..., None],
        rank: int,
        options: Options,
        args: tuple[Any, ...],
        on_exit: Callable[["Child"], None],
        *,
        main: dict[str, Any] | None = None,
        env: Mapping[str, str] | None = None,
        descriptors: Collection[int] = (),
    ) -> None:
        self.rank, self.name = rank, f"worker{rank}"
        self.uid: int | None = None  # once it has joined
        self.status: int | None = None
        self.exited = threading.Event()
        relayed = [name for name in ("stdout", "stderr") if _needs_relay(getattr(sys, name))]
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        reader, writer = os.pipe()
        self._exit_pipe = os.fdopen(reader, "rb", buffering=0)
        try:
            work = pickle.dumps((serve, (rank, options, *args)))
            start = os.getpid(), writer, relayed, main or describe_main(), _authkey(), work
            self._process = subprocess.Popen(
                [sys.executable, *flags, "-u", "-c", _BOOT],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if "stdout" in relayed else None,
                stderr=subprocess.PIPE if "stderr" in relayed else None,
                env=env,
                pass_fds=(writer, *descriptors),
            )
        except BaseException:
            self._exit_pipe.close()
            raise
        finally:
            os.close(writer)
        self.pid = self._process.pid
        self._relays = [_thread(_relay, getattr(self._process, name), name) for name in relayed]
        path = [os.path.abspath(folder) for folder in sys.path]
        self._watcher = _thread(self._watch, pickle.dumps(path) + pickle.dumps(start), on_exit)

    def __str__(self) -> str:
        return f"{self.name!r} (process {self.pid})"

    def _watch(self, instructions: bytes, on_exit: Callable[["Child"], None]) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError), self._process.stdin:  # its status says why
            self._process.stdin.write(instructions)
        self.status = self._process.wait()
        for relay in self._relays:
            relay.join(tuning.RELAY_SECONDS)
        self.exited.set()
        on_exit(self)

    def find_in(self, worker: Worker) -> bool:
        """Set `uid` if it is a member of this worker's group now, and say whether it is set."""
        for member in list(worker.group.membership.live.values()):
            if (member.rank, member.pid) == (self.rank, self.pid):
                self.uid = member.uid
        return self.uid is not None

    def report_exit_to(self, worker: Worker) -> None:
        """Its links do not break while a process that it forked holds them open."""
        assert self.status is not None
        if self.find_in(worker):
            control, remove = worker.agent.control, worker.group.membership.remove
            reason = f"its process {describe_exit(self.status)}"
            control.post(control.after, tuning.LAST_REPLIES_SECONDS, remove, self.uid, reason)

    def stops_serving(self, seconds: float) -> bool:
        """Whether all that it has left to do, within this time, is to exit."""
        poller = select.poll()
        poller.register(self._exit_pipe, select.POLLIN)
        return bool(poller.poll(max(seconds, 0) * 1000))

    def interrupt(self) -> None:
        self._process.send_signal(signal.SIGINT)

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        """Kill it if it still runs, and release what it holds here."""
        self.kill()
        self.exited.wait()
        self._exit_pipe.close()

    def join_watcher(self) -> None:
        self._watcher.join()


def wait_for_exits(children: Collection[Child]) -> None:
    """Let exit handlers and non-daemon threads take their time, and say who is waited for."""
    began = time.monotonic()
    report_at = began + tuning.EXIT_REPORT_SECONDS
    while running := [child for child in children if not child.exited.is_set()]:
        if not running[0].exited.wait(tuning.POLL_SECONDS) and time.monotonic() > report_at:
            report_at += tuning.EXIT_REPORT_SECONDS
            log.warning(
                "Waiting, for %.0f s now, for the exit handlers and non-daemon threads of %s. "
                "Ctrl-C ends the wait.",
                time.monotonic() - began,
                ", ".join(map(str, running)),
            )


def _thread(function: Callable[..., None], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=args, name="rpcfast-child", daemon=True)
    thread.start()
    return thread


def _needs_relay(stream: object) -> bool:
    """A notebook's streams are Python objects, which a child cannot inherit."""
    if not isinstance(stream, io.TextIOWrapper):
        return stream is not None
    try:
        stream.fileno()
    except (OSError, ValueError):
        return True
    return False


def _relay(source: io.BufferedReader, name: str) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    with source:
        while data := source.read1():
            target: IO[str] = getattr(sys, name)
            try:
                target.write(decoder.decode(data))
                target.flush()
            except (OSError, ValueError) as error:  # read on, or the child would block
                log.debug("Cannot copy a worker's %s: %r", name, error)


def _authkey() -> bytes | None:
    """What lets a child use the proxies of its parent's `multiprocessing.Manager`."""
    module = sys.modules.get("multiprocessing.process")
    return bytes(module.current_process().authkey) if module else None


# The rest runs in the child.


def _main(
    parent: int,
    exit_pipe: int,
    relayed: list[str],
    main: dict[str, Any],
    authkey: bytes | None,
    work: bytes,
) -> None:
    global _exit_pipe
    die_with(parent)
    os.set_inheritable(exit_pipe, False)
    _exit_pipe = exit_pipe
    for name in "stdout", "stderr":
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            # `-u` has removed the buffers below. Text goes by lines, so that they stay whole.
            stream.reconfigure(
                encoding="utf-8" if name in relayed else None,
                errors=stream.errors,
                line_buffering=True,
                write_through=bool(os.environ.get("PYTHONUNBUFFERED")),
            )
    if authkey is not None:
        import multiprocessing

        multiprocessing.current_process().authkey = authkey
    adopt_main(main)
    serve, args = pickle.loads(work)
    serve(*args)


def finish_with_parent(worker: Worker) -> None:
    """Let this worker's shutdown finish as soon as rank 0 has gone from its group."""
    group = worker.group

    def check(_event: str = "", _worker: WorkerInfo | None = None) -> None:
        if all(member.rank for member in group.membership.live.values()):
            group.shutdown.finish()

    def announce(_finished: object) -> None:
        if not any(peer.busy for peer in list(worker.agent.peers.values())):
            with contextlib.suppress(BrokenPipeError):  # the parent has died
                os.write(_exit_pipe, b"!")

    group.shutdown.finished.add_done_callback(announce)
    group.listeners.append(check)
    worker.agent.control.post(check)
