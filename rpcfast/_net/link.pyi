from rpcfast._net.channel import Channel, Outlet
from rpcfast._net.segments import SegmentPool

FRAME_LIMIT: int

class Inbox: ...

class Link(Channel):
    uid: int
    inbox: Inbox | None
    received_bytes: int
    def __init__(
        self,
        outlet: Outlet,
        endpoint: str,
        connections: list[list[tuple[int, int | bytes]]],
        uid: int,
        segments: SegmentPool | None,
    ) -> None: ...
    def is_sending(self) -> bool: ...
    def close(self, reason: str) -> None: ...

def drop_idle_segments(segments: SegmentPool) -> None: ...
