"""The command's arguments, help and exit codes."""

import argparse
import enum
import math
from collections.abc import Callable
from typing import Any

from rpcfast._config.options import Options


class Exit(enum.IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    NO_GROUP = 3
    REFUSED = 4


_CODES = """\
exit codes:
  0      success
  1      a failure while running
  2      a bad argument or setting
  3      no complete group answers at the address, or it was lost
  4      could not join: a wrong secret, a name in use, another kind of group
  128+N  stopped by signal N"""

_SECRET = """\
The group's secret comes from RPCFAST_SECRET, from the file that
RPCFAST_SECRET_FILE names, or from ~/.config/rpcfast/secret."""

_RUN = """\
Start N copies of a Python script, each with RANK, LOCAL_RANK, WORLD_SIZE,
MASTER_ADDR and MASTER_PORT set, so that init_rpc() needs no arguments.
Each line of output is labelled with its rank. A worker that fails with no
restart left stops the rest, and its exit code becomes this command's."""

_WORKER = """\
Serve calls in an elastic group, and wait for that group for as long as it takes.
On SIGTERM or Ctrl-C each worker finishes its calls and leaves; on a second
signal it leaves at once. With -n or --restarts the workers are supervised
children of this command."""

_STATUS = """\
Show each worker's state, calls, rates, errors, memory and RRefs, the calls that
have run longest, what queued calls wait behind, and any deadlock. Takes no rank,
and is answered while handlers are stuck."""

_STACKS = """\
Show the stack of every thread and waiting coroutine, with the call that it
serves. Equal stacks are shown once. Takes no rank, and is answered while
handlers are stuck."""

_METRICS = """\
Serve every worker's counters at /metrics for Prometheus, or print them once if
there is no --port. Takes no rank. Needs the extra 'prometheus'."""

_PROFILE = """\
Profile every worker of a running group, print the table, and write one trace
for Perfetto or chrome://tracing. Takes no rank."""


def _url(text: str) -> str:
    try:
        return Options(init_method=text if "://" in text else f"tcp://{text.strip()}").init_method
    except ValueError as error:
        problem = str(error).removeprefix("Options.init_method ")
        raise argparse.ArgumentTypeError(problem) from None


def _whole(minimum: int, maximum: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not text.strip().isdecimal() or not minimum <= int(text) <= maximum:
            raise argparse.ArgumentTypeError(
                f"must be a whole number from {minimum} to {maximum}, but is {text!r}"
            )
        return int(text)

    return read


def _host(text: str) -> str:
    host = text.strip().removeprefix("[").removesuffix("]")
    if not host:  # as from a variable that is not set, and a socket would take it for all addresses
        raise argparse.ArgumentTypeError("must not be empty; 0.0.0.0 means every address")
    return host


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e6:
        raise argparse.ArgumentTypeError(f"must be above 0 and at most 1e6, but is {text!r}")
    return seconds


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib import metadata  # slow to import

        try:
            print("rpcfast", metadata.version("rpcfast"))
        except metadata.PackageNotFoundError:
            print("rpcfast (run from a checkout that is not installed)")
        parser.exit()


def make_parser() -> argparse.ArgumentParser:
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        prog="rpcfast",
        description="Start, join and look into groups of rpcfast workers.",
        epilog=_CODES,
        formatter_class=raw,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str, about: str, example: str) -> argparse.ArgumentParser:
        joins = name != "run"
        notes = f"\n\n{_SECRET}\n\n{_CODES}" if joins else ""
        epilog = f"example:\n  rpcfast {name} {example}{notes}"
        made = commands.add_parser(
            name, help=summary, description=about, epilog=epilog, formatter_class=raw
        )
        if joins:
            about_url = "the group: tcp://HOST:PORT, file:///PATH or env://"
            made.add_argument("--join", required=True, type=_url, metavar="URL", help=about_url)
        return made

    run = command("run", "start N local workers", _RUN, "-n 4 train.py --epochs 3")
    run.add_argument("-n", required=True, type=_whole(1, 10_000), help="the number of workers")
    run.add_argument(
        "--port", type=_whole(1, 65535), help="MASTER_PORT (default: as set, or else a free one)"
    )
    run.add_argument(
        "--restarts",
        type=_whole(0, 1_000_000),
        default=0,
        metavar="N",
        help="start each rank that fails again, up to N times, while the others go on (default: 0)",
    )
    run.add_argument("-m", "--module", action="store_true", help="SCRIPT is a module's name")
    run.add_argument(
        "script", metavar="SCRIPT [ARG ...]", nargs=argparse.REMAINDER, help="what each one runs"
    )
    run.usage = "%(prog)s [-h] -n N [--port PORT] [--restarts N] [-m] SCRIPT [ARG ...]"

    worker = command("worker", "serve in an elastic group", _WORKER, "--join tcp://head:29500 -n 8")
    worker.add_argument("-n", type=_whole(1, 10_000), help="the number of workers (default: 1)")
    worker.add_argument(
        "--restarts",
        type=_whole(0, 1_000_000),
        metavar="R",
        help="start each worker that fails or is lost again, up to R times (default: 0)",
    )
    worker.add_argument(
        "--name", help="its name, or NAME-0, NAME-1... for several (default: worker and its rank)"
    )
    worker.add_argument(
        "--timeout",
        type=_seconds,
        metavar="S",
        help="how long to wait for the group (default: RPCFAST_INIT_TIMEOUT, or no limit)",
    )

    status = command("status", "show what a group is doing", _STATUS, "--join tcp://head:29500")
    status.add_argument("--watch", action="store_true", help="keep refreshing until Ctrl-C")
    status.add_argument("--json", action="store_true", help="print JSON, one report a line")

    stacks = command("stacks", "show where each thread is", _STACKS, "--join tcp://head:29500")
    stacks.add_argument("--all", action="store_true", help="show rpcfast's own frames too")

    metrics = command(
        "metrics", "export a group's counters", _METRICS, "--join tcp://head:29500 --port 9464"
    )
    metrics.add_argument("--port", type=_whole(0, 65535), help="where to listen; 0 is a free port")
    metrics.add_argument(
        "--host",
        type=_host,
        default="127.0.0.1",
        help="the address to listen on. Scrapes need no secret (default: 127.0.0.1)",
    )

    profile = command(
        "profile",
        "profile a running group",
        _PROFILE,
        "--join tcp://head:29500 --seconds 10 -o trace.json",
    )
    profile.add_argument(
        "--seconds", type=_seconds, default=5, metavar="S", help="how long to record (default: 5)"
    )
    profile.add_argument(
        "-o",
        "--output",
        default="trace.json",
        metavar="FILE",
        help="the trace, gzipped if it ends in .gz (default: trace.json)",
    )
    profile.add_argument(
        "--stacks",
        metavar="FILE",
        help="also sample Python stacks, and write them for a flame graph",
    )
    for each, default in (status, 2), (stacks, 2), (metrics, 2), (profile, 5):
        about = f"how long to wait for a worker's answer (default: {default})"
        each.add_argument("--timeout", type=_seconds, default=default, metavar="S", help=about)
    return parser
