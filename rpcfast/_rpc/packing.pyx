"""Packs a value for a peer: its body, its attachments, and what the peer has of our code.

`peer.known_definitions` holds the numbers that a peer has acknowledged: versions of definitions
and of class copies, and the stamp of our report on modules. Any thread may pack and unpack.
"""

cimport cython
from cpython.object cimport PyObject
from libc.string cimport memcpy

from rpcfast._serialize.pickling cimport (
    AS_OUTLINE,
    AS_PICKLE,
    AS_PLAIN,
    Load,
    Reference,
    attachment_reduction,
    follow_changes,
    own_match,
    reference_to,
)
from rpcfast._serialize.plain cimport from_marshal, to_marshal
from rpcfast._serialize.short_values cimport write_short
from rpcfast._transport.shared_memory.blocks cimport data_of, form_of, new_part, size_of
from rpcfast._rpc.plugins cimport ATTACHMENTS, HAS_ATTACHMENTS, OUTLINE, PICKLED, Plugin

import importlib
import sys
from functools import partial
from types import BuiltinFunctionType, FunctionType

from rpcfast._serialize import code_updates
from rpcfast.errors import MessageTooLarge, RpcError


cdef extern from "Python.h":
    Py_ssize_t Py_REFCNT(PyObject* value)

cdef enum:
    CODE_REPORT = -2  # a key in a request's meta
    MAPS_HOST = -3  # another: the caller's device map moves results that are on the CPU
    PER_PEER = 0  # the key of attachments that belong to no plugin

cdef list published = code_updates.published
cdef dict modules = sys.modules
cdef frozenset nothing_known = frozenset()
cdef object python_function = FunctionType


cdef dict meta_of(Message message):
    return None if message.meta is None else from_marshal(message.meta)


cdef inline int form_in(int flags) noexcept:
    return AS_PICKLE if flags & PICKLED else AS_OUTLINE if flags & OUTLINE else AS_PLAIN


@cython.final
cdef class Placeholder:
    """Loads as one of a message's values that differ by peer."""

    cdef Py_ssize_t index

    def __reduce__(self):
        return attachment_reduction(PER_PEER, self.index)


@cython.final
cdef class Payload(Body):
    """An outgoing message while it is packed. A reducer gets it as its second argument.

    `peer` is None for `Packer.dumps` without one. `maps_host` says that the caller's device map
    names the CPU, so that host tensors cannot go the short way.
    """

    def attach(self, Plugin plugin not None, item):
        """Return what a reducer returns for an item that `plugin` is to carry."""
        return attachment_reduction(plugin.key, add_attachment(self, plugin.key, item))

    def per_peer(self, make):
        """Stand in, among a reduction's arguments, for the plain value `make(peer)`."""
        if self.peers is None and self.peer is not None:
            return make(self.peer)
        cdef Placeholder placeholder = Placeholder.__new__(Placeholder)
        placeholder.index = add_attachment(self, PER_PEER, make)
        return placeholder

    cdef int fill(self, object value) except -1:
        follow_changes()
        cdef int form = self.serialize(value)
        cdef size_t limit = (<Packer>self.serializer).max_bytes
        self.flags = PICKLED if form == AS_PICKLE else OUTLINE if form == AS_OUTLINE else 0
        for part in self.parts:
            self.size += size_of(part)
        if self.size > limit:
            receiver = "" if self.peer is None else f" for {self.peer.name!r}"
            raise MessageTooLarge(
                f"A message of {self.size:,} bytes{receiver} is over the limit of {limit:,}. "
                "Send it in pieces, or raise max_message_bytes."
            )
        return 0

    cdef int address(self) except -1:
        """Add the meta that is for this peer alone."""
        cdef dict exported, plugins = (<Packer>self.serializer).plugins
        if not self.is_reply and self.known is not None:
            latest = <tuple>published[0]
            if latest[0] is not None and latest[0] not in self.known:
                self.put_meta(CODE_REPORT, latest)
        if self.maps_host and not self.is_reply:
            self.put_meta(MAPS_HOST, None)
        if self.attachments is None:
            return 0
        exported = {}
        for key, items in self.attachments.items():
            if key == PER_PEER:
                exported[key] = [make(self.peer) for make in items]
            else:
                exported[key] = plugins[key].export(self.peer, items)
        self.flags |= HAS_ATTACHMENTS
        return self.put_meta(ATTACHMENTS, exported)

    cdef int put_meta(self, int key, object data) except -1:
        if self.meta is None:
            self.meta = {}
        self.meta[key] = data
        return 0

    cdef bytes meta_bytes(self):
        return None if self.meta is None else write_short(self.meta) or to_marshal(self.meta)

    cdef int confirm(self) except -1:
        """The message has been sent."""
        cdef dict plugins
        if self.attachments is not None:
            plugins = (<Packer>self.serializer).plugins
            for key, exported in self.meta[ATTACHMENTS].items():
                if key != PER_PEER:
                    (<Plugin>plugins[key]).on_exported(self.attachments[key], exported)
        self.meta = None
        return 0


cdef Py_ssize_t add_attachment(Payload payload, int key, item) except -1:
    if payload.attachments is None:
        payload.attachments = {}
    cdef list items = payload.attachments.setdefault(key, [])
    items.append(item)
    return len(items) - 1


cdef inline Payload new_payload(Packer packer, Peer peer, bint is_reply):
    return set_receiver(Payload.__new__(Payload), packer, peer, is_reply)


cdef inline Payload short_payload(Packer packer, Peer peer, bint is_reply, bytes data):
    """Making a payload would take as long as filling it, so the last one is used again."""
    if packer.last_short is None or Py_REFCNT(<PyObject*>packer.last_short) > 1:
        packer.last_short = Payload.__new__(Payload)
    cdef Payload payload = packer.last_short
    payload.parts, payload.size, payload.flags, payload.meta = [data], len(data), 0, None
    payload.maps_host = False
    return set_receiver(payload, packer, peer, is_reply)


cdef inline Payload set_receiver(Payload payload, Packer packer, Peer peer, bint is_reply):
    payload.serializer, payload.peer, payload.is_reply = packer, peer, is_reply
    payload.known = nothing_known if peer is None else peer.known_definitions
    cdef set names = packer.host_mapping_callers if is_reply else packer.host_mapped_callees
    payload.maps_host = len(names) and peer is not None and peer.name in names
    return payload


@cython.final
cdef class LoadFromPeer(Load):
    cdef Packer packer
    cdef Peer peer

    cdef int acknowledge(self, object version) except -1:
        if self.peer is not None:
            self.packer.notify(self.peer, version)
        return 0


cdef Load new_load(Packer packer, Peer peer):
    cdef LoadFromPeer load = LoadFromPeer.__new__(LoadFromPeer)
    load.packer, load.peer = packer, peer
    load.known = None if peer is None else peer.known_definitions
    return load


@cython.final
cdef class FunctionName:
    """What `Packer.target_of` gave, at the callee; or `:label`."""

    def __init__(self, bytes name not None):
        self.module, _, self.label = name.decode().partition(":")
        if self.module == "__main__":
            self.label, _, version = self.label.rpartition("#")
            self.version = int(version)
        self.label = sys.intern(self.label)  # which attributes are found faster by
        self.path = [sys.intern(each) for each in self.label.split(".")]


@cython.final
cdef class Packer(Serializer):
    """`notify(peer, data)` hands the data to `notice` of the peer's packer."""

    def __init__(self, dict plugins, find_reducer, notify, size_t max_bytes):
        Serializer.__init__(self, find_reducer)
        self.plugins = plugins
        self.notify = notify
        self.max_bytes = max_bytes
        self.host_mapped_callees, self.host_mapping_callers = set(), set()

    def notice(self, Peer peer not None, data):
        """A number to acknowledge, its negative to take that back, or a stale module's name."""
        known = peer.known_definitions
        if type(data) is str:
            code_updates.warn_of_stale(data, peer.name)
        elif known is not None and data < 0:
            known.discard(-data)
        elif known is not None:
            known.add(data)
            known.discard(data - 1)  # revisions and stamps count up

    cdef bytes target_of(self, Peer peer, object function):
        """The name by which the peer finds this very function, or None if it must be packed."""
        if type(function) is not python_function and type(function) not in other_named_kinds:
            return None
        follow_changes()
        cdef Reference reference = reference_to(function)
        if reference is None:
            return None
        if reference.version is None or peer.known_definitions is None:
            return reference.name
        return reference.name if reference.version in peer.known_definitions else None

    cdef bytes target_for_label(self, str label):
        """The target of a request whose function an interceptor at the callee supplies."""
        follow_changes()
        if label is not self.last_label:
            target = (":" + label).encode("utf-8", "replace")
            self.last_label, self.last_target = label, target
        return self.last_target

    cdef object resolve(self, Peer peer, FunctionName name):
        """Call it after `unpack`, which may reload modules."""
        if name.version is not None and (match := own_match(name.version)) is not None:
            if match.is_unfit:
                self.notify(peer, -name.version)
                raise match.error()
            return match.target
        try:
            found = modules.get(name.module) if name.imported else None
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

    cdef Payload pack(self, Peer peer, object value, bint is_reply):
        """For a request, `target_of` or `target_for_label` must come first."""
        cdef Payload payload
        cdef bytes data = write_short(value)
        if data is not None and <size_t>len(data) <= self.max_bytes:
            payload = short_payload(self, peer, is_reply, data)
        else:
            payload = new_payload(self, peer, is_reply)
            payload.fill(value)
        payload.address()
        return payload

    cdef list pack_for_all(self, list peers, object value):
        """A request's payload for each peer. They share their parts, which are made once."""
        cdef Peer peer
        if len(peers) < 2:
            return [self.pack(peer, value, False) for peer in peers]
        cdef Payload payload, common = new_payload(self, peers[0], False)
        cdef list payloads = []
        common.peers, common.all_known = peers, [peer.known_definitions for peer in peers]
        common.maps_host = any([peer.name in self.host_mapped_callees for peer in peers])
        common.fill(value)
        for peer in peers:
            payload = new_payload(self, peer, False)
            payload.parts, payload.flags, payload.size = common.parts, common.flags, common.size
            payload.attachments = common.attachments
            payload.address()
            payloads.append(payload)
        return payloads

    cdef dict adopt(self, Peer peer, dict meta):
        """Take the attachments. They are in the meta, which arrives even if the parts do not."""
        if meta is None or ATTACHMENTS not in meta:
            return None
        return {
            key: items if key == PER_PEER else self.plugins[key].adopt(peer, items)
            for key, items in meta[ATTACHMENTS].items()
        }

    cdef object unpack(self, Peer peer, Message message, dict meta):
        """Without attachments this can be repeated."""
        cdef dict attachments = self.adopt(peer, meta)
        if meta is not None and MAPS_HOST in meta:
            self.host_mapping_callers.add(peer.name)
        if meta is not None and CODE_REPORT in meta:
            stamp, report = meta[CODE_REPORT]
            code_updates.receive(report, peer.name, partial(self.notify, peer))
            self.notify(peer, stamp)
        if not message.header.flags & (PICKLED | OUTLINE):
            return from_marshal(message.gather_parts()[0])
        cdef Load load = new_load(self, peer)
        load.attachments = attachments
        return load.run(message.gather_parts(), form_in(message.header.flags))

    def dumps(self, Peer peer, value, bint is_reply, size_t limit):
        """A value as one string of bytes, for a peer or, with None, for any.

        None if it is larger than the limit, or holds what only a message can carry.
        """
        cdef Payload payload = new_payload(self, peer, is_reply)
        payload.fill(value)
        if payload.attachments is not None or payload.size > limit:
            return None
        if not payload.flags:
            return payload.parts[0]
        parts = [(form_of(part), data_of(part)[:size_of(part)]) for part in payload.parts]
        return b"\0" + to_marshal((payload.flags, parts))  # marshal never begins with that

    def loads(self, Peer peer, bytes data not None):
        """The value for `dumps`. `peer` is the one that made it, or None."""
        cdef bytes content
        if data[0]:
            return from_marshal(data)
        flags, contents = from_marshal(data[1:])
        cdef list parts = []
        for form, content in contents:
            part = new_part(form, len(content))
            memcpy(data_of(part), <char*>content, len(content))
            parts.append(part)
        return new_load(self, peer).run(parts, form_in(flags))


cdef tuple other_named_kinds = (type(Packer.notice), BuiltinFunctionType, type)
