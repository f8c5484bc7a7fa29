"""`rpcfast stacks`: prints the result of `monitor.stacks`."""

import argparse

from rpcfast import monitor
from rpcfast.cli._arguments import Exit
from rpcfast.profiler._output import printable


def main(arguments: argparse.Namespace) -> int:
    texts = monitor.stacks(arguments.join, timeout=arguments.timeout, library_frames=arguments.all)
    print("\n".join(f"== {printable(name)} ==\n{text}" for name, text in texts.items()), end="")
    return Exit.OK
