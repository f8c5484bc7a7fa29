"""Seeded random programs, each run once in one process and once across workers."""

import random

import pytest

import rpcfast as rpc

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from rpcfast import autograd  # noqa: E402

SIZE = 3
CALLS = "sync", "async", "remote", "deferred", "boxed"
WEIGHTS = {}  # by (program, name); each lives on the worker that first uses it
HOOK_RUNS = {}


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(y)
        return x * y, x + 1

    @staticmethod
    def backward(ctx, first, second):
        return first * ctx.saved_tensors[0] + second, None


def draw_program(rng, inputs, depth, names):
    """A list of steps, each of which adds values, and the values to return."""
    steps, count = [], inputs
    for _ in range(rng.randint(2, 7)):
        a, b, name = rng.randrange(count), rng.randrange(count), next(names)
        kind = rng.choice(["add", "mul", "weight", "hook", "custom", "detach", "long", "in_place"])
        if depth and rng.random() < 0.45:
            kind = rng.choice([*CALLS, *CALLS, "checkpoint", "reentrant"])
            inner = draw_program(rng, 2, depth - 1, names)
            steps.append((kind, a, b, (rng.randrange(3), inner)))
        else:
            steps.append((kind, a, b, name))
        count += 2 if kind == "custom" or isinstance(steps[-1][3], tuple) else 1
    return steps, [rng.randrange(max(0, count - 4), count) for _ in range(2)]


def weight(key, name):
    start = torch.linspace(0.5, 1.5, SIZE, dtype=torch.float64) + name / 100
    return WEIGHTS.setdefault((key, name), torch.nn.Parameter(start))


def clamp(key, name):
    def hook(gradient):
        HOOK_RUNS[key, name] = HOOK_RUNS.get((key, name), 0) + 1
        return None if gradient is None else gradient.clamp(-0.7, 0.7)

    return hook


def run(key, program, *inputs):
    steps, results = program
    values = list(inputs)
    for kind, a, b, detail in steps:
        x, y = values[a], values[b]
        if kind == "add":
            values.append(x + y)
        elif kind == "mul":
            values.append((x * y).tanh())
        elif kind == "weight":
            values.append(x * weight(key, detail))
        elif kind == "detach":
            values.append(x.detach() * 1)
        elif kind == "in_place":
            values.append((x + y).mul_(0.5))
        elif kind == "custom":
            values += Twice.apply(x, y)
        elif kind == "long":  # too large a graph for a preview
            for _ in range(50):
                x = x * 1.001
            values.append(x)
        elif kind == "hook":
            values.append(x * 2)
            if values[-1].requires_grad:
                values[-1].register_hook(clamp(key, detail))
        else:
            values += nested(key, kind, *detail, x, y)
    return tuple(values[index] * 1 for index in results)


@rpc.functions.async_execution
def run_later(key, rank, program, x, y):
    return rpc.rpc_async(rank, run, (key, program, x, y)).then(lambda done: done.value())


def run_boxed(key, program, box):
    return {"results": list(run(key, program, box["x"], box["rest"][0].to_here()))}


def nested(key, kind, rank, program, x, y):
    if kind in ("checkpoint", "reentrant"):
        live = weight(key, -1) if torch.is_grad_enabled() else weight(key, -1).detach()

        def segment(x, y, scale):
            return tuple(each * scale for each in run(key, program, x, y))

        if not torch.is_grad_enabled():
            return segment(x, y, live)
        # Saved tensors of other workers are not counted, so early stopping would differ.
        with torch.utils.checkpoint.set_checkpoint_early_stop(False):
            return checkpoint(segment, x, y, live, use_reentrant=kind == "reentrant")
    if key[0] == "local":
        return run(key, program, x, y)
    if kind == "sync":
        return rpc.rpc_sync(rank, run, (key, program, x, y))
    if kind == "async":
        return rpc.rpc_async(rank, run, (key, program, x, y)).wait()
    if kind == "remote":
        return rpc.remote(rank, run, (key, program, x, y)).to_here()
    if kind == "deferred":
        return rpc.rpc_sync((rank + 1) % 3, run_later, (key, rank, program, x, y))
    return rpc.rpc_sync(rank, run_boxed, (key, program, {"x": x, "rest": [rpc.RRef(y)]}))["results"]


def collect(key, context_id=None):
    found = {} if context_id is None else autograd.get_gradients(context_id)
    weights = {name: WEIGHTS.pop((k, name)) for k, name in list(WEIGHTS) if k == key}
    if context_id is not None:
        assert all(each.grad is None for each in weights.values())
    gradients = {n: w.grad if context_id is None else found.get(w) for n, w in weights.items()}
    hooks = {name: HOOK_RUNS.pop((k, name)) for k, name in list(HOOK_RUNS) if k == key}
    return {n: g for n, g in gradients.items() if g is not None}, hooks, len(found)


def check(seed):
    rng = random.Random(seed)
    program = draw_program(rng, 3, 3, iter(range(10_000)))
    generator = torch.Generator().manual_seed(seed)
    inputs = [
        torch.rand(SIZE, dtype=torch.float64, generator=generator, requires_grad=True)
        for _ in range(3)
    ]

    def loss_of(key):
        return (run(key, program, *inputs)[0] + inputs[0]).sum()

    loss_of(("local", seed)).backward()
    expected, expected_hooks, _ = collect(("local", seed))
    expected |= {f"input {i}": x.grad.clone() for i, x in enumerate(inputs) if x.grad is not None}

    key, found, hooks, entries = ("spread", seed), {}, {}, 0
    with autograd.context() as context_id:
        autograd.backward(context_id, [loss_of(key)])
        for rank in range(3):
            gradients, runs, count = rpc.rpc_sync(rank, collect, (key, context_id))
            for name, gradient in gradients.items():
                found[name] = found.get(name, 0) + gradient
            hooks |= runs
            entries += count - len(gradients)
        own = autograd.get_gradients(context_id)
    found |= {f"input {i}": own[x] for i, x in enumerate(inputs) if x in own}
    assert entries == sum(x in own for x in inputs), f"seed {seed} has stray gradients"
    assert hooks == expected_hooks, f"seed {seed}"
    torch.testing.assert_close(found, expected, msg=lambda text: f"seed {seed}: {text}")


@pytest.mark.timeout(900)  # for --long
def test_gradients_and_hook_runs_equal_the_local_ones(workers, long):
    for seed in range(2000 if long else 80):
        check(seed)
