"""Gathers calls of a `functions.batched` function, and runs it once for them all.

A batch takes items until it is full or has started, so it goes on filling while it waits for a
thread or for its object. Until then an item may also leave. The runtime lock guards all state.
"""

cimport cython

from rpcfast._runtime.future cimport PENDING, Future, PyContext_CopyCurrent, Waiter, adopt
from rpcfast._runtime.lock cimport call_unlocked, drop_lock
from rpcfast._rpc.grad_modes cimport Modes, is_recording
from rpcfast._rpc.plugins cimport Interceptor, served_call
from rpcfast._rpc.targets cimport deferred_mark_of, is_coroutine

import inspect
import logging
from collections import OrderedDict
from collections.abc import Mapping, Set
from functools import partial
from types import MethodType

from rpcfast._code.names import find_in
from rpcfast.errors import CallCancelled

log = logging.getLogger("rpcfast")
cdef set warned = set()


cdef Continuation batch_item(CalleeState callee, CallInfo info, object function, tuple args,
                             dict kwargs):
    """None if the function has to be called as it is, for this item alone."""
    body, max_size, max_wait, arity = deferred_mark_of(function)
    while type(function) is partial:
        args, kwargs = function.args + args, function.keywords or kwargs
        function = function.func
    if type(function) is MethodType:
        args, function = (function.__self__, *args), function.__func__
    if getattr(function, "__wrapped__", None) is not body:
        if info.name() not in warned:
            warned.add(info.name())
            log.warning(
                "%s runs one item at a time, because another decorator is above @batched. "
                "Put that one below it.", info.name()
            )
        return None
    if kwargs or len(args) != arity:
        return None  # which raises the error for it
    cdef Item item = Item.__new__(Item)
    item.callee, item.info, item.outcome = callee, info, Future.__new__(Future)
    item.function, item.owner, item.value = body, args[:-1], args[-1]
    item.max_size, item.max_wait, item.modes = max_size, max_wait, Modes()
    owner_id = id(args[0]) if arity > 1 else None
    identity = None
    if info.function is not None and not is_defined_here(function, body):
        # Each call brings a copy. Only those with the same code and values may share a batch.
        identity = callee.packer.capture(body)
    elif info.hold is not None and info.hold.uses[-1].value is info.function:
        identity = info.hold.uses[-1].id  # and only those that see the same globals
    # A batch runs in its first item's autograd context, and makes one graph.
    graph = None
    for each in info.interceptors if info.interceptors and is_recording() else ():
        graph = (<Interceptor>each).graph if graph is None else graph
    item.key = identity or id(body), owner_id, item.modes.value, graph
    return item


cdef bint is_defined_here(object function, object body) except -1:
    found = find_in(getattr(inspect.unwrap(body), "__globals__", {}), function.__qualname__)
    return getattr(found, "__func__", found) is function


def check_results(str name, results, Py_ssize_t count):
    """The results of a batch, as a list."""
    drop_lock()
    if (
        not hasattr(type(results), "__len__")
        or isinstance(results, (str, bytes, Mapping, Set))
        or hasattr(type(results), "columns")  # a data frame counts rows, but iterates over columns
    ):
        raise TypeError(
            f"{name} is batched, so it must return a list of results, not {type(results).__name__}."
        )
    listed = list(results)
    if len(listed) != count:
        raise ValueError(
            f"{name} is batched, so it must return one result for each item, but it returned a "
            f"list of length {len(listed)} for {count} items."
        )
    return listed


@cython.final
cdef class Item(Continuation):
    cdef object function
    cdef tuple owner  # the object of a method, or nothing
    cdef object value
    cdef tuple key
    cdef Py_ssize_t max_size
    cdef double max_wait
    cdef Batch batch

    cdef int begin(self) except -1:
        cdef CallInfo info = self.info
        try:
            self.context = PyContext_CopyCurrent()  # the batch's, if those before it leave
            self.join()
        finally:
            if info.turns is not None:  # the batch takes a turn of its own
                info.turns.leave(info)
        return 0

    cdef int join(self) except -1:
        cdef dict batches = self.callee.open_batches
        cdef Batch fresh = None
        if self.info.peer.lost_because is not None:
            return self.stop()
        while (batch := batches.get(self.key)) is None and fresh is None:
            fresh = batch_for(self)  # this can switch threads, so look again
        if self.outcome.state != PENDING:
            return 0
        if batch is None:
            batch = batches[self.key] = fresh
        self.batch = batch
        self.batch.items[self] = None
        if len(self.batch.items) >= self.max_size:
            self.batch.close()
            self.batch.become_due()
        elif batch is fresh and self.max_wait == 0:
            fresh.become_due()
        elif batch is fresh:
            control = self.callee.control
            control.post(control.after, self.max_wait, fresh.become_due)
        return 0

    cdef int stop(self) except -1:
        cdef Batch batch = self.batch
        if self.has_started or self.outcome.state != PENDING:
            return 0 if batch is None else batch.stop()
        if batch is not None:
            del batch.items[self]
            self.batch = None
            if not batch.items:
                batch.close()
            elif (first := next(iter(batch.items), None)) is not None:
                batch.run_as(first)
        error = CallCancelled("The call was cancelled before its batch started.")
        return self.callee.loop.settle(self.outcome, None, error)

    cdef CallInfo runner(self):
        return self.info if self.batch is None else self.batch.info

    cdef str stage(self):
        return "running" if self.has_started else "batching"

    cdef tuple waits_behind(self):
        if self.has_started:
            return None
        if self.batch is None or not self.batch.is_due:
            return "its batch", None
        return self.batch.waits_behind() or ("a free handler thread", None)


cdef Batch batch_for(Item first):
    cdef Batch batch = Batch.__new__(Batch)
    cdef CallInfo info = CallInfo.__new__(CallInfo), call = first.info
    info.depth, info.label, info.turns = call.depth, call.name(), call.turns
    batch.attach(first.callee, info)
    batch.run_as(first)
    batch.modes = first.modes
    batch.key, batch.items = first.key, OrderedDict()
    cdef Failing failing = Failing.__new__(Failing)
    failing.items, failing.callee, failing.info = batch.items, first.callee, info
    batch.outcome.add_waiter(failing)
    return batch


@cython.final
cdef class Failing(Waiter):
    """Answers the items of a batch that could not even be run."""

    cdef object items
    cdef CalleeState callee
    cdef CallInfo info

    cdef int wake(self, Future future) except -1:
        cdef Item item
        for item in list(self.items):
            self.callee.loop.settle(item.outcome, None, future.error(True))
        return 0 if self.info.turns is None else self.info.turns.leave(self.info)


@cython.final
cdef class Batch(Continuation):
    cdef tuple key
    cdef object items  # an OrderedDict with no values, so that any item can leave at once
    cdef bint is_due
    cdef object results  # or a future for them
    cdef object error

    cdef int run_as(self, Item first) except -1:
        """The work belongs to the first item's call: its caller, its profile and its span."""
        self.info.peer, self.info.id = first.info.peer, first.info.id
        self.info.interceptors, self.context = first.info.interceptors, first.context
        return 0

    cdef int close(self) except -1:
        if self.callee.open_batches.get(self.key) is self:
            del self.callee.open_batches[self.key]
        return 0

    cdef int stop(self) except -1:
        """Interrupt a running batch, once each of its callers has asked for that."""
        cdef Item item
        for item in reversed(self.items):  # callers mostly stop in order, so this ends early
            if not item.info.is_stopping or item.info.peer.lost_because is not None:
                return 0
        self.info.is_stopping = True
        if self.info.task is not None:
            self.callee.loop.spawn(self.callee.cancel_coroutine, (self.info,))
        return 0

    def become_due(self):
        if not self.is_due:
            self.is_due = True
            self.schedule()

    cdef int work(self) except -1:
        cdef Item item
        self.close()
        for item in self.items:
            item.has_started, item.info.batch_size = True, len(self.items)
        if not self.items:
            return 0
        self.callee.batches += 1
        self.info.members = [item.info for item in self.items]
        self.info.note_start()
        served_call.set(self.info)
        try:
            self.results = self.modes.run_isolated(self.call)
        except BaseException as error:
            self.error = error
        return 0

    cdef int after_work(self) except -1:
        results, error, self.results, self.error = self.results, self.error, None, None
        if type(results) is not Future:
            return self.answer(results, error)
        results.add_done_callback(self.coroutine_ended)
        return 0

    def call(self):
        cdef Item first = next(iter(self.items)), item
        cdef Interceptor interceptor
        function = first.function
        for interceptor in self.info.interceptors or ():
            function = interceptor.batch_target(function)
        results = call_unlocked(function, (*first.owner, [item.value for item in self.items]), {})
        if is_coroutine(results):
            return adopt(self.callee.run_coroutine(results))
        return check_results(self.info.label, results, len(self.items))

    def coroutine_ended(self, Future task):
        try:
            results = check_results(self.info.label, task.unwrap(), len(self.items))
        except BaseException as error:
            self.answer(None, error)
        else:
            self.answer(results, None)

    cdef int answer(self, list results, error) except -1:
        """The replies are packed before the object is free to change."""
        cdef Item item
        cdef CallInfo info = self.info
        cdef list items = list(self.items)
        self.items.clear()
        frames = None if error is None else error.__traceback__
        try:
            for index, item in enumerate(items):
                item.batch = None
                if error is None and isinstance(results[index], Exception):
                    item.outcome.fail(results[index])
                elif error is None:
                    item.outcome.succeed(results[index])
                else:
                    item.outcome.fail(BaseException.with_traceback(error, frames))
        finally:
            if info.turns is not None:
                info.turns.leave(info)
            # A timer may keep the batch for a long time yet.
            self.context = info.turns = info.task = info.interceptors = None
        return 0
