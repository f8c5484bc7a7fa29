"""Reads other threads' stacks promptly, and tells the program's frames from the library's."""

import contextlib
import itertools
import os
import sys
import threading
from collections.abc import Iterator
from contextvars import Context
from types import FrameType
from typing import Any, NamedTuple

from rpcfast._rpc.plugins import CallInfo, call_being_served
from rpcfast.profiler._samples import read_at_once, thread_contexts
from rpcfast.profiler._tuning import SHORT_SWITCH_SECONDS

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = os.path.dirname(threading.__file__) + os.sep
# What starts threads, tasks and processes, and what the library's idle threads wait in.
_PLUMBING = (
    "<frozen runpy>",
    *(_STANDARD + name for name in ("threading.py", "selectors.py", "runpy.py")),
    *(_STANDARD + name + os.sep for name in ("asyncio", "concurrent", "multiprocessing")),
)

_open_blocks = 0  # how many threads are in `short_switch_interval`
_usual_switch_seconds = 0.0
_lock = threading.Lock()


class ThreadView(NamedTuple):
    frames: list[FrameType]  # outermost first
    context: Context  # a copy of the one that it is in


def other_threads() -> dict[int, ThreadView]:
    """By ident."""
    tops, contexts = sys._current_frames(), thread_contexts()
    del tops[threading.get_ident()]
    back: Any = itertools.repeat("f_back")
    chains = [
        itertools.takewhile(bool, itertools.accumulate(back, getattr, initial=top))
        for top in tops.values()
    ]
    copies = map(Context.copy, [contexts.get(ident, Context()) for ident in tops])
    found = read_at_once(zip(tops, map(list, chains), copies, strict=True))
    return {ident: ThreadView(frames[::-1], context) for ident, frames, context in found}


def line_of(frame: FrameType) -> int:
    """A loop's jump back, where a busy thread is often found, may have no line: take the loop's."""
    code, at, line = frame.f_code, frame.f_lasti, frame.f_lineno
    if line is not None:
        return line
    import dis

    jumps = {each.offset: each for each in dis.get_instructions(code) if each.opcode in dis.hasjrel}
    at = jumps[at].argval if at in jumps else at
    earlier = [number for start, _, number in code.co_lines() if number and start <= at]
    return earlier[-1] if earlier else code.co_firstlineno


def program_frames(frames: list[FrameType], is_serving: bool = False) -> list[FrameType]:
    """Leave out the library's frames, and those that only lead up to the program's first.

    What the library runs of the standard library is its own, unless a call asked for it.
    """
    kept: list[FrameType] = []
    is_called_by_library = False
    for frame in frames:
        if frame.f_code.co_filename.startswith(PACKAGE):
            # A spawned process, such as a worker that the library starts, begins in `python -c`.
            is_boot = len(kept) > 1 and kept[1].f_code.co_name == "spawn_main"
            if is_boot and all(map(_is_plumbing, kept[1:])):
                kept.clear()
            is_called_by_library |= not kept
        elif kept or not _is_plumbing(frame):
            kept.append(frame)
    if is_called_by_library and not is_serving and all(map(_is_standard, kept)):
        return []
    return kept


def _is_standard(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return file.startswith((_STANDARD, "<frozen ")) and f"-packages{os.sep}" not in file


def call_served_in(copy: Context) -> CallInfo | None:
    return copy.run(call_being_served)


def _is_plumbing(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PLUMBING) or (
        frame.f_globals.get("__package__") == "zmq.sugar"
    )


@contextlib.contextmanager
def short_switch_interval() -> Iterator[None]:
    """In this block, a thread that wants the GIL gets it at once, and not after 5 ms."""
    global _open_blocks, _usual_switch_seconds
    with _lock:
        if not _open_blocks:
            _usual_switch_seconds = sys.getswitchinterval()
        _open_blocks += 1
        _set_switch_interval(min(SHORT_SWITCH_SECONDS, _usual_switch_seconds))
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if not _open_blocks:
                _restore_switch_interval()


def _set_switch_interval(seconds: float) -> None:
    sys.setswitchinterval(seconds + 1e-7)  # Python rounds it down to a whole microsecond


def _restore_switch_interval() -> None:
    if abs(sys.getswitchinterval() - SHORT_SWITCH_SECONDS) < 1e-7:  # or the program has set its own
        _set_switch_interval(_usual_switch_seconds)


def _after_fork() -> None:
    global _open_blocks, _lock
    _lock = threading.Lock()
    if _open_blocks:
        _open_blocks = 0
        _restore_switch_interval()


os.register_at_fork(after_in_child=_after_fork)
