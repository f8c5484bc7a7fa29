"""Turns a survey of a group into the metric families of the Prometheus client library."""

import itertools
from collections.abc import Iterator
from typing import Any

from rpcfast.profiler._output import printable

try:
    from prometheus_client import CollectorRegistry, generate_latest, start_http_server
    from prometheus_client.core import (
        CounterMetricFamily,
        GaugeMetricFamily,
        HistogramMetricFamily,
    )
    from prometheus_client.utils import floatToGoString
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "Metrics need the extra 'prometheus'. "
        'In rpcfast\'s checkout, run: pip install ".[prometheus]"',
        name=error.name,
    ) from error

# Each metric's name, after "rpcfast_", with the fact that it shows and its help.
_COUNTERS = {
    "cpu_seconds": ("cpu_seconds", "Processor time of the worker's process."),
    "sent_bytes": ("bytes_sent", "Bytes sent to workers."),
    "received_bytes": ("bytes_received", "Bytes received from workers."),
    "calls_interrupted": ("calls_interrupted", "Calls that their callers interrupted."),
    "batches": ("batches", "Batches that batched functions have run."),
    "reconnections": ("reconnections", "Links that broke and were resumed."),
}
_GAUGES = {
    "resident_memory_bytes": ("rss_bytes", "Resident memory of the worker's process."),
    "calls_in": ("calls_in", "Calls that the worker has received and not answered."),
    "calls_out": ("calls_out", "Calls of the worker's that await their replies."),
    "streams": ("streams", "Open streams that the worker produces."),
    "owned_rrefs": ("num_owner_rrefs", "RRefs whose values the worker holds."),
    "owned_rref_bytes": ("owned_rref_bytes", "Bytes of the arrays and tensors in those values."),
}

_OF_REPLICAS = {
    "queued": (GaugeMetricFamily, "Calls that wait at a replica of a service."),
    "running": (GaugeMetricFamily, "Calls that a replica has started and not answered."),
    "served": (CounterMetricFamily, "Calls that a replica has taken and answered."),
    "refused": (CounterMetricFamily, "Calls that a replica has refused as Overloaded."),
}


class _Collector:
    def __init__(self, survey: Any) -> None:
        self._survey = survey

    def collect(self) -> Iterator[Any]:
        rows = self._survey()
        about = "Whether the group answered."
        yield GaugeMetricFamily("rpcfast_group_up", about, value=rows is not None)
        up = GaugeMetricFamily("rpcfast_worker_up", "Whether it answered.", labels=["worker"])
        for row in rows or ():
            up.add_metric([printable(row["name"])], "answer" in row)
        yield up
        workers = {printable(row["name"]): row["answer"] for row in rows or () if "answer" in row}
        for kind, table in (CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES):
            for name, (fact, about) in table.items():
                family = kind(f"rpcfast_{name}", about, labels=["worker"])
                for worker, facts in workers.items():
                    family.add_metric([worker], facts[fact])
                yield family
        yield from _call_families(workers)
        yield from _replica_families(workers)


def _call_families(workers: dict[str, dict[str, Any]]) -> list[Any]:
    """Each worker counts a bounded number of functions, with names of a bounded length."""
    labels = ["worker", "function"]
    served = CounterMetricFamily("rpcfast_calls_served", "Calls answered.", labels=labels)
    failed = CounterMetricFamily("rpcfast_calls_failed", "Calls that raised.", labels=labels)
    about = "Time from a call's arrival to its outcome."
    seconds = HistogramMetricFamily("rpcfast_call_seconds", about, labels=labels)
    for worker, facts in workers.items():
        bounds = [*map(floatToGoString, facts["bucket_seconds"]), "+Inf"]
        for function, (count, errors, total, buckets) in facts["counters"].items():
            # The library escapes quotes and line breaks, but UTF-8 cannot hold a lone surrogate.
            values = [worker, function.encode(errors="backslashreplace").decode()]
            served.add_metric(values, count)
            failed.add_metric(values, errors)
            cumulative = zip(bounds, itertools.accumulate(buckets), strict=True)
            seconds.add_metric(values, list(cumulative), total)
    return [served, failed, seconds]


def _replica_families(workers: dict[str, dict[str, Any]]) -> Iterator[Any]:
    for fact, (kind, about) in _OF_REPLICAS.items():
        labels = ["worker", "service", "replica"]
        family = kind(f"rpcfast_service_calls_{fact}", about, labels=labels)
        for worker, facts in workers.items():
            for row in facts["replicas"]:
                service = row["service"].encode(errors="backslashreplace").decode()
                family.add_metric([worker, service, str(row["replica"])], row[fact])
        yield family


def _registry(survey: Any) -> Any:
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_Collector(survey))
    return registry


def as_text(rows: list[dict[str, Any]]) -> str:
    return generate_latest(_registry(lambda: rows)).decode()


def serve(host: str, port: int, survey: Any) -> int:
    """Answer scrapes on a daemon thread. `survey()` gives the rows, or None. Returns the port."""
    server, _ = start_http_server(port, host, _registry(survey))
    return server.server_port
