"""Steps several of gymnasium's environments at once, each in a process of its own.

Each step is a call to each of them, and a wait for all the answers.

    pip install gymnasium
    python examples/vector_environment.py [-n COUNT]
"""

import argparse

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
    parser = argparse.ArgumentParser(description="Balance a pole in each of several environments.")
    parser.add_argument("-n", type=int, default=8, metavar="COUNT", help="how many (default: 8)")
    count = parser.parse_args().n
    with rpc.LocalCluster(count) as workers:
        environments = [rpc.remote(each, Environment, (each.id,)) for each in workers]
        actions, episodes = np.zeros(count, int), 0
        for _ in range(1000):
            calls = [e.rpc_async().step(a) for e, a in zip(environments, actions, strict=True)]
            observations, ended = zip(*rpc.futures.wait_all(calls), strict=True)
            actions = (np.stack(observations)[:, 2:].sum(axis=1) > 0).astype(int)  # follow the pole
            episodes += sum(ended)
        print(f"{1000 * count:,} steps, in which {episodes} episodes ended")
