"""The proxies through which the methods of a remote object are called."""

cimport cython

from rpcfast.errors import RpcError

cdef tuple PLAIN_VALUES = (int, float, str, bytes, tuple, list, dict, set)


@cython.final
@cython.freelist(4)
cdef class Proxy:
    """Each method of it is `call(name, timeout, args, kwargs)`."""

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
