"""Times one piece of work, and runs each measurement in processes of its own."""

import contextlib
import multiprocessing
import os
import signal
import socket
import statistics
import time
from dataclasses import dataclass

# Forking spares each of some hundred processes the import of numpy or torch.
FORK = multiprocessing.get_context("fork")
LIMIT_SECONDS = 400  # for one measurement


@dataclass(frozen=True)
class Clock:
    """Repeats work for `seconds`, and at least `fewest` times, after a warm-up of a fifth."""

    seconds: float
    fewest: int

    def times(self, work, expected, *, longer=1, pause=0):
        """`expected` is what the work must return, or a function that judges that."""
        self._repeat(work, self.seconds * longer / 5, 2, pause)
        times = self._repeat(work, self.seconds * longer, self.fewest, pause)
        result = work()
        if not (expected(result) if callable(expected) else result == expected):
            raise AssertionError(f"The work gave a wrong result: {result!r:.200}")
        return times

    def median(self, work, expected, **how):
        return statistics.median(self.times(work, expected, **how))

    @staticmethod
    def _repeat(work, seconds, fewest, pause):
        times, now = [], time.perf_counter
        end, deadline = 0, now() + seconds
        while end < deadline or len(times) < fewest:
            if pause:
                time.sleep(pause)
            start = now()
            work()
            end = now()
            times.append(end - start)
        return times


def start(function, *args):
    process = FORK.Process(target=function, args=args, daemon=True)
    process.start()
    return process


def isolated(function, *args):
    """Call a function in a new process group, none of whose processes outlives the call."""
    reader, writer = FORK.Pipe(duplex=False)

    def call():
        os.setpgid(0, 0)
        signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it may still print
        writer.send(function(*args))

    process = FORK.Process(target=call)
    process.start()
    try:
        os.setpgid(process.pid, process.pid)
        deadline = time.monotonic() + LIMIT_SECONDS
        while not reader.poll(0.1):
            if not process.is_alive() and not reader.poll():
                raise RuntimeError(f"The measurement ended with status {process.exitcode}.")
            if time.monotonic() > deadline:
                raise TimeoutError(f"The measurement did not end in {LIMIT_SECONDS} s.")
        return reader.recv()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def free_ports(count):
    with contextlib.ExitStack() as stack:
        taken = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in taken]
