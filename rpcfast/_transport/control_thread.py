"""The control thread: one thread for timers, membership and bookkeeping, off the path of calls.

What runs here runs one piece at a time, so it needs no locks. It must not block or run user code,
and that includes finalizers: the cycle collector frees nothing on this thread.

Other threads may use `post` and `ask`; all else is for this thread itself, or before `start`.
"""

import heapq
import itertools
import logging
import math
import select
import time
from collections.abc import Callable
from typing import Any, TypeVar

import zmq

from rpcfast._runtime.cgroup import threads_per_core
from rpcfast._runtime.collector import NoCollection
from rpcfast._runtime.future import Future, try_set_exception, try_set_result
from rpcfast._runtime.threads import OwnThread
from rpcfast._transport import tuning
from rpcfast._transport.mailbox import Mailbox
from rpcfast.errors import RpcError

log = logging.getLogger("rpcfast")
_T = TypeVar("_T")
_POLLIN = int(zmq.POLLIN)


class ControlThread:
    """`clock` counts seconds, but hardly runs while this thread is starved of a core or of the GIL,
    and runs slowly while the host is overloaded.

    It is for judging other workers: time that this one has lost says nothing about them. The
    kernel favours a thread that mostly sleeps, so this one can be on time while libzmq's is not.
    """

    def __init__(self) -> None:
        self.mailbox = Mailbox()
        self.clock = 0.0
        self._woke_at = self._paced_at = time.monotonic()
        self._pace = 1.0
        self._timers: list[tuple[float, int, Callable[..., object], tuple[Any, ...]]] = []
        self._order = itertools.count()
        self._poller = select.poll()
        self._poller.register(self.mailbox.fileno(), select.POLLIN)
        self._readers: dict[Any, Callable[[], object]] = {}
        self._questions: set[Future[Any]] = set()
        self._running = True
        self._thread = OwnThread("rpcfast-control", self._run)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._running = False
        self.post(self._readers.clear)
        if self._thread.ident is not None:
            self._thread.join()
        self.mailbox.close()
        self._timers.clear()
        for question in list(self._questions):
            try_set_exception(question, RpcError("This worker has shut down."))

    @property
    def ident(self) -> int | None:
        return self._thread.ident

    def post(self, function: Callable[..., object], *args: Any) -> None:
        self.mailbox.post(function, args)

    def ask(self, function: Callable[..., _T], *args: Any) -> _T:
        """Run a function on the control thread, and wait for its result."""
        answer: Future[_T] = Future()

        def run() -> None:
            try:
                try_set_result(answer, function(*args))
            except BaseException as error:
                try_set_exception(answer, error)

        self._questions.add(answer)
        try:
            if not self._running:
                raise RpcError("This worker has shut down.")
            self.post(run)
            return answer.wait()
        finally:
            self._questions.discard(answer)

    def after(self, seconds: float, function: Callable[..., object], *args: Any) -> None:
        timer = (time.monotonic() + seconds, next(self._order), function, args)
        heapq.heappush(self._timers, timer)

    def every(self, seconds: float, function: Callable[[], object]) -> None:
        def tick() -> None:
            self.after(seconds, tick)
            function()

        self.after(seconds, tick)

    def poll(self, condition: Callable[[], bool], wait: float = tuning.FIRST_POLL_SECONDS) -> None:
        """Try a condition until it holds, less and less often, so that nobody need signal it."""
        if not condition():
            self.after(wait, self.poll, condition, min(wait * 1.3, tuning.LONGEST_POLL_SECONDS))

    def watch(self, socket: zmq.Socket[bytes], reader: Callable[[], object]) -> None:
        self._readers[socket] = reader
        self._poller.register(socket.fileno(), select.POLLIN)

    def unwatch(self, socket: zmq.Socket[bytes]) -> None:
        if self._readers.pop(socket, None):
            self._poller.unregister(socket.fileno())

    def _run(self) -> None:
        with NoCollection():
            while self._running:
                # A socket's descriptor signals again only once polling has found it empty.
                if not self._read_sockets():
                    wait = self._timers[0][0] - time.monotonic() if self._timers else 60
                    wait = min(max(wait, 0), 60)
                    self._poller.poll(math.ceil(wait * 1000))
                    self._advance_clock(wait)
                    self._read_sockets()
                else:
                    self._advance_clock(0)
                self._read_mail()
                now = time.monotonic()
                while self._timers and self._timers[0][0] <= now:
                    self._perform(*heapq.heappop(self._timers)[2:])

    def _advance_clock(self, planned_sleep: float) -> None:
        now = time.monotonic()
        if now - self._paced_at >= tuning.TICK_SECONDS:
            self._paced_at = now
            self._pace = tuning.OVERLOAD_THREADS / max(threads_per_core(), tuning.OVERLOAD_THREADS)
        self.clock += self._pace * min(now - self._woke_at, planned_sleep + tuning.LATENESS_SECONDS)
        self._woke_at = now

    def _read_sockets(self) -> bool:
        # Unlike zmq's own poll, this keeps the GIL.
        ready = [each for each in self._readers if each.get(zmq.EVENTS) & _POLLIN]  # type: ignore[operator]
        for source in ready:
            if source in self._readers:
                self._perform(self._readers[source], ())
        return bool(ready)

    def _read_mail(self) -> None:
        for function, args in self.mailbox.take_all():
            self._perform(function, args)

    @staticmethod
    def _perform(function: Callable[..., object], args: tuple[Any, ...]) -> None:
        try:
            function(*args)
        except Exception:
            log.exception("Internal error in %r", function)
