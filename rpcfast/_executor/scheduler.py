"""Hands an Executor's tasks to its workers, on one manager thread.

    submit, map -> queue -> manager -> one call for each worker -> its task thread
    futures <------------- manager <- events <- the call's reply, or the worker's loss

A worker gets its next call only when it has answered the last, so a slow task holds up nothing and
a death can cost only one task. Quick tasks would then spend their time on round trips. So a call to
one of the Executor's own processes may be a *batch*: its first task is followed by others, and the
process's journal keeps both promises for them.

Other threads append to the queue and post events. `lock` guards the rest of the queue, and is never
held while a user's code runs. All else belongs to the manager thread.
"""

import contextlib
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from rpcfast._executor import runner, tuning
from rpcfast._executor.journal import Journal
from rpcfast._executor.tasks import MapJob, MappedTask, Task
from rpcfast._executor.workers import PoolWorkerLost, Workers
from rpcfast._rpc.peer import Peer
from rpcfast._rpc.plugins import name_of
from rpcfast._runtime.future import Future
from rpcfast._serialize import exceptions
from rpcfast.errors import WorkerLost

_WAIT_LABEL = "wait_for_other_executor"


class _Lane:
    """One worker, as the scheduler sees it."""

    def __init__(self, peer: Peer, journal: Journal | None, tasks_left: float) -> None:
        self.peer, self.journal, self.tasks_left = peer, journal, tasks_left
        self.batch: deque[Task] = deque()  # sent, and neither ended nor taken back
        self.ended = 0  # tasks of this call that have
        self.sent_at = 0.0
        self.size = 1  # of its next batch
        self.solo = 0  # calls for which it gets no batch

    def is_gone(self) -> bool:
        return self.peer.lost_because is not None or self.peer.leaving


class Scheduler:
    def __init__(
        self,
        workers: Workers,
        retries: int,
        initializer: tuple[Callable[..., object] | None, tuple[Any, ...]],
        tasks_per_worker: float,
    ) -> None:
        self._workers, self._retries = workers, retries
        self._initializer, self._tasks_per_worker = initializer, tasks_per_worker
        self.lock = threading.RLock()
        self.queue: deque[Task | MapJob] = deque()
        self.closing = self._interrupting = False
        self.broken: BaseException | None = None
        self.thread = threading.Thread(target=self._run, name="rpcfast-executor", daemon=True)
        self.finished: Future[None] = Future()
        self._events: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lanes: set[_Lane] = set()
        self._idle: deque[_Lane] = deque()
        self._initializing: set[_Lane] = set()
        self._batched: set[_Lane] = set()  # those with followers that could still be recalled

    # For any thread

    def wake(self) -> None:
        if self._events.empty():  # or else the manager has a turn coming anyway
            self._events.put(None)

    def close(self) -> None:
        """Finish the tasks, and then stop. A finalizer may call this, so it takes no lock."""
        self.closing = True
        self._events.put(None)

    def interrupt(self) -> None:
        """Cancel the tasks that wait, interrupt those that run, and stop."""
        self.close()
        self.cancel()
        self._interrupting = True
        self.wake()

    def abort(self) -> None:
        """Fail the tasks that are left, and kill the Executor's own processes."""
        self.close()
        self.cancel()
        self._events.put(_give_up)

    def has_tasks(self) -> bool:
        with self.lock:
            return bool(self.queue) or any(lane.batch for lane in list(self._lanes))

    def cancel(self, job: MapJob | None = None) -> None:
        """Cancel the tasks that have not started: those of one map, or all."""
        with self.lock:
            entries = [task for lane in list(self._lanes) for task in list(lane.batch)]
            withdrawn = []
            for entry in *entries, *self.queue:
                if isinstance(entry, MapJob):
                    if job in (None, entry):
                        entry.abort(CancelledError())
                elif job is None or (isinstance(entry, MappedTask) and entry.job is job):
                    withdrawn += [entry] if entry.withdraw() else []
        for task in withdrawn:
            task.cancel()
        self.wake()

    # The manager thread

    def _run(self) -> None:
        try:
            try:
                self._workers.open(self.wake)
                while self._turn():
                    pass
            except BaseException as error:
                self._break(error)
            self._workers.close(patient=self.broken is None)
        finally:
            self._lanes.clear()
            self._idle.clear()
            self.finished.set_result(None)

    def _turn(self) -> bool:
        self._dispatch()
        busy = len(self._lanes) - len(self._idle)
        for peer, journal in self._workers.arrivals(
            busy - len(self._initializing) + self._backlog()
        ):
            lane = _Lane(peer, journal, self._tasks_per_worker)
            self._lanes.add(lane)
            if journal is None:
                # Another Executor's task may have a group's worker, and may wait for our end.
                self._call(lane, self._initialize, runner.take_turn, (None, ()), _WAIT_LABEL)
            else:
                self._initialize(lane)
        if self.queue and not self._lanes and (error := self._workers.none_left()):
            self._fail_queued(error)
        if self.closing and not self._initializing and not self.has_tasks():
            return False
        if self._interrupting:  # at each turn, since a task may have been on its way
            for lane in self._lanes.difference(self._idle):
                self._workers.interrupt(lane.peer)
        pause = tuning.POLL_SECONDS if self.queue or self._interrupting else None
        try:
            event = self._events.get(timeout=tuning.RECALL_SECONDS if self._batched else pause)
        except queue.Empty:
            event = None
        if event is not None:
            event()
        overdue = time.monotonic() - tuning.RECALL_SECONDS
        for lane in [lane for lane in self._batched if lane.sent_at < overdue]:
            self._recall(lane)
        return True

    def _backlog(self) -> int:
        """About how many tasks are queued."""
        first = self.queue[0] if self.queue else None
        return len(self.queue) + (first.left - 1 if isinstance(first, MapJob) else 0)

    def _call(
        self,
        lane: _Lane,
        handler: Callable[[_Lane, Future[Any]], None],
        function: Any,
        args: tuple[Any, ...],
        label: str,
    ) -> Future[Any]:
        call: Future[Any]
        try:
            caller = self._workers.agent.caller
            call = caller.call(lane.peer, "rpc_async", function, args, None, 0, None, label)
        except BaseException as error:  # it could not be packed
            call = Future()
            call.set_exception(error)
        call.add_done_callback(partial(self._post_reply, handler, lane))
        return call

    def _post_reply(self, handler: Callable[..., None], lane: _Lane, call: Future[Any]) -> None:
        call.exception()  # the manager may have stopped, and then a failure is no news
        self._events.put(partial(handler, lane, call))

    def _initialize(self, lane: _Lane, turn: Future[Any] | None = None) -> None:
        self._initializing.add(lane)
        if turn is not None and (self._initializer[0] is None or turn.exception() is not None):
            self._initialized(lane, turn)
        else:
            self._call(lane, self._initialized, runner.take_turn, self._initializer, "initializer")

    def _initialized(self, lane: _Lane, call: Future[Any]) -> None:
        self._initializing.remove(lane)
        error = call.exception()
        if isinstance(error, WorkerLost) and lane.is_gone():
            self._lanes.remove(lane)
            return
        if error is None and (outcome := call.value()[0])[0] == runner.RAISED:
            error = _raised_on(lane.peer, outcome)
        if error is not None:
            text = f"The initializer failed on worker {lane.peer.name!r}: {error!r}"
            raise BrokenProcessPool(text) from error
        self._workers.initialized(lane.peer)
        self._idle.append(lane)

    def _freed(self, lane: _Lane, _call: Future[Any]) -> None:
        self._idle.append(lane)  # if it was lost instead, `_dispatch` will see that

    def _dispatch(self) -> None:
        while self._idle and self.queue:
            lane = self._idle.popleft()
            if lane.is_gone():
                self._lanes.remove(lane)
            elif self._take(lane):
                self._send(lane)
            else:
                self._idle.appendleft(lane)
        for lane in self._idle:
            lane.size = 1  # what comes after a pause may be another kind of task

    def _take(self, lane: _Lane) -> bool:
        """Move tasks from the queue to a lane, and say whether there were any."""
        batch, waiting = lane.batch, self.queue
        share = max(1, math.ceil(self._backlog() / len(self._lanes)))
        count = int(min(1 if lane.solo else lane.size, share, lane.tasks_left))
        with self.lock:
            while waiting and len(batch) < count:
                entry = waiting.popleft()
                if isinstance(entry, MapJob):
                    batch.extend(entry.take(count - len(batch)))
                    if entry.left:
                        waiting.appendleft(entry)
                elif not entry.withdrawn:
                    batch.append(entry)
            if not batch:
                return False
            batch[0].start()
            if (journal := lane.journal) is not None:
                journal.open(len(batch))
                for position, task in enumerate(batch):
                    task.journal, task.position = journal, position
        return True

    def _send(self, lane: _Lane) -> None:
        first, *rest = lane.batch
        lane.ended, lane.solo = 0, max(lane.solo - 1, 0)
        template, followers = self._pack(lane, first.function, rest) if rest else (None, [])
        if len(followers) < len(rest):
            self._keep_only(lane, 1 + len(followers))
            lane.solo = tuning.SOLO_TASKS
        if followers:
            self._batched.add(lane)
        lane.sent_at = time.monotonic()
        args = first.function, first.args, first.kwargs, template, followers
        label = name_of(first.function)
        run = runner.NamedRun(label) if lane.journal is None else runner.run_tasks
        send = partial(self._call, lane, self._answered, run, args, label)
        call = send() if first.context is None else first.context.run(send)
        if lane.peer.leaving and call.done() and isinstance(call.exception(), WorkerLost):
            self._keep_only(lane, 0)  # a worker that is leaving takes no new calls

    def _pack(self, lane: _Lane, first: Any, tasks: list[Task]) -> tuple[bytes | None, list[bytes]]:
        """Each by itself, so that no task sees what another did to its arguments.

        The first task's function is left out. If that has state, each loads it from a *template*.
        """
        dumps, peer, limit = self._workers.agent.packer.dumps, lane.peer, tuning.SMALL_BYTES
        template, packed = None, []
        with contextlib.suppress(Exception):  # that task comes again first, and gets its error
            if not _is_stateless(first) and (template := dumps(peer, first, False, limit)) is None:
                return None, []
            for task in tasks:
                function = None if task.function is first else task.function
                data = dumps(peer, (function, task.args, task.kwargs), False, limit)
                if data is None or task.function is None:
                    break
                packed.append(data)
        return template, packed

    def _keep_only(self, lane: _Lane, count: int) -> None:
        """Put a lane's other tasks back at the head of the queue. They must not be running."""
        with self.lock:
            while len(lane.batch) > count:
                task = lane.batch.pop()
                task.journal = None
                self.queue.appendleft(task)

    def _read_journal(self, lane: _Lane) -> None:
        assert lane.journal is not None
        loads, peer, batch = self._workers.agent.packer.loads, lane.peer, lane.batch
        for result in lane.journal.read():
            try:
                value = loads(peer, result)
            except Exception as error:
                note = f"Raised while loading the reply of {peer.name!r}."
                batch[0].fail(exceptions.noted(error, note))
            else:
                batch[0].succeed(value)
            batch.popleft()
            lane.ended += 1

    def _recall(self, lane: _Lane) -> None:
        assert lane.journal is not None
        if not (lane.journal.started() or self._idle):  # on a busy host it waits for a core
            lane.sent_at = time.monotonic()
            return
        self._batched.remove(lane)
        self._keep_only(lane, lane.journal.recall(1))
        self._read_journal(lane)
        with self.lock:
            for task in lane.batch:
                task.start()

    def _answered(self, lane: _Lane, call: Future[Any]) -> None:
        sent = lane.ended + len(lane.batch)
        self._batched.discard(lane)
        error = call.exception()
        lost = isinstance(error, WorkerLost) and lane.is_gone()
        started = 1
        if lane.journal is not None:
            # A worker that is only held to be lost may still run, so stop it before looking.
            lane.journal.recall(1)
            started = lane.journal.started()
            self._keep_only(lane, max(started, 1) - lane.ended)
            self._read_journal(lane)
        if lost:
            assert error is not None
            self._lost(lane, error, started > 0)
            return
        outcome, seconds = ((runner.RAISED, None, None), math.inf) if error else call.value()
        kind, value, _ = outcome
        if kind == runner.BUSY:
            self._keep_only(lane, 0)
            self._call(lane, self._freed, runner.take_turn, (None, ()), _WAIT_LABEL)
            return
        if lane.batch:
            if kind == runner.RETURNED:
                lane.batch[0].succeed(value)
            else:
                lane.batch[0].fail(error or _raised_on(lane.peer, outcome))
            lane.batch.clear()
        if lane.journal is not None:
            fitting = int(started * tuning.BATCH_SECONDS / max(seconds, 1e-6))
            lane.size = max(1, min(fitting, tuning.LARGEST_BATCH))
            if started == 1 < sent:
                lane.solo = tuning.SOLO_TASKS
        lane.tasks_left -= started
        if lane.tasks_left > 0:
            self._idle.append(lane)
        else:
            self._lanes.remove(lane)
            self._workers.retire(lane.peer)

    def _lost(self, lane: _Lane, error: BaseException, had_started: bool) -> None:
        """The one task that the lane may still have was running, or was on its way."""
        if lane.batch:
            task = lane.batch[0]
            task.unstarted_deaths += not had_started
            task.deaths += had_started or task.unstarted_deaths >= tuning.UNSTARTED_DEATHS
            if task.deaths > self._retries:
                lost = PoolWorkerLost(
                    self._workers.explain(lane.peer, error), worker=lane.peer.name
                )
                task.fail(lost)
                lane.batch.clear()
            else:
                with self.lock:
                    task.start()
                self._keep_only(lane, 0)
        self._lanes.remove(lane)

    def _fail_queued(self, error: BaseException) -> None:
        while self.queue:
            with self.lock:
                entry = self.queue.popleft()
                if isinstance(entry, MapJob):
                    entry.abort(error)
                    continue
                if entry.withdrawn:
                    continue
                entry.start()
            entry.fail(error)

    def _break(self, error: BaseException) -> None:
        if not isinstance(error, BrokenProcessPool):
            cause, error = error, BrokenProcessPool(f"The Executor cannot go on: {error!r}")
            error.__cause__ = cause
        with self.lock:
            self.broken = error
        for lane in self._lanes:
            self._keep_only(lane, 0)
        self._fail_queued(error)


def _give_up() -> None:
    raise BrokenProcessPool("The Executor was stopped before this task had ended.")


def _raised_on(peer: Peer, outcome: runner.Outcome) -> BaseException:
    _, error, report = outcome
    assert report is not None
    return exceptions.arrive(error, report, peer.name)


def _is_stateless(function: Any) -> bool:
    """Whether tasks can share one copy of it."""
    if type(function) is FunctionType:
        return function.__closure__ is None
    if type(function) is BuiltinFunctionType:
        return isinstance(function.__self__, ModuleType)
    return isinstance(function, type)
