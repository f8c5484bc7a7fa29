"""Calls at their caller: the future of each, which ends exactly once, and their table.

A call *ends* with its reply, its deadline or the loss of its peer, whichever is first. It stays in
`pending`, with its interceptors, until the callee has answered or is lost. It keeps its charge on
the flow-control window as long, unless it has been given up and is known to have started: the
window bounds what waits at the callee. The runtime lock guards all state.
"""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from libc.math cimport INFINITY

from rpcfast._runtime.clock cimport now
from rpcfast._runtime.future cimport NO_WAIT, PENDING, SUCCEEDED, Waiter
from rpcfast._runtime.thread_pool cimport CALLBACK, SYSTEM, Pool, Task
from rpcfast._serialize.plain cimport from_short_at_once
from rpcfast._rpc.packing cimport meta_of
from rpcfast._rpc.peer cimport Peer
from rpcfast._rpc.plugins cimport (
    CANCEL,
    ERROR,
    ERROR_REPORT,
    GAVE_UP,
    HAS_ATTACHMENTS,
    INTERRUPT,
    WITHDRAWN,
    Interceptor,
    call_being_served,
)
from rpcfast._rpc.tuning cimport LONGEST_SWEEP_MS, QUICK_REPLY_US, SWEEP_SPACING, VERDICT_MS

import logging

from rpcfast._serialize import exceptions
from rpcfast.errors import CallCancelled, CallTimeout, RpcError

log = logging.getLogger("rpcfast")

cdef tuple PROGRESS
PROGRESS = "", " It had started, and may go on.", " It had not started, and never will."


cdef class HeldCalls(Task):
    """The part of a backlog that its calls use."""


cdef class CallTable:
    """The pending calls of a caller, and their timeouts."""

    cdef bint is_on_handlers_loop(self) except -1:
        """Whether this is the thread of the worker's `async def` handlers."""
        return self.runs_handlers_loop is not None and self.runs_handlers_loop()

    cdef int time(self, Call call) except -1:
        if call.deadline < self.next_sweep:
            self.next_sweep = call.deadline
            self.control.mailbox.post(self._sweep, (call.deadline,))
        return 0

    cdef int dispose(self, object value) except -1:
        """While reading messages: let go of something whose finalizer may be a user's."""
        if self.control_thread != <unsigned long>PyThread_get_thread_ident():
            return self.loop.free_later(value)
        cdef Disposal task = Disposal.__new__(Disposal)
        task.value, task.lane = value, CALLBACK
        return self.loop.submit(task)

    def _sweep(self, double due):
        """On the control thread: time out what is overdue. One pass serves all, with no heap."""
        cdef double start = now(), earliest = INFINITY
        cdef Call call
        if due != self.next_sweep:
            return
        if start < due:
            self.control.after(due - start, self._sweep, due)
            return
        self.next_sweep = INFINITY
        self.loop.drain()
        cdef list pending = list(self.pending.values())
        for call in pending:
            if call.ended or call.is_waited_for:
                continue
            if call.deadline <= start:
                if call.expire():
                    call.deadline = now() + VERDICT_MS * 1e-3
                elif call.has_expired:
                    call.deadline = INFINITY
                    call.end_later(None)
            earliest = min(earliest, call.deadline)
        cdef double took = min(now() - start, LONGEST_SWEEP_MS * 1e-3)
        earliest = max(earliest, now() + SWEEP_SPACING * took)
        if earliest < self.next_sweep:
            self.next_sweep = earliest
            self.control.after(earliest - now(), self._sweep, earliest)
        call = None
        self.dispose(pending)

    def fail_calls_to(self, Peer peer not None):
        """The peer has been marked lost."""
        cdef Call call
        cdef list pending = list(self.pending.values())
        for call in pending:
            if call.info.peer is peer and self.pending.pop(call.id, None) is not None:
                call.transfer = None
                call.release()
                call.end_later(peer.lost_error(call.info.name()))
        if peer.room is not None:
            self.loop.settle(peer.room, None, None)
        call = None
        if self.control_thread == <unsigned long>PyThread_get_thread_ident():
            self.dispose(pending)

    def orphan_calls(self):
        """Fail the pending calls without running their callbacks, which are the parent's."""
        cdef Call call
        for call in list(self.pending.values()):
            call.ended = True
            call.first = call.last = None
            call.publish_error(call.info.peer.lost_error())
            call.error(True)

    def describe_calls(self):
        """A dict for each call that awaits its reply; for a system call only if it has a label."""
        cdef Call call
        return [
            describe(call)
            for call in list(self.pending.values())
            if not call.ended and (call.info.mode is not None or call.info.label is not None)
        ]

    def in_flight(self):
        """(callee, function, seconds so far) for each call that awaits its reply."""
        found = self.describe_calls()
        return [(c["callee"], c["function"], c["seconds"]) for c in found if not c["is_system"]]


cdef dict describe(Call call):
    cdef CallInfo parent = call.parent
    return {
        "id": call.id,
        "callee": call.info.peer.name,
        "function": call.info.name(),
        "seconds": now() - call.info.began,
        "stage": call.stage(),
        "parent": None if parent is None else (parent.peer.name, parent.id),
        "waited": call.is_waited_for or call.is_awaited(),
        "is_system": call.info.is_system,
    }


@cython.final
cdef class Disposal(Task):
    cdef object value


cdef class Call(Future):
    """The future of a call."""

    cdef int end(self, object value, object error, dict meta) except -1:
        if self.ended:
            return 0
        self.ended = True
        cdef CallInfo info = self.info
        try:
            if info.interceptors is not None:
                tell_ended(self, value, error, meta)
        finally:
            info.value = info.error = info.function = None
            if info.interceptors is not None and self.id not in self.caller.pending:
                info.interceptors = None
            self.poller = self.parent = None
            self.caller.loop.settle(self, value, error)
            if self.verdict is not None:
                self.verdict.publish(SUCCEEDED, None)
            info.peer.awaited -= self.holds_shutdown
        return 0

    cdef int end_later(self, object error) except -1:
        """On a thread that may run Python code. With no error, it has expired."""
        cdef ReplyTask task = ReplyTask.__new__(ReplyTask)
        task.call, task.error, task.lane = self, error, SYSTEM
        return self.caller.loop.submit(task)

    cdef int release(self) except -1:
        """Return its charge on the window, or its place in a backlog."""
        cdef Peer peer = self.info.peer
        cdef size_t charge = self.charge
        cdef Future room = peer.room
        cdef Payload payload
        if self.backlog is not None:
            payload, self.progress, peer.room = self.payload, NEVER_STARTED, None
            self.leave_backlog()
            if room is not None:  # the next in the backlog may be a smaller call
                self.caller.loop.settle(room, None, None)
            return self.caller.dispose(payload)
        if not charge:
            return 0
        self.charge = 0
        peer.charge(self.info.depth, -<long long>charge)
        if room is not None and peer.has_room(self.info.depth, charge, self.caller.window):
            peer.room = None
            self.caller.loop.settle(room, None, None)
        return 0

    cdef int leave_backlog(self) except -1:
        del self.backlog.calls[self]
        self.backlog.size -= self.charge
        self.charge = 0
        self.backlog = self.payload = self.target = None
        return 0

    cdef int withdraw(self, int kind) except -1:
        """Spare the callee the work if it has not started. `kind` says what else it should do."""
        if self.backlog is not None:
            del self.caller.pending[self.id]
            self.release()
            if not self.has_expired:
                self.end_later(CallCancelled(f"{self.info.name()} was cancelled before it left."))
        elif self.id in self.caller.pending and self.info.peer.lost_because is None:
            self.info.peer.link.signal(kind, self.id)
            if self.transfer is not None:
                self.info.peer.link.abort(self.transfer)
            self.caller.loop.wait_for(None, NO_WAIT)  # someone must read the answer
        return 0

    cdef bint expire(self) except -1:
        """The deadline has passed. Whether the callee's word on its progress is worth a wait."""
        if self.ended or self.has_expired or self.id not in self.caller.pending:
            return False
        self.has_expired = True
        if self.progress == HAS_STARTED:
            self.release()
        elif self.transfer is not None and self.transfer.left:
            self.progress = NEVER_STARTED
        self.withdraw(GAVE_UP)
        return self.progress == UNKNOWN

    cdef object timeout_error(self, str what="gave no reply"):
        advice = "Pass timeout=, or 0 for no limit."
        if self.found_no_room:
            what = "could not be sent, because earlier calls used up max_pending_bytes,"
        if self.held_up_asyncio or self.caller.is_on_handlers_loop():
            advice = "Waiting for it held up this worker's async handlers. Use `await` there."
        return CallTimeout(
            f"{self.info.name()} on {self.info.peer.name!r} {what} in {self.timeout:g} s."
            f"{PROGRESS[self.progress]} {advice}"
        )

    cdef int heard_of_start(self) except -1:
        self.progress = HAS_STARTED
        if self.verdict is not None:
            self.verdict.publish(SUCCEEDED, None)
        if self.has_expired or self.ended:
            self.release()
            if not self.ended:
                self.end_later(None)
        return 0

    cdef int reply_arrived(self, Message message) except -1:
        """It has left `pending`."""
        cdef CallInfo info = self.info
        if self.transfer is not None:
            info.peer.link.abort(self.transfer)
            self.transfer = None
        self.release()
        self.progress = NEVER_STARTED if message.header.flags & WITHDRAWN else HAS_STARTED
        cdef bint is_late = self.ended or self.has_expired
        if not is_late:
            info.arrived, info.reply_bytes = message.arrived, message.size
            if not message.header.flags and message.outside is None and is_unwatched(info):
                if end_plainly(self, message):
                    return 0
        cdef ReplyTask task = ReplyTask.__new__(ReplyTask)
        task.call, task.message, task.lane = self, message, SYSTEM
        # Adopting must not be interrupted, and an error may be all that keeps a user's frame alive.
        if is_late or message.header.flags & HAS_ATTACHMENTS:
            return self.caller.loop.submit(task)
        return self.caller.loop.hand_over(self, task)

    cdef str stage(self):
        if self.backlog is not None:
            return "waiting for room"
        return "sending" if self.transfer is not None and self.transfer.left else "sent"

    cdef int awaiter_cancelled(self) except -1:
        cdef CallInfo served = call_being_served()
        if served is not None and served.is_stopping:
            self.interrupt()
            return 0
        return self.withdraw(CANCEL)

    def __await__(self):
        """A quick reply is read here, since a hand-over from another thread takes longer."""
        cdef CallTable caller = self.caller
        if self.state == PENDING and caller.replies_are_quick and len(caller.pending) == 1:
            self.pollers += 1
            try:
                yield  # the loop's other tasks and its sockets go first
                if self.state == PENDING and len(caller.pending) == 1:
                    caller.loop.wait_for(self, now() + QUICK_REPLY_US * 1e-6)
            except BaseException:
                if self.state == PENDING:
                    self.awaiter_cancelled()
                raise
            finally:
                self.pollers -= 1
        if self.state == PENDING:
            caller.replies_are_quick = False
            yield from Future.__await__(self)
        caller.replies_are_quick = 0 < self.info.arrived - self.info.began < QUICK_REPLY_US * 1e-6
        return self.unwrap()

    def cancel(self):
        """Stop the call if it has not started, and say whether it was stopped.

        This asks the callee, so it takes one round trip.
        """
        if self.state == PENDING and self.id is not None and self.progress != HAS_STARTED:
            verdict = Future.__new__(Future)
            if self.verdict is None:
                self.verdict = verdict
                self.verdict.poller = self.poller
                self.withdraw(CANCEL)
            if self.state == PENDING and self.progress != HAS_STARTED:
                self.verdict.block(INFINITY)
        return self.progress == NEVER_STARTED and self.cancelled()

    def cancelled(self):
        """Whether the call ended because it was cancelled or interrupted."""
        if self.progress == HAS_STARTED and not self.is_interrupted:
            return False  # its handler raised the error of some other future
        return isinstance(self.error(False), CallCancelled)

    def interrupt(self):
        """Ask the callee to stop, and return at once. The future ends when it has.

        A call that has not started is cancelled, and a running `async def` gets CancelledError.
        A plain handler sees `current_call().interrupted`, and its own outcome stands.
        """
        if not self.is_interrupted:
            self.is_interrupted = True
            self.withdraw(INTERRUPT)


cdef int tell_ended(Call call, object value, object error, dict meta) except -1:
    cdef CallInfo info = call.info
    cdef Interceptor interceptor
    cdef bint is_first = True
    for interceptor in reversed(info.interceptors):
        if interceptor.watches or error is not None:
            if is_first:
                is_first = False
                info.value, info.error, info.finished = value, error, now()
                info.had_callbacks = call.first is not None
                info.was_awaited = call.is_waited_for or call.is_awaited()
            try:
                interceptor.ended(info, None if meta is None else meta.get(interceptor.key))
            except Exception:
                log.exception("Internal error at the end of a call")
    return 0


cdef bint is_unwatched(CallInfo info) except -1:
    cdef Interceptor interceptor
    if info.interceptors is not None:
        for interceptor in info.interceptors:
            if interceptor.watches and not interceptor.is_brief:
                return False
    return True


cdef bint end_plainly(Call call, Message message) except -1:
    """End a call on the thread that reads its reply. If that fails, a task finds out why."""
    cdef CallInfo info = call.info
    try:
        meta = None if message.meta is None else meta_of(message)
        value = from_short_at_once(message.gather_parts()[0])
    except Exception:
        return False
    if not call.is_waited_for:  # or else the waiting thread still holds what these refer to
        if info.function is not None:
            call.caller.dispose(info.function)
        if info.interceptors is not None:
            call.caller.dispose(info.interceptors)
    call.end(value, None, meta)
    return True


@cython.final
cdef class ReplyTask(Task):
    """Loads a reply, or delivers an error, where Python code may run."""

    cdef Call call
    cdef Message message
    cdef object error

    cdef int run(self, Pool pool) except -1:
        cdef Call call = self.call
        cdef Message message = self.message
        cdef Peer peer = call.info.peer
        if call.has_expired and not call.ended:
            call.end(None, call.timeout_error(), None)
        if message is None:
            return call.end(None, self.error, None)
        if call.ended:
            call.info.interceptors = None
            if peer.lost_because is None:
                call.caller.packer.adopt(peer, meta_of(message))
            return 0
        value = error = meta = None
        try:
            try:
                meta = meta_of(message)
                value = call.caller.packer.unpack(peer, message, meta)
            except Exception as problem:
                note = f"Raised while loading the reply of {peer.name!r}."
                error = exceptions.noted(problem, note)
            if message.header.flags & ERROR:
                error, causes = value or (None, None)
                loads = (<object>call.caller.packer).restore
                error = exceptions.arrive(error, meta[ERROR_REPORT], peer.name, causes, loads)
                value = None
        except BaseException as interrupt:
            if pool.is_own_thread():
                return call.end(None, RpcError(f"Loading the reply raised {interrupt!r}"), meta)
            pool.submit(self)  # Ctrl-C on the waiting thread must not cost the result
            raise
        self.message = None  # its segment is free again before the caller goes on
        message = None
        return call.end(value, error, meta)

    cdef int discard(self, object error) except -1:
        return self.call.end(None, error if self.error is None else self.error, None)


cpdef object wait_or_give_up(Call call):
    """Wait for a call whose future nobody else has, and withdraw it on Ctrl-C."""
    try:
        if call.state == PENDING and not call.block(call.deadline):
            call.held_up_asyncio = call.caller.is_on_handlers_loop()
            if not (call.expire() and call.block(now() + VERDICT_MS * 1e-3)):
                call.end(None, call.timeout_error(), None)
            call.block(INFINITY)  # another thread may be ending it
    except BaseException:
        if not call.ended:
            call.withdraw(GAVE_UP)
            call.end(None, CallCancelled("The wait for the call was interrupted."), None)
        raise
    return call.unwrap()


cpdef object detach(Call call):
    """Keep a call's error out of the log, as it is raised elsewhere."""
    call.add_waiter(ErrorReader.__new__(ErrorReader))


@cython.final
cdef class ErrorReader(Waiter):
    cdef int wake(self, Future future) except -1:
        future.error(True)
        return 0


cpdef object tie(Call call, Call earlier):
    """Fail a call as soon as an earlier one, which it needs, times out."""
    if earlier.state == SUCCEEDED:
        return
    cdef Tie waiter = Tie.__new__(Tie)
    waiter.call = call
    earlier.add_waiter(waiter)


@cython.final
cdef class Tie(Waiter):
    cdef Call call

    cdef int wake(self, Future future) except -1:
        error = future.error(False)
        if error is not None and isinstance(error, CallTimeout) and not (<Call>future).info.arrived:
            self.call.end_later(error)
        return 0
