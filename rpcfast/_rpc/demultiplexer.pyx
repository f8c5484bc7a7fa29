"""Hands each message of one peer to the caller, the callee or the control thread."""

cimport cython

from rpcfast._transport.link cimport Inbox
from rpcfast._transport.message cimport Message
from rpcfast._rpc.call cimport Call
from rpcfast._rpc.callee cimport Callee
from rpcfast._rpc.caller cimport Caller
from rpcfast._serialize.plain cimport from_marshal
from rpcfast._rpc.peer cimport Peer
from rpcfast._rpc.plugins cimport (
    CANCEL,
    CREDIT,
    GAVE_UP,
    INTERRUPT,
    ITEM,
    ITEMS,
    NOTICE,
    REPLY,
    REQUEST,
    STARTED,
)
from rpcfast._rpc.stream cimport StreamCall, item_completed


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
        cdef Call call
        if kind == REQUEST:
            return self.callee.request_arrived(self.peer, message)
        if kind == REPLY:
            return 0 if message.transfer is not None else self.completed(message)
        if kind == ITEMS or kind == ITEM:
            call = self.caller.pending_call(self.peer, message)
            return (<StreamCall>call).item_arrived(message) if type(call) is StreamCall else 0
        if kind == CREDIT:
            return self.callee.credit_arrived(self.peer, message.header.id, message.header.depth)
        if kind == CANCEL or kind == GAVE_UP or kind == INTERRUPT:
            return self.callee.withdraw(self.peer, message.header.id, kind)
        if kind == STARTED:
            call = self.caller.pending_call(self.peer, message)
            return 0 if call is None else call.heard_of_start()
        if kind != NOTICE or message.meta is None:
            raise ValueError(f"messages of kind {kind} are unknown")
        notice = self.peer, message.header.id, from_marshal(message.meta)
        return self.caller.control.mailbox.post(self.on_notice, notice)

    cdef int completed(self, Message message) except -1:
        if message.header.kind == REQUEST:
            return self.callee.request_completed(message)
        if message.header.kind == REPLY:
            return self.caller.reply_arrived(self.peer, message)
        return item_completed(message)
