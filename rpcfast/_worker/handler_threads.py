"""Ends the user code that still runs on a closed worker's threads, before the process exits.

A closed stream's last step is such code. An interpreter that exits ends a daemon thread when that
next takes the GIL, and inside C++, as in torch, that aborts the process.
"""

import ctypes
import logging
import threading
import time

from rpcfast._worker import tuning

log = logging.getLogger("rpcfast")
_NAMES = "rpcfast-pool", "rpcfast-asyncio", "rpcfast-tasks"
_interrupted: set[threading.Thread] = set()


def end_all(patient: bool) -> bool:
    """Raise SystemExit in them, if `patient` only after a while. False if some go on."""
    others = set(threading.enumerate()) - {threading.current_thread()}
    threads = [each for each in others - _interrupted if each.name.startswith(_NAMES)]
    if patient and (threads := _join(threads, tuning.LAST_STEP_SECONDS)):
        log.warning(
            "Interrupting code that still runs %g s after this worker closed, such as the step of "
            "a stream that nobody reads.",
            tuning.LAST_STEP_SECONDS,
        )
    for thread in threads:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit)
        )
    _interrupted.update(_join(threads, tuning.INTERRUPTED_SECONDS))
    return not any(thread.is_alive() for thread in _interrupted)


def _join(threads: list[threading.Thread], seconds: float) -> list[threading.Thread]:
    deadline = time.monotonic() + seconds
    for thread in threads:
        if thread.is_alive():
            thread.join(max(0, deadline - time.monotonic()))
    return [thread for thread in threads if thread.is_alive()]
