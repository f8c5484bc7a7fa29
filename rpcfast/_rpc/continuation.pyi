from collections.abc import Callable
from typing import Any, TypeVar, final

_T = TypeVar("_T")

class CalleeState:
    batches: int
    open_streams: int

@final
class Handoff:
    def __init__(self, submit: Callable[[Handoff], object]) -> None: ...
    def within(self, function: Callable[..., _T], *args: Any) -> _T: ...
    def answer(self, value: object) -> None: ...
    def fail(self, error: BaseException) -> None: ...
