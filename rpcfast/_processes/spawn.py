"""Python children, which are `multiprocessing`'s spawned processes in all but who waits for them.

A child boots through `multiprocessing.spawn`, and so has a name, a `parent_process()`, and its
parent's arguments, authentication key and resource tracker. Only the launch is ours, since a
`Process` cannot be given an environment or have its output read.
"""

import contextlib
import io
import multiprocessing
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Collection, Mapping
from multiprocessing import context, reduction, resource_tracker, spawn
from typing import Any, NamedTuple

from rpcfast._code import children
from rpcfast._processes import descendants, main_script
from rpcfast._processes.child import Child
from rpcfast._processes.main_script import Script
from rpcfast._processes.output import Lines, Sink, sink_unless_inherited
from rpcfast._processes.parent_watch import wait_until_orphaned
from rpcfast._runtime.threads import OwnThread

# Ctrl-C reaches the whole process group, and is the parent's to deal with.
_BOOT = """\
import os, signal
signal.signal(signal.SIGINT, lambda *_: None)
parent = os.dup(0)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
from multiprocessing.spawn import spawn_main
spawn_main(parent, tracker_fd=%d)"""
STOPPED_SERVING = "stopped serving"
_index: int | None = None


class Parent(NamedTuple):
    """What a child takes over from the program that it works for. It can be pickled."""

    code: Any
    script: Script | None
    argv: list[str]
    shares_disk: bool = True

    @classmethod
    def capture(cls) -> "Parent":
        """Call it early: a script's `__file__` is gone by the time that exit handlers run."""
        return cls(children.describe_parent(), main_script.guarded_script(), list(sys.argv))

    def adopt(self) -> None:
        if self.script:
            main_script.import_script(self.script)
        children.follow_parent(self.code, bool(self.script), self.shares_disk)


def python_child(
    target: Callable[..., object],
    args: tuple[Any, ...],
    *,
    rank: int,
    index: int,
    on_exit: Callable[[Child], object],
    parent: Parent | None,
    env: Mapping[str, str] | None = None,
    descriptors: Collection[int] = (),
    stdout: Sink | None = None,
    stderr: Sink | None = None,
    on_report: Callable[[Child, str], object] | None = None,
) -> Child:
    """A child that will run `target(*args)`, with this process's output unless sinks are given.

    `args` may hold whatever those of a `multiprocessing.Process` may. They are loaded after the
    script has been imported. `on_report` gets what the child passes to `report`.
    """

    def take_reports(lines: list[bytes]) -> None:
        for text in (line.decode().rstrip() for line in lines):
            if text == STOPPED_SERVING:
                child.stopped_serving.set()
            if on_report:
                on_report(child, text)

    stdout = stdout or sink_unless_inherited("stdout")
    stderr = stderr or sink_unless_inherited("stderr")
    relayed = [name for name, sink in (("stdout", stdout), ("stderr", stderr)) if sink]
    tracker = resource_tracker.getfd()
    assert tracker is not None
    start = _Start([tracker, *descriptors])
    process = _Process(args=(index, relayed, parent, start.pack((target, args))), daemon=False)
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    python = os.fsdecode(spawn.get_executable())
    child = Child(
        [python, *flags, "-u", "-c", _BOOT % tracker, "--multiprocessing-fork"],
        rank,
        on_exit,
        env=env,
        stdout=stdout,
        stderr=stderr,
        replies=Lines(take_reports),
        descriptors=start.descriptors,
    )
    child.unsent += start.pack(_preparation(process.name, parent)) + start.pack(process)
    return child


def _preparation(name: str, parent: Parent | None) -> dict[str, Any]:
    """For `spawn.prepare`. Its own `get_preparation_data` would fix this process's start method."""
    data = {
        "name": name,
        "authkey": multiprocessing.current_process().authkey,
        "sys_path": [os.path.abspath(folder) for folder in sys.path],
        "sys_argv": parent.argv if parent else sys.argv,
    }
    method = multiprocessing.get_start_method(allow_none=True)
    return data | ({"start_method": method} if method else {})


class _Descriptor(NamedTuple):
    number: int

    def detach(self) -> int:
        return self.number


class _Start:
    """What multiprocessing's reducers ask of the process that is being started."""

    DupFd = _Descriptor

    def __init__(self, descriptors: list[int]) -> None:
        self.descriptors = descriptors

    def duplicate_for_child(self, descriptor: int) -> int:
        self.descriptors.append(descriptor)
        return descriptor

    def pack(self, value: object) -> bytes:
        context.set_spawning_popen(self)  # type: ignore[arg-type]
        try:
            return bytes(reduction.ForkingPickler.dumps(value))
        finally:
            context.set_spawning_popen(None)


# The rest runs in the child.


class _Process(context.SpawnProcess):
    _start_method = None  # type: ignore[assignment]  # its own children start as the parent's do
    _args: tuple[int, list[str], Parent | None, bytes]
    _parent_pid: int

    def run(self) -> None:
        global _index
        _index, relayed, parent, work = self._args
        watch = self._parent_pid, os.environ[descendants.VARIABLE]
        OwnThread("rpcfast-parent", _die_with, *watch).start()
        for name in "stdout", "stderr":
            if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
                # `-u` has removed the buffers below. Text goes by lines, so that they stay whole.
                stream.reconfigure(
                    encoding="utf-8" if name in relayed else None,
                    errors=stream.errors,
                    line_buffering=True,
                    write_through=bool(os.environ.get("PYTHONUNBUFFERED")),
                )
        try:
            if parent:
                parent.adopt()
            target, args = pickle.loads(work)
            target(*args)
        finally:
            if os.getppid() != self._parent_pid:  # the watch may not get its turn
                descendants.kill_descendants(watch[1])
            # Before multiprocessing joins this process's children: it ends pools that are open.
            threading._shutdown()  # type: ignore[attr-defined]


_Process.__name__ = "SpawnProcess"  # for the names of processes; pickle goes by `__qualname__`


def _die_with(parent: int, child_id: str) -> None:
    wait_until_orphaned(parent)
    descendants.kill_descendants(child_id)


def own_index() -> int | None:
    """In a child, the `index` that it was started with."""
    return _index


def report(text: str) -> None:
    """In a child, send a line to its parent's `on_report`."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    with contextlib.suppress(ConnectionError):  # the parent has died
        os.write(parent.sentinel, f"{text}\n".encode())
