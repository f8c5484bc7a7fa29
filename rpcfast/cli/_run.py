"""`rpcfast run`: starts local workers, relays their output, and leaves no process behind."""

import argparse
import contextlib
import ctypes
import math
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import IO, TextIO

from rich.console import Console

from rpcfast._cluster import launchers
from rpcfast._cluster.rendezvous_location import port_beside
from rpcfast._transport.socket_folder import sweep
from rpcfast._transport.transport import reserve_descriptors
from rpcfast._worker import tuning
from rpcfast._worker.ended_ranks import RunState
from rpcfast._worker.processes import describe_exit, restart_delay

_STOP_SECONDS = 3  # between asking the workers to stop and killing them
_CAUSE_SECONDS = 2  # a worker that failed because it lost another may end before that one
_LONGEST_LINE = 1 << 20
_COLOURS = ("cyan", "magenta", "green", "yellow", "blue", "red")
_PR_SET_PDEATHSIG = 1


def main(arguments: argparse.Namespace) -> int:
    words = arguments.script[arguments.script[:1] == ["--"] :]
    if not words:
        raise ValueError("Name the script to run, as in: rpcfast run -n 2 train.py")
    if not arguments.module and not os.path.exists(words[0]):
        raise ValueError(f"There is no script at {words[0]!r}.")
    port = arguments.port or launchers.given_port() or free_port()
    command = [sys.executable, *(["-m"] if arguments.module else []), *words]
    group = {"WORLD_SIZE": arguments.n, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    reserve_descriptors(arguments.n)
    with contextlib.closing(Job(command, group, arguments.n, arguments.restarts)) as job:
        job.say(f"{arguments.n} workers at tcp://127.0.0.1:{port}")
        for rank in range(arguments.n):
            job.start(rank)
        return job.watch()


def free_port() -> int:
    """A MASTER_PORT that is free for torch, and has the port beside it free for us."""
    for _ in range(100):
        with socket.create_server(("127.0.0.1", 0)) as probe, contextlib.suppress(OSError):
            port: int = probe.getsockname()[1]
            socket.create_server(("127.0.0.1", port_beside(port))).close()
            return port
    raise OSError("Found no free port. Pass --port.")


class Relay:
    """Copies one stream of one worker in whole, labelled lines."""

    def __init__(self, source: IO[bytes], target: TextIO, rank: int) -> None:
        self.source, self._target, self._rest = source, target.buffer, b""
        self.last_line = b""
        console = Console(file=target, markup=False, highlight=False)
        with console.capture() as label:
            console.print(f"[rank {rank}]", style=_COLOURS[rank % len(_COLOURS)], end=" ")
        self._label = label.get().encode()
        os.set_blocking(source.fileno(), False)

    def pump(self) -> bool | None:
        """False at the end of the stream, and None if there is nothing to read now."""
        data = self.source.read(1 << 16)
        if data is None:
            return None
        lines = (self._rest + data).splitlines(keepends=True)
        # A lone CR ends a line of a progress bar, but the last one may be half of a CRLF.
        whole = not data or lines[-1].endswith(b"\n") or len(lines[-1]) > _LONGEST_LINE
        self._rest = b"" if whole else lines.pop()
        self._write(lines)
        return bool(data)

    def drain(self) -> None:
        for _ in range(64):  # a process that left the job may write for ever
            if not self.pump():
                break
        self._write(self._rest.splitlines())
        self._rest = b""

    def _write(self, lines: list[bytes]) -> None:
        for line in lines:
            self._target.write(self._label + line + b"\n" * (not line.endswith((b"\n", b"\r"))))
            self.last_line = line
        self._target.flush()


class Job:
    """Each worker leads a session, so that a signal to it reaches whatever it started."""

    def __init__(
        self, command: list[str], variables: dict[str, object], size: int, restarts: int
    ) -> None:
        self._command, self._size, self._restarts = command, size, restarts
        self._state = RunState(size)
        self._variables = {**variables, **(self._state.variables if restarts else {})}
        self._workers: dict[int, tuple[subprocess.Popen[bytes], Relay, Relay]] = {}
        self._started_at: dict[int, float] = {}
        self._restarted: Counter[int] = Counter()
        self._failed_starts: Counter[int] = Counter()
        self._restart_at: dict[int, float] = {}
        self._running: set[int] = set()
        self._selector = selectors.DefaultSelector()
        self._notes = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._code: int | None = None  # set once the job is being stopped
        self._bystander: tuple[int, int] | None = None
        self._deadline = math.inf
        self._alarm, alarm_writer = os.pipe()
        os.set_blocking(alarm_writer, False)
        self._selector.register(self._alarm, selectors.EVENT_READ)
        signal.set_wakeup_fd(alarm_writer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._on_signal)

    def say(self, text: str) -> None:
        self._notes.print(f"rpcfast run: {text}", style="bold")

    def start(self, rank: int) -> None:
        if self._code is not None:
            return
        own = {"RANK": rank, "LOCAL_RANK": rank, "RPCFAST_RESTART_COUNT": self._restarted[rank]}
        settings = {name: str(value) for name, value in (self._variables | own).items()}
        process = subprocess.Popen(
            self._command,
            env={"PYTHONUNBUFFERED": "1", **os.environ, **settings},
            stdin=None if rank == 0 else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            pass_fds=[self._state.descriptor] if self._restarts else [],
            start_new_session=True,
            preexec_fn=_dying_with_parent(),
        )
        assert process.stdout and process.stderr
        relays = Relay(process.stdout, sys.stdout, rank), Relay(process.stderr, sys.stderr, rank)
        self._workers[rank], self._started_at[rank] = (process, *relays), time.monotonic()
        self._running.add(rank)
        for relay in relays:
            self._selector.register(relay.source, selectors.EVENT_READ, relay)

    def watch(self) -> int:
        while self._running or (self._restart_at and self._code is None):
            left = self._deadline - time.monotonic()
            pause = min([self._deadline, *self._restart_at.values()]) - time.monotonic()
            for key, _ in self._selector.select(min(max(pause, 0), 60)):
                if key.data is None:
                    os.read(self._alarm, 4096)
                    self._reap()
                elif key.data.pump() is False:
                    self._selector.unregister(key.fileobj)
            for rank in [rank for rank, at in self._restart_at.items() if at <= time.monotonic()]:
                self._restart(rank)
            if self._code is not None and left <= 0:
                self._deadline = math.inf
                self._signal_all(signal.SIGKILL)
            elif self._bystander and self._code is None and (left <= 0 or not self._running):
                self._fail(*self._bystander)
        return self._code or 0

    def _reap(self) -> None:
        for rank in sorted(self._running):
            process, output, errors = self._workers[rank]
            if process.poll() is None:
                continue
            # Now, since its number may go to a stranger once its group is empty.
            self._signal(rank, signal.SIGKILL)
            self._running.remove(rank)
            output.drain()
            errors.drain()
            if process.returncode and self._code is None and self._plan_restart(rank):
                continue
            self._state.mark_ended(rank)
            if not process.returncode or self._code is not None:
                continue
            if process.returncode != 1 or b"WorkerLost" not in errors.last_line:
                self._fail(rank, process.returncode)
            elif self._bystander is None:
                self._bystander = rank, process.returncode
                self._deadline = time.monotonic() + _CAUSE_SECONDS

    def _plan_restart(self, rank: int) -> bool:
        if self._restarted[rank] == self._restarts or self._is_last(rank):
            return False
        was_brief = time.monotonic() < self._started_at[rank] + tuning.START_SECONDS
        delay = restart_delay(self._failed_starts[rank] * was_brief)
        self._failed_starts[rank] = (self._failed_starts[rank] + 1) * was_brief
        self._restarted[rank] += 1
        self._restart_at[rank] = time.monotonic() + delay
        how = describe_exit(self._workers[rank][0].returncode)
        when = f" in {delay:g} s" if delay else ""
        self.say(f"rank {rank} {how}; restart {self._restarted[rank]} of {self._restarts}{when}")
        return True

    def _is_last(self, rank: int) -> bool:
        """Whether the others have all ended, so that it would find no group."""
        return self._size > 1 and not (self._running | self._restart_at.keys()) - {rank}

    def _restart(self, rank: int) -> None:
        del self._restart_at[rank]
        for relay in self._workers[rank][1:]:
            if relay.source in self._selector.get_map():
                self._selector.unregister(relay.source)
            relay.source.close()
        self.start(rank)

    def _fail(self, rank: int, status: int) -> None:
        self._stop(status if status > 0 else 128 - status, signal.SIGTERM)
        how = describe_exit(status)
        self.say(f"rank {rank} {how}" + ("; stopping the others" if self._running else ""))

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        if self._code is None:
            self._stop(128 + number, number)
        else:
            self._signal_all(signal.SIGKILL)

    def _stop(self, code: int, number: int) -> None:
        self._code, self._deadline = code, time.monotonic() + _STOP_SECONDS
        self._signal_all(number)

    def _signal_all(self, number: int) -> None:
        for rank in self._running:
            self._signal(rank, number)

    def _signal(self, rank: int, number: int) -> None:
        # Either error means that the group has no living process; the second is macOS's.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._workers[rank][0].pid, number)

    def close(self) -> None:
        self._signal_all(signal.SIGKILL)
        self._running.clear()
        for process, *relays in self._workers.values():
            process.wait()
            for relay in relays:
                relay.source.close()
        self._selector.close()
        self._state.close()
        sweep()


def _dying_with_parent() -> Callable[[], object] | None:
    """On Linux, workers end even if this command is killed outright."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
