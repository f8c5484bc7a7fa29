"""The `rpcfast` command, which picks the subcommand."""

import importlib
import io
import sys
from collections.abc import Sequence

from rpcfast.cli._arguments import Exit, make_parser
from rpcfast.cli._errors import run_command

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    parser = make_parser()
    arguments = parser.parse_args(argv)
    if arguments.command is None:
        parser.print_help(sys.stderr)
        return Exit.USAGE
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the locale
    # Imported on need: a worker has no use for rich.
    name = f"rpcfast.cli._{arguments.command}"
    return run_command(arguments.command, lambda: importlib.import_module(name).main(arguments))
