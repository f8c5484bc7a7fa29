"""One thread that waits on many children at once: for their output, their exits, and timers.

Any thread may call the public methods. Sinks, timers and `on_exit` run on the supervisor's thread.
"""

import contextlib
import logging
import os
import sched
import selectors
import socket
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from rpcfast._processes import tuning
from rpcfast._processes.child import Child
from rpcfast._processes.output import Sink
from rpcfast._runtime.threads import OwnThread
from rpcfast._transport.socket_folder import sweep
from rpcfast.errors import RpcError

log = logging.getLogger("rpcfast")
_READ_BYTES = 1 << 16
_LAST_READS = 64  # a process that a dead child started may write to its output for ever


class Supervisor:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._closed = False
        self._running: set[Child] = set()
        self._sinks: dict[Any, Sink] = {}  # by the file to read
        self._timers = sched.scheduler()
        self._selector = selectors.DefaultSelector()
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        self._read(self._alarm, lambda _: None)
        self._thread = OwnThread("rpcfast-supervisor", self._run)
        self._thread.start()

    def start(self, child: Child) -> Child:
        """Raises OSError if the command cannot be run."""
        with self._lock:
            if self._closed:
                raise RpcError("No process can be started, since its pool or cluster has closed.")
            child.launch()
            self.after(0, self._watch, child)  # first, so that Ctrl-C leaves none unwatched
            self._running.add(child)
        return child

    def send(self, child: Child, data: bytes) -> None:
        """Write to the child's standard input, without waiting."""
        self.after(0, self._write, child, data)

    def after(self, seconds: float, function: Callable[..., object], *args: Any) -> None:
        """Run a function on the supervisor's thread, unless it has closed by then."""
        self._timers.enter(seconds, 0, _guarded, (function, *args))
        with contextlib.suppress(OSError):  # it is about to wake already, or has ended
            self._bell.send(b"!")

    def close(self) -> None:
        """Kill the children that still run, and wait until they have gone."""
        with self._lock:
            self._closed = True
            for child in self._running:
                child.kill()
        self.after(0, int)
        while self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(tuning.POLL_SECONDS)

    # The rest runs on the supervisor's thread.

    def _run(self) -> None:
        while True:
            timeout = self._timers.run(blocking=False)
            with self._lock:
                if self._closed and not self._running:
                    break
            for key, events in self._selector.select(timeout):
                _guarded(key.data, events)
        for file in list(self._sinks):
            self._close(file)
        self._bell.close()
        self._selector.close()
        sweep()

    def _watch(self, child: Child) -> None:
        for file, sink in child.sinks.items():
            self._read(file, sink, child)
        self._write(child, b"")
        # No pipe can tell of the exit, since a fork of the child would hold it open.
        try:
            sentinel = os.pidfd_open(child.pid)
        except (AttributeError, OSError):  # not Linux, or an old or sandboxed kernel
            self._poll(child)
        else:
            exited = partial(self._exited, child, sentinel)
            self._selector.register(sentinel, selectors.EVENT_READ, exited)

    def _exited(self, child: Child, sentinel: int, _events: int) -> None:
        self._selector.unregister(sentinel)
        os.close(sentinel)
        self._poll(child)

    def _poll(self, child: Child) -> None:
        if (status := child.reap()) is None:
            self.after(tuning.POLL_SECONDS, self._poll, child)
            return
        _guarded(child.end_descendants, status)
        for file, sink in child.sinks.items():
            for _ in range(_LAST_READS):
                if not self._pump(file):
                    break
            _guarded(sink, b"")
        if child.input in self._sinks:
            self._close(child.input)
        with self._lock:
            self._running.discard(child)
        child.note_exit(status)

    def _read(self, file: Any, sink: Sink, child: Child | None = None) -> None:
        def ready(events: int) -> None:
            if events & selectors.EVENT_WRITE and child:
                self._write(child, b"")
            if events & selectors.EVENT_READ:
                self._pump(file)

        os.set_blocking(file.fileno(), False)
        self._sinks[file] = sink
        self._selector.register(file, selectors.EVENT_READ, ready)

    def _pump(self, file: Any) -> bool:
        """Whether there may be more to read now."""
        if (sink := self._sinks.get(file)) is None:
            return False
        try:
            data = os.read(file.fileno(), _READ_BYTES)
        except BlockingIOError:
            return False
        except ConnectionResetError:  # it ended without reading all its input
            data = b""
        if not data:
            self._close(file)
        _guarded(sink, data)
        return bool(data)

    def _write(self, child: Child, data: bytes) -> None:
        if child.input is None or child.input not in self._sinks:
            return
        child.unsent += data
        try:
            del child.unsent[: child.input.send(child.unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:  # its status will say why
            child.unsent.clear()
        events = selectors.EVENT_READ | (selectors.EVENT_WRITE if child.unsent else 0)
        self._selector.modify(child.input, events, self._selector.get_key(child.input).data)

    def _close(self, file: Any) -> None:
        del self._sinks[file]
        self._selector.unregister(file)
        file.close()


def _guarded(function: Callable[..., object], *args: Any) -> None:
    try:
        function(*args)
    except Exception:  # the other children must still be served
        log.exception("The supervisor's call of %r raised", function)
