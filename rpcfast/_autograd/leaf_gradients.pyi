from contextlib import AbstractContextManager
from typing import Any, final

from rpcfast._autograd.contexts import Context

grad_lock: AbstractContextManager[Any]

@final
class LeafGradients:
    left_alone: set[int]
    def __init__(self, context: Context) -> None: ...
