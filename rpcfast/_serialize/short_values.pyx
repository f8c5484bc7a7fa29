"""A format for short plain values, which most calls consist of.

Most of marshal's time for such a value goes to setting it up. Here each value is a byte for its
kind, then 8 bytes for a number, or a 2-byte length and the content. numpy's numbers and small
arrays of them have a byte for their type, and then their memory. Writing runs no Python code and
allocates no container, so the GIL keeps the value still. Without it, each list and dict is copied.
"""

from cpython.buffer cimport PyBUF_CONTIG, PyBuffer_Release
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.dict cimport PyDict_Next
from cpython.exc cimport PyErr_Clear
from cpython.list cimport PyList_New
from cpython.object cimport PyObject, PyTypeObject
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport uint16_t
from libc.string cimport memcpy

from rpcfast._runtime.lock cimport FREE_THREADED, drop_lock, take_lock
from rpcfast._serialize.tuning cimport SHORT_BYTES, SHORT_CAPACITY, SHORT_CONTAINERS
from rpcfast._transport.shared_memory.blocks cimport Block, allocate

import copyreg


cdef extern from "Python.h":
    long long PyLong_AsLongLongAndOverflow(PyObject* number, int* overflow)
    double PyFloat_AS_DOUBLE(PyObject* number)
    Py_ssize_t PyUnicode_GET_LENGTH(PyObject* text)
    const char* utf8_of "PyUnicode_AsUTF8AndSize"(PyObject* text, Py_ssize_t* size)
    int get_buffer "PyObject_GetBuffer"(PyObject* exporter, Py_buffer* view, int flags)
    object new_instance "PyType_GenericAlloc"(PyTypeObject* kind, Py_ssize_t items)
    PyObject* find_item "PyDict_GetItem"(PyObject* mapping, PyObject* key)
    int PyBUF_FORMAT
    PyObject* Py_True
    PyObject* Py_False
    PyObject** PySequence_Fast_ITEMS(PyObject* sequence)
    Py_ssize_t Py_SIZE(PyObject* sequence)

cdef enum:
    NONE, FALSE, TRUE, INT, FLOAT, TEXT, BYTES, TUPLE, LIST, DICT, SCALAR, ARRAY

cdef enum:
    NUMPY_TYPES = 14

# By numpy's codes, which are those of the buffer protocol too. A truth value comes first.
cdef bytes type_codes = b"?bBhHiIlLqQefd"
cdef void* scalar_types[NUMPY_TYPES]
cdef unsigned char scalar_sizes[NUMPY_TYPES]
cdef void* array_type = NULL
cdef list dtypes = []
cdef tuple truth_values
cdef dict registered = copyreg.dispatch_table


cdef int learn_numpy() except -1:
    """Its values are short from now on."""
    global array_type, truth_values
    cdef int index
    if array_type != NULL:
        return 0
    drop_lock()
    import numpy

    found = [numpy.dtype(chr(code)) for code in type_codes]
    take_lock()
    if array_type == NULL:
        dtypes[:] = found
        truth_values = numpy.False_, numpy.True_
        for index, dtype in enumerate(dtypes):
            scalar_types[index], scalar_sizes[index] = <void*>dtype.type, dtype.itemsize
        array_type = <void*>numpy.ndarray
    return 0


cdef struct Writer:
    char data[SHORT_CAPACITY]
    size_t size
    size_t limit
    PyObject* containers[SHORT_CONTAINERS]
    int container_count


cdef inline void allow(Writer* writer, size_t size) noexcept:
    """These bytes take one copy, so they do not count as work."""
    writer.limit = min(writer.limit + size, <size_t>SHORT_CAPACITY)


cdef inline bint put(Writer* writer, char kind, const void* content, size_t size) noexcept:
    if writer.size + 1 + size > writer.limit:
        return False
    writer.data[writer.size] = kind
    memcpy(writer.data + writer.size + 1, content, size)
    writer.size += 1 + size
    return True


cdef inline bint put_length(Writer* writer, char kind, size_t length) noexcept:
    cdef uint16_t stored = length
    return length <= SHORT_CAPACITY and put(writer, kind, &stored, 2)


cdef inline bint put_string(Writer* writer, char kind, const char* content, size_t size) noexcept:
    if not put_length(writer, kind, size) or writer.size + size > writer.limit:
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


cdef inline bint write_text(Writer* writer, PyObject* text) noexcept:
    cdef Py_ssize_t size
    cdef const char* content = utf8_of(text, &size)
    if content == NULL:  # it has a lone surrogate
        PyErr_Clear()
    return content != NULL and put_string(writer, TEXT, content, size)


cdef bint write_numpy(Writer* writer, PyObject* value) noexcept:
    cdef unsigned char index
    cdef Py_buffer view
    cdef bint is_written
    if find_item(<PyObject*>registered, <PyObject*>value.ob_type) != NULL:
        return False
    if <void*>value.ob_type != array_type:
        for index in range(NUMPY_TYPES):
            if <void*>value.ob_type == scalar_types[index]:
                # In numpy's C interface, the number follows the head of the object.
                return put(writer, SCALAR, &index, 1) and put(
                    writer, SCALAR, value + 1, scalar_sizes[index]
                )
        return False
    # One that is read-only may be shared, and then goes by reference.
    if get_buffer(value, &view, PyBUF_CONTIG | PyBUF_FORMAT) < 0:
        PyErr_Clear()
        return False
    allow(writer, view.len)
    is_written = view.len <= SHORT_CAPACITY and write_array(writer, value, &view)
    PyBuffer_Release(&view)
    return is_written


cdef bint write_array(Writer* writer, PyObject* value, Py_buffer* view) noexcept:
    cdef unsigned char index
    cdef int axis
    if not view.format[0] or view.format[1] or not is_new_container(writer, value):
        return False
    if not is_builtin_dtype(<object>value):
        return False
    for index in range(NUMPY_TYPES):
        if (<char*>type_codes)[index] == view.format[0]:
            if not (put(writer, ARRAY, &index, 1) and put_length(writer, ARRAY, view.ndim)):
                return False
            for axis in range(view.ndim):
                if not put_length(writer, ARRAY, view.shape[axis]):
                    return False
            return put(writer, ARRAY, view.buf, view.len)
    return False


cdef inline bint is_builtin_dtype(object array) noexcept:
    """One with metadata has the same buffer."""
    return array.dtype.isbuiltin == 1


cdef bint write(Writer* writer, PyObject* value) noexcept:
    cdef int overflow
    cdef long long whole
    cdef double real
    cdef void* kind = value.ob_type
    if kind == <void*>int:
        whole = PyLong_AsLongLongAndOverflow(value, &overflow)
        return not overflow and put(writer, INT, &whole, 8)
    if value == <void*>None:
        return put(writer, NONE, value, 0)
    if kind == <void*>tuple or kind == <void*>list:
        if (Py_SIZE(value) or kind == <void*>list) and not is_new_container(writer, value):
            return False
        if FREE_THREADED and kind == <void*>list:
            return write_copy(writer, <object>value)
        return write_items(writer, TUPLE if kind == <void*>tuple else LIST, value)
    if kind == <void*>str:
        return PyUnicode_GET_LENGTH(value) <= SHORT_BYTES and write_text(writer, value)
    if kind == <void*>float:
        real = PyFloat_AS_DOUBLE(value)
        return put(writer, FLOAT, &real, 8)
    if value == Py_True or value == Py_False:
        return put(writer, TRUE if value == Py_True else FALSE, value, 0)
    if kind == <void*>bytes:
        allow(writer, Py_SIZE(value))
        return put_string(writer, BYTES, PyBytes_AS_STRING(<object>value), Py_SIZE(value))
    if kind != <void*>dict:
        return array_type != NULL and write_numpy(writer, value)
    if not is_new_container(writer, value):
        return False
    return write_copy(writer, <object>value) if FREE_THREADED else write_pairs(writer, value)


cdef inline bint write_items(Writer* writer, char kind, PyObject* value) noexcept:
    cdef Py_ssize_t index
    if Py_SIZE(value) > SHORT_BYTES or not put_length(writer, kind, Py_SIZE(value)):
        return False
    for index in range(Py_SIZE(value)):
        if not write(writer, PySequence_Fast_ITEMS(value)[index]):
            return False
    return True


cdef inline bint write_pairs(Writer* writer, PyObject* value) noexcept:
    cdef Py_ssize_t index = 0
    cdef PyObject* key
    cdef PyObject* item
    if not put_length(writer, DICT, len(<dict>value)):
        return False
    while PyDict_Next(<object>value, &index, &key, &item):
        if not (write(writer, key) and write(writer, item)):
            return False
    return True


cdef bint write_copy(Writer* writer, object container) noexcept:
    if len(container) > SHORT_BYTES:
        return False
    copy = container.copy()
    if type(copy) is list:
        return write_items(writer, LIST, <PyObject*>copy)
    return write_pairs(writer, <PyObject*>copy)


cdef bytes write_short(object value):
    """None if it is too long, or holds anything else than these kinds."""
    cdef Writer writer
    writer.data[0], writer.size, writer.container_count = SHORT_FORMAT, 1, 0
    writer.limit = SHORT_BYTES
    if not write(&writer, <PyObject*>value):
        return None
    return PyBytes_FromStringAndSize(writer.data, writer.size)


cdef struct Reader:
    const char* at
    size_t left
    int containers
    bint may_import


cdef inline const char* take(Reader* reader, size_t size) except NULL:
    if size > reader.left:
        raise ValueError("A short value is cut off.")
    reader.at += size
    reader.left -= size
    return reader.at - size


cdef Py_ssize_t read_extent(Reader* reader) except -1:
    cdef uint16_t length
    memcpy(&length, take(reader, 3) + 1, 2)
    return length


cdef object read_numpy(Reader* reader, char kind):
    cdef unsigned char index = take(reader, 1)[0]
    cdef const char* content
    if index >= NUMPY_TYPES:
        raise ValueError(f"A short value has the unknown type {index}.")
    if array_type == NULL and not reader.may_import:
        raise ImportError("numpy has yet to be loaded.")
    learn_numpy()
    cdef size_t size = scalar_sizes[index]
    if kind == SCALAR:
        content = take(reader, 1 + size) + 1
        if not index:
            return truth_values[content[0] != 0]
        value = new_instance(<PyTypeObject*>scalar_types[index], 0)
        memcpy(<PyObject*>value + 1, content, size)
        return value
    cdef list shape = [read_extent(reader) for _ in range(read_extent(reader))]
    for extent in shape:
        size = min(size * <size_t>extent, <size_t>1 << 32)
    content = take(reader, 1 + size) + 1
    cdef Block block = allocate(size)  # which is aligned, as the memory of any received array is
    memcpy(block.data, content, size)
    return (<object>array_type)(shape[0] if len(shape) == 1 else shape, dtypes[index], block)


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
    if kind == SCALAR or kind == ARRAY:
        return read_numpy(reader, kind)
    memcpy(&length, take(reader, 2), 2)
    reader.containers += length > 0 and kind != TEXT and kind != BYTES
    if reader.containers > SHORT_CONTAINERS:  # which also bounds the depth
        raise ValueError("A short value has too many containers.")
    if kind == TUPLE or kind == LIST:
        container = PyTuple_New(length) if kind == TUPLE else PyList_New(length)
        for index in range(length):
            item = read(reader)
            Py_INCREF(item)
            PySequence_Fast_ITEMS(<PyObject*>container)[index] = <PyObject*>item
        return container
    if kind == TEXT:
        return PyUnicode_DecodeUTF8(<char*>take(reader, length), length, NULL)
    if kind == BYTES:
        return PyBytes_FromStringAndSize(<char*>take(reader, length), length)
    if kind != DICT:
        raise ValueError(f"A short value has the unknown kind {<int>kind}.")
    cdef dict pairs = {}
    for _ in range(length):
        key = read(reader)
        pairs[key] = read(reader)
    return pairs


cdef object read_short(const char* data, size_t size, bint may_import):
    """Unless it `may_import` numpy, this runs no Python code."""
    cdef Reader reader = Reader(data + 1, size - 1, 0, may_import)
    return read(&reader)
