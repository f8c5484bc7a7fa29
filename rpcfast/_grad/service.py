"""Makes an autograd context follow calls. Nothing here loads torch until a tensor is sent.

A request's data is (context id, creator's uid, whether the caller records gradients, ids of
earlier contexts to release).
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from rpcfast._future import wrap_callbacks
from rpcfast._grad.contexts import Context, Contexts
from rpcfast._rpc.agent import AUTOGRAD, Agent
from rpcfast._rpc.modes import Modes, is_recording, set_recording
from rpcfast._rpc.packing import Parcel
from rpcfast._rpc.peer import Peer
from rpcfast._rpc.seams import Rider, Service, Trip
from rpcfast._torch.carrier import gradient_carrier


@cache
def _reduce_sent() -> Callable[..., Any]:
    from rpcfast._grad.edges import reduce_sent

    return reduce_sent


class Scope:
    """The value of `gradient_carrier` for code that runs inside a context."""

    __slots__ = ("context", "records_reply")

    def __init__(self, context: Context, records_reply: bool = True) -> None:
        self.context, self.records_reply = context, records_reply

    def __call__(self, tensor: Any, parcel: Parcel) -> Any:
        if self.context.ended:
            return None
        return _reduce_sent()(self.context, tensor, parcel.is_reply, self.records_reply)


def current_context() -> Context | None:
    scope = gradient_carrier.get()
    return scope.context if isinstance(scope, Scope) and not scope.context.ended else None


def _in_present_modes(callback: Callable[..., Any]) -> Callable[..., Any]:
    """Whoever completes the future may be serving another caller, under that one's `no_grad`."""
    return partial(Modes().run, callback)


class _Outbound(Rider):
    def __init__(self, contexts: Contexts, context: Context, peer: Peer) -> None:
        self.key, self.watches = AUTOGRAD, True
        self.data = context.id, context.creator, is_recording(), contexts.releases_for(peer)
        self._contexts, self._context = contexts, context

    def ended(self, trip: Trip, data: Any) -> None:
        if trip.error is not None:  # the request may never have arrived
            for context_id in self.data[3] or ():
                self._contexts.release_at(trip.peer, context_id)
        if self._context.ended:
            self._contexts.release_at(trip.peer, self._context.id)


class _Inbound(Rider):
    def __init__(self, contexts: Contexts, data: tuple[int, int, bool, Any]) -> None:
        self._contexts, self._data = contexts, data
        self._ended = [contexts.end(context_id) for context_id in data[3] or ()]

    def enter(self, trip: Trip) -> None:
        context_id, creator, records, _ = self._data
        context = self._contexts.join(context_id, creator, trip.peer)
        if context is not None:
            gradient_carrier.set(Scope(context, records))

    def target(self, trip: Trip, function: Any) -> Any:
        if not self._data[2]:  # the caller's no_grad covers the function, as it would a local one
            set_recording(False)
        return function

    def leave(self, trip: Trip) -> None:
        if not self._data[2]:
            set_recording(True)

    def replied(self, trip: Trip) -> None:
        for context in self._ended:  # freeing their graphs need not delay the reply
            if context is not None:
                context.clear()


class AutogradService(Service):
    def __init__(self, agent: Agent) -> None:
        self.key = AUTOGRAD
        self.follows = gradient_carrier
        self.contexts = Contexts(agent)
        wrap_callbacks(gradient_carrier, _in_present_modes)

    def calling(self, trip: Trip) -> Rider | None:
        context = current_context()
        if context is None:
            return None
        context.callees.add(trip.peer)
        return _Outbound(self.contexts, context, trip.peer)

    def serving(self, trip: Trip, data: Any) -> Rider:
        return _Inbound(self.contexts, data)

    def notice(self, peer: Peer, data: Any) -> None:
        self.contexts.notice(peer, *data)

    def peer_lost(self, peer: Peer) -> None:
        self.contexts.peer_lost(peer)

    def close(self) -> None:
        self.contexts.close()
