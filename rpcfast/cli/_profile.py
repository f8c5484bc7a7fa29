"""`rpcfast profile`: prints and saves the result of `monitor.profile`."""

import argparse
import os
import signal
from pathlib import Path

from rich.console import Console

from rpcfast import monitor
from rpcfast.cli._arguments import Exit
from rpcfast.profiler._output import printable


def _writable(name: str, what: str) -> Path:
    path = Path(name)
    checked = path if path.exists() else path.parent
    if path.is_dir() or not path.parent.is_dir() or not os.access(checked, os.W_OK):
        raise ValueError(f"Cannot write the {what} to {name!r}.")
    return path


def main(arguments: argparse.Namespace) -> int:
    # Checked first, so that a long recording is not lost to a mistyped folder.
    output = _writable(arguments.output, "trace")
    stacks = None if arguments.stacks is None else _writable(arguments.stacks, "stacks")
    if stacks and stacks.resolve() == output.resolve() and not stacks.is_char_device():
        raise ValueError(f"The trace and the stacks cannot both go to {arguments.output!r}.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers are told
    notes = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    with notes.status(f"Profiling for {arguments.seconds:g} s"):
        profile = monitor.profile(
            arguments.join, arguments.seconds, timeout=arguments.timeout, sample_stacks=bool(stacks)
        )
        profile.export_chrome_trace(output)
        if stacks:
            profile.export_stacks(stacks)
    print(profile.key_averages(group_by_node=True).table(sort_by="cpu_time_total"), flush=True)
    for name, error in profile.missing.items():
        notes.print(printable(f"The profile lacks {name}: {error}"), style="yellow")
    notes.print(printable(f"Wrote {output}" + (f" and {stacks}" if stacks else "")))
    return Exit.OK
