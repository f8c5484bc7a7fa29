from concurrent.futures import ThreadPoolExecutor

import pytest
from support import echo, eventually, free_port, on_another_thread, set_event, wait_event

import rpcfast as rpc
from rpcfast.profiler import profile, record_function

torch = pytest.importorskip("torch")

from rpcfast import autograd  # noqa: E402


def ones(*shape):
    return torch.ones(shape or 2, requires_grad=True)


def far(function, *args, to=1):
    return rpc.rpc_sync(to, function, args)


def gradient(loss_of, x):
    with autograd.context() as context_id:
        autograd.backward(context_id, [loss_of(x).sum()])
        return autograd.get_gradients(context_id)[x]


def open_contexts():
    return [far(rpc.debug_info, to=rank)["num_autograd_contexts"] for rank in range(3)]


def relay(function, *args):
    return far(function, *args, to=2) * 1


def test_gradients_stay_out_of_grad_and_are_not_shared(workers):
    x, y = ones(), torch.nn.Parameter(torch.ones(2))
    x.grad = torch.full((2,), 7.0)
    with autograd.context() as context_id:
        autograd.backward(context_id, [far(torch.add, x, y).sum()])
        found = autograd.get_gradients(context_id)
    found[x].zero_()
    assert (found[y].tolist(), x.grad.tolist(), y.grad) == ([1, 1], [7, 7], None)


class Tagged(torch.Tensor):
    pass


def describe(parameter, tagged):
    return isinstance(parameter, torch.nn.Parameter), parameter.note, type(tagged), tagged * 3


def test_classes_and_attributes_survive(workers):
    parameter, x = torch.nn.Parameter(torch.ones(2)), ones()
    parameter.note = "kept"
    with autograd.context() as context_id:
        *facts, tripled = far(describe, parameter, x.as_subclass(Tagged))
        autograd.backward(context_id, [tripled.sum()])
        assert autograd.get_gradients(context_id)[x].tolist() == [3, 3]
    assert facts == [True, "kept", Tagged]


def test_a_module_sent_as_an_argument_gets_gradients(workers):
    layer = torch.nn.Linear(2, 1, bias=False)
    found = gradient(lambda _: far(torch.nn.Module.__call__, layer, torch.ones(2)), layer.weight)
    assert found.tolist() == [[1, 1]]


def test_sparse_gradients_add_to_dense_ones(workers):
    table, rows = ones(4, 2), torch.tensor([1, 1, 3])

    def look_up(table):
        return torch.nn.functional.embedding(rows, table, sparse=True)

    with autograd.context() as context_id:
        autograd.backward(context_id, [far(look_up, table).sum()])
        assert autograd.get_gradients(context_id)[table].is_sparse
        autograd.backward(context_id, [far(torch.sum, table)])
        assert autograd.get_gradients(context_id)[table][:, 0].tolist() == [1, 3, 1, 2]


def test_changes_in_place_on_either_side(workers):
    def loss_of(x):
        sent = x * 2
        result = far(torch.Tensor.mul_, sent, 3)
        return result.add_(sent.mul_(5))

    assert gradient(loss_of, ones()).tolist() == [16, 16]


def test_each_loss_frees_only_its_own_graph(workers):
    x = ones()
    with autograd.context() as context_id:
        first, second = far(lambda x: (x.exp().sum(), (x * x).sum()), x)
        autograd.backward(context_id, [second], retain_graph=True)
        autograd.backward(context_id, [first])
        autograd.backward(context_id, [second])
        torch.testing.assert_close(autograd.get_gradients(context_id)[x], x.exp() + 4)
        with pytest.raises(RuntimeError, match="second time"):
            autograd.backward(context_id, [second])


def test_a_call_in_flight_does_not_hold_up_backward(workers):
    def slow(x):
        wait_event("in flight")
        return x * 2

    x = ones()
    with autograd.context() as context_id:
        pending = rpc.rpc_async(1, slow, (x,))
        autograd.backward(context_id, [far(torch.sum, x)])
        assert autograd.get_gradients(context_id)[x].tolist() == [1, 1]
    far(set_event, "in flight")
    assert pending.wait().tolist() == [2, 2]
    eventually(lambda: open_contexts() == [0, 0, 0])


async def doubled_elsewhere(x):
    return await rpc.rpc_async(2, torch.mul, (x, 2))


def test_coroutines_are_followed(workers):
    assert gradient(lambda x: far(doubled_elsewhere, x), ones()).tolist() == [2, 2]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_grad_mode_counts_where_the_call_is_made(workers, mode):
    x = ones()
    with autograd.context() as context_id:
        recorded = rpc.rpc_async(1, torch.mul, (x, 2))
        with mode():
            kept = rpc.remote(1, torch.mul, (x, 2))
            assert not far(torch.mul, x, 2).requires_grad
            result = recorded.wait()
        assert not kept.to_here().requires_grad
        assert far(torch.is_grad_enabled)
        autograd.backward(context_id, [result.sum()])
        assert autograd.get_gradients(context_id)[x].tolist() == [2, 2]


def test_leaf_hooks_see_the_whole_gradient(workers):
    x, seen = ones(), []
    x.register_hook(lambda gradient: gradient.clamp(max=4))
    x.register_post_accumulate_grad_hook(lambda leaf: seen.append(leaf.grad.mul_(2).tolist()))
    assert gradient(lambda x: far(torch.mul, x, 3) + far(torch.mul, x, 3), x).tolist() == [8, 8]
    assert (seen, x.grad) == ([[8, 8]], None)


def test_messages_grow_linearly_on_a_chain_of_diamonds(workers):
    def bytes_for(length):
        def chain(x):
            for _ in range(length):
                x = (far(echo, x) + far(echo, x, to=2)) / 2
            return x

        before = rpc.debug_info()["bytes_sent"]
        assert gradient(chain, ones()).tolist() == [1, 1]
        return rpc.debug_info()["bytes_sent"] - before

    assert bytes_for(100) < 12 * bytes_for(10)


def scaled(rref, factor):
    return (rref.local_value() * factor).sum()


def gradient_on_owner(rref, context_id):
    return autograd.get_gradients(context_id)[rref.local_value()].tolist()


def test_concurrent_contexts_share_a_parameter_without_mixing(workers):
    shared = rpc.remote(1, ones)

    def train(factor):
        for _ in range(10):
            with autograd.context() as context_id:
                autograd.backward(context_id, [far(scaled, shared, ones() * factor)])
                assert far(gradient_on_owner, shared, context_id) == [factor] * 2

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(train, range(6)))


def test_a_context_is_released_along_nested_calls(workers):
    with autograd.context() as context_id:
        far(relay, echo, ones())
        assert min(open_contexts()) >= 1
    eventually(lambda: open_contexts() == [0, 0, 0])
    with pytest.raises(rpc.RpcError, match="no autograd context"):
        far(autograd.get_gradients, context_id, to=2)


def test_a_request_that_starts_after_the_release_leaves_nothing(workers):
    late = rpc.remote(1, lambda: wait_event("released") or "late")
    with autograd.context():
        held = late.rpc_async().upper()
        far(echo, 1)
    eventually(lambda: open_contexts() == [0, 0, 0])
    far(set_event, "released")
    assert held.wait() == "LATE"
    eventually(lambda: open_contexts() == [0, 0, 0])


class Faulty(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        raise ZeroDivisionError("bad gradient")


def faulty(x):
    return Faulty.apply(x)


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda x: far(relay, faulty, x),
        lambda x: faulty(far(relay, echo, x)),
        lambda x: far(relay, echo, faulty(x)),
        lambda x: far(echo, far(faulty, far(echo, x), to=2)),
    ],
)
def test_an_error_arrives_with_its_traceback(workers, loss_of):
    x = ones()
    with autograd.context() as context_id:
        loss = loss_of(x).sum()
        for _ in range(5):
            with pytest.raises(ZeroDivisionError, match="bad gradient") as caught:
                autograd.backward(context_id, [loss], retain_graph=True)
        assert "in backward" in f"{caught.getrepr(style='native')}"
        autograd.backward(context_id, [far(relay, torch.sum, x)])
        assert autograd.get_gradients(context_id)[x].tolist() == [1, 1]


def test_an_error_does_not_wait_for_a_worker_that_is_stuck(workers):
    def stuck(x):
        x.register_hook(lambda _: wait_event("unstick"))
        return x * 1

    with pytest.raises(ZeroDivisionError):
        gradient(lambda x: far(faulty, x, to=2) + far(stuck, x), ones())
    far(set_event, "unstick")


@pytest.mark.parametrize(
    ("roots", "kind", "text"),
    [
        ([], rpc.RpcError, "at least one"),
        (ones().sum(), TypeError, "list of tensors"),
        ([1.0], TypeError, "must be a tensor"),
        ([ones()], rpc.RpcError, "scalar"),
        ([torch.ones(1)], rpc.RpcError, "does not require grad"),
    ],
)
def test_bad_roots_are_named(workers, roots, kind, text):
    with autograd.context() as context_id, pytest.raises(kind, match=text):
        autograd.backward(context_id, roots)


def test_misuse_gets_clear_errors(workers):
    x = ones()
    with autograd.context() as context_id:
        with pytest.raises(rpc.RpcError, match="do not nest"), autograd.context():
            pass
        old = far(torch.sum, x)
        with pytest.raises(rpc.RpcError, match=r"rpcfast\.autograd\.backward"):
            old.backward(retain_graph=True)
    with pytest.raises(rpc.RpcError, match="no autograd context"):
        autograd.backward(context_id, [old])
    with pytest.raises(rpc.RpcError, match="another autograd context"):
        gradient(lambda x: x * old, x)
    with pytest.raises(TypeError, match="must be an int"):
        autograd.get_gradients("1")


def test_rref_backward(workers):
    x = ones()
    with autograd.context() as context_id:
        theirs = rpc.remote(1, relay, (torch.sum, x))
        theirs.backward(context_id, retain_graph=True)
        rpc.RRef(theirs.to_here() * 2).backward(context_id)
        assert autograd.get_gradients(context_id)[x].tolist() == [3, 3]
        with pytest.raises(rpc.RpcError, match="needs a context_id"):
            theirs.backward()
        with pytest.raises(rpc.RpcError, match="not of str"):
            rpc.remote(1, str).backward(context_id)
    rpc.RRef(x.sum()).backward()
    assert x.grad.tolist() == [1, 1]


def marked(x):
    def hook(_gradient):
        with record_function("in hook"):
            pass

    x.register_hook(hook)
    return x.sum()


@pytest.mark.parametrize("from_user", [False, True])
def test_backward_shows_in_the_profile(workers, from_user):
    with autograd.context() as context_id:
        loss = rpc.remote(1, relay, (marked, ones()))
        root = loss.to_here()
        with profile(torch_ops=False) as prof:
            if from_user:
                loss.backward(context_id)
            else:
                autograd.backward(context_id, [root])
    events = prof.function_events
    assert {e.node_id for e in events if e.name.endswith("autograd.backward")} == {0, 1, 2}
    assert [e.node_id for e in events if e.name.endswith("in hook")] == [2]


# DistributedDataParallel, with workers 1 and 2 as the replicas


def join_replicas(port):
    rank = rpc.get_worker_info().id - 1
    torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)


def on_both(function, *args):
    return rpc.futures.wait_all([rpc.rpc_async(rank, function, args) for rank in (1, 2)])


@pytest.fixture(scope="module")
def replicas(workers):
    on_both(join_replicas, free_port())
    yield
    on_both(torch.distributed.destroy_process_group)


def refuses_fsdp(version):
    from torch.distributed import device_mesh, fsdp

    module = torch.nn.Linear(2, 2)
    if version == 1:
        module = fsdp.FullyShardedDataParallel(module, device_id=torch.device("cpu"))
    else:
        fsdp.fully_shard(module, mesh=device_mesh.init_device_mesh("cpu", (2,)))
    with autograd.context() as context_id, pytest.raises(rpc.RpcError, match="FSDP"):
        autograd.backward(context_id, [module(torch.ones(1, 2)).sum()])


@pytest.mark.parametrize("version", [1, 2])
def test_fsdp_is_refused(replicas, version):
    on_both(refuses_fsdp, version)


class Heads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList([torch.ones(1), torch.ones(1)])

    def forward(self, x, heads=(0, 1)):
        return sum(x * self.weights[head] for head in heads)


def make_replica(**options):
    return torch.nn.parallel.DistributedDataParallel(Heads(), **options)


def read(model, context_id):
    assert all(each.grad is None for each in model.parameters())
    return [autograd.get_gradients(context_id)[each].item() for each in model.parameters()]


def train_replica(options):
    model, rank, results = make_replica(**options), rpc.get_worker_info().id, []
    heads = (rank - 1,) if options.get("find_unused_parameters") else (0, 1)
    for _ in range(3):
        with autograd.context() as context_id:
            if not options.get("static_graph"):
                with model.no_sync():
                    autograd.backward(context_id, [model(torch.tensor([2.0 * rank]), heads)])
            x = far(torch.mul, ones(1), 2.0 * rank, to=0)
            autograd.backward(context_id, [far(torch.sum, model(x, heads), to=0)])
            results.append(read(model, context_id))
    return results


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [6, 6]),
        ({"gradient_as_bucket_view": True}, [6, 6]),
        ({"static_graph": True}, [3, 3]),
        ({"find_unused_parameters": True}, [2, 4]),
    ],
)
def test_ddp_averages(replicas, options, expected):
    assert on_both(train_replica, options) == [[expected] * 3] * 2


def test_ddp_averages_across_callees_of_one_context(replicas):
    models, x = [rpc.remote(rank, make_replica) for rank in (1, 2)], ones(1)
    with autograd.context() as context_id:
        outputs = [model.rpc_async()(x * n) for model, n in zip(models, (2, 4), strict=True)]
        autograd.backward(context_id, rpc.futures.wait_all(outputs))
        assert autograd.get_gradients(context_id)[x].item() == 12
        for model in models:
            found = far(lambda rref: read(rref.local_value(), context_id), model, to=model.owner())
            assert found == [3, 3]


def test_contexts_belong_to_their_thread(workers):
    with autograd.context():
        assert on_another_thread(far, echo, ones()).is_leaf
        assert not far(echo, ones()).is_leaf


def test_a_functions_own_backward_adds_to_a_leaf_that_was_also_sent(workers):
    class Recomputes(torch.autograd.Function):
        @staticmethod
        def forward(node, anchor):
            return anchor.clone()

        @staticmethod
        def backward(node, given):
            with torch.enable_grad():
                (x * 5).backward(given)

    x = ones(1)
    assert gradient(lambda x: far(torch.mul, x, 2) + Recomputes.apply(ones(1)), x).item() == 7
    assert x.grad is None


def test_a_leaf_may_be_a_root(workers):
    leaf = torch.ones((), requires_grad=True)
    with autograd.context() as context_id:
        autograd.backward(context_id, [leaf])
        assert (autograd.get_gradients(context_id)[leaf].item(), leaf.grad) == (1, None)
