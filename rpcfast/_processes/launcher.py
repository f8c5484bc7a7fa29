"""The driver's side of one host of a Cluster: the launcher's process, and the workers behind it.

Any thread may call the public methods, which only queue work for the supervisor's thread. The
attributes are written there, and may be read anywhere.
"""

import base64
import contextlib
import itertools
import os
import pickle
import shlex
import signal
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rpcfast._processes import host_protocol
from rpcfast._processes.child import Child, Process
from rpcfast._processes.host_protocol import TO_DRIVER, TO_HOST
from rpcfast._processes.output import Lines, StandardStream
from rpcfast._processes.supervisor import Supervisor
from rpcfast._worker import lifecycle
from rpcfast.errors import RpcError
from rpcfast.profiler._output import printable

# Without the last, an ssh whose driver was killed behind a cut cable would wait for good.
_SSH_OPTIONS = "-oBatchMode=yes", "-oConnectTimeout=20", "-oServerAliveInterval=60"
_SSH = ["ssh", "-T", *_SSH_OPTIONS, "--", "{host}"]
_SRUN = [
    *("srun", "--nodelist={host}", "--nodes=1", "--ntasks=1", "--ntasks-per-node=1"),
    *("--overlap", "--mpi=none", "--export=ALL"),
]
_KEPT_LINES = 20  # of the launcher's own, for an error


def command_for(
    host: str, launcher: Sequence[str] | None, python: str, allocation: Mapping[str, int]
) -> list[str]:
    """The words that run the supervisor on a host. `allocation` has Slurm's CPUs on each node."""
    if launcher is None:
        # Or the job's own setting would confine all the workers to the cores of one task.
        cpus = [f"--cpus-per-task={allocation[host]}"] if host in allocation else []
        launcher = [*_SRUN, *cpus] if allocation else _SSH
    if any(os.path.basename(word) == "ssh" for word in launcher):  # it gives the rest to a shell
        home = "~/" if python.startswith("~/") else ""
        python = home + shlex.quote(python.removeprefix(home))
    words = [word.replace("{host}", host) for word in launcher]
    return [*words, python, "-m", "rpcfast._processes.host"]


class RemoteProcess(Process):
    """If its launcher ends first, it counts as exited, though it may run for a little longer."""

    def __init__(
        self, host: "Launcher", number: int, rank: int, on_exit: Callable[[Process], object]
    ) -> None:
        super().__init__(rank, on_exit)
        self._host, self.number = host, number
        self.streams = {name: StandardStream(name) for name in ("stdout", "stderr")}
        self.lost_because = ""

    def __str__(self) -> str:
        return f"{self.name!r} ({f'process {self.pid} ' * bool(self.pid)}on {self._host.name!r})"

    def describe_exit(self) -> str:
        return f"was lost ({self.lost_because})" if self.lost_because else super().describe_exit()

    def is_reaped(self) -> bool:
        return super().is_reaped() and not self.lost_because

    def send_signal(self, number: int) -> None:
        self._host.send("signal", self.number, number)


class Launcher:
    """Runs the command, and runs it again if it has ended when a worker is to start."""

    def __init__(self, supervisor: Supervisor, name: str, command: list[str]) -> None:
        self._supervisor, self.name, self._command = supervisor, name, command
        self.child: Child | None = None
        self.cores = 0  # until it has said hello
        self.probed: list[str] | None = None
        self.failure = ""  # why the latest run has ended
        self.last_words: deque[str] = deque(maxlen=_KEPT_LINES)
        self._ready = False
        self._unsent: list[tuple[Any, ...]] = []  # the secret goes only to a program that we know
        self._watched: tuple[str, int, float] | None = None
        self._silent_beats = 0
        self._processes: dict[int, RemoteProcess] = {}
        self._numbers = itertools.count()
        self._errors = StandardStream("stderr")
        supervisor.after(0, self._launch)

    def send(self, *message: object) -> None:
        self._supervisor.after(0, self._send, message)

    def watch(self, address: str, port: int, seconds: float) -> None:
        """From now on, each side gives the other up after this long without a sign of it."""
        self._watched = address, port, seconds
        self.send("watch", *self._watched)
        self._supervisor.after(0, self._beat, seconds / host_protocol.BEATS)

    def start(self, start: host_protocol.Start, on_exit: Callable[[Process], object]) -> Process:
        process = RemoteProcess(self, next(self._numbers), start.rank, on_exit)
        self._supervisor.after(0, self._start, process, base64.b64encode(pickle.dumps(start)))
        return process

    def close(self) -> None:
        """Ask it to end, as it does once its workers have gone."""
        self._supervisor.after(0, self._close)

    # The rest runs on the supervisor's thread.

    def _launch(self) -> None:
        self.failure, self._ready = "", False
        self.last_words.clear()
        self._unsent = [("watch", *self._watched)] if self._watched else []
        # With a session of its own it gets no Ctrl-C, and has no terminal to ask for a password.
        child = Child(
            self._command,
            -1,
            self._exited,
            env={**os.environ, "SSH_ASKPASS_REQUIRE": "never"},
            stdout=Lines(self._take),
            stderr=Lines(self._take),
            replies=Lines(self._take),
            own_session=True,
        )
        try:
            self.child = self._supervisor.start(child)
        except (OSError, RpcError) as error:
            self._lose(f"the launcher cannot be run: {error}")

    def _send(self, message: tuple[Any, ...]) -> None:
        if self.child and self._ready:
            self._supervisor.send(self.child, host_protocol.encode(TO_HOST, *message))
        elif self.child:
            self._unsent.append(message)

    def _start(self, process: RemoteProcess, data: bytes) -> None:
        self._processes[process.number] = process
        if self.child is None:
            self._launch()
        self._send(("start", process.number, data.decode()))

    def _close(self) -> None:
        if self._ready:
            self._send(("close",))
        elif self.child:
            self.child.send_signal(signal.SIGTERM)  # srun then withdraws its step

    def _beat(self, pause: float) -> None:
        """Counts beats and not time, so that a stall of this process accuses nobody."""
        self._silent_beats += self._ready
        if self._silent_beats > host_protocol.BEATS:
            self._give_up(f"the host was silent for {pause * host_protocol.BEATS:g} s")
        self._supervisor.after(pause, self._beat, pause)

    def _give_up(self, reason: str) -> None:
        self.failure, self._ready, self._silent_beats = reason, False, 0
        if self.child:
            self.child.kill()

    def _exited(self, child: Child) -> None:
        program = os.path.basename(self._command[0])
        self._lose(self.failure or f"its launcher, {program}, {child.describe_exit()}")

    def _lose(self, reason: str) -> None:
        self.child, self._ready, self.failure = None, False, reason
        processes, self._processes = self._processes, {}
        for process in processes.values():
            process.lost_because = reason
            process.note_exit(-signal.SIGKILL)

    def _take(self, lines: list[bytes]) -> None:
        for line in lines:
            words, marker, message = line.partition(TO_DRIVER)
            if words.strip() and TO_HOST not in words:  # a terminal would echo our secret
                text = printable(words.decode(errors="replace").strip())
                self.last_words.append(text)
                self._errors(f"[{self.name}] {text}\n".encode())
            if marker and message.endswith(b"\n"):  # else the launcher died in the middle of it
                self._silent_beats = 0
                try:
                    kind, *details = host_protocol.decode(message)
                    getattr(self, f"_on_{kind}")(*details)
                except Exception as error:  # it may have told of an exit, which must not be missed
                    self._give_up(f"its launcher garbled a message, {message[:80]!r}: {error!r}")

    def _on_hello(self, theirs: dict[str, str], cores: int) -> None:
        for part, ours in host_protocol.versions().items():
            if theirs.get(part, ours) != ours:
                self._give_up(
                    f"the version of {part} is {theirs[part]} there, and {ours} here. Install the "
                    "same everywhere, or pass another python="
                )
                return
        self._ready, self.cores = True, cores
        unsent, self._unsent = self._unsent, []
        for message in unsent:
            self._send(message)

    def _on_probed(self, errors: list[str]) -> None:
        self.probed = errors

    def _on_alive(self) -> None:
        pass

    def _on_started(self, number: int, pid: int) -> None:
        if process := self._processes.get(number):
            process.pid = pid
            with contextlib.suppress(RpcError):  # the group is still forming
                process.find_in(lifecycle.current_worker())  # its joining may overtake this news

    def _on_output(self, number: int, stream: str, data: str) -> None:
        if process := self._processes.get(number):
            process.streams[stream](base64.b64decode(data))

    def _on_stopped(self, number: int) -> None:
        if process := self._processes.get(number):
            process.stopped_serving.set()

    def _on_exited(self, number: int, status: int) -> None:
        if process := self._processes.pop(number, None):
            process.note_exit(status)
