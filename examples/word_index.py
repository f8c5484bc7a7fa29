"""Builds a word index of a folder on several processes, and shows one profile of all of it.

Each worker reads its share of the files and keeps its part of the index. The main process holds
only references to the parts, and asks them questions.

    python examples/word_index.py [FOLDER] [--find WORD ...]
"""

import argparse
import re
import sys
import sysconfig
from collections import Counter, defaultdict
from pathlib import Path

import rpcfast as rpc
from rpcfast.futures import as_completed, wait_all
from rpcfast.profiler import profile, record_function

WORD = re.compile(r"[^\W\d_]{3,}")
BATCH = 20


@rpc.functions.one_at_a_time
class Shard:
    def __init__(self) -> None:
        self.places: dict[str, dict[str, int]] = defaultdict(dict)

    def add(self, paths: list[str]) -> tuple[int, list[str]]:
        """Index some files. Returns their number, and what went wrong with any of them."""
        problems = []
        for path in paths:
            try:
                with record_function("read"):
                    text = Path(path).read_text(encoding="utf-8", errors="replace")
            except OSError as error:
                problems.append(str(error))
                continue
            with record_function("split"):
                counts = Counter(WORD.findall(text.lower()))
            with record_function("index"):
                for word, count in counts.items():
                    self.places[word][path] = count
        return len(paths), problems

    @record_function("total")
    def totals(self) -> Counter[str]:
        return Counter({word: sum(places.values()) for word, places in self.places.items()})

    def find(self, word: str) -> dict[str, int]:
        return self.places.get(word.lower(), {})


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    library = sysconfig.get_path("stdlib")
    parser.add_argument("folder", nargs="?", type=Path, default=library)
    parser.add_argument("--suffixes", nargs="+", default=[".py", ".txt", ".md", ".rst"])
    parser.add_argument("--find", nargs="+", default=["socket", "deadlock"], metavar="WORD")
    parser.add_argument("--workers", type=int, choices=range(1, 65), default=3, metavar="N")
    parser.add_argument("--trace", default="trace.json")
    arguments = parser.parse_args()
    arguments.paths = sorted(
        str(path)
        for path in arguments.folder.rglob("*")
        if path.suffix in arguments.suffixes
        and "site-packages" not in path.relative_to(arguments.folder).parts
    )
    if not arguments.paths:
        parser.error(f"{arguments.folder} holds no {', '.join(arguments.suffixes)} files")
    return arguments


def build(workers: list[rpc.WorkerInfo], paths: list[str]) -> list[rpc.RRef[Shard]]:
    shards = [rpc.remote(worker, Shard) for worker in workers]
    batches = [paths[start : start + BATCH] for start in range(0, len(paths), BATCH)]
    calls = [
        shards[number % len(shards)].rpc_async(timeout=0).add(batch)
        for number, batch in enumerate(batches)
    ]
    done = shown = 0
    for call in as_completed(calls):
        count, problems = call.value()
        for problem in problems:
            print(f"Skipped: {problem}", file=sys.stderr)
        done += count
        if done * 5 // len(paths) > shown:
            shown = done * 5 // len(paths)
            print(f"  {done:,} of {len(paths):,} files", flush=True)
    return shards


def main() -> None:
    arguments = parse_arguments()
    print(f"Indexing {arguments.folder} on {arguments.workers} workers", flush=True)
    with rpc.LocalCluster(arguments.workers) as workers, profile() as prof:
        shards = build(workers, arguments.paths)
        parts = wait_all([shard.rpc_async().totals() for shard in shards])
        with record_function("merge"):
            totals = sum(parts, Counter())
        common = ", ".join(f"{word} ({count:,})" for word, count in totals.most_common(5))
        print(f"\n{totals.total():,} words, {len(totals):,} distinct. Most common: {common}")
        for word in arguments.find:
            places: Counter[str] = Counter()
            for found in wait_all([shard.rpc_async().find(word) for shard in shards]):
                places.update(found)
            best = [str(Path(p).relative_to(arguments.folder)) for p, _ in places.most_common(3)]
            print(f"{word!r} is in {len(places):,} files, most often: {', '.join(best) or '-'}")

    print("\n" + prof.key_averages().table(sort_by="cpu_time_total", row_limit=15))
    prof.export_chrome_trace(arguments.trace)
    print(f"Wrote {arguments.trace}. Open it at https://ui.perfetto.dev")


if __name__ == "__main__":
    main()
