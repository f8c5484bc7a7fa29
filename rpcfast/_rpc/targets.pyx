"""What a request calls: finding a function by name, and telling how it gives its result."""

cimport cython

import importlib
import sys
from collections.abc import Coroutine
from functools import partial
from types import CoroutineType, FunctionType, MethodType

from rpcfast.errors import RpcError


cdef extern from "Python.h":
    ctypedef struct PyCodeObject:
        int co_flags
    void* PyFunction_GET_CODE(object function)
    int CO_COROUTINE
    # Unlike hasattr on a type, this makes no exception for a name that is missing.
    void* type_attribute "_PyType_Lookup"(type kind, object name)

# torch's own decorator leaves the same mark, so functions that use it work too.
DEFERRED_MARK = "_wrapped_async_rpc_function"
cdef str deferred_mark = DEFERRED_MARK
cdef dict modules = sys.modules


@cython.final
cdef class Target(TaskTiming):
    """A name that requests call. It is looked up each time, since it can be rebound."""

    def __init__(self, bytes name not None):
        """`name` is `module:path`, or `:label` if something else supplies the function."""
        self.module_name, _, self.label = name.decode().partition(":")
        if self.module_name:
            self.path = self.label.split(".")

    cdef object resolve(self):
        try:
            found = modules.get(self.module_name) if self.imported else None
            if found is None:
                # This also waits for an import that another thread has begun.
                found = importlib.import_module(self.module_name)
                self.imported = True
            for name in self.path:
                found = getattr(found, name)
        except (ImportError, AttributeError) as error:
            raise RpcError(
                f"The callee cannot find {self.module_name}.{self.label}: {error}. A function of a "
                "module is sent by name, so both workers must be able to import it."
            ) from error
        return found


cdef bint is_deferred(function) except -1:
    while type(function) is partial:
        function = function.func
    if type(function) is MethodType:  # which would ask its function, and raise to say no
        function = function.__func__
    return getattr(function, deferred_mark, None) is not None


cdef bint is_coroutine_function(function) except -1:
    if type(function) is MethodType:
        function = function.__func__
    if type(function) is not FunctionType:
        return False
    return (<PyCodeObject*>PyFunction_GET_CODE(function)).co_flags & CO_COROUTINE != 0


cdef bint is_coroutine(result) except -1:
    kind = type(result)
    if result is None or kind is int or kind is float or kind is str or kind is tuple:
        return False
    if kind is CoroutineType:
        return True
    return type_attribute(kind, "throw") != NULL and isinstance(result, Coroutine)
