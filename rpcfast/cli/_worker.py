"""`rpcfast worker`: serves in an elastic group until it is told to stop, alone or with children."""

import argparse
import contextlib
import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from types import FrameType

from rpcfast._cluster.launchers import JobIdentity
from rpcfast._cluster.membership import Cause
from rpcfast._cluster.monitor_client import NoGroup, query_locations
from rpcfast._cluster.rendezvous_location import beside, host_and_port
from rpcfast._code import importer
from rpcfast._config.options import Options
from rpcfast._config.worker_info import check_name
from rpcfast._monitor import inspection
from rpcfast._processes import main_thread, serving, spawn, thread_limits, tuning
from rpcfast._processes.child import Child
from rpcfast._processes.restarts import RestartPolicy
from rpcfast._processes.supervisor import Supervisor
from rpcfast._transport.descriptor_limit import reserve_descriptors
from rpcfast._worker import api, lifecycle
from rpcfast.cli._arguments import Exit
from rpcfast.cli._errors import run_command
from rpcfast.errors import CallTimeout

log = logging.getLogger("rpcfast")
_SIGNAL_SECONDS = 0.2
_LOOK_SECONDS = 1


class _Stopped(Exception):
    """A signal came before the worker had joined."""


class _StartedWithEnv(Exception):
    """The URL's port is the MASTER_PORT of a group, whose rendezvous port is beside it."""


def main(arguments: argparse.Namespace) -> int:
    _log_to_stderr()
    if "" not in sys.path and os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # as `python -m rpcfast` does
    options = Options(init_method=arguments.join, init_timeout=arguments.timeout)
    options.init_timeout = options.init_timeout or 0
    if arguments.n or arguments.restarts is not None:
        workers = _Children(arguments.n or 1, arguments.name, options, arguments.restarts or 0)
        return workers.run()
    signals: list[int] = []

    def on_signal(number: int, _frame: FrameType | None) -> None:
        signals.append(number)
        if len(signals) == 2:
            raise SystemExit(128 + number)

    def announce(name: str, rank: int) -> None:
        print(f"{name} is serving as rank {rank} of {arguments.join}", flush=True)

    signal.signal(signal.SIGTERM, on_signal)
    signal.signal(signal.SIGINT, on_signal)
    return _serve(arguments.name, options, signals, announce)


def _log_to_stderr() -> None:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")


class _Children:
    """The main thread only waits and takes signals. All else runs on the supervisor's thread."""

    def __init__(self, count: int, name: str | None, options: Options, restarts: int) -> None:
        self._names = (
            [name and f"{name}-{index}" for index in range(count)] if count > 1 else [name]
        )
        for each in self._names if name is not None else ():
            check_name(each)
        self._options, self._policy = options, RestartPolicy(restarts)
        self._children: dict[int, Child] = {}  # the latest of each index that runs, or will again
        self._serving: dict[int, Child] = {}  # the latest of each index that has served
        self._code, self._stopping = int(Exit.OK), False
        self._done = threading.Event()
        reserve_descriptors(count)
        self._supervisor = Supervisor()

    def run(self) -> int:
        signal.signal(signal.SIGTERM, self._on_signal)
        signal.signal(signal.SIGINT, self._on_signal)
        with contextlib.closing(self._supervisor):
            self._supervisor.after(0, self._start, *range(len(self._names)))
            while not self._done.wait(tuning.POLL_SECONDS):
                pass
        return self._code

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        if self._stopping:
            raise SystemExit(128 + number)
        self._stopping = True
        self._supervisor.after(0, self._stop)

    def _stop(self) -> None:
        self._stopping = True
        for child in self._children.values():
            child.send_signal(signal.SIGTERM)
        self._end_if_done()

    def _start(self, *indices: int) -> None:
        for index in () if self._stopping else indices:
            try:
                child = spawn.python_child(
                    _serve_as_child,
                    (self._names[index], self._options),
                    rank=-1,
                    index=index,
                    on_exit=partial(self._exited, index),
                    parent=None,
                    env=thread_limits.environment_for(len(self._names)),
                    on_report=partial(self._take_report, index),
                )
                child.name = self._names[index] or f"number {index}"
                self._children[index] = self._supervisor.start(child)
            except OSError as error:
                log.error("Cannot start a worker: %s", error)
                self._give_up(index, Exit.FAILED)
                return

    def _take_report(self, index: int, child: Child, text: str) -> None:
        """This process is no member, so only the other children can say that one has frozen."""
        event, uid, *name = text.split()
        if event == "joined":
            child.uid = int(uid)
            self._joined(index, child, *name)
        for each in self._children.values() if event == "lost" else ():
            if each.uid == int(uid):
                each.kill()

    def _joined(self, index: int, child: Child, name: str) -> None:
        is_first = index not in self._serving
        self._serving[index], self._names[index], child.name = child, name, name
        if not is_first:
            print(f"{name} is serving again", flush=True)
        elif len(self._serving) == len(self._names):
            names, verb = ", ".join(map(str, self._names)), "are" if len(self._names) > 1 else "is"
            print(f"{names} {verb} serving in {self._options.init_method}", flush=True)

    def _exited(self, index: int, child: Child) -> None:
        status, policy = child.status or 0, self._policy
        # What keeps a worker out at its first start is in its settings, and would do so again.
        is_refused = index not in self._serving and status in (
            Exit.USAGE,
            Exit.NO_GROUP,
            Exit.REFUSED,
        )
        if not status or (self._stopping and status == -signal.SIGTERM):
            del self._children[index]
        elif status == -serving.REPLACE_SIGNAL:
            self._start(index)
        elif is_refused or self._stopping:
            self._give_up(index, status)
        elif (delay := policy.after_exit(index, self._serving.get(index) is child)) is None:
            log.warning("Worker %s %s.", child, child.describe_exit())
            self._give_up(index, status)
        else:
            count = f"{policy.restarts[index]} of {policy.limit}"
            log.warning("Worker %s %s. Restart %s follows.", child, child.describe_exit(), count)
            self._supervisor.after(delay, self._start, index)
        self._end_if_done()

    def _give_up(self, index: int, status: int) -> None:
        self._children.pop(index, None)
        self._code = self._code or (status if status > 0 else 128 - status)
        if index not in self._serving:  # they can never all serve
            self._stop()
        self._end_if_done()

    def _end_if_done(self) -> None:
        if all(self._stopping and child.exited.is_set() for child in self._children.values()):
            self._done.set()


def _serve_as_child(name: str | None, options: Options) -> None:
    """Only its parent counts signals, since systemd and Ctrl-C signal parent and child alike."""
    _log_to_stderr()
    serving.mark_supervised()
    signals: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    serve = partial(_serve, name, options, signals, _report_to_parent)
    sys.exit(run_command("worker", serve))


def _report_to_parent(name: str, _rank: int) -> None:
    group = lifecycle.current_worker().group

    def departed(uid: int, cause: Cause) -> None:
        if cause is Cause.SUSPECTED:
            spawn.report(f"lost {uid}")

    group.departure_listeners.append(departed)
    spawn.report(f"joined {group.membership.own} {name}")


def _serve(
    name: str | None, options: Options, signals: list[int], announce: Callable[[str, int], None]
) -> int:
    try:
        _join(name, options, signals)
    except _Stopped:
        return Exit.OK
    own = api.get_worker_info()
    announce(own.name, own.id)
    stay = partial(_stay, own.name, signals)
    code = main_thread.keep_free(stay) if serving.is_supervised() else stay()
    serving.wait_for_user_code(patient=code == Exit.OK, code=code)
    return code


def _stay(name: str, signals: list[int]) -> Exit:
    """Until a signal comes or the group expels this worker, which has closed on return."""
    expelled = lifecycle.current_worker().group.shutdown.finished
    while not signals:
        with contextlib.suppress(CallTimeout):
            expelled.wait(_SIGNAL_SECONDS)
            lifecycle.shutdown(graceful=False)
            print(f"rpcfast worker: The group has declared {name!r} lost.", file=sys.stderr)
            return Exit.NO_GROUP
    print(f"{name} is finishing its calls", flush=True)
    lifecycle.shutdown()
    return Exit.OK


def _join(name: str | None, options: Options, signals: list[int]) -> None:
    """`tcp://HOST:MASTER_PORT` also joins a group that has begun, or will begin, with env://."""
    next_look, report_at = 0.0, time.monotonic() + tuning.START_REPORT_SECONDS

    def check() -> None:
        nonlocal next_look, report_at
        if signals:
            raise _Stopped
        if time.monotonic() > report_at and not spawn.own_index():  # one speaks for all
            report_at = math.inf
            log.warning("Waiting for the group at %s.", options.init_method)
        if options.init_method.startswith("tcp:") and time.monotonic() > next_look:
            location = beside(options, *host_and_port(options.init_method), JobIdentity())
            with contextlib.suppress(NoGroup):
                query_locations([location], inspection.world_size, secret=None, timeout=15)
                raise _StartedWithEnv
            next_look = time.monotonic() + _LOOK_SECONDS

    importer.serve_only()
    try:
        check()
        lifecycle.start_worker(name, None, None, options, check)
    except _StartedWithEnv:
        host, port = host_and_port(options.init_method)
        os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
        options.init_method = "env://"
        lifecycle.start_worker(name, None, None, options, check)
