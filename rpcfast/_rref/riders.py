"""The part that RRefs play in calls: reaching a value at its owner, and storing a result there.

A request's data is (subject, action, creation):

- `subject` is the id of the value to act on, or None for a plain `remote`;
- `action` is the name of a method to call, or FETCH, or APPLY to hand the value to a function;
- `creation` is the fork that the caller holds of a new RRef for the result, or None.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from rpcfast._rpc.agent import RREF
from rpcfast._rpc.seams import Rider, Trip
from rpcfast._rref.ledger import Fork, RefId
from rpcfast._rref.registry import Registry
from rpcfast._rref.slot import Slot
from rpcfast.errors import CallTimeout

FETCH, APPLY = 0, 1


class Asking(Rider):
    """At the caller. It keeps the RRef that it is about alive until the owner has answered."""

    def __init__(self, registry: Registry, pinned: object, data: tuple[Any, Any, Any]) -> None:
        self.key = RREF
        self.data = data
        self._registry, self._pinned = registry, pinned

    def ended(self, trip: Trip, data: Any) -> None:
        creation = self.data[2]
        if creation is not None and isinstance(trip.error, CallTimeout) and not trip.arrived:
            self._registry.fail(trip.peer, creation[:2], trip.error)


class Serving(Rider):
    """At the owner."""

    def __init__(
        self, registry: Registry, subject: RefId | None, action: Any, creation: Fork | None
    ) -> None:
        self._action = action
        self._subject = None if subject is None else registry.slot(subject)
        self._result: Slot | None = None
        if creation is not None:
            ref = creation[:2]
            self._result = registry.slot(ref, claim=True)
            registry.outbox.announce(registry.uid, ref, creation, +1, self._result)

    def admit(self, trip: Trip, request: Any) -> bool:
        return self._subject is None or self._subject.take_turn(self, request)

    def target(self, trip: Trip, function: Any) -> Callable[..., Any]:
        if self._subject is None:
            return function
        value = self._subject.future.value()
        if self._action == FETCH:
            return lambda: value
        return partial(function, value) if self._action == APPLY else getattr(value, self._action)

    def started(self, trip: Trip) -> object:
        if self._subject is None or self._subject.is_serial():
            return None
        subject, self._subject = self._subject, None
        return subject.pass_turn(self)

    def conclude(self, trip: Trip) -> None:
        if self._result is None:
            return
        error = trip.error
        if trip.is_unwanted:
            # Only a timeout withdraws a creation, and that can overtake the caller's notice.
            error = CallTimeout(
                f"{trip.name()} timed out before it could create this RRef's value."
            )
        self._result.settle(trip.value, error)
        self._result = trip.value = None

    def replied(self, trip: Trip) -> None:
        if self._subject is not None:
            self._subject.leave(self)
            self._subject = None
