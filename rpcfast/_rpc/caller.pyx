"""The caller's side of calls: sending them within the window, and timing them out.

`rpc_sync` and `rpc_async` are here too, with the agent that they use, as their overhead matters.
The GIL guards all state.
"""

cimport cython
from cpython.contextvars cimport get_value
from cpython.pythread cimport PyThread_get_thread_ident
from libc.math cimport INFINITY
from libc.string cimport memset

from rpcfast._runtime.clock cimport now
from rpcfast._runtime.future cimport Future
from rpcfast._wire.frames cimport Header
from rpcfast._transport.loop cimport Loop
from rpcfast._serialize.plain cimport to_marshal
from rpcfast._rpc.call cimport NEVER_STARTED, detach, wait_or_give_up
from rpcfast._rpc.packing cimport Packer
from rpcfast._rpc.plugins cimport (
    BODY_HAS_FUNCTION,
    NOTICE,
    REQUEST,
    STREAM_AHEAD,
    URGENT,
    CallInfo,
    Plugin,
    call_being_served,
)
from rpcfast._rpc.stream cimport StreamCall, reader_of, stream_call
from rpcfast._rpc.tuning cimport (
    CALL_OVERHEAD,
    LONGEST_SWEEP_MS,
    SMALL_CALL_BYTES,
    SWEEP_SPACING,
    VERDICT_MS,
)

from rpcfast._config import worker_info
from rpcfast._rpc.arguments import as_arguments, as_keywords, check_callable, seconds_from
from rpcfast.errors import RpcError


cdef extern from *:
    "static _Thread_local unsigned int thread_number;"
    unsigned int thread_number

cdef unsigned int threads_seen = 0
cdef object WorkerInfo = worker_info.WorkerInfo
cdef object current = None
cdef Caller caller = None
cdef dict directory = {}
cdef str why_missing = "rpcfast is not initialized. Call init_rpc first."


@cython.final
cdef class Caller(CallTable):
    """`never_waits()` says whether the current thread must not be made to wait for room."""

    def __init__(self, Loop loop, Packer packer, control, size_t window, double default_timeout):
        self.loop = loop
        self.packer = packer
        self.control = control
        self.window = window
        self.default_timeout = default_timeout
        self.followers = []
        self.pending = {}
        self.next_sweep = INFINITY
        control.post(self._note_control_thread)

    def _note_control_thread(self):
        self.control_thread = PyThread_get_thread_ident()

    def add_follower(self, Plugin plugin not None):
        self.followers.append(plugin)

    cpdef object call(self, Peer peer, str mode, function, args, kwargs, timeout,
                      Interceptor interceptor=None, str label=None, bint ordered=False):
        """Start a call and return its future.

        A `mode` of None marks a system call: it does not queue behind handlers and, unless
        `ordered`, may overtake earlier calls. With a `label` and no function, the interceptor at
        the callee supplies the function. An "rpc_sync" borrows its arguments' memory and has no
        timer, so it must be passed to `wait_or_give_up` at once.
        """
        cdef Call call = Call.__new__(Call)
        call.holds_shutdown, call.is_waited_for = True, mode == "rpc_sync"
        self.start(call, peer, mode, function, args, kwargs, timeout, interceptor, label,
                   ordered or mode is not None)
        return call

    cpdef object call_sync(self, Peer peer, function, args, kwargs, timeout):
        cdef Call call = Call.__new__(Call)
        call.holds_shutdown = call.is_waited_for = True
        self.start(call, peer, "rpc_sync", function, args, kwargs, timeout, None, None, True)
        return wait_or_give_up(call)

    cpdef object stream(self, Peer peer, function, args, kwargs, timeout, ahead,
                        Interceptor interceptor=None, str label=None):
        cdef StreamCall call = stream_call(ahead)
        self.start(call, peer, "stream", function, args, kwargs, timeout, interceptor, label, True)
        return reader_of(call, self.control.mailbox)

    def broadcast(self, list targets not None, function, args, kwargs, timeout):
        """A future for each (peer, interceptor or None). The arguments are packed once."""
        cdef Call call
        cdef Peer peer
        cdef Payload payload
        cdef list started = [], reachable, postponed = []
        cdef set full = set()
        cdef double seconds = self.seconds_for(timeout)
        cdef Fanout fanout = Fanout()
        args, kwargs = as_arguments(args), None if kwargs is None else as_keywords(kwargs)
        check_callable(function)
        try:
            for peer, interceptor in targets:
                call = Call.__new__(Call)
                call.holds_shutdown, call.timeout = True, seconds
                call.info = CallInfo.__new__(CallInfo)
                started.append(call)
                self.prepare(call, peer, "rpc_async", function, args, kwargs, interceptor)
            reachable = [call for call in started if not call.ended]
            if not reachable:
                return started
            peers = [call.info.peer for call in reachable]
            names = [self.packer.target_of(peer, function) for peer in peers]
            if None in names:
                names, body = [None] * len(names), (args, kwargs, function)
            else:
                body = args, kwargs
            payloads = self.packer.pack_for_all(peers, body)
            # A target whose window is full must not hold up the others.
            for call, payload, name in zip(reachable, payloads, names):
                peer = call.info.peer
                charge = payload.size + CALL_OVERHEAD
                if peer in full or not peer.has_room(call.info.depth, charge, self.window):
                    full.add(peer)
                    postponed.append((call, payload, name))
                else:
                    self.transmit(call, payload, name, True, fanout)
            for call, payload, name in postponed:
                self.transmit(call, payload, name, True, fanout)
        except BaseException as error:
            for call in started:
                if call.id is None:
                    self.abandon(call, error)
                else:
                    detach(call)
            raise
        return started

    cdef int start(self, Call call, Peer peer, str mode, function, args, kwargs, timeout,
                   Interceptor interceptor, str label, bint ordered) except -1:
        cdef bytes target
        cdef Payload payload
        call.info = CallInfo.__new__(CallInfo)
        call.info.label = label
        if type(args) is not tuple:
            args = () if args is None else tuple(args) if type(args) is list else as_arguments(args)
        if kwargs is not None and type(kwargs) is not dict:
            kwargs = as_keywords(kwargs)
        if label is None and not callable(function):
            check_callable(function)
        call.timeout = self.seconds_for(timeout)
        try:
            self.prepare(call, peer, mode, function, args, kwargs, interceptor)
            if call.ended:
                return 0
            if function is None:
                target = self.packer.target_for_label(label)
            else:
                target = self.packer.target_of(peer, function)
            body = (args, kwargs, function) if target is None else (args, kwargs)
            payload = self.packer.pack(peer, body, False)
            return self.transmit(call, payload, target, ordered, None)
        except BaseException as error:
            self.abandon(call, error)
            raise

    cdef double seconds_for(self, timeout) except -1:
        cdef double seconds
        if type(timeout) is int or type(timeout) is float:
            seconds = timeout
            if seconds >= 0 or seconds == -1:
                return (self.default_timeout if seconds == -1 else seconds) or INFINITY
        return seconds_from(timeout, self.default_timeout)

    cdef int prepare(self, Call call, Peer peer, str mode, function, tuple args, dict kwargs,
                     Interceptor interceptor) except -1:
        """Give the call its interceptors. It ends here if its peer is gone."""
        cdef CallInfo info = call.info
        cdef Plugin plugin
        info.began = now()
        call.deadline = info.began + call.timeout
        call.caller, call.poller, call.parent = self, self.loop, call_being_served()
        info.depth = 0 if call.parent is None else call.parent.depth + 1
        info.peer, info.mode, info.function, info.is_system = peer, mode, function, mode is None
        peer.awaited += call.holds_shutdown
        if interceptor is not None:
            info.interceptors = [interceptor]
        info.args, info.kwargs = args, kwargs
        try:
            for plugin in self.followers:
                if plugin.follows is True or get_value(plugin.follows) is not None:
                    if (interceptor := plugin.calling(info)) is not None:
                        info.interceptors = [interceptor, *(info.interceptors or ())]
        finally:
            info.args = info.kwargs = None
        if peer.lost_because is not None or (peer.leaving and not info.depth):
            call.end(None, peer.lost_error(info.name()), None)
        return 0

    cdef int transmit(self, Call call, Payload payload, bytes target, bint ordered,
                      Fanout fanout) except -1:
        global thread_number, threads_seen
        cdef CallInfo info = call.info
        cdef Peer peer = info.peer
        cdef Header header
        cdef Interceptor interceptor
        cdef list interceptors = info.interceptors
        cdef size_t charge = payload.size + CALL_OVERHEAD
        if not peer.has_room(info.depth, charge, self.window) and not info.is_system:
            self.wait_for_room(call, charge)
            if call.ended:
                return 0
        if interceptors is not None:
            for interceptor in interceptors:
                if interceptor.data is not None:
                    payload.put_meta(interceptor.key, interceptor.data)
        if type(call) is StreamCall:
            payload.put_meta(STREAM_AHEAD, (<StreamCall>call).ahead)
            call.deadline = INFINITY
        meta = payload.meta_bytes()
        memset(&header, 0, sizeof(Header))
        if ordered:
            if not thread_number:
                threads_seen += 1
                thread_number = threads_seen
            header.thread = thread_number
        self.last_id += 1
        header.kind, header.id, header.depth = REQUEST, self.last_id, info.depth
        header.flags = payload.flags | (URGENT if info.is_system else 0)
        header.flags |= BODY_HAS_FUNCTION if target is None else 0
        info.id = call.id = header.id
        info.request_bytes = payload.size
        peer.charge(info.depth, charge)
        call.charge = charge
        self.pending[call.id] = call
        if peer.lost_because is not None:  # it was lost while we packed
            self.pending.pop(call.id, None)
            call.release()
            return call.end(None, peer.lost_error(info.name()), None)
        if interceptors is not None:
            info.sent = now()
        try:
            call.transfer = peer.link.send(&header, meta, target, payload.parts,
                                           call.is_waited_for, fanout)
        except BaseException as error:
            self.abandon(call, error)
            raise
        peer.messages_sent += 1
        payload.confirm()
        if interceptors is not None:
            for interceptor in interceptors:
                if interceptor.on_sent is not None:
                    interceptor.on_sent()
                    interceptor.on_sent = None
        if call.deadline < self.next_sweep and not call.is_waited_for:
            self.next_sweep = call.deadline
            self.control.mailbox.post(self._sweep, (call.deadline,))
        return 0

    cdef int abandon(self, Call call, object error) except -1:
        """The call could not be made, and its error is raised."""
        if call.caller is not None:
            self.pending.pop(call.id, None)
            call.release()
            call.end(None, error, None)
            call.error(True)
        return 0

    cdef int wait_for_room(self, Call call, size_t charge) except -1:
        cdef Peer peer = call.info.peer
        if self.is_on_asyncio_thread():
            return 0
        while peer.lost_because is None:
            room = room_at(peer, self.loop)
            if peer.has_room(call.info.depth, charge, self.window):
                break
            if not room.block(call.deadline):
                call.progress = NEVER_STARTED
                what = "could not be sent, because earlier calls used up max_pending_bytes,"
                return call.end(None, call.timeout_error(what), None)
        return 0

    def room(self, Peer peer not None):
        """None if there is room for a call, and otherwise a future for when to ask again."""
        room = room_at(peer, self.loop)
        cdef CallInfo parent = call_being_served()
        cdef unsigned int depth = 0 if parent is None else parent.depth + 1
        if peer.lost_because is not None or peer.has_room(depth, SMALL_CALL_BYTES + 1, self.window):
            return None
        return room

    cdef Call pending_call(self, Peer peer, Message message):
        cdef Call call = self.pending.get(message.header.id)
        return call if call is not None and call.info.peer is peer else None

    cdef int reply_arrived(self, Peer peer, Message message) except -1:
        cdef Call call = self.pending_call(peer, message)
        peer.messages_received += 1
        if call is None or (message.error is not None and peer.link.closed_because is not None):
            return 0
        del self.pending[call.id]
        return call.reply_arrived(message)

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


cdef Future room_at(Peer peer, Loop loop):
    cdef Future room = Future.__new__(Future)
    if peer.room is None:
        room.poller = loop
        peer.room = room
    return peer.room


def current_agent():
    if current is None:
        raise RpcError(why_missing)
    return current


def set_current_agent(agent, why_none=""):
    global current, caller, directory, why_missing
    new_caller, new_directory = (None, {}) if agent is None else (agent.caller, agent.directory)
    why_missing, directory, caller, current = why_none, new_directory, new_caller, agent


cdef inline Peer find(to):
    key = to.name if type(to) is WorkerInfo else to
    peer = directory.get(key) if type(key) is str or type(key) is int else None
    return current_agent().find(to) if peer is None else peer


def rpc_sync(to, func, args=None, kwargs=None, timeout=-1):
    """Run `func(*args, **kwargs)` on a worker and return its result.

    `timeout` is in seconds: -1 is `Options.rpc_timeout`, and 0 is no limit.
    """
    cdef Caller own = current_agent().caller if caller is None else caller
    return own.call_sync(find(to), func, args, kwargs, timeout)


def rpc_async(to, func, args=None, kwargs=None, timeout=-1):
    """Like `rpc_sync`, but return a future. The arguments are captured before it returns."""
    cdef Caller own = current_agent().caller if caller is None else caller
    return own.call(find(to), "rpc_async", func, args, kwargs, timeout)
