from contextlib import AbstractContextManager
from typing import Any

from rpcfast._autograd.contexts import Context

grad_lock: AbstractContextManager[Any]

class LeafGradients:
    left_alone: set[int]
    def __init__(self, context: Context) -> None: ...
