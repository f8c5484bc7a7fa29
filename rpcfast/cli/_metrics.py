"""`rpcfast metrics`: prints a group's metrics, or serves them to Prometheus."""

import argparse
import signal
import sys
import threading
from typing import Any

from rpcfast import monitor
from rpcfast._monitor import prometheus
from rpcfast.cli._arguments import Exit
from rpcfast.errors import RpcError
from rpcfast.profiler._output import printable


def main(arguments: argparse.Namespace) -> int:
    # Asked at once, so that a wrong address or secret is an error and not an empty dashboard.
    text = monitor.metrics(arguments.join, timeout=arguments.timeout)
    if arguments.port is None:
        print(text, end="")
        return Exit.OK
    one_at_a_time = threading.Lock()  # anyone who can connect can scrape, and the group has work

    def survey() -> list[dict[str, Any]] | None:
        try:
            with one_at_a_time:
                return monitor._survey_for_metrics(arguments.join, None, arguments.timeout)
        except RpcError as error:
            print(printable(f"rpcfast metrics: {error}"), file=sys.stderr)
            return None

    host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
    try:
        port = prometheus.serve(arguments.host, arguments.port, survey)
    except OSError as error:
        raise OSError(f"Cannot listen on {host}:{arguments.port}: {error}") from None
    print(f"Serving metrics at http://{host}:{port}/metrics", flush=True)
    while True:
        signal.pause()
