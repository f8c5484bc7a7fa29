"""`forward_logs`: asks the other workers for their log records, and hands them to our loggers.

All blocks that are open in a process share one subscription, at the lowest of their levels, so each
record comes once. `_lock` guards their list and their counts. `log_sender.py` is the other side.
"""

import itertools
import logging
import threading
import time
from contextvars import ContextVar
from typing import Any, Self

from rpcfast._config.worker_info import WorkerInfo
from rpcfast._monitor import log_sender
from rpcfast._monitor.tuning import FLUSH_SECONDS, SUBSCRIBE_SECONDS
from rpcfast._rpc.agent import LOG_RECEIVER
from rpcfast._rpc.peer import Peer
from rpcfast._rpc.plugins import CallInfo, Plugin
from rpcfast._runtime.future import Future
from rpcfast._worker.lifecycle import current_worker
from rpcfast._worker.worker import Worker
from rpcfast.errors import CallTimeout, RpcError, WorkerLost

_NEVER: ContextVar[None] = ContextVar("rpcfast.never_set")

log = logging.getLogger("rpcfast")
_lock = threading.Lock()
_numbers = itertools.count()


class _Subscription(Plugin):
    """As a plugin, it holds calls to a new worker back until that one forwards what they log."""

    def __init__(self, worker: Worker) -> None:
        self.key, self.follows = LOG_RECEIVER, _NEVER
        self.agent = worker.agent
        self.blocks: list[forward_logs] = []
        self.counting: list[forward_logs] = []  # those, and the blocks that are ending
        self.wanted: tuple[int, int | None] = next(_numbers), None  # a request's number and level
        self.outputs: log_sender.Outputs = {}
        self.joining: dict[Peer, tuple[Future[Any], float]] = {}
        self.last_record: dict[str, float] = {}  # when each worker's latest was handled
        worker.group.listeners.append(self._member_changed)

    def update(self) -> dict[Peer, Future[Any]]:
        """Tell every other worker what the open blocks want."""
        self.outputs = _own_outputs()
        self.wanted = next(_numbers), min((block.level for block in self.blocks), default=None)
        others = [peer for peer in self.agent.live_peers() if peer is not self.agent.own]
        return {peer: self._tell(peer) for peer in others}

    def _tell(self, peer: Peer) -> Future[Any]:
        args = self.agent.own.uid, *self.wanted, self.outputs, _deliver
        # With no timeout, so that a stuck worker gets it in the end.
        told = self.agent.caller.call(peer, None, log_sender.set_level, args, None, 0)
        told.add_done_callback(Future.exception)
        return told

    def _member_changed(self, event: str, worker: WorkerInfo) -> None:
        """On the control thread."""
        self.last_record.pop(worker.name, None)
        if event == "joined" and self.blocks:
            peer, self.follows = self.agent.find(worker), True
            told = self._tell(peer)
            self.joining[peer] = told, time.monotonic() + SUBSCRIBE_SECONDS
            told.add_done_callback(lambda _: self.agent.control.post(self._has_joined, peer))

    def _has_joined(self, peer: Peer) -> None:
        del self.joining[peer]
        if not self.joining:
            self.follows = _NEVER

    def calling(self, info: CallInfo) -> None:
        if not info.is_system and (entry := self.joining.get(info.peer)):
            _is_done_by(*entry)


def _own_outputs() -> log_sender.Outputs:
    """Where this process will write the records, so that their workers need not."""
    loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    return {
        each.name: {*map(log_sender.output_of, each.handlers)} - {None}
        for each in loggers
        if isinstance(each, logging.Logger) and each.handlers
    }


def _is_enabled(logger: logging.Logger, level: int) -> bool:
    """As `isEnabledFor`, but the block's level stands in for the root logger's default."""
    setter = logger
    while not setter.level and setter.parent is not None:
        setter = setter.parent
    least = log_sender.usual_level(setter.level)
    is_default = setter is logging.root and least == logging.WARNING
    return level > logger.manager.disable and (is_default or level >= least)


def _is_done_by(future: Future[Any], deadline: float) -> bool:
    try:
        future.exception(max(1e-6, deadline - time.monotonic()))
    except CallTimeout:
        return False
    return True


def _deliver(worker: str, records: list[log_sender.Fields], dropped: int) -> None:
    """A system call. The program's handlers may be slow, so they get a thread of another kind."""
    agent = current_worker().agent
    agent.loop.spawn(_handle, (agent.plugins[LOG_RECEIVER], worker, records, dropped)).wait()


def _handle(
    subscription: _Subscription, worker: str, records: list[log_sender.Fields], dropped: int
) -> None:
    log_sender.this_thread.is_muted = True
    try:
        for fields in records:
            try:
                record = logging.makeLogRecord(fields | {"worker": worker})
                if _is_enabled(logger := logging.getLogger(record.name), record.levelno):
                    logger.handle(record)
            except Exception:
                log.exception("A handler or a filter raised on a record of %r", worker)
            subscription.last_record[worker] = time.monotonic()
        if dropped:
            with _lock:
                for block in subscription.counting[:]:
                    block.dropped += dropped
            message = "%d log records of %r were dropped: they came faster than they were handled"
            log.warning(message, dropped, worker, extra={"worker": worker})
    finally:
        log_sender.this_thread.is_muted = False


class forward_logs:
    """In this block, what other workers log at `level` or above goes to this process's loggers.

    Those loggers' levels apply too, except for the root logger's default of WARNING. Each record
    has the name of its worker in `worker`, and any traceback in `exc_text`. Those that were logged
    before the block ends have been handled when it has ended. `dropped` counts the records that a
    flood has cost.
    """

    def __init__(self, level: int | str = logging.INFO) -> None:
        if isinstance(level, str):
            names = logging.getLevelNamesMapping()
            if (found := names.get(level, names.get(level.strip().upper()))) is None:
                raise ValueError(f"level must be a number or one of {list(names)}, not {level!r}")
            level = found
        if not isinstance(level, int) or isinstance(level, bool):
            raise TypeError(f"level must be a logging level, such as logging.INFO, not {level!r}")
        self.level, self.dropped = int(level), 0
        self._subscription: _Subscription | None = None

    def __enter__(self) -> Self:
        worker = current_worker()
        with _lock:
            if self._subscription is not None:
                raise RpcError("This forward_logs block is open already. Make a new one.")
            subscription: Any = worker.agent.plugins.get(LOG_RECEIVER)
            if subscription is None:
                worker.agent.add_plugin(subscription := _Subscription(worker))
            self._subscription = subscription
            subscription.blocks.append(self)
            subscription.counting.append(self)
        try:
            with _lock:
                told = subscription.update()
            deadline = time.monotonic() + SUBSCRIBE_SECONDS
            for peer, future in told.items():
                if not _is_done_by(future, deadline):
                    log.warning("%r is not answering, so its log records begin later", peer.name)
                elif (error := future.exception()) and not isinstance(error, WorkerLost):
                    raise error
        except BaseException:
            subscription.counting.remove(self)
            self._leave(subscription)
            raise
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        subscription = self._subscription
        if subscription is None:
            return
        began = time.monotonic()
        try:
            for peer, future in self._leave(subscription).items():
                heard = began
                while not _is_done_by(future, heard + FLUSH_SECONDS):
                    if subscription.last_record.get(peer.name, 0) <= heard:
                        log.warning("%r is not answering, so its last records are late", peer.name)
                        break
                    heard = subscription.last_record.get(peer.name, 0)
        finally:
            subscription.counting.remove(self)

    def _leave(self, subscription: _Subscription) -> dict[Peer, Future[Any]]:
        with _lock:
            self._subscription = None
            subscription.blocks.remove(self)
            return subscription.update()
