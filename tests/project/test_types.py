"""Type checkers infer the results of calls."""

import re
import sys

import pytest
from support import TESTS

PROGRAM = """
    from collections.abc import AsyncIterator, Iterator
    from typing import assert_type

    import rpcfast as rpc
    from rpcfast.futures import Future, wait_all

    def plain(x: int) -> str: return str(x)
    async def waits(x: int) -> bytes: return bytes(x)
    def items() -> Iterator[int]: yield 1
    async def items_async() -> AsyncIterator[str]: yield ""
    @rpc.functions.batched(max_size=2, max_wait=0)
    def lengths(texts: list[str]) -> list[int]: return [len(text) for text in texts]
    @rpc.functions.async_execution
    def deferred() -> Future[str]: return rpc.rpc_async("w", plain, (1,))

    assert_type(rpc.rpc_sync("w", plain, (1,)), str)
    assert_type(rpc.rpc_sync("w", waits, (1,)), bytes)
    assert_type(rpc.rpc_sync("w", deferred), str)
    assert_type(rpc.rpc_sync("w", lengths, ("a",)), int)
    assert_type(rpc.rpc_async("w", waits, (1,)), Future[bytes])
    assert_type(rpc.remote("w", waits, (1,)), rpc.RRef[bytes])
    assert_type(rpc.remote("w", plain, (1,)).to_here(), str)
    assert_type(rpc.stream("w", items), rpc.Stream[int])
    assert_type(next(rpc.stream("w", items_async)), str)
    assert_type(wait_all(rpc.broadcast(["w"], waits, (1,))), list[bytes])

    async def main() -> None:
        assert_type(await rpc.rpc_async("w", plain, (1,)), str)
        assert_type(await rpc.remote("w", plain, (1,)), str)
        async for item in rpc.stream("w", items):
            assert_type(item, int)
"""


CASES = {
    line.strip(): number
    for number, line in enumerate(PROGRAM.splitlines(), 1)
    if "assert_type(" in line
}


@pytest.fixture(scope="module")
def errors(launch_once):
    """mypy's errors, by line."""
    path = launch_once.write(PROGRAM + '    assert_type("", int)\n')  # which shows that it has run
    # Most of what the package's own modules import is beside the point, and slow to check.
    options = "--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"
    env = {"MYPYPATH": TESTS.parent, "PYTHONPATH": None}
    output = launch_once.command(sys.executable, "-m", "mypy", *options, path, env=env).finish(
        1, 90
    )
    return {int(line): text for line, text in re.findall(r":(\d+): error: (.*)", output)}


@pytest.mark.parametrize("case", CASES)
def test_results_follow_the_function(errors, case):
    assert CASES[case] not in errors


def test_the_rest_of_the_program_has_only_the_planted_error(errors):
    assert errors.keys() - CASES.values() == {len(PROGRAM.splitlines()) + 1}
