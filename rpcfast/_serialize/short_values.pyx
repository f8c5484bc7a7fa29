"""A format for short plain values, which most calls consist of.

Most of marshal's time for such a value goes to setting it up. Here each value is a byte for its
kind, then 8 bytes for a number, or a 2-byte length and the content. Writing runs no Python code
and allocates nothing before its end, so the value cannot change meanwhile.
"""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.dict cimport PyDict_Next
from cpython.list cimport PyList_New
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New
from cpython.unicode cimport PyUnicode_DecodeASCII
from libc.stdint cimport uint16_t
from libc.string cimport memcpy

from rpcfast._serialize.tuning cimport SHORT_BYTES, SHORT_CONTAINERS


cdef extern from "Python.h":
    long long PyLong_AsLongLongAndOverflow(PyObject* number, int* overflow)
    double PyFloat_AS_DOUBLE(PyObject* number)
    bint PyUnicode_IS_COMPACT_ASCII(PyObject* text)
    Py_ssize_t PyUnicode_GET_LENGTH(PyObject* text)
    char* PyUnicode_DATA(PyObject* text)
    PyObject** PySequence_Fast_ITEMS(PyObject* sequence)
    Py_ssize_t Py_SIZE(PyObject* sequence)

cdef enum:
    NONE, FALSE, TRUE, INT, FLOAT, ASCII, BYTES, TUPLE, LIST, DICT


cdef struct Writer:
    char data[SHORT_BYTES]
    size_t size
    PyObject* containers[SHORT_CONTAINERS]
    int container_count


cdef inline bint put(Writer* writer, char kind, const void* content, size_t size) noexcept:
    if writer.size + 1 + size > SHORT_BYTES:
        return False
    writer.data[writer.size] = kind
    memcpy(writer.data + writer.size + 1, content, size)
    writer.size += 1 + size
    return True


cdef inline bint put_length(Writer* writer, char kind, size_t length) noexcept:
    cdef uint16_t stored = length
    return length <= SHORT_BYTES and put(writer, kind, &stored, 2)


cdef inline bint put_string(Writer* writer, char kind, const char* content, size_t size) noexcept:
    if not put_length(writer, kind, size) or writer.size + size > SHORT_BYTES:
        return False
    memcpy(writer.data + writer.size, content, size)
    writer.size += size
    return True


cdef inline bint is_new_container(Writer* writer, PyObject* value) noexcept:
    """One that is there twice must arrive as one object, which takes marshal."""
    cdef int index
    for index in range(writer.container_count):
        if writer.containers[index] == value:
            return False
    if writer.container_count == SHORT_CONTAINERS:
        return False
    writer.containers[writer.container_count] = value
    writer.container_count += 1
    return True


cdef bint write(Writer* writer, PyObject* value) noexcept:
    cdef int overflow
    cdef long long whole
    cdef double real
    cdef Py_ssize_t index = 0
    cdef PyObject* key
    cdef PyObject* item
    cdef void* kind = value.ob_type
    if kind == <void*>int:
        whole = PyLong_AsLongLongAndOverflow(value, &overflow)
        return not overflow and put(writer, INT, &whole, 8)
    if value == <void*>None:
        return put(writer, NONE, value, 0)
    if kind == <void*>tuple or kind == <void*>list:
        if (Py_SIZE(value) or kind == <void*>list) and not is_new_container(writer, value):
            return False
        if not put_length(writer, TUPLE if kind == <void*>tuple else LIST, Py_SIZE(value)):
            return False
        for index in range(Py_SIZE(value)):
            if not write(writer, PySequence_Fast_ITEMS(value)[index]):
                return False
        return True
    if kind == <void*>str:
        return PyUnicode_IS_COMPACT_ASCII(value) and put_string(
            writer, ASCII, PyUnicode_DATA(value), PyUnicode_GET_LENGTH(value)
        )
    if kind == <void*>float:
        real = PyFloat_AS_DOUBLE(value)
        return put(writer, FLOAT, &real, 8)
    if value == <void*>True or value == <void*>False:
        return put(writer, TRUE if value == <void*>True else FALSE, value, 0)
    if kind == <void*>bytes:
        return put_string(writer, BYTES, PyBytes_AS_STRING(<object>value), Py_SIZE(value))
    if kind != <void*>dict or not is_new_container(writer, value):
        return False
    if not put_length(writer, DICT, len(<dict>value)):
        return False
    while PyDict_Next(<object>value, &index, &key, &item):
        if not (write(writer, key) and write(writer, item)):
            return False
    return True


cdef bytes write_short(object value):
    """None if it is too long, or holds anything else than these kinds."""
    cdef Writer writer
    writer.data[0], writer.size, writer.container_count = SHORT_FORMAT, 1, 0
    if not write(&writer, <PyObject*>value):
        return None
    return PyBytes_FromStringAndSize(writer.data, writer.size)


cdef struct Reader:
    const char* at
    size_t left


cdef inline const char* take(Reader* reader, size_t size) except NULL:
    if size > reader.left:
        raise ValueError("A short value is cut off.")
    reader.at += size
    reader.left -= size
    return reader.at - size


cdef object read(Reader* reader):
    cdef char kind = take(reader, 1)[0]
    cdef long long whole
    cdef double real
    cdef uint16_t length
    cdef Py_ssize_t index
    if kind == INT:
        memcpy(&whole, take(reader, 8), 8)
        return whole
    if kind == NONE:
        return None
    if kind == FLOAT:
        memcpy(&real, take(reader, 8), 8)
        return real
    if kind == TRUE or kind == FALSE:
        return kind == TRUE
    memcpy(&length, take(reader, 2), 2)
    if kind == TUPLE or kind == LIST:
        container = PyTuple_New(length) if kind == TUPLE else PyList_New(length)
        for index in range(length):
            item = read(reader)
            Py_INCREF(item)
            PySequence_Fast_ITEMS(<PyObject*>container)[index] = <PyObject*>item
        return container
    if kind == ASCII:
        return PyUnicode_DecodeASCII(<char*>take(reader, length), length, NULL)
    if kind == BYTES:
        return PyBytes_FromStringAndSize(<char*>take(reader, length), length)
    if kind != DICT:
        raise ValueError(f"A short value has the unknown kind {<int>kind}.")
    cdef dict pairs = {}
    for _ in range(length):
        key = read(reader)
        pairs[key] = read(reader)
    return pairs


cdef object read_short(const char* data, size_t size):
    cdef Reader reader = Reader(data + 1, size - 1)
    if size > SHORT_BYTES:  # which also bounds the depth
        raise ValueError("A short value is too long.")
    return read(&reader)
