"""Carries torch's open `record_function` scopes across a change of profiler on their thread.

At its end, a scope calls back into the kind of profiler under which it began, and hands it the
state of whichever profiler is running by then. If that is of another kind, memory is corrupted.
Ending a scope while no profiler runs is harmless, and so is ending it a second time. So between
two profilers we end the open scopes for torch, and watch for their real end ourselves.
"""

import gc
from collections.abc import Callable, Collection

from torch.autograd.profiler import record_function

from rpcfast._torch.internals import end_scope


class _ExitWatch:
    """Stands in for the flag that a scope reads as it exits, and so learns of the exit."""

    def __init__(self, name: str, on_exit: Callable[[str], None]) -> None:
        self.name = name
        self.on_exit: Callable[[str], None] | None = on_exit

    def __bool__(self) -> bool:
        on_exit, self.on_exit = self.on_exit, None
        if on_exit is not None:
            on_exit(self.name)
        return True


def end_early(names: Collection[str] | None, on_exit: Callable[[str], None] | None = None) -> None:
    """End the scopes with these names, or all. No profiler may be running on this thread."""
    if names is not None and not names:
        return
    # Torch keeps no list of them. This search is slow, but far quicker than starting its profiler.
    for scope in gc.get_referrers(record_function):
        is_started = type(scope) is record_function and scope.record is not None
        if is_started and (names is None or scope.name in names):
            end_scope(scope)
            if on_exit is not None and scope.run_callbacks_on_exit is True:
                scope.run_callbacks_on_exit = _ExitWatch(scope.name, on_exit)
