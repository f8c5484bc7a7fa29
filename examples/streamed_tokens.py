"""Serves a small language model: batched steps, streamed tokens, and a client that leaves halfway.

The model predicts each word from the two before it. Every open stream asks for its next token
with a call of its own, and the server answers those that wait together in one pass over its table.

    python examples/streamed_tokens.py
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator

import rpcfast as rpc

TEXT = """
the fox crossed a frozen river at dawn and found an orchard full of fallen apples .
a heron stood in shallow water all morning while small fish hid under flat stones .
two otters slid down their muddy bank again and again until darkness came .
one owl watched every field from its barn roof but caught nothing before midnight .
"""
PROMPTS = "the fox", "a heron", "two otters", "one owl"
LEAVER, LEAVES_AFTER = "one owl", 4


class Model:
    def __init__(self, text: str) -> None:
        self.followers: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
        words = text.split()
        for index in range(2, len(words)):
            self.followers[words[index - 2], words[index - 1]][words[index]] += 1
        self.batch_sizes: list[int] = []

    @rpc.functions.batched(max_size=len(PROMPTS), max_wait=0.02)
    def predict(self, contexts: list[tuple[str, ...]]) -> list[str]:
        time.sleep(0.005)  # as on an accelerator, a pass costs the same for one item or for many
        self.batch_sizes.append(len(contexts))
        return [max(seen := self.followers[each], key=seen.__getitem__) for each in contexts]

    def passes(self) -> list[int]:
        return self.batch_sizes


class Server:
    def __init__(self, text: str) -> None:
        self.model = rpc.RRef(Model(text))
        self.endings: asyncio.Queue[tuple[str, int, bool]] = asyncio.Queue()

    async def generate(self, prompt: str) -> AsyncIterator[str]:
        words = prompt.split()
        try:
            while words[-1] != ".":
                words.append(await self.model.rpc_async().predict(tuple(words[-2:])))
                yield words[-1]
        finally:  # also when the client leaves or dies: the place to free its memory
            self.endings.put_nowait((prompt, len(words) - 2, words[-1] == "."))

    async def report(self, clients: int) -> list[str]:
        endings = [await self.endings.get() for _ in range(clients)]
        sizes = await self.model.rpc_async().passes()
        lines = [f"stopped {p!r} after {made} tokens" for p, made, whole in endings if not whole]
        return [*lines, f"{sum(sizes)} tokens in {len(sizes)} passes"]


async def client(server: rpc.RRef[Server], prompt: str) -> str:
    words = [prompt]
    async with server.stream(ahead=2).generate(prompt) as tokens:
        async for token in tokens:
            words.append(token)
            if prompt == LEAVER and len(words) > LEAVES_AFTER:
                return " ".join([*words, "(leaves)"])
    return " ".join(words)


async def run_clients(server: rpc.RRef[Server]) -> list[str]:
    return await asyncio.gather(*(client(server, prompt) for prompt in PROMPTS))


def main() -> None:
    with rpc.LocalCluster(1) as (worker,):
        server = rpc.remote(worker, Server, (TEXT,))
        print(*asyncio.run(run_clients(server)), sep="\n")
        print(*server.rpc_sync().report(len(PROMPTS)), sep="\n")


if __name__ == "__main__":
    main()
