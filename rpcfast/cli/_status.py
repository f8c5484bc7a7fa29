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
from rpcfast._monitor import py_spy
from rpcfast.cli._arguments import Exit
from rpcfast.errors import CallTimeout, WorkerLost
from rpcfast.profiler._output import printable

_PAUSE_SECONDS = 0.5
_COLOURS = {"running": "green", "in shutdown": "cyan", "not answering": "yellow", "lost": "red"}
_RARE = {
    "streams": "streams",
    "interrupted": "calls_interrupted",
    "batches": "batches",
    "reconnections": "reconnections",
}


def main(arguments: argparse.Namespace) -> int:
    # A file or a pipe has no width to fit.
    console = Console(width=None if sys.stdout.isatty() else 1000)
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
        except (
            CallTimeout,
            WorkerLost,
        ) as error:  # another member may take over the rendezvous port
            print(printable(f"rpcfast status: {error}"), file=sys.stderr)


def _table(headers: list[str], rows: list[list[Any]]) -> list[RenderableType]:
    """A header that starts with ">" is of figures. With no rows there is no table."""
    columns = [
        Column(each.lstrip(">"), justify="right" if each[0] == ">" else "left", overflow="fold")
        for each in headers
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else _text(cell) for cell in row))
    return [table, ""] if rows else []


def _text(value: object, style: str = "") -> Text:
    """Names are the program's, and must be neither markup nor a terminal's codes."""
    return Text(printable(str(value)), style)


def _draw(report: dict[str, Any]) -> RenderableType:
    workers, size = report["workers"], report["world_size"]
    kind = f"A group of {size}" if size else "An elastic group"
    answering = sum(worker["reason"] is None for worker in workers)
    heading = Text(f"{kind}, with {answering} answering, at {time.strftime('%X')}", "bold")
    advice = [
        _text(f"{each['name']} is not answering. {py_spy.advice_for(each['host'], each['pid'])}")
        for each in workers
        if each["state"] == "not answering"
    ]
    return Group(
        heading,
        "",
        *_traffic(workers),
        *_processes(workers),
        *_rrefs(workers),
        *_services(report["services"]),
        *(_longest(report["longest_calls"]) or ["No calls are in flight.", ""]),
        *_queues(report["queues"]),
        *(line for cycle in report["deadlocks"] for line in _deadlock(cycle)),
        *advice,
    )


def _size(count: float) -> str:
    return filesize.decimal(int(count)).replace("bytes", "B")


def _traffic(workers: list[dict[str, Any]]) -> list[RenderableType]:
    rare = {title: key for title, key in _RARE.items() if any(each[key] for each in workers)}
    figures = ["in", "out", "calls/s", "served", "errors", "sent", "received", *rare]

    def moved(worker: dict[str, Any], key: str) -> Text:
        rate = worker[f"{key}_per_second"]
        return Text(_size(worker[key]) + (f"\n{_size(rate)}/s" if rate and rate >= 10_000 else ""))

    rows = []
    for worker in workers:
        row = [worker["name"], Text(worker["state"], _COLOURS[worker["state"]])]
        if worker["reason"] is None:
            counts = "calls_in", "calls_out", "calls_per_second", "calls_served", "errors"
            row += ["-" if worker[key] is None else f"{worker[key]:,.0f}" for key in counts]
            row += [moved(worker, "bytes_sent"), moved(worker, "bytes_received")]
            row += [f"{worker[key]:,}" for key in rare.values()]
        rows.append(row + ["-"] * (2 + len(figures) - len(row)))
    return _table(["worker", "state", *(f">{title}" for title in figures)], rows)


def _processes(workers: list[dict[str, Any]]) -> list[RenderableType]:
    rows = [
        [
            *(worker[key] for key in ("name", "rank", "host", "pid")),
            "-" if worker["cpu_percent"] is None else f"{worker['cpu_percent']:.0f}%",
            "-" if worker["rss_bytes"] is None else _size(worker["rss_bytes"]),
            worker["main_thread"] or _text(worker["reason"] or "", "dim"),
        ]
        for worker in workers
    ]
    return _table(["worker", "rank", "host", "pid", ">CPU", ">memory", "main thread"], rows)


def _rrefs(workers: list[dict[str, Any]]) -> list[RenderableType]:
    rows = []
    for worker in workers:
        if worker["owned_rrefs"] or worker["held_rrefs"]:
            size = _size(worker["owned_rref_bytes"])
            size = size if worker["owned_rref_bytes_complete"] else f"over {size}"
            makers = Text("\n").join(
                _text(f"{each['function']} ({each['count']:,}, {_size(each['bytes'])})")
                for each in worker["largest_rrefs"]
            )
            counts = (f"{worker[key]:,}" for key in ("held_rrefs", "owned_rrefs"))
            rows.append([worker["name"], *counts, size, makers])
    return _table(["RRefs on", ">held", ">owned", ">owned bytes", "made by"], rows)


def _services(services: list[dict[str, Any]]) -> list[RenderableType]:
    """A row for each replica, or one for a service that has none."""
    figures, rows = ["queued", "running", "served", "refused"], []
    for service in services:
        for replica in service["replicas"] or [service]:
            state = service["state"] if replica["state"] == "running" else replica["state"]
            restarts = "{restarts} of {max_restarts}".format_map(service)
            counts = ("-" if replica.get(key) is None else f"{replica[key]:,}" for key in figures)
            rows.append([service["name"], replica["owner"] or "-", state, restarts, *counts])
    return _table(["service", "owner", "state", ">restarts", *(f">{it}" for it in figures)], rows)


def _behind(call: dict[str, Any]) -> str:
    behind = call["behind"]
    if behind is None or behind["function"] is None:
        return behind["reason"] if behind else ""
    return f"{behind['reason']}: {behind['function']} from {behind['caller']}"


def _longest(calls: list[dict[str, Any]]) -> list[RenderableType]:
    rows = [
        [*(call[key] for key in ("function", "caller", "callee", "stage")), _age(call)]
        for call in calls
    ]
    return _table(["longest calls", "caller", "callee", "stage", ">for"], rows)


def _queues(queues: list[dict[str, Any]]) -> list[RenderableType]:
    rows = [
        [each["function"], each["callee"], f"{each['count']:,}", _age(each), _behind(each)]
        for each in queues
    ]
    return _table(["first in queue", "on", ">calls", ">for", "behind"], rows)


def _age(call: dict[str, Any]) -> str:
    return f"{call['seconds']:.1f} s"


def _deadlock(cycle: list[dict[str, Any]]) -> list[RenderableType]:
    lines: list[RenderableType] = [Text("Deadlock: these calls wait for each other.", "bold red")]
    for call, awaited in zip(cycle, [*cycle[1:], cycle[0]], strict=True):
        wait = f"waits for its call of {awaited['function']} on {awaited['callee']}"
        if call["behind"]:
            wait = f"waits behind {_behind(call)}"
        lines.append(
            _text(f"  {call['function']} on {call['callee']}, from {call['caller']}, {wait}")
        )
    return [*lines, ""]
