"""The worker's side of an Executor: its sessions, the thread for its tasks, and stopping them.

Tasks run on the main thread of a process that was started only to serve, and elsewhere on a thread
of their own. A task that is to stop gets an exception. If it still runs after a grace, a supervised
process ends itself and is replaced, and any other leaves that thread behind for a new one.
"""

import os
import signal
import sys
import threading
import time
from functools import cache
from typing import Any, NamedTuple

from rpcfast._config.options import Options
from rpcfast._executor import tuning
from rpcfast._executor.journal import Journal
from rpcfast._executor.task_thread import Session, TaskThread
from rpcfast._processes import main_thread, serving
from rpcfast._rpc.agent import TASKS
from rpcfast._rpc.packing import Payload
from rpcfast._rpc.peer import Peer
from rpcfast._rpc.plugins import CallInfo, Interceptor, Plugin, call_being_served
from rpcfast._rref.rref import RRef
from rpcfast._runtime.files import anonymous_file
from rpcfast._runtime.threads import OwnThread
from rpcfast._share.descriptors import Descriptor
from rpcfast._transport.addresses import machine_id
from rpcfast._worker import lifecycle
from rpcfast._worker.worker import Worker
from rpcfast.errors import RpcError
from rpcfast.profiler._frames import other_threads

_private: Worker | None = None  # in an Executor's own process
_lock = threading.Lock()


class Attached(NamedTuple):
    """A worker's answer to `attach`."""

    is_local: bool
    journal: Descriptor | None
    pid: int
    is_supervised: bool


@cache
def place() -> str:
    """Equal for processes to which a path and a process id mean the same."""
    spaces = [f"/proc/self/ns/{name}" for name in ("mnt", "pid")]
    return f"{machine_id()} {[os.stat(each).st_ino for each in spaces if os.path.exists(each)]}"


def attach(token: int, index: int, its_place: str, initializer: object) -> Attached:
    """Open a session for the calls that carry this token."""
    peer, runner = _caller_and_runner()
    is_local, file, journal = its_place == place(), None, None
    if is_local and runner.worker.options.shared_memory_bytes:
        number = anonymous_file("rpcfast-journal", tuning.JOURNAL_BYTES)
        file, journal = Descriptor(number), Journal(number)
    runner.thread.sessions[token] = Session(peer, index, journal, initializer)
    if peer.lost_because is not None:  # too early for `peer_lost` to find it
        runner.thread.sessions.pop(token, None)
    return Attached(is_local, file, os.getpid(), runner.is_supervised)


def retire() -> None:
    """End an Executor's own process."""
    _caller_and_runner()[1].thread.close()


def _caller_and_runner() -> tuple[Peer, "_Runner"]:
    call = call_being_served()
    assert call is not None
    with _lock:
        is_private = _private and _private.agent.peers.get(call.peer.uid) is call.peer
        worker = _private if _private and is_private else lifecycle.current_worker()
        runner = worker.agent.plugins.get(TASKS)
        if not isinstance(runner, _Runner):
            runner = _Runner(worker, owns_process=False)
            if runner.is_supervised:
                main_thread.run(runner.serve)
            else:
                runner.start_thread()
        return call.peer, runner


class _Runner(Plugin):
    def __init__(self, worker: Worker, owns_process: bool) -> None:
        self.key, self.worker = TASKS, worker
        self.is_supervised = owns_process or serving.is_supervised()
        self.thread = TaskThread(worker.agent, owns_process, self._stop)
        worker.agent.add_plugin(self)
        worker.group.shutdown.finished.add_done_callback(lambda _: self.thread.close())

    def serving(self, info: CallInfo, data: Any) -> Interceptor:
        return self.thread

    def notice(self, peer: Peer, data: Any) -> None:
        """An Executor has closed."""
        self.thread.sessions.pop(data, None)

    def peer_lost(self, peer: Peer) -> None:
        for token, session in list(self.thread.sessions.items()):
            if session.peer is peer:
                self.thread.sessions.pop(token, None)

    def close(self) -> None:
        self.thread.close()
        self.thread.raise_in_task()  # its submitter counts as lost by now

    def serve(self) -> None:
        """On the main thread."""
        signal.signal(tuning.STOP_SIGNAL, self.thread.on_signal)
        self.thread.serve()

    def start_thread(self) -> None:
        def serve() -> None:
            torch: Any = sys.modules.get("torch")
            if hasattr(torch, "init_num_threads"):
                torch.init_num_threads()  # or a new thread ignores `set_num_threads`
            self.thread.serve()

        OwnThread("rpcfast-tasks", serve).start()

    def _stop(self, work: object, deadline: float | None = None) -> None:
        """On the control thread, until the work ends. A signal can come just before a sleep."""
        if self.thread.current is not work:
            return
        deadline = deadline or time.monotonic() + tuning.GRACE_SECONDS
        if time.monotonic() < deadline:
            if not _is_importing(self.thread.ident):
                self.thread.raise_in_task()
            self.worker.agent.control.after(tuning.POLL_SECONDS, self._stop, work, deadline)
        elif self.is_supervised:
            os.kill(os.getpid(), serving.REPLACE_SIGNAL)
        else:
            self.worker.agent.loop.spawn(self._leave_thread, (work,))

    def _leave_thread(self, work: object) -> None:
        if self.thread.abandon(work):
            self.start_thread()


def _is_importing(thread: int) -> bool:
    """A package whose import was cut short may never work again in this process."""
    frames = view.frames if (view := other_threads().get(thread)) else []
    return any(frame.f_code.co_filename.startswith("<frozen importlib") for frame in frames)


def refuse_rrefs(worker: Worker) -> None:
    """A private worker and an RRef belong to different groups."""

    def refuse(_rref: object, _payload: Payload) -> Any:
        raise RpcError(
            "An RRef cannot travel to or from an Executor's own processes, which are not in its "
            "group. Send its value, or give the Executor workers of the group."
        )

    worker.agent.reducer_finders.insert(0, lambda cls: refuse if issubclass(cls, RRef) else None)


def serve_process(name: str, rank: int, options: Options) -> None:
    """The whole life of an Executor's own process."""
    global _private
    with _lock:  # the first request may come before the runner exists
        worker = _private = lifecycle.start_private_worker(rank, options, name)
        refuse_rrefs(worker)
        runner = _Runner(worker, owns_process=True)
    try:
        serving.finish_with_parent(worker)
        signal.signal(signal.SIGINT, runner.thread.on_signal)
        runner.serve()
    finally:
        lifecycle.close_private_worker(worker)
    serving.wait_for_user_code()


def _after_fork() -> None:
    global _private, _lock
    _private, _lock = None, threading.Lock()
    if isinstance(getattr(signal.getsignal(signal.SIGINT), "__self__", None), TaskThread):
        signal.signal(signal.SIGINT, signal.default_int_handler)


os.register_at_fork(after_in_child=_after_fork)
