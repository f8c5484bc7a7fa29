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
from collections.abc import Callable
from types import FrameType
from typing import IO, TextIO

from rich.console import Console

from rpcfast._cluster import launchers
from rpcfast._cluster.locations import port_beside
from rpcfast._transport.socket_folder import sweep
from rpcfast._transport.transport import reserve_descriptors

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
    with contextlib.closing(Job()) as job:
        job.say(f"{arguments.n} workers at tcp://127.0.0.1:{port}")
        for rank in range(arguments.n):
            job.start(rank, command, {**group, "RANK": rank, "LOCAL_RANK": rank})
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

    def __init__(self) -> None:
        self._workers: list[tuple[subprocess.Popen[bytes], Relay, Relay]] = []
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

    def start(self, rank: int, command: list[str], variables: dict[str, object]) -> None:
        if self._code is not None:
            return
        settings = {name: str(value) for name, value in variables.items()}
        process = subprocess.Popen(
            command,
            env={"PYTHONUNBUFFERED": "1", **os.environ, **settings},
            stdin=None if rank == 0 else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
            preexec_fn=_dying_with_parent(),
        )
        assert process.stdout and process.stderr
        relays = Relay(process.stdout, sys.stdout, rank), Relay(process.stderr, sys.stderr, rank)
        self._workers.append((process, *relays))
        self._running.add(rank)
        for relay in relays:
            self._selector.register(relay.source, selectors.EVENT_READ, relay)

    def watch(self) -> int:
        while self._running:
            left = self._deadline - time.monotonic()
            for key, _ in self._selector.select(min(max(left, 0), 60)):
                if key.data is None:
                    os.read(self._alarm, 4096)
                    self._reap()
                elif key.data.pump() is False:
                    self._selector.unregister(key.fileobj)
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
            if not process.returncode or self._code is not None:
                continue
            if process.returncode != 1 or b"WorkerLost" not in errors.last_line:
                self._fail(rank, process.returncode)
            elif self._bystander is None:
                self._bystander = rank, process.returncode
                self._deadline = time.monotonic() + _CAUSE_SECONDS

    def _fail(self, rank: int, status: int) -> None:
        self._stop(status if status > 0 else 128 - status, signal.SIGTERM)
        how = f"exited with code {status}"
        if status < 0:
            how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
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
        for process, *relays in self._workers:
            process.wait()
            for relay in relays:
                relay.source.close()
        self._selector.close()
        sweep()


def _dying_with_parent() -> Callable[[], object] | None:
    """On Linux, workers end even if this command is killed outright."""
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    return lambda: prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
