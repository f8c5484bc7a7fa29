"""LocalCluster: serving processes on this machine, which never outlive their parent."""

import ast
import copy
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import TracebackType
from typing import Any

from rpcfast._config.options import Options
from rpcfast._config.worker_info import WorkerInfo
from rpcfast._serialize import definitions
from rpcfast._transport.socket_folder import sweep
from rpcfast._worker import api, lifecycle
from rpcfast._worker.parent_watch import die_with
from rpcfast.errors import RpcError, StartupError

log = logging.getLogger("rpcfast")
_EXIT_SECONDS = 2
_importing_main = False

# The path comes first, so that the child finds the same rpcfast as its parent.
_BOOT = """
import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
from rpcfast._worker.local_cluster import _serve
_serve(*pickle.load(sys.stdin.buffer))
"""


class LocalCluster:
    """Starts `n` serving processes, and joins them as rank 0 for the length of a `with` block.

    A script that guards its start with `if __name__ == "__main__":` is imported by each process,
    so its functions keep state in that process's globals. Otherwise they are sent by value.
    """

    def __init__(self, n: int, options: Options | None = None) -> None:
        if not isinstance(n, int) or isinstance(n, bool):
            raise TypeError(f"n must be an int, not {n!r}")
        if n < 0:
            raise ValueError(f"n must not be negative, but is {n}")
        if options is not None and not isinstance(options, Options):
            raise TypeError(f"options must be an rpcfast.Options, not {options!r}")
        self._n, self._options = n, options
        self._children: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> list[WorkerInfo]:
        if _importing_main:
            raise RpcError('Start a LocalCluster under `if __name__ == "__main__":`.')
        if self._children:
            raise RpcError("This LocalCluster is running already.")
        options = Options() if self._options is None else copy.copy(self._options)
        options.secret = options.secret or os.urandom(32).hex()
        try:
            # Bound but not listening, this reserves the port and still lets the door have it.
            with socket.socket() as reservation:
                reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                reservation.bind(("127.0.0.1", 0))
                if options.init_method == "env://":
                    options.init_method = f"tcp://127.0.0.1:{reservation.getsockname()[1]}"
                if sys.platform != "linux":
                    reservation.close()
                self._start_children(options)
                lifecycle.start_worker(None, 0, self._n + 1, options, self._check_children)
        except BaseException:
            self._end_children(0)
            raise
        self._pid = os.getpid()
        return [api.get_worker_info(rank) for rank in range(1, self._n + 1)]

    def _start_children(self, options: Options) -> None:
        main = _importable_main()
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        for _ in range(self._n):
            command = [sys.executable, *flags, "-c", _BOOT]
            self._children.append(subprocess.Popen(command, stdin=subprocess.PIPE))
        for rank, child in enumerate(self._children, 1):
            assert child.stdin is not None
            pickle.dump([os.path.abspath(folder) for folder in sys.path], child.stdin)
            pickle.dump((os.getpid(), main, rank, self._n + 1, options), child.stdin)
            child.stdin.close()

    def _check_children(self) -> None:
        for rank, child in enumerate(self._children, 1):
            if child.poll() is not None:
                raise StartupError(
                    f"The process for rank {rank} ended with status {child.returncode} before it "
                    "joined. Its error is printed above."
                )

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if os.getpid() != self._pid:
            return
        patience = 0.2
        try:
            lifecycle.shutdown(graceful=error is None)
            patience = _EXIT_SECONDS if error is None else patience
        finally:
            self._end_children(patience)
            sweep()

    def _end_children(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        try:
            for child in self._children:
                child.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            log.debug("Killing the workers that have not ended")
        finally:
            while self._children:
                child = self._children.pop()
                child.kill()
                child.wait()


def _importable_main() -> dict[str, Any]:
    """How a child can import `__main__`, in multiprocessing's terms; empty if it should not."""
    main = sys.modules["__main__"]
    path = getattr(main, "__file__", None)
    if not path or not os.path.isfile(path) or not definitions.manifest():
        return {}
    try:
        statements = ast.parse(Path(path).read_bytes()).body
    except (SyntaxError, ValueError):  # compiled, or edited since it started
        return {}
    tests = {ast.unparse(each.test) for each in statements if isinstance(each, ast.If)}
    if not tests & {"__name__ == '__main__'", "'__main__' == __name__"}:
        return {}
    if module := getattr(main.__spec__, "name", None):
        return {"sys_argv": sys.argv, "init_main_from_name": module}
    return {"sys_argv": sys.argv, "init_main_from_path": os.path.abspath(path)}


def _serve(parent: int, main: dict[str, Any], rank: int, world_size: int, options: Options) -> None:
    global _importing_main
    # Ctrl-C reaches the whole process group, and is the parent's to deal with.
    signal.signal(signal.SIGINT, lambda *_: None)
    die_with(parent)
    if main:
        from multiprocessing import spawn

        _importing_main = True
        spawn.prepare(main)
        _importing_main = False
    lifecycle.start_worker(None, rank, world_size, options)
    lifecycle.serve_until_shutdown()
