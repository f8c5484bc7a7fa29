"""`rpcfast run`: starts local workers, relays their output, and leaves no process behind."""

import argparse
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from functools import partial
from types import FrameType
from typing import TextIO

from rich.console import Console

from rpcfast._cluster import launchers
from rpcfast._cluster.rendezvous_location import port_beside
from rpcfast._cluster.run_state import RunState
from rpcfast._processes import tuning
from rpcfast._processes.child import Child
from rpcfast._processes.output import Lines
from rpcfast._processes.restarts import RestartPolicy
from rpcfast._processes.supervisor import Supervisor
from rpcfast._transport.descriptor_limit import reserve_descriptors

_STOP_SECONDS = 3  # between asking the workers to stop and killing them
_CAUSE_SECONDS = 2  # a worker that failed because it lost another may end before that one
_EXIT_SECONDS = 30  # and one that has left the group may take its time to exit
_START_SECONDS = 10  # we cannot see a rank join, so one that fails sooner has failed at its start
_COLOURS = ("cyan", "magenta", "green", "yellow", "blue", "red")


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
    with contextlib.closing(_Ranks(command, group, arguments.n, arguments.restarts)) as ranks:
        ranks.say(f"{arguments.n} workers at tcp://127.0.0.1:{port}")
        return ranks.run()


def free_port() -> int:
    """A MASTER_PORT that is free for torch, and has the port beside it free for us."""
    for _ in range(100):
        with socket.create_server(("127.0.0.1", 0)) as probe, contextlib.suppress(OSError):
            port: int = probe.getsockname()[1]
            socket.create_server(("127.0.0.1", port_beside(port))).close()
            return port
    raise OSError("Found no free port. Pass --port.")


class _Ranks:
    """Each leads a session, so that a signal to it reaches whatever it started.

    The main thread only waits and takes signals. All else runs on the supervisor's thread.
    """

    def __init__(
        self, command: list[str], variables: dict[str, object], size: int, restarts: int
    ) -> None:
        self._command, self._size, self._policy = command, size, RestartPolicy(restarts)
        self._state = RunState(size, restarts)
        self._variables = {**variables, **self._state.variables}
        self._unfinished = set(range(size))  # they run, or will
        self._running: dict[Child, float] = {}  # since when
        self._bystanders: list[Child] = []  # they failed after another had gone
        self._code: int | None = None  # set once the job is being stopped
        self._error: OSError | None = None
        self._done = threading.Event()
        self._notes = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._supervisor = Supervisor()

    def run(self) -> int:
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._on_signal)
        for rank in range(self._size):
            self._supervisor.after(0, self._start, rank)
        while not self._done.wait(tuning.POLL_SECONDS):
            pass
        if self._error:
            raise self._error
        return self._code or 0

    def close(self) -> None:
        self._supervisor.close()
        self._state.close()

    def say(self, text: str) -> None:
        with self._notes.capture() as note:
            self._notes.print(f"rpcfast run: {text}", style="bold")
        self._write(sys.stderr, b"", [note.get().encode()])

    def _write(self, target: TextIO, label: bytes, lines: list[bytes]) -> None:
        try:
            for line in lines:
                target.buffer.write(label + line + b"\n" * (not line.endswith((b"\n", b"\r"))))
            target.buffer.flush()
        except OSError as error:
            self._abort(error)

    def _labelled(self, target: TextIO, rank: int) -> Lines:
        console = Console(file=target, markup=False, highlight=False)
        with console.capture() as label:
            console.print(f"[rank {rank}]", style=_COLOURS[rank % len(_COLOURS)], end=" ")
        return Lines(partial(self._write, target, label.get().encode()))

    def _start(self, rank: int) -> None:
        if self._code is not None:
            return
        restarts = self._policy.restarts[rank]
        own = {"RANK": rank, "LOCAL_RANK": rank, "RPCFAST_RESTART_COUNT": restarts}
        settings = {name: str(value) for name, value in (self._variables | own).items()}
        child = Child(
            self._command,
            rank,
            self._exited,
            env={"PYTHONUNBUFFERED": "1", **os.environ, **settings},
            stdin=None if rank == 0 else subprocess.DEVNULL,
            stdout=self._labelled(sys.stdout, rank),
            stderr=self._labelled(sys.stderr, rank),
            descriptors=[self._state.descriptor],
            own_session=True,
        )
        self._state.mark_started(rank)
        try:
            self._running[self._supervisor.start(child)] = time.monotonic()
        except OSError as error:
            self._abort(error)

    def _exited(self, child: Child) -> None:
        had_started = time.monotonic() > self._running.pop(child) + _START_SECONDS
        failed = child.status and self._code is None
        if failed and self._plan_restart(child, had_started):
            return
        self._unfinished.remove(child.rank)
        self._state.mark_ended(child.rank)
        if failed and self._state.missed_a_member(child.rank):
            self._bystanders.append(child)
        elif failed:
            self._fail(child)
        if self._bystanders and not self._unfinished:
            self._fail(self._bystanders[0])
        elif self._bystanders:
            is_exiting = any(self._state.left_first(each.rank) for each in self._running)
            patience = _EXIT_SECONDS if is_exiting else _CAUSE_SECONDS
            self._supervisor.after(patience, self._fail, self._bystanders[0])
        self._end_if_done()

    def _plan_restart(self, child: Child, had_started: bool) -> bool:
        rank, policy = child.rank, self._policy
        if self._size > 1 and self._unfinished == {rank}:  # it would find no group
            return False
        if (delay := policy.after_exit(rank, had_started)) is None:
            return False
        count = f"{policy.restarts[rank]} of {policy.limit}"
        when = f" in {delay:g} s" if delay else ""
        self.say(f"rank {rank} {child.describe_exit()}; restart {count}{when}")
        self._supervisor.after(delay, self._start, rank)
        return True

    def _fail(self, child: Child) -> None:
        assert child.status
        if self._code is None:
            sequel = "; stopping the others" if self._running else ""
            self.say(f"rank {child.rank} {child.describe_exit()}{sequel}")
            self._stop(child.status if child.status > 0 else 128 - child.status, signal.SIGTERM)

    def _abort(self, error: OSError) -> None:
        self._error = self._error or error
        self._stop(1, signal.SIGKILL)

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        if self._code is None:
            self._stop(128 + number, number)
        else:
            self._signal_all(signal.SIGKILL)

    def _stop(self, code: int, number: int) -> None:
        self._code = code
        self._signal_all(number)
        self._supervisor.after(_STOP_SECONDS, self._signal_all, signal.SIGKILL)
        self._supervisor.after(0, self._end_if_done)

    def _signal_all(self, number: int) -> None:
        for child in list(self._running):
            child.send_signal(number)

    def _end_if_done(self) -> None:
        if not self._running and (self._code is not None or not self._unfinished):
            self._done.set()
