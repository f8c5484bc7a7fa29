"""Sets up the channels of sealed chunks. Everything here runs on the control thread.

A sender asks with an empty link notice. The receiver makes a fresh key, and answers with it and the
port for sealed chunks. Both notices go over the CURVE link. Until the new channel is up, and for
good if it cannot be reached, chunks go over that link too.
"""

import hmac
import logging
import os
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rpcfast._transport import tuning
from rpcfast._transport.chunks import Unsealer
from rpcfast._transport.link import Link
from rpcfast._transport.reconnector import Reconnector

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

log = logging.getLogger("rpcfast")
_OFFER = struct.Struct("<32sH")


class Cipher:
    """AES-GCM under a key that both ends renew as the chunk's number, its nonce, goes up."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._generation, self._cipher = 0, self._derive(0)

    def _derive(self, generation: int) -> "AESGCM":
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM  # most workers never need it

        return AESGCM(hmac.digest(self._secret, generation.to_bytes(8, "little"), "sha256"))

    def _for(self, nonce: bytes) -> "AESGCM":
        generation = int.from_bytes(nonce, "little") // tuning.CHUNKS_PER_KEY
        if generation != self._generation:
            self._generation, self._cipher = generation, self._derive(generation)
        return self._cipher

    def encrypt_into(self, nonce: bytes, plain: Any, header: bytes, sealed: Any) -> None:
        self._for(nonce).encrypt_into(nonce, plain, header, sealed)

    def decrypt_into(self, nonce: bytes, sealed: Any, header: bytes, plain: Any) -> None:
        self._for(nonce).decrypt_into(nonce, sealed, header, plain)


def offer_key(link: Link, port: int) -> Unsealer:
    key = os.urandom(32)
    unsealer = Unsealer(link, Cipher(key))
    link.notify(_OFFER.pack(key, port))
    return unsealer


def accept_offer(link: Link, offer: bytes, open_channel: Callable[[int], Reconnector]) -> None:
    key, port = _OFFER.unpack(offer)
    cipher, reconnector = Cipher(key), open_channel(port)
    on_lost = reconnector.on_lost

    def begin() -> None:
        reconnector.on_up, reconnector.on_lost = None, on_lost
        link.chunks.seal(reconnector.channel, cipher)

    def do_without(link: Link, reason: str, is_certain: bool) -> None:
        log.info(
            "Large transfers to %r stay on its main port. Port %d: %s", link.name, port, reason
        )
        reconnector.close()

    reconnector.on_up, reconnector.on_lost = begin, do_without
    reconnector.channel.connect()
