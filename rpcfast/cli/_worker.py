"""`rpcfast worker`: serves in an elastic group until it is told to stop."""

import argparse
import contextlib
import logging
import os
import signal
import sys
import time
from types import FrameType

from rpcfast._cluster.launchers import Job
from rpcfast._cluster.monitor_client import NoGroup, query_locations
from rpcfast._cluster.rendezvous_location import beside, host_and_port
from rpcfast._config.options import Options
from rpcfast._monitor import inspection
from rpcfast._worker import api, lifecycle
from rpcfast.cli._arguments import Exit
from rpcfast.errors import CallTimeout, WorkerLost

_SIGNAL_SECONDS = 0.2
_LOOK_SECONDS = 1


class _Stopped(Exception):
    """A signal came before the worker had joined."""


class _StartedWithEnv(Exception):
    """The URL's port is the MASTER_PORT of a group, whose rendezvous port is beside it."""


def main(arguments: argparse.Namespace) -> int:
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    if "" not in sys.path and os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # as `python -m rpcfast` does
    options = Options(init_method=arguments.join, init_timeout=arguments.timeout)
    signals: list[int] = []

    def on_signal(number: int, _frame: FrameType | None) -> None:
        signals.append(number)
        if len(signals) == 2:
            raise SystemExit(128 + number)

    signal.signal(signal.SIGTERM, on_signal)
    signal.signal(signal.SIGINT, on_signal)
    try:
        _join(arguments.name, options, signals)
    except _Stopped:
        return Exit.OK
    own, expelled = api.get_worker_info(), lifecycle.current_worker().group.shutdown.finished
    print(f"{own.name} is serving as rank {own.id} of {arguments.join}", flush=True)
    while not signals:
        with contextlib.suppress(CallTimeout):
            expelled.wait(_SIGNAL_SECONDS)
            raise WorkerLost(f"The group has declared {own.name!r} lost.")
    print(f"{own.name} is finishing its calls", flush=True)
    lifecycle.shutdown()
    return Exit.OK


def _join(name: str | None, options: Options, signals: list[int]) -> None:
    """`tcp://HOST:MASTER_PORT` also joins a group that has begun, or will begin, with env://."""
    next_look = 0.0

    def check() -> None:
        nonlocal next_look
        if signals:
            raise _Stopped
        if options.init_method.startswith("tcp:") and time.monotonic() > next_look:
            location = beside(options, *host_and_port(options.init_method), Job())
            with contextlib.suppress(NoGroup):
                query_locations([location], inspection.world_size, secret=None, timeout=15)
                raise _StartedWithEnv
            next_look = time.monotonic() + _LOOK_SECONDS

    try:
        check()
        lifecycle.start_worker(name, None, None, options, check)
    except _StartedWithEnv:
        host, port = host_and_port(options.init_method)
        os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
        options.init_method = "env://"
        lifecycle.start_worker(name, None, None, options, check)
