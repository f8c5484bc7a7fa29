"""The caller's side of a stream: items in order of arrival, and credit as they are taken.

A stream is a call whose reply comes after its last item. It has no deadline, and shutdown does not
wait for it. Any number of threads and tasks may read. The runtime lock guards all state.
"""

cimport cython
from cpython.object cimport PyTypeObject
from libc.math cimport INFINITY
from libc.string cimport memset

from rpcfast._runtime.clock cimport now
from rpcfast._runtime.future cimport PENDING
from rpcfast._runtime.thread_pool cimport SYSTEM, Pool, Task
from rpcfast._wire.frames cimport Header
from rpcfast._serialize.plain cimport from_marshal
from rpcfast._rpc.call cimport HAS_STARTED, detach
from rpcfast._rpc.packing cimport meta_of
from rpcfast._rpc.peer cimport Peer
from rpcfast._rpc.plugins cimport CREDIT, HAS_ATTACHMENTS, ITEMS, CallInfo, call_being_served
from rpcfast._rpc.tuning cimport MOST_AHEAD

import numbers
import sys
from collections import deque
from types import GenericAlias

from rpcfast._serialize import exceptions
from rpcfast.errors import RpcError

cdef enum:
    ARRIVING, ARRIVED, LOADING, LOADED

cdef object NOTHING_YET = object(), END = object()
cdef list no_parts = []


@cython.final
cdef class Arrival(Task):
    """One message of items. A reader loads it, or a pool thread if it has attachments."""

    cdef StreamCall call
    cdef Message message
    cdef int state
    cdef list items  # those of an ITEMS message
    cdef object value
    cdef object error

    cdef int complete(self) except -1:
        if not self.message.header.flags & HAS_ATTACHMENTS:
            self.state = ARRIVED
            return self.call.tell_readers()
        self.state, self.lane = LOADING, SYSTEM
        return self.call.caller.loop.submit(self)

    cdef int run(self, Pool pool) except -1:
        if self.call.is_closed:
            if self.call.info.peer.lost_because is None:
                self.call.caller.packer.adopt(self.call.info.peer, meta_of(self.message))
            return 0
        try:
            return self.load()
        except BaseException as problem:
            return self.discard(RpcError(f"Loading an item raised {problem!r}"))

    cdef int discard(self, object error) except -1:
        self.error, self.state = error, LOADED
        return self.call.tell_readers()

    cdef int load(self) except -1:
        cdef Message message = self.message
        cdef Peer peer = self.call.info.peer
        self.state = LOADING
        try:
            if message.header.kind == ITEMS:
                self.items = from_marshal(message.gather_parts()[0])
            else:
                self.value = self.call.caller.packer.unpack(peer, message, meta_of(message))
        except Exception as problem:
            if message.error is not None and peer.link.closed_because is not None:
                self.error = peer.lost_error(self.call.info.name())
            else:
                note = f"Raised while loading an item from {peer.name!r}."
                self.error = exceptions.noted(problem, note)
        except BaseException:
            self.state = ARRIVED  # Ctrl-C must not cost the item
            raise
        else:
            self.message = None
        finally:
            if self.state == LOADING:
                self.state = LOADED
            self.call.tell_readers()
        return 0


cdef int item_completed(Message message) except -1:
    cdef Arrival arrival = message.recipient
    message.recipient = None
    return 0 if arrival is None else arrival.complete()


cdef StreamCall stream_call(object ahead):
    if type(ahead) is not int and (not isinstance(ahead, numbers.Integral) or type(ahead) is bool):
        raise TypeError(f"ahead must be a whole number of items, not {ahead!r}")
    if not 1 <= ahead <= MOST_AHEAD:
        raise ValueError(f"ahead must be from 1 to {<long>MOST_AHEAD:,} items, not {ahead}")
    cdef StreamCall call = StreamCall.__new__(StreamCall)
    call.ahead, call.arrivals, call.items = ahead, deque(), []
    detach(call)
    return call


@cython.final
cdef class StreamCall(Call):
    cdef int item_arrived(self, Message message) except -1:
        cdef Arrival arrival = Arrival.__new__(Arrival)
        arrival.call, arrival.message = self, message
        if not self.is_closed:
            self.arrivals.append(arrival)
        if message.transfer is None:
            return arrival.complete()
        message.recipient = arrival
        return 0

    cdef int heard_of_start(self) except -1:
        self.progress = HAS_STARTED
        return self.release()

    cdef int end(self, object value, object error, dict meta) except -1:
        try:
            return Call.end(self, value, error, meta)
        finally:
            self.tell_readers()

    cdef bint is_awaited(self) except -1:
        return self.news is not None and self.news.is_awaited()

    cdef str stage(self):
        return "streaming" if self.progress == HAS_STARTED else Call.stage(self)

    cdef int tell_readers(self) except -1:
        cdef Future news = self.news
        self.news = None
        return 0 if news is None else self.caller.loop.settle(news, None, None)

    cdef Future next_news(self):
        """Done at the next change. Take it before looking, so that none is missed."""
        cdef Future news = Future.__new__(Future)
        if self.news is None:
            news.poller = self.caller.loop
            self.news = news
        return self.news

    cdef object take(self):
        """The next item, or NOTHING_YET, or END."""
        cdef Arrival arrival
        while self.index >= len(self.items):
            if self.is_closed:
                return END
            if not self.arrivals:
                if self.state == PENDING:
                    return NOTHING_YET
                self.is_closed = True  # like a generator, it raises its error once
                try:
                    self.unwrap()
                except (StopIteration, StopAsyncIteration) as error:
                    raise in_place_of_stop(self, error) from error
                return END
            arrival = self.arrivals[0]
            if arrival.state == ARRIVED:
                arrival.load()
                continue
            if arrival.state != LOADED:
                return NOTHING_YET
            self.arrivals.popleft()
            if arrival.error is not None:
                self.close()
                self.interrupt()
                if isinstance(arrival.error, (StopIteration, StopAsyncIteration)):
                    raise in_place_of_stop(self, arrival.error) from arrival.error
                raise arrival.error
            if arrival.items is None:
                self.count_taken()
                return arrival.value
            self.items, self.index = arrival.items, 0
        item = self.items[self.index]
        self.index += 1
        self.count_taken()
        return from_marshal((<tuple>item)[0]) if type(item) is tuple else item

    cdef int count_taken(self) except -1:
        cdef Header header
        self.owed += 1
        if self.owed * 2 < self.ahead or self.ended or self.info.peer.lost_because is not None:
            return 0
        memset(&header, 0, sizeof(Header))
        header.kind, header.id, header.depth = CREDIT, self.id, self.owed
        self.owed = 0
        self.info.peer.link.send(&header, None, None, no_parts, False)
        return 0

    cdef list close(self):
        """Returns what was unread, so that its finalizers run once all is in order."""
        cdef list unread = list(self.arrivals)
        self.is_closed, self.index = True, len(self.items)
        self.arrivals.clear()
        self.tell_readers()
        return unread


cdef object in_place_of_stop(StreamCall call, object error):
    """A stray StopIteration would end the reader's loop as if all items had come."""
    return RuntimeError(f"The stream of {call.info.name()} raised {type(error).__name__}.")


cdef object reader_of(StreamCall call, object mailbox):
    cdef Stream stream = Stream.__new__(Stream)
    stream.call, stream.mailbox = call, mailbox
    return stream


@cython.final
cdef class Stream:
    """The items of a generator that runs on another worker, for `for` or `async for`.

    Closing it, leaving its `with` block or dropping it closes the generator.
    """

    cdef StreamCall call
    cdef object mailbox
    cdef object __weakref__

    def __init__(self):
        raise TypeError("A Stream comes from rpcfast.stream() or from an RRef's stream().")

    def __del__(self):
        if self.call is not None:
            self.call.close()
            if not self.call.ended:  # the collector may have caught this thread in a send
                self.mailbox.post(self.call.interrupt, ())

    @classmethod
    def __class_getitem__(cls, item):
        return GenericAlias(cls, item)

    def __reduce__(self):
        raise RpcError("A stream cannot be pickled or sent. Read it here, or open another there.")

    def __repr__(self):
        state = "closed" if self.call.is_closed else "open"
        return f"<Stream of {self.call.info.name()} on {self.call.info.peer.name!r}, {state}>"

    def __iter__(self):
        return self

    def __next__(self):
        cdef StreamCall call = self.call
        cdef Future news
        cdef double deadline
        item = call.take()
        if item is NOTHING_YET:
            deadline = now() + call.timeout
            while True:
                news = call.next_news()
                if (item := call.take()) is not NOTHING_YET:
                    break
                if not news.block(deadline):
                    raise call.timeout_error("gave no item")
        if item is END:
            raise StopIteration
        return item

    def __aiter__(self):
        return self

    async def __anext__(self):
        item = self.call.take()
        if item is NOTHING_YET:
            item = await self._wait_for_item()
        if item is END:
            raise StopAsyncIteration
        return item

    async def _wait_for_item(self):
        cdef StreamCall call = self.call
        cdef CallInfo served
        asyncio = sys.modules["asyncio"]
        limit = asyncio.timeout(None if call.timeout == INFINITY else call.timeout)
        try:
            async with limit:
                while True:
                    news = call.next_news()
                    if (item := call.take()) is not NOTHING_YET:
                        return item
                    await news
        except asyncio.CancelledError:
            served = call_being_served()
            if served is not None and served.is_stopping:
                self.close()
            raise
        except TimeoutError:
            if not limit.expired():
                raise
        raise call.timeout_error("gave no item")

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        self.close()

    def close(self):
        """Drop the unread items and have the generator closed. This does not wait for it."""
        self.call.interrupt()
        self.call.close()

    async def aclose(self):
        """`close`, for code that expects an async generator."""
        self.close()


# A compiled class takes its `__module__` from here.
(<PyTypeObject*>Stream).tp_name = "rpcfast.Stream"
