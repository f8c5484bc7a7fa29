from typing import final

SERIAL_MARK: str

@final
class Pin:
    def is_on_busy_thread(self) -> bool: ...
    def move(self) -> None: ...

class Turns: ...
