"""Gives each worker its own stream from a random generator that is among the globals.

Stream 0 goes on where the caller's generator stood. Each other is seeded from that state and its
own number, so a seeded program stays repeatable.
"""

import hashlib
import itertools
import os
import random
import sys
from collections.abc import Iterator
from typing import Any

# By id: a generator, its state when first and when last sent, and the streams that are left.
_sent: dict[int, tuple[Any, Any, Any, Iterator[int]]] = {}
_TWISTS = 200  # a Mersenne Twister that is further on than this many rounds counts as seeded anew
_CHILDREN = 1 << 20  # how many a SeedSequence may spawn on each worker


def kinds() -> tuple[type, ...]:
    """A numpy `Generator` is not among them, since its state is in its `BitGenerator`."""
    found: list[Any] = [random.Random]
    if numpy_random := sys.modules.get("numpy.random"):
        found += numpy_random.BitGenerator, numpy_random.RandomState, numpy_random.SeedSequence
    if hasattr(torch := sys.modules.get("torch"), "Generator"):
        found.append(torch.Generator)  # type: ignore[union-attr]
    return tuple(found)


def _state(generator: Any) -> tuple[Any, Any]:
    """What tells its seeding, or a Mersenne Twister's words; and all that changes with a draw."""
    if isinstance(generator, random.Random):
        return generator.getstate()[1][:-1], generator.getstate()
    if hasattr(generator, "manual_seed"):
        return generator.initial_seed(), generator.get_state().tolist()
    if hasattr(generator, "n_children_spawned"):
        return repr(generator.entropy), generator.n_children_spawned
    bits = getattr(generator, "_bit_generator", generator)
    state = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in bits.state["state"].items()}
    is_twister = len(state.get("key", ())) == 624
    return tuple(state["key"]) if is_twister else repr(getattr(bits, "seed_seq", None)), state


def _has_moved_on(before: Any, now: Any) -> bool:
    """Whether only draws lie between two states, and no seeding."""
    if before == now or type(before) is not tuple:
        return bool(before == now)
    twister = random.Random()
    twister.setstate((3, (*before, 624), None))
    for _ in range(_TWISTS):
        twister.getrandbits(32 * 624)
        if twister.getstate()[1][:-1] == now:
            return True
    return False


def streams_of(generator: Any) -> Iterator[int]:
    """Only seeding starts them over. Else a worker would repeat what an earlier call has drawn."""
    state = _state(generator)
    _, first, last, streams = _sent.get(id(generator), (None, state, state, itertools.count()))
    if state != last and (state == first or not _has_moved_on(last[0], state[0])):
        first, streams = state, itertools.count()
    _sent[id(generator)] = generator, first, state, streams
    return streams


def unrelated_streams() -> Iterator[int]:
    """For a worker that passes a generator on, and cannot know which numbers are taken."""
    return itertools.count(1 << 64 | int.from_bytes(os.urandom(8)))


def enter_stream(generator: Any, stream: int) -> None:
    if not stream:
        return
    seed = int.from_bytes(hashlib.sha256(repr((_state(generator), stream)).encode()).digest())
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif hasattr(generator, "manual_seed"):
        generator.manual_seed(seed % 2**63)
    elif hasattr(generator, "n_children_spawned"):
        spawned = (generator.n_children_spawned + stream * _CHILDREN) % 2**32
        generator.__init__(**generator.state | {"n_children_spawned": spawned})
    else:
        getattr(generator, "_bit_generator", generator).__init__(seed)


def sweep() -> None:
    for key in list(_sent):
        if sys.getrefcount(_sent[key][0]) <= 2:  # the table's, and the argument
            del _sent[key]


def forget_all() -> None:
    _sent.clear()
