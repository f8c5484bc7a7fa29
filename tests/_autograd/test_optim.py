import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import eventually, is_set, set_event

import rpcfast as rpc

torch = pytest.importorskip("torch")

from rpcfast import autograd  # noqa: E402
from rpcfast._torch import internals  # noqa: E402
from rpcfast.nn import RemoteModule  # noqa: E402
from rpcfast.optim import DistributedOptimizer  # noqa: E402

optim = torch.optim
OPTIMIZERS = [
    each
    for each in vars(optim).values()
    if isinstance(each, type) and each not in (optim.Optimizer, optim.LBFGS, optim.SparseAdam)
]


def make(index):
    return torch.nn.Parameter(torch.linspace(-1, 1 + index, 4).reshape(2, 2))


def spread(ranks=(1, 0, 2, 1)):
    return [rpc.remote(rank, make, (index,)) for index, rank in enumerate(ranks)]


def loss_of(values):
    return (values[0] @ values[1] * values[2]).square().sum()  # the last has no gradient


def step(optimizer, rrefs):
    with autograd.context() as context_id:
        autograd.backward(context_id, [loss_of([each.to_here() for each in rrefs])])
        optimizer.step(context_id)


def step_locally(optimizer, parameters):
    optimizer.zero_grad()
    loss_of(parameters).backward()
    optimizer.step()


def assert_same(rrefs, parameters):
    torch.testing.assert_close([each.to_here() for each in rrefs], parameters)


@pytest.mark.parametrize("kind", OPTIMIZERS, ids=lambda kind: kind.__name__)
def test_steps_equal_the_local_ones(workers, kind):
    rrefs, parameters = spread(), [make(index) for index in range(4)]
    distributed, local = DistributedOptimizer(kind, rrefs, lr=0.01), kind(parameters, lr=0.01)
    for _ in range(3):
        step(distributed, rrefs)
        step_locally(local, parameters)
    assert_same(rrefs, parameters)
    assert rrefs[1].local_value().grad is None


def test_sparse_gradients(workers):
    table = RemoteModule("worker1", torch.nn.Embedding, (3, 1), {"sparse": True})
    (weight,) = table.remote_parameters()
    before, optimizer = weight.to_here(), DistributedOptimizer(optim.SparseAdam, [weight], lr=0.5)
    with autograd.context() as context_id:
        autograd.backward(context_id, [table(torch.tensor([1])).sum()])
        optimizer.step(context_id)
    torch.testing.assert_close((before - weight.to_here()).flatten(), torch.tensor([0, 0.5, 0]))


def test_state_has_the_local_layout_and_moves_to_other_owners(workers):
    def groups(members):
        return [{"params": members[:2], "lr": 0.1}, {"params": members[2:]}]

    rrefs, parameters = spread(), [make(index) for index in range(4)]
    first = DistributedOptimizer(optim.Adam, groups(rrefs), lr=0.01)
    local = optim.Adam(groups(parameters), lr=0.01)
    step(first, rrefs)
    step_locally(local, parameters)
    saved, expected = first.state_dict(), copy.deepcopy(local.state_dict())
    moved = [
        rpc.remote(rank, torch.nn.Parameter, (each.detach(),))
        for rank, each in zip((0, 2, 2, 0), parameters, strict=True)
    ]
    step(first, rrefs)
    assert saved["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(saved["state"], expected["state"])

    second = DistributedOptimizer(optim.Adam, groups(moved), lr=5)
    second.load_state_dict(saved)
    step(second, moved)
    step_locally(local, parameters)
    assert_same(moved, parameters)
    torch.testing.assert_close(saved["state"], expected["state"])
    with pytest.raises(ValueError, match="groups of"):
        DistributedOptimizer(optim.Adam, moved).load_state_dict(saved)


@pytest.mark.skipif(not internals.SHOWS_SAVED_TENSORS, reason="torch is too old")
def test_concurrent_trainers_lose_no_step_and_do_not_fail_each_other(workers):
    layer = RemoteModule("worker1", torch.nn.Linear, (8, 1), {"bias": False})
    (weight,) = layer.remote_parameters()
    before, shared = weight.to_here(), DistributedOptimizer(optim.SGD, [weight], lr=0.125)

    def train(index):
        optimizer = shared if index % 2 else DistributedOptimizer(optim.SGD, [weight], lr=0.125)
        for _ in range(20):
            with autograd.context() as context_id:
                autograd.backward(context_id, [layer(torch.ones(8, requires_grad=True))])
                optimizer.step(context_id)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(train, range(4)))
    torch.testing.assert_close(weight.to_here(), before - 10)


def test_a_lone_trainer_is_told_of_a_graph_that_a_step_spoiled(workers):
    eventually(lambda: rpc.debug_info()["num_autograd_contexts"] == 0)
    parameter = make(0)
    optimizer = DistributedOptimizer(optim.SGD, [rpc.RRef(parameter)], lr=0.1)
    with autograd.context() as context_id:
        loss = parameter.square().sum()
        autograd.backward(context_id, [loss], retain_graph=True)
        optimizer.step(context_id)
        with pytest.raises(RuntimeError, match="inplace"):
            autograd.backward(context_id, [loss])


class Rebinding(optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data - parameter.grad


def test_memory_may_be_replaced_by_the_module_or_the_optimizer(workers):
    parameter = make(0)
    optimizer = DistributedOptimizer(Rebinding, [rpc.RRef(parameter)])
    parameter.data = torch.zeros(2, 2, dtype=torch.float64)
    with autograd.context() as context_id:
        autograd.backward(context_id, [parameter.sum()])
        optimizer.step(context_id)
    assert parameter.tolist() == [[-1, -1], [-1, -1]]


def test_bad_input(workers):
    for given, kind, text in [
        ([], ValueError, "empty"),
        ([make(0)], TypeError, "Wrap a local parameter"),
        (rpc.RRef(make(0)), TypeError, "list of RRefs"),
        ([rpc.remote(1, str)], TypeError, "holds str"),
    ]:
        with pytest.raises(kind, match=text):
            DistributedOptimizer(optim.SGD, given)
    with pytest.raises(ValueError, match="learning rate"):
        DistributedOptimizer(optim.SGD, spread(), lr=-1)
    with pytest.raises(rpc.RpcError, match="no autograd context"):
        DistributedOptimizer(optim.SGD, spread()).step(5)


def test_step_hooks_run(workers):
    parameter = make(0)

    def hooked(parameters):
        optimizer = optim.SGD(parameters)
        optimizer.register_step_post_hook(lambda *_: set_event("stepped"))
        return optimizer

    optimizer = DistributedOptimizer(hooked, [rpc.RRef(parameter)])
    with autograd.context() as context_id:
        optimizer.step(context_id)
    assert is_set("stepped")


schedulers = optim.lr_scheduler
SCHEDULES = {
    "step": lambda each: schedulers.StepLR(each, 1, 0.5),
    "lambda": lambda each: schedulers.LambdaLR(each, [lambda n: 1 / (n + 1), lambda n: n]),
    "one_cycle": lambda each: schedulers.OneCycleLR(each, [0.1, 0.02], total_steps=10),
    "sequential": lambda each: schedulers.SequentialLR(
        each, [schedulers.LinearLR(each), schedulers.CosineAnnealingLR(each, 4)], [2]
    ),
}


@pytest.mark.filterwarnings("error:.*lr_scheduler.step")
@pytest.mark.parametrize("lr", [0.01, torch.tensor(0.01)], ids=["float", "tensor"])
@pytest.mark.parametrize("name", SCHEDULES)
def test_schedules_equal_the_local_ones(workers, name, lr):
    def groups(members):
        return [{"params": part, "lr": copy.deepcopy(lr)} for part in (members[:2], members[2:])]

    rrefs, parameters = spread(), [make(index) for index in range(4)]
    both = DistributedOptimizer(optim.Adam, groups(rrefs)), optim.Adam(groups(parameters))
    schedules = [SCHEDULES[name](each) for each in both]
    for _ in range(4):
        step(both[0], rrefs)
        step_locally(both[1], parameters)
        for schedule in schedules:
            schedule.step()
    assert_same(rrefs, parameters)
    saved = both[0].state_dict()
    assert saved["param_groups"] == both[1].state_dict()["param_groups"]
    resumed = DistributedOptimizer(optim.Adam, groups(rrefs))
    resumed.load_state_dict(saved)
    assert resumed.param_groups[1]["lr"] == both[1].param_groups[1]["lr"]
    assert rpc.rpc_sync(1, DistributedOptimizer.state_dict, (both[0],)).keys() == saved.keys()


def test_a_setting_reaches_each_part_of_a_group_that_its_owner_split(workers):
    def split(parameters):
        return optim.SGD([{"params": [each]} for each in parameters], lr=1)

    rrefs = spread((1, 1, 1))
    optimizer = DistributedOptimizer(split, rrefs)
    optimizer.param_groups[0]["lr"] = 0
    step(optimizer, rrefs)
    assert_same(rrefs, [make(index) for index in range(3)])


@pytest.mark.parametrize("max_norm", [0.5, 1e6])
@pytest.mark.parametrize("norm_type", [1, 2.0, "inf"])
def test_clipping_equals_the_local_one(workers, max_norm, norm_type):
    rrefs, parameters = spread(), [make(index) for index in range(4)]
    optimizer, local = DistributedOptimizer(optim.SGD, rrefs, lr=0.1), optim.SGD(parameters, lr=0.1)
    loss_of(parameters).backward()
    expected = torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)
    local.step()
    with autograd.context() as context_id:
        assert optimizer.clip_grad_norm_(context_id, max_norm, norm_type) == 0
        autograd.backward(context_id, [loss_of([each.to_here() for each in rrefs])])
        norm = optimizer.clip_grad_norm_(context_id, max_norm, norm_type)
        optimizer.step(context_id)
        with pytest.raises(ValueError, match="max_norm"):
            optimizer.clip_grad_norm_(context_id, -1)
    torch.testing.assert_close(norm, expected)
    assert_same(rrefs, parameters)


def with_two_rates(parameters):
    return optim.SGD([{"params": parameters[:1]}, {"params": parameters[1:], "lr": 0.01}], lr=1)


def test_a_schedule_does_not_erase_the_rates_of_a_factorys_groups(workers):
    layer = RemoteModule("worker1", torch.nn.Linear, (1, 1))
    optimizer = DistributedOptimizer(with_two_rates, layer.remote_parameters())
    with pytest.raises(ValueError, match="as groups in params_rref"):
        optimizer.state_dict()
    optimizer.param_groups[0]["lr"] = 0.5
    with autograd.context() as context_id, pytest.raises(ValueError, match="differ in 'lr'"):
        autograd.backward(context_id, [layer(torch.ones(1)).sum()])
        optimizer.step(context_id)
