"""What a request calls: a function's name, and how the function gives its result."""

cimport cython

import functools
import types
from collections.abc import Coroutine


cdef extern from "Python.h":
    ctypedef struct PyCodeObject:
        int co_flags
    ctypedef struct PyFunctionObject:
        void* func_dict
    void* PyFunction_GET_CODE(object function)
    int CO_COROUTINE
    # Unlike hasattr on a type, this makes no exception for a name that is missing.
    void* type_attribute "_PyType_Lookup"(type kind, object name)

# torch's own decorator leaves the same mark, so functions that use it work too.
DEFERRED_MARK = "_wrapped_async_rpc_function"
cdef str deferred_mark = DEFERRED_MARK
cdef object partial = functools.partial, CoroutineType = types.CoroutineType
cdef object FunctionType = types.FunctionType, MethodType = types.MethodType


@cython.final
cdef class Target(TaskTiming):
    """What is remembered about a name that requests call. Never its function: it can be rebound."""

    def __init__(self, bytes name not None):
        cdef FunctionName parsed = FunctionName(name)
        self.label = parsed.label
        self.name = parsed if parsed.module else None


cdef object deferred_mark_of(function):
    """None for a function that returns its result, and a tuple for a batched one."""
    while type(function) is partial:
        function = function.func
    if type(function) is MethodType:  # which would ask its function, and raise to say no
        function = function.__func__
    if type(function) is FunctionType and (<PyFunctionObject*><void*>function).func_dict == NULL:
        return None
    return getattr(function, deferred_mark, None)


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
