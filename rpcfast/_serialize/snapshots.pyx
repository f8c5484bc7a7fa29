"""Tells in nanoseconds whether any of some objects has changed, by comparing pointers.

One thread builds a snapshot, and then any may ask it. It keeps what it has seen alive, so that no
address is used again. Most methods return what they recorded: another thread may change the
object at any time, and what is made of it must agree with the snapshot.
"""

cimport cython
from cpython.dict cimport PyDict_GetItem, PyDict_Next, PyDict_Size
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from cpython.object cimport PyObject
from libc.string cimport memcmp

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

cdef enum:
    FIELD, ITEM, ATTRIBUTE, KEYS, LIST, DICT, SET


cdef dict namespace_of(owner):
    if not isinstance(owner, type):
        return <dict?>owner
    cdef PyObject* names = (<TypeFields*><PyObject*>owner).tp_dict
    return {} if names == NULL else <dict>names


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


cdef bint passes(Check* check) except -1:
    cdef PyObject* subject = <PyObject*>check.subject
    cdef PyObject** items
    cdef PyObject** expected
    cdef Py_ssize_t size
    if check.kind == ITEM:
        return PyDict_GetItem(<object>subject, <object>check.key) == check.expected
    if check.kind == LIST:
        if Py_SIZE(subject) != check.size:
            return False
        size = check.size * sizeof(PyObject*)
        items, expected = PySequence_Fast_ITEMS(subject), PySequence_Fast_ITEMS(check.expected)
        return not size or not memcmp(items, expected, size)
    if check.kind == DICT:
        size = PyDict_Size(<object>subject)
        return size == check.size and (not size or same_pairs(subject, check.expected))
    if check.kind == SET:
        size = len(<set>subject)
        if size != check.size:
            return False
        return not size or (<set>subject).issuperset(<object>check.expected)
    if check.kind == ATTRIBUTE:
        return getattr(<object>subject, <object>check.key, None) is <object>check.expected
    size = PyDict_Size(<object>subject)
    if size != check.size:
        if (<dict>subject).keys() - <object>check.key != <object>check.expected:
            return False
        check.size = size
    return True


@cython.final
cdef class Snapshot:
    """`is_partial` is set when there was something that cannot be watched, such as an array."""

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
        return 0

    cdef int add_field(self, PyObject** field) except -1:
        return self.add(FIELD, field, NULL, field[0], 0)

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
        return True

    def function(self, function):
        """Which code, defaults, annotations and `__dict__` it has."""
        if type(function) is not FunctionType:
            raise TypeError(f"{function!r} is not a Python function")
        cdef PyFunctionObject* fields = <PyFunctionObject*><PyObject*>function
        self.kept.append(function)
        self.add_field(&fields.func_code)
        self.add_field(&fields.func_defaults)
        self.add_field(&fields.func_kwdefaults)
        self.add_field(&fields.func_annotations)
        self.add_field(&fields.func_dict)

    def cell(self, cell):
        if type(cell) is not CellType:
            raise TypeError(f"{cell!r} is not a cell")
        self.kept.append(cell)
        self.add_field(&(<PyCellObject*><PyObject*>cell).ob_ref)

    def attribute(self, owner, str name not None):
        value = getattr(owner, name, None)
        self.add(ATTRIBUTE, <void*>owner, <PyObject*>name, <PyObject*>value, 0)
        return value

    def item(self, owner, key):
        """Of a dict, or of a class's own namespace. None is returned if it is missing."""
        names = namespace_of(owner)
        cdef PyObject* value = PyDict_GetItem(names, key)
        self.add(ITEM, <void*>names, <PyObject*>key, value, 0)
        return None if value == NULL else <object>value

    def keys(self, owner, ignored):
        """That it gains no key, apart from the ignored ones."""
        names = namespace_of(owner)
        present = list(names)
        wanted = [key for key in present if key not in ignored]
        expected = set(wanted)
        self.add(KEYS, <void*>names, <PyObject*>ignored, <PyObject*>expected, len(present))
        return wanted

    def contents(self, container):
        """Of a list, a set or a dict. A dict's keys and values are returned in turns."""
        cdef tuple seen
        if isinstance(container, dict):
            seen = tuple([each for pair in list(dict.items(container)) for each in pair])
            self.add(DICT, <void*>container, NULL, <PyObject*>seen, len(seen) // 2)
        else:
            kind = SET if type(container) is set else LIST
            seen = tuple(container if kind == SET else <list?>container)
            self.add(kind, <void*>container, NULL, <PyObject*>seen, len(seen))
        return seen

    def extend(self, Snapshot other not None):
        cdef Py_ssize_t index
        cdef Check check
        self.kept.append(other)
        self.is_partial |= other.is_partial
        for index in range(other.count):
            check = other.checks[index]
            self.add(check.kind, check.subject, check.key, check.expected, check.size)
