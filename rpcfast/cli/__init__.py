"""The `rpcfast` command: picks the subcommand, and turns errors into a line and an exit code."""

import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence

from rpcfast.cli._arguments import Exit, make_parser
from rpcfast.errors import NoGroup, RpcError, StartupError
from rpcfast.profiler._output import printable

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
    try:
        # Imported on need: a worker has no use for rich.
        code = importlib.import_module(f"rpcfast.cli._{arguments.command}").main(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return 128 + signal.SIGPIPE
    except (RpcError, ValueError, OSError, ModuleNotFoundError) as error:
        text = "\n".join(map(printable, str(error).split("\n")))
        print(f"rpcfast {arguments.command}: {text}", file=sys.stderr)
        return _code_for(error)
    return code


def _code_for(error: Exception) -> Exit:
    if isinstance(error, ValueError):
        return Exit.USAGE
    if isinstance(error, RpcError) and isinstance(error, NoGroup | TimeoutError | ConnectionError):
        return Exit.NO_GROUP
    return Exit.REFUSED if isinstance(error, StartupError) else Exit.FAILED
