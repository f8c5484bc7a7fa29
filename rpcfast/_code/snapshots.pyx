"""Tells in nanoseconds whether any of some objects has changed, by comparing pointers.

One thread builds a snapshot, and then any may ask it. It keeps what it has seen alive, so that no
address is used again.
"""

cimport cython
from cpython.buffer cimport PyBUF_RECORDS_RO, PyBuffer_Release, PyObject_GetBuffer
from cpython.dict cimport PyDict_Check, PyDict_GetItem, PyDict_Next, PyDict_Size
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cpython.object cimport PyObject
from libc.string cimport memcmp

from rpcfast._serialize.plain cimport is_simple

from types import CellType, FunctionType


cdef extern from "Python.h":
    ctypedef struct PyFunctionObject:
        PyObject* func_code
        PyObject* func_defaults
        PyObject* func_kwdefaults
        PyObject* func_annotations
        PyObject* func_dict
    ctypedef struct PyCellObject:
        PyObject* ob_ref
    ctypedef struct TypeFields "PyTypeObject":
        PyObject* tp_dict
    PyObject** PySequence_Fast_ITEMS(PyObject* sequence)
    Py_ssize_t Py_SIZE(PyObject* sequence)
    Py_ssize_t Py_REFCNT(PyObject* value)

cdef object plain_get = dict.get  # whatever a subclass says

cdef enum:
    FIELD, ITEM, ATTRIBUTE, KEYS, SIZE, LIST, DICT, SET, BUFFER


cdef object namespace_of(owner):
    if PyDict_Check(owner):
        return owner
    if not isinstance(owner, type):
        raise TypeError(f"{owner!r} is neither a dict nor a class")
    cdef PyObject* names = (<TypeFields*><PyObject*>owner).tp_dict
    return {} if names == NULL else <object>names


cdef bint same_pairs(PyObject* mapping, PyObject* flat) noexcept:
    cdef Py_ssize_t position = 0
    cdef PyObject* key
    cdef PyObject* value
    cdef PyObject** expected = PySequence_Fast_ITEMS(flat)
    while PyDict_Next(<object>mapping, &position, &key, &value):
        if key != expected[0] or value != expected[1]:
            return False
        expected += 2
    return True


cdef bytes layout_of(Py_buffer* view):
    cdef size_t size = view.ndim * sizeof(Py_ssize_t)
    if not size:
        return view.format
    return view.format + (<char*>view.shape)[:size] + (<char*>view.strides)[:size]


cdef bint same_buffer(exporter, bytes layout, bytes content) except -1:
    cdef Py_buffer view
    PyObject_GetBuffer(exporter, &view, PyBUF_RECORDS_RO)
    try:
        return layout_of(&view) == layout and not memcmp(view.buf, <char*>content, view.len)
    finally:
        PyBuffer_Release(&view)


cdef bint passes(Check* check) except -1:
    cdef PyObject* subject = <PyObject*>check.subject
    cdef PyObject** items
    cdef PyObject** expected
    cdef Py_ssize_t size
    if check.kind == ITEM:
        return PyDict_GetItem(<object>subject, <object>check.key) == check.expected
    if check.kind == LIST:
        with cython.critical_section(<object>subject):
            if Py_SIZE(subject) != check.size:
                return False
            size = check.size * sizeof(PyObject*)
            items, expected = PySequence_Fast_ITEMS(subject), PySequence_Fast_ITEMS(check.expected)
            return not size or not memcmp(items, expected, size)
    if check.kind == SET:
        size = len(<set>subject)
        if size != check.size:
            return False
        return not size or (<set>subject).issuperset(<object>check.expected)
    if check.kind == ATTRIBUTE:
        return getattr(<object>subject, <object>check.key, None) is <object>check.expected
    if check.kind == BUFFER:
        return same_buffer(<object>subject, <bytes>check.key, <bytes>check.expected)
    if check.kind == DICT:
        with cython.critical_section(<object>subject):
            size = PyDict_Size(<object>subject)
            return size == check.size and (not size or same_pairs(subject, check.expected))
    size = PyDict_Size(<object>subject)
    if size != check.size:
        if check.kind == SIZE:
            return False
        if set(list(<object>subject)).difference(<object>check.key) != <object>check.expected:
            return False
        check.size = size
    return True


@cython.final
cdef class Snapshot:
    """`is_partial` is set when there was something that cannot be watched, such as a tensor.

    `weight` is about how many pointers `holds` compares.
    """

    def __cinit__(self):
        self.kept = []

    def __dealloc__(self):
        PyMem_Free(self.checks)

    cdef int add(self, int kind, void* subject, PyObject* key, PyObject* expected,
                 Py_ssize_t size) except -1:
        cdef Check* grown
        if self.count == self.capacity:
            grown = <Check*>PyMem_Realloc(self.checks, (2 * self.count + 4) * sizeof(Check))
            if grown == NULL:
                raise MemoryError
            self.checks, self.capacity = grown, 2 * self.count + 4
        if key != NULL:
            self.kept.append(<object>key)
        if expected != NULL:
            self.kept.append(<object>expected)
        if kind != FIELD:
            self.kept.append(<object>subject)
        self.checks[self.count] = Check(kind, subject, key, expected, size)
        self.count += 1
        self.weight += 1 + (size if kind >= LIST else 0)
        return 0

    cdef int add_field(self, object owner, PyObject** field) except -1:
        cdef PyObject* value
        with cython.critical_section(owner):
            value = field[0]
            if value != NULL:
                self.kept.append(<object>value)
        return self.add(FIELD, field, NULL, value, 0)

    cpdef bint holds(self) except -1:
        cdef Py_ssize_t index
        cdef Check* check
        for index in range(self.count):
            check = &self.checks[index]
            if check.kind == FIELD:
                if (<PyObject**>check.subject)[0] != check.expected:
                    return False
            elif not passes(check):
                return False
        return self.expired == NULL

    def expire(self):
        """It holds no longer, and nor does any that was extended by it."""
        self.expired = <PyObject*>None

    def function(self, function):
        """Which code, defaults, annotations and `__dict__` it has."""
        if type(function) is not FunctionType:
            raise TypeError(f"{function!r} is not a Python function")
        cdef PyFunctionObject* fields = <PyFunctionObject*><PyObject*>function
        self.kept.append(function)
        self.add_field(function, &fields.func_code)
        self.add_field(function, &fields.func_defaults)
        self.add_field(function, &fields.func_kwdefaults)
        self.add_field(function, &fields.func_annotations)
        self.add_field(function, &fields.func_dict)

    def cell(self, cell):
        if type(cell) is not CellType:
            raise TypeError(f"{cell!r} is not a cell")
        self.kept.append(cell)
        self.add_field(cell, &(<PyCellObject*><PyObject*>cell).ob_ref)

    def attribute(self, owner, str name not None):
        value = getattr(owner, name, None)
        self.add(ATTRIBUTE, <void*>owner, <PyObject*>name, <PyObject*>value, 0)
        return value

    def item(self, owner, key, default=None):
        """Of a dict, or of a class's own namespace. Returns what it recorded."""
        names = namespace_of(owner)
        value = plain_get(names, key, self)
        self.add(ITEM, <void*>names, <PyObject*>key, NULL if value is self else <PyObject*>value, 0)
        return default if value is self else value

    def keys(self, owner, ignored):
        """That it gains no key, apart from the ignored ones. Returns the others that it has."""
        names = namespace_of(owner)
        present = list(names)
        wanted = [key for key in present if key not in ignored]
        expected = set(wanted)
        self.add(KEYS, <void*>names, <PyObject*>ignored, <PyObject*>expected, len(present))
        return wanted

    def size(self, names):
        self.add(SIZE, <void*>names, NULL, NULL, PyDict_Size(names))

    def contents(self, container):
        """Of a list, a set or a dict."""
        cdef tuple seen
        if isinstance(container, dict):
            seen = tuple([each for pair in list(dict.items(container)) for each in pair])
            self.add(DICT, <void*>container, NULL, <PyObject*>seen, len(seen) // 2)
        else:
            kind = SET if type(container) is set else LIST
            seen = tuple(container.copy() if kind == SET else <list?>container)
            self.add(kind, <void*>container, NULL, <PyObject*>seen, len(seen))

    def buffer(self, exporter):
        """The layout and the bytes of a buffer, which must be contiguous."""
        cdef Py_buffer view
        PyObject_GetBuffer(exporter, &view, PyBUF_RECORDS_RO)
        try:
            layout, content = layout_of(&view), (<char*>view.buf)[:view.len]
        finally:
            PyBuffer_Release(&view)
        self.add(BUFFER, <void*>exporter, <PyObject*>layout, <PyObject*>content, len(content) // 64)

    def extend(self, Snapshot other not None):
        cdef Py_ssize_t index
        cdef Check check
        self.kept.append(other)
        self.add(FIELD, &other.expired, NULL, NULL, 0)
        for index in range(other.count):
            check = other.checks[index]
            self.add(check.kind, check.subject, check.key, check.expected, check.size)


def lasting_objects(dict memo not None, is_constant):
    """What a pickler has seen that can change and that outlives the pickling, as in its memo.

    The memo is emptied. It must have held the only references to what reducers made in passing.
    """
    cdef dict found = {}
    cdef tuple pair
    for key, pair in memo.items():
        kind = type(pair[1])
        if kind is list or kind is dict:
            found[key] = pair
        elif kind is not str and kind is not tuple and not is_constant(pair[1]):
            found[key] = pair
    pair = None
    memo.clear()
    cdef Py_ssize_t before = -1
    while before != len(found):
        before = len(found)
        for key in list(found):
            if Py_REFCNT(PySequence_Fast_ITEMS(PyDict_GetItem(found, key))[1]) == 1:
                del found[key]
    return found


def name_in(names, value):
    """The first name in a dict that is bound to this very object, or None."""
    cdef Py_ssize_t position = 0
    cdef PyObject* key
    cdef PyObject* item
    with cython.critical_section(names):
        while PyDict_Next(names, &position, &key, &item):
            if item == <PyObject*>value and type(<object>key) is str:
                return <object>key
    return None


def has_only_a_dict(kind):
    """Whether the state that pickle takes from an instance is its `__dict__`."""
    return isinstance(kind, type) and is_simple(kind)
