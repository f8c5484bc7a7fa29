"""Samples Python stacks, on one thread that runs only while some profile wants them."""

import os
import sys
import time
from types import FrameType

from rpcfast._runtime.threads import OwnThread
from rpcfast.profiler import _samples
from rpcfast.profiler._frames import (
    call_served_in,
    other_threads,
    program_frames,
    short_switch_interval,
)
from rpcfast.profiler._tuning import SAMPLE_SECONDS, SAMPLER_IDLE_SECONDS, SAMPLING_LOAD


def start_sampler() -> None:
    """Call it after opening a `Samples`."""
    if _samples.claim_sampler():
        try:
            OwnThread("rpcfast-sampler", _run).start()
        except RuntimeError:
            _samples.release_sampler()
            raise


def _run() -> None:
    counted_until, periods, preempted = time.monotonic(), 1, 0
    while _samples.keep_sampler(SAMPLER_IDLE_SECONDS):
        due = counted_until + periods * SAMPLE_SECONDS
        time.sleep(max(0, due - time.monotonic()))
        usual = sys.getswitchinterval()
        preempted = preempted + 1 if time.monotonic() - due >= usual else 0
        # Threads that keep the GIL for that long lose it at any point. Otherwise we have it because
        # somebody gave it up, say between two handlers, and a sample now would miss every short
        # one. So come back at a random moment, and take it.
        if _samples.any_open() and preempted < 3:
            pause = min(usual, SAMPLE_SECONDS / 4) * os.urandom(1)[0] / 256
            with short_switch_interval():
                time.sleep(pause)
        # A sample that is late stands for those that were missed.
        weight = max(1, int((time.monotonic() - counted_until) / SAMPLE_SECONDS))
        counted_until += weight * SAMPLE_SECONDS
        began = time.thread_time()
        if _samples.any_open():
            _sample(weight)
        periods = 1 + int((time.thread_time() - began) / SAMPLING_LOAD / SAMPLE_SECONDS)


def _sample(weight: int) -> None:
    threads, now = other_threads(), time.monotonic()
    everywhere = _samples.of_all_threads.copy()
    for frames, context in threads.values():
        takers = [each for each in context.get(_samples.followed, ()) if each.is_open]
        requests = [reports_to for each in takers if (reports_to := each.reports_to)]
        takers += [
            samples
            for samples, sink in everywhere.items()
            if not any(reports_to(sink) for reports_to in requests)
        ]
        if not takers:
            continue
        is_serving = call_served_in(context) is not None
        if stack := tuple(map(_label, program_frames(frames, is_serving))):
            for samples in takers:
                count = min(weight, 1 + int((now - samples.opened) / SAMPLE_SECONDS))
                samples.counts[stack] = samples.counts.get(stack, 0) + count


def _label(frame: FrameType) -> str:
    code = frame.f_code
    return f"{code.co_qualname} ({os.path.basename(code.co_filename)}:{code.co_firstlineno})"


os.register_at_fork(after_in_child=_samples.release_sampler)
