"""Large parts in chunks, which take turns with each other and with small messages.

A chunk is an ordinary frame or, on an encrypted link, may be *sealed*: encrypted with AES-GCM and
sent on a channel of its own, which spares it CURVE's slower cipher. The key serves one direction of
one link, and the nonce is the chunk's sequence number, so no nonce is used twice: what is sent
again is the same ciphertext. Only the chunk with the next number and the right tag is accepted.
"""

cimport cython
from libc.string cimport memcpy, memset

from rpcfast._runtime.clock cimport now
from rpcfast._runtime.lock cimport drop_lock
from rpcfast._transport.shared_memory.blocks cimport Block, allocate, window
from rpcfast._transport.libzmq cimport zmq, zmq_msg
from rpcfast._transport.sequencer cimport Draft
from rpcfast._transport.tuning cimport SEAL_AFTER_BYTES
from rpcfast._wire.frames cimport (
    ACKNOWLEDGE,
    CHUNK,
    NONCE_BYTES,
    TAG_BYTES,
    TRANSFER_ABORTED,
    Header,
    SealedHeader,
)
from rpcfast._wire.session cimport NEXT, STALE, Session

from hashlib import blake2b

from rpcfast._transport import tuning


@cython.final
cdef class Cipher:
    """AES-GCM under a key that both ends renew as the chunk's number, its nonce, goes up.

    Once made it runs no Python code, in which Ctrl-C could fall and cost a chunk.
    """

    cdef bytes secret
    cdef object algorithm
    cdef object generation
    cdef object current

    def __init__(self, bytes secret not None):
        drop_lock()  # an import may wait for another thread's
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM  # most workers never need it

        self.secret, self.algorithm = secret, AESGCM

    def for_chunk(self, bytes nonce not None):
        generation = int.from_bytes(nonce, "little") // tuning.CHUNKS_PER_KEY
        if generation != self.generation:
            key = blake2b(generation.to_bytes(8, "little"), key=self.secret, digest_size=32)
            self.current, self.generation = self.algorithm(key.digest()), generation
        return self.current


@cython.final
cdef class ChunkSender:
    """With `wants_sealing`, an empty link notice asks the peer for a key once that would pay."""

    def __init__(self, Sequencer link not None, bint wants_sealing):
        self.link, self.wants_sealing = link, wants_sealing
        self.transfers = []

    def seal(self, Channel channel not None, cipher):
        """Seal all chunks from now on."""
        self.sealed_channel, self.cipher = channel, cipher
        self.send()

    cdef int add(self, Transfer transfer) except -1:
        if self.wants_sealing and self.link.sent_bytes + transfer.left >= SEAL_AFTER_BYTES:
            self.wants_sealing = False
            self.link.notify(b"")
        self.transfers.append(transfer)
        return self.send()

    cdef int send(self) except -1:
        """Send what the window has room for."""
        cdef Transfer transfer
        cdef Session session
        if self.is_at_work:  # on another thread, which will see what we came for
            return 0
        self.is_at_work = True
        try:
            while self.transfers:
                session = self.link.session if self.cipher is None else self.link.sealed_session
                if session.retained_bytes >= session.window:
                    break
                transfer = self.transfers[0]
                if self.cipher is None:
                    send_plain(self.link, transfer, min(transfer.left, session.chunk_bytes))
                else:
                    send_sealed(self, transfer, min(transfer.left, session.chunk_bytes))
                if transfer in self.transfers:  # unless it was aborted during the copy
                    self.transfers.remove(transfer)
                    if transfer.left:
                        self.transfers.append(transfer)
                if not transfer.left:
                    transfer.pieces = None
        except MemoryError as error:  # part of a message has gone, so its sender cannot try again
            self.transfers.clear()
            self.link.fault(f"a message to it could not be sent ({error!r})")
        finally:
            self.is_at_work = False
        return 0

    cdef int abort(self, Transfer transfer) except -1:
        if transfer in self.transfers:
            self.transfers.remove(transfer)
            self.link.signal(TRANSFER_ABORTED, transfer.id)
        transfer.pieces = None
        return 0


cdef int send_plain(Sequencer link, Transfer transfer, size_t size) except -1:
    cdef Header header
    cdef Draft draft
    memset(&header, 0, sizeof(Header))
    header.kind, header.id = CHUNK, transfer.id
    transfer.move(link.begin(&draft, &header, size, False), size, False)
    transfer.last_frame = link.commit(&draft, now())
    return 0


cdef bytes nonce_of(const SealedHeader* header):
    cdef char nonce[NONCE_BYTES]
    memset(nonce, 0, NONCE_BYTES)
    memcpy(nonce, header, sizeof(uint64_t))
    return nonce[:NONCE_BYTES]


cdef int send_sealed(ChunkSender self, Transfer transfer, size_t size) except -1:
    cdef Session session = self.link.sealed_session
    cdef SealedHeader header = SealedHeader(session.sent + 1, transfer.id, transfer.last_frame)
    cdef zmq_msg frame
    cipher = self.cipher  # the link may close during the copy
    cdef list pieces = transfer.pieces  # they must outlast an abort on another thread
    cdef char* source = transfer.contiguous(size)
    cdef Block plain = allocate(size) if source == NULL else window(pieces, source, size)
    if zmq.msg_init_size(&frame, sizeof(header) + size + TAG_BYTES) < 0:
        raise MemoryError()
    cdef char* data = <char*>memcpy(zmq.msg_data(&frame), &header, sizeof(header))
    try:
        transfer.move(plain.data if source == NULL else NULL, size, False)
        sealed = window(self, data + sizeof(header), size + TAG_BYTES)
        nonce = nonce_of(&header)
        cipher.for_chunk(nonce).encrypt_into(nonce, plain, data[:sizeof(header)], sealed)
        self.link.sent_bytes += zmq.msg_size(&frame)
        self.sealed_channel.send(&frame, session.number(), now())
    finally:
        zmq.msg_close(&frame)
    return 0


cdef class ChunkSink(Sequencer):
    """Where chunks go. `early_chunks` are sealed ones that overtook their message's frame."""

    def __cinit__(self):
        self.early_chunks = []

    cdef Transfer incoming_transfer(self, uint64_t transfer_id):
        return None

    cdef int take_chunk(self, uint64_t transfer_id, const char* data, size_t size) except -1:
        """`data` is NULL if the bytes are in place already."""
        return 0

    cdef int take_early_chunks(self) except -1:
        cdef Block plain
        while self.early_chunks and self.early_chunks[0][0] <= self.session.received:
            _, transfer_id, plain = self.early_chunks.pop(0)
            self.take_chunk(transfer_id, plain.data, plain.size)
        return 0


@cython.final
cdef class Unsealer(Recipient):
    """Takes a link's sealed chunks. Anyone on the path can write to their connection, so a bad
    one is no fault of the peer's: it is dropped, and the answer asks for a new connection."""

    def __init__(self, ChunkSink link not None, cipher):
        self.link, self.cipher = link, cipher

    cdef bytes take_frame(self, uint32_t epoch, const char* data, size_t size):
        cdef ChunkSink link = self.link
        if link.closed_because is not None or link.is_faulty:
            return None
        try:
            if epoch < link.sealed_session.peer_epoch or unseal(self, epoch, data, size):
                return None
        except Exception as error:
            link.fault(f"a message from it could not be read ({error!r})")
            return None
        if self.refused_epoch == <uint64_t>epoch + 1:
            return None
        self.refused_epoch = <uint64_t>epoch + 1
        return b""


cdef bint unseal(Unsealer self, uint32_t epoch, const char* data, size_t size) except -1:
    """False if the connection has lost or changed something."""
    cdef ChunkSink link = self.link
    cdef SealedHeader header
    cdef Transfer transfer = None
    cdef char* target = NULL
    if size <= sizeof(header) + TAG_BYTES:
        return False
    memcpy(&header, data, sizeof(header))
    if link.sealed_session.classify(header.sequence) != NEXT:
        return link.sealed_session.classify(header.sequence) == STALE
    cdef size_t plain_size = size - sizeof(header) - TAG_BYTES
    if not link.early_chunks and header.after <= link.session.received:
        transfer = link.incoming_transfer(header.transfer_id)
    if transfer is not None and plain_size <= transfer.left:
        target = transfer.contiguous(plain_size)  # which the right chunk overwrites, if this fails
    cdef Block plain
    plain = allocate(plain_size) if target == NULL else window(transfer.pieces, target, plain_size)
    sealed = window(self, <char*>data + sizeof(header), size - sizeof(header))
    try:
        nonce = nonce_of(&header)
        self.cipher.for_chunk(nonce).decrypt_into(nonce, sealed, data[:sizeof(header)], plain)
    except Exception as error:
        if type(error).__name__ != "InvalidTag":  # by name, as cryptography is imported on demand
            raise
        return False
    link.sealed_session.admits(epoch)
    link.sealed_session.accept()
    link.received_bytes += size
    link.send_unnumbered(ACKNOWLEDGE)
    if target != NULL:
        link.take_chunk(header.transfer_id, NULL, plain_size)
    else:
        link.early_chunks.append((header.after, header.transfer_id, plain))
        link.take_early_chunks()
    return True
