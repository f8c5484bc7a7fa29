"""What a visitor runs inside a group to see its state or to profile it.

The functions here are called by name from other processes, so they are part of the protocol.
They ask by errands, which do not queue behind busy handlers, and nobody waits past `patience`.
"""

import heapq
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from operator import itemgetter
from typing import Any

from rpcfast._cluster.membership import Member
from rpcfast._observe.observer import paused
from rpcfast._rpc.agent import current_agent
from rpcfast._runtime.future import Future
from rpcfast._worker.debug_info import describe_worker
from rpcfast._worker.lifecycle import current_worker
from rpcfast.errors import RpcError
from rpcfast.profiler import _group as captures

LONGEST_CALLS = 10
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_seconds = itemgetter("seconds")


def own_facts() -> dict[str, Any]:
    """This worker's counts, with only the longest of its calls: there may be millions."""
    facts = describe_worker(current_worker())
    calls_in, calls_out = facts["calls_in"], facts["calls_out"]
    longest_to: dict[str, dict[str, Any]] = {}
    for call in sorted(calls_out, key=_seconds):
        longest_to[call["callee"]] = call
    return facts | {
        "calls_in": len(calls_in),
        "calls_out": len(calls_out),
        "longest_in": heapq.nlargest(LONGEST_CALLS, calls_in, key=_seconds),
        "longest_out": list(longest_to.values()),
        "main_thread": _main_thread(),
        "clock": time.monotonic(),
    }


def _main_thread() -> str:
    """The line of the program that the main thread is on, and what it called here, if anything."""
    top = sys._current_frames().get(threading.main_thread().ident or 0)
    entered = ""
    for frame, line in traceback.walk_stack(top) if top else ():
        code = frame.f_code
        if code.co_filename.startswith(_PACKAGE):
            entered = code.co_name
        elif not code.co_filename.startswith("<frozen"):
            where = f"{os.path.basename(code.co_filename)}:{line}"
            return f"{entered} at {where}" if entered else f"{where} in {code.co_name}"
    return entered


def _system_call(
    uid: int, patience: float, function: Callable[..., Any], *args: Any
) -> Future[Any]:
    agent = current_agent()
    try:
        return agent.caller.call(agent.peers[uid], None, function, args, None, patience)
    except RpcError as error:
        failed: Future[Any] = Future()
        failed.set_exception(error)
        return failed


def _ask_all(
    uids: Iterable[int], patience: float, function: Callable[..., Any], *args: Any
) -> tuple[dict[int, Any], dict[int, BaseException]]:
    asked = {uid: _system_call(uid, patience, function, *args) for uid in uids}
    errors = {uid: error for uid, call in asked.items() if (error := call.exception())}
    return {uid: call.value() for uid, call in asked.items() if uid not in errors}, errors


def _members() -> tuple[list[Member], list[Member], list[Any]]:
    membership = current_worker().group.membership

    def read() -> tuple[list[Member], list[Member], list[Any]]:
        former = [card for card in membership.gone.values() if card]
        return list(membership.live.values()), former, membership.history()

    return current_agent().control.ask(read)


def world_size() -> int | None:
    return current_worker().world_size


def survey(patience: float) -> dict[str, Any]:
    """Each worker's identity, with its `facts` or with the `state` and `reason` it gave none."""
    with paused():
        answers, errors = _ask_all([card.uid for card in _members()[0]], patience, own_facts)
    live, former, history = _members()
    endings = {fact[1]: fact[2:] for fact in history if fact[0] == "gone"}
    workers = {}
    for card in former + live:  # a restarted worker replaces its earlier self
        row = {"uid": card.uid, "name": card.name, "rank": card.rank}
        row |= {"host": card.host, "pid": card.pid}
        if card.uid in endings:
            reason, left = endings[card.uid]
            row |= {"state": "left" if left else "lost", "reason": reason}
        elif card.uid in answers:
            row["facts"] = answers[card.uid]
        elif card.uid in errors:
            row |= {"state": "not answering", "reason": str(errors[card.uid])}
        else:  # it joined just now
            continue
        workers[card.name] = row
    rows = [row for row in workers.values() if row.get("state") != "left"]
    return {"world_size": world_size(), "workers": rows}


def start_captures(
    patience: float, token: str, lease_seconds: float, settings: dict[str, Any]
) -> tuple[dict[int, str], dict[str, str]]:
    """Return the names of the workers that began, by uid, and why each of the others did not."""
    names = {card.uid: card.name for card in _members()[0]}
    with paused():
        began, errors = _ask_all(
            names, patience, captures.start_capture, token, lease_seconds, settings
        )
    return {uid: names[uid] for uid in began}, {names[u]: str(e) for u, e in errors.items()}


def finish_captures(
    patience: float, token: str, names: dict[int, str]
) -> tuple[list[tuple[captures.Capture, int]], dict[str, str]]:
    """Return each capture with the shift of its clock, and why each of the others is missing."""
    known = names.keys() & current_agent().peers.keys()
    shifted = []
    with paused():
        finished, errors = _ask_all(known, patience, captures.finish_capture, token)
        for uid, capture in finished.items():
            try:
                shifted.append(
                    (capture, captures.clock_shift(partial(_system_call, uid, patience)))
                )
            except RpcError as error:
                errors[uid] = error
    missing = {names[uid]: "it was lost" for uid in names.keys() - known}
    return shifted, missing | {names[uid]: str(error) for uid, error in errors.items()}


def cancel_captures(token: str) -> None:
    with paused():
        for card in _members()[0]:
            _system_call(card.uid, 1, captures.cancel_capture, token).add_done_callback(
                Future.exception
            )
