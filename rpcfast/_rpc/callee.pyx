"""The callee's side of a call: starting it in order, running it, and replying exactly once.

    QUEUED -> OPENING -> RUNNING -> DEFERRED -> DONE
       ^         |
       +-- HELD -+          A request that is cancelled before RUNNING goes straight to DONE.

Requests from one thread form a series: each enters the pool's queue when the one before it has
started. The GIL guards all state.
"""

cimport cython
from cpython.contextvars cimport PyContext_New, PyContextVar_Set
from cpython.object cimport PyObject_Call
from cpython.pythread cimport PyThread_get_thread_ident
from libc.string cimport memset

from rpcfast._runtime.clock cimport now
from rpcfast._runtime.future cimport Future, PyContext_Enter, PyContext_Exit, adopt
from rpcfast._wire.frames cimport Header
from rpcfast._transport.message cimport Lease
from rpcfast._runtime.thread_pool cimport NESTED, OUTER, SERVICE, Pool, Task
from rpcfast._rpc.counters cimport FunctionCounter
from rpcfast._rpc.grad_modes cimport reset_for_handler
from rpcfast._rpc.packing cimport Payload, meta_of
from rpcfast._rpc.plugins cimport (
    BODY_HAS_FUNCTION,
    ERROR,
    ERROR_REPORT,
    REPLY,
    TOO_LATE,
    URGENT,
    WITHDRAWN,
    Interceptor,
    Plugin,
    CallInfo,
    served_call,
)
from rpcfast._rpc.targets cimport is_coroutine, is_coroutine_function, is_deferred

import logging

from rpcfast._rpc import counters
from rpcfast._runtime.future import is_future
from rpcfast._serialize import exceptions
from rpcfast.errors import CallCancelled, RpcError


cdef enum:
    QUEUED, OPENING, HELD, RUNNING, DEFERRED, DONE

cdef enum:
    CACHED_TARGETS = 4096

log = logging.getLogger("rpcfast")

BUCKET_SECONDS = counters.BUCKET_SECONDS

cdef dict no_keywords = {}


@cython.final
cdef class Request(Task):
    cdef Callee callee
    cdef CallInfo info
    cdef Message message
    cdef Lease lease  # kept until the reply, which can then release it
    cdef Target target
    cdef dict meta
    cdef object id
    cdef object context
    cdef int state
    cdef int obstacles  # the earlier request of its series, and parts that have not arrived
    cdef Request successor
    cdef object series
    cdef bint cancelled
    cdef bint loaded
    cdef bint counted
    cdef int entered

    cdef int clear_obstacle(self) except -1:
        self.obstacles -= 1
        return 0 if self.obstacles else self.callee.loop.enqueue(self)

    cdef bint queue_successor(self) except -1:
        if self.series is None:
            return False
        cdef Request successor = self.successor
        series, self.series, self.successor = self.series, None, None
        if successor is None:
            del self.info.peer.unstarted[series]
            return False
        successor.clear_obstacle()
        return True

    cdef int let_successor_go(self) except -1:
        return self.callee.loop.cover_for(self) if self.queue_successor() else 0

    cdef void set_state(self, int state) noexcept:
        self.state = state
        cdef bint counted = state == QUEUED or state == OPENING or state == RUNNING
        self.info.peer.busy += counted - self.counted
        self.counted = counted

    def resume(self):
        """Let a held request go on."""
        if self.leave_hold():
            self.callee.loop.submit(self)

    cdef bint leave_hold(self) noexcept:
        """Whether it must now be queued."""
        if self.state == HELD:
            self.set_state(QUEUED)
            return True
        if self.state == OPENING:  # the interceptor's `admit` has not returned yet
            self.obstacles = -1
        return False

    cdef int run(self, Pool pool) except -1:
        if self.state != QUEUED:  # dismissed while it waited
            return self.let_successor_go()
        self.set_state(OPENING)
        self.info.began = now()
        return self.perform(False)

    cdef int perform(self, bint dismissed) except -1:
        first_time = self.context is None
        if first_time:
            self.context = PyContext_New()
        context = self.context
        PyContext_Enter(context)
        self.info.thread = PyThread_get_thread_ident()
        try:
            try:
                if first_time:
                    PyContextVar_Set(served_call, self.info)
                    self.open()
                    if not dismissed and not self.cancelled and not self.admit():
                        return self.let_successor_go()
                if dismissed or self.cancelled:
                    raise CallCancelled(f"{self.info.name()} was cancelled before it started.")
                try:
                    value = self.call()
                finally:
                    self.leave()
            except BaseException as error:
                if not dismissed:
                    self.let_successor_go()
                return self.reply(None, error)
            if self.state == RUNNING:
                return self.reply(value, None)
            (<Future>value).add_done_callback(self.deferred_done)
        finally:
            if self.info.thread == <unsigned long>PyThread_get_thread_ident():
                self.info.thread = 0
            PyContext_Exit(context)
        return 0

    cdef int open(self) except -1:
        cdef Plugin plugin
        cdef Interceptor interceptor
        self.meta = meta_of(self.message)
        for plugin in self.callee.plugins.values():
            data = None if self.meta is None else self.meta.get(plugin.key)
            if data is not None or plugin.sees_every_request:
                interceptor = plugin.serving(self.info, data)
                if interceptor is not None:
                    interceptor.key = plugin.key
                    if self.info.interceptors is None:
                        self.info.interceptors = []
                    self.info.interceptors.append(interceptor)
        return 0

    cdef bint admit(self) except -1:
        cdef Interceptor interceptor
        if self.info.interceptors is not None:
            for interceptor in self.info.interceptors:
                if not interceptor.admit(self.info, self) and not self.obstacles and not self.cancelled:
                    self.set_state(HELD)
                    return False
        return True

    cdef object call(self):
        """Return the function's result or, in the state DEFERRED, a future for it."""
        cdef CallInfo info = self.info
        cdef Interceptor interceptor
        cdef list interceptors = info.interceptors
        if interceptors is not None:
            for interceptor in interceptors:
                interceptor.enter(info)
                self.entered += 1
        cdef tuple body = self.load()
        reset_for_handler()
        function = info.function
        if interceptors is not None:
            for interceptor in interceptors:
                function = interceptor.target(info, function)
        cdef bint deferred = is_deferred(function)
        if self.cancelled:
            raise CallCancelled(f"{info.name()} was cancelled before it started.")
        self.set_state(RUNNING)
        info.started = now()
        if is_coroutine_function(function):
            # It starts when it reaches the asyncio loop, so the next must wait until then.
            value = self.callee.run_coroutine(function(*body[0], **body[1] or no_keywords))
            self.announce_start()
        else:
            self.announce_start()
            if body[1] is None:
                value = PyObject_Call(function, body[0], no_keywords)
            else:
                value = function(*body[0], **body[1])
            if is_coroutine(value):
                value = self.callee.run_coroutine(value)
            elif not deferred:
                return value
            elif not is_future(value):
                raise RpcError(
                    f"{info.name()} is marked async_execution, so it must return a future, but it "
                    f"returned {type(value).__name__}."
                )
        value = adopt(value)
        self.lease = None
        self.set_state(DEFERRED)
        return value

    cdef int announce_start(self) except -1:
        cdef Interceptor interceptor
        cdef Request held = None
        for interceptor in self.info.interceptors or ():
            held = interceptor.started(self.info) or held
        self.callee.start_order.enter()
        if held is not None and held.leave_hold():
            self.callee.loop.enqueue(held)
        if self.queue_successor() or held is not None:
            self.callee.loop.cover_for(self)
        return 0

    cdef tuple load(self):
        cdef CallInfo info = self.info
        self.loaded = True
        self.lease = self.message.lease
        try:
            body = self.callee.packer.unpack(info.peer, self.message, self.meta)
        except (ImportError, AttributeError) as error:
            raise RpcError(
                f"The callee cannot load the call: {error}. Functions and classes of a module are "
                "sent by name, so both workers must be able to import them."
            ) from error
        if self.message.header.flags & BODY_HAS_FUNCTION:
            info.function = body[2]
        elif self.target.path is not None:
            info.function = self.target.resolve()
        return body

    cdef int leave(self) except -1:
        self.callee.start_order.leave()
        while self.entered:
            self.entered -= 1
            (<Interceptor>self.info.interceptors[self.entered]).leave(self.info)
        return 0

    def deferred_done(self, Future future):
        self.set_state(RUNNING)
        error = future.error(True)
        self.reply(future.outcome if error is None else None, error)

    cdef int reply(self, object value, object error) except -1:
        cdef CallInfo info = self.info
        cdef Peer peer = info.peer
        cdef Interceptor interceptor
        cdef Payload payload = None
        cdef Header header
        info.value, info.error, info.finished = value, error, now()
        try:
            if not self.loaded and peer.lost_because is None:
                self.callee.packer.adopt(peer, self.meta)
            self.message = self.meta = None
            if error is not None and not isinstance(error, CallCancelled) and not info.is_system:
                self.callee.failed += 1
                log.warning("%s, called by %r, raised %r", info.name(), peer.name, error)
            if info.interceptors is not None:
                for interceptor in reversed(info.interceptors):
                    interceptor.conclude(info)
            if info.error is None:
                payload = self.callee.packer.pack(peer, info.value, True)
        except BaseException as problem:
            info.error = exceptions.noted(problem, f"Raised in packing the result of {info.name()}.")
        try:
            if payload is None:
                payload = pack_error(self.callee.packer, peer, info.error)
            info.sent = now()
            info.reply_bytes = payload.size
            self.gather_reply_data(payload)
            memset(&header, 0, sizeof(Header))
            header.kind, header.id, header.flags = REPLY, self.id, payload.flags
            if self.cancelled and not info.started:
                header.flags |= WITHDRAWN
            if self.lease is not None:
                header.released = self.lease.hand_back()
            try:
                peer.link.send(&header, payload.meta_bytes(), None, payload.parts, False)
            except Exception as problem:
                payload = pack_error(self.callee.packer, peer, problem)
                header.flags = payload.flags
                peer.link.send(&header, payload.meta_bytes(), None, payload.parts, False)
            peer.messages_sent += 1
            payload.confirm()
        finally:
            for interceptor in info.interceptors or ():
                interceptor.replied(info)
            self.lease = None
            self.set_state(DONE)
            if not info.is_system:
                self.count()
            peer.requests.pop(self.id, None)
            if info.error is not None:
                # An RRef's stored error outlives this call, and must not keep its frames alive.
                BaseException.with_traceback(info.error, None)
            info.value = info.error = info.function = info.interceptors = info.task = None
            self.context = None
        return 0

    cdef int count(self) except -1:
        cdef CallInfo info = self.info
        cdef FunctionCounter counter = self.target.counter
        if counter is None:
            counter = self.callee.counts.of(info.name())
            if self.target.label is not None:
                self.target.counter = counter
        cdef bint failed = info.error is not None and not isinstance(info.error, CallCancelled)
        counter.count(info.finished - info.arrived, failed)
        self.callee.served += 1
        return 0

    cdef dict waits_behind(self, Request earlier):
        cdef Interceptor interceptor
        cdef CallInfo holder = None
        reason = None
        if self.state == HELD:
            for interceptor in self.info.interceptors:
                if (found := interceptor.held_by(self.info)) is not None:
                    reason, holder = found
        elif self.state == QUEUED:
            if earlier is not None:
                reason, holder = "an earlier call", earlier.info
            else:
                reason = "its arguments" if self.obstacles > 0 else "a free handler thread"
        if reason is None:
            return None
        if holder is None:
            return {"reason": reason, "caller": None, "id": None}
        return {"reason": reason, "caller": holder.peer.name, "id": holder.id}

    cdef int gather_reply_data(self, Payload payload) except -1:
        cdef Interceptor interceptor
        if self.info.interceptors is not None:
            for interceptor in reversed(self.info.interceptors):
                try:
                    data = interceptor.reply_data(self.info)
                except Exception:
                    log.exception("Internal error at the end of a request")
                else:
                    if data is not None:
                        payload.put_meta(interceptor.key, data)
        return 0


cdef Payload pack_error(Packer packer, Peer peer, error):
    cdef Payload payload = None
    summary, text = exceptions.report(error)
    if exceptions.can_travel(error):
        try:
            payload = packer.pack(peer, error, True)
        except Exception as problem:
            text += f"(The error itself could not be sent: {problem!r})"
    if payload is None:
        payload = packer.pack(peer, None, True)
    payload.flags |= ERROR
    payload.put_meta(ERROR_REPORT, (summary, text))
    return payload


@cython.final
cdef class Dismissal(Task):
    """Answers a cancelled request without waiting for a handler's place."""

    cdef Request request

    cdef int run(self, Pool pool) except -1:
        if not self.request.obstacles:
            self.request.let_successor_go()
        return self.request.perform(True)


@cython.final
cdef class Callee:
    """`run_coroutine(coroutine)` returns a future for its outcome."""

    def __init__(self, Loop loop, Packer packer, dict plugins, run_coroutine):
        self.loop = loop
        self.packer = packer
        self.plugins = plugins
        self.run_coroutine = run_coroutine
        self.start_order = StartOrder()
        self.targets = {}
        self.unnamed = Target.__new__(Target)
        self.counts = Counters()

    cdef Target target_named(self, bytes name):
        if name is None:
            return self.unnamed
        cdef Target target = self.targets.get(name)
        if target is None:
            target = Target(name)
            if len(self.targets) >= CACHED_TARGETS:
                self.targets.clear()
            self.targets[name] = target
        return target

    cdef int request_arrived(self, Peer peer, Message message) except -1:
        cdef Request request = Request.__new__(Request)
        cdef Request before
        cdef CallInfo info = CallInfo.__new__(CallInfo)
        cdef Header* header = &message.header
        request.callee, request.info, request.message = self, info, message
        info.id = request.id = header.id
        info.depth = header.depth
        request.timing = request.target = self.target_named(message.target)
        info.is_system = header.flags & URGENT
        request.lane = SERVICE if info.is_system else NESTED if header.depth else OUTER
        info.peer, info.label = peer, request.target.label
        info.arrived, info.request_bytes = message.arrived, message.size
        request.obstacles = 1
        request.set_state(QUEUED)
        peer.messages_received += 1
        peer.requests[request.id] = request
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
        return request.clear_obstacle()

    cdef int request_completed(self, Message message) except -1:
        cdef Request request = message.recipient
        message.recipient = None
        request.info.arrived = message.arrived
        request.obstacles -= 1
        return 0 if request.obstacles else self.loop.submit(request)

    cdef int cancel(self, Peer peer, object call_id) except -1:
        cdef Dismissal task = Dismissal.__new__(Dismissal)
        cdef Request request = peer.requests.get(call_id)
        if request is None or request.cancelled:
            return 0
        request.info.is_unwanted = True
        if request.state >= RUNNING:
            return peer.link.signal(TOO_LATE, call_id)
        request.cancelled = True
        if request.state == OPENING:
            return 0
        request.set_state(OPENING)
        task.request, task.lane = request, SERVICE
        return self.loop.submit(task)

    def in_progress(self, Peer peer not None):
        """(function, seconds since it arrived, stage) for each of the peer's unanswered calls."""
        cdef Request request
        stages = "queued", "loading", "queued", "running", "awaiting", "done"
        return [
            (request.info.name(), now() - request.info.arrived, stages[request.state])
            for request in list(peer.requests.values())
            if not request.info.is_system
        ]

    def describe_requests(self, Peer peer not None):
        """A dict for each of the peer's unanswered calls."""
        cdef Request request
        cdef list requests = list(peer.requests.values())
        cdef dict earlier = {request.successor: request for request in requests}
        stages = "queued", "loading", "queued", "running", "awaiting", "done"
        return [
            {
                "id": request.id,
                "function": request.info.name(),
                "seconds": now() - request.info.arrived,
                "stage": stages[request.state],
                "thread": request.info.thread or None,
                "task": request.info.task,
                "behind": request.waits_behind(earlier.get(request)),
            }
            for request in requests
            if not request.info.is_system or request.state == HELD
        ]

    def counters(self):
        """By function: calls served, those that failed, their seconds from arrival to outcome,
        and how many fell in each bucket. The counts are not cumulative, and the last is for calls
        beyond the last of BUCKET_SECONDS."""
        return self.counts.read()
