"""A model split over two workers, trained beside a copy in one process. Their losses agree.

python examples/split_model.py
"""

from collections.abc import Iterator

import torch
from torch import nn

import rpcfast as rpc
from rpcfast import autograd
from rpcfast.nn import RemoteModule
from rpcfast.optim import DistributedOptimizer

STEPS, RATE = 80, 0.02


def make_front() -> nn.Module:
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(2, 32), nn.Tanh())


def make_back() -> nn.Module:
    torch.manual_seed(2)
    return nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 2))


def batches() -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Points in the plane, labelled by whether their coordinates have the same sign."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(STEPS):
        points = torch.randn(128, 2, generator=generator)
        yield points, (points.prod(1) > 0).long()


def train_whole() -> Iterator[float]:
    model = nn.Sequential(make_front(), make_back())
    optimizer = torch.optim.Adam(model.parameters(), lr=RATE)
    for points, labels in batches():
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(points), labels)
        loss.backward()
        optimizer.step()
        yield loss.item()


def train_split(first: str, second: str) -> Iterator[float]:
    front, back = RemoteModule(first, make_front), RemoteModule(second, make_back)
    parameters = front.remote_parameters() + back.remote_parameters()
    optimizer = DistributedOptimizer(torch.optim.Adam, parameters, lr=RATE)
    for points, labels in batches():
        # Each context starts with no gradients, so there is nothing to zero.
        with autograd.context() as context_id:
            loss = nn.functional.cross_entropy(back(front(points)), labels)
            autograd.backward(context_id, [loss])
            optimizer.step(context_id)
        yield loss.item()


def main() -> None:
    with rpc.LocalCluster(2) as (first, second):
        split = list(train_split(first.name, second.name))
    difference = max(abs(a - b) for a, b in zip(split, train_whole(), strict=True))
    print(f"largest difference from one process: {difference:.8f}")
    print(f"loss: {split[0]:.6f} -> {split[-1]:.6f}")


if __name__ == "__main__":
    main()
