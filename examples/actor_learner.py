"""Actors play a game and feed a learner, which carries on when one of them is killed.

The game shows one of four cues, and pays 1 for the action that belongs to it. The learner
broadcasts its policy to the actors, and improves it by REINFORCE as each one's experience comes in.

    python examples/actor_learner.py
"""

import os
import signal

import torch
from torch.distributions import Categorical

import rpcfast as rpc
from rpcfast.futures import as_completed

ACTORS, UPDATES, KILL_AT, CUES = 2, 120, 10, 4


class Actor:
    def __init__(self, seed: int) -> None:
        self.generator = torch.Generator().manual_seed(seed)

    def play(self, policy: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        cues = torch.randint(CUES, (64,), generator=self.generator)
        actions = policy[cues].softmax(1).multinomial(1, generator=self.generator).squeeze(1)
        return cues, actions, (actions == (cues + 1) % CUES).float()


def learn(workers: list[rpc.WorkerInfo]) -> list[float]:
    policy = torch.zeros(CUES, CUES, requires_grad=True)
    optimizer = torch.optim.Adam([policy], lr=0.1)
    actors = [rpc.remote(worker, Actor, (worker.id,)) for worker in workers]
    victim = rpc.rpc_sync(workers[0], os.getpid)
    history: list[float] = []
    while len(history) < UPDATES:
        games = rpc.broadcast(actors, Actor.play, (policy.detach(),))
        players = dict(zip(games, actors, strict=True))
        for game in as_completed(games):
            try:
                cues, actions, rewards = game.value()
            except rpc.WorkerLost as error:
                actors.remove(players[game])
                print(f"lost {error.worker} after {len(history)} updates; {len(actors)} left")
                if not actors:
                    raise
                continue
            likelihoods = Categorical(logits=policy[cues]).log_prob(actions)
            optimizer.zero_grad()
            (-likelihoods * (rewards - rewards.mean())).mean().backward()
            optimizer.step()
            history.append(rewards.mean().item())
            if len(history) == KILL_AT:
                os.kill(victim, signal.SIGKILL)
    return history


def main() -> None:
    with rpc.LocalCluster(ACTORS) as workers:
        history = learn(workers)
    print(f"reward: {history[0]:.3f} -> {sum(history[-10:]) / 10:.3f}")


if __name__ == "__main__":
    main()
