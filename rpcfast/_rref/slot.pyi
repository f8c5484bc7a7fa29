from typing import Any

from rpcfast._runtime.future import Future

SERIAL_MARK: str

class Slot:
    future: Future[Any]
    is_claimed: bool
    maker: str | None
    def settle(self, value: Any, error: BaseException | None) -> None: ...
