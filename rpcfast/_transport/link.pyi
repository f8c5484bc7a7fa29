from rpcfast._transport.channel import Channel, Outlet
from rpcfast._transport.segments import SegmentPool

FRAME_LIMIT: int

class Inbox: ...

class Link(Channel):
    uid: int
    reconnections: int
    inbox: Inbox | None
    received_bytes: int
    def __init__(
        self,
        outlet: Outlet,
        endpoint: str,
        connections: list[list[tuple[int, int | bytes]]],
        uid: int,
        segments: SegmentPool | None,
        loop: object,
    ) -> None: ...
    def is_sending(self) -> bool: ...
    def close(self, reason: str) -> None: ...

def drop_idle_segments(segments: SegmentPool) -> None: ...
