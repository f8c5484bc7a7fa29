"""The callee's side of calls: taking messages in, stopping requests, and describing them.

What takes a message runs no Python code, since that may be on a user's thread. The runtime lock
guards all state.
"""

cimport cython

from rpcfast._runtime.clock cimport now
from rpcfast._runtime.future cimport Future
from rpcfast._runtime.thread_pool cimport NESTED, OUTER, SYSTEM, Pool, Task
from rpcfast._wire.frames cimport Header
from rpcfast._transport.link cimport Inbox
from rpcfast._transport.loop cimport Loop
from rpcfast._serialize.plain cimport from_marshal
from rpcfast._rpc.call cimport Call
from rpcfast._rpc.caller cimport Caller
from rpcfast._rpc.continuation cimport Continuation
from rpcfast._rpc.packing cimport Packer
from rpcfast._rpc.peer cimport Epoch
from rpcfast._rpc.plugins cimport (
    BODY_HAS_FUNCTION,
    CANCEL,
    CREDIT,
    DELIVERY,
    GAVE_UP,
    INTERRUPT,
    ITEM,
    ITEMS,
    NOTICE,
    PICKLED,
    REPLY,
    REQUEST,
    STARTED,
    URGENT,
    CallInfo,
    Interceptor,
    call_being_served,
    is_interrupted,
)
from rpcfast._rpc.producer cimport Producer
from rpcfast._rpc.request cimport DEFERRED, HELD, OPENING, QUEUED, RUNNING
from rpcfast._rpc.stream cimport StreamCall, item_completed
from rpcfast._rpc.targets cimport Counters, StartOrder
from rpcfast._rpc.tuning cimport CACHED_TARGETS, QUICK_REPLY_US

from rpcfast._rpc import targets

BUCKET_SECONDS = targets.BUCKET_SECONDS

cdef tuple STAGES = ("queued", "loading", "queued", "running", "awaiting", "done")


@cython.final
cdef class Dismissal(Task):
    """Answers a cancelled request without waiting for a handler's permit."""

    cdef Request request

    cdef int run(self, Pool pool) except -1:
        if not self.request.obstacles:
            self.request.let_successor_go()
        return self.request.perform(True)


@cython.final
cdef class Callee(RequestTable):
    """`run_coroutine(coroutine)` returns a future for its outcome, and `cancel_coroutine(info)`
    cancels the task of a call.

    `admits(request)`, if set, sees each request with meta as it arrives, and must be compiled. One
    that it does not admit is answered as if it had been cancelled.
    """

    def __init__(self, Loop loop, Packer packer, control, run_coroutine, cancel_coroutine):
        self.loop, self.packer, self.control, self.plugins = loop, packer, control, ()
        self.run_coroutine, self.cancel_coroutine = run_coroutine, cancel_coroutine
        self.start_order = StartOrder()
        self.targets = {}
        self.unnamed = Target.__new__(Target)
        self.counts = Counters()
        self.open_batches = {}

    cdef Target target_named(self, bytes name):
        if name is None:
            return self.unnamed
        if self.last_name == name:  # calls come in runs, and comparing is faster than hashing
            return self.last_target
        cdef Target target = self.targets.get(name)
        if target is None:
            target = Target(name)
            if len(self.targets) >= CACHED_TARGETS:
                self.targets.clear()
            self.targets[name] = target
        self.last_name, self.last_target = name, target
        return target

    cdef int request_arrived(self, Peer peer, Message message) except -1:
        cdef Request request = Request.__new__(Request)
        cdef Request before
        cdef CallInfo info = CallInfo.__new__(CallInfo)
        cdef Header* header = &message.header
        request.callee, request.info, request.message = self, info, message
        request.timing = request.target = self.target_named(message.target)
        info.id, info.is_system = header.id, header.flags & URGENT
        request.depth = info.depth = header.depth
        request.lane = SYSTEM if info.is_system else NESTED if header.depth else OUTER
        info.peer, info.label = peer, request.target.label
        info.arrived, info.request_bytes = message.arrived, message.size
        if message.meta is None or message.meta != self.last_meta:
            self.last_meta, self.last_home = message.meta, None
        request.home = self.last_home
        request.obstacles = 1
        request.set_state(QUEUED)
        peer.messages_received += 1
        peer.requests[info.id] = request
        if message.transfer is not None:
            message.recipient = request
            request.obstacles += 1
        if header.thread:
            request.series = header.thread
            before = peer.unstarted.get(request.series)
            peer.unstarted[request.series] = request
            if before is not None:
                before.successor = request
                request.obstacles += 1
        if self.awaiting is not None and request.obstacles == 1 and not info.is_system:
            if message.meta == self.awaited_meta:
                request.obstacles = 0
                return self.loop.hand_over(self.awaiting, request)
        if self.admits is None or message.meta is None or self.admits(request):
            if self.asyncio_poll is not None and request.obstacles == 1:
                if self.continues_async_run(request):
                    request.obstacles, request.is_for_asyncio = 0, True
                    return self.loop.hand_over(self.asyncio_poll, request)
            return request.clear_obstacle()
        request.clear_obstacle()
        return self.dismiss(request)

    cdef bint continues_async_run(self, Request request) except -1:
        """Whether it is like the last call of an `async def`, and loads with no user code."""
        return (
            request.target is self.async_target
            and request.info.peer is self.async_peer
            and not request.info.peer.deliveries
            and request.message.meta == self.async_meta
            and not request.message.header.flags & (PICKLED | BODY_HAS_FUNCTION)
        )

    cdef int note_coroutine(self, Request request) except -1:
        self.is_in_async_run = (
            request.info.arrived - self.async_arrived < 2 * QUICK_REPLY_US * 1e-6
            and request.info.turns is None
            and self.continues_async_run(request)
        )
        self.async_target = request.target if request.info.turns is None else None
        self.async_meta, self.async_arrived = request.message.meta, request.info.arrived
        self.async_peer = request.info.peer
        return 0

    def poll_on_asyncio_thread(self):
        """Poll for the next call of the run and start it here, which saves waking this thread.

        Unless this is called again soon, `leave_reading_to_pool` must follow.
        """
        if not self.loop.spinner.is_enabled:
            return False
        self.asyncio_poll = Future.__new__(Future)
        try:
            return self.loop.take_turn(self.asyncio_poll, now() + QUICK_REPLY_US * 1e-6)
        finally:
            self.asyncio_poll = None

    def leave_reading_to_pool(self):
        self.loop.expect_traffic()
        self.loop.dispatch_queued()

    cdef int request_completed(self, Message message) except -1:
        cdef Request request = message.recipient
        message.recipient = None
        request.info.arrived = message.arrived
        request.obstacles -= 1
        return 0 if request.obstacles else self.loop.submit(request)

    cdef int withdraw(self, Peer peer, object call_id, int kind) except -1:
        """For CANCEL, GAVE_UP and INTERRUPT. Each is answered by STARTED or by the reply."""
        cdef Request request = peer.requests.get(call_id)
        if request is None or request.cancelled:
            return 0
        cdef Continuation continuation = request.continuation
        request.info.is_unwanted = True
        request.info.is_interrupted |= kind != CANCEL
        self.interrupted += kind == INTERRUPT and not request.info.is_stopping
        if request.state == DEFERRED and continuation is not None and not continuation.has_started:
            request.cancelled = True
            return continuation.stop()
        if request.state >= RUNNING:
            if kind == INTERRUPT:
                self.stop(request)
            return peer.link.signal(STARTED, call_id)
        return self.dismiss(request)

    cdef int dismiss(self, Request request) except -1:
        request.cancelled = True
        if request.state == OPENING:
            return 0
        request.set_state(OPENING)
        cdef Dismissal task = Dismissal.__new__(Dismissal)
        task.request, task.lane = request, SYSTEM
        return self.loop.submit(task)

    cdef int stop(self, Request request) except -1:
        """A coroutine or a stream that has yet to begin looks at the flag when it does."""
        if request.info.is_stopping:
            return 0
        request.info.is_stopping = True
        if request.info.task is not None:
            self.loop.spawn(self.cancel_coroutine, (request.info,))
        return 0 if request.continuation is None else request.continuation.stop()

    cdef int credit_arrived(self, Peer peer, object call_id, unsigned int count) except -1:
        cdef Request request = peer.requests.get(call_id)
        if request is not None and isinstance(request.continuation, Producer):
            (<Producer>request.continuation).add_credit(count)
        return 0

    def peer_lost(self, Peer peer not None):
        """Close its streams, and take its items out of their batches. Its other calls go on."""
        cdef Request request
        if self.async_peer is peer:
            self.async_peer = None
        for request in list(peer.requests.values()):
            if request.continuation is not None and request.state == DEFERRED:
                self.stop(request)

    def in_progress(self, Peer peer not None):
        """(function, seconds since it arrived, stage) for each of the peer's unanswered calls."""
        calls = self.describe_requests(peer)
        return [(c["function"], c["seconds"], c["stage"]) for c in calls if not c["is_system"]]

    def describe_requests(self, Peer peer not None):
        """A dict for each of the peer's unanswered calls; for a system call only if it is held."""
        cdef Request request
        cdef list requests = list(peer.requests.values())
        cdef dict earlier = {request.successor: request for request in requests}
        return [
            describe(request, earlier.get(request))
            for request in requests
            if not request.info.is_system or request.state == HELD
        ]

    def counters(self):
        """By function: calls served, those that failed, their seconds from arrival to outcome,
        and how many fell in each bucket. The counts are not cumulative, and the last is for calls
        beyond the last of BUCKET_SECONDS."""
        return self.counts.read()


cdef dict describe(Request request, Request earlier):
    cdef Continuation continuation = request.continuation
    cdef CallInfo info = request.info
    cdef CallInfo runner = info if continuation is None else continuation.runner()
    behind = waits_behind(request, earlier) if continuation is None else continuation.waits_behind()
    if behind is not None:
        reason, holder = behind
        behind = {"reason": reason, "caller": None, "id": None}
        if isinstance(holder, CallInfo):
            behind.update(caller=holder.peer.name, id=holder.id)
    return {
        "id": info.id,
        "function": info.name(),
        "seconds": now() - info.arrived,
        "stage": STAGES[request.state] if continuation is None else continuation.stage(),
        "thread": runner.thread or None,
        "task": runner.task,
        "behind": behind,
        "interrupted": is_interrupted(info),
        "is_system": info.is_system,
    }


cdef tuple waits_behind(Request request, Request earlier):
    cdef Interceptor interceptor
    if request.state == HELD:
        for interceptor in request.info.interceptors:
            if (found := interceptor.held_by(request.info)) is not None:
                return found
    if request.state != QUEUED:
        return None
    if earlier is not None:
        return "an earlier call", earlier.info
    if request.pinned_thread is not None:
        return "the thread of its one_at_a_time object", None
    return "its arguments" if request.obstacles > 0 else "a free handler thread", None


@cython.final
cdef class CurrentCall:
    """The call that a handler serves."""

    cdef CallInfo info

    def __repr__(self):
        return f"<call of {self.info.name()} from {self.info.peer.name!r}>"

    @property
    def caller(self):
        """The WorkerInfo of the worker that made it."""
        return self.info.peer.info

    @property
    def interrupted(self):
        """Whether the caller has interrupted it, has timed out or is lost."""
        return is_interrupted(self.info)


def current_call():
    """In a handler, the call that it serves: its `caller`, and whether it is `interrupted`.

    Elsewhere, None.
    """
    cdef CallInfo info = call_being_served()
    if info is None:
        return None
    cdef CurrentCall call = CurrentCall.__new__(CurrentCall)
    call.info = info
    return call


@cython.final
cdef class Demultiplexer(Inbox):
    """Hands each message of one peer to the caller, the callee or the control thread.

    `on_notice(peer, key, data)` runs on the control thread.
    """

    cdef Peer peer
    cdef Caller caller
    cdef Callee callee
    cdef object on_notice

    def __init__(self, Peer peer, Caller caller, Callee callee, on_notice):
        self.peer = peer
        self.caller = caller
        self.callee = callee
        self.on_notice = on_notice

    cdef int arrived(self, Message message) except -1:
        cdef int kind = message.header.kind
        cdef Call call
        if kind == DELIVERY:
            return self.delivery_arrived(message)
        if kind == REQUEST or message.header.flags:
            message.epoch = self.peer.epoch
        if kind == REQUEST:
            return self.callee.request_arrived(self.peer, message)
        if kind == REPLY:
            return 0 if message.transfer is not None else self.completed(message)
        if kind == ITEMS or kind == ITEM:
            call = self.caller.pending_call(self.peer, message)
            return (<StreamCall>call).item_arrived(message) if type(call) is StreamCall else 0
        if kind == CREDIT:
            return self.callee.credit_arrived(self.peer, message.header.id, message.header.depth)
        if kind == CANCEL or kind == GAVE_UP or kind == INTERRUPT:
            return self.callee.withdraw(self.peer, message.header.id, kind)
        if kind == STARTED:
            call = self.caller.pending_call(self.peer, message)
            return 0 if call is None else call.heard_of_start()
        if kind != NOTICE or message.meta is None:
            raise ValueError(f"messages of kind {kind} are unknown")
        notice = self.peer, message.header.id, from_marshal(message.meta)
        return self.caller.control.mailbox.post(self.on_notice, notice)

    cdef int completed(self, Message message) except -1:
        if message.header.kind == REQUEST:
            return self.callee.request_completed(message)
        if message.header.kind == REPLY:
            return self.caller.reply_arrived(self.peer, message)
        if message.header.kind == DELIVERY:
            self.callee.loop.spawn(self.callee.packer.exchanges.apply_deliveries, (self.peer,))
            return 0
        return item_completed(message)

    cdef int delivery_arrived(self, Message message) except -1:
        cdef Epoch epoch = Epoch.__new__(Epoch)
        epoch.message, epoch.before, epoch.kept = message, self.peer.epoch, []
        epoch.applied = Future.__new__(Future)
        epoch.applied.poller = self.callee.loop
        if epoch.before is not None:
            epoch.before.kept.append(epoch.kept)
        self.peer.epoch = epoch
        self.callee.async_target = None  # new code must not load on the asyncio thread
        self.peer.deliveries.append(epoch)
        return 0 if message.transfer is not None else self.completed(message)
