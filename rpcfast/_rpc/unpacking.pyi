from typing import final

@final
class FunctionName:
    label: str
    module: str
    def __init__(self, name: bytes) -> None: ...
