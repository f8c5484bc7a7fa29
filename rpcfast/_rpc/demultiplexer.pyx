"""Hands each message of one peer to the caller, the callee or the control thread."""

cimport cython

from rpcfast._transport.link cimport Inbox
from rpcfast._transport.message cimport Message
from rpcfast._rpc.callee cimport Callee
from rpcfast._rpc.caller cimport Caller
from rpcfast._serialize.plain cimport from_marshal
from rpcfast._rpc.peer cimport Peer
from rpcfast._rpc.plugins cimport CANCEL, NOTICE, REPLY, REQUEST, TOO_LATE


@cython.final
cdef class Demultiplexer(Inbox):
    """`on_notice(peer, key, data)` runs on the control thread."""

    cdef Peer peer
    cdef Caller caller
    cdef Callee callee
    cdef object on_notice

    def __init__(self, Peer peer, Caller caller, Callee callee, on_notice):
        self.peer = peer
        self.caller = caller
        self.callee = callee
        self.on_notice = on_notice

    cdef int arrived(self, Message message) except -1:
        cdef int kind = message.header.kind
        if kind == REQUEST:
            return self.callee.request_arrived(self.peer, message)
        if kind == REPLY:
            return 0 if message.transfer is not None else self.completed(message)
        if kind == CANCEL:
            return self.callee.cancel(self.peer, message.header.id)
        if kind == TOO_LATE:
            return self.caller.too_late(self.peer, message.header.id)
        if kind != NOTICE or message.meta is None:
            raise ValueError(f"messages of kind {kind} are unknown")
        notice = self.peer, message.header.id, from_marshal(message.meta)
        return self.caller.loop.mailbox.post(self.on_notice, notice)

    cdef int completed(self, Message message) except -1:
        if message.header.kind == REQUEST:
            return self.callee.request_completed(message)
        return self.caller.reply_arrived(self.peer, message)
