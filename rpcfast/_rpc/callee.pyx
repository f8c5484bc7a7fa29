"""The callee's side of a call: starting it in order, running it, and replying exactly once.

    QUEUED -> OPENING -> RUNNING -> DEFERRED -> DONE
       ^         |
       +-- HELD -+          A request that is cancelled before RUNNING goes straight to DONE.

Requests from one thread form a series: each enters the pool's queue when the one before it has
started. The GIL guards all state.
"""

cimport cython
from cpython.object cimport PyObject_Call
from libc.string cimport memset

from rpcfast._clock cimport now
from rpcfast._future cimport Future, PyContext_Copy, PyContext_Enter, PyContext_Exit, adopt
from rpcfast._net.frames cimport Header
from rpcfast._net.message cimport Lease
from rpcfast._pool cimport NESTED, OUTER, SERVICE, Pool, Task
from rpcfast._rpc.caller cimport nesting
from rpcfast._rpc.modes cimport reset_for_handler
from rpcfast._rpc.packing cimport Parcel, meta_of
from rpcfast._rpc.seams cimport (
    BODY_HAS_FUNCTION,
    ERROR,
    ERROR_REPORT,
    REPLY,
    TOO_LATE,
    URGENT,
    WITHDRAWN,
    Rider,
    Service,
    Trip,
)
from rpcfast._rpc.targets cimport is_coroutine, is_coroutine_function, is_deferred

import logging
from contextvars import Context

from rpcfast._future import is_future
from rpcfast._rpc import failures
from rpcfast.errors import CallCancelled, RpcError


cdef enum:
    QUEUED, OPENING, HELD, RUNNING, DEFERRED, DONE

cdef enum:
    CACHED_TARGETS = 4096
    CACHED_CONTEXTS = 64

log = logging.getLogger("rpcfast")

cdef dict no_keywords = {}


@cython.final
cdef class Request(Task):
    cdef Callee callee
    cdef Trip trip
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
            del self.trip.peer.unstarted[series]
            return False
        successor.clear_obstacle()
        return True

    cdef int let_successor_go(self) except -1:
        return self.callee.loop.cover_for(self) if self.queue_successor() else 0

    cdef void set_state(self, int state) noexcept:
        self.state = state
        cdef bint counted = state == QUEUED or state == OPENING or state == RUNNING
        self.trip.peer.busy += counted - self.counted
        self.counted = counted

    def resume(self):
        """Let a held request go on."""
        self.requeue()
        self.callee.loop.dispatch_queued()

    cdef int requeue(self) except -1:
        if self.state == HELD:
            self.set_state(QUEUED)
            self.callee.loop.enqueue(self)
        elif self.state == OPENING:  # the rider's `admit` has not returned yet
            self.obstacles = -1
        return 0

    cdef int run(self, Pool pool) except -1:
        if self.state != QUEUED:  # dismissed while it waited
            return self.let_successor_go()
        self.set_state(OPENING)
        self.trip.began = now()
        return self.perform(False)

    cdef int perform(self, bint dismissed) except -1:
        first_time = self.context is None
        if first_time:
            self.context = self.callee.fresh_context(self.message.header.depth + 1)
        context = self.context
        PyContext_Enter(context)
        try:
            try:
                if first_time:
                    self.open()
                    if not dismissed and not self.cancelled and not self.admit():
                        return self.let_successor_go()
                if dismissed or self.cancelled:
                    raise CallCancelled(f"{self.trip.name()} was cancelled before it started.")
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
            PyContext_Exit(context)
        return 0

    cdef int open(self) except -1:
        cdef Service service
        cdef Rider rider
        self.meta = meta_of(self.message)
        for service in self.callee.services.values():
            data = None if self.meta is None else self.meta.get(service.key)
            if data is not None or service.sees_every_request:
                rider = service.serving(self.trip, data)
                if rider is not None:
                    rider.key = service.key
                    if self.trip.riders is None:
                        self.trip.riders = []
                    self.trip.riders.append(rider)
        return 0

    cdef bint admit(self) except -1:
        cdef Rider rider
        if self.trip.riders is not None:
            for rider in self.trip.riders:
                if not rider.admit(self.trip, self) and not self.obstacles and not self.cancelled:
                    self.set_state(HELD)
                    return False
        return True

    cdef object call(self):
        """Return the function's result or, in the state DEFERRED, a future for it."""
        cdef Trip trip = self.trip
        cdef Rider rider
        cdef list riders = trip.riders
        if riders is not None:
            for rider in riders:
                rider.enter(trip)
                self.entered += 1
        cdef tuple body = self.load()
        reset_for_handler()
        function = trip.function
        if riders is not None:
            for rider in riders:
                function = rider.target(trip, function)
        cdef bint deferred = is_deferred(function)
        if self.cancelled:
            raise CallCancelled(f"{trip.name()} was cancelled before it started.")
        self.set_state(RUNNING)
        trip.started = now()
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
                    f"{trip.name()} is marked async_execution, so it must return a future, but it "
                    f"returned {type(value).__name__}."
                )
        value = adopt(value)
        self.lease = None
        self.set_state(DEFERRED)
        return value

    cdef int announce_start(self) except -1:
        cdef Rider rider
        cdef Request held = None
        for rider in self.trip.riders or ():
            held = rider.started(self.trip) or held
        self.callee.turnstile.enter()
        if held is not None:
            held.requeue()
        if self.queue_successor() or held is not None:
            self.callee.loop.cover_for(self)
        return 0

    cdef tuple load(self):
        cdef Trip trip = self.trip
        self.loaded = True
        self.lease = self.message.lease
        try:
            body = self.callee.packer.unpack(trip.peer, self.message, self.meta)
        except (ImportError, AttributeError) as error:
            raise RpcError(
                f"The callee cannot load the call: {error}. Functions and classes of a module are "
                "sent by name, so both workers must be able to import them."
            ) from error
        if self.message.header.flags & BODY_HAS_FUNCTION:
            trip.function = body[2]
        elif self.target.path is not None:
            trip.function = self.target.resolve()
        return body

    cdef int leave(self) except -1:
        self.callee.turnstile.leave()
        while self.entered:
            self.entered -= 1
            (<Rider>self.trip.riders[self.entered]).leave(self.trip)
        return 0

    def deferred_done(self, Future future):
        self.set_state(RUNNING)
        error = future.error(True)
        self.reply(future.outcome if error is None else None, error)

    cdef int reply(self, object value, object error) except -1:
        cdef Trip trip = self.trip
        cdef Peer peer = trip.peer
        cdef Rider rider
        cdef Parcel parcel = None
        cdef Header header
        trip.value, trip.error, trip.finished = value, error, now()
        try:
            if not self.loaded and peer.lost_because is None:
                self.callee.packer.adopt(peer, self.meta)
            self.message = self.meta = None
            if error is not None and not isinstance(error, CallCancelled) and not trip.is_errand:
                self.callee.failed += 1
                log.warning("%s, called by %r, raised %r", trip.name(), peer.name, error)
            if trip.riders is not None:
                for rider in reversed(trip.riders):
                    rider.conclude(trip)
            if trip.error is None:
                parcel = self.callee.packer.pack(peer, trip.value, True)
        except BaseException as problem:
            trip.error = failures.noted(problem, f"Raised in packing the result of {trip.name()}.")
        try:
            if parcel is None:
                parcel = pack_error(self.callee.packer, peer, trip.error)
            trip.sent = now()
            trip.reply_bytes = parcel.size
            self.gather_reply_data(parcel)
            memset(&header, 0, sizeof(Header))
            header.kind, header.id, header.flags = REPLY, self.id, parcel.flags
            if self.cancelled and not trip.started:
                header.flags |= WITHDRAWN
            if self.lease is not None:
                header.released = self.lease.hand_back()
            try:
                transfer = peer.link.send(&header, parcel.meta_bytes(), None, parcel.parts, False)
            except Exception as problem:
                parcel = pack_error(self.callee.packer, peer, problem)
                header.flags = parcel.flags
                transfer = peer.link.send(&header, parcel.meta_bytes(), None, parcel.parts, False)
            peer.messages_sent += 1
            parcel.confirm()
            if transfer is not None:
                self.callee.loop.expect_traffic()
        finally:
            for rider in trip.riders or ():
                rider.replied(trip)
            self.lease = None
            self.set_state(DONE)
            self.callee.served += not trip.is_errand
            peer.requests.pop(self.id, None)
            if trip.error is not None:
                # An RRef's stored error outlives this call, and must not keep its frames alive.
                BaseException.with_traceback(trip.error, None)
            trip.value = trip.error = trip.function = trip.riders = self.context = None
        return 0

    cdef int gather_reply_data(self, Parcel parcel) except -1:
        cdef Rider rider
        if self.trip.riders is not None:
            for rider in reversed(self.trip.riders):
                try:
                    data = rider.reply_data(self.trip)
                except Exception:
                    log.exception("Internal error at the end of a request")
                else:
                    if data is not None:
                        parcel.put_meta(rider.key, data)
        return 0


cdef Parcel pack_error(Packer packer, Peer peer, error):
    cdef Parcel parcel = None
    summary, text = failures.report(error)
    if failures.can_travel(error):
        try:
            parcel = packer.pack(peer, error, True)
        except Exception as problem:
            text += f"(The error itself could not be sent: {problem!r})"
    if parcel is None:
        parcel = packer.pack(peer, None, True)
    parcel.flags |= ERROR
    parcel.put_meta(ERROR_REPORT, (summary, text))
    return parcel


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

    def __init__(self, Loop loop, Packer packer, dict services, run_coroutine):
        self.loop = loop
        self.packer = packer
        self.services = services
        self.run_coroutine = run_coroutine
        self.turnstile = Turnstile()
        self.targets = {}
        self.unnamed = Target.__new__(Target)
        self.contexts = [context_at(depth) for depth in range(CACHED_CONTEXTS)]

    cdef object fresh_context(self, unsigned int depth):
        if depth < CACHED_CONTEXTS:
            return PyContext_Copy(self.contexts[depth])
        return context_at(depth)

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
        cdef Trip trip = Trip.__new__(Trip)
        cdef Header* header = &message.header
        request.callee, request.trip, request.message = self, trip, message
        request.id = header.id
        request.pace = request.target = self.target_named(message.target)
        trip.is_errand = header.flags & URGENT
        request.lane = SERVICE if trip.is_errand else NESTED if header.depth else OUTER
        trip.peer, trip.label = peer, request.target.label
        trip.arrived, trip.request_bytes = message.arrived, message.size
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
        request.trip.arrived = message.arrived
        return request.clear_obstacle()

    cdef int cancel(self, Peer peer, object call_id) except -1:
        cdef Dismissal task = Dismissal.__new__(Dismissal)
        cdef Request request = peer.requests.get(call_id)
        if request is None or request.cancelled:
            return 0
        request.trip.is_unwanted = True
        if request.state >= RUNNING:
            return peer.link.signal(TOO_LATE, call_id)
        request.cancelled = True
        if request.state == OPENING:
            return 0
        request.set_state(OPENING)
        task.request, task.lane = request, SERVICE
        return self.loop.enqueue(task)

    def in_progress(self, Peer peer not None):
        """(function, seconds since it arrived, stage) for each of the peer's unanswered calls."""
        cdef Request request
        stages = "queued", "loading", "queued", "running", "awaiting", "done"
        return [
            (request.trip.name(), now() - request.trip.arrived, stages[request.state])
            for request in list(peer.requests.values())
            if not request.trip.is_errand
        ]


cdef object context_at(unsigned int depth):
    context = Context()
    context.run(nesting.set, depth)
    return context
