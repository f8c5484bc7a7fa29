"""The ring and the doorbell, through seeded schedules and damage."""

import mmap
import random
from collections import deque

import pytest

from rpcfast._wire.ring import Doorbell, Ring

HEADER = 256


def ends(capacity=1024):
    memory = mmap.mmap(-1, HEADER + capacity)
    return memory, Ring(memory), Ring(memory)


def test_frames_come_out_whole_and_in_order():
    chance, (_, writer, reader), waiting = random.Random(1), ends(), deque()
    for _ in range(20_000):
        if chance.random() < 0.55:
            frame = chance.randbytes(chance.randint(0, writer.largest + 20))
            if writer.write(frame):
                waiting.append(frame)
            else:
                assert waiting or len(frame) > writer.largest
        else:
            assert reader.read() == (waiting.popleft() if waiting else None)


@pytest.mark.timeout(900)  # for --long
def test_damage_gives_an_error_and_never_a_wrong_frame(long):
    chance, noticed = random.Random(2), 0
    for _ in range(300_000 if long else 3_000):
        (memory, writer, reader), sent = ends(), []
        for _ in range(chance.randrange(12)):  # so that it may have wrapped
            assert writer.write(bytes(chance.randrange(300)))
            reader.read()
        while writer.write(frame := chance.randbytes(chance.randint(1, 200))):
            sent.append(frame)
        for _ in range(chance.randint(1, 3)):
            place = chance.choice([chance.randrange(8), chance.randrange(len(memory))])
            memory[place] = chance.choice([0, 1, 64, 128, 255])
        got = []
        try:
            while (frame := reader.read()) is not None:
                got.append(frame)
        except ValueError:
            noticed += 1
        assert got == sent[: len(got)]
    assert noticed > 1000


def test_a_damaged_tail_is_an_error_for_the_writer():
    memory, writer, _ = ends()
    memory[HEADER // 2 : HEADER // 2 + 8] = b"\x01" * 8
    with pytest.raises(ValueError, match="out of range"):
        while writer.write(b"x"):
            pass


def test_a_writer_that_dies_in_a_record_leaves_a_prefix():
    memory, writer, reader = ends()
    writer.write(b"whole")
    head = memory[:8]
    writer.write(b"written, but never published")
    memory[:8] = head
    assert [reader.read(), reader.read()] == [b"whole", None]


@pytest.mark.parametrize("size", [0, HEADER, HEADER + 1000])
def test_memory_of_a_wrong_size_is_refused(size):
    with pytest.raises(ValueError, match=r"too small|power of two"):
        Ring(bytearray(size))


def run_handshake(seed, looks_before_sleeping=True):
    """Each `yield` is a place where another process may run. Returns the frames left unread."""
    chance, memory = random.Random(seed), mmap.mmap(-1, 8)
    doorbell, rings, wakeups = Doorbell(memory), [ends()[1:] for _ in range(3)], []

    def write(slot):
        own = Doorbell(memory)
        for _ in range(chance.randint(1, 4)):
            assert rings[slot][0].write(b"frame")
            yield
            must_wake = own.ring(slot)
            yield
            if must_wake:
                wakeups.append(slot)

    def read():
        while True:
            bits = doorbell.take()
            for slot in range(3):
                yield
                while bits >> slot & 1 and rings[slot][1].read():
                    yield
            may_sleep = doorbell.begin_sleep() or not looks_before_sleeping
            yield
            while may_sleep and not wakeups:
                yield "asleep"
            wakeups.clear()
            doorbell.end_sleep()

    reader, writers = read(), [write(slot) for slot in range(3)]
    while writers:
        if chance.random() < 0.6:
            next(reader)
        elif next(writer := chance.choice(writers), "done"):
            writers.remove(writer)
    while not next(reader):
        pass
    return sum(ring.has_unread() for _, ring in rings)


def test_no_wakeup_is_lost(long):
    assert not any(map(run_handshake, range(100_000 if long else 2_000)))
    # The model can tell: without the last look, some schedule loses one.
    assert any(run_handshake(seed, looks_before_sleeping=False) for seed in range(100))
