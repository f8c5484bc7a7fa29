"""What one worker's calls are waiting for. `deadlocks.py` joins the accounts of all workers."""

import heapq
import sys
import threading
from operator import attrgetter, itemgetter
from types import FrameType
from typing import Any

from rpcfast._monitor.tuning import BLOCKED_LOOP_SECONDS, LONGEST_CALLS, WAITS_PER_PEER
from rpcfast._rpc.agent import Agent
from rpcfast.profiler._frames import call_served_in, other_threads
from rpcfast.profiler._samples import read_at_once

Requests = dict[tuple[str, int], dict[str, Any]]  # by the caller's name and its id for the call
_seconds = itemgetter("seconds")


def loop_running_in(frames: list[FrameType]) -> Any:
    """The asyncio loop that a thread is running, if any."""
    loops = sys.modules.get("asyncio.base_events")
    code = loops and hasattr(loops, "BaseEventLoop") and loops.BaseEventLoop.run_forever.__code__
    found = [each for each in frames if each.f_code is code][:1]
    selves = map(itemgetter("self"), map(attrgetter("f_locals"), found))
    return read_at_once(selves)[0] if found else None


def list_requests(agent: Agent) -> Requests:
    requests = {
        (peer.name, request["id"]): request | {"caller": peer.name}
        for peer in agent.live_peers(clients=True)
        for request in agent.callee.describe_requests(peer)
    }
    if any(request["task"] is not None for request in requests.values()):
        _mark_blocked_loop(requests)
    return requests


def _mark_blocked_loop(requests: Requests) -> None:
    """If one coroutine blocks the handlers' loop, tell it from those that it holds up."""
    import asyncio

    for thread in threading.enumerate():
        if thread.name != "rpcfast-asyncio" or thread.ident is None:
            continue
        view = other_threads().get(thread.ident)
        loop = view and loop_running_in(view.frames)
        if loop is None:
            continue
        task, ran = asyncio.current_task(loop), threading.Event()
        try:
            loop.call_soon_threadsafe(ran.set)
        except RuntimeError:  # it has just closed
            continue
        if ran.wait(BLOCKED_LOOP_SECONDS) or asyncio.current_task(loop) is not task:
            continue
        view = other_threads().get(thread.ident)
        call = call_served_in(view.context) if view else None
        caller, number = (None, None) if call is None else (call.peer.name, call.id)
        for key, request in requests.items():
            if key == (caller, number):
                request["stage"] = "blocking the loop"
            elif request["task"] is not None:
                behind = {"reason": "the blocked asyncio loop", "caller": caller, "id": number}
                request["behind"] = behind


def describe_waits(agent: Agent) -> dict[str, Any]:
    """Plain data of a bounded size, however many calls there are."""
    requests, calls = list_requests(agent), agent.caller.describe_calls()

    def shown(request: dict[str, Any]) -> dict[str, Any]:
        behind = request["behind"]
        if behind is not None:
            holder = requests.get((behind["caller"], behind["id"]))
            behind = behind | {"function": holder and holder["function"]}
        keys = "id", "caller", "function", "seconds", "stage"
        return {key: request[key] for key in keys} | {"behind": behind}

    held: dict[str, list[dict[str, Any]]] = {}
    queues: dict[Any, dict[str, Any]] = {}
    for request in requests.values():
        if (behind := request["behind"]) is None:
            continue
        if behind["id"] is not None:
            held.setdefault(request["caller"], []).append(request)
        # Each of a thread's calls waits for the one before it, which makes one queue, not many.
        holder = requests.get((behind["caller"], behind["id"]))
        is_chained = holder is not None and holder["behind"] is not None
        key = behind["reason"], None if is_chained else (behind["caller"], behind["id"])
        queues.setdefault(key, {"first": request, "count": 0})["count"] += 1
    nested: dict[str, list[dict[str, Any]]] = {}
    for call in calls:
        if call["waited"] and call["parent"] in requests:
            nested.setdefault(call["callee"], []).append(call)
    longest_to = {call["callee"]: call for call in sorted(calls, key=_seconds) if _is_users(call)}
    users = [request for request in requests.values() if _is_users(request)]
    return {
        "calls_in": len(users),
        "calls_out": sum(map(_is_users, calls)),
        "calls_batching": sum(request["stage"] == "batching" for request in users),
        "longest_in": [shown(each) for each in heapq.nlargest(LONGEST_CALLS, users, key=_seconds)],
        "longest_out": [
            {key: call[key] for key in ("id", "callee", "function", "seconds")}
            for call in longest_to.values()
        ],
        "queues": [
            shown(queue["first"]) | {"count": queue["count"]}
            for queue in heapq.nlargest(LONGEST_CALLS, queues.values(), key=itemgetter("count"))
        ],
        "held": [shown(each) for some in held.values() for each in some[:WAITS_PER_PEER]],
        "nested": [
            shown(requests[call["parent"]]) | {"awaits": (call["callee"], call["id"])}
            for some in nested.values()
            for call in some[:WAITS_PER_PEER]
        ],
    }


def _is_users(call: dict[str, Any]) -> bool:
    return not call["is_system"]
