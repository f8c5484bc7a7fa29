"""Turns the errors of a subcommand into a line and an exit code."""

import os
import signal
import sys
from collections.abc import Callable

from rpcfast.cli._arguments import Exit
from rpcfast.errors import NoGroup, RpcError, StartupError
from rpcfast.profiler._output import printable


def run_command(name: str, command: Callable[[], int]) -> int:
    try:
        code = command()
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return 128 + signal.SIGPIPE
    except (RpcError, ValueError, OSError, ModuleNotFoundError) as error:
        text = "\n".join(map(printable, str(error).split("\n")))
        print(f"rpcfast {name}: {text}", file=sys.stderr)
        return _code_for(error)
    return code


def _code_for(error: Exception) -> Exit:
    if isinstance(error, ValueError):
        return Exit.USAGE
    if isinstance(error, RpcError) and isinstance(error, NoGroup | TimeoutError | ConnectionError):
        return Exit.NO_GROUP
    return Exit.REFUSED if isinstance(error, StartupError) else Exit.FAILED
