"""The callee's side of a stream: stepping a generator for as long as the reader gives credit.

An item is captured when it is yielded. Plain items that come in quick succession share a message.
Since the next step may turn out slow, buffering an item also queues a task that sends the buffer,
and another thread takes that task if this one stays away. The runtime lock guards all state.
"""

cimport cython
from libc.string cimport memset
from posix.unistd cimport usleep

from rpcfast._runtime.clock cimport now
from rpcfast._runtime.future cimport SUCCEEDED, Waiter, adopt
from rpcfast._runtime.lock cimport next_unlocked
from rpcfast._runtime.pinning cimport PinnedThread, pin_thread
from rpcfast._runtime.thread_pool cimport SYSTEM, Pool, Task
from rpcfast._wire.frames cimport Header
from rpcfast._serialize.plain cimport to_marshal
from rpcfast._rpc.plugins cimport ITEM, ITEMS, STARTED
from rpcfast._rpc.targets cimport is_coroutine
from rpcfast._rpc.tuning cimport ITEMS_BYTES, QUICK_STEP_US, SHORT_ITEM, SLICE_US, START_PAUSE_US

import logging
import sys
from functools import partial

from rpcfast._serialize import exceptions


cdef extern from "Python.h":
    long long PyLong_AsLongLongAndOverflow(object number, int* overflow)

log = logging.getLogger("rpcfast")
cdef object END = object()


cdef Producer producer_of(CalleeState callee, CallInfo info, object source, long long ahead):
    cdef Producer producer
    if hasattr(type(source), "__next__"):
        producer = PlainProducer.__new__(PlainProducer)
    elif hasattr(type(source), "__anext__"):
        producer = AsyncProducer.__new__(AsyncProducer)
    else:
        if is_coroutine(source):
            source.close()
        raise TypeError(
            f"A stream needs a generator, but {info.name()} returned {type(source).__name__}. "
            "Use `yield` in it, or call it with rpc_sync or rpc_async."
        )
    producer.attach(callee, info)
    producer.source, producer.buffer, producer.has_started = source, [], True
    producer.credit, producer.most_buffered = ahead, max(1, ahead // 2)
    cdef Closing closing = Closing.__new__(Closing)
    closing.callee = callee
    if type(producer) is PlainProducer:
        closing.thread = producer.home = producer.thread = pin_thread(callee.loop)
    producer.outcome.add_waiter(closing)
    callee.open_streams += 1
    info.is_stopping |= info.peer.lost_because is not None
    info.peer.link.signal(STARTED, info.id)
    return producer


@cython.final
cdef class Closing(Waiter):
    cdef CalleeState callee
    cdef PinnedThread thread

    cdef int wake(self, Future future) except -1:
        self.callee.open_streams -= 1
        return 0 if self.thread is None else self.thread.unpin()


@cython.final
cdef class Flush(Task):
    cdef Producer producer

    cdef int run(self, Pool pool) except -1:
        self.producer.has_flush_task = False
        return self.producer.flush()


cdef inline Py_ssize_t size_if_immutable(object item) noexcept:
    """About its bytes, for a small item that needs no capturing, and otherwise 0."""
    cdef int overflow = 0
    kind = type(item)
    if kind is str or kind is bytes:
        return len(item) + 8 if len(item) <= SHORT_ITEM else 0
    if kind is int:
        PyLong_AsLongLongAndOverflow(item, &overflow)
        return 0 if overflow else 16
    return 16 if kind is float or kind is bool or item is None else 0


cdef class Producer(Continuation):
    cdef int start(self) except -1:
        """On the request's thread, which still has its turn."""
        return 0

    cdef int add_credit(self, unsigned int count) except -1:
        self.credit += count
        return 0

    cdef int emit(self, object item) except -1:
        cdef Payload payload
        cdef Flush task
        cdef Py_ssize_t size = size_if_immutable(item)
        cdef double moment = now()
        cdef bint is_quick = moment - self.stepped_at < QUICK_STEP_US * 1e-6
        self.credit -= 1
        self.stepped_at = moment
        if not size:
            try:
                payload = self.callee.packer.pack(self.info.peer, item, True)
            except Exception as error:
                exceptions.noted(error, f"Raised in packing an item of {self.info.name()}.")
                raise
            size = payload.size
            if payload.flags or payload.meta is not None or size > ITEMS_BYTES:
                self.flush()
                self.send(ITEM, payload.flags, payload.meta_bytes(), payload.parts)
                return payload.confirm()
            item = (payload.parts[0],)
        self.buffer.append(item)
        self.buffered_bytes += size
        if (
            not is_quick
            or len(self.buffer) >= self.most_buffered
            or self.buffered_bytes > ITEMS_BYTES
            or self.credit <= 0
        ):
            self.flush()
            self.stepped_at = now()
        elif not self.has_flush_task:
            task = Flush.__new__(Flush)
            task.producer, task.lane, task.home = self, SYSTEM, self.home
            self.has_flush_task = True
            self.callee.loop.enqueue(task)
            # The asyncio loop's thread never looks at the pool's queue.
            self.callee.cover_for(self, type(self) is AsyncProducer)
            self.stepped_at = now()
        return 0

    cdef int flush(self) except -1:
        """When this returns, all earlier items have been sent, whichever thread sent them."""
        while self.is_sending:  # a finalizer let this thread in, half way through another's
            with nogil:
                usleep(START_PAUSE_US)
        if not self.buffer:
            return 0
        self.is_sending = True
        try:
            fresh = []
            items, self.buffer, self.buffered_bytes = self.buffer, fresh, 0
            try:
                self.send(ITEMS, 0, None, [to_marshal(items)])
            except BaseException:
                self.buffer[:0] = items  # the reader must never see a gap
                raise
        finally:
            self.is_sending = False
        return 0

    cdef int send(self, int kind, int flags, bytes meta, list parts) except -1:
        cdef Header header
        memset(&header, 0, sizeof(Header))
        header.kind, header.id, header.flags = kind, self.info.id, flags
        self.info.peer.link.send(&header, meta, None, parts, False)
        return 0

    cdef str stage(self):
        return "waiting for its reader" if self.is_idle else "streaming"


@cython.final
cdef class PlainProducer(Producer):
    """It takes every step on one thread, as a cursor or a lock in the generator needs."""

    cdef object steps_context  # the same one for each step, or a token could not be reset
    cdef bint has_ended
    cdef object error  # what it ended with

    cdef int start(self) except -1:
        self.steps_context = self.context.copy()
        return self.work()

    cdef int add_credit(self, unsigned int count) except -1:
        self.credit += count
        return self.stop()

    cdef int stop(self) except -1:
        """Whoever runs next finds out why."""
        if self.is_idle:
            self.is_idle = False
            self.schedule()
        return 0

    cdef int discard(self, object error) except -1:
        """The worker has shut down, and the generator's `finally` must still run."""
        source, self.source = self.source, None
        if hasattr(source, "close"):
            try:
                self.steps_context.run(source.close)
            except Exception:
                log.exception("Closing the generator of %s raised", self.info.name())
        return 0

    cdef int work(self) except -1:
        cdef CallInfo info = self.info
        try:
            steps = partial(self.steps_context.run, self.take_steps)
            self.has_ended = self.modes.run_isolated(steps)
        except BaseException as error:
            self.has_ended, self.error = True, error
        if self.has_ended:
            self.source = None
        elif info.turns is not None:
            info.turns.leave(info)
        return 0

    cdef int begin(self) except -1:
        return self.after_work()

    cdef int after_work(self) except -1:
        if self.has_ended:
            error, self.error = self.error, None
            return self.outcome.succeed(None) if error is None else self.outcome.fail(error)
        if self.source is None:
            return 0
        if self.credit > 0 or self.info.is_stopping:
            return self.schedule()
        self.is_idle = True
        return 0

    def take_steps(self):
        """Go on until the credit is used up or others should run. True once it has ended."""
        cdef CallInfo info = self.info
        cdef bint has_ended = True
        cdef double until = now() + SLICE_US * 1e-6
        source = self.source
        self.stepped_at = 0 if self.stepped_at == 0 else now()  # the first item goes at once
        try:
            while not info.is_stopping and (item := next_unlocked(source, END)) is not END:
                self.emit(item)
                item = None
                if self.credit <= 0 or (info.turns is not None and info.turns.queue):
                    has_ended = False
                    break
                if self.stepped_at > until:
                    if self.is_in_the_way():
                        has_ended = False
                        break
                    until = self.stepped_at + SLICE_US * 1e-6
        finally:
            try:
                self.flush()
            finally:
                if has_ended and hasattr(self.source, "close"):
                    self.source.close()
        return has_ended

    cdef bint is_in_the_way(self) except -1:
        cdef Pool pool = self.callee.loop
        if self.thread.tasks or pool.permit_waiters:
            return True
        return pool.free_permits() <= 0 and pool.queued > self.has_flush_task


@cython.final
cdef class AsyncProducer(Producer):
    """One task on the worker's asyncio loop takes all the steps. Cancelling it stops the stream."""

    cdef Future wakeup

    cdef int start(self) except -1:
        adopt(self.callee.run_coroutine(self.produce())).add_done_callback(self.ended)
        return 0

    def ended(self, Future task):
        self.source = None
        if task.state == SUCCEEDED:
            self.outcome.succeed(None)
        else:
            self.outcome.fail(task.error(True))

    cdef int add_credit(self, unsigned int count) except -1:
        self.credit += count
        self.resume()
        return 0

    def resume(self):
        wakeup, self.wakeup = self.wakeup, None
        if wakeup is not None:
            self.callee.loop.settle(wakeup, None, None)

    async def wait_for_turn(self):
        while True:
            wakeup = self.wakeup = Future.__new__(Future)
            self.is_held = not self.info.turns.take_turn(self.info, self)
            if not self.is_held:
                return
            await wakeup

    async def produce(self):
        cdef CallInfo info = self.info
        cdef double until = now() + SLICE_US * 1e-6
        asyncio = sys.modules["asyncio"]
        try:
            # The generator may have caught its CancelledError, and yielded again.
            while not (info.is_stopping and info.task.cancelling()):
                if self.credit <= 0:
                    wakeup = self.wakeup = Future.__new__(Future)
                    self.is_idle = self.credit <= 0
                    if self.is_idle:
                        await wakeup
                    self.is_idle = False
                    continue
                if info.turns is not None:
                    await self.wait_for_turn()
                try:
                    item = await self.source.__anext__()
                except StopAsyncIteration:
                    break
                self.emit(item)
                item = None
                if info.turns is not None:
                    info.turns.leave(info)
                if self.stepped_at > until:
                    await asyncio.sleep(0)  # in case the generator never waits
                    until = now() + SLICE_US * 1e-6
        except asyncio.CancelledError:
            if not info.is_stopping:
                raise
        finally:
            self.flush()
            if info.turns is not None:
                await self.wait_for_turn()
            if hasattr(self.source, "aclose"):
                await self.source.aclose()
