from typing import final

from rpcfast._transport.sequencer import Sequencer
from rpcfast._transport.shared_memory.segments import SegmentPool

@final
class Sharing:
    def __init__(self, link: Sequencer, pool: SegmentPool | None) -> None: ...

def drop_idle_segments(pool: SegmentPool) -> None: ...
