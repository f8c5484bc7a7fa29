"""The part of an RRef that makes requests of its owner, and its proxies. `slot` has their data."""

cimport cython

from rpcfast._runtime.future cimport FAILED, SUCCEEDED, Future
from rpcfast._rpc.call cimport Call, detach, tie, wait_or_give_up
from rpcfast._rpc.peer cimport Peer
from rpcfast._rpc.plugins cimport Interceptor, name_of
from rpcfast._rref.outbox cimport Claim, claim_of
from rpcfast._rref.slot cimport APPLY, FETCH, METHOD, RegistryState, Slot, asking

from functools import partial

from rpcfast.errors import RpcError

cdef tuple PLAIN_VALUES = (int, float, str, bytes, tuple, list, dict, set)


@cython.trashcan(True)
cdef class Reference:
    cdef readonly RegistryState _registry
    cdef readonly Peer _owner
    cdef readonly object _id
    cdef readonly Slot _slot  # on the owner
    cdef public Claim _claim  # elsewhere, and wherever `remote` was called
    cdef readonly Call _creation  # where `remote` was called
    cdef public object _failure  # what the sender knew of a failed creation
    cdef readonly bint _confirmed

    def _attach(self, RegistryState registry not None, Peer owner not None, ref):
        attach(self, registry, owner, ref)

    def _known_failure(self):
        return known_failure(self)

    def _check(self):
        check(self)

    def to_here(self, timeout=-1):
        """Wait for the value and return a copy, or on the owner the value itself."""
        # No local names a future here: with an error's traceback that would close a cycle.
        check(self)
        if self._slot is not None:
            limit = self._registry.caller.seconds_for(timeout)
            return self._slot.future.wait(limit)
        value = wait_or_give_up(request(self, None, FETCH, "to_here", None, (), None, timeout))
        self._confirmed = True
        return value

    def rpc_sync(self, timeout=-1):
        """A proxy whose methods run on the owner and return their results."""
        return proxy_of(self._call_sync, timeout)

    def rpc_async(self, timeout=-1):
        """A proxy whose methods run on the owner and return futures."""
        return proxy_of(self._call_async, timeout)

    def stream(self, timeout=-1, *, ahead=16):
        """A proxy whose generator methods run on the owner and return streams."""
        return proxy_of(partial(self._call_stream, ahead), timeout)

    def _apply(self, function, *args, timeout=-1):
        """Run `function(value, *args)` on the owner, once the value exists."""
        check(self)
        return request(self, None, APPLY, name_of(function), function, args, None, timeout)

    def _value(self, timeout):
        """A future for the value."""
        check(self)
        if self._slot is not None:
            return self._slot.future
        return request(self, None, FETCH, "to_here", None, (), None, timeout)

    def _call_sync(self, str method, timeout, args, kwargs):
        check(self)
        return wait_or_give_up(
            request(self, "rpc_sync", METHOD, method, None, args, kwargs or None, timeout)
        )

    def _call_async(self, str method, timeout, args, kwargs):
        return failed_future(self) or request(
            self, "rpc_async", METHOD, method, None, args, kwargs or None, timeout
        )

    def _call_stream(self, ahead, str method, timeout, args, kwargs):
        check(self)
        interceptor = asking(self._registry, self, (self._id, METHOD, None))
        return self._registry.caller.stream(
            self._owner, None, args, kwargs or None, timeout, ahead, interceptor, method
        )


cdef int attach(Reference rref, RegistryState registry, Peer owner, ref) except -1:
    rref._registry, rref._owner, rref._id = registry, owner, ref
    if owner is registry.own:
        rref._slot = registry.slot(ref)
    return 0


cdef object known_failure(Reference rref):
    return rref._failure if rref._creation is None else rref._creation.error(True)


cdef int check(Reference rref) except -1:
    """Raise what every use of this RRef must raise."""
    if rref._registry.closed:
        rref._registry.check_open()
    if rref._creation is not None and rref._creation.state == FAILED:
        rref._creation.unwrap()
    elif rref._failure is not None:
        raise rref._failure.with_traceback(None)
    return 0


cdef Future failed_future(Reference rref):
    """`check`, for a call whose errors belong in its future. None if all is well."""
    if rref._registry.closed:
        rref._registry.check_open()
    if (error := known_failure(rref)) is None:
        return None
    cdef Future failed = Future.__new__(Future)
    failed.fail(error)
    return failed


cdef Call request(Reference rref, str mode, action, str label, function, args, kwargs, timeout):
    interceptor = asking(rref._registry, rref, (rref._id, action, None))
    cdef Call call = rref._registry.caller.call(
        rref._owner, mode, function, args, kwargs, timeout, interceptor, label, True
    )
    follow_creation(call, rref)
    return call


cdef inline int follow_creation(Call call, Reference rref) except -1:
    if rref._creation is not None and rref._creation.state != SUCCEEDED:
        tie(call, rref._creation)
    return 0


def start_creation(type kind, RegistryState registry not None, Peer owner not None, function, args,
                   kwargs, timeout, Reference subject=None, str method=None, stand_in=None):
    """Start a call whose result stays on the callee, and return a reference of this class.

    `stand_in(interceptor)` gives another to use, for a subject that is no RRef.
    """
    cdef Reference rref = kind.__new__(kind)
    number = registry.next_number()
    copy = registry.uid, number, registry.uid
    attach(rref, registry, owner, (registry.uid, number))
    data = None if subject is None else subject._id, METHOD, copy
    cdef Interceptor interceptor = asking(registry, subject, data)
    rref._claim = claim_of(registry.outbox, owner.uid, rref._id, copy)
    interceptor.on_sent = (<object>rref._claim).hold  # as a C method it has another signature
    if stand_in is not None:
        interceptor = stand_in(interceptor)
    rref._creation = registry.caller.call(
        owner, "remote", function, args, kwargs, timeout, interceptor, method
    )
    if subject is not None:
        follow_creation(rref._creation, subject)
    detach(rref._creation)
    return rref


def broadcast_to(RegistryState registry not None, list targets not None, function, args, kwargs,
                 timeout):
    """A future for each target, which is a peer or a reference."""
    cdef Reference rref
    cdef list futures = [None] * len(targets), places = [], recipients = []
    for place, target in enumerate(targets):
        if isinstance(target, Reference):
            rref = target
            futures[place] = failed_future(rref)
            recipient = rref._owner, asking(registry, rref, (rref._id, APPLY, None))
        else:
            recipient = target, None
        if futures[place] is None:
            places.append(place)
            recipients.append(recipient)
    calls = registry.caller.broadcast(recipients, function, args, kwargs, timeout)
    for place, call in zip(places, calls):
        futures[place] = call
        if isinstance(targets[place], Reference):
            follow_creation(call, targets[place])
    return futures


@cython.final
@cython.freelist(4)
cdef class Proxy:
    """Each method of it is `call(name, timeout, args, kwargs)`."""

    cdef object call
    cdef object timeout

    __module__ = __name__  # for instances too, as in a Python class

    def __init__(self, call, timeout):
        self.call, self.timeout = call, timeout

    def __getattribute__(self, name):
        # Failing the ordinary look-up first would cost more than the rest of a call's start.
        if name in own_names:
            return object.__getattribute__(self, name)
        return method_of(self.call, name, self.timeout)

    def __call__(self, /, *args, **kwargs):
        return self.call("__call__", self.timeout, args, kwargs)

    def __reduce_ex__(self, protocol):
        raise RpcError("A proxy cannot be sent. Send its RRef.")


cdef frozenset own_names = frozenset(dir(Proxy))


cdef Proxy proxy_of(call, timeout):
    cdef Proxy proxy = Proxy.__new__(Proxy)
    proxy.call, proxy.timeout = call, timeout
    return proxy


cpdef object method_of(call, name, timeout):
    cdef RemoteMethod method = RemoteMethod.__new__(RemoteMethod)
    method.call, method.label, method.timeout = call, name, timeout
    return method


@cython.final
@cython.freelist(4)
cdef class RemoteMethod:
    """What a proxy gives for any name. Whoever meant to read an attribute is told how to."""

    cdef object call
    cdef object label
    cdef object timeout

    def __call__(self, /, *args, **kwargs):
        return self.call(self.label, self.timeout, args, kwargs)

    def __reduce__(self):
        return method_of, (self.call, self.label, self.timeout)

    cdef str advice(self):
        return (
            f"call it, as in .{self.label}(). To read an attribute, add a method that returns it, "
            f"or use rref.to_here().{self.label}"
        )

    cdef object refuse(self):
        raise TypeError(f"{self.label!r} is a remote method, not a value: {self.advice()}.")

    def __repr__(self):
        return f"<remote method {self.label!r}: {self.advice()}>"

    def __getattr__(self, name):
        raise AttributeError(
            f"{self.label!r} is a remote method, and has no attribute {name!r}: {self.advice()}."
        )

    def __richcmp__(self, other, int operator):
        return self.refuse() if isinstance(other, PLAIN_VALUES) else NotImplemented

    def __hash__(self):
        return id(self) >> 4

    def __format__(self, spec):
        return self.refuse() if spec else repr(self)

    def __bool__(self):
        return self.refuse()

    def __len__(self):
        return self.refuse()

    def __iter__(self):
        return self.refuse()

    def __index__(self):
        return self.refuse()

    def __float__(self):
        return self.refuse()

    def __neg__(self):
        return self.refuse()

    def __await__(self):
        return self.refuse()

    def __getitem__(self, other):
        return self.refuse()

    def __add__(self, other):
        return self.refuse()

    def __radd__(self, other):
        return self.refuse()

    def __sub__(self, other):
        return self.refuse()

    def __rsub__(self, other):
        return self.refuse()

    def __mul__(self, other):
        return self.refuse()

    def __rmul__(self, other):
        return self.refuse()

    def __truediv__(self, other):
        return self.refuse()

    def __rtruediv__(self, other):
        return self.refuse()

    def __floordiv__(self, other):
        return self.refuse()

    def __mod__(self, other):
        return self.refuse()

    def __matmul__(self, other):
        return self.refuse()

    def __rmatmul__(self, other):
        return self.refuse()
