"""The part of an RRef that makes requests of its owner, and the proxies that lead to it."""

cimport cython

from rpcfast._runtime.future cimport FAILED, Future
from rpcfast._rpc.caller cimport Caller
from rpcfast._rpc.peer cimport Peer
from rpcfast._rpc.plugins cimport name_of
from rpcfast._rref.interceptors cimport asking
from rpcfast._rref.slot cimport Slot

from functools import partial

from rpcfast._rpc.caller import tie, wait_or_give_up
from rpcfast._rref.interceptors import APPLY, FETCH
from rpcfast.errors import RpcError


@cython.trashcan(True)
cdef class Reference:
    cdef readonly object _registry
    cdef readonly Peer _owner
    cdef readonly object _id
    cdef readonly Slot _slot  # on the owner
    cdef public Future _creation  # where `remote` was called
    cdef public object _failure  # what the sender knew of a failed creation
    cdef Caller caller

    def _attach(self, registry, Peer owner not None, ref):
        self._registry, self._owner, self._id = registry, owner, ref
        self.caller = registry.agent.caller
        if owner.uid == registry.uid:
            self._slot = registry.slot(ref)

    cpdef object _known_failure(self):
        return self._failure if self._creation is None else self._creation.error(True)

    cpdef object _check(self):
        """Raise what every use of this RRef must raise."""
        self._registry.check_open()
        if self._creation is not None and self._creation.state == FAILED:
            self._creation.unwrap()
        elif self._failure is not None:
            raise self._failure.with_traceback(None)

    cdef object request(self, str mode, action, str label, function, args, kwargs, timeout):
        """Start a call about the value. See `interceptors` for the actions."""
        interceptor = asking(self._registry, self, (self._id, action, None))
        call = self.caller.call(
            self._owner, mode, function, args, kwargs, timeout, interceptor, label, True
        )
        if self._creation is not None:
            tie(call, self._creation)
        return call

    def _apply(self, function, *args, timeout=-1):
        """Run `function(value, *args)` on the owner, once the value exists."""
        self._check()
        return self.request(None, APPLY, name_of(function), function, args, None, timeout)

    def _value(self, timeout):
        """The one way to the value."""
        self._check()
        if self._slot is not None:
            return self._slot.future
        return self.request(None, FETCH, "to_here", None, (), None, timeout)

    def _call_sync(self, str method, timeout, args, kwargs):
        self._check()
        return wait_or_give_up(
            self.request("rpc_sync", method, method, None, args, kwargs or None, timeout)
        )

    def _call_async(self, str method, timeout, args, kwargs):
        cdef Future failed
        self._registry.check_open()
        if (error := self._known_failure()) is not None:
            failed = Future.__new__(Future)
            failed.fail(error)
            return failed
        return self.request("rpc_async", method, method, None, args, kwargs or None, timeout)


def _call_method(call, name, timeout, /, *args, **kwargs):
    return call(name, timeout, args, kwargs)


@cython.final
cdef class Proxy:
    """Each method of it is `call(name, timeout, args, kwargs)`."""

    __module__ = __name__  # for instances too, as in a Python class

    cdef object call
    cdef object timeout

    def __init__(self, call, timeout):
        self.call, self.timeout = call, timeout

    def __getattribute__(self, name):
        # Failing the ordinary look-up first would cost more than the rest of a call's start.
        if name in own_names:
            return object.__getattribute__(self, name)
        return partial(_call_method, self.call, name, self.timeout)

    def __call__(self, /, *args, **kwargs):
        return self.call("__call__", self.timeout, args, kwargs)

    def __reduce_ex__(self, protocol):
        raise RpcError("A proxy cannot be sent. Send its RRef.")


cdef frozenset own_names = frozenset(dir(Proxy))
