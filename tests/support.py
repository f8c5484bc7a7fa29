"""What many tests need: waiting for conditions, and real processes that are always cleaned up."""

import contextvars
import ctypes
import itertools
import os
import random
import select
import signal
import socket
import subprocess
import sys
import sysconfig
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rpcfast as rpc
from rpcfast._cluster.rendezvous_location import port_beside
from rpcfast._rpc.agent import current_agent

TESTS = Path(__file__).parent
STARTUP = TESTS / "startup"
FOLDERS = sorted({path.parent for path in TESTS.glob("*/test_*.py")})
PATIENCE = 30
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))


def eventually(condition, seconds=PATIENCE):
    """Poll until the condition is true, and return what it gave."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.005)
    return result


# Each of pytest-xdist's workers has its own ports, since one may be taken long after it was chosen.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_PORTS = range(21_000 + _WORKER, 29_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
_ports = itertools.cycle(random.Random(os.getpid()).sample(_PORTS, len(_PORTS)))


def free_port():
    """Below the range that the system hands out, so that no connection takes it meanwhile."""
    return next(port for port in _ports if _is_free(port) and _is_free(port_beside(port)))


def _is_free(port):
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def is_running(pid):
    """False for a zombie too."""
    env = {"PATH": os.environ["PATH"]}  # ps hangs under a preloaded sanitizer
    command = ["ps", "-o", "stat=", "-p", str(pid)]
    state = subprocess.run(command, capture_output=True, text=True, env=env)
    return state.stdout.strip()[:1] not in ("", "Z")


def out_of_band(function, *args, to=1):
    """Call a worker whose handlers are all busy."""
    agent = current_agent()
    return agent.caller.call(agent.find(to), None, function, args, None, -1).wait()


def kill(worker):
    """Returns once this process has heard of the loss."""
    info = rpc.rpc_sync(worker, rpc.get_worker_info)
    os.kill(rpc.rpc_sync(worker, os.getpid), signal.SIGKILL)
    eventually(lambda: info not in rpc.get_worker_infos())


def on_another_thread(function, *args):
    """In an empty context, which on free-threaded Python a new thread would not have."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(contextvars.Context().run, function, *args).result()


def event_names(prof):
    return [event.name for event in prof.events()]


class Process:
    """A command in a process group of its own, whose output can be read line by line."""

    def __init__(self, command, env=None, cwd=None):
        path = os.pathsep.join(map(str, [STARTUP, TESTS, *FOLDERS, Path(rpc.__file__).parents[1]]))
        merged = {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1", **(env or {})}
        self.popen = subprocess.Popen(
            [str(word) for word in command],
            env={name: str(value) for name, value in merged.items() if value is not None},
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
            start_new_session=True,
        )
        self.pid = self.popen.pid
        self.output = ""
        self._seen = 0

    def _read(self, deadline):
        left = max(0, deadline - time.monotonic())
        assert select.select([self.popen.stdout], [], [], left)[0], f"stuck after:\n{self.output}"
        data = self.popen.stdout.read(65536)
        self.output += data.decode(errors="replace")
        return bool(data)

    def expect(self, text, seconds=PATIENCE):
        """Wait for the next whole line that contains the text, and return it."""
        deadline = time.monotonic() + seconds
        while True:
            end = self.output.find("\n", self._seen)
            if end < 0:
                assert self._read(deadline), f"ended without {text!r}:\n{self.output}"
                continue
            line, self._seen = self.output[self._seen : end], end + 1
            if text in line:
                return line

    def tell(self, line=""):
        self.popen.stdin.write(f"{line}\n".encode())

    def signal(self, number):
        self.popen.send_signal(number)

    def finish(self, status=0, seconds=PATIENCE):
        """Wait for the end, check the exit status, and return all the output."""
        deadline = time.monotonic() + seconds
        while self._read(deadline):
            pass
        assert self.popen.wait(PATIENCE) == status, self.output
        return self.output

    def close(self):
        try:
            os.killpg(self.pid, signal.SIGKILL)
        except ProcessLookupError:
            assert self.popen.poll() is not None
        self.popen.wait()
        while select.select([self.popen.stdout], [], [], 0)[0] and self._read(0):
            pass
        print(f"--- {self.popen.args[1:]}\n{self.output}")  # pytest shows this after a failure
        self.popen.stdin.close()
        self.popen.stdout.close()


class Launcher:
    """Starts scripts and commands for one test."""

    def __init__(self, folder, env=None):
        self.folder = folder
        self.env = env or {}
        self.processes = []

    def command(self, *command, env=None):
        self.processes.append(Process(command, {**self.env, **(env or {})}, self.folder))
        return self.processes[-1]

    def write(self, source):
        path = self.folder / f"script{len(list(self.folder.glob('script*.py')))}.py"
        path.write_text(textwrap.dedent(source))
        return path

    def script(self, source, *args, env=None):
        """`source` is a program's text, or the path that `write` gave."""
        path = source if isinstance(source, Path) else self.write(source)
        return self.command(sys.executable, path, *args, env=env)

    def ranks(self, source, size, env=None):
        """Run a script once for each rank, as a launcher would."""
        path = source if isinstance(source, Path) else self.write(source)
        group = {"WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
        return [
            self.script(path, env={**group, "RANK": rank, **(env or {})}) for rank in range(size)
        ]


# Functions for workers to run.

_events = {}


def echo(value):
    return value


def hold_the_gil(seconds):
    return ctypes.PyDLL(None).sleep(seconds)


def event(name):
    return _events.setdefault(name, threading.Event())


def set_event(name):
    event(name).set()


def wait_event(name, announce=None):
    """Hold a handler's thread until the event is set. First set the event `announce`."""
    if announce:
        set_event(announce)
    assert event(name).wait(PATIENCE)


def is_set(name):
    return event(name).is_set()


def wait_for_file(path, announce=None):
    """Wait for the file, if one is given. First write this process's id to the file `announce`."""
    if announce:
        Path(announce).write_text(str(os.getpid()))
    eventually(lambda: not path or os.path.exists(path))
    return os.getpid()
