"""What a monitor runs inside a group to see its state.

The functions here are called by name from other processes, so they are part of the protocol. They
ask by system calls, which do not queue behind busy handlers, and nobody waits past `timeout`.

Beside a busy thread, each read of a file costs a whole switch interval. So a worker shortens that
before it imports what it needs to answer.
"""

from collections.abc import Callable
from typing import Any

from rpcfast._cluster.membership import Cause, Member
from rpcfast._observe.observer import paused
from rpcfast._rpc.agent import current_agent
from rpcfast._rpc.system_calls import ask_all
from rpcfast._services.api import list_services
from rpcfast._worker.lifecycle import current_worker
from rpcfast.profiler._frames import short_switch_interval


def own_facts(with_sizes: bool = False, with_counters: bool = False) -> dict[str, Any]:
    with paused(), short_switch_interval():
        from rpcfast._monitor.worker_report import gather

        return gather(with_sizes, with_counters)


def own_stacks(library_frames: bool) -> str:
    with paused(), short_switch_interval():
        from rpcfast._monitor.stacks import describe_stacks

        return describe_stacks(current_agent(), library_frames)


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
        answers, errors = ask_all(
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
