from collections.abc import Callable
from typing import Any

class Shard:
    def __init__(
        self,
        optimizer_class: Callable[..., Any],
        groups: list[dict[str, Any]],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None: ...
    def step(self, context_id: int) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[int, Any], settings: list[dict[str, Any]]) -> None: ...
