"""Carries descriptors in messages, among them those of shared files.

A message has only a descriptor's id. The sender holds the descriptor until the receiver says that
it has it, and a receiver that lacks it asks the sender to *supply* it:

- On the same host, it is passed over a Unix socket.
- A shared file is copied to the first worker of another host that asks, and that worker passes it
  to the others there. Anything else cannot leave its host, and loading the message raises.

A receiver keeps a file that it was supplied until the supplier has dropped its own, so the bytes go
once, however many calls name them. It keeps none that it had already, so no cycle can form.

`_lock` guards the tables. It is never held during a call, and finalizers do not take it.
"""

import contextlib
import os
import sys
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

from rpcfast._config.options import Options
from rpcfast._rpc.agent import SHARE, Agent, Reducer
from rpcfast._rpc.packing import Payload
from rpcfast._rpc.peer import Peer
from rpcfast._rpc.plugins import CallInfo, Interceptor, Plugin
from rpcfast._runtime.future import Future
from rpcfast._serialize.exceptions import Reduction
from rpcfast._share import descriptors, inherited
from rpcfast._share.descriptors import Descriptor
from rpcfast._transport.addresses import machine_id
from rpcfast.errors import RpcError, WorkerLost

# Set while a task is captured: a tensor in torch's own shared memory is then shared, not copied.
is_task: ContextVar[bool] = ContextVar("rpcfast.is_task", default=False)
# `(array, is_global)` gives the reduction of one that is not shared yet, or None to copy it.
array_reducer: ContextVar[Callable[..., Any] | None] = ContextVar("rpcfast.arrays", default=None)
_PIECE_BYTES = 16 << 20  # of a file on its way to another host; each is in memory twice


class SharePlugin(Plugin):
    def __init__(self, agent: Agent, options: Options) -> None:
        self.key, self.on_exported = SHARE, self._hold
        self._agent, self._options, self._host = agent, options, machine_id()
        self._lock = threading.RLock()
        self._held: defaultdict[Peer, dict[bytes, Descriptor]] = defaultdict(dict)
        self._unconfirmed: defaultdict[Peer, Counter[bytes]] = defaultdict(Counter)
        self._supplied: dict[bytes, dict[Peer, str]] = {}  # with each worker's host
        self._kept: defaultdict[Peer, dict[bytes, Descriptor]] = defaultdict(dict)
        self._copies: dict[bytes, Any] = {}  # files that are being copied to this worker
        self._turns: dict[Any, Future[None]] = {}
        agent.reducer_finders.insert(0, self._find_reducer)

    def _find_reducer(self, cls: type) -> Reducer | None:
        if issubclass(cls, Descriptor):
            return self._reduce_descriptor
        if inherited.may_be_inherited(cls):
            return inherited.reduce_inherited
        numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
        if issubclass(cls, getattr(numpy, "ndarray", ())):
            return partial(_reduce_array, self._usual_reducer(cls))
        if cls is getattr(torch, "Tensor", None):
            return partial(_reduce_tensor, self._usual_reducer(cls))
        return None

    def _usual_reducer(self, cls: type) -> Reducer:
        others = [find for find in self._agent.reducer_finders if find != self._find_reducer]
        return next(filter(None, (find(cls) for find in others)))

    def _reduce_descriptor(self, descriptor: Descriptor, payload: Payload) -> Any:
        # With the id in it, the pickle of a global tells one file from another.
        return _arrived, (Reduction(payload.attach(self, descriptor)), descriptor.id)

    def serving(self, info: CallInfo, data: Any) -> Interceptor:
        return _Serving(partial(getattr(self, data), info.peer))

    def _call(self, peer: Peer, method: Callable[..., Any], *args: Any) -> Any:
        asking = Interceptor()
        asking.key, asking.data = SHARE, method.__name__
        return self._agent.caller.call(peer, None, None, args, None, 0, asking, "share").wait()

    @contextlib.contextmanager
    def _turn(self, key: object) -> Iterator[None]:
        """A lock whose waiters give their permits back to the pool, which its holder may need."""
        ended: Future[None] = Future()
        with self._lock:
            earlier, self._turns[key] = self._turns.get(key), ended
        try:
            if earlier is not None:
                earlier.wait()
            yield
        finally:
            with self._lock:
                if self._turns.get(key) is ended:
                    del self._turns[key]
            ended.set_result(None)

    # At the sender

    def export(self, peer: Peer, items: list[Any]) -> tuple[Any, ...]:
        found = [_arrived(each) for each in items]  # one that is passed on may have failed to come
        return peer.uid, self._host, [(each.id, each.number is None, each.size) for each in found]

    def _hold(self, items: list[Descriptor], exported: tuple[Any, ...]) -> None:
        if (peer := self._agent.peers.get(exported[0])) is not None:
            self._count(peer, [each.id for each in items], 1)

    def _count(self, peer: Peer, ids: list[bytes], change: int) -> None:
        """The receiver's word may come before the sender has counted the message."""
        with self._lock:
            if peer.lost_because is not None:
                return
            counts, held = self._unconfirmed[peer], self._held[peer]
            for id in ids:
                counts[id] += change
                if counts[id] > 0:
                    held[id] = descriptors.by_id[id]
                elif not counts[id]:
                    del counts[id]
                    held.pop(id, None)

    def _supply(self, peer: Peer, id: bytes, host: str, ticket: bytes | None) -> bool:
        """True if it was passed with the ticket, and False if it was copied."""
        descriptor = descriptors.by_id[id]
        if descriptor.size is None:
            return self._pass(peer, id, ticket)
        with self._lock:
            if (supplied := self._supplied.get(id)) is None:
                supplied = self._supplied[id] = {}
                post = self._agent.control.post
                weakref.finalize(descriptor, post, self._dropped, id).atexit = False
        with self._turn((id, host)):
            neighbours = [each for each, its in list(supplied.items()) if its == host]
            supplied[peer] = host
            if ticket is not None:
                if host == self._host:
                    return self._pass(peer, id, ticket)
                for neighbour in neighbours:
                    with contextlib.suppress(WorkerLost):
                        if neighbour is not peer and self._call(neighbour, self._pass, id, ticket):
                            return True
            assert descriptor.number is not None
            step = min(_PIECE_BYTES, self._options.max_message_bytes // 2)
            for offset in range(0, descriptor.size, step):
                piece = os.pread(descriptor.number, step, offset)
                self._call(peer, self._write, id, offset, piece)
            return False

    def _pass(self, _peer: Peer, id: bytes, ticket: bytes | None) -> bool:
        descriptor = descriptors.by_id.get(id)
        if descriptor is None or descriptor.number is None or ticket is None:
            return False
        descriptors.send(descriptor.number, ticket)
        return True

    def _dropped(self, id: bytes) -> None:
        with self._lock:
            supplied = self._supplied.pop(id, {})
        for peer in supplied:
            self._agent.caller.notify(peer, SHARE, ("dropped", id))

    # At the receiver

    def adopt(self, peer: Peer, exported: tuple[Any, ...]) -> list[Any]:
        _, host, items = exported
        adopted: list[Any] = []
        for item in items:
            try:
                adopted.append(self._obtain(peer, host, *item))
            except Exception as error:  # raised when it is loaded, so that the others are adopted
                adopted.append(error)
        self._agent.caller.notify(peer, SHARE, ("received", [item[0] for item in items]))
        return adopted

    def _obtain(self, peer: Peer, host: str, id: bytes, is_empty: bool, size: int | None) -> Any:
        if size is None and host != self._host:
            raise RpcError(
                f"{peer.name!r} sent a pipe, socket, lock, queue or shared value, or a tensor "
                "after share_memory_(). Those work only between processes of one user on one "
                "host. Send plain data, or a clone() of the tensor."
            )
        with self._turn(id):
            if (known := descriptors.by_id.get(id)) is not None:
                return known
            if is_empty:
                return Descriptor(None, id)
            with contextlib.closing(descriptors.Receiver()) as receiver:
                if size is None:
                    self._call(peer, self._supply, id, self._host, receiver.ticket)
                    return Descriptor(receiver.take(), id)
                file = self._obtain_file(peer, id, size, receiver)
            with self._lock:
                if peer.lost_because is None:
                    self._kept[peer][id] = file
            return file

    def _obtain_file(self, peer: Peer, id: bytes, size: int, receiver: Any) -> Descriptor:
        from rpcfast._share.files import SharedFile

        copy = self._copies[id] = SharedFile(size=size)
        try:
            ticket = receiver.ticket if self._options.shared_memory_bytes else None
            if self._call(peer, self._supply, id, self._host, ticket):
                return SharedFile(receiver.take(), id, size)
        finally:
            del self._copies[id]
        return descriptors.by_id.get(id) or SharedFile(copy.detach(), id, size)

    def _write(self, _peer: Peer, id: bytes, offset: int, piece: bytes) -> None:
        from rpcfast._share.files import SharedFile, write

        copy = self._copies[id]
        # It goes by its id from the last piece on, since a neighbour may ask for it at once.
        if write(copy.number, offset, piece) == copy.size:
            copy.keeps = SharedFile(copy.detach(), id, copy.size)

    def notice(self, peer: Peer, data: Any) -> None:
        kind, detail = data
        if kind == "received":
            self._count(peer, detail, -1)
        else:
            with self._lock:
                self._kept[peer].pop(detail, None)

    def peer_lost(self, peer: Peer) -> None:
        with self._lock:
            for table in self._held, self._unconfirmed, self._kept:
                table.pop(peer, None)

    def close(self) -> None:
        with self._lock:
            self._held.clear()
            self._kept.clear()


class _Serving(Interceptor):
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def target(self, info: CallInfo, function: Any) -> Any:
        return self._function


def _arrived(descriptor: Any, _id: bytes = b"") -> Descriptor:
    if isinstance(descriptor, Exception):
        raise descriptor
    assert isinstance(descriptor, Descriptor)
    return descriptor


def _reduce_array(usual: Reducer, array: Any, payload: Payload) -> Any:
    if descriptors.by_id and not array.flags.writeable:
        from rpcfast._share import arrays

        if reduction := arrays.refer(array):
            return reduction
    special = array_reducer.get()
    return (special and special(array, payload.is_global)) or usual(array, payload)


def _reduce_tensor(usual: Reducer, tensor: Any, payload: Payload) -> Any:
    if descriptors.by_id or is_task.get():
        from rpcfast._share import tensors

        if not payload.maps_host and (reduction := tensors.refer(tensor, payload)):
            return reduction
        if is_task.get() and (reduction := tensors.refer_to_torchs(tensor)):
            return reduction
    return usual(tensor, payload)
