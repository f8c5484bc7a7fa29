"""Looks into a running group from outside: with its secret, without a rank."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from rpcfast._cluster.monitor_client import query_group
from rpcfast._config.checks import check_seconds
from rpcfast._monitor import inspection, py_spy
from rpcfast._monitor.status import answers_in, make_report
from rpcfast._monitor.tuning import QUERY_SECONDS, RATE_SECONDS
from rpcfast.errors import CallTimeout
from rpcfast.profiler import _group as captures
from rpcfast.profiler._output import printable

__all__ = ["metrics", "profile", "stacks", "status"]


def _ask(
    url: str, secret: str | bytes | None, timeout: float, function: Callable[..., Any], *args: Any
) -> Any:
    try:
        return query_group(url, function, args, secret=secret, timeout=timeout + QUERY_SECONDS)
    except CallTimeout as error:
        raise py_spy.with_advice(error) from None


def status(url: str, *, secret: str | bytes | None = None, timeout: float = 2) -> dict[str, Any]:
    """The group at `url` as plain data: its `world_size`, `workers`, `longest_calls`, `queues`,
    `deadlocks` and `services`.

    Rates are measured over half a second. A worker that gives no answer within `timeout` seconds
    has the state "not answering", and None for its counts.
    """
    check_seconds("timeout", timeout, positive=True)
    due = time.monotonic() + RATE_SECONDS
    first = _ask(url, secret, timeout, inspection.survey, RATE_SECONDS, inspection.own_facts)
    time.sleep(max(RATE_SECONDS / 2, due - time.monotonic()))
    second = _ask(url, secret, timeout, inspection.survey_with_services, timeout)
    if answers_in(second).keys() - answers_in(first).keys():  # it was slow, so it has no rates yet
        time.sleep(RATE_SECONDS)
        first, second = second, _ask(url, secret, timeout, inspection.survey_with_services, timeout)
    return make_report(first, second)


def stacks(
    url: str,
    *,
    secret: str | bytes | None = None,
    timeout: float = 2,
    library_frames: bool = False,
) -> dict[str, str]:
    """By worker, the stack of each thread and waiting coroutine, with the call that it serves.

    Equal stacks are shown once, and rpcfast's own frames only with `library_frames`. The text of a
    worker that gives no answer within `timeout` seconds says so.
    """
    check_seconds("timeout", timeout, positive=True)
    question = inspection.own_stacks, bool(library_frames)
    texts = {}
    for row in _ask(url, secret, timeout, inspection.survey, timeout, *question)["workers"]:
        if "answer" in row:
            texts[row["name"]] = row["answer"]
        elif row["state"] == "lost":
            texts[row["name"]] = printable(f"It is lost: {row['reason']}") + "\n"
        else:
            advice = printable(py_spy.advice_for(row["host"], row["pid"]))
            texts[row["name"]] = f"It is not answering. {advice}\n"
    return texts


def metrics(url: str, *, secret: str | bytes | None = None, timeout: float = 2) -> str:
    """Every worker's counters and gauges, as Prometheus text. It needs the extra `prometheus`."""
    from rpcfast._monitor import prometheus

    check_seconds("timeout", timeout, positive=True)
    return prometheus.as_text(_survey_for_metrics(url, secret, timeout))


def _survey_for_metrics(url: str, secret: str | bytes | None, timeout: float) -> Any:
    return _ask(url, secret, timeout, inspection.survey_for_metrics, timeout)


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
    check_seconds("seconds", seconds, positive=True)
    check_seconds("timeout", timeout, positive=True)
    return captures.capture_group(partial(_ask, url, secret), seconds, timeout, settings)
