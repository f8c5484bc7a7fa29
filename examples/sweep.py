"""A parameter sweep with a progress bar, which carries on when a worker is killed.

Each trial anneals a tour of some cities, and posts its length to a leaderboard. The leaderboard is
a service that keeps a checkpoint. Midway its worker is killed: the trial that ran there runs again,
the leaderboard is rebuilt on another worker, and the cluster replaces the dead one.

    python examples/sweep.py
"""

import itertools
import json
import math
import os
import random
import signal
import tempfile
from pathlib import Path

import rpcfast as rpc

TEMPERATURES, SEEDS, STEPS, KILL_AT = (0.001, 0.01, 0.1, 1, 10), range(12), 5000, 15
CITIES = [(math.sin(n * 12.9), math.cos(n * n * 7.3)) for n in range(40)]


@rpc.functions.one_at_a_time
class Leaderboard:
    def __init__(self, checkpoint: Path) -> None:
        self.checkpoint, self.was_rebuilt = checkpoint, checkpoint.exists()
        self.lengths = json.loads(checkpoint.read_text()) if self.was_rebuilt else {}

    def post(self, trial: str, length: float) -> None:
        """Posting twice does no harm, which matters because a trial may run twice."""
        self.lengths[trial] = length
        draft = self.checkpoint.with_suffix(".draft")
        draft.write_text(json.dumps(self.lengths))
        draft.replace(self.checkpoint)  # whole or not at all

    def summary(self) -> str:
        best = min(self.lengths, key=self.lengths.__getitem__)
        origin = ", which was rebuilt from its checkpoint" if self.was_rebuilt else ""
        return f"{len(self.lengths)} trials on the board{origin}\nbest: {best}"


def anneal(temperature: float) -> float:
    tour = CITIES.copy()
    for step in range(STEPS):
        i, j = sorted(random.sample(range(1, len(tour)), 2))
        a, b, c, d = tour[i - 1], tour[i], tour[j - 1], tour[j]
        change = math.dist(a, c) + math.dist(b, d) - math.dist(a, b) - math.dist(c, d)
        if change < temperature * (1 - step / STEPS) * random.expovariate(1):
            tour[i:j] = reversed(tour[i:j])
    return sum(map(math.dist, tour, tour[1:] + tour[:1]))


def trial(temperature: float, seed: int) -> float:
    random.seed(seed)  # safe, since a worker runs one trial at a time
    length = anneal(temperature)
    board, name = rpc.lookup("leaderboard"), f"temperature {temperature}, seed {seed}"
    try:
        board.rpc_sync().post(name, length)
    except rpc.WorkerLost:
        board.rpc_sync().post(name, length)  # this one waits for the new leaderboard
    return length


def main() -> None:
    cluster = rpc.LocalCluster(2, restarts=1)
    with tempfile.TemporaryDirectory() as folder, cluster, rpc.Executor(retries=1) as pool:
        checkpoint = Path(folder, "leaderboard.json")
        board = rpc.start_service("leaderboard", Leaderboard, (checkpoint,), restarts=1)
        temperatures, seeds = zip(*itertools.product(TEMPERATURES, SEEDS), strict=True)
        lengths = []
        for length in pool.map(trial, temperatures, seeds, progress=True):
            lengths.append(length)
            if len(lengths) == KILL_AT:
                os.kill(cluster.pid(board.owner()), signal.SIGKILL)
        print(f"{board.rpc_sync().summary()}, with a length of {min(lengths):.3f}")


if __name__ == "__main__":
    main()
