"""An optimizer for parameters on many workers. Replaces torch's DistributedOptimizer.

Each owner runs an ordinary optimizer over its own parameters, as a `Shard`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from rpcfast._torch.torch_or_error import torch  # isort: skip

from rpcfast._autograd.contexts import current_contexts
from rpcfast._autograd.optimizer_shard import Shard, on_host
from rpcfast._core import record_function
from rpcfast._rpc.caller import rpc_async
from rpcfast._rref.rref import RRef
from rpcfast._runtime.future import Future
from rpcfast._torch.gradient_hook import gradient_hook

__all__ = ["DistributedOptimizer"]

_Group = dict[str, Any]


class DistributedOptimizer:
    """Makes `optimizer_class(parameters, *args, **kwargs)` on each worker that owns parameters.

    `params_rref` holds RRefs of parameters, or groups of them as dicts with a "params" key.
    """

    def __init__(
        self,
        optimizer_class: Callable[..., Any],
        params_rref: Iterable[RRef[Any]] | Iterable[_Group],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if not callable(optimizer_class):
            raise TypeError(f"optimizer_class must be a class, not {optimizer_class!r}")
        groups = _as_groups(params_rref)
        self._sizes = [len(group["params"]) for group in groups]
        # For each owner: the groups that it has a part in, and its parameters' overall positions.
        parts: dict[str, dict[int, _Group]] = {}
        positions: dict[str, list[int]] = {}
        members = [(n, rref) for n, group in enumerate(groups) for rref in group["params"]]
        for position, (number, rref) in enumerate(members):
            owned = parts.setdefault(rref.owner_name(), {})
            owned.setdefault(number, {**groups[number], "params": []})["params"].append(rref)
            positions.setdefault(rref.owner_name(), []).append(position)
        self._layout = [(list(parts[owner]), positions[owner]) for owner in parts]
        self._shards: list[RRef[Shard]] = _results(
            [
                rpc_async(owner, _make_shard, (optimizer_class, [*owned.values()], args, kwargs))
                for owner, owned in parts.items()
            ]
        )

    def step(self, context_id: int) -> None:
        """Apply the context's gradients on every owner. A parameter without one is left alone."""
        current_contexts().find(context_id)
        with record_function("DistributedOptimizer.step"):
            self._on_shards("step", [(context_id,)] * len(self._shards))

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state on the CPU, in the layout of one optimizer of all parameters."""
        state: dict[Any, Any] = {}
        groups: dict[int, _Group] = {}
        parts = self._on_shards("state_dict", [()] * len(self._shards))
        for (numbers, positions), part in zip(self._layout, parts, strict=True):
            state |= {positions[index]: value for index, value in part["state"].items()}
            groups |= zip(numbers, part["param_groups"], strict=True)
        listed, start = [], 0
        for number, size in enumerate(self._sizes):
            listed.append({**groups[number], "params": list(range(start, start + size))})
            start += size
        return {"state": dict(sorted(state.items())), "param_groups": listed}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore state and settings. The parameters may have other owners than when saved."""
        if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= set(state_dict):
            raise ValueError("state_dict must be a dict with 'state' and 'param_groups'")
        state, groups = on_host((state_dict["state"], state_dict["param_groups"]))
        sizes = [len(group["params"]) for group in groups]
        if sizes != self._sizes:
            raise ValueError(
                f"The saved state has groups of {sizes} parameters, but this optimizer has "
                f"{self._sizes}."
            )
        keys = [key for group in groups for key in group["params"]]
        arguments = []
        for numbers, positions in self._layout:
            owned = {i: state[keys[at]] for i, at in enumerate(positions) if keys[at] in state}
            arguments.append((owned, [groups[number] for number in numbers]))
        self._on_shards("load_state_dict", arguments)

    def _on_shards(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """The others work while this worker does its own part."""
        calls: list[Future[Any]] = []
        own = None
        outer = gradient_hook.set(None)  # these calls are no part of any graph
        try:
            for shard, args in zip(self._shards, arguments, strict=True):
                if shard.is_owner():
                    calls.append(Future())
                    own = shard, args, calls[-1]
                else:
                    calls.append(shard._call_async(method, -1, args, None))
        finally:
            gradient_hook.reset(outer)
        if own is not None:
            shard, args, call = own
            try:
                call.set_result(getattr(shard.local_value(), method)(*args))
            except Exception as error:
                call.set_exception(error)
        return _results(calls)


def _results(calls: list[Future[Any]]) -> list[Any]:
    """Raise only when every owner has finished, so that nothing changes after the error."""
    for call in calls:
        call.exception()
    return [call.value() for call in calls]


def _as_groups(given: Any) -> list[_Group]:
    if not isinstance(given, Iterable) or isinstance(given, torch.Tensor | Mapping):
        raise TypeError(f"params_rref must be a list of RRefs, not {type(given).__name__}")
    items = list(given)
    if not items or not all(isinstance(item, Mapping) for item in items):
        items = [{"params": items}]
    groups = []
    for item in items:
        members = item.get("params", ())
        members = list(members) if isinstance(members, Iterable) else [members]
        if not members:
            raise ValueError("The optimizer got an empty list of parameters.")
        for member in members:
            if not isinstance(member, RRef):
                raise TypeError(
                    f"params_rref must hold RRefs, not {type(member).__name__}. "
                    "Wrap a local parameter as RRef(parameter)."
                )
        groups.append({**item, "params": members})
    return groups


def _make_shard(*arguments: Any) -> RRef[Shard]:
    return RRef(Shard(*arguments))
