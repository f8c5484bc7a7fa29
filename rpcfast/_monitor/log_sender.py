"""A worker's side of `forward_logs`: takes its log records, and sends them to their subscribers.

Whoever logs only adds to a bounded queue. One thread for each subscriber sends a batch, and waits
for it to be handled before the next. So a slow subscriber costs records, and never a handler's
time. `_lock` guards the subscriptions.

While anyone subscribes, records are taken in `Logger.callHandlers`, and not by a handler. One on
the root logger would miss loggers that do not propagate, turn `basicConfig` off, and be removed by
`dictConfig`.
"""

import contextlib
import logging
import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from rpcfast._monitor import tuning
from rpcfast._rpc.agent import LOG_SENDER, Agent, current_agent
from rpcfast._rpc.peer import Peer
from rpcfast._rpc.plugins import Plugin
from rpcfast._runtime.future import Future
from rpcfast._runtime.threads import OwnThread
from rpcfast.errors import RpcError
from rpcfast.profiler._buffer import text_of

Fields = dict[str, Any]
Deliver = Callable[[str, list[Fields], int], None]
Outputs = dict[str, set[Any]]  # by logger, the `output_of` each of its handlers


class _Lowered(int):
    """The root logger's level while we have lowered it. Its type tells it from the program's."""

    usual: int


class _PerThread(threading.local):
    is_muted = False  # what it logs is not forwarded, since that could go round for ever


this_thread = _PerThread()
_senders: dict[Peer, "_Sender"] = {}  # replaced on each change
_latest: dict[int, int] = {}  # the number of each subscriber's last request, by its uid
_lock = threading.Lock()
_call_handlers: Any = None  # the method that `_take` stands in for, while it does


class _Sender:
    def __init__(self, agent: Agent, peer: Peer, deliver: Deliver) -> None:
        self.agent, self.peer, self.deliver = agent, peer, deliver
        self.level = logging.NOTSET
        self.outputs: Outputs = {}
        # A record with its size, a future to complete once all before it are handled, or None.
        self.queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.characters = self.dropped = self.reported = 0
        self._counting = threading.RLock()  # a finalizer or a signal handler may log
        OwnThread("rpcfast-logs", self._run).start()

    def count(self, characters: int = 0, dropped: int = 0) -> None:
        with self._counting:
            self.characters += characters
            self.dropped += dropped

    def has_room(self, level: int) -> bool:
        part = 1 if level >= logging.WARNING else 1 - tuning.RESERVED_FOR_WARNINGS
        return (
            self.queue.qsize() < part * tuning.QUEUED_RECORDS
            and self.characters < part * tuning.QUEUED_CHARACTERS
        )

    def _run(self) -> None:
        this_thread.is_muted = True
        batch: list[Fields] = []
        size = 0
        while True:
            item = self.queue.get()
            if type(item) is tuple:
                batch.append(item[0])
                size += item[1]
                if size < tuning.RECORD_CHARACTERS and not self.queue.empty():
                    continue
            self._send(batch)
            self.count(-size)
            batch, size = [], 0
            if item is None:
                return
            if type(item) is not tuple:
                item.set_result(None)

    def _send(self, batch: list[Fields]) -> None:
        dropped = self.dropped - self.reported
        if not batch and not dropped:
            return
        args = self.agent.own.name, batch, dropped
        try:
            self.agent.caller.call(self.peer, None, self.deliver, args, None, 0).wait()
        except RpcError:  # it is lost, or the batch is past its max_message_bytes
            self.count(dropped=len(batch))
        else:
            self.reported += dropped


class _Watch(Plugin):
    """Ends a subscription with its subscriber, and all of them at shutdown."""

    def __init__(self) -> None:
        self.key = LOG_SENDER

    def peer_lost(self, peer: Peer) -> None:
        with _lock:
            _latest.pop(peer.uid, None)
            _stop(peer)

    def close(self) -> None:
        with _lock:
            _latest.clear()
            for peer in _senders:
                _stop(peer)


def set_level(
    subscriber: int, number: int, level: int | None, outputs: Outputs, deliver: Deliver
) -> None:
    """Forward from this level, or stop. This returns when what was logged before has been handled.

    System calls can overtake each other, so the request with the highest number stands.
    """
    global _senders
    agent = current_agent()
    peer, flushed = agent.peers[subscriber], Future[None]()
    if LOG_SENDER not in agent.plugins:
        agent.control.ask(agent.add_plugin, _Watch())
    with _lock:
        if number <= _latest.get(subscriber, -1) or peer.lost_because is not None:
            return
        _latest[subscriber] = number
        if level is None and peer not in _senders:
            return
        sender = _senders.get(peer) or _Sender(agent, peer, deliver)
        sender.queue.put(flushed)
        if level is None:
            _stop(peer)
        else:
            sender.level, sender.outputs = level, outputs
            _senders = {**_senders, peer: sender}
            _adjust_logging()
    flushed.wait()


def _stop(peer: Peer) -> None:
    global _senders
    if (sender := _senders.get(peer)) is not None:
        _senders = {key: each for key, each in _senders.items() if key is not peer}
        sender.queue.put(None)
        _adjust_logging()


def usual_level(level: int) -> int:
    """A logger's level as the program set it."""
    return level.usual if isinstance(level, _Lowered) else level


def _adjust_logging() -> None:
    global _call_handlers
    if _senders and _call_handlers is None:
        _call_handlers = logging.Logger.callHandlers
        logging.Logger.callHandlers = _take  # type: ignore[method-assign,assignment]
    # Records below the root logger's level, which is WARNING at first, are never made.
    root = logging.getLogger()
    usual = usual_level(root.level)
    lowered = _Lowered(min([usual, *(sender.level for sender in _senders.values())]))
    lowered.usual = usual
    root.setLevel(lowered if lowered < usual else usual)
    if not _senders and logging.Logger.callHandlers is _take:  # or another library is on top of it
        logging.Logger.callHandlers = _call_handlers  # type: ignore[method-assign]
        _call_handlers = None


def output_of(handler: logging.Handler) -> Any:
    """What tells whether two processes' handlers write to one place, or None."""
    stream = (
        getattr(handler, "stream", None) if isinstance(handler, logging.StreamHandler) else None
    )
    if stream is None:
        return None
    if stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        return "console"  # a worker's own is relayed to its launcher's, or is the same
    if isinstance(handler, logging.FileHandler):
        with contextlib.suppress(ValueError):  # it has just been closed, to be rotated
            return handler.baseFilename, os.fstat(stream.fileno()).st_ino
    return None


def _lineage(logger: logging.Logger | None) -> Iterator[logging.Logger]:
    """The loggers whose handlers get this one's records."""
    while logger is not None:
        yield logger
        logger = logger.parent if logger.propagate else None


def _take(logger: logging.Logger, record: logging.LogRecord) -> None:
    level = logger.getEffectiveLevel()
    is_muted = this_thread.is_muted
    takers = [] if is_muted else _enqueue(record)
    if not is_muted and isinstance(level, _Lowered) and record.levelno < level.usual:
        return
    if takers and not logger.hasHandlers():
        return  # the last resort would print it here as well
    loggers = list(_lineage(logger))
    covered = {out for s in takers for each in loggers for out in s.outputs.get(each.name, ())}
    if not covered:
        (_call_handlers or logging.Logger.callHandlers)(logger, record)
        return
    for each in loggers:
        for handler in each.handlers:
            if record.levelno >= handler.level and output_of(handler) not in covered:
                handler.handle(record)


def _enqueue(record: logging.LogRecord) -> list[_Sender]:
    item, takers = None, []
    for sender in _senders.values():
        if (record.levelno or 0) < sender.level:
            continue
        if not sender.has_room(record.levelno):
            sender.count(dropped=1)
            continue
        item = item or _as_plain(record)
        sender.count(item[1])
        sender.queue.put(item)
        takers.append(sender)
    return takers


def _as_plain(record: logging.LogRecord) -> tuple[Fields, int]:
    """Its fields as values that any worker can load, and their size. Arguments may change later."""
    fields = vars(record) | {"args": None, "exc_info": None}
    this_thread.is_muted = True
    try:
        try:
            fields["msg"] = record.getMessage()
        except Exception as error:
            given = f"{text_of(record.msg)} % {text_of(record.args)}"
            fields["msg"] = f"{given} (cannot be formatted: {text_of(error)})"
        if record.exc_info and not record.exc_text:
            fields["exc_text"] = "".join(traceback.format_exception(*record.exc_info)).rstrip("\n")
        fields = {str(key): _plain(value, 2) for key, value in fields.items()}
    finally:
        this_thread.is_muted = False
    return fields, sum(len(each) if type(each) is str else _size(each) for each in fields.values())


def _plain(value: Any, depth: int) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float):
        return value
    if depth and kind in (list, tuple, dict) and len(value) <= 100:
        if kind is dict:
            return {_plain(k, 0): _plain(v, depth - 1) for k, v in value.copy().items()}
        return kind(_plain(each, depth - 1) for each in value[:])
    if isinstance(value, int):  # such as an IntEnum that is a level
        return int(value)
    text = value if kind is str else text_of(value)
    if len(text) <= tuning.RECORD_CHARACTERS:
        return text
    half = tuning.RECORD_CHARACTERS // 2
    return f"{text[:half]} [{len(text) - 2 * half} characters left out] {text[-half:]}"


def _size(value: Any) -> int:
    return len(str(value)) if type(value) in (list, tuple, dict) else 8


def _after_fork() -> None:
    global _senders, _lock
    was_forwarding, _senders, _lock = bool(_senders), {}, threading.Lock()
    if was_forwarding:
        _adjust_logging()


os.register_at_fork(after_in_child=_after_fork)
