"""`connect`: this process uses a running group without becoming one of its members."""

import contextlib
import math
import os
import time
from types import TracebackType

from rpcfast._cluster import tuning
from rpcfast._cluster.monitor_client import find_group
from rpcfast._config.options import Options
from rpcfast._config.worker_info import FIRST_CLIENT_RANK
from rpcfast._rpc.arguments import seconds_from
from rpcfast._worker import lifecycle
from rpcfast._worker.worker import Worker
from rpcfast.errors import CallTimeout, RpcError, StartupError


class Connection:
    """What `connect` returns. The end of its `with` block is `shutdown()`."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def __enter__(self) -> "Connection":
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if _current_worker() is self._worker:  # or else the block has called `shutdown` itself
            lifecycle.shutdown(graceful=error is None)


def connect(url: str, *, secret: str | bytes | None = None, timeout: float = -1) -> Connection:
    """Attach this process to a running group as a client, until `shutdown` or a `with` block's end.

    A client makes calls, holds RRefs, and uses and starts services and Executors. It is not among
    `get_worker_infos()`, is given no service or task, and nothing waits for it. Raises
    StartupError if no group is at `url` within `timeout` seconds (-1 is as long as `init_rpc`
    waits, and 0 is no limit).
    """
    if not isinstance(url, str):
        raise TypeError(f"url must be a str, as in 'tcp://HOST:PORT', not {url!r}")
    options = Options(init_method=url if "://" in url else f"tcp://{url.strip()}", secret=secret)
    usual = options.rpc_timeout if options.init_timeout is None else options.init_timeout
    deadline = time.monotonic() + seconds_from(timeout, usual)
    if _current_worker() is not None:
        raise RpcError("rpcfast is already initialized. Call shutdown first.")
    options.init_method = find_group(options.init_method, secret, deadline)
    options.init_timeout = _seconds_until(deadline)
    # Never used again, so that a late call to one client cannot reach another.
    name, rank = f"client-{os.urandom(6).hex()}", int.from_bytes(os.urandom(4)) % FIRST_CLIENT_RANK
    worker = lifecycle.start_worker(name, FIRST_CLIENT_RANK + rank, None, options)
    try:
        _wait_until_reached(worker, deadline)
    except BaseException:
        lifecycle.shutdown(graceful=False)
        raise
    return Connection(worker)


def _current_worker() -> Worker | None:
    try:
        return lifecycle.current_worker()
    except RpcError:
        return None


def _seconds_until(deadline: float) -> float:
    """As a timeout, for which 0 is no limit. A group that was found late still gets its chance."""
    left = max(deadline - time.monotonic(), tuning.LEAST_CONNECT_SECONDS)
    return 0 if left == math.inf else left


def _wait_until_reached(worker: Worker, deadline: float) -> None:
    with contextlib.suppress(CallTimeout):
        if worker.group.reached.wait(_seconds_until(deadline) or None):
            return
    if not worker.group.membership.live:
        raise StartupError(
            f"Cannot reach the members of the group at {worker.options.init_method}. They have "
            "just ended, or a firewall blocks their own ports."
        )
    raise StartupError(
        f"The group at {worker.options.init_method} did not connect back to this process, at "
        f"{worker.group.own_endpoint}. A client needs one inbound TCP port, on which its replies "
        "come, and must reach the port of each member. Behind a firewall or NAT, open or forward "
        "a port, and name it in RPCFAST_PORT_RANGE and RPCFAST_ADVERTISE_ADDRESS."
    )
