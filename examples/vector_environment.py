"""Steps eight of gymnasium's environments at once, each in a process of its own.

Needs gymnasium.
"""

import gymnasium
import numpy as np

import rpcfast as rpc


@rpc.functions.one_at_a_time
class Environment:
    def __init__(self, seed):
        self.env = gymnasium.make("CartPole-v1")
        self.env.reset(seed=seed)

    def step(self, action):
        observation, _, fell, timed_out, _ = self.env.step(action)
        is_over = fell or timed_out
        return self.env.reset()[0] if is_over else observation, is_over


if __name__ == "__main__":
    with rpc.LocalCluster(8) as workers:
        environments = [rpc.remote(each, Environment, (each.id,)) for each in workers]
        actions, episodes = np.zeros(8, int), 0
        for _ in range(1000):
            calls = [e.rpc_async().step(a) for e, a in zip(environments, actions, strict=True)]
            observations, ended = zip(*rpc.futures.wait_all(calls), strict=True)
            actions = (np.stack(observations)[:, 2:].sum(axis=1) > 0).astype(int)  # follow the pole
            episodes += sum(ended)
        print(f"8,000 steps, in which {episodes} episodes ended")
