"""The stacks of one worker's threads and waiting coroutines, as text."""

import gc
import linecache
import sys
import threading
import types
from collections.abc import Iterator
from types import FrameType
from typing import Any

from rpcfast._monitor.waits import Requests, list_requests, loop_running_in
from rpcfast._rpc.agent import Agent
from rpcfast._rpc.plugins import CallInfo
from rpcfast.profiler._frames import call_served_in, line_of, outermost_first, program_frames
from rpcfast.profiler._output import printable
from rpcfast.profiler._samples import thread_contexts

_NAMED = 3  # of the threads or tasks that have one stack
_RESUMABLE = types.CoroutineType, types.GeneratorType, types.AsyncGeneratorType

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
    tops, contexts = sys._current_frames(), thread_contexts()
    del tops[threading.get_ident()]
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    keys = {id(request["task"]): key for key, request in requests.items()}
    loops = []
    for ident, top in tops.items():
        served = _key_of(call_served_in(contexts.get(ident)))
        yield f"Thread {names.get(ident, ident)}", served, outermost_first(top)
        loops.append(loop_running_in(top))
    for loop in filter(None, loops):
        import asyncio

        for task in asyncio.all_tasks(loop) - {asyncio.current_task(loop)}:
            key = keys.get(id(task))
            if key is None and hasattr(task, "get_context"):  # from Python 3.12
                key = _key_of(call_served_in(task.get_context()))
            yield f"Coroutine {task.get_name()}", key, _awaiting(task.get_coro())


def _key_of(call: CallInfo | None) -> Any:
    return call and (call.peer.name, call.id)


def _awaiting(awaitable: Any) -> list[FrameType]:
    frames = []
    while awaitable is not None:
        if not isinstance(awaitable, _RESUMABLE):
            # Such as the object that `anext` makes, or one of our wrappers around a coroutine.
            inside = gc.get_referents(awaitable)
            awaitable = next((each for each in inside if isinstance(each, _RESUMABLE)), None)
            continue
        prefix = ("cr", "gi", "ag")[_RESUMABLE.index(type(awaitable))]
        frames.append(getattr(awaitable, f"{prefix}_frame"))
        awaitable = getattr(awaitable, "gi_yieldfrom" if prefix == "gi" else f"{prefix}_await")
    return [frame for frame in frames if frame is not None]
