"""The part of an operator that runs on each call: finding the overload by the arguments' types."""

from cpython.object cimport PyObject_Call


cdef enum:
    CACHE_LIMIT = 256


cdef class Dispatcher:
    """`registry` maps a base name to (overloads, cache). A subclass supplies `_choose`."""

    cdef dict registry
    cdef readonly str _base
    cdef readonly str _overload

    def __init__(self, dict registry not None, str base not None, str overload not None):
        self.registry, self._base, self._overload = registry, base, overload

    def __call__(self, /, *args, **kwargs):
        cdef dict cache
        cdef list parts = [self._overload]
        overloads, cache = self.registry.get(self._base) or ((), {})
        for value in args:
            parts.append(type(value))
        for keyword, value in kwargs.items():
            parts.append(keyword)
            parts.append(type(value))
        key = tuple(parts)
        function = cache.get(key)
        if function is None:
            function = self._choose(overloads, args, kwargs)
            if len(cache) < CACHE_LIMIT and not any([each.reads_values for each in overloads]):
                cache[key] = function
        # The choice is made by now, so an error in the function cannot pass for a mismatch.
        return PyObject_Call(function, args, kwargs)
