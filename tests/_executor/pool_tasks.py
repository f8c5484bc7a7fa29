"""Tasks for the tests of pools. It imports little, so that workers start quickly."""

import decimal
import os
import random
import signal
import sys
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


def note_and_make(log, value, make):
    note(log, value)
    return make()


class ExitsWhenLoaded:
    def __reduce__(self):
        return sys.exit, (2,)


class InterruptsWhenLoaded:
    """Once, in a process that has set `is_armed`."""

    is_armed = False

    def __init__(self):
        self.has_state = True

    def __setstate__(self, state):
        vars(self).update(state)
        if self.is_armed and threading.current_thread() is threading.main_thread():
            type(self).is_armed = False
            signal.raise_signal(signal.SIGINT)


def interrupt_or_wait(folder):
    if folder is not None:
        Path(folder, "began").touch()
        while not Path(folder, "go").exists():
            time.sleep(0.001)
    return InterruptsWhenLoaded()


def fork_and_interrupt():
    if not (pid := os.fork()):
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            os._exit(7)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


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
