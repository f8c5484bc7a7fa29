"""Turns a value into the parts of a message, and back. It knows nothing of peers, calls or code.

A small value travels as an outline if it can: see `plain`. All else is pickled. Either is the first
part, and buffers follow as parts of their own. A subclass of Body says how code travels.

All of it runs outside the runtime lock. A Body, a Writer and a Load each belong to one thread.
"""

cimport cython
from cpython.bytes cimport PyBytes_GET_SIZE
from cpython.object cimport PyCallable_Check
from libc.string cimport memcmp

from rpcfast._runtime.lock cimport FREE_THREADED, drop_lock
from rpcfast._serialize.plain cimport (
    describe,
    describe_instance,
    describe_with_class,
    fits_an_outline,
    from_outline,
    marshal_outline,
    outline_of,
)
from rpcfast._serialize.short_values cimport learn_numpy
from rpcfast._serialize.tuning cimport CACHED_TYPES, PLAIN_LENGTH, SPARE_PICKLERS, UNFRAMED_BYTES
from rpcfast._transport.shared_memory.blocks cimport (
    AS_BYTEARRAY,
    copy,
    data_of,
    form_of,
    new_part,
    size_of,
    view_of,
)

import copyreg
import io
import pickle
import types

import cloudpickle

from rpcfast._serialize import everyday, exceptions
from rpcfast._serialize.plain import plain_loader
from rpcfast._transport.shared_memory.blocks import pin
from rpcfast.errors import RpcError


cdef extern from *:
    "static _Thread_local void* current_load;"
    void* current_load

cdef extern from "Python.h":
    bint PyExceptionInstance_Check(object value)
    bint PyModule_Check(object value)

cdef object FunctionType = types.FunctionType, MethodType = types.MethodType
cdef object BuiltinFunctionType = types.BuiltinFunctionType
cdef object dump = pickle.Pickler.dump
cdef object loads = pickle.loads
cdef dict registered = copyreg.dispatch_table
cdef object cloud_override = cloudpickle.Pickler.reducer_override


class Pickler(cloudpickle.Pickler):
    # A dict is much faster than cloudpickle's chain. `Writer.reduce` looks in copyreg's table.
    dispatch_table = {
        kind: reducer
        for kind, reducer in cloudpickle.Pickler.dispatch_table.items()
        if kind not in copyreg.dispatch_table
    }


class Unpickler(pickle.Unpickler):
    """An instance of it can be given a `persistent_load`."""


def add_reducers(dict reducers not None):
    Pickler.dispatch_table.update(reducers)


@cython.final
cdef class Writer:
    """A pickler, with the file and the callbacks that it writes to. It is reused."""

    cdef object pickler
    cdef Body body
    cdef list stream
    cdef list buffers

    def __init__(self):
        self.pickler = Pickler(self, 5, self.take_buffer)
        self.pickler.reducer_override = self.reduce

    def take_buffer(self, buffer):
        self.buffers.append(view_of(buffer))
        return False

    def write(self, data):
        if self.stream and len(data) >= UNFRAMED_BYTES:
            if self.lift(data):
                return
        self.stream.append(data)

    cdef bint lift(self, data) except -1:
        """Move a large bytes or bytearray out of the stream, to be a part of its own."""
        cdef Py_ssize_t size = len(data)
        if type(data) is bytearray:
            opcode = pickle.BYTEARRAY8 + size.to_bytes(8, "little")
        elif type(data) is not bytes:
            return False
        elif size >> 32:
            opcode = pickle.BINBYTES8 + size.to_bytes(8, "little")
        else:
            opcode = pickle.BINBYTES + size.to_bytes(4, "little")
        before = self.stream[-1]
        if type(before) is not bytes or not ends_outside_frame(before, opcode):
            return False
        self.stream[-1] = before[:-len(opcode)] + pickle.NEXT_BUFFER
        self.buffers.append(data if type(data) is bytes else pin(data))
        return True

    cdef bytes dump(self, Body body, object value, list buffers, dict memo):
        self.body, self.stream, self.buffers = body, [], buffers
        try:
            dump(self.pickler, value)
            if memo is not None:
                memo.update(self.pickler.memo.copy())
            if len(self.stream) == 1:
                return self.stream[0]
            return b"".join(self.stream)
        finally:
            self.pickler.clear_memo()
            self.body = self.stream = self.buffers = None

    def reduce(self, value):
        cls = type(value)
        if cls is FunctionType or cls is MethodType or cls is BuiltinFunctionType:
            return self.reduce_code(value)
        if (reducer := registered.get(cls)) is not None:
            return reducer(value)
        if isinstance(value, type) or cls is object or PyModule_Check(value):
            return self.reduce_code(value)
        if cls is Captured:
            return self.body.reduce_captured(<Captured>value)
        if (reducer := self.body.serializer.reducer_for(cls)) is not None:
            if self.body.reduced is not None and id(value) in self.body.reduced:
                return self.body.reduced[id(value)]
            return reducer(value, self.body)
        if PyExceptionInstance_Check(value):
            return exceptions.reduce_error(value)
        if PyCallable_Check(value) and is_wrapper(value):
            return self.reduce_code(value)
        return NotImplemented

    cdef object reduce_code(self, value):
        if type(value) is not MethodType and is_our_own(value):
            return NotImplemented
        reduction = self.body.reduce_code(value)
        return cloud_override(self.pickler, value) if reduction is None else reduction


cdef bint is_our_own(object value) except -1:
    module = None if PyModule_Check(value) else getattr(value, "__module__", None)
    if type(module) is not str or not (module == "rpcfast" or (<str>module).startswith("rpcfast.")):
        return False
    return "<" not in <str>getattr(value, "__qualname__", "<")


cpdef bint is_wrapper(object value) except -1:
    """Whether it is an object that stands in for a function, such as that of `lru_cache`."""
    if not PyCallable_Check(value) or issubclass(type(value), (FunctionType, type, staticmethod)):
        return False
    try:  # getattr and isinstance would wake a lazy proxy
        return "__wrapped__" in object.__getattribute__(value, "__dict__")
    except AttributeError:
        return False


cdef bint ends_outside_frame(bytes written, bytes opcode) except -1:
    """Whether this ends in the opcode itself, and not in a frame whose content looks like it."""
    cdef Py_ssize_t start = 2 if written.startswith(pickle.PROTO) else 0
    if not written.endswith(opcode):
        return False
    if written[start:start + 1] != pickle.FRAME:
        return PyBytes_GET_SIZE(written) - start - len(opcode) < 4  # too short to be framed
    cdef Py_ssize_t frame_end = start + 9 + int.from_bytes(written[start + 1:start + 9], "little")
    return frame_end == PyBytes_GET_SIZE(written) - len(opcode)


cdef class Serializer:
    """`find_reducer(cls)` gives a function of (value, body) like `__reduce__`, or None."""

    def __init__(self, find_reducer):
        self.find_reducer = find_reducer
        self.reducers = {}
        self.spare = []

    def forget_types(self):
        """The cache keeps classes alive."""
        self.reducers.clear()

    cdef object reducer_for(self, object cls):
        reducer = self.reducers.get(cls, self)
        if reducer is self:
            if len(self.reducers) > CACHED_TYPES:
                self.reducers.clear()
            if cls.__module__ == "numpy":
                learn_numpy()
            reducer = self.reducers[cls] = self.find_reducer(cls) or everyday.find_reducer(cls)
        return reducer


cdef inline bint begins_with_class(object reduction) except -1:
    if type(reduction) is not tuple or len(<tuple>reduction) != 2 or not reduction[1]:
        return False
    return isinstance(reduction[1][0], type)


cdef class Body:
    """One value on its way into `parts`."""

    cdef int serialize(self, object value) except -1:
        """Returns the form."""
        drop_lock()
        try:
            # An outline is checked and then written, and only the GIL keeps it still in between.
            if not FREE_THREADED and fits_an_outline(value, self.serializer.reducers):
                if self.add_outline(value):
                    return AS_OUTLINE
            self.add_pickle(value)
            return AS_PICKLE
        finally:
            self.reduced = None

    cdef bint add_outline(self, object value) except -1:
        """False if the value needs pickle after all, which then takes over what is `reduced`."""
        cdef list objects = [], reductions = [], descriptions = [], parts = [None]
        cdef tuple description, class_description = None
        outline = outline_of(value, objects)
        if outline is NotImplemented:
            return False
        last_class = reducer = None
        for each in objects:
            if type(each) is not last_class:
                last_class = type(each)
                if (reducer := self.serializer.reducer_for(last_class)) is None:
                    class_description = describe(self.reduce_class_plainly(last_class), parts)
            if reducer is not None:
                reduction = reducer(each, self)
                reductions.append((each, reduction))
                if begins_with_class(reduction):
                    cls = describe(self.reduce_class_plainly(reduction[1][0]), parts)
                    description = describe_with_class(reduction, cls)
                else:
                    description = describe(reduction, parts)
            elif class_description is not None:
                description = describe_instance(each, class_description)
            else:
                break
            if description is None:
                break
            descriptions.append(description)
        else:
            parts[0] = marshal_outline(outline, descriptions)
        if parts[0] is None:
            self.reduced = {id(each): reduction for each, reduction in reductions}
            self.reduced[None] = objects  # so that no other object takes one of those ids
            return False
        self.parts = parts
        return True

    cdef int add_pickle(self, object value) except -1:
        cdef list buffers = [], spare = self.serializer.spare
        cdef Writer writer
        with cython.critical_section(spare):
            writer = spare.pop() if spare else None
        writer = writer or Writer()
        stream = writer.dump(self, value, buffers, None)
        self.parts = [stream, *buffers]
        # A pickler's memo never shrinks, and a large one is slow to clear.
        if len(stream) < PLAIN_LENGTH and len(spare) < SPARE_PICKLERS:
            spare.append(writer)
        return 0

    cdef int add_pickle_with(self, object value, object persistent_id, dict memo) except -1:
        """`memo`, if given, gets the pickler's. Either may be None."""
        if persistent_id is None and memo is None:
            return self.add_pickle(value)
        cdef list buffers = []
        cdef Writer writer = Writer()
        if persistent_id is not None:
            writer.pickler.persistent_id = persistent_id
        try:
            self.parts = [writer.dump(self, value, buffers, memo), *buffers]
        finally:
            writer.pickler = None  # or the two would keep each other, and the hook, alive
        return 0

    cdef object reduce_code(self, object value):
        """For a function, a method, a class, a module or a bare object. None asks cloudpickle."""
        raise NotImplementedError

    cdef object reduce_class_plainly(self, object cls):
        """A reduction by a `plain_loader`, or None."""
        raise NotImplementedError

    cdef object reduce_captured(self, Captured captured):
        raise NotImplementedError


@cython.final
cdef class Captured:
    """A value in the parts of a message, to be sent or loaded later, any number of times.

    `attachments` has the items of each plugin. `uses`, `catalog` and `kept` are about its code.
    """

    def __eq__(self, other):
        if type(other) is not Captured:
            return NotImplemented
        cdef Captured theirs = other
        if self.size != theirs.size or len(self.parts) != len(theirs.parts):
            return False
        for ours, their in zip(self.parts, theirs.parts):
            if ours is not their and not is_same_part(ours, their):
                return False
        return self.uses == theirs.uses and comparable(self) == comparable(theirs)

    def __hash__(self):
        return hash((self.size, self.parts[0]))

    def to_bytes(self):
        """As one string of bytes, for the caller whose call is served. None if that takes more."""
        return None if self.attachments else self.flatten(self)


cdef bint is_same_part(object first, object second) noexcept:
    cdef size_t size = size_of(first)
    return size == size_of(second) and not memcmp(data_of(first), data_of(second), size)


cdef dict comparable(Captured captured):
    """Values that differ by peer are worked out by functions, which are new each time."""
    return {
        key: len(items) if key == PER_PEER else [getattr(item, "id", id(item)) for item in items]
        for key, items in (captured.attachments or {}).items()
    }


cdef int form_of_any(object part) noexcept:
    """For a part that has arrived, too."""
    return AS_BYTEARRAY if type(part) is bytearray else form_of(part)


cdef list copy_parts(list parts):
    cdef list copies = []
    for part in parts:
        if type(part) is not bytes:
            original, part = part, new_part(form_of_any(part), size_of(part))
            copy(data_of(part), data_of(original), size_of(original))
        copies.append(part)
    return copies


cdef class Load:
    """What the functions that a body names need to know about its message."""

    cdef object run(self, list parts, int form):
        global current_load
        cdef void* outer = current_load
        current_load = <void*>self
        drop_lock()
        try:
            if form == AS_OUTLINE:
                return from_outline(parts)
            return loads(parts[0]) if len(parts) == 1 else loads(parts[0], buffers=parts[1:])
        finally:
            current_load = outer

    cdef tuple run_with(self, list parts, object persistent_load):
        """For a pickle: its value, and the unpickler's memo."""
        global current_load
        unpickler = Unpickler(io.BytesIO(parts[0]), buffers=parts[1:])
        unpickler.persistent_load = persistent_load
        cdef void* outer = current_load
        current_load = <void*>self
        try:
            return unpickler.load(), unpickler.memo.copy()
        finally:
            current_load = outer


cdef Load load_in_progress():
    if current_load == NULL:
        raise RpcError("This pickle is part of a message, and cannot be loaded outside it.")
    return <Load>current_load


cdef tuple attachment_reduction(object key, Py_ssize_t index):
    return _attachment, (key, index)


@plain_loader
def _attachment(key, index):
    return load_in_progress().attachments[key][index]
