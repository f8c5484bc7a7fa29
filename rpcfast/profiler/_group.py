"""Profiles every worker of a running group at once, and merges the results.

`start_capture`, `finish_capture` and `read_clock` run on the workers, as ordinary calls; their
names and arguments are part of the protocol. `capture_group` drives them through any function
that can make such a call, so it also serves a process that is no member.
"""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from rpcfast._observe.observer import paused
from rpcfast._runtime.future import Future
from rpcfast.errors import RpcError
from rpcfast.profiler._profile import profile
from rpcfast.profiler._report import Report
from rpcfast.profiler._sinks import WANTS

if TYPE_CHECKING:
    from rpcfast.profiler._timelines import Timeline

# A worker forgets a capture this long after it should have been collected.
GRACE_SECONDS = 300.0
CLOCK_PROBES = 5

log = logging.getLogger("rpcfast")
_running: dict[str, tuple[profile, threading.Timer]] = {}


class Capture(NamedTuple):
    node: int
    worker: str
    wants: int
    start_ns: int
    events: bytes
    dropped: int


class _WorkerProfile(profile):
    """Each worker reports its own events, so none is asked to bring back those of its callees."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._wants &= ~WANTS["remote_events"]
        self._taps_starting_thread = False
        if self._aggregate or not self._all_threads:
            raise ValueError("A group is profiled with aggregate=False and all_threads=True")


def read_clock() -> int:
    return time.clock_gettime_ns(time.CLOCK_MONOTONIC)


def start_capture(token: str, lease_seconds: float, settings: dict[str, Any]) -> None:
    """Profile all that this worker does, until `finish_capture` or the end of the lease."""
    if token in _running:
        raise RpcError(f"Capture {token!r} is running already")
    prof, lease = _WorkerProfile(**settings), threading.Timer(lease_seconds, _abandon, (token,))
    lease.name, lease.daemon = "rpcfast-capture", True
    prof.start()
    _running[token] = prof, lease
    lease.start()


def _abandon(token: str) -> profile | None:
    entry = _running.pop(token, None)
    if entry is None:
        return None
    entry[1].cancel()
    entry[0].stop()
    return entry[0]


def cancel_capture(token: str) -> None:
    _abandon(token)


def finish_capture(token: str) -> Capture:
    prof = _abandon(token)
    if prof is None:
        raise RpcError(f"Capture {token!r} is not running here; its lease may have ended")
    sink = prof._started()
    return Capture(sink.node, sink.worker, prof._wants, prof._start_ns, sink.packed(), sink.dropped)


class GroupProfile(Report):
    """Captures on one time line. Each comes with the ns that take its clock to a common one.

    `missing` has the error of each worker that gave no capture, by name.
    """

    def __init__(
        self, captures: list[tuple[Capture, int]], missing: Mapping[str, BaseException]
    ) -> None:
        from rpcfast.profiler._timelines import Timeline, align_roots, expand, unpack_events

        self.missing = dict(missing)
        self._dropped = sum(capture.dropped for capture, _ in captures)
        origin = min((capture.start_ns + shift for capture, shift in captures), default=0)
        self._roots = []
        for capture, shift in captures:
            self._wants |= capture.wants
            buffer = unpack_events(capture.events, capture.wants)
            self._roots.append(Timeline(buffer, capture.node, capture.worker, shift - origin))
        align_roots(self._roots)
        for root in self._roots:
            expand(root, self._wants)

    def _timelines(self) -> "list[Timeline]":
        return self._roots

    @property
    def dropped(self) -> int:
        return self._dropped


def _clock_shift(ask: Callable[..., Future[Any]]) -> int:
    from rpcfast.profiler._timelines import best_shift

    probes = [(read_clock(), ask(read_clock).wait(), read_clock()) for _ in range(CLOCK_PROBES)]
    return best_shift(
        max(sent - read for sent, read, _ in probes), min(back - read for _, read, back in probes)
    )


def capture_group(
    workers: list[str],
    call: Callable[[str, Callable[..., Any], tuple[Any, ...]], Future[Any]],
    seconds: float,
    **settings: Any,
) -> GroupProfile:
    """Profile the named workers through `call(worker, function, args)`, which returns a future."""
    if not isinstance(seconds, int | float):
        raise TypeError(f"seconds must be a number, not {seconds!r}")
    if not 0 <= seconds < math.inf:
        raise ValueError(f"seconds must be finite and at least 0, not {seconds}")
    _WorkerProfile(**settings)  # a bad setting is reported here, once
    token = os.urandom(8).hex()
    missing: dict[str, BaseException] = {}

    def ask_all(function: Callable[..., Any], *args: Any) -> dict[str, Any]:
        asked = {name: call(name, function, args) for name in workers if name not in missing}
        missing.update({name: e for name, each in asked.items() if (e := each.exception())})
        return {name: each.value() for name, each in asked.items() if name not in missing}

    with paused():
        try:
            ask_all(start_capture, token, seconds + GRACE_SECONDS, settings)
            time.sleep(seconds)
        except BaseException:
            for name in workers:
                call(name, cancel_capture, (token,)).add_done_callback(Future.exception)
            raise
        captures = []
        for name, capture in ask_all(finish_capture, token).items():
            try:
                captures.append((capture, _clock_shift(lambda f, to=name: call(to, f, ()))))
            except RpcError as error:
                missing[name] = error
    for name, problem in missing.items():
        log.warning("The profile lacks %r: %s", name, problem)
    return GroupProfile(captures, missing)


def profile_group(seconds: float, **settings: Any) -> GroupProfile:
    """Profile every worker of this group, this one included, for `seconds`.

    `settings` are those of `profile`, and the result is read like one. Workers that failed to
    answer are in its `missing`.
    """
    from rpcfast._rpc.agent import current_agent

    agent = current_agent()
    peers = {peer.name: peer for peer in agent.live_peers()}

    def call(name: str, function: Callable[..., Any], args: tuple[Any, ...]) -> Future[Any]:
        # As an errand, it is answered even while all of a worker's handlers are busy.
        return agent.caller.call(peers[name], None, function, args, None, -1)

    return capture_group(list(peers), call, seconds, **settings)
