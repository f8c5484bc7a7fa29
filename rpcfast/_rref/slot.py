"""An RRef's value at its owner, and the queue of requests that wait their turn at it."""

import threading
import traceback
from collections import OrderedDict
from typing import Any

from rpcfast._future import Future, try_set_exception, try_set_result
from rpcfast._torch.finder import finish_device_work

SERIAL_MARK = "_rpcfast_one_at_a_time"
_CREATION = object()


class Slot:
    """Any thread may use a slot.

    One request at a time has the turn, so that those which had to wait still start in order. It
    keeps the turn until it starts or, for a `one_at_a_time` object, until it has been answered.
    """

    __slots__ = ("__weakref__", "_lock", "_queue", "_turn", "future", "is_claimed")

    def __init__(self) -> None:
        self.future: Future[Any] = Future()
        self.is_claimed = False  # whether the request that creates the value has arrived
        self._lock = threading.Lock()
        self._turn: object = _CREATION  # the value's creation has the first turn
        self._queue: OrderedDict[object, Any] = OrderedDict()

    def settle(self, value: Any, error: BaseException | None) -> None:
        """The first outcome stands."""
        if error is None:
            finish_device_work()
            first = try_set_result(self.future, value)
        else:
            traceback.clear_frames(error.__traceback__)  # or it would keep the arguments alive
            first = try_set_exception(self.future, error)
            self.future.exception()  # it is raised at each use, so it need not be logged too
        if first:
            self.leave(_CREATION)

    def is_serial(self) -> bool:
        return hasattr(type(self.future.value()), SERIAL_MARK)

    def take_turn(self, visitor: object, request: Any) -> bool:
        with self._lock:
            if self._turn is None:
                self._turn = visitor
                return True
            self._queue[visitor] = request
            return False

    def pass_turn(self, visitor: object) -> Any:
        """Give up the turn, or the place in the queue. Returns the request to resume, if any."""
        with self._lock:
            if self._turn is not visitor:
                self._queue.pop(visitor, None)
                return None
            self._turn = next(iter(self._queue), None)
            return self._queue.pop(self._turn, None)

    def leave(self, visitor: object) -> None:
        if (request := self.pass_turn(visitor)) is not None:
            request.resume()
