"""Tensors, over shared memory and over the socket."""

import copyreg

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import echo

import rpcfast as rpc

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")

DTYPES = """bool uint8 int8 int16 int32 int64 uint16 float16 bfloat16 float32 float64 complex64
    complex128 float8_e4m3fn""".split()  # noqa: SIM905


@pytest.fixture(scope="module", params=["auto", "tcp"], autouse=True)
def transport(request):
    with rpc.LocalCluster(1, rpc.Options(transport=request.param)):
        yield


def round_trip(value):
    return rpc.rpc_sync(1, echo, (value,))


@st.composite
def views(draw):
    dtype = getattr(torch, draw(st.sampled_from(DTYPES)))
    shape = draw(st.lists(st.integers(0, 5), max_size=3))
    if draw(st.booleans()):
        shape.insert(0, draw(st.integers(1000, 20_000)))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    tensor = torch.randint(0, 9, shape, generator=generator).to(dtype)
    if dtype.is_complex:
        tensor = draw(st.sampled_from([torch.conj, lambda t: t.conj().imag, echo]))(tensor * 1j)
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    tensor = tensor[
        tuple(slice(draw(st.integers(0, 1)), None, draw(st.integers(1, 2))) for _ in shape)
    ]
    return tensor.expand(2, *tensor.shape) if draw(st.booleans()) else tensor


@settings(max_examples=150)
@given(st.lists(views(), min_size=1, max_size=3))
def test_random_tensors_round_trip(sent):
    for before, after in zip(sent, round_trip(sent), strict=True):
        assert (after.dtype, after.shape) == (before.dtype, before.shape)
        assert torch.equal(after.to(torch.complex128), before.to(torch.complex128))
        assert after.untyped_storage().nbytes() == after.nbytes
        assert after.data_ptr() % 64 == 0
        assert not after._is_view()
        after.zero_()


@pytest.mark.parametrize("side", [2, 128])
def test_dense_layouts_are_kept(side):
    images = torch.rand(2, 3, side, side).to(memory_format=torch.channels_last)
    assert round_trip(images).stride() == images.stride()
    assert torch.equal(round_trip(images), images)


@pytest.mark.parametrize(
    "convert",
    [
        lambda dense: dense.to_sparse(),
        lambda dense: dense.to_sparse(1),
        lambda dense: torch.sparse_coo_tensor([[0, 0], [1, 1]], [1.0, 2.0], (4, 4)),
        lambda dense: dense.to_sparse_csr(),
        lambda dense: dense.to_sparse_csc(),
        lambda dense: dense.to_sparse_bsr((2, 2)),
        lambda dense: dense.to_sparse_bsc((2, 2)),
        lambda dense: dense.to_sparse().requires_grad_(),
        lambda dense: torch.nn.Parameter(dense.to_sparse()),
    ],
)
def test_sparse_layouts(convert):
    sparse = convert(torch.eye(4))
    returned = round_trip(sparse)
    assert (returned.layout, returned.requires_grad) == (sparse.layout, sparse.requires_grad)
    assert torch.equal(returned.to_dense(), sparse.to_dense())
    assert not sparse.is_sparse or returned.is_coalesced() == sparse.is_coalesced()


def test_quantized_meta_and_nested_tensors():
    quantized = torch.quantize_per_tensor(torch.rand(4), 0.1, 0, torch.qint8)
    assert torch.equal(round_trip(quantized), quantized)
    assert round_trip(torch.empty(3, device="meta")).is_meta
    for layout in torch.strided, torch.jagged:
        nested = torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=layout)
        assert [len(part) for part in round_trip(nested).unbind()] == [2, 3]


class Labelled(torch.Tensor):
    pass


def test_parameters_subclasses_and_attributes():
    plain, labelled = torch.ones(2), torch.ones(2).as_subclass(Labelled)
    frozen = torch.nn.Parameter(torch.ones(2), requires_grad=False)
    derived = torch.ones(2, requires_grad=True) * 1
    for tensor in plain, labelled, frozen, derived, torch.nn.Parameter(torch.ones(2)):
        tensor.note = "kept"
        returned = round_trip(tensor)
        assert (type(returned), returned.requires_grad) == (type(tensor), tensor.requires_grad)
        assert (returned.note, returned.tolist(), returned.is_leaf) == ("kept", [1, 1], True)


def test_a_module_keeps_its_tied_weights_and_trains():
    model = torch.nn.Sequential(
        torch.nn.Linear(300, 300), torch.nn.BatchNorm1d(300), torch.nn.Linear(300, 300)
    )
    model[2].weight = model[0].weight
    returned, batch = round_trip(model), torch.rand(4, 300)
    assert returned[2].weight is returned[0].weight
    assert torch.equal(returned(batch), model(batch))
    returned(batch).sum().backward()
    torch.optim.SGD(returned.parameters(), lr=0.1).step()
    assert isinstance(round_trip(torch.nn.LazyLinear(2))(batch), torch.Tensor)


def test_torchscript():
    unit = torch.jit.CompilationUnit("def twice(x: Tensor, n: int = 2):\n  return x * n\n")
    assert rpc.rpc_sync(1, unit.twice, (torch.ones(1),)).item() == 2
    assert rpc.remote(1, unit.twice, (torch.ones(1),), {"n": 3}).to_here().item() == 3
    module = torch.jit.script(torch.nn.ReLU())
    assert rpc.rpc_sync(1, module, (torch.tensor([-1.0, 1]),)).tolist() == [0, 1]


@rpc.functions.async_execution
def with_torch_future(fail):
    future = torch.futures.Future()
    rpc.futures.fork(future.set_exception if fail else future.set_result, KeyError("inner"))
    return future


def test_a_deferred_function_may_return_a_torch_future():
    with pytest.raises(KeyError, match="inner"):
        rpc.rpc_sync(1, with_torch_future, (True,))


@pytest.mark.parametrize(
    "layout", [torch.Tensor.clone, torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr]
)
def test_results_ignore_the_modes_of_the_thread_that_waits(layout):
    sent = layout(torch.eye(2))
    with torch.inference_mode(), torch.device("meta"):
        results = [round_trip(sent) for _ in range(100)]
    assert all(each.is_cpu and not each.is_inference() for each in results)


def test_registered_operators_are_targets():
    for operator in torch.ops.aten.relu, torch.ops.aten.relu.default:
        assert rpc.rpc_sync(1, operator, (torch.tensor([-1, 2]),)).tolist() == [0, 2]
        assert round_trip(operator) is operator


def test_a_tensor_without_storage_is_refused():
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    with pytest.raises(rpc.RpcError, match="storage has been freed"):
        round_trip(freed)


def test_a_tensor_whose_data_is_replaced_while_it_is_packed_arrives_whole():
    tensor = torch.ones(16 << 20)

    class Replaces:
        def __reduce__(self):
            tensor.data = torch.zeros(1)
            return int, ()

    assert rpc.rpc_sync(1, lambda sent, _: bool(sent.eq(1).all()), (tensor, Replaces()))


@pytest.mark.parametrize("size", [3, 4096, 4097, 50_000])
def test_each_mixture_of_tensors_arrives_in_its_places(size):
    plain, noted, wants = torch.rand(size), torch.rand(size), torch.rand(size, requires_grad=True)
    noted.note = "kept"
    others = [wants, noted, plain.to_sparse(), plain[::2], torch._neg_view(plain), plain[0]]
    for other in others * 2:  # the first of a type always goes through pickle
        back = round_trip({"a": [plain, 1], "b": (other,), "c": plain + 1})
        assert torch.equal(back["a"][0], plain) and torch.equal(back["c"], plain + 1)
        (returned,) = back["b"]
        assert torch.equal(returned.to_dense(), other.to_dense())
        assert (returned.requires_grad, vars(returned)) == (other.requires_grad, vars(other))


@pytest.mark.parametrize("dtype", [torch.quint8, torch.quint4x2, torch.quint2x4])
def test_packed_and_per_channel_quantized_tensors(dtype):
    dense = torch.rand(3, 5)
    for sent in (
        torch.quantize_per_tensor(dense, 0.1, 0, dtype),
        torch.quantize_per_channel(dense, torch.tensor([0.1, 0.2, 0.3]), torch.zeros(3), 0, dtype),
    ):
        returned = round_trip(sent)
        assert (returned.dtype, returned.qscheme()) == (dtype, sent.qscheme())
        assert torch.equal(returned.dequantize(), sent.dequantize())


@pytest.mark.parametrize("left", [0, 8])
@pytest.mark.parametrize("size", [10, 1000])
def test_no_view_is_read_beyond_its_storage(size, left):
    base = torch.ones(size, size, dtype=torch.complex64)
    views = [
        base,
        base[5:],
        base[1, 2:],
        base[:, 1],
        base.T,
        base[1:].conj(),
        base[1].expand(2, -1),
    ]
    views += [torch.nn.Parameter(base[1:]), base[1].as_subclass(Labelled)]
    views.append(torch.sparse_coo_tensor([[0, 1]], base[1, :2], (2,)))
    quantized = torch.quantize_per_tensor(torch.ones(size), 0.1, 0, torch.qint8)[5:]
    for tensor in base, quantized:
        tensor.untyped_storage().resize_(left)
    for view in *views, quantized:
        with pytest.raises(rpc.RpcError, match="freed or shrunk"):
            round_trip(view)
    assert round_trip(base[:0]).shape == (0, size)


def test_a_reducer_in_copyreg_comes_first(monkeypatch):
    assert round_trip(torch.ones(1)).tolist() == [1]
    monkeypatch.setitem(copyreg.dispatch_table, torch.Tensor, lambda t: (list, (t.tolist(),)))
    assert round_trip({"x": torch.ones(1)}) == {"x": [1]}
