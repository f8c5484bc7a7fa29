"""Gives a backward pass the parameters that its forward saw, though other trainers have stepped.

A graph saves a parameter by reference, with its version, and a step changes it in place. So a step
copies each parameter that the graph of another context may have saved, and that context keeps
the copy. A pass then replaces what its nodes saved by the copy of the same version. If there is
none, torch finds that the versions differ, and raises.

A pass that begins beside other contexts also replaces what is still current, so that steps may go
on while it runs. One that begins alone copies nothing, and a step waits for it instead.

`grad_lock` guards everything here.
"""

import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from rpcfast._autograd.contexts import Context, Contexts
from rpcfast._autograd.graph import grad_lock
from rpcfast._rpc.agent import current_agent
from rpcfast._torch import internals
from rpcfast.errors import CallTimeout, RpcError

# A context whose own code runs through many steps keeps this many copies of a parameter: the first
# half and the latest half.
KEPT_VERSIONS = 64

_histories: weakref.WeakValueDictionary[int, "History"] = weakref.WeakValueDictionary()


class History:
    """The copies of one parameter's memory that are in use, by version."""

    def __init__(self, parameter: Any) -> None:
        self.parameter = parameter
        self.copies: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def copy_as(self, version: int) -> Any:
        if (copy := self.copies.get(version)) is None:
            memory = self.parameter.detach().as_strided((_extent(self.parameter),), (1,))
            copy = self.copies[version] = memory.clone()
        return copy

    def offset_of(self, tensor: Any) -> int | None:
        """Where a tensor on the same storage begins, if it lies within the parameter."""
        offset = tensor.storage_offset() - self.parameter.storage_offset()
        fits = 0 <= offset <= _extent(self.parameter) - _extent(tensor)
        return offset if fits and tensor.dtype == self.parameter.dtype else None


class _Kept:
    """What one context has of a parameter that others have changed."""

    def __init__(self, history: History | None) -> None:
        self.history = history
        self.activity: int | None = None  # the context's, at the last step
        self.copies: list[Any] = []


def _extent(tensor: Any) -> int:
    sizes_and_strides = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in sizes_and_strides)


def is_plain(tensor: Any) -> bool:
    is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
    return is_ordinary and tensor.layout is torch.strided


def history_of(parameter: Any) -> History:
    """Whoever steps the parameter holds this."""
    with grad_lock:
        return _histories.setdefault(id(parameter), History(parameter))


def _others(contexts: Contexts, context: Context) -> list[Context]:
    with contexts.lock:
        return [each for each in contexts.open.values() if each is not context]


def wait_for_lone_passes(contexts: Contexts, context: Context) -> None:
    """Call it before a step, and without `grad_lock`, which those passes may need."""
    for other in _others(contexts, context):
        for local_pass in list(other.passes.values()):
            if local_pass.unprotected is not None:
                try:
                    local_pass.unprotected.wait(current_agent().caller.default_timeout or None)
                except CallTimeout:
                    raise CallTimeout(
                        "The step timed out behind another trainer's backward pass."
                    ) from None


def step_beside_others(
    contexts: Contexts,
    context: Context,
    pairs: list[tuple[Any, Any]],
    step: Callable[[], None],
    can_use_scratch: bool,
) -> None:
    """Run a step that changes these parameters through their stand-ins.

    A forward that reads a parameter between its change of version and its change of values would
    get the wrong copy. So where it can, the step works on scratch memory, and one `copy_` then
    makes both changes. That is too slow for a sparse gradient. In place, the version changes first.
    """
    aside = []
    for parameter, stand_in in pairs:
        history = _histories.get(id(parameter))
        if history is not None and can_use_scratch and stand_in.grad.layout is torch.strided:
            aside.append((history, stand_in))
            continue
        version = internals.version_of(parameter)
        internals.increment_versions([parameter])
        _keep(_others(contexts, context), parameter, history, version)
    try:
        for _, stand_in in aside:
            stand_in.data = stand_in.data.clone()
        step()
        for history, stand_in in aside:
            parameter, version = history.parameter, internals.version_of(history.parameter)
            _old = history.copy_as(version)  # held until it is known who needs it
            parameter.detach().copy_(stand_in.data)
            stand_in.data = parameter.data
            _keep(_others(contexts, context), parameter, history, version)
    finally:
        for history, stand_in in aside:
            stand_in.data = history.parameter.data


def _keep(others: list[Context], parameter: Any, history: History | None, version: int) -> None:
    """The parameter is past this version. Give a copy to each context that may have saved it."""
    is_saved = history is not None and internals.may_be_saved(parameter)
    for other in others:
        activity, stepped = other.activity(), other.stepped
        kept = stepped.get(id(parameter)) or stepped.setdefault(id(parameter), _Kept(history))
        if history is not None and is_saved and (activity is None or activity != kept.activity):
            kept.copies.append(history.copy_as(version))
            if len(kept.copies) > KEPT_VERSIONS:
                del kept.copies[KEPT_VERSIONS // 2]
        kept.activity = activity


def protect(nodes: Iterable[Any]) -> bool:
    """Put copies in place of the parameters that these nodes saved.

    Returns whether a node will find its values by itself, as a checkpoint does.
    """
    if not internals.SHOWS_SAVED_TENSORS:
        return True
    recomputes = False
    with grad_lock:
        by_storage: dict[int, list[History]] = {}
        for history in list(_histories.values()):
            storage = history.parameter.untyped_storage().data_ptr()
            by_storage.setdefault(storage, []).append(history)
        for node in nodes if by_storage else ():
            recomputes |= hasattr(node, "run_function")
            for saved, unpack in internals.saved_by(node):
                if saved.unpack_hook is not None:
                    recomputes |= saved.unpack_hook is not _unpack
                elif is_plain(tensor := saved.data) and tensor.numel():
                    histories = by_storage.get(tensor.untyped_storage().data_ptr(), ())
                    _replace(saved, unpack, tensor, histories)
    return recomputes


def _replace(saved: Any, unpack: Any, tensor: Any, histories: Iterable[History]) -> None:
    for history in histories:
        if (offset := history.offset_of(tensor)) is None:
            continue
        current = internals.version_of(history.parameter)
        stale = internals.stale_version(unpack)
        # A view through `.data` has a version of its own, which says nothing of the parameter's.
        if internals.version_of(tensor) != current:
            return
        copy = history.copy_as(current) if stale is None else history.copies.get(stale)
        if copy is not None:
            packed = copy, tensor.shape, tensor.stride(), offset
            saved.register_hooks(lambda _, packed=packed: packed, _unpack)
        return


def _unpack(packed: tuple[Any, ...]) -> Any:
    return torch.as_strided(*packed)


def check_unchanged(context: Context, other_leaves: Collection[int]) -> None:
    if any(key in context.gradients or key in other_leaves for key in list(context.stepped)):
        cause, cure = "its graph has a checkpoint or saved-tensor hooks", "do without checkpoints"
        if not internals.SHOWS_SAVED_TENSORS:
            cause, cure = f"it runs on torch {torch.__version__}", "upgrade to torch 2.13"
        raise RpcError(
            f"Another trainer's step changed parameters since this context began, and {cause}, so "
            f"backward would see the new values. Let trainers that share these parameters take "
            f"turns, or {cure}."
        )
