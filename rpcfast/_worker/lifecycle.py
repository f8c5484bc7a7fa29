"""Starts and stops this process's one worker, and the private ones of Executors beside it."""

import atexit
import copy
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from rpcfast._cluster import launchers
from rpcfast._cluster.rendezvous_location import query_of
from rpcfast._cluster.run_state import note_leaving, note_members, unfinished_ranks
from rpcfast._code import peers
from rpcfast._config.checks import check_count
from rpcfast._config.options import BackendType, Options
from rpcfast._config.worker_info import check_name
from rpcfast._rpc.agent import current_agent, set_current_agent
from rpcfast._rpc.arguments import seconds_from
from rpcfast._worker import handler_threads, tuning
from rpcfast._worker.worker import Worker
from rpcfast.errors import CallTimeout, RpcError, StartupError

log = logging.getLogger("rpcfast")
_FORKED = (
    "rpcfast cannot be used in this process: it is a fork of a worker, and the connections are "
    "the parent's. Make the call in the parent, or start the child with 'spawn'."
)

_worker: Worker | None = None
_previous_group: int | None = None
_serves_only = False
_lifecycle = threading.RLock()
_finalizers: list[Any] = []  # the latest
start_hooks: list[Callable[[Worker], None]] = []  # each runs before a new worker serves
_private_start_hooks: list[Callable[[Worker], None]] = []
# Each says whether work waits to be sent to the group, which would otherwise look idle.
unsent_work: list[Callable[[], bool]] = []
after_shutdown: list[Callable[[bool], None]] = []  # each is told whether it ended gracefully
_ended_gracefully = False
_private: set[Worker] = set()
_inherited: list[Worker] = []  # never freed: their sockets and threads are the parent's


def current_worker() -> Worker:
    worker = _worker
    if worker is None:
        current_agent()  # raises, with the reason
        raise RpcError("This worker is shutting down.")
    return worker


def serves_only() -> bool:
    """Whether this process was started only to serve, so that waiting in `shutdown` is its job."""
    return _serves_only


def serve_until_shutdown() -> None:
    """The whole life of a LocalCluster's worker, once it has joined."""
    global _serves_only
    _serves_only = True
    shutdown()


def is_available() -> bool:
    """Always True. Programs written for torch ask, since some of its builds have no RPC."""
    return True


def init_rpc(
    name: str | None = None,
    backend: BackendType | None = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: Options | None = None,
) -> None:
    """Join a group, and return when it is complete.

    What is left out comes from the launcher's environment, and `name` defaults to `worker{rank}`.
    With no world size anywhere the group is elastic: workers join and leave at any time.
    """
    if backend is not None and getattr(backend, "name", None) != "TENSORPIPE":
        raise TypeError(f"backend must be None or BackendType.TENSORPIPE, not {backend!r}")
    options = Options() if rpc_backend_options is None else rpc_backend_options
    if not isinstance(options, Options):
        raise TypeError(f"rpc_backend_options must be an rpcfast.Options, not {options!r}")
    query = query_of(options.init_method)
    given_rank = _count("rank", rank, 0, query)
    given_size = _count("world_size", world_size, 1, query)
    own_rank, size = launchers.rank_and_size(given_rank, given_size)
    check = partial(_check_others_run, size)
    worker = start_worker(name, own_rank, size, options, check, runs_the_program=True)
    worker.group.shutdown.ranks_coming_back = partial(_ranks_being_restarted, worker)
    worker.group.listeners.append(partial(_tell_launcher, worker))
    worker.agent.control.post(_tell_launcher, worker)


def _check_others_run(world_size: int | None) -> None:
    ranks = unfinished_ranks(world_size)
    if ranks is not None and len(ranks) == 1 != world_size:
        raise StartupError("There is no group left to join: every other rank has ended.")


def _tell_launcher(worker: Worker, *_: object) -> None:
    note_members(worker.agent.own.rank, len(worker.group.membership.live), worker.world_size)


def _ranks_being_restarted(worker: Worker) -> set[int]:
    """The ranks that are out of the group, and that `rpcfast run` is bringing back."""
    ranks = unfinished_ranks(worker.world_size) or set()
    return ranks and ranks - {each.rank for each in list(worker.group.membership.live.values())}


def _count(argument: str, value: object, minimum: int, query: dict[str, str]) -> int | None:
    if value is None or value == -1:
        text = query.get(argument)
        if text is None:
            return None
        value = int(text) if text.isdecimal() else text
    return check_count(argument, value, minimum, bits=30)  # higher ranks are those of clients


def check_not_initialized() -> None:
    if _worker is not None:
        raise RpcError("rpcfast is already initialized. Call shutdown first.")


def start_worker(
    name: str | None,
    rank: int | None,
    world_size: int | None,
    options: Options,
    check: Callable[[], None] | None = None,
    runs_the_program: bool = False,
) -> Worker:
    """`init_rpc` without a look at the launcher. While it waits, `check` may raise."""
    global _worker
    if name is not None:
        check_name(name)
    with _lifecycle:
        check_not_initialized()
        peers.enable(runs_the_program)
        worker = Worker(copy.copy(options), world_size)
        try:
            worker.join(name, rank, _previous_group, check)
            _worker = worker
            for hook in start_hooks:
                hook(worker)
            worker.serve()
        except BaseException:
            _worker = None
            set_current_agent(None, "rpcfast is not initialized: init_rpc failed.")
            worker.close()
            raise
    # Registered anew, to run before the exit handlers of what has been imported since.
    atexit.unregister(_close_at_exit)
    atexit.register(_close_at_exit)
    if util := sys.modules.get("multiprocessing.util"):  # its children skip atexit
        _finalizers.append(util.Finalize(None, _close_at_exit, exitpriority=-1))
        if len(_finalizers) > 1:
            _finalizers.pop(0).cancel()
    return worker


def for_every_worker(hook: Callable[[Worker], None]) -> None:
    """Like adding a start hook, but also for private workers, and for those that run already."""
    for hooks in start_hooks, _private_start_hooks:
        if hook not in hooks:
            hooks.append(hook)
    for worker in filter(None, [_worker, *list(_private)]):
        hook(worker)


def start_private_worker(rank: int, options: Options, name: str | None = None) -> Worker:
    """Found a group as rank 0, or join it. The public functions know nothing of this worker."""
    worker = Worker(options, 1, private=True)
    try:
        worker.join(name, rank, None, None)
        _private.add(worker)
        for hook in _private_start_hooks:
            hook(worker)
        worker.serve()
    except BaseException:
        close_private_worker(worker)
        raise
    return worker


def close_private_worker(worker: Worker) -> None:
    try:
        worker.close()
    finally:
        _private.discard(worker)


def shutdown(graceful: bool = True, timeout: float = 0) -> None:
    """Leave the group and release everything. Does nothing if this process is not in one.

    A graceful shutdown serves until every worker has called it and all are idle; lost workers do
    not count. In an elastic group it waits only for the calls that this worker is part of.
    After `timeout` seconds (0 is no limit), or on Ctrl-C, it closes at once and raises.
    """
    seconds_from(timeout, 0)
    worker = _worker
    if worker is None:
        return
    if graceful and worker.agent.runs_this_thread():
        raise RpcError(
            "A graceful shutdown inside a handler or a callback would wait for itself. "
            "Signal the main thread, or pass graceful=False."
        )
    finished = False
    try:
        if graceful:
            worker.wait_for_group(_wait_for_unsent_work(max(timeout, 0)))
            finished = True
    finally:
        _close(worker, finished)


def _wait_for_unsent_work(timeout: float) -> float:
    """Returns what is left of the timeout, for which 0 is no limit."""
    began, waited, report_at = time.monotonic(), 0.0, tuning.TASKS_REPORT_SECONDS
    while any(waits() for waits in list(unsent_work)):
        waited = time.monotonic() - began
        if waited > report_at:
            report_at += tuning.TASKS_REPORT_SECONDS
            log.warning("shutdown has waited %.0f s for the tasks of an Executor", waited)
        if 0 < timeout <= waited:
            raise CallTimeout(
                f"shutdown gave up after {timeout:g} s: an Executor still had tasks. "
                "This worker has now closed."
            )
        time.sleep(tuning.POLL_SECONDS)
    return timeout and timeout - waited


def _close(worker: Worker, gracefully: bool) -> None:
    global _worker, _previous_group, _ended_gracefully
    with _lifecycle:
        if _worker is not worker:
            return
        try:
            worker.close()
        finally:
            peers.enable(False)
            _worker, _previous_group, _ended_gracefully = None, worker.group.id, gracefully
            set_current_agent(None, "rpcfast has shut down. Call init_rpc to start again.")
    for hook in list(after_shutdown):
        hook(gracefully)


def _close_at_exit() -> None:
    if (worker := _worker) is not None:
        facts = worker.agent.own.rank, len(worker.group.membership.live), worker.world_size
        worker.agent.control.post(note_leaving, *facts)  # so that it follows `_tell_launcher`
    shutdown(graceful=False)
    if not _private:  # or an Executor's threads are still needed
        handler_threads.end_all(patient=_ended_gracefully)


def _after_fork() -> None:
    global _worker, _previous_group, _lifecycle
    _lifecycle, _previous_group = threading.RLock(), None
    while _private:
        _inherited.append(_private.pop())
        _inherited[-1].detach()
    if _worker is not None:
        _inherited.append(_worker)
        _worker = None
        set_current_agent(None, _FORKED)
        _inherited[-1].detach()


os.register_at_fork(after_in_child=_after_fork)
