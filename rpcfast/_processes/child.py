"""One supervised process. Any thread may look at it and signal it."""

import contextlib
import fcntl
import logging
import os
import signal
import socket
import subprocess
import threading
import time
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import IO, Any

from rpcfast._cluster.membership import Cause
from rpcfast._processes import descendants, tuning
from rpcfast._processes.output import Sink
from rpcfast._worker.worker import Worker

log = logging.getLogger("rpcfast")
# A child learns of its parent's death when these close, so no fork of the parent may keep them.
_lifelines: "weakref.WeakSet[socket.socket | IO[bytes]]" = weakref.WeakSet()


def describe_exit(status: int) -> str:
    """What became of a process, from its `Popen.returncode`."""
    if status >= 0:
        return f"exited with code {status}"
    names = {number.value: f"{number.name}, " for number in signal.Signals}
    return f"was ended by signal {-status} ({names.get(-status, '')}{signal.strsignal(-status)})"


class Process:
    """A process, on this host or another, that may join a group as `rank`.

    `on_exit(process)` runs on the supervisor's thread once `exited` is set, and must not block.
    """

    def __init__(self, rank: int, on_exit: Callable[[Any], object]) -> None:
        self.rank, self.name, self.on_exit = rank, f"worker{rank}", on_exit
        self.pid = 0  # until it has started
        self.uid: int | None = None  # until it has joined
        self.status: int | None = None
        self.exited = threading.Event()
        self.stopped_serving = threading.Event()  # all that it has left to do is to exit

    def __str__(self) -> str:
        return f"{self.name!r} (process {self.pid})"

    def describe_exit(self) -> str:
        assert self.status is not None
        return describe_exit(self.status)

    def is_reaped(self) -> bool:
        """Whether it is known for certain to run no more."""
        return self.status is not None

    def send_signal(self, number: int) -> None:
        """Does not wait, and does nothing to a process that has exited."""
        raise NotImplementedError

    def interrupt(self) -> None:
        self.send_signal(signal.SIGINT)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)

    def note_exit(self, status: int) -> None:
        self.status = status
        self.stopped_serving.set()
        self.exited.set()
        self.on_exit(self)

    def find_in(self, worker: Worker) -> bool:
        """Set `uid` if it is a member of this worker's group now, and say whether it is set."""
        for member in list(worker.group.membership.live.values()):
            if (member.rank, member.pid) == (self.rank, self.pid):
                self.uid = member.uid
        return self.uid is not None

    def report_exit_to(self, worker: Worker) -> None:
        """Its links do not break while a process that it forked holds them open."""
        if self.find_in(worker):
            control, remove = worker.agent.control, worker.group.membership.remove
            reason = f"its process {self.describe_exit()}"
            cause = Cause.DEAD if self.is_reaped() else Cause.SUSPECTED
            removal = remove, self.uid, reason, cause
            control.post(control.after, tuning.LAST_REPLIES_SECONDS, *removal)


class Child(Process):
    """A command that runs on this host, once it is given to `Supervisor.start`.

    Output with no sink is inherited. With `replies`, standard input is a socket: `Supervisor.send`
    writes to it, and what the child writes to it goes to that sink.

    With `own_session` the child leads a process group, which gets its signals, ends with it, and
    on Linux ends with this process too. Without, it must watch its parent itself, as `spawn` does.
    """

    def __init__(
        self,
        command: Sequence[str],
        rank: int,
        on_exit: Callable[["Child"], object],
        *,
        env: Mapping[str, str] | None = None,
        stdin: int | None = subprocess.DEVNULL,
        stdout: Sink | None = None,
        stderr: Sink | None = None,
        replies: Sink | None = None,
        descriptors: Collection[int] = (),
        own_session: bool = False,
    ) -> None:
        super().__init__(rank, on_exit)
        self._command, self._stdin, self._descriptors = command, stdin, list(descriptors)
        self._stdout, self._stderr, self._replies = stdout, stderr, replies
        self._own_session, self._id = own_session, os.urandom(8).hex()
        self._env = {**(os.environ if env is None else env), descendants.VARIABLE: self._id}
        self._lock = threading.RLock()  # a reaped child's pid may go to a stranger
        self._popen: subprocess.Popen[bytes] | None = None
        self._lifeline: IO[bytes] | None = None
        # These belong to the supervisor's thread, once it has started.
        self.sinks: dict[Any, Sink] = {}  # by the file to read
        self.input: socket.socket | None = None
        self.unsent = bytearray()

    def launch(self) -> None:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            stdin: Any = self._stdin
            if self._replies:
                self.input, stdin = socket.socketpair()
                theirs.enter_context(stdin)
                _lifelines.add(ours.enter_context(self.input))
                self.sinks[self.input] = self._replies
            alarm = None
            if self._own_session and hasattr(fcntl, "F_SETSIG"):
                alarm, writer = os.pipe()
                theirs.callback(os.close, alarm)
                self._lifeline = ours.enter_context(open(writer, "wb", buffering=0))
                _lifelines.add(self._lifeline)
            popen = self._popen = subprocess.Popen(
                self._command,
                env=self._env,
                stdin=stdin,
                stdout=subprocess.PIPE if self._stdout else None,
                stderr=subprocess.PIPE if self._stderr else None,
                bufsize=0,
                pass_fds=self._descriptors + ([] if alarm is None else [alarm]),
                start_new_session=self._own_session,
            )
            self.pid = popen.pid
            if alarm is not None:
                # When the pipe's other end closes, however that comes, the kernel kills the group.
                with contextlib.suppress(ProcessLookupError):  # it has ended already
                    fcntl.fcntl(alarm, fcntl.F_SETOWN, -popen.pid)
                    fcntl.fcntl(alarm, fcntl.F_SETSIG, signal.SIGKILL)
                    fcntl.fcntl(alarm, fcntl.F_SETFL, os.O_ASYNC)
            ours.pop_all()
        for file, sink in (popen.stdout, self._stdout), (popen.stderr, self._stderr):
            if sink:
                self.sinks[file] = sink

    def send_signal(self, number: int) -> None:
        with self._lock:
            if self._popen is not None and self._popen.returncode is None:
                self._signal(number)

    def _signal(self, number: int) -> None:
        # Either error means that no living process is left; the second is macOS's.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            (os.killpg if self._own_session else os.kill)(self.pid, number)

    def reap(self) -> int | None:
        """Its status, if it has exited."""
        assert self._popen is not None
        with self._lock:
            return self._popen.poll()

    def end_descendants(self, status: int) -> None:
        """Once it is reaped. A clean exit spares them, unless they are a group of their own."""
        if self._own_session:
            self._signal(signal.SIGKILL)
            if self._lifeline:
                self._lifeline.close()
        elif status:
            descendants.kill_descendants(self._id)


def wait_for_exits(children: Collection[Process]) -> None:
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


def _after_fork() -> None:
    for lifeline in list(_lifelines):
        lifeline.close()


os.register_at_fork(after_in_child=_after_fork)
