"""Turns a request's outcome into its reply. Whatever fails on the way, some reply is sent."""

from libc.string cimport memset

from rpcfast._runtime.clock cimport now
from rpcfast._wire.frames cimport Header
from rpcfast._rpc.peer cimport Peer
from rpcfast._rpc.plugins cimport ERROR, ERROR_REPORT, REPLY, Interceptor

import logging
from types import AsyncGeneratorType, GeneratorType

from rpcfast._serialize import exceptions

log = logging.getLogger("rpcfast")


cdef int conclude(CallInfo info) except -1:
    cdef Interceptor interceptor
    for interceptor in reversed(info.interceptors):
        try:
            interceptor.conclude(info)
        except BaseException as problem:
            info.error = problem
    return 0


cdef Payload pack_outcome(Packer packer, CallInfo info):
    if info.error is None:
        try:
            return packer.pack(info.peer, info.value, True)
        except BaseException as problem:
            if isinstance(info.value, (GeneratorType, AsyncGeneratorType)):
                info.error = TypeError(
                    f"{info.name()} returned a generator, which cannot be sent as a result. To "
                    "read its items, use rpcfast.stream(to, func, args) or rref.stream().method()."
                )
            else:
                note = f"Raised in packing the result of {info.name()}."
                info.error = exceptions.noted(problem, note)
    return pack_error(packer, info.peer, info.error)


cdef Payload pack_error(Packer packer, Peer peer, error):
    cdef Payload payload = None
    try:
        summary, text = exceptions.report(error)
    except BaseException:  # its own __str__, say
        summary = text = f"{type(error).__qualname__}, which could not be printed"
    if exceptions.can_travel(error):
        try:
            payload = packer.pack(peer, error, True)
        except BaseException as problem:
            text += f"(The error itself could not be sent: {problem!r})"
    if payload is None:
        payload = packer.pack(peer, None, True)
    payload.flags |= ERROR
    payload.put_meta(ERROR_REPORT, (summary, text))
    return payload


cdef int send_reply(Packer packer, CallInfo info, Payload payload,
                    unsigned long long released) except -1:
    cdef Peer peer = info.peer
    cdef Header header
    if info.interceptors is not None:
        info.sent, info.reply_bytes = now(), payload.size
        add_reply_data(info, payload)
    memset(&header, 0, sizeof(Header))
    header.kind, header.id, header.flags, header.released = REPLY, info.id, payload.flags, released
    try:
        peer.link.send(&header, payload.meta_bytes(), None, payload.parts, False)
    except Exception as problem:
        payload = pack_error(packer, peer, problem)
        header.flags = payload.flags
        peer.link.send(&header, payload.meta_bytes(), None, payload.parts, False)
    peer.messages_sent += 1
    return payload.confirm()


cdef int add_reply_data(CallInfo info, Payload payload) except -1:
    cdef Interceptor interceptor
    for interceptor in reversed(info.interceptors):
        try:
            data = interceptor.reply_data(info)
        except Exception:
            log.exception("Internal error at the end of a request")
        else:
            if data is not None:
                payload.put_meta(interceptor.key, data)
    return 0


cdef int tell_replied(CallInfo info) except -1:
    cdef Interceptor interceptor
    for interceptor in info.interceptors:
        try:
            interceptor.replied(info)
        except Exception:
            log.exception("Internal error after a reply")
    return 0
