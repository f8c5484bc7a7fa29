"""How plugins plug into calls, without the call layer knowing any of them.

A Plugin has a small positive `key`, and three ways to take part:

- *Interceptors* follow one call. Their data travels in the request and in the reply.
- *Attachments* are objects that leave the pickle and travel as the plugin sees fit.
- *Notices* are one-way messages, handled on the control thread in the order sent.

Interceptor data, exported attachments and notices must be values that `marshal` takes. Plugins may
be Python or Cython.
"""

cimport cython
from cpython.contextvars cimport get_value

from rpcfast._runtime.clock cimport now

from contextvars import ContextVar
from functools import partial

served_call = ContextVar("rpcfast.served_call")


cpdef CallInfo call_being_served():
    """The request that led to the code which is running, or None."""
    return <CallInfo>get_value(served_call)


cdef bint is_interrupted(CallInfo info) except -1:
    if info.members is not None:
        return all([is_interrupted(member) for member in info.members])
    return info.is_interrupted or info.peer.lost_because is not None


cdef unsigned int deepest_waiter_for(CallInfo info) noexcept:
    """The greatest depth among a call that has its object's turn, and those that wait for it."""
    if info.turns is None or not info.turns.queue:
        return info.depth
    return max(info.depth, info.turns.deepest)


cpdef str name_of(object function):
    while type(function) is partial:
        function = function.func
    name = getattr(function, "qualified_name", None)  # a TorchScript function
    if type(name) is not str:
        name = getattr(function, "__qualname__", None)
    if type(name) is not str:
        return type(function).__qualname__
    # torch's builtins are qualified by a class that users never see.
    return name.replace("_VariableFunctionsClass.", "torch.")


@cython.final
@cython.freelist(16)
cdef class CallInfo:
    """The facts of one call, as one side knows them. Times are from the monotonic clock.

    At the caller: `began`, `sent` (packed, and handed to the link), `arrived` (the reply did) and
    `finished` (it is loaded). `args` and `kwargs` are set only while `calling` runs.
    `mode` is rpc_sync, rpc_async, remote or stream; it is None for system calls, such as
    fetching an RRef's value, which have `is_system` set on both sides.

    At the callee: `arrived`, `began` (a thread took the request), `started` (it is loaded, and the
    function is called), `finished` (the outcome is known) and `sent` (the reply is packed). `mode`
    is None. A stage that was never reached stays 0, and so may any in a call with no interceptor.

    A stream is one call, which ends with its generator. Each item of a batch is a call.
    """

    cpdef str name(self):
        """What is called."""
        if self.label is None:
            if self.function is None:
                return "(not loaded)"
            self.label = name_of(self.function)
        return self.label

    def note_start(self):
        """At the callee: its work begins only now, so the time since `started` was a queue."""
        cdef CallInfo info
        if self.members is not None:
            for info in self.members:
                info.note_start()
        elif self.started:
            self.began += now() - self.started
            self.started = now()

    def full_name(self):
        """`name`, after the function's module unless that is the script or `builtins`."""
        function, name = self.function, self.name()
        if type(function) is str:  # it stands for one that an interceptor supplies
            return function
        while type(function) is partial:
            function = function.func
        own = None if function is None else name_of(function)
        if own is None or not own.endswith(name):
            return name
        module = getattr(function, "__module__", None)
        if type(module) is not str or module in ("__main__", "__mp_main__", "builtins"):
            return own
        # An object of ours, such as an operator, stands for a function that lives elsewhere.
        is_whole = own.startswith(f"{module}.") or module.startswith("rpcfast.")
        return own if is_whole else f"{module}.{own}"


cdef class Interceptor:
    """One plugin's part in one call. `data`, unless None, travels with the request.

    `on_sent()`, if set, is called once the request has gone.
    """

    # At the caller, which keeps the interceptor until the callee has answered or is lost.

    cpdef object ended(self, CallInfo info, object data):
        """Runs once, on any thread, before the call's future completes.

        `info.value` or `info.error` is set. `data` is from the other side's `reply_data`, or None.
        Unless `watches` is set, this is skipped for a success, which then needs no thread.
        Nor does it if `is_brief` promises that this runs no Python code.
        """

    # At the callee, in this order, and all in the request's own contextvars context.

    cpdef bint admit(self, CallInfo info, object request) except -1:
        """Return False to hold the request, with no thread, until `request.resume()`."""
        return True

    cpdef tuple held_by(self, CallInfo info):
        """If this holds the request: the reason in words, and the call in its way or None."""
        return None

    cpdef object enter(self, CallInfo info):
        """On the handler's thread, before the arguments are loaded.

        A request that turns out to need another thread calls `leave`, and starts again from here.
        """

    cpdef object target(self, CallInfo info, object function):
        """The arguments are loaded. Return the function to call."""
        return function

    cpdef object started(self, CallInfo info):
        """The last thing before the function is called. May return a held request to resume."""

    cpdef object leave(self, CallInfo info):
        """On the handler's thread if `enter` ran, once the function has returned or raised."""

    cpdef object batch_target(self, object function):
        """Return the function to call for the batch that this call leads."""
        return function

    cpdef object resumed(self, CallInfo info):
        """A thread takes up a plain generator again, or runs a plain batch that this call leads."""

    cpdef object suspended(self, CallInfo info):
        """On that thread, when it has stopped."""

    cpdef object conclude(self, CallInfo info):
        """Always runs, also for a request that never started. May change the call's outcome."""

    cpdef object reply_data(self, CallInfo info):
        """Always runs, after the outcome is packed."""
        return None

    cpdef object replied(self, CallInfo info):
        """Always runs, last, when the outcome's memory has been copied and may change."""


cdef class Plugin:
    """`follows` says when `calling` is asked: never (None), always (True), or while a ContextVar
    has a value other than None. `serving` is asked for each request that carries this plugin's
    data, and with None for all others if `sees_every_request` is set.

    `on_exported(items, exported)` is called once a message with attachments has been sent. Like an
    interceptor's `on_sent`, it must be compiled: Ctrl-C could fall before a Python function's first
    line.
    """

    cpdef Interceptor calling(self, CallInfo info):
        """On the calling thread, before the arguments are packed."""
        return None

    cpdef Interceptor serving(self, CallInfo info, object data):
        """Context variables that are set here hold for everything that the request causes."""
        return None

    def export(self, Peer peer, list items):
        """Describe the attachments of one message. It may yet fail to go, so change nothing."""
        raise NotImplementedError

    def adopt(self, Peer peer, exported):
        """Return the objects for the other side's `export`, in the same order.

        This runs once on a pool thread, even for a message that is cancelled, late or cut short.
        """
        raise NotImplementedError

    def notice(self, Peer peer, data):
        raise NotImplementedError

    def peer_lost(self, Peer peer):
        """On the control thread, after the calls to this peer have been failed."""

    def close(self):
        """The worker has shut down."""
