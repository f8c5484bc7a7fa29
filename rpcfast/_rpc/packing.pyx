"""Turns a value into the parts of a message, and back.

A small value goes through marshal if it can: see `plain`. A hollow one has its descriptions as the
second part. All else is pickled, into the first part. Buffers follow as parts of their own.
"""

cimport cython
from cpython.bytes cimport PyBytes_GET_SIZE

from rpcfast._transport.blocks cimport size_of, view_of
from rpcfast._serialize.plain cimport (
    PLAIN_LENGTH,
    describe,
    from_hollow,
    from_marshal,
    to_hollow,
    to_marshal,
)
from rpcfast._rpc.plugins cimport ATTACHMENTS, HAS_ATTACHMENTS, HOLLOW, PICKLED, Plugin

import copyreg
import importlib
import pickle
import sys
from types import BuiltinFunctionType, FunctionType

import cloudpickle

from rpcfast._transport.blocks import pin
from rpcfast._serialize import definitions, exceptions
from rpcfast._serialize.plain import plain_loader
from rpcfast.errors import MessageTooLarge, RpcError


cdef extern from *:
    "static _Thread_local void* current_load;"
    void* current_load

cdef enum:
    UNFRAMED_BYTES = 65536  # pickle hands larger strings of bytes to its file uncopied
    CACHED_TYPES = 1024
    CACHED_TARGETS = 4096
    PER_PEER = 0  # the key of attachments that belong to no plugin

cdef object dump = pickle.Pickler.dump
cdef object loads = pickle.loads
cdef dict copyreg_table = copyreg.dispatch_table
cdef object cloud_override = cloudpickle.Pickler.reducer_override


cdef dict meta_of(Message message):
    return None if message.meta is None else from_marshal(message.meta)


class Pickler(cloudpickle.Pickler):
    dispatch_table = dict(cloudpickle.Pickler.dispatch_table)


@cython.final
cdef class Writer:
    """A pickler, with the file and the callbacks that it writes to. Reused, by one thread."""

    cdef object pickler
    cdef Payload payload
    cdef list stream
    cdef list buffers  # None while writing a definition by value, which keeps its buffers in line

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

    cdef bytes dump(self, Payload payload, object value, list buffers):
        self.payload, self.stream, self.buffers = payload, [], buffers
        try:
            dump(self.pickler, value)
            if len(self.stream) == 1:
                return self.stream[0]
            return b"".join(self.stream)
        finally:
            self.pickler.clear_memo()
            self.pickler.globals_ref.clear()
            self.payload = self.stream = self.buffers = None

    def reduce(self, value):
        cls = type(value)
        if cls is FunctionType or isinstance(value, type):
            return self.reduce_definition(value)
        reducer = self.payload.packer.reducer_for(cls)
        if reducer is not None:
            if self.payload.reduced is not None and id(value) in self.payload.reduced:
                return self.payload.reduced[id(value)]
            return reducer(value, self.payload)
        reducer = copyreg_table.get(cls)
        if reducer is not None:
            return reducer(value)
        if isinstance(value, BaseException):
            return exceptions.reduce_error(value)
        return NotImplemented

    cdef object reduce_definition(self, value):
        module = getattr(value, "__module__", None)
        if type(module) is str and (<str>module).partition(".")[0] == "rpcfast" and (
            "<" not in <str>value.__qualname__
        ):
            return NotImplemented
        if not definitions.is_main_definition(value):
            return cloud_override(self.pickler, value)
        digest = definitions.digest(value)
        if all([knows(peer, digest) for peer in self.payload.peers or [self.payload.peer]]):
            return _named_definition, (value.__qualname__,)
        if self.buffers is None:
            return cloud_override(self.pickler, value)
        try:
            by_value = Writer().dump(self.payload, value, None)
        except Exception as error:
            by_value = f"{type(error).__name__}: {error}"  # it matters only if the peer lacks it
        return _either_definition, (value.__qualname__, digest, by_value)


cdef bint knows(Peer peer, digest) except -1:
    return peer.known_definitions is None or digest in peer.known_definitions


cdef bint ends_outside_frame(bytes written, bytes opcode) except -1:
    """Whether this ends in the opcode itself, and not in a frame whose content looks like it."""
    cdef Py_ssize_t start = 2 if written.startswith(pickle.PROTO) else 0
    if not written.endswith(opcode):
        return False
    if written[start:start + 1] != pickle.FRAME:
        return PyBytes_GET_SIZE(written) - start - len(opcode) < 4  # too short to be framed
    cdef Py_ssize_t frame_end = start + 9 + int.from_bytes(written[start + 1:start + 9], "little")
    return frame_end == PyBytes_GET_SIZE(written) - len(opcode)


@cython.final
@cython.freelist(16)
cdef class Payload:
    """An outgoing message while it is packed. A reducer gets it as its second argument."""

    def attach(self, Plugin plugin not None, item):
        """Return what a reducer returns for an item that `plugin` is to carry."""
        if self.attachments is None:
            self.attachments = {}
        items = self.attachments.setdefault(plugin.key, [])
        items.append(item)
        return _attachment, (plugin.key, len(items) - 1)

    def per_peer(self, make):
        """Stand in, among a reduction's arguments, for the plain value `make(peer)`."""
        if self.peers is None:
            return make(self.peer)
        if self.attachments is None:
            self.attachments = {}
        items = self.attachments.setdefault(PER_PEER, [])
        items.append(make)
        return Placeholder(len(items) - 1)

    cdef int fill(self, object value) except -1:
        cdef list others = []
        hollow = to_hollow(value, self.packer.reducers, others)
        if hollow is not None and not others:
            self.parts = [hollow]
        elif hollow is None or not self.add_hollow(hollow, others):
            self.add_pickle(value)
        self.reduced = None
        return self.measure()

    cdef int export(self) except -1:
        cdef dict exported = {}
        for key, items in self.attachments.items():
            if key == PER_PEER:
                exported[key] = [make(self.peer) for make in items]
            else:
                exported[key] = self.packer.plugins[key].export(self.peer, items)
        self.flags |= HAS_ATTACHMENTS
        return self.put_meta(ATTACHMENTS, exported)

    cdef bint add_hollow(self, bytes hollow, list others) except -1:
        """False if the value needs pickle after all, which then takes over what is `reduced`."""
        cdef list descriptions = [], parts = [hollow, None]
        self.reduced = {}
        for other in others:
            reduction = self.packer.reducer_for(type(other))(other, self)
            self.reduced[id(other)] = reduction
            if (description := describe(reduction, parts)) is None:
                return False
            descriptions.append(description)
        parts[1] = to_marshal(descriptions)
        self.flags, self.parts = HOLLOW, parts
        return True

    cdef int add_pickle(self, object value) except -1:
        cdef list buffers = [], spare = self.packer.spare
        cdef Writer writer = spare.pop() if spare else Writer()
        stream = writer.dump(self, value, buffers)
        self.flags, self.parts = PICKLED, [stream, *buffers]
        # A pickler's memo never shrinks, and a large one is slow to clear.
        if len(stream) < PLAIN_LENGTH and len(spare) < 8:
            spare.append(writer)
        return 0

    cdef int measure(self) except -1:
        self.size = 0
        for part in self.parts:
            self.size += size_of(part)
        if self.size > self.packer.max_bytes:
            raise MessageTooLarge(
                f"A message of {self.size:,} bytes for {self.peer.name!r} is over the limit of "
                f"{self.packer.max_bytes:,}. Send it in pieces, or raise max_message_bytes."
            )
        return 0

    cdef int put_meta(self, int key, object data) except -1:
        if self.meta is None:
            self.meta = {}
        self.meta[key] = data
        return 0

    cdef bytes meta_bytes(self):
        return None if self.meta is None else to_marshal(self.meta)

    cdef int confirm(self) except -1:
        """The message has been sent."""
        if self.attachments is not None:
            for key, exported in self.meta[ATTACHMENTS].items():
                if key != PER_PEER:
                    (<Plugin>self.packer.plugins[key]).on_exported(self.attachments[key], exported)
        return 0


class Placeholder:
    def __init__(self, index):
        self.index = index

    def __reduce__(self):
        return _attachment, (PER_PEER, self.index)


@cython.final
cdef class FunctionName:
    """What `Packer.target_of` gave, at the callee; or `:label`."""

    def __init__(self, bytes name not None):
        self.module, _, self.label = name.decode().partition(":")
        self.path = self.label.split(".")


@cython.final
cdef class Load:
    """What the functions named in a pickle need to know about its message."""

    cdef Packer packer
    cdef Peer peer
    cdef dict attachments


cdef Load load_in_progress():
    if current_load == NULL:
        raise RpcError("This pickle is part of a message, and cannot be loaded outside it.")
    return <Load>current_load


@plain_loader
def _attachment(key, index):
    return load_in_progress().attachments[key][index]


def _named_definition(path):
    return definitions.load("__main__", path)


def _either_definition(path, digest, by_value):
    cdef Load load = load_in_progress()
    own = definitions.own_version(path, digest)
    if own is not None:
        load.packer.on_known_definition(load.peer, digest)
        return own
    if type(by_value) is str:
        raise RpcError(
            f"This worker lacks __main__.{path}, and it could not be sent by value ({by_value}). "
            "Define it on both workers, or in a module that both can import."
        )
    return loads(by_value)


cdef tuple named_kinds = (FunctionType, type(_attachment), BuiltinFunctionType, type)


cdef object load_objects(Load load, list parts, bint is_hollow):
    global current_load
    cdef void* outer = current_load
    current_load = <void*>load
    try:
        if is_hollow:
            return from_hollow(parts)
        return loads(parts[0]) if len(parts) == 1 else loads(parts[0], buffers=parts[1:])
    finally:
        current_load = outer


@cython.final
cdef class Packer:
    """`find_reducer(cls)` gives a function of (value, payload) that works like `__reduce__`, or
    None. `on_known_definition(peer, digest)` hears when a definition came by value needlessly."""

    def __init__(self, dict plugins, find_reducer, on_known_definition, size_t max_bytes):
        self.plugins = plugins
        self.find_reducer = find_reducer
        self.on_known_definition = on_known_definition
        self.max_bytes = max_bytes
        self.reducers = {}
        self.spare = []
        self.targets = {}

    def notice(self, Peer peer not None, data):
        """On the control thread, with what the peer's packer gave to its callback."""
        if peer.known_definitions is not None:
            peer.known_definitions.add(data)

    cdef bytes target_of(self, Peer peer, object function):
        """The name by which the peer finds this very function, or None if it must be packed."""
        if type(function) not in named_kinds:
            return None
        cdef tuple entry = self.targets.get(function)
        if entry is None:
            if definitions.is_main_definition(function):
                entry = f"__main__:{function.__qualname__}".encode(), definitions.digest(function)
            elif (path := definitions.import_path(function)) is not None:
                entry = ":".join(path).encode(), None
            else:
                return None
            if len(self.targets) >= CACHED_TARGETS:
                self.targets.clear()
            self.targets[function] = entry
        return entry[0] if entry[1] is None or knows(peer, entry[1]) else None

    cdef object resolve(self, Peer peer, FunctionName name):
        """Call it after `unpack`."""
        try:
            found = sys.modules.get(name.module) if name.imported else None
            if found is None:
                # This also waits for an import that another thread has begun.
                found = importlib.import_module(name.module)
                name.imported = True
            for attribute in name.path:
                found = getattr(found, attribute)
        except (ImportError, AttributeError) as error:
            raise RpcError(
                f"The callee cannot find {name.module}.{name.label}: {error}. A function of a "
                "module is sent by name, so both workers must be able to import it."
            ) from error
        return found

    cdef object reducer_for(self, object cls):
        reducer = self.reducers.get(cls, self)
        if reducer is self:
            if len(self.reducers) > CACHED_TYPES:
                self.reducers.clear()
            reducer = self.reducers[cls] = self.find_reducer(cls)
        return reducer

    cdef Payload pack(self, Peer peer, object value, bint is_reply):
        cdef Payload payload = Payload.__new__(Payload)
        payload.packer, payload.peer, payload.is_reply = self, peer, is_reply
        payload.fill(value)
        if payload.attachments is not None:
            payload.export()
        return payload

    cdef list pack_for_all(self, list peers, object value):
        """A request's payload for each peer. They share their parts, which are made once."""
        if len(peers) < 2:
            return [self.pack(peer, value, False) for peer in peers]
        cdef Payload payload, common = Payload.__new__(Payload)
        cdef list payloads = []
        common.packer, common.peer, common.peers = self, peers[0], peers
        common.fill(value)
        for peer in peers:
            payload = Payload.__new__(Payload)
            payload.packer, payload.peer, payload.attachments = self, peer, common.attachments
            payload.parts, payload.flags, payload.size = common.parts, common.flags, common.size
            if payload.attachments is not None:
                payload.export()
            payloads.append(payload)
        return payloads

    cdef dict adopt(self, Peer peer, dict meta):
        """Take the attachments. They are in the meta, which arrives even if the parts do not."""
        if meta is None or ATTACHMENTS not in meta:
            return None
        exported = meta[ATTACHMENTS]
        return {
            key: items if key == PER_PEER else self.plugins[key].adopt(peer, items)
            for key, items in exported.items()
        }

    cdef object unpack(self, Peer peer, Message message, dict meta):
        """Without attachments this can be repeated."""
        if not message.header.flags & (PICKLED | HOLLOW):
            return from_marshal(message.gather_parts()[0])
        cdef Load load = Load.__new__(Load)
        load.packer, load.peer = self, peer
        load.attachments = self.adopt(peer, meta)
        return load_objects(load, message.gather_parts(), message.header.flags & HOLLOW)
