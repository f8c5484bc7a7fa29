"""One worker's answers to a monitor. They are plain data, and wait for no handler."""

import os
import threading
import time
from typing import Any

import psutil

from rpcfast._monitor import rref_sizes, waits
from rpcfast._rpc.callee import BUCKET_SECONDS
from rpcfast._services.owner import current_owner
from rpcfast._worker.debug_info import worker_totals
from rpcfast._worker.lifecycle import current_worker, serves_only
from rpcfast.profiler._frames import PACKAGE, line_of, other_threads, program_frames


def gather(with_sizes: bool, with_counters: bool) -> dict[str, Any]:
    worker, process = current_worker(), psutil.Process()
    facts: dict[str, Any] = worker_totals(worker) | {"clock": time.monotonic()}
    times = process.cpu_times()
    facts |= {"cpu_seconds": times.user + times.system, "rss_bytes": process.memory_info().rss}
    facts |= waits.describe_waits(worker.agent)
    facts["shutting_down"] &= not serves_only()
    facts["replicas"] = current_owner().describe()
    facts["main_thread"] = _main_thread()
    if with_sizes:
        facts |= rref_sizes.measure(worker.rrefs.registry.owned())
    if with_counters:
        facts |= {"counters": worker.agent.callee.counters(), "bucket_seconds": BUCKET_SECONDS}
    return facts


def _main_thread() -> str:
    """The line of the program that the main thread is on, and what it called here, if anything."""
    main = other_threads().get(threading.main_thread().ident or 0)
    frames = main.frames if main else []
    program = program_frames(frames)
    if serves_only() and not program:
        return "serving"
    entered = ""
    for frame in reversed(frames):
        code = frame.f_code
        if code.co_filename.startswith(PACKAGE):
            entered = code.co_name
        elif not code.co_filename.startswith("<frozen"):
            where = f"{os.path.basename(code.co_filename)}:{line_of(frame)}"
            return f"{entered} at {where}" if entered else f"{where} in {code.co_name}"
    return entered
