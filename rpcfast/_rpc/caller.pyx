"""The caller's side of calls: packing them, and sending them within the window.

`rpc_sync` and `rpc_async` are here too, with the agent that they use, as their overhead matters.
The runtime lock guards all state.
"""

cimport cython
from cpython.contextvars cimport get_value
from cpython.pythread cimport PyThread_get_thread_ident
from libc.math cimport INFINITY
from libc.string cimport memset

from rpcfast._runtime.clock cimport now
from rpcfast._runtime.future cimport NO_WAIT, Future, Waiter
from rpcfast._runtime.thread_pool cimport SYSTEM, Pool
from rpcfast._wire.frames cimport Header
from rpcfast._transport.loop cimport Loop
from rpcfast._serialize.pickling cimport copy_parts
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
    BACKLOG_OVERHEAD,
    BACKLOG_WINDOWS,
    CALL_OVERHEAD,
    LEAST_BACKLOG_BYTES,
    SMALL_CALL_BYTES,
)

from collections import OrderedDict

from rpcfast._config import worker_info
from rpcfast._rpc.arguments import as_arguments, as_keywords, check_callable, seconds_from
from rpcfast._runtime.interop import is_on_asyncio_loop
from rpcfast.errors import Overloaded, RpcError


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
    def __init__(self, Loop loop, Packer packer, control, size_t window, double default_timeout):
        self.loop = loop
        self.packer = packer
        self.control = control
        self.window = window
        self.default_timeout = default_timeout
        self.followers = []
        self.pending, self.backlogs = {}, {}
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
        `ordered`, may overtake earlier calls. With a `label`, and no function or only its name,
        the interceptor at the callee supplies the function. An "rpc_sync" borrows its arguments'
        memory and has no timer, so it must be passed to `wait_or_give_up` at once.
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
            payloads = self.packer.pack_for_all(peers, function, args, kwargs)
            # A target whose window is full must not hold up the others.
            for call, payload in zip(reachable, payloads):
                peer = call.info.peer
                charge = payload.size + CALL_OVERHEAD
                if peer in full or not peer.has_room(call.info.depth, charge, self.window):
                    full.add(peer)
                    postponed.append((call, payload))
                else:
                    self.transmit(call, payload, payload.target, True, fanout)
            for call, payload in postponed:
                self.transmit(call, payload, payload.target, True, fanout)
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
            if function is None or type(function) is str:
                function, label = None, function or label
            payload = self.packer.pack_request(peer, function, args, kwargs, label)
            return self.transmit(call, payload, payload.target, ordered, None)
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
        """Send the call now, or once the window has room."""
        cdef CallInfo info = call.info
        cdef size_t charge = payload.size + CALL_OVERHEAD
        cdef Backlog backlog = None
        call.series = own_series() if ordered else 0
        if len(self.backlogs) and ordered:
            backlog = self.backlogs.get((info.peer, call.series, info.depth))
        if backlog is None:
            if info.is_system or info.peer.has_room(info.depth, charge, self.window):
                return self.send(call, payload, target, fanout)
        if not call.is_waited_for and is_on_asyncio_loop():
            return self.hold_back(call, payload, target)
        self.wait_for_room(call, charge, backlog)
        return 0 if call.ended else self.send(call, payload, target, fanout)

    cdef int send(self, Call call, Payload payload, bytes target, Fanout fanout) except -1:
        cdef CallInfo info = call.info
        cdef Peer peer = info.peer
        cdef Header header
        cdef Interceptor interceptor
        cdef list interceptors = info.interceptors
        cdef size_t charge = payload.size + CALL_OVERHEAD
        if interceptors is not None:
            for interceptor in interceptors:
                if interceptor.data is not None:
                    payload.put_meta(interceptor.key, interceptor.data)
        if type(call) is StreamCall:
            payload.put_meta(STREAM_AHEAD, (<StreamCall>call).ahead)
            call.deadline = INFINITY
        meta = payload.meta_bytes()
        memset(&header, 0, sizeof(Header))
        if call.id is None:
            self.last_id += 1
            info.id = call.id = self.last_id
        header.kind, header.id, header.depth = REQUEST, call.id, info.depth
        header.thread = call.series
        header.flags = payload.flags | (URGENT if info.is_system else 0)
        header.flags |= BODY_HAS_FUNCTION if target is None else 0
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
        return 0 if call.is_waited_for else self.time(call)

    cdef int abandon(self, Call call, object error) except -1:
        """The call could not be made, and its error is raised."""
        if call.caller is not None:
            self.pending.pop(call.id, None)
            call.release()
            call.end(None, error, None)
            call.error(True)
        return 0

    cdef int wait_for_room(self, Call call, size_t charge, Backlog backlog) except -1:
        cdef Peer peer = call.info.peer
        cdef bint is_in_time = backlog is None or backlog.emptied.block(call.deadline)
        # Two workers whose handlers' loops waited at each other would never make room.
        if not call.info.is_system and not self.is_on_handlers_loop():
            while is_in_time and peer.lost_because is None:
                room = room_at(peer, self.loop)
                if peer.has_room(call.info.depth, charge, self.window):
                    break
                is_in_time = room.block(call.deadline)
        if is_in_time:
            return 0
        call.progress, call.found_no_room = NEVER_STARTED, True
        return call.end(None, call.timeout_error(), None)

    cdef int hold_back(self, Call call, Payload payload, bytes target) except -1:
        """Put the call in its thread's backlog, or refuse it if that is full."""
        cdef CallInfo info = call.info
        cdef size_t limit = max(BACKLOG_WINDOWS * self.window, <size_t>LEAST_BACKLOG_BYTES)
        cdef tuple key = (info.peer, call.series, info.depth)
        cdef Backlog fresh, backlog = self.backlogs.get(key)
        if backlog is not None and backlog.size >= limit:
            error = Overloaded(
                f"{info.name()} was not sent: {backlog.size:,} bytes of this event loop's calls "
                f"already wait for room at {info.peer.name!r}. Use `await wait_for_room(...)` "
                "before each call, or raise max_pending_bytes."
            )
            if info.mode == "remote":  # no RRef may exist whose owner will never hear of it
                raise error
            call.progress = NEVER_STARTED
            return call.end(None, error, None)
        payload.parts = copy_parts(payload.parts)
        fresh = Backlog(self, key)
        # From here on nothing lets another thread in, which could end the backlog.
        backlog = self.backlogs.setdefault(key, fresh)
        self.last_id += 1
        info.id = call.id = self.last_id
        call.backlog, call.payload, call.target = backlog, payload, target
        call.charge, call.found_no_room = payload.size + BACKLOG_OVERHEAD, True
        backlog.size += call.charge
        backlog.calls[call] = None
        self.pending[call.id] = call
        self.time(call)
        return self.loop.submit(backlog) if backlog is fresh else 0

    def series(self, unsigned int adopted=0):
        """This thread's series. From now on its calls take their places in the `adopted` one."""
        global thread_number
        own = own_series()
        thread_number = adopted or own
        return own

    def room(self, Peer peer not None):
        """None if this thread has room for a call, and otherwise a future for when to ask again."""
        room = room_at(peer, self.loop)
        cdef CallInfo parent = call_being_served()
        cdef unsigned int depth = 0 if parent is None else parent.depth + 1
        cdef Backlog backlog = self.backlogs.get((peer, own_series(), depth))
        if backlog is not None:
            return backlog.emptied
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


cdef inline unsigned int own_series() noexcept:
    """The number that this thread's calls carry, so that they start in order."""
    global thread_number, threads_seen
    if not thread_number:
        threads_seen += 1
        thread_number = threads_seen
    return thread_number


cdef class Backlog(HeldCalls):
    """Sends the calls of one asyncio loop to one peer, at one depth, as room comes free.

    It is a task that is either queued, running or waiting for room, so its calls leave in order.
    """

    def __init__(self, Caller caller, tuple key):
        self.caller, self.key, self.lane = caller, key, SYSTEM
        self.calls, self.emptied = OrderedDict(), Future.__new__(Future)
        self.emptied.poller = caller.loop

    cdef int run(self, Pool pool) except -1:
        cdef Caller caller = self.caller
        cdef Peer peer = self.key[0]
        cdef Call call
        cdef Payload payload
        cdef RoomWaiter waiter = RoomWaiter.__new__(RoomWaiter)
        while self.calls:
            room = room_at(peer, caller.loop)
            if (call := next(iter(self.calls), None)) is None:
                continue
            payload, target = call.payload, call.target
            if not call.info.is_system and peer.lost_because is None:
                if not peer.has_room(call.info.depth, payload.size + CALL_OVERHEAD, caller.window):
                    waiter.backlog = self
                    room.add_waiter(waiter)
                    return caller.loop.wait_for(None, NO_WAIT)
            call.leave_backlog()
            call.found_no_room = False
            try:
                caller.send(call, payload, target, None)
            except Exception as error:
                caller.abandon(call, error)
        return self.discard(None)

    cdef int discard(self, object error) except -1:
        del self.caller.backlogs[self.key]
        return self.caller.loop.settle(self.emptied, None, None)


@cython.final
cdef class RoomWaiter(Waiter):
    cdef Backlog backlog

    cdef int wake(self, Future future) except -1:
        return self.backlog.caller.loop.submit(self.backlog)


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
