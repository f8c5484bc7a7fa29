"""The stacks of one worker's threads and waiting coroutines, as text."""

import gc
import linecache
import operator
import threading
import types
from collections.abc import Iterator
from contextvars import Context
from functools import partial
from types import FrameType
from typing import Any

from rpcfast._monitor.waits import Requests, list_requests, loop_running_in
from rpcfast._rpc.agent import Agent
from rpcfast._rpc.plugins import CallInfo
from rpcfast.profiler._frames import (
    call_served_in,
    line_of,
    other_threads,
    program_frames,
)
from rpcfast.profiler._output import printable
from rpcfast.profiler._samples import read_at_once

_NAMED = 3  # of the threads or tasks that have one stack
_FRAME_AND_AWAITED = {
    types.CoroutineType: operator.attrgetter("cr_frame", "cr_await"),
    types.GeneratorType: operator.attrgetter("gi_frame", "gi_yieldfrom"),
    types.AsyncGeneratorType: operator.attrgetter("ag_frame", "ag_await"),
}

Stack = tuple[tuple[str, int, str], ...]  # each frame's file, line and function


def describe_stacks(agent: Agent, library_frames: bool) -> str:
    """Equal stacks are shown once. Those that serve a call come first."""
    requests = list_requests(agent)
    awaited = {
        call["parent"]: f"{call['function']} on {call['callee']}"
        for call in agent.caller.describe_calls()
        if call["waited"]
    }
    folded: dict[Stack, list[str]] = {}
    serving: set[Stack] = set()
    idle = 0
    for owner, key, frames in _threads_and_tasks(requests):
        shown = frames if library_frames else program_frames(frames, key in requests)
        stack = tuple((f.f_code.co_filename, line_of(f), f.f_code.co_qualname) for f in shown)
        if request := requests.get(key):
            serving.add(stack)
            owner += f", serving {request['function']} for {request['caller']}"
            owner += f" ({request['seconds']:.1f} s)"
            if request["stage"] == "blocking the loop":
                owner += ", blocking the asyncio loop"
            if key in awaited:
                owner += f", waiting for {awaited[key]}"
        elif not stack:
            idle += 1
            continue
        folded.setdefault(stack, []).append(owner)
    blocks = [_block(folded[each], each) for each in sorted(folded, key=lambda s: s not in serving)]
    if idle:
        blocks.append(f"Other threads and coroutines, in the library's own code: {idle}")
    return "\n\n".join(blocks) + "\n"


def _block(owners: list[str], stack: Stack) -> str:
    lines = owners[:_NAMED]
    if len(owners) > _NAMED:
        lines.append(f"and {len(owners) - _NAMED} more with this stack, {len(owners)} in all")
    repeats = 0
    for index, (file, line, function) in enumerate(stack):
        if index and stack[index] == stack[index - 1]:
            repeats += 1
            if stack[index + 1 : index + 2] != (stack[index],):
                lines.append(f"  [and {repeats} more of that frame]")
                repeats = 0
            continue
        lines.append(f'  File "{file}", line {line}, in {function}')
        if source := linecache.getline(file, line).strip():
            lines.append(f"    {source}")
    if not stack:
        lines.append("  (in compiled code, or in a library)")
    return "\n".join(map(printable, lines))


def _threads_and_tasks(requests: Requests) -> Iterator[tuple[str, Any, list[FrameType]]]:
    """Each one's name, the key of the request that it serves, and its frames."""
    threads = other_threads()
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    keys = {id(request["task"]): key for key, request in requests.items()}
    loops = []
    for ident, (frames, context) in threads.items():
        yield f"Thread {names.get(ident, ident)}", _key_of(call_served_in(context)), frames
        loops.append(loop_running_in(frames))
    for loop in filter(None, loops):
        import asyncio

        tasks = list(asyncio.all_tasks(loop) - {asyncio.current_task(loop)})
        contexts = [getattr(task, "get_context", Context)() for task in tasks]  # from Python 3.12
        copies = read_at_once(map(Context.copy, contexts))
        stacks = _awaiting([task.get_coro() for task in tasks])
        for task, context, frames in zip(tasks, copies, stacks, strict=True):
            key = keys.get(id(task)) or _key_of(call_served_in(context))
            yield f"Coroutine {task.get_name()}", key, frames


def _key_of(call: CallInfo | None) -> Any:
    return call and (call.peer.name, call.id)


def _awaiting(coroutines: list[Any]) -> list[list[FrameType]]:
    """The frames of each. They are read level by level, since each reading stops all threads."""
    stacks: list[list[FrameType]] = [[] for _ in coroutines]
    level = list(zip(stacks, map(_resumable_in, coroutines), strict=True))
    while level := [pair for pair in level if pair[1] is not None]:
        reads = [partial(_FRAME_AND_AWAITED[type(each)], each) for _, each in level]
        for place, (frame, awaited) in enumerate(read_at_once(map(operator.call, reads))):
            stack = level[place][0]
            stack += [frame] if frame else []
            level[place] = stack, _resumable_in(awaited)
    return stacks


def _resumable_in(awaitable: Any) -> Any:
    if awaitable is None or type(awaitable) in _FRAME_AND_AWAITED:
        return awaitable
    # Such as the object that `anext` makes, or one of our wrappers around a coroutine.
    inside = gc.get_referents(awaitable)
    return next((each for each in inside if type(each) in _FRAME_AND_AWAITED), None)
