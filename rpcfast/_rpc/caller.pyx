"""The caller's side of a call: sending it, and ending it exactly once.

A call *ends* with its reply, its deadline or the loss of its peer, whichever is first. It stays
in `pending`, with its interceptors and its share of the flow-control window, until the callee has
answered or is lost. The GIL guards all state.
"""

cimport cython
from cpython.contextvars cimport get_value
from libc.math cimport INFINITY
from libc.string cimport memset

from rpcfast._runtime.clock cimport now
from rpcfast._runtime.future cimport PENDING, SUCCEEDED, Waiter
from rpcfast._wire.frames cimport Header
from rpcfast._runtime.thread_pool cimport SERVICE, Pool, Task
from rpcfast._rpc.arguments cimport as_arguments, as_keywords, seconds_from
from rpcfast._rpc.packing cimport meta_of
from rpcfast._serialize.plain cimport to_marshal
from rpcfast._rpc.plugins cimport (
    BODY_HAS_FUNCTION,
    CANCEL,
    ERROR,
    ERROR_REPORT,
    HAS_ATTACHMENTS,
    HOLLOW,
    NOTICE,
    PICKLED,
    REQUEST,
    URGENT,
    WITHDRAWN,
    Plugin,
    call_being_served,
)

import logging
import types

from rpcfast._serialize import definitions, exceptions
from rpcfast.errors import CallCancelled, CallTimeout, RpcError


cdef extern from *:
    "static _Thread_local unsigned int thread_number;"
    unsigned int thread_number

cdef enum:
    CALL_OVERHEAD = 4096  # charged on top of a request's bytes, so that tiny ones are bounded too
    CACHED_TARGETS = 4096
    ANY_SIZE = 1 << 30

cdef unsigned int threads_seen = 0

log = logging.getLogger("rpcfast")


@cython.final
cdef class Call(Future):
    """The future of a call."""

    cdef int end(self, object value, object error, dict meta) except -1:
        if self.ended:
            return 0
        self.ended = True
        cdef CallInfo info = self.info
        cdef Interceptor interceptor
        try:
            if info.interceptors is not None:
                info.value, info.error, info.finished = value, error, now()
                for interceptor in reversed(info.interceptors):
                    if interceptor.watches or error is not None:
                        try:
                            interceptor.ended(info, None if meta is None else meta.get(interceptor.key))
                        except Exception:
                            log.exception("Internal error at the end of a call")
        finally:
            info.value = info.error = info.function = None
            if self.id not in self.caller.pending:
                info.interceptors = None
            self.poller = None
            self.caller.loop.settle(self, value, error)
            if self.verdict is not None:
                self.verdict.publish(SUCCEEDED, None)
            info.peer.awaited -= 1
        return 0

    cdef int give_up(self, object error) except -1:
        """End without a reply, and spare the callee the work if it has not started."""
        if not self.ended:
            self.withdraw()
            self.end(None, error, None)
        return 0

    cdef int withdraw(self) except -1:
        if self.id in self.caller.pending:
            self.info.peer.link.signal(CANCEL, self.id)
            if self.transfer is not None:
                self.info.peer.link.abort(self.transfer)
        return 0

    def cancel(self):
        """Stop the call if it has not started, and say whether it was stopped.

        This asks the callee, so it takes one round trip.
        """
        if self.state == PENDING and self.id is not None:
            verdict = Future.__new__(Future)
            if self.verdict is None:
                self.verdict = verdict
                self.verdict.poller = self.poller
                self.withdraw()
            if self.state == PENDING:
                self.verdict.block(INFINITY)
        return self.withdrawn and isinstance(self.error(False), CallCancelled)


cdef object timeout_error(Call call, str what):
    advice = "Pass timeout=, or 0 for no limit."
    if call.caller.never_waits is not None and call.caller.never_waits():
        advice = "Waiting for it held up this worker's async handlers. Use `await` there."
    return CallTimeout(
        f"{call.info.name()} on {call.info.peer.name!r} {what} in {call.timeout:g} s. {advice}"
    )


@cython.final
cdef class ReplyTask(Task):
    """Loads a reply, or delivers an error, where Python code may run."""

    cdef Call call
    cdef Message message
    cdef object error

    cdef int run(self, Pool pool) except -1:
        cdef Call call = self.call
        cdef Message message = self.message
        if message is None:
            return call.end(None, self.error, None)
        cdef Peer peer = call.info.peer
        cdef dict meta = meta_of(message)
        if call.ended:
            call.info.interceptors = None
            if peer.lost_because is None:
                call.caller.packer.adopt(peer, meta)
            return 0
        value = error = None
        try:
            try:
                value = call.caller.packer.unpack(peer, message, meta)
            except Exception as problem:
                error = exceptions.noted(problem, f"Raised while loading the reply of {peer.name!r}.")
            if message.header.flags & ERROR:
                value, error = None, exceptions.arrive(value, meta[ERROR_REPORT], peer.name)
        except BaseException as interrupt:
            if pool.is_own_thread():
                return call.end(None, RpcError(f"Loading the reply raised {interrupt!r}"), meta)
            pool.submit(self)  # Ctrl-C on the waiting thread must not cost the result
            raise
        self.message = None  # its segment is free again before the caller goes on
        message = None
        return call.end(value, error, meta)

    cdef int discard(self, object error) except -1:
        return self.call.end(None, self.error or error, None)


@cython.final
cdef class Caller:
    """`never_waits()` says whether the current thread must not be made to wait for room."""

    def __init__(self, Loop loop, Packer packer, control, size_t window, double default_timeout):
        self.loop = loop
        self.packer = packer
        self.control = control
        self.window = window
        self.default_timeout = default_timeout
        self.followers = []
        self.pending = {}
        self.targets = {}
        self.next_sweep = INFINITY

    def add_follower(self, Plugin plugin not None):
        self.followers.append(plugin)

    cpdef object call(self, Peer peer, str mode, function, args, kwargs, timeout,
                      Interceptor interceptor=None, str label=None, bint ordered=False):
        """Start a call and return its future.

        A `mode` of None marks an errand of the library's own: it does not queue behind handlers
        and, unless `ordered`, may overtake earlier calls. With a `label` and no function, the
        interceptor at the callee supplies the function. An "rpc_sync" borrows its arguments' memory and
        has no timer, so it must be passed to `wait_or_give_up` at once.
        """
        return self.start(peer, mode, function, args, kwargs, timeout, interceptor, label,
                          ordered or mode is not None, mode == "rpc_sync")

    cpdef object call_sync(self, Peer peer, function, args, kwargs, timeout):
        return finish(
            self.start(peer, "rpc_sync", function, args, kwargs, timeout, None, None, True, True)
        )

    cdef Call start(self, Peer peer, str mode, function, args, kwargs, timeout,
                    Interceptor interceptor, str label, bint ordered, bint waited_for):
        cdef Call call = Call.__new__(Call)
        cdef CallInfo info = CallInfo.__new__(CallInfo)
        cdef Plugin plugin
        if type(args) is not tuple:
            args = as_arguments(args)
        if kwargs is not None and type(kwargs) is not dict:
            kwargs = as_keywords(kwargs)
        if label is None and not callable(function):
            raise TypeError(f"The function to call must be callable, not {function!r}")
        call.timeout = seconds_from(timeout, self.default_timeout)
        info.began = now()
        call.deadline = info.began + call.timeout
        call.caller, call.info, call.poller = self, info, self.loop
        call.parent, call.is_waited_for = call_being_served(), waited_for
        info.depth = call.depth = 0 if call.parent is None else call.parent.depth + 1
        info.peer, info.mode, info.function, info.label = peer, mode, function, label
        info.is_system = mode is None
        peer.awaited += 1
        try:
            if interceptor is not None:
                info.interceptors = [interceptor]
            info.args, info.kwargs = args, kwargs
            for plugin in self.followers:
                if plugin.follows is True or get_value(plugin.follows) is not None:
                    interceptor = plugin.calling(info)
                    if interceptor is not None:
                        info.interceptors = [interceptor] if info.interceptors is None else [interceptor, *info.interceptors]
            info.args = info.kwargs = None
            self.transmit(call, args, kwargs, ordered, waited_for)
        except BaseException as error:
            if self.pending.pop(call.id, None) is not None:
                self.release(call)
            call.end(None, error, None)
            call.error(True)
            raise
        return call

    cdef int transmit(self, Call call, tuple args, dict kwargs, bint ordered,
                      bint waited_for) except -1:
        global thread_number, threads_seen
        cdef CallInfo info = call.info
        cdef Peer peer = info.peer
        cdef Header header
        cdef Interceptor interceptor
        cdef bytes target
        if peer.lost_because is not None or (peer.leaving and not call.depth):
            return call.end(None, peer.lost_error(info.name()), None)
        memset(&header, 0, sizeof(Header))
        if info.function is None:
            target = b":" + info.label.encode(errors="replace")
        else:
            target = self.target_of(peer, info.function)
        if target is None:
            header.flags = BODY_HAS_FUNCTION
            body = (args, kwargs, info.function)
        else:
            body = (args, kwargs)
        cdef Payload payload = self.packer.pack(peer, body, False)
        call.charge = payload.size + CALL_OVERHEAD
        if not peer.has_room(call.depth, call.charge, self.window) and not info.is_system:
            self.wait_for_room(call)
            if call.ended:
                return 0
        for interceptor in info.interceptors or ():
            if interceptor.data is not None:
                payload.put_meta(interceptor.key, interceptor.data)
        meta = payload.meta_bytes()
        if ordered and not thread_number:
            threads_seen += 1
            thread_number = threads_seen
        self.last_id += 1
        info.id = call.id = header.id = self.last_id
        header.kind = REQUEST
        header.flags |= payload.flags | (URGENT if info.is_system else 0)
        header.thread = thread_number if ordered else 0
        header.depth = call.depth
        info.request_bytes = payload.size
        peer.charge(call.depth, call.charge)
        self.pending[call.id] = call
        if peer.lost_because is not None:  # it was lost while we packed
            if self.pending.pop(call.id, None) is not None:
                self.release(call)
            return call.end(None, peer.lost_error(info.name()), None)
        interceptors = info.interceptors
        info.sent = now()
        call.transfer = peer.link.send(&header, meta, target, payload.parts, waited_for)
        peer.messages_sent += 1
        payload.confirm()
        for interceptor in interceptors or ():
            if interceptor.on_sent is not None:
                interceptor.on_sent()
                interceptor.on_sent = None
        if call.deadline < self.next_sweep and not waited_for:
            self.next_sweep = call.deadline
            self.loop.mailbox.post(self._sweep, (call.deadline,))
        return 0

    cdef bytes target_of(self, Peer peer, object function):
        """`module:path` if the peer can look the function up, and otherwise None."""
        kind = type(function)
        if kind is not FunctionType and kind not in other_named_kinds:
            return None
        cdef tuple entry = self.targets.get(function)
        if entry is None:
            entry = describe(function)
            if entry is None:
                return None
            if len(self.targets) >= CACHED_TARGETS:
                self.targets.clear()
            self.targets[function] = entry
        if entry[1] is None or peer.known_definitions is None:
            return entry[0]
        return entry[0] if entry[1] in peer.known_definitions else None

    cdef int wait_for_room(self, Call call) except -1:
        cdef Peer peer = call.info.peer
        if self.never_waits is not None and self.never_waits():
            return 0
        while peer.lost_because is None:
            room = room_at(peer, self.loop)
            if peer.has_room(call.depth, call.charge, self.window):
                break
            if not room.block(call.deadline):
                what = "could not be sent, because earlier calls used up max_pending_bytes,"
                return call.end(None, timeout_error(call, what), None)
        return 0

    def room(self, Peer peer not None):
        """None if there is room for a call, and otherwise a future for when to ask again."""
        room = room_at(peer, self.loop)
        cdef CallInfo parent = call_being_served()
        cdef unsigned int depth = 0 if parent is None else parent.depth + 1
        if peer.lost_because is not None or peer.has_room(depth, ANY_SIZE, self.window):
            return None
        return room

    cdef int release(self, Call call) except -1:
        cdef Peer peer = call.info.peer
        cdef Future room = peer.room
        call.transfer = None
        peer.charge(call.depth, -<long long>call.charge)
        if room is not None and peer.has_room(call.depth, call.charge, self.window):
            peer.room = None
            self.loop.settle(room, None, None)
        return 0

    cdef int reply_arrived(self, Peer peer, Message message) except -1:
        cdef Call call = self.pending.get(message.header.id)
        peer.messages_received += 1
        if call is None or call.info.peer is not peer or message.error is not None and (
            peer.link.closed_because is not None
        ):
            return 0
        del self.pending[call.id]
        if call.ended:
            self.loop.free_later(call)  # its error may be all that keeps a user's frame alive
        if call.transfer is not None:
            peer.link.abort(call.transfer)
        self.release(call)
        call.withdrawn = message.header.flags & WITHDRAWN
        call.info.arrived = message.arrived
        call.info.reply_bytes = message.size
        if not message.header.flags & (PICKLED | HOLLOW | ERROR) and is_unwatched(call.info):
            if message.outside is None:
                self.loop.free_later((call.info.function, call.info.interceptors))
                call.end(self.packer.unpack(peer, message, None), None, meta_of(message))
                call.info.interceptors = None
                return 0
        cdef ReplyTask task = ReplyTask.__new__(ReplyTask)
        task.call, task.message, task.lane = call, message, SERVICE
        if message.header.flags & HAS_ATTACHMENTS:  # adopting them must not be interrupted
            return self.loop.submit(task)
        return self.loop.hand_over(call, task)

    cdef int too_late(self, Peer peer, object call_id) except -1:
        cdef Call call = self.pending.get(call_id)
        cdef Future verdict = Future.__new__(Future)
        if call is not None:
            if call.verdict is None:
                call.verdict = verdict
            call.verdict.publish(SUCCEEDED, None)
        return 0

    cdef int end_later(self, Call call, object error) except -1:
        cdef ReplyTask task = ReplyTask.__new__(ReplyTask)
        task.call, task.error, task.lane = call, error, SERVICE
        return self.loop.submit(task)

    def notify(self, Peer peer not None, int key, data):
        """Send a notice to the plugin with this key. It is dropped if the peer is lost."""
        cdef Header header
        if peer.lost_because is not None:
            return
        memset(&header, 0, sizeof(Header))
        header.kind = NOTICE
        header.id = key
        peer.link.send(&header, to_marshal(data), None, [], False)

    def _sweep(self, double due):
        """On the control thread: time out what is overdue. One pass serves all calls, with no heap."""
        cdef double start = now(), earliest = INFINITY
        cdef Call call
        if due != self.next_sweep:
            return
        if start < due:
            self.control.after(due - start, self._sweep, due)
            return
        self.next_sweep = INFINITY
        self.loop.drain()
        for call in list(self.pending.values()):
            if call.ended:
                continue
            if call.deadline > start:
                earliest = min(earliest, call.deadline)
            else:
                call.deadline = INFINITY
                call.withdraw()
                self.end_later(call, timeout_error(call, "gave no reply"))
        earliest = max(earliest, now() + 10 * min(now() - start, 0.02))
        if earliest < self.next_sweep:
            self.next_sweep = earliest
            self.control.after(earliest - now(), self._sweep, earliest)

    def fail_calls_to(self, Peer peer not None):
        """The peer has been marked lost."""
        cdef Call call
        for call in list(self.pending.values()):
            if call.info.peer is peer and self.pending.pop(call.id, None) is not None:
                self.release(call)
                self.end_later(call, peer.lost_error(call.info.name()))
        if peer.room is not None:
            self.loop.settle(peer.room, None, None)

    def orphan_calls(self):
        """Fail the pending calls without running their callbacks, which are the parent's."""
        cdef Call call
        for call in list(self.pending.values()):
            call.ended = True
            call.first = call.last = None
            call.publish_error(call.info.peer.lost_error())
            call.error(True)

    def describe_calls(self):
        """A dict for each call that awaits its reply."""
        cdef Call call
        return [
            {
                "id": call.id,
                "callee": call.info.peer.name,
                "function": call.info.name(),
                "seconds": now() - call.info.began,
                "stage": "sending" if call.transfer is not None and call.transfer.left else "sent",
                "parent": None if call.parent is None else (call.parent.peer.name, call.parent.id),
                "waited": call.is_waited_for or call.is_awaited(),
            }
            for call in list(self.pending.values())
            if not call.ended and (call.info.mode is not None or call.info.label is not None)
        ]

    def in_flight(self):
        """(callee, function, seconds so far) for each call that awaits its reply."""
        cdef Call call
        return [
            (call.info.peer.name, call.info.name(), now() - call.info.began)
            for call in list(self.pending.values())
            if not call.ended and call.info.mode is not None
        ]


cdef object finish(Call call):
    try:
        if call.state == PENDING and not call.block(call.deadline):
            call.give_up(timeout_error(call, "gave no reply"))
            call.block(INFINITY)  # another thread may be ending it
    except BaseException:
        call.give_up(CallCancelled("The wait for the call was interrupted."))
        raise
    return call.unwrap()


def wait_or_give_up(Call call not None):
    """Wait for a call whose future nobody else has, and withdraw it on Ctrl-C."""
    return finish(call)


def detach(Call call not None):
    """Keep a call's error out of the log, as it is raised elsewhere."""
    call.add_waiter(Witness.__new__(Witness))


@cython.final
cdef class Witness(Waiter):
    cdef int wake(self, Future future) except -1:
        future.error(True)
        return 0


def tie(Call call not None, Call earlier not None):
    """Fail a call as soon as an earlier one, which it needs, times out."""
    cdef Tie waiter = Tie.__new__(Tie)
    waiter.call = call
    earlier.add_waiter(waiter)


@cython.final
cdef class Tie(Waiter):
    cdef Call call

    cdef int wake(self, Future future) except -1:
        error = future.error(False)
        if isinstance(error, CallTimeout) and not (<Call>future).info.arrived:
            self.call.caller.end_later(self.call, error)
        return 0


cdef Future room_at(Peer peer, Loop loop):
    cdef Future room = Future.__new__(Future)
    if peer.room is None:
        room.poller = loop
        peer.room = room
    return peer.room


cdef bint is_unwatched(CallInfo info) except -1:
    cdef Interceptor interceptor
    if info.interceptors is not None:
        for interceptor in info.interceptors:
            if interceptor.watches and not interceptor.is_brief:
                return False
    return True


cdef object FunctionType = types.FunctionType
cdef tuple other_named_kinds = (type(tie), types.BuiltinFunctionType, type)


cdef tuple describe(function):
    if definitions.is_main_definition(function):
        return f"__main__:{function.__qualname__}".encode(), definitions.digest(function)
    path = definitions.import_path(function)
    return None if path is None else (":".join(path).encode(), None)
