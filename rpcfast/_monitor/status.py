"""Makes the report of `monitor.status` from two surveys of a group. It does no I/O."""

import heapq
from operator import itemgetter
from typing import Any

from rpcfast._monitor.deadlocks import find_deadlocks
from rpcfast._monitor.tuning import LONGEST_CALLS

_FACTS = (
    "calls_in",
    "calls_out",
    "calls_served",
    "calls_interrupted",
    "calls_batching",
    "batches",
    "streams",
    "bytes_sent",
    "bytes_received",
    "reconnections",
    "main_thread",
    "rss_bytes",
    "owned_rref_bytes",
    "owned_rref_bytes_complete",
    "largest_rrefs",
)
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
    "cpu_percent": "cpu_seconds",
}
_REPLICA_FACTS = "queued", "running", "served", "refused"
_seconds = itemgetter("seconds")


def answers_in(survey: dict[str, Any]) -> dict[int, dict[str, Any]]:
    """By uid, which tells a restarted worker from its earlier self."""
    return {row["uid"]: row["answer"] for row in survey["workers"] if "answer" in row}


def make_report(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    rows, earlier = second["workers"], answers_in(first)
    now = {row["name"]: row["answer"] for row in rows if "answer" in row}
    before = {row["name"]: earlier[row["uid"]] for row in rows if row["uid"] in earlier}
    queues = [{**queue, "callee": name} for name in now for queue in now[name]["queues"]]
    return {
        "world_size": second["world_size"],
        "workers": [_describe(row, before.get(row["name"])) for row in rows],
        "longest_calls": _longest_calls(now),
        "queues": heapq.nlargest(LONGEST_CALLS, queues, key=_seconds),
        "deadlocks": find_deadlocks(before, now),
        "services": [_with_figures(service, now) for service in second["services"]],
    }


def _with_figures(service: dict[str, Any], answered: dict[str, dict[str, Any]]) -> dict[str, Any]:
    replicas = []
    for replica in service["replicas"]:
        rows = answered.get(replica["owner"], {}).get("replicas", ())
        key = service["name"], replica["replica"]
        found: dict[str, Any] = next(
            (row for row in rows if (row["service"], row["replica"]) == key), {}
        )
        replicas.append(replica | {fact: found.get(fact) for fact in _REPLICA_FACTS})
    return service | {"replicas": replicas}


def _describe(row: dict[str, Any], before: dict[str, Any] | None) -> dict[str, Any]:
    facts = row.get("answer", {})
    worker = {key: row[key] for key in ("name", "rank", "host", "pid")}
    worker["state"] = row.get("state") or ("in shutdown" if facts["shutting_down"] else "running")
    worker["reason"] = row.get("reason")
    worker |= {key: facts.get(key) for key in _FACTS}
    worker |= {key: facts.get(source) for key, source in _RENAMED.items()}
    for rate, count in _RATES.items():
        worker[rate] = None
        if facts and before:
            scale = 100 if rate == "cpu_percent" else 1
            change = facts[count] - before[count]
            worker[rate] = scale * change / (facts["clock"] - before["clock"])
    return worker


def _longest_calls(answered: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    calls = []
    for name, facts in answered.items():
        calls += [{**call, "callee": name} for call in facts["longest_in"]]
        # Only the callers can tell what a silent worker owes them.
        calls += [
            {**call, "caller": name, "stage": "unanswered", "behind": None}
            for call in facts["longest_out"]
            if call["callee"] not in answered
        ]
    return heapq.nlargest(LONGEST_CALLS, calls, key=_seconds)
