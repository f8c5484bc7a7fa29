"""Listens to torch's operators on one thread, for any number of profiles at once.

Torch allows one profiler per thread, and only that thread can start or stop it. So each thread
has one ThreadProfiler, which runs torch's legacy profiler while anyone listens, and gives each
listener what fell within its time. Another thread may only mark a listener closed, and ask the
owner to act on that.

Torch holds every operator until its profiler stops. So a watcher thread asks each owner to stop and
start it again, before it can have gathered more than the listeners have room for.

Torch's own profilers come first. While anyone listens, the functions through which they start and
stop are wrapped, so that ours steps aside for them and then takes its operators from their result.
"""

import atexit
import functools
import os
import threading
import time
import weakref
from bisect import bisect
from collections.abc import Callable
from threading import get_ident
from typing import Any

from torch.autograd import profiler, profiler_legacy

from rpcfast._observe.observer import pause_hooks
from rpcfast._runtime.threads import OwnThread
from rpcfast._torch.internals import (
    KINETO_SWITCHES,
    LEGACY_SWITCHES,
    REPORTS_OPEN_SCOPES,
    current_backward,
    is_profiling,
    legacy_profiler_config,
    set_frame_hook,
    start_legacy_profiler,
    stop_legacy_profiler,
)
from rpcfast._torch.operators import Annotator, OperatorReader, now
from rpcfast._torch.scopes import end_early

# torch runs at most one operator in this time. It turns a listener's room into a period.
_OPERATOR_NS = 1000
# A shorter period would cost more than it saves: 20,000 operators take 12 MB.
_SHORTEST_PERIOD_NS = 20_000_000
_LONGEST_SLEEP_NS = 1_000_000_000
# Reading this many operators takes long enough to deserve an event, lest a scope be blamed for it.
_NOTABLE_READ = 1000

_local = threading.local()
_owners: weakref.WeakSet["ThreadProfiler"] = weakref.WeakSet()
_lock = threading.RLock()  # guards that and these two
_wake_watcher: threading.Event | None = None  # None while nobody listens
_wrappers: dict[tuple[Any, str], Any] = {}


class Listener:
    """Passes the operators of this thread to `deliver`, from now until `close`.

    A `patient` listener that closes while torch's own profiler runs still gets them at its end.
    """

    def __init__(
        self,
        deliver: Callable[[list[Any]], None],
        on_close: Callable[[int], None],
        room: Callable[[], int],
        run_soon: Callable[..., None],
        shapes: bool,
        memory: bool,
        flops: bool,
        module_path: Callable[[], str | None] | None,
        patient: bool,
    ) -> None:
        self.deliver, self.on_close, self.patient = deliver, on_close, patient
        self.shapes, self.memory, self.flops, self.module_path = shapes, memory, flops, module_path
        self.room, self.run_soon = room, run_soon
        self.start = now()
        self.end: int | None = None
        self.owner = owner = _thread_profiler()
        owner.listeners.append(self)
        if (wake := _wake_watcher) is None:
            _start_watching()
        elif room() * _OPERATOR_NS < _LONGEST_SLEEP_NS:
            wake.set()
        if flops or module_path or not owner.start_alone(shapes, memory):
            owner.settle()

    def close(self) -> None:
        if self.end is None:
            self.end, owner = now(), self.owner
            self.on_close(owner.thread)
            if owner.thread == get_ident():
                if not owner.stop_alone(self):
                    self.catch_up()
            else:
                self.ask_owner()

    def finish(self) -> None:
        """`close`, for the listener that a profile has from its start."""
        self.close()
        release_if_idle()

    def ask_owner(self) -> None:
        self.run_soon(self.owner.thread, self.owner.drain_if_safe, set_frame_hook)

    def catch_up(self) -> None:
        """Deliver what has been seen so far, if the calling thread is the one that can."""
        if self.owner.thread == get_ident() and self in self.owner.listeners:
            self.owner.settle(drain=True)


class ThreadProfiler:
    def __init__(self) -> None:
        self.thread = get_ident()
        self.listeners: list[Listener] = []
        self.running: tuple[bool, bool] | None = None  # (shapes, memory) while torch records for us
        self.busy = self.asked_again = False
        self.began = (0, 0)
        self.pause_depth = self.delivered = 0
        self.pauses: list[int] = []  # the starts and ends of `paused` blocks
        self.reader = OperatorReader(self.thread)
        self.annotator = Annotator()

    # These two are `settle` for the usual case, which each profiled handler pays for: one listener
    # that has the thread to itself. They return False if `settle` is still needed.

    def start_alone(self, shapes: bool, memory: bool) -> bool:
        if self.busy:
            return False
        self.busy = True
        try:
            if len(self.listeners) != 1 or self.annotator.is_installed or is_profiling():
                return False
            config, before = legacy_profiler_config(shapes, memory), now()
            start_legacy_profiler(config)
            self.running, self.began = (shapes, memory), (before, now())
        finally:
            self.busy = False
        return not self.asked_again

    def stop_alone(self, listener: Listener) -> bool:
        if self.busy:
            return False
        self.busy = True
        try:
            if self.running is None or self.listeners != [listener] or self.annotator.is_installed:
                return False
            self.running = None
            if operators := self.reader.read_legacy(stop_legacy_profiler(), self.began):
                self.distribute(operators)
            self.listeners.remove(listener)
            self.reader.forget()
        finally:
            self.busy = False
        if self.asked_again:
            self.settle()
        return True

    def settle(self, drain: bool = False, step_aside: bool = False) -> None:
        """Bring torch's profiler into line with the listeners."""
        # A finalizer or a request from another thread can arrive while we are in here.
        if self.busy:
            self.asked_again = True
            return
        self.busy = True
        try:
            self._settle(drain, step_aside)
            while self.asked_again:
                self.asked_again = False
                self._settle(True, step_aside)
        finally:
            self.busy = False

    def _settle(self, drain: bool, step_aside: bool) -> None:
        live, shapes, memory, flops, module_path = [], False, False, False, None
        for each in self.listeners:
            if each.end is None:
                live.append(each)
                shapes, memory, flops = (
                    shapes | each.shapes,
                    memory | each.memory,
                    flops | each.flops,
                )
                module_path = module_path or each.module_path
        wanted = (shapes, memory) if live and not step_aside else None
        closed = [each for each in self.listeners if each not in live]
        if self.running is not None and (drain or closed or wanted != self.running):
            self.running = None
            self.distribute(self.reader.read_legacy(stop_legacy_profiler(), self.began))
        taken = self.running is None and is_profiling()
        for each in closed:
            if not (taken and each.patient):
                self.listeners.remove(each)
        if not self.listeners:
            self.reader.forget()
        if flops or module_path or self.annotator.is_installed:
            self.annotator.configure(flops, module_path)
        if wanted is not None and self.running is None and not taken:
            config, before = legacy_profiler_config(*wanted), now()
            start_legacy_profiler(config)
            self.running, self.began = wanted, (before, now())

    def drain_if_safe(self) -> None:
        """It runs at any point of the thread's code. If that is a bad one, it is asked again."""
        # At the end of a node, torch's engine puts back the profiler that it began with.
        if (
            self.running is None
            or self.busy
            or self.thread != get_ident()
            or current_backward() >= 0
        ):
            return
        if self.annotator.is_in_function:
            self.annotator.when_out = self.drain_if_safe
            return
        before, delivered = now(), self.delivered
        self.settle(drain=True)
        if self.delivered - delivered >= _NOTABLE_READ:
            reading = "rpcfast::read_operators", before, now(), self.thread, None, None, 0, None, 0
            for listener in self.listeners:
                if listener.end is None and listener.room() > 0:
                    listener.deliver([reading])

    def ask_if_due(self) -> int:
        """On the watcher's thread. Returns the ns until it should look again."""
        listeners = self.listeners[:]
        if not listeners:
            return _LONGEST_SLEEP_NS
        room = min(each.room() if each.end is None else 0 for each in listeners)
        left = self.began[1] + max(room * _OPERATOR_NS, _SHORTEST_PERIOD_NS) - now()
        if left <= 0 and self.running is not None:
            listeners[0].ask_owner()
        return max(left, _SHORTEST_PERIOD_NS)

    def note_exit(self, name: str) -> None:
        if self.thread == get_ident():
            self.deliver(self.reader.finish(name))

    def close_all(self) -> None:
        for listener in list(self.listeners):
            listener.close()
        self.settle()

    def distribute(self, operators: list[Any]) -> None:
        operators = self.annotator.annotate(operators, any(each.flops for each in self.listeners))
        pauses, self.pauses = self.pauses, self.pauses[-1:] if self.pause_depth else []
        if pauses:
            operators = [op for op in operators if bisect(pauses, op[1]) % 2 == 0]
        self.deliver(operators)

    def deliver(self, operators: list[Any]) -> None:
        self.delivered += len(operators)
        for listener in self.listeners if operators else ():
            end = listener.end or now()
            listener.deliver([op for op in operators if listener.start <= op[1] and op[2] <= end])


class _Holder:
    """Its end, when its thread ends, is the last chance to stop that thread's profiler."""

    def __init__(self, ours: ThreadProfiler) -> None:
        self.owner = ours
        self.is_owner = lambda ident=get_ident: ident() == ours.thread

    def __del__(self) -> None:
        if self.owner.listeners and self.is_owner():
            self.owner.close_all()


def _thread_profiler() -> ThreadProfiler:
    try:
        return _local.holder.owner
    except AttributeError:
        _local.holder = _Holder(ThreadProfiler())
        with _lock:
            _owners.add(_local.holder.owner)
        return _local.holder.owner


def _note_pause(change: int) -> None:
    ours = _thread_profiler()
    was_paused, ours.pause_depth = ours.pause_depth > 0, max(0, ours.pause_depth + change)
    if was_paused != (ours.pause_depth > 0):
        if not was_paused and not ours.listeners:
            ours.pauses.clear()
        ours.pauses.append(now())


def _start_watching() -> None:
    global _wake_watcher
    with _lock:
        if _wake_watcher is None:
            _give_way(profiler, *KINETO_SWITCHES, False)
            _give_way(profiler_legacy, *LEGACY_SWITCHES, True)
            wake = _wake_watcher = threading.Event()
            OwnThread("rpcfast-torch", _watch, wake).start()


def _watch(wake: threading.Event) -> None:
    while True:
        with _lock:
            if wake is not _wake_watcher:
                return
            waits = [owner.ask_if_due() for owner in list(_owners)]
        if wake.wait(min([_LONGEST_SLEEP_NS, *waits]) / 1e9):
            time.sleep(_SHORTEST_PERIOD_NS / 1e9)  # or each profiled handler could wake it
            wake.clear()
        else:
            release_if_idle()


def release_if_idle() -> None:
    """If nobody listens, end the watcher and give torch its own functions back."""
    global _wake_watcher
    with _lock:
        # Cleared before the look, so a new listener is either seen here or waits for the lock.
        wake, _wake_watcher = _wake_watcher, None
        if wake is None or any(owner.listeners for owner in list(_owners)):
            _wake_watcher = wake
            return
        wake.set()
        for (module, name), wrapper in list(_wrappers.items()):
            if getattr(module, name) is wrapper:  # or another library is on top of it
                setattr(module, name, wrapper.__wrapped__)
                del _wrappers[module, name]


def _after_fork() -> None:
    global _lock, _wake_watcher
    _lock, _wake_watcher = threading.RLock(), None


def _give_way(module: Any, start_name: str, stop_name: str, is_legacy: bool) -> None:
    start, stop = getattr(module, start_name), getattr(module, stop_name)

    def start_theirs(*args: Any, **kwargs: Any) -> Any:
        ours = _thread_profiler()
        ours.settle(step_aside=True)
        try:
            if not is_profiling():
                end_early(ours.reader.unfinished_names(), ours.note_exit)
            return start(*args, **kwargs)
        finally:
            ours.settle()

    def stop_theirs(*args: Any, **kwargs: Any) -> Any:
        ours = _thread_profiler()
        ours.settle(step_aside=True)
        try:
            asked, result = now(), stop(*args, **kwargs)
            if ours.listeners:
                operators = (ours.reader.read_legacy if is_legacy else ours.reader.read_kineto)(
                    result
                )
                names = {name for name, _, end, *_ in operators if name and end >= asked}
                end_early(names if is_legacy or REPORTS_OPEN_SCOPES else None)
                ours.distribute(operators)
            return result
        finally:
            ours.settle()

    for name, wrapper, own in (start_name, start_theirs, start), (stop_name, stop_theirs, stop):
        if (module, name) not in _wrappers:
            _wrappers[module, name] = functools.wraps(own)(wrapper)
            setattr(module, name, wrapper)


atexit.register(lambda: _thread_profiler().close_all())
pause_hooks.append(_note_pause)
os.register_at_fork(after_in_child=_after_fork)
