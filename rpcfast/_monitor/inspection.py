"""What a monitor runs inside a group to see its state or to profile it.

The functions here are called by name from other processes, so they are part of the protocol. They
ask by system calls, which do not queue behind busy handlers, and nobody waits past `timeout`.

Beside a busy thread, each read of a file costs a whole switch interval. So a worker shortens that
before it imports what it needs to answer.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from rpcfast._cluster.membership import Cause, Member
from rpcfast._observe.observer import paused
from rpcfast._rpc.agent import current_agent
from rpcfast._runtime.future import Future
from rpcfast._services.api import list_services
from rpcfast._worker.lifecycle import current_worker
from rpcfast.errors import RpcError, WorkerLost
from rpcfast.profiler import _group as captures
from rpcfast.profiler._frames import short_switch_interval


def own_facts(with_sizes: bool = False, with_counters: bool = False) -> dict[str, Any]:
    with paused(), short_switch_interval():
        from rpcfast._monitor.worker_report import gather

        return gather(with_sizes, with_counters)


def own_stacks(library_frames: bool) -> str:
    with paused(), short_switch_interval():
        from rpcfast._monitor.stacks import describe_stacks

        return describe_stacks(current_agent(), library_frames)


def _system_call(uid: int, timeout: float, function: Callable[..., Any], *args: Any) -> Future[Any]:
    agent = current_agent()
    try:
        if (peer := agent.peers.get(uid)) is None:
            raise WorkerLost("It was lost.")
        return agent.caller.call(peer, None, function, args, None, timeout)
    except RpcError as error:
        failed: Future[Any] = Future()
        failed.set_exception(error)
        return failed


def _ask_all(
    uids: Iterable[int], timeout: float, function: Callable[..., Any], *args: Any
) -> tuple[dict[int, Any], dict[int, BaseException]]:
    asked = {uid: _system_call(uid, timeout, function, *args) for uid in uids}
    errors = {uid: error for uid, call in asked.items() if (error := call.exception())}
    return {uid: call.value() for uid, call in asked.items() if uid not in errors}, errors


def _members() -> tuple[list[Member], list[Member], list[Any]]:
    membership = current_worker().group.membership

    def read() -> tuple[list[Member], list[Member], list[Any]]:
        former = [member for member in membership.gone.values() if member]
        return list(membership.live.values()), former, membership.history()

    return current_agent().control.ask(read)


def world_size() -> int | None:
    return current_worker().world_size


def survey(timeout: float, question: Callable[..., Any], *args: Any) -> dict[str, Any]:
    """Each worker's identity, with its `answer`, or the `state` and `reason` it gave none."""
    with paused():
        answers, errors = _ask_all(
            [member.uid for member in _members()[0]], timeout, question, *args
        )
    live, former, history = _members()
    departures = {fact[1]: fact[2:] for fact in history if fact[0] == "gone"}
    workers = {}
    for member in former + live:  # a restarted worker replaces its earlier self
        row = {"uid": member.uid, "name": member.name, "rank": member.rank}
        row |= {"host": member.host, "pid": member.pid}
        if member.uid in departures:
            reason, cause = departures[member.uid]
            row |= {"state": "left" if cause == Cause.LEFT else "lost", "reason": reason}
        elif member.uid in answers:
            row["answer"] = answers[member.uid]
        elif member.uid in errors:
            row |= {"state": "not answering", "reason": str(errors[member.uid])}
        else:  # it joined just now
            continue
        workers[member.name] = row
    rows = [row for row in workers.values() if row.get("state") != "left"]
    rows.sort(key=lambda row: (row["rank"], row["name"]))
    return {"world_size": world_size(), "workers": rows}


def survey_with_services(timeout: float) -> dict[str, Any]:
    return survey(timeout, own_facts, True) | {"services": list_services()}


def survey_for_metrics(timeout: float) -> list[dict[str, Any]]:
    return survey(timeout, own_facts, True, True)["workers"]


def start_captures(
    timeout: float, token: str, lease_seconds: float, settings: dict[str, Any]
) -> tuple[dict[int, str], dict[str, str]]:
    """Return the names of the workers that began, by uid, and why each of the others did not."""
    names = {member.uid: member.name for member in _members()[0]}
    with paused():
        began, errors = _ask_all(
            names, timeout, captures.start_capture, token, lease_seconds, settings
        )
    return {uid: names[uid] for uid in began}, {names[u]: str(e) for u, e in errors.items()}


def finish_captures(
    timeout: float, token: str, names: dict[int, str]
) -> tuple[list[tuple[captures.Capture, int]], dict[str, str]]:
    """Return each capture with the shift of its clock, and why each of the others is missing."""
    known = names.keys() & current_agent().peers.keys()
    shifted = []
    with paused():
        finished, errors = _ask_all(known, timeout, captures.finish_capture, token)
        for uid, capture in finished.items():
            try:
                shifted.append((capture, captures.clock_shift(partial(_system_call, uid, timeout))))
            except RpcError as error:
                errors[uid] = error
    missing = {names[uid]: "it was lost" for uid in names.keys() - known}
    return shifted, missing | {names[uid]: str(error) for uid, error in errors.items()}


def cancel_captures(token: str) -> None:
    with paused():
        for member in _members()[0]:
            _system_call(member.uid, 1, captures.cancel_capture, token).add_done_callback(
                Future.exception
            )
