from typing import Any, Protocol, final

from typing_extensions import disjoint_base

from rpcfast._transport.channel import Channel
from rpcfast._transport.reader import Recipient
from rpcfast._transport.sequencer import Sequencer

class _Cipher(Protocol):
    def encrypt_into(self, nonce: bytes, plain: Any, header: bytes, sealed: Any) -> None: ...
    def decrypt_into(self, nonce: bytes, sealed: Any, header: bytes, plain: Any) -> None: ...

@final
class ChunkSender:
    def __init__(self, link: Sequencer, wants_sealing: bool) -> None: ...
    def seal(self, channel: Channel, cipher: _Cipher) -> None: ...

@disjoint_base
class ChunkSink(Sequencer): ...

@final
class Unsealer(Recipient):
    def __init__(self, link: ChunkSink, cipher: _Cipher) -> None: ...
