"""Looks into a running group from outside: with its secret, without a rank."""

import heapq
import logging
import math
import numbers
import os
import time
from typing import Any

from rpcfast._cluster.monitor_client import query_group
from rpcfast._monitor import inspection
from rpcfast.errors import RpcError
from rpcfast.profiler import _group as captures

__all__ = ["profile", "status"]

log = logging.getLogger("rpcfast")
_SAMPLE_SECONDS = 0.5
_DOOR_SECONDS = 3  # for the way to the group and back, on top of the wait for its workers
_COLLECT_SECONDS = 60  # a capture may be large

_COUNTS = ("calls_in", "calls_out", "calls_served", "bytes_sent", "bytes_received", "main_thread")
_RENAMED = {
    "errors": "calls_failed",
    "owned_rrefs": "num_owner_rrefs",
    "held_rrefs": "num_user_rrefs",
}
_RATES = {
    "calls_per_second": "calls_served",
    "errors_per_second": "calls_failed",
    "bytes_sent_per_second": "bytes_sent",
    "bytes_received_per_second": "bytes_received",
}


def _check_seconds(name: str, value: object) -> None:
    if not isinstance(value, numbers.Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be finite and above 0, not {value}")


def status(url: str, *, secret: str | bytes | None = None, timeout: float = 2) -> dict[str, Any]:
    """The `world_size`, `workers` and `longest_calls` of the group at `url`, as plain data.

    Rates are measured over half a second. A worker that gives no answer within `timeout` seconds
    has the state "not answering", and None for its counts.
    """
    _check_seconds("timeout", timeout)

    def survey(patience: float) -> dict[str, Any]:
        limit = timeout + _DOOR_SECONDS
        return query_group(url, inspection.survey, (patience,), secret=secret, timeout=limit)

    due = time.monotonic() + _SAMPLE_SECONDS
    before = {row["uid"]: row.get("facts") for row in survey(_SAMPLE_SECONDS)["workers"]}
    time.sleep(max(0, due - time.monotonic()))
    now = survey(timeout)
    rows = sorted(now["workers"], key=lambda row: (row["rank"], row["name"]))
    return {
        "world_size": now["world_size"],
        "workers": [_describe(row, before.get(row["uid"])) for row in rows],
        "longest_calls": _longest_calls(rows),
    }


def _describe(row: dict[str, Any], before: dict[str, Any] | None) -> dict[str, Any]:
    facts = row.get("facts", {})
    worker = {key: row[key] for key in ("name", "rank", "host", "pid")}
    worker["state"] = row.get("state") or ("in shutdown" if facts["shutting_down"] else "running")
    worker["reason"] = row.get("reason")
    worker |= {key: facts.get(key) for key in _COUNTS}
    worker |= {key: facts.get(source) for key, source in _RENAMED.items()}
    for rate, count in _RATES.items():
        worker[rate] = None
        if facts and before:
            worker[rate] = (facts[count] - before[count]) / (facts["clock"] - before["clock"])
    return worker


def _longest_calls(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    answered = {row["name"]: row["facts"] for row in rows if "facts" in row}
    calls = []
    for name, facts in answered.items():
        calls += [{**call, "callee": name} for call in facts["longest_in"]]
        # Only the callers can tell what a silent worker owes them.
        calls += [
            {**call, "caller": name, "stage": "unanswered"}
            for call in facts["longest_out"]
            if call["callee"] not in answered
        ]
    return heapq.nlargest(inspection.LONGEST_CALLS, calls, key=lambda call: call["seconds"])


def profile(
    url: str,
    seconds: float,
    *,
    secret: str | bytes | None = None,
    timeout: float = 5,
    **settings: Any,
) -> captures.GroupProfile:
    """Profile every worker of the group at `url` for `seconds`, on one time line.

    `settings` are those of `rpcfast.profiler.profile`, and the result is read like one. Workers
    that did not begin within `timeout` seconds, or were lost, are in its `missing`.
    """
    _check_seconds("seconds", seconds)
    _check_seconds("timeout", timeout)
    captures.WorkerProfile(**settings)  # a bad setting is reported here, once
    token = os.urandom(8).hex()

    def ask(limit: float, function: Any, *args: Any) -> Any:
        return query_group(url, function, args, secret=secret, timeout=limit + _DOOR_SECONDS)

    try:
        lease = timeout + seconds + 300
        began, absent = ask(timeout, inspection.start_captures, timeout, token, lease, settings)
        time.sleep(seconds)
        patience = max(timeout, _COLLECT_SECONDS)
        shifted, lost = ask(2 * patience, inspection.finish_captures, patience, token, began)
    except KeyboardInterrupt:
        _cancel(url, secret, token)
        raise
    if absent:  # one that was only slow has begun since
        _cancel(url, secret, token)
    return captures.GroupProfile(shifted, {n: RpcError(why) for n, why in (absent | lost).items()})


def _cancel(url: str, secret: str | bytes | None, token: str) -> None:
    try:
        query_group(url, inspection.cancel_captures, (token,), secret=secret, timeout=_DOOR_SECONDS)
    except RpcError as error:
        log.warning("The workers will go on recording until their lease ends: %s", error)
