"""Arrays and bytes, over shared memory and over the socket."""

import copyreg
import gc
import itertools
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import echo

import rpcfast as rpc

SIZES = [0, 1, 65_535, 65_536, 131_072, 131_073, (1 << 20) + 1, 5 << 20]


@pytest.fixture(scope="module", params=["auto", "tcp"], autouse=True)
def transport(request):
    with rpc.LocalCluster(1, rpc.Options(transport=request.param)):
        yield request.param


@st.composite
def views(draw):
    dtype = draw(arrays.scalar_dtypes() | arrays.nested_dtypes(max_itemsize=64))
    shape = draw(arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=5))
    if draw(st.booleans()):
        shape = (draw(st.integers(1000, 9000)), *shape)
    size = int(np.prod(shape)) * dtype.itemsize
    noise = np.random.default_rng(draw(st.integers(0, 99))).bytes(size)
    array = np.ndarray(shape, dtype, noise, order=draw(st.sampled_from("CF")))
    array = array.transpose(draw(st.permutations(range(array.ndim))))
    array = array[(*(slice(None, None, draw(st.sampled_from([1, 2, -1]))) for _ in shape), ...)]
    return np.broadcast_to(array, (2, *array.shape)) if draw(st.booleans()) else array


@settings(max_examples=150)
@given(st.lists(views(), min_size=1, max_size=3))
def test_random_arrays_round_trip(sent):
    for before, after in zip(sent, rpc.rpc_sync(1, echo, (sent,)), strict=True):
        assert (after.dtype, after.shape) == (before.dtype, before.shape)
        assert after.tobytes() == before.tobytes()
        assert after.flags.writeable
        assert after.flags.aligned
        assert after.flags.f_contiguous >= before.flags.f_contiguous
        assert not after.size or after.ctypes.data % 64 == 0


@pytest.mark.parametrize(
    "array",
    [
        np.array([1, "a", None], dtype=object),
        np.array([(1, [2])], dtype=[("n", ">i4"), ("item", object)]),
        np.array(["a", "größe"]),
        np.ma.masked_array(np.arange(100_000), np.arange(100_000) % 2),
        np.rec.array([(1, 2.0)], names="a,b"),
        np.float32(3),
    ],
    ids=lambda array: f"{type(array).__name__}-{array.dtype.kind}",
)
def test_unusual_arrays(array):
    returned = rpc.rpc_sync(1, echo, (array,))
    assert (type(returned), returned.dtype) == (type(array), array.dtype)
    assert returned.tolist() == array.tolist()


class Tagged(np.ndarray):
    pass


@pytest.mark.parametrize("size", [10, 1 << 20])
def test_a_read_only_subclass_arrives_writable_and_aligned(size):
    array = np.arange(size).view(Tagged)
    array.flags.writeable = False
    returned = rpc.rpc_sync(1, echo, (array,))
    assert type(returned) is Tagged
    assert (returned == array).all()
    assert returned.flags.writeable
    assert returned.flags.aligned


@pytest.mark.parametrize("kind", [bytes, bytearray, lambda noise: noise.hex()])
def test_strings_of_bytes_of_awkward_sizes(kind):
    values = [kind(os.urandom(size)) for size in SIZES]
    for value in *values, values, {"twice": [values[-1], "between", values[-1]]}:
        returned = rpc.rpc_sync(1, echo, (value,))
        assert type(returned) is type(value)
        assert returned == value
    assert returned["twice"][0] is returned["twice"][2]


def test_one_object_stays_one_and_two_views_become_two():
    array = np.arange(100_000)
    first, second, view = rpc.rpc_sync(1, echo, ([array, array, array[:]],))
    assert first is second
    assert not np.shares_memory(first, view)


def outline(value, seen):
    """Types, contents, and which mutable parts are one object."""
    if isinstance(value, rpc.RRef):
        return value.to_here()
    if not isinstance(value, list | dict | tuple | np.ndarray):
        return type(value), value
    number = None if type(value) is tuple else seen.setdefault(id(value), len(seen))
    if isinstance(value, np.ndarray):
        return number, value.dtype, value.tolist()
    if type(value) is dict:
        return number, [(key, outline(item, seen)) for key, item in value.items()]
    return number, type(value), [outline(item, seen) for item in value]


def containers(items):
    keys = st.integers(0, 3) | st.text(max_size=2) | st.tuples(st.booleans())
    lists = st.lists(items, max_size=4)
    twice = items.map(lambda item: [item, (item,)])
    return lists | lists.map(tuple) | st.dictionaries(keys, items, max_size=3) | twice


LEAVES = st.one_of(
    st.sampled_from([None, True, 7, 1.5, "text", b"bytes", ...]),
    st.builds(np.full, st.sampled_from([0, 3, 20_000]), st.sampled_from([1, 2.5, "x", None])),
    st.builds(np.arange, st.integers(1, 4)),
    st.builds(rpc.RRef, st.integers(0, 99)),
)


@settings(max_examples=200)
@given(st.recursive(LEAVES, containers, max_leaves=8))
def test_small_mixtures_keep_their_shape_and_their_sharing(value):
    before = outline(value, {})
    assert outline(rpc.rpc_sync(1, echo, (value,)), {}) == before == outline(value, {})


def test_a_dict_that_a_collection_reorders_keeps_its_values_under_their_keys():
    def reorder(phase, _):
        if phase == "start":
            sent.update([(key, sent.pop(key)) for key in list(sent)[:1]])

    rpc.rpc_sync(1, echo, (np.ones(1),))  # the first of a type goes through pickle
    thresholds = gc.get_threshold()
    for threshold in range(1, 30):
        sent = {key: np.array([ord(key)]) for key in "abcdefg"}
        spare = [([], {}) for _ in range(200)]  # reused ones would not count toward a collection
        gc.callbacks.append(reorder)
        gc.set_threshold(threshold)
        try:
            call = rpc.rpc_async(1, echo, (sent,))
        finally:
            gc.set_threshold(*thresholds)
            gc.callbacks.remove(reorder)
        assert all(value[0] == ord(key) for key, value in call.wait().items())
        spare.clear()


def test_thousands_of_arrays_in_one_message():
    sent = [np.full(i % 700, i) for i in range(5000)]
    assert all(map(np.array_equal, sent, rpc.rpc_sync(1, echo, (sent,))))


@pytest.mark.parametrize("size", [10, 4 << 20])
def test_arguments_are_captured(size):
    array, blob = np.ones(size), bytearray(b"x") * size
    future, rref = rpc.rpc_async(1, np.sum, (array,)), rpc.remote(1, set, (blob,))
    array[:] = 0
    blob[:] = b"y"
    assert (future.wait(), rref.to_here()) == (size, {ord("x")})


def test_received_arrays_are_not_changed_by_later_traffic():
    kept = [rpc.rpc_sync(1, np.full, (40_000, i)) for i in range(600)]
    assert all((array == i).all() for i, array in enumerate(kept))


def shared_bytes():
    return rpc.debug_info()["shared_memory_bytes"]


def test_segments_are_reused_and_have_no_name(transport):
    names = set(Path("/dev/shm").glob("*"))
    array = np.ones(3 << 20)
    rpc.rpc_sync(1, len, (array,))
    before = shared_bytes()
    for _ in range(10):
        rpc.rpc_sync(1, len, (array,))
    assert shared_bytes() <= before
    assert (before >= array.nbytes) == (transport == "auto" and sys.platform == "linux")
    assert not [path for path in set(Path("/dev/shm").glob("*")) - names if "rpc" in path.name]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.unsanitized
def test_a_forked_child_has_its_own_copy_of_a_received_array():
    ours, theirs = (rpc.rpc_sync(1, np.full, (1 << 18, value)) for value in (1, 2))
    readable, writable = os.pipe()
    if (child := os.fork()) == 0:
        signal.alarm(60)
        ours[:] = 0
        os.write(writable, b"!")
        os.kill(os.getpid(), signal.SIGSTOP)
        os._exit(0 if (theirs == 2).all() else 1)
    os.read(readable, 1)
    os.waitpid(child, os.WUNTRACED)
    del theirs
    gc.collect()
    for _ in range(5):
        rpc.rpc_sync(1, np.full, (1 << 18, 3))
    os.kill(child, signal.SIGCONT)
    assert os.waitpid(child, 0)[1] == 0
    assert (ours == 1).all()
    os.close(readable)
    os.close(writable)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.unsanitized
def test_a_forked_child_sends_nothing_as_it_frees_what_other_threads_held():
    own = threading.local()
    with ThreadPoolExecutor(1) as thread:
        for _ in range(10):  # until there is a ring
            thread.submit(
                lambda: setattr(own, "array", rpc.rpc_sync(1, np.ones, (1 << 18,)))
            ).result()
        if (child := os.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)
        assert rpc.rpc_sync(1, echo, (7,)) == 7


def test_a_memory_mapped_file_arrives_as_an_array(tmp_path):
    np.save(tmp_path / "data.npy", np.arange(10))
    returned = rpc.rpc_sync(1, echo, (np.load(tmp_path / "data.npy", mmap_mode="r")[2:5],))
    assert (type(returned), returned.tolist()) == (np.ndarray, [2, 3, 4])


@pytest.mark.parametrize("dtype", ["f4", ">i2", "M8[s]"])
def test_permuted_layouts_are_kept(dtype):
    array = np.arange(24).astype(dtype).reshape(2, 3, 4)
    sent = [array.transpose(axes) for axes in itertools.permutations(range(3))]
    for before, after in zip(sent, rpc.rpc_sync(1, echo, (sent,)), strict=True):
        assert (after.strides, after.tolist()) == (before.strides, before.tolist())


class Point:
    def __init__(self):
        self.x = 1


def test_reducers_in_copyreg_come_before_every_fast_path(monkeypatch):
    values = np.arange(2), Point(), ValueError(), rpc.RRef(1)
    for value in values * 2:  # so that each type is known as one that needs no pickle
        assert type(rpc.rpc_sync(1, echo, (value,))) is type(value)
    for value in values:
        monkeypatch.setitem(copyreg.dispatch_table, type(value), lambda _: (str, ("reduced",)))
        assert rpc.rpc_sync(1, echo, ([value],)) == ["reduced"]
    assert type(rpc.rpc_sync(1, echo, (np.arange(2).view(Tagged),))) is Tagged
