"""An Executor's one thread, for all that is off the path of a task.

It takes workers in and lets them go, keeps the time limits, and runs the futures' callbacks. Other
threads give it work through `post`, and all its state is its own.
"""

import math
import queue
import time
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import Any

from rpcfast._executor import runner, tuning
from rpcfast._executor.journal import Journal
from rpcfast._executor.scheduler import Lane, Scheduler
from rpcfast._executor.task_thread import current_folder, task_error
from rpcfast._executor.workers import OwnProcesses, PoolWorkerLost, Workers
from rpcfast._rpc.agent import TASKS
from rpcfast._runtime.future import Future
from rpcfast._runtime.threads import OwnThread
from rpcfast.errors import WorkerLost


class Manager:
    def __init__(
        self, workers: Workers, retries: int, task_timeout: float, tasks_per_worker: float
    ) -> None:
        self.workers, self._tasks_per_worker = workers, tasks_per_worker
        self._events: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self.scheduler = Scheduler(self._events.put, self._on_unready, retries, task_timeout)
        self.thread = OwnThread("rpcfast-executor", self._run)
        self.finished: Future[None] = Future()
        self._preparing: dict[Lane, Future[Any]] = {}  # the call that each of those waits for
        self._is_patient = True

    # For any thread

    def start(self, initializer: Callable[[], object] | None) -> None:
        self.workers.open(self.wake)
        try:
            self.scheduler.open(self.workers.worker.agent)
            self._folder = current_folder()
            self._initializer = initializer and self.scheduler.capture(initializer)
            self.thread.start()
        except BaseException:
            self.workers.close(patient=False)
            raise

    def wake(self) -> None:
        self._events.put(None)

    def close(self) -> None:
        """Finish the tasks, and then stop. A finalizer may call this, so it takes no lock."""
        self.scheduler.is_closing = True
        self.wake()

    def abort(self, error: BaseException) -> None:
        """Cancel the tasks that wait, stop those that run with this error, and close."""
        with self.scheduler.lock:
            self._is_patient = False
            self.close()
            self.scheduler.stop(None, error)

    # The manager thread

    def _run(self) -> None:
        scheduler = self.scheduler
        try:
            while True:
                try:
                    if not self._turn():
                        break
                except BaseException as error:
                    self._break(error)
            for lane in scheduler.lanes:
                self._detach(lane, self._preparing.get(lane))
            self.workers.close(patient=scheduler.broken is None)
        finally:
            scheduler.forget_lanes()
            self._preparing.clear()
            self._initializer = None
            self.finished.set_result(None)

    def _turn(self) -> bool:
        """Do what is due, and wait for events. False when there will be no more."""
        scheduler, workers = self.scheduler, self.workers
        if scheduler.broken is None:
            self._find_workers()
        look_at, stuck = scheduler.look()
        for lane in stuck:
            if not workers.replace(lane):
                scheduler.give_up(lane)
        if scheduler.is_closing or scheduler.broken is not None:
            # Its own processes may finish their initializers, as in the standard library.
            waits = self._is_patient and self._preparing and isinstance(workers, OwnProcesses)
            if not waits and not scheduler.has_tasks() and self._events.empty():
                return False
        pause = max(0, look_at - time.monotonic())
        if scheduler.batches and (workers.could_grow() or not scheduler.lanes):
            pause = min(pause, tuning.POLL_SECONDS)
        try:
            event = self._events.get(timeout=None if pause == math.inf else min(pause, 3600))
        except queue.Empty:
            return True
        for _ in range(self._events.qsize()):  # there may be a callback for each of many futures
            if event is not None:
                event()
            event = self._events.get()
        if event is not None:
            event()
        return True

    def _find_workers(self) -> None:
        scheduler, workers = self.scheduler, self.workers
        scheduler.wants_workers = False
        scheduler.dispatch()
        for peer, index in workers.arrivals(scheduler.demand()):
            lane = Lane(scheduler, peer, self._tasks_per_worker)
            with scheduler.lock:
                scheduler.lanes.add(lane)
            args = scheduler.token, index, runner.place(), self._initializer
            call = workers.worker.agent.caller.call(peer, None, runner.attach, args, None, 0)
            self._after(call, self._attached, lane)
        # While tasks wait, this thread looks again by itself.
        with scheduler.lock:
            can_change = workers.could_grow() or not scheduler.lanes
            scheduler.wants_workers = can_change and not scheduler.batches
        if scheduler.batches and not scheduler.lanes and (error := workers.none_left()):
            scheduler.fail_queued(error)

    def _after(self, call: Future[Any], handler: Callable[[Lane, Any], None], lane: Lane) -> None:
        def post(_call: object) -> None:
            call.exception()  # the manager may have stopped, and then a failure is no news
            self._events.put(handle)

        def handle() -> None:
            del self._preparing[lane]
            if (error := call.exception()) is None:
                handler(lane, call.value())
            elif isinstance(error, WorkerLost) and lane.is_gone():
                self.scheduler.lose(lane, error)
            else:
                error = task_error(error)
                text = f"The initializer failed on worker {lane.peer.name!r}: {error!r}"
                raise BrokenProcessPool(text) from error

        self._preparing[lane] = call
        call.add_done_callback(post)

    def _attached(self, lane: Lane, answer: runner.Attached) -> None:
        lane.is_attached, lane.is_local = True, answer.is_local
        lane.supervised_pid = answer.pid if answer.is_supervised else None
        if answer.journal is not None and answer.journal.number is not None:
            lane.journal = Journal(answer.journal.number)
        self._on_unready(lane, None)

    def _detach(self, lane: Lane, call: Future[Any] | None) -> None:
        """Close its session, without waiting for a worker that is busy with others."""
        notify = self.workers.worker.agent.caller.notify
        close = partial(notify, lane.peer, TASKS, self.scheduler.token)
        if lane.is_attached:
            if call is not None:
                self.scheduler.withdraw(call)
            close()
        elif call is not None:
            call.add_done_callback(lambda done: done.exception() is None and close())

    def _on_unready(self, lane: Lane, error: BaseException | None) -> None:
        if error is not None:
            lost = PoolWorkerLost(self.workers.explain(lane, error), worker=lane.peer.name)
            self.scheduler.lose(lane, lost)
        elif lane.tasks_left <= 0:
            with self.scheduler.lock:
                self.scheduler.lanes.discard(lane)
            self.workers.retire(lane.peer)
        else:
            self._after(self.scheduler.call_when_free(lane, self._folder), self._ready, lane)

    def _ready(self, lane: Lane, _answer: object) -> None:
        self.workers.initialized(lane.peer)
        self.scheduler.add_idle(lane)

    def _break(self, error: BaseException) -> None:
        if not isinstance(error, BrokenProcessPool):
            cause, error = error, BrokenProcessPool(f"The Executor cannot go on: {error!r}")
            error.__cause__ = cause
        with self.scheduler.lock:
            if self.scheduler.broken is None:
                self.scheduler.broken = error
            self.scheduler.fail_queued(error)
            self.abort(error)
