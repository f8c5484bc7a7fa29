"""Sets up the channels of sealed chunks. Everything here runs on the control thread.

A sender asks with an empty link notice. The receiver makes a fresh key, and answers with it and the
port for sealed chunks. Both notices go over the CURVE link. Until the new channel is up, and for
good if it cannot be reached, chunks go over that link too.
"""

import logging
import os
import struct
from collections.abc import Callable

from rpcfast._transport.chunks import Cipher, Unsealer
from rpcfast._transport.link import Link
from rpcfast._transport.reconnector import Reconnector

log = logging.getLogger("rpcfast")
_OFFER = struct.Struct("<32sH")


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
