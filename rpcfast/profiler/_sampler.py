"""Samples Python stacks, on one thread that runs only while some profile wants them.

A sample goes to the profiles that the sampled thread's `contextvars` context names. So it follows
a request through its callbacks, tasks and nested handlers, at no cost to any of them. It also goes
to the profiles of all threads, unless it will reach them in a reply.

Only the sampler's thread adds to the counts. Others copy or marshal them, under the GIL.
"""

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import Any

from rpcfast.profiler._frames import (
    call_served_in,
    outermost_first,
    program_frames,
    short_switch_interval,
)
from rpcfast.profiler._sinks import thread_contexts
from rpcfast.profiler._tuning import SAMPLE_SECONDS, SAMPLER_IDLE_SECONDS, SAMPLING_LOAD

_followed: ContextVar[tuple["Samples", ...]] = ContextVar("rpcfast.samples", default=())
# Weak, so that a request which is never answered does not keep the sampler going.
_open: "weakref.WeakSet[Samples]" = weakref.WeakSet()
_of_all_threads: dict["Samples", Any] = {}  # each with its profile's sink
_lock = threading.Lock()  # guards the start and the end of the thread
_is_running = False
_last_opened = 0.0


class Samples:
    """The counts of one profile or one request. `reports_to(sink)` is a request's."""

    def __init__(self, reports_to: Callable[[Any], bool] | None = None) -> None:
        self.counts: dict[tuple[str, ...], int] = {}
        self.reports_to = reports_to
        self.opened = time.monotonic()
        self.is_open = True

    def follow_context(self) -> None:
        _followed.set((*(each for each in _followed.get() if each.is_open), self))
        _start(self)

    def follow_all_threads(self, sink: Any) -> None:
        _of_all_threads[self] = sink
        _start(self)

    def close(self) -> bool:
        """Return whether there is any sample."""
        self.is_open, self.reports_to = False, None
        _open.discard(self)
        _of_all_threads.pop(self, None)
        return bool(self.counts)


def _start(samples: Samples) -> None:
    global _is_running, _last_opened
    _open.add(samples)
    with _lock:
        _last_opened = samples.opened
        if not _is_running:
            threading.Thread(target=_run, name="rpcfast-sampler", daemon=True).start()
            _is_running = True


def _is_wanted() -> bool:
    global _is_running
    with _lock:
        _is_running = bool(_open) or time.monotonic() < _last_opened + SAMPLER_IDLE_SECONDS
        return _is_running


def _run() -> None:
    counted_until, periods, preempted = time.monotonic(), 1, 0
    while _is_wanted():
        due = counted_until + periods * SAMPLE_SECONDS
        time.sleep(max(0, due - time.monotonic()))
        usual = sys.getswitchinterval()
        preempted = preempted + 1 if time.monotonic() - due >= usual else 0
        # Threads that keep the GIL for that long lose it at any point. Otherwise we have it because
        # somebody gave it up, say between two handlers, and a sample now would miss every short
        # one. So come back at a random moment, and take it.
        if _open and preempted < 3:
            pause = min(usual, SAMPLE_SECONDS / 4) * os.urandom(1)[0] / 256
            with short_switch_interval():
                time.sleep(pause)
        # A sample that is late stands for those that were missed.
        weight = max(1, int((time.monotonic() - counted_until) / SAMPLE_SECONDS))
        counted_until += weight * SAMPLE_SECONDS
        began = time.thread_time()
        if _open:
            _sample(weight)
        periods = 1 + int((time.thread_time() - began) / SAMPLING_LOAD / SAMPLE_SECONDS)


def _sample(weight: int) -> None:
    frames, contexts, now = sys._current_frames(), thread_contexts(), time.monotonic()
    del frames[threading.get_ident()]
    everywhere = _of_all_threads.copy()
    for thread, frame in frames.items():
        followed = contexts[thread].get(_followed, ()) if thread in contexts else ()
        takers = [each for each in followed if each.is_open]
        requests = [reports_to for each in takers if (reports_to := each.reports_to)]
        takers += [
            samples
            for samples, sink in everywhere.items()
            if not any(reports_to(sink) for reports_to in requests)
        ]
        if not takers:
            continue
        is_serving = call_served_in(contexts.get(thread)) is not None
        if stack := tuple(map(_label, program_frames(outermost_first(frame), is_serving))):
            for samples in takers:
                count = min(weight, 1 + int((now - samples.opened) / SAMPLE_SECONDS))
                samples.counts[stack] = samples.counts.get(stack, 0) + count


def _label(frame: FrameType) -> str:
    code = frame.f_code
    return f"{code.co_qualname} ({os.path.basename(code.co_filename)}:{code.co_firstlineno})"


def _after_fork() -> None:
    global _lock, _is_running
    _lock, _is_running = threading.Lock(), False


os.register_at_fork(after_in_child=_after_fork)
