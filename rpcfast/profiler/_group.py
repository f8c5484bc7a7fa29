"""Profiles every worker of a running group at once, and merges the results.

`start_capture`, `finish_capture` and `read_clock` run on the workers, as ordinary calls; their
names and arguments are part of the protocol. `capture_group` drives them through any function
that can make such a call, so it also serves a process that is no member.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from rpcfast._config.checks import check_seconds
from rpcfast._observe.observer import paused
from rpcfast._rpc.agent import current_agent
from rpcfast._runtime.future import Future
from rpcfast.errors import RpcError
from rpcfast.profiler._interceptors import add_earlier_request, close_with_unfinished
from rpcfast.profiler._profile import profile
from rpcfast.profiler._report import Report
from rpcfast.profiler._sinks import WANTS, Recorder
from rpcfast.profiler._tuning import CAPTURE_GRACE_SECONDS, CLOCK_PROBES

if TYPE_CHECKING:
    from rpcfast.profiler._timelines import Timeline

log = logging.getLogger("rpcfast")
_running: dict[str, tuple[profile, threading.Timer]] = {}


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
        for peer in agent.live_peers():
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
    prof, lease = WorkerProfile(**settings), threading.Timer(lease_seconds, _abandon, (token,))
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


def clock_shift(ask: Callable[..., Future[Any]]) -> int:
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
    check_seconds("seconds", seconds)
    WorkerProfile(**settings)  # a bad setting is reported here, once
    token = os.urandom(8).hex()
    missing: dict[str, BaseException] = {}

    def ask_all(function: Callable[..., Any], *args: Any) -> dict[str, Any]:
        asked = {name: call(name, function, args) for name in workers if name not in missing}
        missing.update({name: e for name, each in asked.items() if (e := each.exception())})
        return {name: each.value() for name, each in asked.items() if name not in missing}

    with paused():
        try:
            ask_all(start_capture, token, seconds + CAPTURE_GRACE_SECONDS, settings)
            time.sleep(seconds)
        except BaseException:
            for name in workers:
                call(name, cancel_capture, (token,)).add_done_callback(Future.exception)
            raise
        captures = []
        for name, capture in ask_all(finish_capture, token).items():
            try:
                captures.append((capture, clock_shift(lambda f, to=name: call(to, f, ()))))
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
    agent = current_agent()
    peers = {peer.name: peer for peer in agent.live_peers()}

    def call(name: str, function: Callable[..., Any], args: tuple[Any, ...]) -> Future[Any]:
        # As a system call, it is answered even while all of a worker's handlers are busy.
        return agent.caller.call(peers[name], None, function, args, None, -1)

    return capture_group(list(peers), call, seconds, **settings)
