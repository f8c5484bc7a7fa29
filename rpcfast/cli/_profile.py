"""`rpcfast profile`: prints and saves the result of `monitor.profile`."""

import argparse
import os
import signal
from pathlib import Path

from rich.console import Console

from rpcfast import monitor
from rpcfast.cli._arguments import Exit


def main(arguments: argparse.Namespace) -> int:
    output = Path(arguments.output)
    # Checked first, so that a long recording is not lost to a mistyped folder.
    writable = output if output.exists() else output.parent
    if output.is_dir() or not output.parent.is_dir() or not os.access(writable, os.W_OK):
        raise ValueError(f"Cannot write the trace to {arguments.output!r}.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers are told
    notes = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    with notes.status(f"Profiling for {arguments.seconds:g} s"):
        profile = monitor.profile(arguments.join, arguments.seconds, timeout=arguments.timeout)
        profile.export_chrome_trace(output)
    print(profile.key_averages(group_by_node=True).table(sort_by="cpu_time_total"), flush=True)
    for name, error in profile.missing.items():
        notes.print(f"The profile lacks {name}: {error}", style="yellow")
    notes.print(f"Wrote {output}")
    return Exit.OK
