"""The RRef that users hold, and the plugin that lets it travel in calls."""

import sys
from collections.abc import Generator
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from rpcfast._config.worker_info import WorkerInfo
from rpcfast._rpc.agent import AUTOGRAD, RREF, Agent, Reducer, current_agent
from rpcfast._rpc.call import wait_or_give_up
from rpcfast._rpc.packing import Payload
from rpcfast._rpc.peer import Peer
from rpcfast._rpc.plugins import call_being_served
from rpcfast._rref.ledger import RefId
from rpcfast._rref.outbox import claim_of
from rpcfast._rref.reference import Proxy, Reference, start_creation
from rpcfast._rref.registry import Registry
from rpcfast._rref.slot import ServingPlugin
from rpcfast._runtime.future import Future
from rpcfast.errors import CallTimeout, RpcError

_T = TypeVar("_T")


class RRef(Reference, Generic[_T]):
    """A reference to a value that stays on its owner. `RRef(value)` makes one that we own."""

    _known_methods: frozenset[str] = frozenset()

    def __init__(self, value: _T, type_hint: object = None) -> None:
        registry = current_registry()
        ref = registry.uid, registry.next_number()
        slot = registry.slots.get(ref, claim=True)
        self._attach(registry, registry.own, ref)
        slot.settle(value, None, call_being_served())
        if isinstance(refusal := slot.future.exception(), RpcError):  # it found no thread
            raise refusal

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise RpcError(
            "An RRef cannot be pickled or copied outside a call. Pass it in a call's arguments or "
            "result, or pickle its value."
        )

    def __repr__(self) -> str:
        return f"RRef(owner={self._owner.name!r}, id={self._id[0] & 0xFFFFFF:06x}-{self._id[1]})"

    def owner(self) -> WorkerInfo:
        return self._owner.info

    def owner_name(self) -> str:
        return self._owner.name

    def is_owner(self) -> bool:
        return self._slot is not None

    def confirmed_by_owner(self) -> bool:
        """Whether the owner is known to have made the value."""
        made = self._slot.future if self._slot else self._creation
        return self._confirmed if made is None else made.done() and made.exception() is None

    def _get_profiling_future(self) -> Future[None]:
        """Done once the call that created the value has ended, and so is in the profile."""
        ended: Future[None] = Future()
        if self._creation is not None:
            return self._creation.then(lambda _: None)
        ended.set_result(None)
        return ended

    if TYPE_CHECKING:

        def to_here(self, timeout: float = -1) -> _T: ...

    def __await__(self) -> Generator[Any, None, _T]:
        if self._slot is not None and not self._slot.future.done():
            yield from self._apply(await_value).__await__()  # a call to ourselves has a timer
        return (yield from self._value(-1).__await__())

    def local_value(self) -> _T:
        """On the owner, wait for the value and return it."""
        if self._slot is None:
            raise RpcError(
                f"local_value() works only on this RRef's owner, {self._owner.name!r}. "
                "Use to_here() for a copy."
            )
        return self._value(0).wait()

    def backward(self, context_id: int = -1, retain_graph: bool = False) -> None:
        """Run backward from the value, a scalar tensor, on its owner."""
        if context_id == -1 and self._slot is None:
            raise RpcError(
                f"backward() on an RRef that {self._owner.name!r} owns needs a context_id."
            )
        if self._slot is not None:
            _backward(self.local_value(), context_id, retain_graph)
        else:
            wait_or_give_up(self._apply(_backward, context_id, retain_graph, timeout=0))

    def remote(self, timeout: float = -1) -> Any:
        """A proxy whose methods run on the owner and return RRefs."""
        return Proxy(self._call_remote, timeout)

    def _call_remote(self, method: str, timeout: float, args: Any, kwargs: Any) -> "RRef[Any]":
        self._check()
        # A misspelt name is raised here, as in torch, unless that would mean waiting for the value.
        if method not in self._known_methods and self.confirmed_by_owner():
            self._check_method(method, timeout)
        return create(self._registry, self._owner, None, args, kwargs, timeout, self, method)

    def _check_method(self, method: str, timeout: float) -> None:
        caller = self._registry.agent.caller
        wait_or_give_up(caller.call(self._owner, None, _look_up, (self._id, method), None, timeout))
        self._known_methods |= {method}


def await_value(_value: object) -> None:
    """Its name is what a timeout or a profile shows of this wait."""


def _look_up(ref: RefId, method: str) -> None:
    """Raise AttributeError for a name that the value lacks, without taking a turn at it."""
    made = current_registry().slot(ref).future
    if made.done():
        value = made.value()
        if not hasattr(type(value), method):
            getattr(value, method)


def _backward(value: Any, context_id: int, retain_graph: bool) -> None:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        raise RpcError(f"backward() needs an RRef of a tensor, not of {type(value).__name__}.")
    if context_id == -1:
        value.backward(retain_graph=retain_graph)
    else:
        autograd: Any = current_agent().plugins[AUTOGRAD]
        autograd.backward(context_id, [value], retain_graph)


create = partial(start_creation, RRef)


class RRefPlugin(ServingPlugin):
    """Carries each RRef in a message as its owner, id, new copy and known timeout."""

    def __init__(self, agent: Agent) -> None:
        super().__init__(Registry(agent))
        self.on_exported = self.registry.outbox.announce_exported
        agent.reducer_finders.append(self._find_reducer)

    def _find_reducer(self, cls: type) -> Reducer | None:
        return self._reduce if issubclass(cls, RRef) else None

    def _reduce(self, rref: RRef[Any], payload: Payload) -> Any:
        rref._registry.check_open()
        return payload.attach(self, rref)

    def export(self, peer: Peer, items: list[RRef[Any]]) -> list[tuple[Any, ...]]:
        exported = []
        for rref in items:
            owner, copy = rref._owner, self.registry.new_copy(peer.uid)
            # The owner knows of any other failure, but may not have heard of a timeout.
            error = rref._known_failure()
            timeout = str(error) if isinstance(error, CallTimeout) else None
            exported.append(((owner.uid, owner.name, owner.rank), rref._id, copy, timeout))
        return exported

    def adopt(self, peer: Peer, exported: list[tuple[Any, ...]]) -> list[RRef[Any]]:
        registry, adopted = self.registry, []
        for owner, ref, copy, timeout in exported:
            rref: RRef[Any] = RRef.__new__(RRef)
            rref._attach(registry, registry.agent.peer_or_lost(*owner), ref)
            if timeout is not None:
                rref._failure = CallTimeout(timeout)
            if rref._slot is not None:  # the slot itself now keeps the value
                registry.outbox.announce(registry.uid, ref, copy, -1)
            else:
                rref._claim = claim_of(registry.outbox, rref._owner.uid, ref, copy)
                rref._claim.hold()
            adopted.append(rref)
        # Tested last: a census either lists these copies, or comes after the sender's loss.
        if peer.lost_because is not None:
            raise peer.lost_error("Receiving an RRef")
        return adopted

    def notice(self, peer: Peer, data: Any) -> None:
        self.registry.notice(peer, *data)

    def peer_lost(self, peer: Peer) -> None:
        self.registry.peer_lost(peer)

    def close(self) -> None:
        self.registry.close()


def current_registry() -> Registry:
    plugin = current_agent().plugins[RREF]
    assert isinstance(plugin, RRefPlugin)
    return plugin.registry
