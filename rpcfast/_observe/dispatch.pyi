from typing import Any

class Dispatcher:
    _base: str
    _overload: str
    def __init__(self, registry: dict[str, Any], base: str, overload: str) -> None: ...
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...
