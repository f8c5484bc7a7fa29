"""Small values in marshal's format, which is faster than pickle and runs no user code.

A *plain* value is made of numbers, strings, None, tuples, lists and dicts. One that also holds
tensors, arrays or RRefs can still do without pickle: it travels *hollow*, with an Ellipsis in the
place of each, and with a description of each for its `plain_loader`.
"""

from rpcfast._transport.blocks cimport data_of, size_of, view_of

import importlib
from pickle import PickleBuffer


cdef extern from "marshal.h":
    object PyMarshal_WriteObjectToString(object value, int version)
    object PyMarshal_ReadObjectFromString(const char* data, Py_ssize_t size)

cdef extern from "Python.h":
    bint PyGC_Disable()
    bint PyGC_Enable()

cdef enum:
    MARSHAL_VERSION = 4
    PLAIN_ITEMS = 256

cdef object buffer_type = PickleBuffer
cdef dict loaders = {}
cdef dict loader_names = {}


def plain_loader(function):
    """Mark a function that reducers name only with plain arguments, after at most one buffer."""
    name = f"{function.__module__}:{function.__name__}"
    loaders[name], loader_names[function] = function, name
    return function


cdef bytes to_marshal(object value):
    return PyMarshal_WriteObjectToString(value, MARSHAL_VERSION)


cdef object from_marshal(object part):
    return PyMarshal_ReadObjectFromString(data_of(part), size_of(part))


cdef inline bint is_scalar(object value) noexcept:
    kind = type(value)
    return kind is int or value is None or kind is float or kind is bool


cdef int spend_on(object value, int budget, dict reducers, list others) except -2:
    """What is left of the budget after a value, or -1 if it is too big or needs pickle.

    Objects whose types have `reducers` are listed in `others`.
    """
    budget -= 1
    if budget < 0:
        return -1
    if is_scalar(value):
        return budget
    kind = type(value)
    if kind is str or kind is bytes:
        return budget if len(value) <= PLAIN_LENGTH else -1
    if kind is tuple:
        for item in <tuple>value:
            budget = spend_on(item, budget, reducers, others)
            if budget < 0:
                break
    elif kind is list:
        for item in <list>value:
            budget = spend_on(item, budget, reducers, others)
            if budget < 0:
                break
    elif kind is dict:
        for key, item in (<dict>value).items():
            budget = spend_on(item, spend_on(key, budget, None, None), reducers, others)
            if budget < 0:
                break
    elif reducers is not None and reducers.get(kind) is not None:
        others.append(value)
    else:
        return -1
    return budget


cdef object substitute(object value, list stand_ins):
    """Replace each thing that is not plain, in `spend_on`'s order, by the last of the stand-ins.

    Only containers that change are copied, so the others are still shared as they were.
    """
    cdef Py_ssize_t index = 0
    kind, copy = type(value), None
    if is_scalar(value) or kind is str or kind is bytes:
        return value
    if kind is dict:
        for key, item in (<dict>value).items():
            if (new := substitute(item, stand_ins)) is not item:
                if copy is None:
                    copy = (<dict>value).copy()
                (<dict>copy)[key] = new
    elif kind is tuple or kind is list:
        for item in value:
            if (new := substitute(item, stand_ins)) is not item:
                if copy is None:
                    copy = list(value)
                (<list>copy)[index] = new
            index += 1
    else:
        return stand_ins.pop()
    return value if copy is None else tuple(<list>copy) if kind is tuple else copy


cdef bytes to_hollow(object value, dict reducers, list others):
    """The value without the objects that are added to `others`, or None if it needs pickle."""
    # A finalizer could switch to a thread that changes the value between our walks through it.
    cdef bint collecting = PyGC_Disable()
    try:
        if spend_on(value, PLAIN_ITEMS, reducers, others) < 0:
            return None
        if len(others) > 1 and len({id(other) for other in others}) < len(others):
            return None  # only pickle keeps two references to one object together
        return to_marshal(substitute(value, [...] * len(others)) if others else value)
    finally:
        if collecting:
            PyGC_Enable()


cdef object from_hollow(list parts):
    """The first two parts are the hollow value and the descriptions."""
    cdef list others = [rebuild(each, parts) for each in <list>from_marshal(parts[1])]
    others.reverse()
    return substitute(from_marshal(parts[0]), others)


cdef tuple describe(object reduction, list parts):
    """A reduction as a plain value, or None if it needs pickle. Its buffer is added to `parts`."""
    if type(reduction) is not tuple or len(<tuple>reduction) != 2:
        return None
    name = loader_names.get((<tuple>reduction)[0])
    if name is None:
        return None
    cdef tuple arguments = (<tuple>reduction)[1]
    if type(arguments[0]) is not buffer_type:
        return name, None, arguments
    parts.append(view_of(arguments[0]))
    return name, len(parts) - 1, arguments[1:]


cdef object rebuild(tuple description, list parts):
    cdef tuple arguments
    name, place, arguments = description
    loader = loaders.get(name)
    if loader is None:
        importlib.import_module(name.partition(":")[0])
        loader = loaders[name]
    if place is not None:
        arguments = (parts[place],) + arguments
    return loader(*arguments)
