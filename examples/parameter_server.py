"""A parameter server that waits for a gradient from every trainer, then steps once for all.

A trainer's call is answered by a future, so the server holds no thread while it waits.

    python examples/parameter_server.py
"""

import threading

import torch

import rpcfast as rpc
from rpcfast.futures import Future, wait_all

TRAINERS, STEPS, FEATURES = 2, 60, 8


class Server:
    def __init__(self, batch_size: int) -> None:
        self.weights = torch.zeros(FEATURES)
        self.optimizer = torch.optim.SGD([self.weights], lr=0.1)
        self.batch_size, self.updates = batch_size, 0
        self.lock = threading.Lock()
        self.batch: list[torch.Tensor] = []
        self.next_weights: Future[torch.Tensor] = Future()

    def fetch(self) -> torch.Tensor:
        with self.lock:
            return self.weights.clone()

    @rpc.functions.async_execution
    def submit(self, gradient: torch.Tensor) -> Future[torch.Tensor]:
        """Add a gradient to the batch. The reply is the weights after the batch's step."""
        with self.lock:
            reply = self.next_weights
            self.batch.append(gradient)
            if len(self.batch) < self.batch_size:
                return reply
            self.weights.grad = torch.stack(self.batch).mean(0)
            self.optimizer.step()
            self.updates += 1
            self.batch, self.next_weights = [], Future()
            weights = self.weights.clone()
        reply.set_result(weights)
        return reply


def train(server: rpc.RRef[Server], seed: int) -> list[float]:
    """Fit a linear model to this trainer's own stream of data, and return the losses."""
    generator = torch.Generator().manual_seed(seed)
    truth = torch.linspace(-1, 1, FEATURES)
    weights, losses = server.rpc_sync().fetch(), []
    for _ in range(STEPS):
        inputs = torch.randn(32, FEATURES, generator=generator)
        loss = (inputs @ weights.requires_grad_() - inputs @ truth).square().mean()
        loss.backward()
        weights = server.rpc_sync().submit(weights.grad)
        losses.append(loss.item())
    return losses


def main() -> None:
    with rpc.LocalCluster(TRAINERS) as trainers:
        server = Server(batch_size=TRAINERS)
        reference = rpc.RRef(server)
        runs = wait_all(rpc.rpc_async(each, train, (reference, each.id)) for each in trainers)
    losses = torch.tensor(runs).mean(0)
    print(f"{server.updates} updates from {TRAINERS * STEPS} gradients")
    print(f"loss: {losses[0]:.6f} -> {losses[-1]:.6f}")


if __name__ == "__main__":
    main()
