from typing import final

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from typing_extensions import disjoint_base

from rpcfast._transport.channel import Channel
from rpcfast._transport.reader import Recipient
from rpcfast._transport.sequencer import Sequencer

@final
class ChunkSender:
    def __init__(self, link: Sequencer, wants_sealing: bool) -> None: ...
    def seal(self, channel: Channel, cipher: AESGCM) -> None: ...

@disjoint_base
class ChunkSink(Sequencer): ...

@final
class Unsealer(Recipient):
    def __init__(self, link: ChunkSink, cipher: AESGCM) -> None: ...
