"""Profiles every worker of a running group at once, and merges the results.

`capture_group` has one member start the captures, and later collect them. It reaches that member
through any function, so it also serves a process that is outside the group. The functions that run
on workers are called by name, so they are part of the protocol.
"""

import logging
import os
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from rpcfast._config.checks import check_seconds
from rpcfast._observe.observer import paused
from rpcfast._rpc.agent import current_agent
from rpcfast._rpc.system_calls import ask_all, system_call
from rpcfast._runtime.future import Future
from rpcfast._runtime.threads import OwnTimer
from rpcfast.errors import RpcError
from rpcfast.profiler._interceptors import add_earlier_request, close_with_unfinished
from rpcfast.profiler._profile import profile
from rpcfast.profiler._report import Report
from rpcfast.profiler._sinks import WANTS, Recorder
from rpcfast.profiler._tuning import CAPTURE_GRACE_SECONDS, CLOCK_PROBES, COLLECT_SECONDS

if TYPE_CHECKING:
    from rpcfast.profiler._timelines import Timeline

Missing = dict[str, BaseException]

log = logging.getLogger("rpcfast")
_running: dict[str, tuple[profile, OwnTimer]] = {}


class Capture(NamedTuple):
    node: int
    worker: str
    wants: int
    start_ns: int
    events: bytes
    dropped: int


class WorkerProfile(profile):
    """Each worker reports its own events, so none is asked to bring back those of its callees."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._wants &= ~WANTS["remote_events"]
        self._listens_on_starting_thread = False
        if self._aggregate or not self._all_threads:
            raise ValueError("A group is profiled with aggregate=False and all_threads=True")

    def _close(self, recorder: Recorder) -> None:
        """A stuck group is profiled after the fact, so requests that came earlier count too."""
        start = self._start_ns / 1e9
        close_with_unfinished(recorder, start)
        try:
            agent = current_agent()
        except RpcError:  # the lease outlasted the worker, and nobody will read this
            return
        for peer in agent.live_peers(clients=True):
            now = read_clock() / 1e9
            for request in agent.callee.describe_requests(peer):
                if now - request["seconds"] < start:
                    name = f"serve#{request['function']}({peer.name} -> {agent.own.name})"
                    add_earlier_request(recorder, name, peer, self._start_ns, request["thread"])


def read_clock() -> int:
    return time.clock_gettime_ns(time.CLOCK_MONOTONIC)


def start_capture(token: str, lease_seconds: float, settings: dict[str, Any]) -> None:
    """Profile all that this worker does, until `finish_capture` or the end of the lease."""
    if token in _running:
        raise RpcError(f"Capture {token!r} is running already")
    prof = WorkerProfile(**settings)
    lease = OwnTimer("rpcfast-capture", lease_seconds, _abandon, token)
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
        from rpcfast.profiler._timelines import align_roots, expand, unpack_timeline

        self.missing = dict(missing)
        self._dropped = sum(capture.dropped for capture, _ in captures)
        origin = min((capture.start_ns + shift for capture, shift in captures), default=0)
        self._roots = []
        for capture, shift in captures:
            self._wants |= capture.wants
            identity = capture.node, capture.worker
            self._roots.append(
                unpack_timeline(capture.events, capture.wants, *identity, shift - origin)
            )
        align_roots(self._roots)
        for root in self._roots:
            expand(root, self._wants)

    def _timelines(self) -> "list[Timeline]":
        return self._roots

    @property
    def dropped(self) -> int:
        return self._dropped


def _clock_shift(uid: int, timeout: float) -> int:
    from rpcfast.profiler._timelines import best_shift

    probes = [
        (read_clock(), system_call(uid, timeout, read_clock).wait(), read_clock())
        for _ in range(CLOCK_PROBES)
    ]
    return best_shift(
        max(sent - read for sent, read, _ in probes), min(back - read for _, read, back in probes)
    )


def start_captures(
    timeout: float, token: str, lease_seconds: float, settings: dict[str, Any]
) -> tuple[dict[int, str], Missing]:
    """Return the names of the workers that began, by uid, and the errors of the others."""
    names = {peer.uid: peer.name for peer in current_agent().live_peers()}
    with paused():
        began, errors = ask_all(names, timeout, start_capture, token, lease_seconds, settings)
    return {uid: names[uid] for uid in began}, {names[uid]: each for uid, each in errors.items()}


def finish_captures(
    timeout: float, token: str, names: dict[int, str]
) -> tuple[list[tuple[Capture, int]], Missing]:
    """Return each capture with the shift of its clock, and the errors of the other workers."""
    shifted = []
    with paused():
        finished, errors = ask_all(names, timeout, finish_capture, token)
        for uid, capture in finished.items():
            try:
                shifted.append((capture, _clock_shift(uid, timeout)))
            except RpcError as error:
                errors[uid] = error
    return shifted, {names[uid]: error for uid, error in errors.items()}


def cancel_captures(token: str) -> None:
    with paused():
        for peer in current_agent().live_peers():
            system_call(peer.uid, 1, cancel_capture, token).add_done_callback(Future.exception)


def capture_group(
    on_member: Callable[..., Any], seconds: float, timeout: float, settings: dict[str, Any]
) -> GroupProfile:
    """`on_member(limit, function, *args)` runs a function that takes up to `limit` seconds."""
    WorkerProfile(**settings)  # a bad setting is reported here, once
    token, lease = os.urandom(8).hex(), timeout + seconds + CAPTURE_GRACE_SECONDS
    collecting = timeout and max(timeout, COLLECT_SECONDS)

    def cancel() -> None:
        try:
            on_member(0, cancel_captures, token)
        except RpcError as error:
            log.warning("The workers will go on recording until their lease ends: %s", error)

    try:
        began, absent = on_member(timeout, start_captures, timeout, token, lease, settings)
        time.sleep(seconds)
        shifted, lost = on_member(2 * collecting, finish_captures, collecting, token, began)
    except RpcError:  # the member cannot be reached, so it cannot cancel either
        raise
    except BaseException:
        cancel()
        raise
    if absent:  # one that was only slow has begun since
        cancel()
    return GroupProfile(shifted, absent | lost)


def profile_group(seconds: float, **settings: Any) -> GroupProfile:
    """Profile every worker of this group, this one included, for `seconds`.

    `settings` are those of `profile`, and the result is read like one. Workers that failed to
    answer are in its `missing`.
    """
    seconds, timeout = check_seconds("seconds", seconds), current_agent().caller.default_timeout
    prof = capture_group(lambda _, function, *args: function(*args), seconds, timeout, settings)
    for name, problem in prof.missing.items():
        log.warning("The profile lacks %r: %s", name, problem)
    return prof
