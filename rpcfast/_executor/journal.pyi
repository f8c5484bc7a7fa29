from typing import final

@final
class Journal:
    def __new__(cls, descriptor: int) -> Journal: ...
