"""Tasks for the tests of pools. It imports little, so that workers start quickly."""

import decimal
import os
import random
import signal
import threading
import time
from pathlib import Path

import rpcfast as rpc
from rpcfast.profiler import record_function

state = {}


def fail(error):
    raise error


def seeded(seed):
    random.seed(seed)
    time.sleep(0.001)
    return random.random()


def trial(seed):
    """Mostly quick, so that it travels in batches, with a slow one now and then."""
    if seed % 199 == 0:
        time.sleep(0.015)
    return random.Random(seed).randbytes(seed % 50), os.getpid()


def sleep_and_clean_up(folder, step=600):
    if folder is not None:
        try:
            (folder / "began").write_text(str(os.getpid()))
            while True:
                time.sleep(step)
        finally:
            (folder / "cleaned up").write_text(f"interrupted: {rpc.current_call().interrupted}")


def trial_or_hang(seed, stubborn=False):
    while seed is None:
        try:
            time.sleep(600)
        except BaseException:
            if not stubborn:
                raise
    return trial(seed)


def index_and_pid(_=None):
    return rpc.worker_index(), os.getpid()


def note(log, value):
    """Record a run, in one write that no other process can split."""
    with open(log, "a") as file:
        file.write(f"{value}\n")
    return value


def note_and_crash(log, value, victim, times=1):
    note(log, value)
    if value == victim and Path(log).read_text().split().count(str(value)) <= times:
        os.kill(os.getpid(), signal.SIGKILL)
    return value


def note_and_fail(log):
    raise rpc.WorkerLost(note(log, "of another worker"))


def remember(value):
    state.update(value=value, thread=threading.get_ident())


def recall(_=None):
    return state["value"], state["thread"] == threading.get_ident()


def set_precision(digits):
    decimal.setcontext(decimal.Context(prec=digits))


def third():
    return str(decimal.Decimal(1) / 3)


def scoped(seconds):
    with record_function("inside the task"):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            pass
    return rpc.current_call().caller.name


def worker_name(_=None):
    return rpc.get_worker_info().name


def sum_on(workers, count):
    with rpc.Executor(workers) as pool:
        return sum(pool.map(abs, range(count))) + pool.submit(abs, -1).result()
