"""Packs a value for a peer, and unpacks it: its body, its attachments, and the code that it uses.

This is what each message does while no code has changed. `exchange` and `_code` do the rest. Any
thread may pack and unpack.
"""

cimport cython
from cpython.object cimport PyObject
from libc.string cimport memset

from rpcfast._serialize.pickling cimport (
    AS_OUTLINE,
    AS_PICKLE,
    PER_PEER,
    Load,
    attachment_reduction,
    copy_parts,
)
from rpcfast._serialize.plain cimport from_marshal, to_marshal
from rpcfast._serialize.short_values cimport write_short
from rpcfast._transport.shared_memory.blocks cimport size_of
from rpcfast._wire.frames cimport Header
from rpcfast._rpc.peer cimport Epoch, ExchangeState
from rpcfast._rpc.plugins cimport (
    ATTACHMENTS,
    DELIVERY,
    HAS_ATTACHMENTS,
    OUTLINE,
    PICKLED,
    REQUEST,
    Plugin,
    call_being_served,
)
from rpcfast._rpc.unpacking cimport (
    Unpacking,
    enter,
    find_imported,
    follow_imports,
    new_unpacking,
    own_definition,
    require,
    unflatten,
    uses_from,
)

import socket
from functools import partial as python_partial
from pickle import PickleBuffer
from types import BuiltinFunctionType, FunctionType, MethodType

from rpcfast._code import classes, forms, functions, gathering, sentinels, sources, unsendable
from rpcfast._code.functions import Reduced
from rpcfast._rpc.unpacking import flatten, loaders
from rpcfast._serialize.pickling import add_reducers
from rpcfast.errors import MessageTooLarge, RpcError


cdef extern from "Python.h":
    Py_ssize_t Py_REFCNT(PyObject* value)

cdef enum:
    MAPS_HOST = -3  # a key in a request's meta: the caller's device map moves results on the CPU

cdef list published = sources.published, for_children = sources.for_children
cdef object python_function = FunctionType, partial = python_partial
cdef long long stamps = 0  # one for each message, in which a large global is checked only once

add_reducers(functions.REDUCERS | sentinels.REDUCERS)


cdef dict meta_of(Message message):
    return None if message.meta is None else from_marshal(message.meta)


cdef inline int form_in(int flags) noexcept:
    return AS_PICKLE if flags & PICKLED else AS_OUTLINE


cdef inline long long next_stamp() noexcept:
    global stamps
    stamps += 1
    return stamps


cdef CodeReference reference_to(Packer packer, Receivers receivers, long long stamp, target):
    """None for what goes by value."""
    cdef CodeReference reference = receivers.references.get(<size_t><void*>target)
    if reference is not None and reference.is_current(packer, stamp):
        return reference
    return gathering.Gatherer(receivers, packer, stamp, loaders).reference_to(target)


cdef CodeReference reference_to_globals(Payload payload, function):
    code = function.__code__
    cdef CodeReference reference = payload.receivers.references.get(<size_t><void*>code)
    if reference is not None and type(reference.target) is tuple:
        if reference.target[1] is function.__globals__:
            if reference.is_current(payload.serializer, payload.stamp):
                return reference
    gatherer = gathering.Gatherer(payload.receivers, payload.serializer, payload.stamp, loaders)
    return gatherer.reference_to_globals(function)


@cython.final
cdef class Placeholder:
    """Loads as one of a message's values that differ by peer."""

    cdef Py_ssize_t index

    def __reduce__(self):
        return attachment_reduction(PER_PEER, self.index)


@cython.final
cdef class Payload(Body):
    """An outgoing message while it is packed. A reducer gets it as its second argument.

    `peer` is None for a value that is captured. `maps_host` says that the caller's device map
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
        follow_imports()
        cdef int form = self.serialize(value)
        cdef size_t limit = (<Packer>self.serializer).max_bytes
        self.flags = PICKLED if form == AS_PICKLE else OUTLINE
        for part in self.parts:
            self.size += size_of(part)
        if self.size > limit:
            receiver = "" if self.peer is None else f" for {self.peer.name!r}"
            raise MessageTooLarge(
                f"A message of {self.size:,} bytes{receiver} is over the limit of {limit:,}. "
                "Send it in pieces, or raise max_message_bytes."
            )
        return 0

    cdef int use(self, CodeReference reference) except -1:
        self.needs_catalog |= reference.needs_catalog
        if reference.uses is not None:
            if self.uses is None:
                self.uses = []
            self.uses.append(reference.uses)
            if self.references is not None:
                self.references.append(reference)
        return 0

    cdef object reduce_code(self, object value):
        cdef CodeReference reference
        if self.code_reducer is not None:
            return self.code_reducer(value)
        kind = type(value)
        if kind is object:
            return sentinels.reduce(value, False)
        if kind is MethodType and forms.by_name(value) is None:
            return NotImplemented
        reference = reference_to(<Packer>self.serializer, self.receivers, self.stamp, value)
        if reference is not None:
            self.use(reference)
            return NotImplemented if reference.is_left_to_pickle else reference.reduction
        if kind is BuiltinFunctionType:
            return NotImplemented
        if kind is not python_function:
            reduce = classes.reduce_other if isinstance(value, type) else functions.reduce_wrapper
            return reduce(value)
        # It has no name, so it takes the globals that it uses along, unless it is a decorator's.
        found = functions.module_globals(value)
        if found is None or (found[0] and "__wrapped__" not in value.__dict__):
            reference = reference_to_globals(self, value)
            self.use(reference)
            return functions.reduce_function(value, Reduced(reference.reduction), None)
        module, variables = found
        if sources.is_users(module):
            self.needs_catalog, variables = True, Reduced((loaders.imported, (module, "__dict__")))
        return functions.reduce_function(value, variables, None)

    cdef object reduce_class_plainly(self, object cls):
        cdef CodeReference reference
        reference = reference_to(<Packer>self.serializer, self.receivers, self.stamp, cls)
        if reference is None:
            return None
        self.use(reference)
        return reference.reduction

    cdef object reduce_captured(self, Captured captured):
        if self.is_global:
            raise TypeError("a task or a call that is in progress cannot be pickled")
        attachments = None
        if captured.attachments is not None:
            attachments = {
                key: [reattach(self, key, item, captured.has_arrived) for item in items]
                for key, items in captured.attachments.items()
            }
        self.needs_catalog |= captured.uses is not None
        if captured.uses:
            self.uses = [*(self.uses or ()), *captured.uses]
        numbers = None if captured.uses is None else [uses.id for uses in captured.uses]
        parts = [
            part if type(part) is bytes or type(part) is bytearray else PickleBuffer(part)
            for part in captured.parts
        ]
        return loaders.captured, (parts, captured.form, attachments, numbers, captured.catalog)

    cdef int address(self) except -1:
        """Deliver the code that this peer lacks, and add the meta that is for it alone."""
        cdef dict exported, plugins = (<Packer>self.serializer).plugins
        if self.uses is not None or self.needs_catalog or for_children[0] is not None:
            self.size += deliver_code(self)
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
        self.meta = self.uses = None
        return 0


cdef size_t deliver_code(Payload payload) except? 0:
    """Returns how many bytes that took, which count against the window with the call."""
    cdef ExchangeState exchange = payload.peer.exchange
    cdef Uses uses
    catalog = None
    if not payload.is_reply:
        catalog = published[0] if payload.needs_catalog else for_children[0]
    if catalog is None and payload.uses is None:
        return 0
    if exchange is not None and (catalog is None or catalog is exchange.catalog_sent):
        if payload.uses is None:
            return 0
        for uses in payload.uses:
            if uses.id not in exchange.sent:
                break
        else:
            return 0
    exchanges = (<Packer>payload.serializer).exchanges
    return exchanges.of(payload.peer).deliver(payload.uses or (), catalog)


cdef object reattach(Payload payload, int key, item, bint has_arrived):
    if key != PER_PEER:
        return Reduced(attachment_reduction(key, add_attachment(payload, key, item)))
    return item if has_arrived else payload.per_peer(item)


cdef Py_ssize_t add_attachment(Payload payload, int key, item) except -1:
    if payload.attachments is None:
        payload.attachments = {}
    cdef list items = payload.attachments.setdefault(key, [])
    items.append(item)
    return len(items) - 1


cdef inline Receivers receivers_of(Packer packer, Peer peer):
    return packer.any_receivers if peer.receivers is None else peer.receivers


cdef inline Payload new_payload(Packer packer, Peer peer, bint is_reply, long long stamp):
    cdef Payload payload = set_receiver(Payload.__new__(Payload), packer, peer, is_reply)
    payload.stamp = stamp
    if peer is not None:
        payload.receivers = receivers_of(packer, peer)
    return payload


cdef inline Payload short_payload(Packer packer, Peer peer, bint is_reply, bytes data):
    """Making a payload would take as long as filling it, so the last one is used again."""
    if packer.last_short is None or Py_REFCNT(<PyObject*>packer.last_short) > 1:
        packer.last_short = Payload.__new__(Payload)
    cdef Payload payload = packer.last_short
    payload.parts, payload.size, payload.flags = [data], len(data), 0
    payload.meta = payload.uses = None
    payload.needs_catalog = False
    return set_receiver(payload, packer, peer, is_reply)


cdef inline Payload set_receiver(Payload payload, Packer packer, Peer peer, bint is_reply):
    payload.serializer, payload.peer, payload.is_reply = packer, peer, is_reply
    cdef set mapped = packer.host_mapping_callers if is_reply else packer.host_mapped_callees
    payload.maps_host = len(mapped) and peer is not None and peer.name in mapped
    return payload


cdef inline Payload filled(Packer packer, Peer peer, value, bint is_reply, long long stamp):
    cdef Payload payload
    cdef bytes data = write_short(value)
    if data is not None and <size_t>len(data) <= packer.max_bytes:
        return short_payload(packer, peer, is_reply, data)
    payload = new_payload(packer, peer, is_reply, stamp)
    payload.fill(value)
    return payload


cdef inline CodeReference named(Packer packer, Receivers receivers, long long stamp, function):
    """None if the function must be packed with its arguments."""
    if type(function) is not python_function and type(function) not in other_named_kinds:
        return None
    cdef CodeReference reference = reference_to(packer, receivers, stamp, function)
    return reference if reference is not None and reference.name is not None else None


cdef Captured captured_from(Payload payload, int form, list parts):
    cdef Captured captured = Captured.__new__(Captured)
    captured.parts, captured.form, captured.attachments = parts, form, payload.attachments
    captured.flatten = flatten
    for part in parts:
        captured.size += size_of(part)
    return captured


@cython.final
cdef class Packer(Serializer):
    """The agent sets `exchanges`, which delivers code, before the first message."""

    def __init__(self, dict plugins, find_reducer, size_t max_bytes):
        Serializer.__init__(self, find_reducer)
        self.plugins = plugins
        self.max_bytes = max_bytes
        self.any_receivers = gathering.new_receivers()
        self.host_mapped_callees, self.host_mapping_callers = set(), set()
        follow_imports()

    cdef Payload pack(self, Peer peer, object value, bint is_reply):
        cdef Payload payload = filled(self, peer, value, is_reply, next_stamp())
        payload.address()
        return payload

    cdef Payload pack_request(self, Peer peer, function, tuple args, dict kwargs, str label):
        """With a label, an interceptor at the callee may add arguments, or supply the function."""
        cdef CodeReference reference = None
        cdef Payload payload
        cdef bytes target = None
        cdef long long stamp = next_stamp()
        follow_imports()
        # Taken apart, so that the function goes by its name and the rest as short as it can.
        if label is None and type(function) is partial and not function.__dict__:
            args, keywords = function.args + args, function.keywords
            function, kwargs = function.func, keywords | (kwargs or {}) if keywords else kwargs
        if label is None and type(function) is MethodType and forms.by_name(function) is None:
            function, args = function.__func__, (function.__self__,) + args
        if function is None:
            if label is not self.last_label:
                self.last_label, self.last_target = label, (":" + label).encode("utf-8", "replace")
            target = self.last_target
        elif (reference := named(self, receivers_of(self, peer), stamp, function)) is not None:
            target = reference.name
        body = (args, kwargs, function) if target is None else (args, kwargs)
        try:
            payload = filled(self, peer, body, False, stamp)
        except Exception as error:
            self.name_argument(error, function, args, kwargs)
            raise
        payload.target = target
        if reference is not None:
            payload.use(reference)
        payload.address()
        return payload

    cdef list pack_for_all(self, list peers, function, tuple args, dict kwargs):
        """A request's payload for each peer. They share their parts, which are made once."""
        cdef Peer peer
        if len(peers) < 2:
            return [self.pack_request(peer, function, args, kwargs, "") for peer in peers]
        cdef Payload payload, common = new_payload(self, peers[0], False, next_stamp())
        cdef list payloads = []
        follow_imports()
        common.peers, common.receivers = peers, self.exchanges.common_receivers(peers)
        common.maps_host = any([peer.name in self.host_mapped_callees for peer in peers])
        cdef CodeReference reference = named(self, common.receivers, common.stamp, function)
        if reference is not None:
            common.use(reference)
        try:
            common.fill((args, kwargs, function) if reference is None else (args, kwargs))
        except Exception as error:
            self.name_argument(error, function, args, kwargs)
            raise
        for peer in peers:
            payload = new_payload(self, peer, False, common.stamp)
            payload.parts, payload.flags, payload.size = common.parts, common.flags, common.size
            payload.attachments, payload.uses = common.attachments, common.uses
            payload.needs_catalog = common.needs_catalog
            payload.target = None if reference is None else reference.name
            payload.address()
            payloads.append(payload)
        return payloads

    def name_argument(self, error, function, args, kwargs):
        """Add to an error from packing a call which argument, and which part of it, is at fault."""
        unsendable.name_argument(error, function, args, kwargs, self._try_packing)

    def _try_packing(self, value):
        cdef Payload payload = new_payload(self, None, False, next_stamp())
        payload.receivers, payload.takes_no_gradients = self.any_receivers, True
        payload.add_pickle(value)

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
        cdef bint is_request = message.header.kind == REQUEST
        cdef bint is_plain = not message.header.flags & (PICKLED | OUTLINE)
        if meta is not None and MAPS_HOST in meta:
            self.host_mapping_callers.add(peer.name)
        if message.epoch is not None and (is_request or not is_plain):
            if not message.epoch.is_applied:
                message.epoch.applied.wait()
            if is_request and peer.exchange is not None and peer.exchange.is_parents:
                if not call_being_served().is_system:
                    require(peer, "")
        if is_plain:
            return from_marshal(message.gather_parts()[0])
        cdef CallInfo call = call_being_served() if is_request else None
        cdef Load load = new_unpacking(self.exchanges, peer, call)
        load.attachments = attachments
        return load.run(message.gather_parts(), form_in(message.header.flags))

    cdef object resolve(self, CallInfo info, FunctionName name):
        """Call it after `unpack`, which waits for the code."""
        if name.uses is not None:
            return enter(self.exchanges, info.peer, info, uses_from(info.peer, name.uses), None)
        if name.offer is not None:
            return own_definition(self.exchanges, info.peer, name.offer, True)
        if not info.is_system:
            require(info.peer, name.module)
        try:
            return find_imported(name.module, name.path)
        except (ImportError, AttributeError) as error:
            raise RpcError(
                f"The callee, on host {socket.gethostname()!r}, cannot find {name.module}."
                f"{name.label}: {error}. An installed package must be installed there too."
            ) from error

    cpdef object capture(self, object value, bint lasting=False):
        """The value and the code that it uses as they are now, to be sent in any later message.

        Plain data gives bytes. A `lasting` one takes the source of the user's modules along.
        """
        cdef bytes data = write_short(value)
        if data is not None:
            return data
        follow_imports()
        cdef Payload payload = new_payload(self, None, False, next_stamp())
        payload.receivers, payload.references = self.exchanges.receivers_of_all(), []
        cdef CodeReference reference = None
        if not lasting:
            reference = named(self, payload.receivers, payload.stamp, value)
        if reference is not None and reference.captured is not None:
            return reference.captured
        payload.fill(value)
        cdef Captured captured
        captured = captured_from(payload, form_in(payload.flags), copy_parts(payload.parts))
        if payload.needs_catalog:
            captured.uses = tuple(payload.uses or ())
        # Results may name its classes, which must then be there.
        captured.kept = [(each.target, each.snapshot, each.costly) for each in payload.references]
        if lasting:
            captured.catalog = sources.lasting_catalog()
        elif reference is not None:
            reference.captured = captured
        return captured

    cpdef object restore(self, object captured, bint consume=False):
        """The value for `capture`. The mirror is then as it was captured, for the served call.

        With `consume` the value takes over the buffers, so this must be the last time.
        """
        if type(captured) is bytes:
            if (<bytes>captured)[0]:
                return from_marshal(captured)
            return unflatten(self.exchanges, captured)
        cdef Captured value = <Captured?>captured
        cdef CallInfo call = call_being_served()
        cdef Peer peer = None if call is None else call.peer
        cdef Unpacking load = new_unpacking(self.exchanges, peer, call)
        load.attachments = arrived_attachments(self, value)
        load.uses = {uses.id: uses for uses in value.uses or ()}
        if value.catalog is not None:
            load.catalog = value.catalog
            self.exchanges.keep_modules(value.catalog, load.peer)
        elif call is not None and call.peer.exchange is not None and call.peer.exchange.is_parents:
            require(call.peer, "")
        return load.run(value.parts if consume else copy_parts(value.parts), value.form)

    def dump_form(self, value, reduce_code, persistent_id, bint keep, bint with_gradients):
        """For the mirror: a name's value, pickled, and with `keep` the pickler's memo."""
        cdef Payload payload = new_payload(self, None, False, 0)
        cdef dict memo = {} if keep else None
        payload.code_reducer, payload.is_global = reduce_code, True
        payload.takes_no_gradients = not with_gradients
        payload.add_pickle_with(value, persistent_id, memo)
        parts = copy_parts(payload.parts) if keep else payload.parts
        return captured_from(payload, AS_PICKLE, parts), memo

    def load_form(self, Captured form not None, persistent_load):
        cdef Load load = new_unpacking(self.exchanges, None, None)
        load.attachments = arrived_attachments(self, form)
        return load.run_with(copy_parts(form.parts), persistent_load)

    def own_memory(self, Captured form not None):
        """Copy what it has in its sender's shared memory, which must not be held for long."""
        form.parts = copy_parts(form.parts)

    def send_delivery(self, Peer peer not None, value):
        """Returns its size."""
        cdef Header header
        cdef Payload payload = new_payload(self, peer, False, 0)
        payload.maps_host = False
        payload.fill(value)
        payload.is_reply = True  # it is itself what a request would bring
        payload.address()
        memset(&header, 0, sizeof(Header))
        header.kind, header.flags = DELIVERY, payload.flags
        peer.link.send(&header, payload.meta_bytes(), None, payload.parts, False)
        payload.confirm()
        return payload.size

    def load_delivery(self, Peer peer not None, Epoch epoch not None):
        cdef Message message = epoch.message
        epoch.message = None
        return self.unpack(peer, message, meta_of(message))


cdef dict arrived_attachments(Packer packer, Captured captured):
    if captured.has_arrived or captured.attachments is None or PER_PEER not in captured.attachments:
        return captured.attachments
    own = packer.exchanges.own_peer()
    return captured.attachments | {PER_PEER: [make(own) for make in captured.attachments[PER_PEER]]}


cdef tuple other_named_kinds = (type(Packer.dump_form), BuiltinFunctionType, type)
