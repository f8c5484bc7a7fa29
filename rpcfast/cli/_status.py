"""`rpcfast status`: draws the report of `monitor.status`."""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from typing import Any

from rich import box, filesize
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from rpcfast import monitor
from rpcfast.cli._arguments import Exit
from rpcfast.errors import CallTimeout, WorkerLost

_PAUSE_SECONDS = 0.5
_COLOURS = {"running": "green", "in shutdown": "cyan", "not answering": "yellow", "lost": "red"}
_FIGURES = ("in", "out", "calls/s", "served", "errors", "sent", "received", "RRefs\nown/held")


def main(arguments: argparse.Namespace) -> int:
    # A file or a pipe has no width to fit.
    console = Console(markup=False, emoji=False, width=None if sys.stdout.isatty() else 1000)
    if arguments.watch and console.is_terminal and not arguments.json:
        with Live(console=console, auto_refresh=False) as live:
            for report in _reports(arguments):
                live.update(_draw(report), refresh=True)
    else:
        for report in _reports(arguments):
            if arguments.json:
                print(json.dumps(report), flush=True)
            else:
                console.print(_draw(report))
    return Exit.OK


def _reports(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    yield monitor.status(arguments.join, timeout=arguments.timeout)
    while arguments.watch:
        time.sleep(_PAUSE_SECONDS)
        try:
            yield monitor.status(arguments.join, timeout=arguments.timeout)
        except (CallTimeout, WorkerLost) as error:  # another member may take the door over
            print(f"rpcfast status: {error}", file=sys.stderr)


def _table(*headers: str) -> Table:
    columns = [
        Column(header, justify="right" if header in _FIGURES else "left", overflow="fold")
        for header in headers
    ]
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, padding=0)


def _draw(report: dict[str, Any]) -> RenderableType:
    workers, size = report["workers"], report["world_size"]
    kind = f"A group of {size}" if size else "An elastic group"
    answering = sum(worker["reason"] is None for worker in workers)
    counts, places = _table("worker", "state", *_FIGURES), _table("worker", "rank", "host", "pid")
    places.add_column("main thread", overflow="fold")
    for worker in workers:
        state = Text(worker["state"], _COLOURS[worker["state"]])
        counts.add_row(worker["name"], state, *_figures(worker))
        doing = worker["main_thread"] or Text(worker["reason"] or "", "dim")
        places.add_row(
            worker["name"], str(worker["rank"]), worker["host"], str(worker["pid"]), doing
        )
    calls = _table("longest calls", "caller", "callee", "stage", "for")
    for call in report["longest_calls"]:
        names = (call[key] for key in ("function", "caller", "callee", "stage"))
        calls.add_row(*names, f"{call['seconds']:.1f} s")
    heading = Text(f"{kind}, with {answering} answering, at {time.strftime('%X')}", "bold")
    last = calls if report["longest_calls"] else "No calls are in flight."
    return Group(heading, "", counts, "", places, "", last, "")


def _figures(worker: dict[str, Any]) -> list[str]:
    if worker["reason"] is not None:
        return ["-"] * len(_FIGURES)

    def traffic(key: str) -> str:
        total, rate = worker[key], worker[f"{key}_per_second"]
        moving = f"\n{filesize.decimal(int(rate))}/s" if rate and rate >= 10_000 else ""
        return filesize.decimal(total).replace("bytes", "B") + moving

    rate = worker["calls_per_second"]
    return [
        f"{worker['calls_in']:,}",
        f"{worker['calls_out']:,}",
        "-" if rate is None else f"{rate:,.0f}",
        f"{worker['calls_served']:,}",
        f"{worker['errors']:,}",
        traffic("bytes_sent"),
        traffic("bytes_received"),
        f"{worker['owned_rrefs']}/{worker['held_rrefs']}",
    ]
