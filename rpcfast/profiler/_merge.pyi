from typing import Any

from rpcfast.profiler._buffer import Buffer

def merge(
    own: Buffer, operators: list[Any], shapes: bool, flops: bool, modules: bool, memory: bool
) -> Buffer: ...
