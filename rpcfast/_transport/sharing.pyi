from typing import final

from rpcfast._transport.segments import SegmentPool
from rpcfast._transport.sequencer import Sequencer

@final
class Sharing:
    def __init__(self, link: Sequencer, pool: SegmentPool | None) -> None: ...

def drop_idle_segments(pool: SegmentPool) -> None: ...
