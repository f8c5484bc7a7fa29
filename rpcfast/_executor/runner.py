"""The worker's side of an Executor: runs tasks one at a time, all on one thread.

In an Executor's own process that is the main thread. A group's worker starts one on first need,
which all Executors share. Handlers only queue the work, and hold no thread while it runs.
"""

import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from rpcfast._config.options import Options
from rpcfast._executor import inheritance, tuning
from rpcfast._executor.journal import Journal
from rpcfast._processes import serving
from rpcfast._rpc.continuation import Handoff
from rpcfast._rpc.packing import Payload
from rpcfast._rpc.targets import DEFERRED_MARK
from rpcfast._rref.rref import RRef
from rpcfast._runtime.future import Future
from rpcfast._serialize import exceptions
from rpcfast._worker import lifecycle
from rpcfast._worker.worker import Worker
from rpcfast.errors import RpcError
from rpcfast.functions import async_execution

# An outcome is (kind, value, report). A task's error travels as a value, so that the Executor can
# tell it from the failure of a call, and so that SystemExit and its like keep their class.
Outcome = tuple[int, Any, exceptions.Report | None]
Reply = tuple[Outcome, float]  # with the seconds that the work took
RETURNED, RAISED = 0, 1  # the last task that started
JOURNALED = 2  # all results are in the journal
BUSY = 3  # another Executor's task has the thread, and nothing was started

_runner: "_Runner | None" = None
_runner_lock = threading.Lock()


@async_execution
def run_tasks(
    function: Any, args: Any, kwargs: Any, template: bytes | None, followers: list[bytes]
) -> Handoff | Future[Reply]:
    """Run a task, and then those packed in `followers` until one is recalled."""
    runner = _current_runner()
    if not runner.reserved.acquire(blocking=False):
        reply: Future[Reply] = Future()
        reply.set_result(((BUSY, None, None), 0))
        return reply
    return runner.enqueue(runner.run_tasks, function, args, kwargs, template, followers)


class NamedRun:
    """`run_tasks` under a task's name, which the worker's status, profile and spans then show."""

    def __init__(self, name: str) -> None:
        self.__qualname__ = name

    __call__ = staticmethod(run_tasks)


setattr(NamedRun, DEFERRED_MARK, True)


@async_execution
def take_turn(function: Callable[..., object] | None, args: Any) -> Handoff:
    """Wait until the thread is free, and run an initializer on it if there is one."""
    runner = _current_runner()
    return runner.enqueue(runner.initialize, function, args)


def retire() -> None:
    _current_runner().stop()


def is_group_task_thread() -> bool:
    runner = _runner
    return bool(runner and runner.journal is None and runner.thread is threading.current_thread())


def _current_runner() -> "_Runner":
    # The process of an Executor serves only its parent's tasks, even if one joins a group.
    global _runner
    with _runner_lock:
        if _runner is None or (_runner.stopped and _runner.journal is None):
            _runner = _Runner(lifecycle.current_worker(), None)
            _runner.thread = threading.Thread(
                target=_runner.serve, name="rpcfast-tasks", daemon=True
            )
            _runner.thread.start()
        return _runner


class _Runner:
    thread: threading.Thread | None = None

    def __init__(self, worker: Worker, journal: Journal | None) -> None:
        self.journal = journal
        self.reserved = threading.Lock()  # from a task's arrival until just before its reply
        self.stopped = False
        self._packer, self._agent = worker.agent.packer, worker.agent
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._in_task = False
        worker.group.shutdown.finished.add_done_callback(self.stop)

    def enqueue(self, work: Callable[..., Outcome], *args: Any) -> Handoff:
        return Handoff(lambda request: self._jobs.put((request, work, args)))

    def stop(self, _finished: object = None) -> None:
        self.stopped = True
        self._jobs.put(None)

    def serve(self) -> None:
        torch: Any = sys.modules.get("torch")
        if self.journal is None and hasattr(torch, "init_num_threads"):
            torch.init_num_threads()  # or a new thread ignores `set_num_threads`
        while job := self._jobs.get():
            self._perform(*job)
            del job

    def _perform(self, request: Handoff, work: Callable[..., Outcome], args: Any) -> None:
        began = time.monotonic()
        try:
            # A private group's requests are none of the task's business: it may join a real one.
            outcome = request.within(work, *args) if self.journal is None else work(*args)
        except Exception as error:  # an interceptor's, since the work catches its own
            request.fail(error)
        else:
            request.answer((outcome, time.monotonic() - began))

    def initialize(self, function: Callable[..., object] | None, args: Any) -> Outcome:
        try:
            try:
                self._in_task = True
                if function is not None:
                    function(*args)
            finally:
                self._in_task = False
        except BaseException as error:
            return self._raised(error)
        return RETURNED, None, None

    def run_tasks(
        self, function: Any, args: Any, kwargs: Any, template: bytes | None, followers: list[bytes]
    ) -> Outcome:
        try:
            try:
                self._in_task = True
                if self.journal is not None:
                    self.journal.claim()  # the first is never recalled
                value = function(*args, **kwargs)
                return self._follow(function, value, template, followers)
            finally:
                self._in_task = False
        except BaseException as error:
            return self._raised(error)
        finally:
            self.reserved.release()

    def _follow(
        self, first: Any, value: Any, template: bytes | None, followers: list[bytes]
    ) -> Outcome:
        """A task starts only when the result before it would survive this process."""
        if followers:
            assert self.journal is not None
            append, claim = self.journal.append, self.journal.claim
            dumps, loads, parent = self._packer.dumps, self._packer.loads, self._agent.find(0)
            for task in followers:
                result = dumps(parent, value, True, tuning.SMALL_BYTES)
                if result is None or not append(result):
                    break
                if not claim():
                    return JOURNALED, None, None
                function, args, kwargs = loads(parent, task)
                if function is None:
                    function = first if template is None else loads(parent, template)
                value = function(*args, **kwargs)
        return RETURNED, value, None

    def _raised(self, error: BaseException) -> Outcome:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        summary, text = exceptions.report(BaseException.with_traceback(error, frames))
        BaseException.with_traceback(error, None)
        try:
            self._packer.dumps(None, error, True, 0)
        except BaseException as problem:
            return RAISED, None, (summary, f"{text}(The error could not be sent: {problem!r})")
        return RAISED, error, (summary, text)

    def interrupt(self, _number: int, _frame: FrameType | None) -> None:
        """Ctrl-C ends the running task, as in ProcessPoolExecutor, and spares an idle process."""
        if self._in_task:
            self._in_task = False
            raise KeyboardInterrupt


def refuse_rrefs(worker: Worker) -> None:
    """A private worker and an RRef belong to different groups."""

    def refuse(_rref: object, _payload: Payload) -> Any:
        raise RpcError(
            "An RRef cannot travel to or from an Executor's own processes, which are not in its "
            "group. Send its value, or give the Executor workers of the group."
        )

    worker.agent.reducer_finders.insert(0, lambda cls: refuse if issubclass(cls, RRef) else None)


def serve_process(rank: int, options: Options, journal_file: int, inherited: bytes) -> None:
    """The whole life of an Executor's own process."""
    global _runner
    journal = Journal(journal_file)
    os.close(journal_file)
    inheritance.receive(inherited)
    with _runner_lock:  # the first request may come before the runner exists
        worker = lifecycle.start_private_worker(rank, options)
        refuse_rrefs(worker)
        _runner = _Runner(worker, journal)
    try:
        serving.finish_with_parent(worker)
        signal.signal(signal.SIGINT, _runner.interrupt)
        _runner.serve()
    finally:
        lifecycle.close_private_worker(worker)


def _after_fork() -> None:
    global _runner, _runner_lock
    _runner, _runner_lock = None, threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
