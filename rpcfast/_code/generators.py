"""Gives each worker its own stream from a random generator that is among the globals.

Stream 0 goes on where the caller's generator stood. Each other is seeded from that state and its
own number, so a seeded program stays repeatable.
"""

import hashlib
import itertools
import os
import pickle
import random
import sys
from collections.abc import Iterator
from typing import Any

# By id: a generator, the state in which it was last sent, and the streams that are left of that.
_sent: dict[int, tuple[Any, bytes, Iterator[int]]] = {}


def kinds() -> tuple[type, ...]:
    """A numpy `Generator` is not among them, since its state is in its `BitGenerator`."""
    found: list[Any] = [random.Random]
    if numpy_random := sys.modules.get("numpy.random"):
        found += numpy_random.BitGenerator, numpy_random.RandomState
    if hasattr(torch := sys.modules.get("torch"), "Generator"):
        found.append(torch.Generator)  # type: ignore[union-attr]
    return tuple(found)


def _state(generator: Any) -> bytes:
    if isinstance(generator, random.Random):
        return repr(generator.getstate()).encode()
    if hasattr(generator, "manual_seed"):
        return bytes(generator.get_state().tolist())
    return pickle.dumps(getattr(generator, "_bit_generator", generator).state)


def streams_of(generator: Any) -> Iterator[int]:
    """A global that is sent again for another reason must not start its generator over."""
    state = _state(generator)
    if (known := _sent.get(id(generator))) is None or known[1] != state:
        known = _sent[id(generator)] = generator, state, itertools.count()
    return known[2]


def unrelated_streams() -> Iterator[int]:
    """For a worker that passes a generator on, and cannot know which numbers are taken."""
    return itertools.count(1 << 64 | int.from_bytes(os.urandom(8)))


def enter_stream(generator: Any, stream: int) -> None:
    if not stream:
        return
    seed = int.from_bytes(hashlib.sha256(_state(generator) + str(stream).encode()).digest())
    if isinstance(generator, random.Random):
        generator.seed(seed)
    elif hasattr(generator, "manual_seed"):
        generator.manual_seed(seed % 2**63)
    else:
        getattr(generator, "_bit_generator", generator).__init__(seed)


def sweep() -> None:
    for key in list(_sent):
        if sys.getrefcount(_sent[key][0]) <= 2:  # the table's, and the argument
            del _sent[key]


def forget_all() -> None:
    _sent.clear()
