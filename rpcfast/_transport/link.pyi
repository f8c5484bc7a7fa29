from typing import final

from rpcfast._transport.channel import Channel
from rpcfast._transport.chunks import ChunkSender, ChunkSink
from rpcfast._transport.reader import Reader
from rpcfast._transport.sequencer import Sequencer
from rpcfast._transport.shared_memory.segments import SegmentPool

FRAME_LIMIT: int

class Inbox: ...

@final
class Fanout: ...

@final
class Link(ChunkSink):
    uid: int
    name: str
    reconnections: int
    inbox: Inbox | None
    chunks: ChunkSender
    def __init__(
        self,
        channel: Channel,
        reader: Reader,
        uid: int,
        segments: SegmentPool | None,
        wants_sealing: bool,
        loop: object,
    ) -> None: ...
    def is_sending(self) -> bool: ...
    def close(self, reason: str) -> None: ...

@final
class Sharing:
    def __init__(self, link: Sequencer, pool: SegmentPool | None) -> None: ...

def drop_idle_segments(pool: SegmentPool) -> None: ...
