"""One call at its callee: starting it in order, running it, and replying exactly once.

    QUEUED -> OPENING -> RUNNING -> DEFERRED -> DONE
       ^         |
       +-- HELD -+          A request that is cancelled before RUNNING goes straight to DONE.

Requests from one thread form a series: each enters the pool's queue when the one before it has
started. One that needs a pinned thread goes back from OPENING to QUEUED, in that thread's queue.
The runtime lock guards all state.
"""

cimport cython
from cpython.contextvars cimport PyContext_New, PyContextVar_Set
from cpython.pythread cimport PyThread_get_thread_ident
from libc.string cimport memset

from rpcfast._runtime.clock cimport now
from rpcfast._runtime.future cimport Future, PyContext_Enter, PyContext_Exit, Waiter, adopt
from rpcfast._runtime.lock cimport call_unlocked, drop_lock
from rpcfast._runtime.thread_pool cimport Pool, PoolThread, current_pool_thread
from rpcfast._wire.frames cimport Header
from rpcfast._rpc.batches cimport batch_item
from rpcfast._rpc.grad_modes cimport reset_for_handler, run_apart
from rpcfast._rpc.packing cimport Packer, Payload, meta_of
from rpcfast._rpc.unpacking cimport end_hold
from rpcfast._rpc.peer cimport Peer
from rpcfast._rpc.plugins cimport (
    BODY_HAS_FUNCTION,
    ERROR,
    ERROR_REPORT,
    REPLY,
    STREAM_AHEAD,
    WITHDRAWN,
    Interceptor,
    Plugin,
    deepest_waiter_for,
    served_call,
)
from rpcfast._rpc.producer cimport Producer, producer_of
from rpcfast._rpc.targets cimport (
    FunctionCounter,
    deferred_mark_of,
    is_coroutine,
    is_coroutine_function,
)

import logging
import socket
from types import AsyncGeneratorType, GeneratorType

from rpcfast._runtime.future import is_future
from rpcfast._serialize import exceptions
from rpcfast.errors import CallCancelled, RpcError

log = logging.getLogger("rpcfast")

cdef dict no_keywords = {}


cdef class RequestTable(CalleeState):
    """The part of the callee that its requests use."""

    cdef int note_coroutine(self, Request request) except -1:
        return 0


@cython.final
cdef class Request(Task):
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
        if self.queue_successor():
            self.callee.cover_for(self, self.pinned_thread is not None)
        return 0

    cdef void set_state(self, int state) noexcept:
        self.state = state
        cdef bint counted = state == QUEUED or state == OPENING or state == RUNNING
        self.info.peer.busy += counted - self.counted
        self.counted = counted

    def resume(self):
        """Let a held request go on."""
        if not self.leave_hold():
            return
        if self.info.turns is not None:
            self.pinned_thread = self.info.turns.thread
        if self.pinned_thread is None:
            self.callee.loop.submit(self)
        else:
            self.pinned_thread.submit(self)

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
        cdef PoolThread thread = current_pool_thread()
        self.is_for_asyncio &= thread is None
        if self.is_for_asyncio or (self.pinned_thread is not None and thread.nesting):
            return run_apart(self._perform_nested)
        return self.perform(False)

    cdef unsigned int deepest_waiter(self) noexcept:
        return deepest_waiter_for(self.info)

    def _perform_nested(self):
        return self.perform(False)

    cdef int perform(self, bint dismissed) except -1:
        cdef CallInfo info = self.info
        cdef unsigned long thread = PyThread_get_thread_ident()
        cdef bint first_time = self.context is None, is_moving = False
        if first_time:
            self.context = PyContext_New()
        context = self.context
        PyContext_Enter(context)
        info.thread = thread
        try:
            try:
                if first_time:
                    PyContextVar_Set(served_call, info)
                    self.open()
                    if not dismissed and not self.cancelled and not self.admit():
                        return self.let_successor_go()
                if dismissed or self.cancelled:
                    raise CallCancelled(f"{info.name()} was cancelled before it started.")
                try:
                    value = self.call()
                finally:
                    self.leave()
                is_moving = self.state == OPENING
                if is_moving and self.cancelled:
                    is_moving = False
                    raise CallCancelled(f"{info.name()} was cancelled before it started.")
            except BaseException as error:
                if not dismissed:
                    self.let_successor_go()
                return self.reply(None, error)
            if self.state == RUNNING:
                return self.reply(value, None)
            if self.state == DEFERRED:
                continuation = self.continuation  # the reply may come first, and drop it
                (<Future>value).add_done_callback(self.deferred_done)
                if continuation is not None:
                    continuation.begin()
        finally:
            if info.thread == thread:
                info.thread = 0
            PyContext_Exit(context)
        if is_moving and self.is_for_asyncio:
            self.set_state(QUEUED)
            self.callee.loop.submit(self)
        elif is_moving:
            self.set_state(QUEUED)
            # Later calls wait for it to start only if that is a matter of moments.
            if not self.pinned_thread.is_free() and self.queue_successor():
                self.callee.cover_for(self, current_pool_thread().assignment is not None)
            self.pinned_thread.submit(self)
        return 0

    cdef int open(self) except -1:
        """Every plugin is asked even if one fails, since each may have something to conclude."""
        cdef Plugin plugin
        cdef Interceptor interceptor
        failure = None
        if self.meta is None and self.message.meta is not None:
            self.meta = meta_of(self.message)
        for plugin in self.callee.plugins:
            data = None if self.meta is None else self.meta.get(plugin.key)
            if data is not None or plugin.sees_every_request:
                try:
                    interceptor = plugin.serving(self.info, data)
                except Exception as error:
                    interceptor, failure = None, error
                if interceptor is not None:
                    interceptor.key = plugin.key
                    if self.info.interceptors is None:
                        self.info.interceptors = []
                    self.info.interceptors.append(interceptor)
        if failure is not None:
            raise failure
        return 0

    cdef bint admit(self) except -1:
        cdef Interceptor interceptor
        if self.info.interceptors is not None:
            for interceptor in self.info.interceptors:
                if not interceptor.admit(self.info, self):
                    if not self.obstacles and not self.cancelled:
                        self.set_state(HELD)
                        return False
        return True

    cdef int note_home(self, PinnedThread thread) except -1:
        """Let this pinned thread take the next requests for the object without a hand-over."""
        cdef bytes meta = self.message.meta
        cdef Request successor = self.successor
        if meta == self.callee.last_meta:
            self.callee.last_home = thread
        if successor is not None and successor.message is not None:
            if meta == successor.message.meta:
                successor.home = thread
        return 0

    cdef object call(self):
        """Return the function's result or, in the state DEFERRED, a future for it.

        The state stays OPENING if the request has to move to another thread.
        """
        cdef CallInfo info = self.info
        cdef Interceptor interceptor
        cdef list interceptors = info.interceptors
        cdef Producer producer
        if info.turns is not None:
            if info.turns.thread is None:
                info.turns = None  # its interceptor passes the turn on at the start
            elif info.turns.thread.is_current():
                self.note_home(info.turns.thread)
            else:
                self.pinned_thread = info.turns.thread
                return None
        if interceptors is not None:
            info.began = now()
            for interceptor in interceptors:
                interceptor.enter(info)
                self.entered += 1
        if self.body is None:
            self.load()
        function = info.function
        if current_pool_thread() is not None:  # the thread of an Executor's tasks keeps its modes
            reset_for_handler()
        mark = None if function is None else deferred_mark_of(function)
        marked = function
        if interceptors is not None:
            for interceptor in interceptors:
                given, function = function, interceptor.target(info, function)
                if mark is None and function is not given:
                    marked, mark = function, deferred_mark_of(function)
        if self.is_for_asyncio and (mark is not None or not is_coroutine_function(function)):
            return None
        cdef tuple args = self.body[0]
        cdef dict kwargs = self.body[1]
        self.body = None
        ahead = None if self.meta is None else self.meta.get(STREAM_AHEAD)
        if type(mark) is tuple:
            if ahead is None:
                self.continuation = batch_item(self.callee, info, marked, args, kwargs)
            mark = None
        if self.cancelled:
            raise CallCancelled(f"{info.name()} was cancelled before it started.")
        self.set_state(RUNNING if self.continuation is None else DEFERRED)
        if interceptors is not None:
            info.started = now()
        if self.continuation is not None:
            self.announce_start()
            return self.defer(self.continuation.outcome)
        if is_coroutine_function(function) and ahead is None:
            self.callee.note_coroutine(self)
            # It starts when it reaches the asyncio loop, so the next must wait until then.
            value = self.callee.run_coroutine(function(*args, **kwargs or no_keywords))
            self.announce_start()
            return self.defer(value)
        self.announce_start()
        value = call_unlocked(function, args, no_keywords if kwargs is None else kwargs)
        if ahead is not None:
            self.continuation = producer = producer_of(self.callee, info, value, ahead)
            value = self.defer(producer.outcome)
            try:
                producer.start()
            except BaseException as error:
                producer.outcome.fail(error)
            return value
        if is_coroutine(value):
            return self.defer(self.callee.run_coroutine(value))
        if mark is None:
            drop_lock()  # the arguments go with this frame
            return value
        if isinstance(value, Continuation):
            self.continuation = value
            self.continuation.attach(self.callee, info)
            return self.defer(self.continuation.outcome)
        if not is_future(value):
            raise RpcError(
                f"{info.name()} is marked async_execution, so it must return a future, but it "
                f"returned {type(value).__name__}."
            )
        # The request waits for it as a thread would, which deadlocks and the critical path ask.
        cdef Waiter waiter = Waiter.__new__(Waiter)
        waiter.blocks = True
        value = self.defer(value)
        (<Future>value).add_waiter(waiter)
        return value

    cdef object defer(self, object future):
        future = adopt(future)
        self.lease = None
        self.set_state(DEFERRED)
        return future

    cdef int announce_start(self) except -1:
        cdef Interceptor interceptor
        cdef Request held = None
        if self.info.interceptors is not None:
            for interceptor in self.info.interceptors:
                held = interceptor.started(self.info) or held
        self.callee.start_order.enter()
        if held is not None and held.leave_hold():
            self.callee.loop.enqueue(held)
        if self.queue_successor() or held is not None:
            self.callee.cover_for(self, self.pinned_thread is not None)
        return 0

    cdef int load(self) except -1:
        cdef CallInfo info = self.info
        self.loaded = True
        self.lease = self.message.lease
        try:
            self.body = self.callee.packer.unpack(info.peer, self.message, self.meta)
        except (ImportError, AttributeError) as error:
            raise RpcError(
                f"The callee, on host {socket.gethostname()!r}, cannot load the call: {error}. An "
                "installed package must be installed there too."
            ) from error
        if self.message.header.flags & BODY_HAS_FUNCTION:
            info.function = self.body[2]
        elif self.target.name is not None:
            info.function = self.callee.packer.resolve(info, self.target.name)
        self.message.epoch = None
        return 0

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
        cdef Payload payload
        cdef unsigned long long released
        cdef bint is_quiet = self.continuation is not None and self.continuation.is_quiet
        info.value, info.error, info.finished = value, error, now()
        try:
            if not self.loaded and info.peer.lost_because is None:
                self.callee.packer.adopt(info.peer, self.meta)
            self.message = self.meta = self.body = self.continuation = None
            if error is not None and not isinstance(error, CallCancelled) and not info.is_system:
                self.callee.failed += 1
                if not is_quiet:
                    log.warning("%s, called by %r, raised %r", info.name(), info.peer.name, error)
        except Exception as problem:
            info.error = problem if error is None else error
        try:
            if info.interceptors is not None:
                conclude(info)
            payload = pack_outcome(self.callee.packer, info)
            end_hold(info)
            payload.flags |= WITHDRAWN if self.cancelled else 0
            released = 0 if self.lease is None else self.lease.hand_back()
            send_reply(self.callee.packer, info, payload, released)
        finally:
            if info.interceptors is not None:
                tell_replied(info)
            self.lease = None
            self.set_state(DONE)
            if not info.is_system:
                self.count()
            info.peer.requests.pop(info.id, None)
            if info.error is not None:
                # An RRef's stored error outlives this call, and must not keep its frames alive.
                BaseException.with_traceback(info.error, None)
            info.value = info.error = info.function = info.interceptors = None
            info.task = info.turns = self.context = None
        return 0

    cdef int count(self) except -1:
        cdef CallInfo info = self.info
        cdef FunctionCounter counter = self.target.counter
        if counter is None:
            counter = self.callee.counts.of(info.full_name())
            is_known = self.target.name is None or info.function is not None
            if self.target.label is not None and is_known:
                self.target.counter = counter
        cdef bint failed = info.error is not None and not isinstance(info.error, CallCancelled)
        counter.count(info.finished - info.arrived, failed)
        self.callee.served += 1
        return 0


# Turning an outcome into a reply. Whatever fails on the way, some reply is sent.

cdef int conclude(CallInfo info) except -1:
    cdef Interceptor interceptor
    for interceptor in reversed(info.interceptors):
        try:
            interceptor.conclude(info)
        except BaseException as problem:
            info.error = problem
    return 0


cdef Payload pack_outcome(Packer packer, CallInfo info):
    if info.error is None:
        try:
            return packer.pack(info.peer, info.value, True)
        except BaseException as problem:
            if isinstance(info.value, (GeneratorType, AsyncGeneratorType)):
                info.error = TypeError(
                    f"{info.name()} returned a generator, which cannot be sent as a result. To "
                    "read its items, use rpcfast.stream(to, func, args) or rref.stream().method()."
                )
            else:
                note = f"Raised in packing the result of {info.name()}."
                info.error = exceptions.noted(problem, note)
    return pack_error(packer, info.peer, info.error)


cdef Payload pack_error(Packer packer, Peer peer, error):
    cdef Payload payload = None
    try:
        summary, text = exceptions.report(error)
    except BaseException:  # its own __str__, say
        summary = text = f"{type(error).__qualname__}, which could not be printed"
    if exceptions.can_travel(error):
        try:
            causes = exceptions.pack_causes(error, (<object>packer).capture)
            payload = packer.pack(peer, (error, causes), True)
        except BaseException as problem:
            text += f"(The error itself could not be sent: {problem!r})"
    if payload is None:
        payload = packer.pack(peer, None, True)
    payload.flags |= ERROR
    payload.put_meta(ERROR_REPORT, (summary, text))
    return payload


cdef int send_reply(Packer packer, CallInfo info, Payload payload,
                    unsigned long long released) except -1:
    cdef Peer peer = info.peer
    cdef Header header
    if info.interceptors is not None:
        info.sent, info.reply_bytes = now(), payload.size
        add_reply_data(info, payload)
    memset(&header, 0, sizeof(Header))
    header.kind, header.id, header.flags, header.released = REPLY, info.id, payload.flags, released
    try:
        peer.link.send(&header, payload.meta_bytes(), None, payload.parts, False)
    except Exception as problem:
        payload = pack_error(packer, peer, problem)
        header.flags = payload.flags
        peer.link.send(&header, payload.meta_bytes(), None, payload.parts, False)
    peer.messages_sent += 1
    return payload.confirm()


cdef int add_reply_data(CallInfo info, Payload payload) except -1:
    cdef Interceptor interceptor
    for interceptor in reversed(info.interceptors):
        try:
            data = interceptor.reply_data(info)
        except Exception:
            log.exception("Internal error at the end of a request")
        else:
            if data is not None:
                payload.put_meta(interceptor.key, data)
    return 0


cdef int tell_replied(CallInfo info) except -1:
    cdef Interceptor interceptor
    for interceptor in info.interceptors:
        try:
            interceptor.replied(info)
        except Exception:
            log.exception("Internal error after a reply")
    return 0
