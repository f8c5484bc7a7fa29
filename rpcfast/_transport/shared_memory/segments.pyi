from typing import final

@final
class SegmentPool:
    size: int
    def __init__(self, limit: int) -> None: ...
