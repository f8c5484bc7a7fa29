"""Finds the code that a message names: in a module, in the mirror, or among a peer's own.

This is what each message does while no code has changed. `exchanges` does the rest. Any thread may
call in.
"""

cimport cython
from libc.string cimport memcpy

from rpcfast._code.references cimport Hold, enter_quickly, hold_for
from rpcfast._code.snapshots cimport Snapshot
from rpcfast._serialize.pickling cimport Captured, form_of_any, load_in_progress
from rpcfast._serialize.plain cimport from_marshal, to_marshal
from rpcfast._transport.shared_memory.blocks cimport data_of, new_part, size_of
from rpcfast._rpc.peer cimport ExchangeState
from rpcfast._rpc.plugins cimport call_being_served

import importlib
import sys
from types import SimpleNamespace

from rpcfast._code import forms, gathering, peers, sources
from rpcfast._code.versions import Offer
from rpcfast._serialize.plain import plain_loader

cdef list revision = sources.revision
cdef dict modules = sys.modules
cdef set imported = set()  # the modules whose import is known to have ended
cdef dict matches = peers.matches
cdef Snapshot imports = None


cdef int follow_imports() except -1:
    global imports
    if imports is None or not imports.holds():
        imports = gathering.follow_imports()
        imported.clear()  # one may be under way again
    return 0


@cython.final
cdef class Unpacking(Load):
    """`call` is the one whose request is loaded. `uses` has those of a captured value, by id."""

    cdef Uses find_uses(self, object number):
        return self.uses[number] if self.uses is not None else uses_from(self.peer, number)


cdef Unpacking new_unpacking(object exchanges, Peer peer, CallInfo call):
    cdef Unpacking load = Unpacking.__new__(Unpacking)
    load.exchanges, load.peer, load.call = exchanges, peer, call
    return load


cdef Uses uses_from(Peer peer, object number):
    cdef ExchangeState exchange = peer.exchange
    cdef Uses uses = None if exchange is None else exchange.uses.get(number)
    if uses is None and exchange is None:
        raise peer.lost_error("Loading the code of a message")
    return exchange.find_dropped(number) if uses is None else uses


cdef object enter(object exchanges, Peer peer, CallInfo call, Uses uses, object catalog):
    """Bring the mirror to what the code uses, and return that code."""
    cdef Hold hold = None
    if call is not None and not call.finished:
        if call.hold is None:
            call.hold = hold_for(call)
        hold = call.hold
    if catalog is None and (value := enter_quickly(uses, hold)) is not None:
        return value
    return exchanges.enter(peer, uses, hold, catalog)


cdef int end_hold(CallInfo info) except -1:
    cdef Hold hold = info.hold
    info.hold = None
    return 0 if hold is None else hold.end()


cdef int require(Peer peer, str module) except -1:
    """Let this be the caller's version of the module, or raise."""
    cdef ExchangeState exchange = peer.exchange
    if exchange is not None and exchange.catalog is not None:
        follow_imports()
        if exchange.required_at != revision[0] or module not in exchange.required:
            exchange.require((module,))
    return 0


cdef object own_definition(object exchanges, Peer peer, offer, bint is_called):
    match = matches.get(offer[1])
    if match is None or not (<Snapshot>match.snapshot).holds():
        if (match := peers.own(offer)) is None:
            if peer is not None and not offer.by_source:
                exchanges.of(peer).tell(-offer.digest)
            raise peers.no_match(offer)
    if is_called:
        for module in <tuple>match.modules:
            require(peer, module)
    return match.target


cdef object find_imported(str module, list path):
    found = modules.get(module)
    if found is None or module not in imported:
        found = importlib.import_module(module)  # which waits for one that another thread has begun
        imported.add(module)
    for attribute in path:
        found = getattr(found, attribute)
    return found


@plain_loader
def _mirrored(number, token=None):
    """The root of a Uses, or with a token another class in it."""
    cdef Unpacking load = <Unpacking?>load_in_progress()
    uses = load.uses.get(number) if load.uses is not None else None
    root = uses  # if that is a class: see `flatten`
    if not isinstance(root, type):
        root = enter(load.exchanges, load.peer, load.call, load.find_uses(number), load.catalog)
    return root if token is None else forms.class_of(token)


@plain_loader
def _shared(path, digest, by_source):
    cdef Unpacking load = <Unpacking?>load_in_progress()
    offer = Offer(path, digest, by_source)
    return own_definition(load.exchanges, load.peer, offer, load.call is not None)


@plain_loader
def _imported(module, path):
    cdef Unpacking load = <Unpacking?>load_in_progress()
    if load.catalog is not None:
        load.exchanges.require_kept(load.catalog, (module,))
    elif load.call is not None:
        require(load.call.peer, module)
    return find_imported(module, path.split(".") if path else [])


def _captured(list parts, int form, dict attachments, list numbers, catalog):
    cdef Unpacking load = <Unpacking?>load_in_progress()
    cdef Captured captured = Captured.__new__(Captured)
    captured.parts, captured.form, captured.attachments = parts, form, attachments
    captured.has_arrived, captured.catalog, captured.flatten = True, catalog, flatten
    for part in parts:
        captured.size += size_of(part)
    if numbers is not None:
        captured.uses = tuple([load.find_uses(number) for number in numbers])
    return captured


def flatten(Captured captured):
    """A class that the caller has sent is named by its token, and needs no delivery."""
    cdef CallInfo call = call_being_served()
    cdef dict tokens = {}
    cdef Uses uses
    for uses in captured.uses or ():
        exchange = None if call is None else call.peer.exchange
        if exchange is None or not exchange.has_sent_class(uses):
            return None
        tokens[uses.id] = uses.root.key[0]
    parts = [(form_of_any(part), data_of(part)[:size_of(part)]) for part in captured.parts]
    return b"\0" + to_marshal((captured.form, parts, tokens))  # marshal never begins with that


cdef object unflatten(object exchanges, bytes data):
    cdef bytes content
    form, contents, tokens = from_marshal(data[1:])
    cdef list parts = []
    for kind, content in contents:
        part = new_part(kind, len(content))
        memcpy(data_of(part), <char*>content, len(content))
        parts.append(part)
    cdef Unpacking load = new_unpacking(exchanges, None, None)
    load.uses = {number: forms.class_of(token) for number, token in (<dict>tokens).items()}
    return load.run(parts, form)


loaders = SimpleNamespace(imported=_imported, mirrored=_mirrored, shared=_shared,
                          captured=_captured)


@cython.final
cdef class FunctionName:
    """A request's target, at the callee: `module:path`, or `:label` with no function.

    In `__main__`, `#` and the number of a Uses follow, or `@` and the rest of an Offer.
    """

    def __init__(self, bytes name not None):
        self.module, _, self.label = name.decode().partition(":")
        if self.module == "__main__":
            label, _, number = self.label.rpartition("#")
            if number.isdecimal():
                self.label, self.uses = label, int(number)
            else:
                self.label, digest, by_source = self.label.rsplit("@", 2)
                self.offer = Offer(self.label, int(digest), by_source == "1")
        self.label = sys.intern(self.label)  # which attributes are found faster by
        self.path = [sys.intern(each) for each in self.label.split(".")]
