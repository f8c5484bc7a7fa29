from typing import Any, final

from typing_extensions import disjoint_base

from rpcfast._transport.channel import Channel
from rpcfast._transport.reader import Recipient
from rpcfast._transport.sequencer import Sequencer

@final
class Cipher:
    def __init__(self, secret: bytes) -> None: ...
    def for_chunk(self, nonce: bytes) -> Any: ...

@final
class ChunkSender:
    def __init__(self, link: Sequencer, wants_sealing: bool) -> None: ...
    def seal(self, channel: Channel, cipher: Cipher) -> None: ...

@disjoint_base
class ChunkSink(Sequencer): ...

@final
class Unsealer(Recipient):
    def __init__(self, link: ChunkSink, cipher: Cipher) -> None: ...
