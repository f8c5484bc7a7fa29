"""Small values in marshal's format, which is faster than pickle and runs no user code.

A *plain* value is made of numbers, strings, None, tuples, lists and dicts. One that also holds
tensors, arrays, RRefs or simple instances travels as an *outline*: a plain value with an Ellipsis
in the place of each of those, and a description of each.

Marshal would write any buffer as bytes, so a value must not change between the walk that finds it
plain and its writing. Nothing there allocates a container, so no collection can start, run a
finalizer and let another thread in.
"""

from cpython.object cimport PyObject

from rpcfast._serialize.short_values cimport SHORT_FORMAT, read_short
from rpcfast._serialize.tuning cimport PLAIN_ITEMS, PLAIN_LENGTH, SIMPLE_TAGS
from rpcfast._transport.shared_memory.blocks cimport data_of, size_of, view_of

import copyreg
import importlib
from pickle import PickleBuffer


cdef extern from "marshal.h":
    object PyMarshal_WriteObjectToString(object value, int version)
    object PyMarshal_ReadObjectFromString(const char* data, Py_ssize_t size)

cdef extern from "Python.h":
    ctypedef struct TypeFields "PyTypeObject":
        Py_ssize_t tp_basicsize
        Py_ssize_t tp_dictoffset
        Py_ssize_t tp_weaklistoffset
        void* tp_new
        void* tp_call
        void* tp_getattro
        unsigned int tp_version_tag
    object allocate_instance "PyType_GenericAlloc"(TypeFields* kind, Py_ssize_t items)
    PyObject** PySequence_Fast_ITEMS(object sequence)
    object PyObject_GenericGetDict(object instance, void* context)
    int PyObject_GenericSetDict(object instance, object fields, void* context) except -1
    void* type_attribute "_PyType_Lookup"(TypeFields* kind, object name)

cdef enum:
    MARSHAL_VERSION = 4

# Python gives a class a new tag whenever it or a base changes, and never uses one twice.
cdef unsigned int simple_tags[SIMPLE_TAGS]


class _Simple:
    """How an instance with nothing but a `__dict__` is laid out."""


cdef object Simple = _Simple
cdef object buffer_type = PickleBuffer
cdef dict registered = copyreg.dispatch_table
cdef dict loaders = {}
cdef dict loader_names = {}
cdef tuple pickling_hooks = (
    "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getnewargs__",
    "__getnewargs_ex__",
)


def plain_loader(function):
    """Mark a function that reducers name with a buffer and then plain arguments.

    The buffer may be left out. With a class in its place, the rest may be anything.
    """
    name = f"{function.__module__}:{function.__name__}"
    loaders[name], loader_names[function] = function, name
    return function


cdef bytes to_marshal(object value):
    return PyMarshal_WriteObjectToString(value, MARSHAL_VERSION)


cdef object from_marshal(object part):
    """It takes what `write_short` gave too."""
    cdef const char* data = data_of(part)
    cdef size_t size = size_of(part)
    if size and data[0] == SHORT_FORMAT:
        return read_short(data, size, True)
    return PyMarshal_ReadObjectFromString(data, size)


cdef object from_short_at_once(object part):
    """For a thread that may run no Python code. It raises ImportError if it would have to."""
    cdef const char* data = data_of(part)
    if not size_of(part) or data[0] != SHORT_FORMAT:
        raise ValueError("This is no short value.")
    return read_short(data, size_of(part), False)


cdef inline bint is_scalar(object value) noexcept:
    kind = type(value)
    return kind is int or value is None or kind is float or kind is bool


cdef bint is_simple(object kind) noexcept:
    """Whether pickle would send an instance as its class and its `__dict__`."""
    cdef TypeFields* ours = <TypeFields*><PyObject*>kind
    cdef TypeFields* simple = <TypeFields*><PyObject*>Simple
    cdef unsigned int tag = ours.tp_version_tag
    if tag and simple_tags[tag % SIMPLE_TAGS] == tag:
        return True
    if (
        ours.tp_basicsize != simple.tp_basicsize
        or ours.tp_dictoffset != simple.tp_dictoffset
        or ours.tp_weaklistoffset != simple.tp_weaklistoffset
        or ours.tp_new != simple.tp_new
        or ours.tp_getattro != simple.tp_getattro
        or ours.tp_call != NULL
    ):
        return False
    for hook in pickling_hooks:
        if type_attribute(ours, hook) != type_attribute(simple, hook):
            return False
    simple_tags[ours.tp_version_tag % SIMPLE_TAGS] = ours.tp_version_tag
    return True


cdef struct Survey:
    PyObject* reducers  # NULL where only plain values will do
    PyObject* last_simple
    int ellipses  # how many are still expected


cdef int spend_on(object value, int budget, Survey* survey) except -2:
    """What is left of the budget after a value, or -1 if it is too big or needs pickle."""
    budget -= 1
    if budget < 0:
        return -1
    if is_scalar(value):
        return budget
    kind = type(value)
    if kind is str:
        return budget if len(<str>value) <= PLAIN_LENGTH else -1
    if kind is tuple:
        for item in <tuple>value:
            budget = spend_on(item, budget, survey)
            if budget < 0:
                break
    elif kind is list:
        for item in <list>value:
            budget = spend_on(item, budget, survey)
            if budget < 0:
                break
    elif kind is dict:
        for key, item in (<dict>value).items():
            budget = spend_on(item, spend_on(key, budget, NULL), survey)
            if budget < 0:
                break
    elif kind is bytes:
        return budget if len(<bytes>value) <= PLAIN_LENGTH else -1
    elif survey == NULL:
        return -1
    else:
        return spend_on_object(value, kind, budget, survey)
    return budget


cdef int spend_on_object(object value, object kind, int budget, Survey* survey) except -2:
    if survey.reducers == NULL:
        survey.ellipses -= 1
        return budget if value is ... else -1
    if <PyObject*>kind != survey.last_simple:
        # A type that is not listed yet is listed by the pickler.
        reducer = (<dict>survey.reducers).get(kind, False)
        if reducer is False or kind in registered:
            return -1
        if reducer is not None:
            return budget
        if not is_simple(kind):
            return -1
        survey.last_simple = <PyObject*>kind
    return spend_on(PyObject_GenericGetDict(value, NULL), budget, NULL)


cdef bint fits_an_outline(object value, dict reducers) except -1:
    cdef Survey survey = Survey(<PyObject*>reducers, NULL, 0)
    return spend_on(value, PLAIN_ITEMS, &survey) >= 0


cdef object substitute(object value, list taken, list given, int depth):
    """Move each thing that is not plain to `taken`, or replace it by the last of `given`.

    Only containers that change are copied, so the others are still shared as they were.
    """
    cdef Py_ssize_t index = 0
    kind, copy = type(value), None
    if is_scalar(value) or kind is str or kind is bytes or depth > PLAIN_ITEMS:
        return value
    if kind is dict:
        for key, item in (<dict>value).items():
            if (new := substitute(item, taken, given, depth + 1)) is not item:
                if copy is None:
                    copy = (<dict>value).copy()
                (<dict>copy)[key] = new
    elif kind is tuple or kind is list:
        for item in value:
            if (new := substitute(item, taken, given, depth + 1)) is not item:
                if copy is None:
                    copy = list(value)
                copy[index] = new
            index += 1
    elif taken is None:
        return given.pop()
    else:
        taken.append(value)
        return ...
    return value if copy is None else tuple(<list>copy) if kind is tuple else copy


cdef object outline_of(object value, list objects):
    """The value without what is added to `objects`. NotImplemented if one is there twice, since
    only pickle keeps two references to an object together."""
    cdef Py_ssize_t later, earlier
    outline = substitute(value, objects, None, 0)
    cdef PyObject** found = PySequence_Fast_ITEMS(objects)
    for later in range(1, len(objects)):
        for earlier in range(later):
            if found[earlier] == found[later]:
                return NotImplemented
    return outline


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


cdef tuple describe_with_class(tuple reduction, tuple class_description):
    """For a reduction whose first argument is a class."""
    name = loader_names.get(reduction[0])
    if name is None or class_description is None:
        return None
    return name, class_description, (<tuple>reduction[1])[1:]


cdef tuple describe_instance(object instance, tuple class_description):
    if not is_simple(type(instance)):  # another thread has put it there since `classify`
        return None
    return class_description, PyObject_GenericGetDict(instance, NULL)


cdef bytes marshal_outline(object outline, list descriptions):
    """None if another thread has changed the value, so that it needs pickle after all."""
    cdef tuple description, whole = (outline, descriptions)
    cdef Survey survey = Survey(NULL, NULL, len(descriptions))
    cdef int budget = spend_on(outline, PLAIN_ITEMS, &survey)
    for description in descriptions:
        if len(description) == 2 or type(description[1]) is tuple:
            budget = spend_on(description[-1], budget, NULL)
    return None if budget < 0 or survey.ellipses else to_marshal(whole)


cdef object from_outline(list parts):
    cdef list descriptions, objects = []
    cdef tuple description
    outline, descriptions = <tuple>from_marshal(parts[0])
    class_description = cls = None
    for description in descriptions:
        if len(description) == 3:
            objects.append(rebuild(description, parts))
            continue
        if description[0] is not class_description:
            class_description = description[0]
            cls = rebuild(class_description, parts)
        objects.append(new_instance(cls, description[1]))
    objects.reverse()
    return substitute(outline, None, objects, 0)


cdef object new_instance(object cls, dict fields):
    if is_simple(cls):
        instance = allocate_instance(<TypeFields*><PyObject*>cls, 0)
        PyObject_GenericSetDict(instance, fields, NULL)
        return instance
    instance = cls.__new__(cls)  # this worker's class differs from the sender's
    if fields and hasattr(cls, "__setstate__"):
        instance.__setstate__(fields)
    else:
        vars(instance).update(fields)
    return instance


cdef object rebuild(tuple description, list parts):
    cdef tuple arguments
    name, index, arguments = description
    loader = loaders.get(name)
    if loader is None:
        importlib.import_module(name.partition(":")[0])
        loader = loaders[name]
    if type(index) is tuple:
        arguments = (rebuild(index, parts),) + arguments
    elif index is not None:
        arguments = (parts[index],) + arguments
    return loader(*arguments)
