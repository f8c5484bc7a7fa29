"""Turns a value into the parts of a message, and back. It knows nothing of peers or calls.

A small value goes through marshal if it can: see `plain`. All else is pickled. Either is the first
part, and buffers follow as parts of their own. How a function or class travels is decided here
from cached answers; `definitions` and `class_copies` work those out.

The GIL guards the caches. A Body, a Writer and a Load each belong to one thread.
"""

cimport cython
from cpython.bytes cimport PyBytes_GET_SIZE
from cpython.object cimport Py_TPFLAGS_HEAPTYPE, PyCallable_Check, PyTypeObject

from rpcfast._serialize.plain cimport (
    NEEDS_NOTHING,
    NEEDS_OUTLINE,
    classify,
    describe,
    describe_instance,
    from_marshal,
    from_outline,
    marshal_outline,
    outline_of,
    to_marshal,
)
from rpcfast._serialize.tuning cimport (
    CACHED_REFERENCES,
    CACHED_TYPES,
    PLAIN_LENGTH,
    SPARE_PICKLERS,
    UNFRAMED_BYTES,
)
from rpcfast._transport.shared_memory.blocks cimport view_of

import copyreg
import pickle
import sys
import types

import cloudpickle

from rpcfast._serialize import (
    class_copies,
    code_updates,
    definitions,
    exceptions,
    function_copies,
    names,
)
from rpcfast._serialize.plain import plain_loader
from rpcfast._transport.shared_memory.blocks import pin
from rpcfast.errors import RpcError


cdef extern from *:
    "static _Thread_local void* current_load;"
    void* current_load

cdef extern from "Python.h":
    bint PyExceptionInstance_Check(object value)

cdef object FunctionType = types.FunctionType
cdef object dump = pickle.Pickler.dump
cdef object loads = pickle.loads
cdef dict registered = copyreg.dispatch_table
cdef dict accepted = definitions.accepted
cdef object cloud_override = cloudpickle.Pickler.reducer_override
cdef dict references = {}  # by id
cdef dict revisions = {}  # (snapshot, record) for each lasting class that goes by value, by id
cdef Snapshot modules = None
cdef object modules_key = None


class Pickler(cloudpickle.Pickler):
    # A dict is much faster than cloudpickle's chain. `Writer.reduce` looks in copyreg's table.
    dispatch_table = {
        kind: reducer
        for kind, reducer in cloudpickle.Pickler.dispatch_table.items()
        if kind not in copyreg.dispatch_table
    } | function_copies.REDUCERS


cdef int follow_changes() except -1:
    """Notice imports, reloads, a new `sys.path` and `register_pickle_by_value`."""
    global modules, modules_key
    if modules is None or modules.is_partial or not modules.holds():
        snapshot, key = code_updates.refresh()
        if key != modules_key:
            references.clear()
        modules, modules_key = snapshot, key
    return 0


@cython.final
cdef class Reference:
    """The name of a function or class, for as long as the snapshot holds."""


cdef Reference reference_to(object target):
    """None if no name leads to it."""
    key = <size_t><void*>target
    cdef Reference reference = references.get(key)
    if reference is not None and not reference.snapshot.is_partial and reference.snapshot.holds():
        return reference
    if type(target) is FunctionType and target.__name__ == "<lambda>":
        return None
    reference = Reference.__new__(Reference)
    reference.target = target
    if (path := names.main_path(target)) is not None:
        definition = definitions.Definition(target, path)
        code_updates.note_settings(definition.classes)
        for module in definition.modules:
            code_updates.note_module(module)
        reference.snapshot, reference.offer = definition.snapshot, definition.offer
        reference.version = definition.version
        reference.name = f"__main__:{path}#{reference.version}".encode()
        reference.reduction = _own, (reference.version, path)
    elif (found := names.import_path(target)) is not None:
        reference.snapshot = Snapshot()
        names.watch(reference.snapshot, *found)
        code_updates.note_module(found[0])
        reference.name = ":".join(found).encode()
        reference.reduction = _imported, found
    else:
        references.pop(key, None)
        return None
    if len(references) >= CACHED_REFERENCES:
        references.clear()
    references[key] = reference
    return reference


cdef object revised_record(object cls):
    cdef Snapshot snapshot
    key = <size_t><void*>cls
    if (entry := revisions.get(key)) is not None:
        snapshot, record = <tuple>entry
        if not snapshot.is_partial and snapshot.holds() and record.is_lasting:
            return record
    record = class_copies.record_of(cls)
    snapshot = record.revise(cls)
    if record.is_lasting:
        revisions[key] = snapshot, record
    return record


cdef tuple short_reduction(Body body, object cls):
    """For a class that the receiver is known to have."""
    cdef Reference reference = reference_to(cls)
    if reference is not None and body.has_definition(reference.version):
        return reference.reduction
    if not (<PyTypeObject*>cls).tp_flags & Py_TPFLAGS_HEAPTYPE:
        return None
    record = revised_record(cls)
    return (_kept_class, (record.token,)) if body.has_copy(record) else None


@cython.final
cdef class Writer:
    """A pickler, with the file and the callbacks that it writes to. It is reused."""

    cdef object pickler
    cdef Body body
    cdef list stream
    cdef list buffers  # None while writing a copy of a definition, which keeps its buffers in line

    def __init__(self):
        self.pickler = Pickler(self, 5, self.take_buffer)
        self.pickler.reducer_override = self.reduce

    def take_buffer(self, buffer):
        if self.buffers is None:
            return True
        self.buffers.append(view_of(buffer))
        return False

    def write(self, data):
        if self.buffers is not None and self.stream and len(data) >= UNFRAMED_BYTES:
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

    cdef bytes dump(self, Body body, object value, list buffers):
        self.body, self.stream, self.buffers = body, [], buffers
        try:
            dump(self.pickler, value)
            if len(self.stream) == 1:
                return self.stream[0]
            return b"".join(self.stream)
        finally:
            self.pickler.clear_memo()
            self.pickler.globals_ref.clear()
            self.body = self.stream = self.buffers = None

    def reduce(self, value):
        cls = type(value)
        if cls is FunctionType:
            return self.reduce_definition(value)
        if (reducer := registered.get(cls)) is not None:
            return reducer(value)
        if isinstance(value, type):
            return self.reduce_definition(value)
        if (reducer := self.body.serializer.reducer_for(cls)) is not None:
            if self.body.reduced is not None and id(value) in self.body.reduced:
                return self.body.reduced[id(value)]
            return reducer(value, self.body)
        if PyExceptionInstance_Check(value):
            return exceptions.reduce_error(value)
        if PyCallable_Check(value) and names.is_wrapper(value):
            return self.reduce_definition(value)
        return NotImplemented

    cdef object reduce_definition(self, value):
        module = getattr(value, "__module__", None)
        if type(module) is str and (module == "rpcfast" or (<str>module).startswith("rpcfast.")):
            if "<" not in <str>getattr(value, "__qualname__", "<"):
                return NotImplemented
        cdef Reference reference = reference_to(value)
        if reference is not None and reference.version is None:
            is_ordinary = reference.reduction[1][1] == getattr(value, "__qualname__", None)
            return NotImplemented if is_ordinary else reference.reduction
        if reference is not None and self.body.has_definition(reference.version):
            return reference.reduction
        if isinstance(value, type):
            return self.reduce_class(value, reference)
        if reference is not None and self.buffers is not None:
            return _own_or_copy, (reference.version, reference.offer, self.copy_of(value))
        if type(value) is FunctionType:
            return function_copies.reduce_function(value, cloud_override(self.pickler, value))
        return function_copies.reduce_wrapper(value)

    cdef object reduce_class(self, cls, Reference reference):
        if not (<PyTypeObject*>cls).tp_flags & Py_TPFLAGS_HEAPTYPE:
            return cloud_override(self.pickler, cls)
        record = revised_record(cls)
        if self.body.has_copy(record):
            return _kept_class, (record.token,)
        header = record.header(None if reference is None else (reference.version, reference.offer))
        if self.buffers is not None:
            return _class_or_copy, (header, cls.__qualname__, self.copy_of(cls))
        reduction = cloud_override(self.pickler, cls)
        if reduction is NotImplemented or len(reduction) == 2:  # one of Python's own
            return reduction
        make, arguments, contents = class_copies.reduce_class(cls, reduction)
        state = header, record.changed, contents
        return _empty_class, (header, make, arguments), state, None, None, _fill_class

    cdef object copy_of(self, definition):
        """A pickle of its own, or why there is none: that matters only if the receiver needs it."""
        try:
            return Writer().dump(self.body, definition, None)
        except Exception as error:
            return f"{type(error).__name__}: {error}"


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
        code_updates.start()

    cdef object reducer_for(self, object cls):
        reducer = self.reducers.get(cls, self)
        if reducer is self:
            if len(self.reducers) > CACHED_TYPES:
                self.reducers.clear()
            reducer = self.reducers[cls] = self.find_reducer(cls)
        return reducer


cdef class Body:
    """One value on its way into `parts`."""

    cdef int serialize(self, object value) except -1:
        """Returns the form."""
        cdef int need = classify(value, self.serializer.reducers)
        if need == NEEDS_NOTHING:
            plain = to_marshal(value)
            self.parts = [plain]
            return AS_PLAIN
        try:
            if need == NEEDS_OUTLINE and self.add_outline(value):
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
                    class_description = describe(short_reduction(self, last_class), parts)
            if reducer is not None:
                reduction = reducer(each, self)
                reductions.append((each, reduction))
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
        cdef Writer writer = spare.pop() if spare else Writer()
        stream = writer.dump(self, value, buffers)
        self.parts = [stream, *buffers]
        # A pickler's memo never shrinks, and a large one is slow to clear.
        if len(stream) < PLAIN_LENGTH and len(spare) < SPARE_PICKLERS:
            spare.append(writer)
        return 0

    cdef bint has_definition(self, object version) except -1:
        if version is None:
            return True
        if self.all_known is None:
            return self.known is None or version in self.known
        return all([known is None or version in known for known in self.all_known])

    cdef bint has_copy(self, object record) except -1:
        """A receiver is listed with the token alone if the class is its own."""
        if not record.is_lasting:
            return False
        token = record.token
        version = token + record.revision
        for known in self.all_known or (self.known,):
            if known is None or not (version in known or token in known):
                return False
        return True


cdef class Load:
    """What the functions that a body names need to know about its message."""

    cdef int acknowledge(self, object version) except -1:
        """Tell the sender that it need not send this again."""
        return 0

    cdef object run(self, list parts, int form):
        global current_load
        if form == AS_PLAIN:
            return from_marshal(parts[0])
        cdef void* outer = current_load
        current_load = <void*>self
        try:
            if form == AS_OUTLINE:
                return from_outline(parts)
            return loads(parts[0]) if len(parts) == 1 else loads(parts[0], buffers=parts[1:])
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


@plain_loader
def _imported(module, path):
    return names.load(module, path)


cdef object own_match(object version):
    """None for a version from another Python, whose code can be neither compared nor sent."""
    match = accepted.get(version)
    if match is not None and not (<Snapshot>match.bindings).holds():
        match.refresh()
    return match


@plain_loader
def _own(version, path):
    match = own_match(version)
    if match is None:
        return names.load("__main__", path)
    if match.is_unfit:
        load_in_progress().acknowledge(-version)
        raise match.error()
    return match.target


cdef object accept(version, offer):
    if definitions.accept(version, offer) is None:
        return None
    match = own_match(version)
    if match.is_unfit:
        return None
    load_in_progress().acknowledge(version)
    return match.target


cdef object load_copy(path, copy):
    if type(copy) is str:
        raise RpcError(
            f"This worker lacks __main__.{path} or has another version of it, and it could not be "
            f"sent by value ({copy}). Define it alike on both workers, or in a module that both "
            "can import."
        )
    return loads(copy)


def _own_or_copy(version, offer, copy):
    own = accept(version, offer)
    return load_copy(offer[0], copy) if own is None else own


cdef int note_copy(record, header) except -1:
    cdef Load load = load_in_progress()
    if header.offer is not None and not record.is_original:
        record.offer = header.offer
    if record.is_lasting:
        if header.is_original and load.known is not None:
            load.known.add(record.token)
        load.acknowledge(record.token + header.revision)
    return 0


def _class_or_copy(tuple fields, path, copy):
    header = class_copies.Header(*fields)
    if header.offer is not None and (own := accept(header.offer[0], header.offer[1])) is not None:
        return own
    record = class_copies.find(header.token)
    if record is not None and (cls := record.recall(header.revision)) is not None:
        note_copy(record, header)
        return cls
    return load_copy(path, copy)


def _empty_class(tuple fields, make, arguments):
    header = class_copies.Header(*fields)
    if header.offer is not None and (own := accept(header.offer[0], header.offer[1])) is not None:
        return own
    return class_copies.empty_class(header, make, arguments)


def _fill_class(cls, tuple state):
    fields, changed, contents = state
    header = class_copies.Header(*fields)
    record = class_copies.find(header.token)
    if record is not None and record.cls() is cls:
        record.fill(header.revision, changed, contents)
        note_copy(record, header)


@plain_loader
def _kept_class(token):
    record = class_copies.find(token)
    offer = record.offer
    # A script that every worker runs may have reached the class statement here since.
    if offer is not None and offer[1][0].partition(".")[0] in sys.modules["__main__"].__dict__:
        if (own := accept(offer[0], offer[1])) is not None:
            return own
    return record.cls()
