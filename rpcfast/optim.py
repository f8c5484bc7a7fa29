"""An optimizer for parameters on many workers. Replaces torch's DistributedOptimizer.

Each owner runs an ordinary optimizer over its own parameters, as a `Shard`.
"""

import copy
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from rpcfast._torch.torch_or_error import torch  # isort: skip

from rpcfast._autograd.contexts import current_contexts
from rpcfast._autograd.optimizer_shard import LISTS, Changes, Shard, on_host, settings_of
from rpcfast._core import record_function
from rpcfast._rpc.caller import rpc_async
from rpcfast._rref.rref import RRef
from rpcfast._runtime.future import Future
from rpcfast._torch.gradient_hook import gradient_hook, no_gradient

__all__ = ["DistributedOptimizer"]

_Group = dict[str, Any]
_ABSENT = object()


def _unsupported(name: str) -> Callable[..., NoReturn]:
    def refuse(self: "DistributedOptimizer", *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"A DistributedOptimizer has no {name}(). Call it on each owner's optimizer, in a "
            "function that you give as optimizer_class."
        )

    return refuse


class DistributedOptimizer(torch.optim.Optimizer):
    """Makes `optimizer_class(parameters, *args, **kwargs)` on each worker that owns parameters.

    `params_rref` holds RRefs of parameters, or groups of them as dicts with a "params" key.
    A change to a setting in `param_groups` reaches the owners with the next `step`, so torch's
    schedulers work on it.
    """

    param_groups: list[dict[str, Any]]

    def __init__(
        self,
        optimizer_class: Callable[..., Any],
        params_rref: Iterable[RRef[Any]] | Iterable[_Group],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        # The base class is here for torch's schedulers, which ask for it. It has no work to do.
        if not callable(optimizer_class):
            raise TypeError(f"optimizer_class must be a class, not {optimizer_class!r}")
        groups = _as_groups(params_rref)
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
        self.param_groups = groups
        self._fetch_settings()

    def step(self, context_id: int) -> None:
        """Apply the context's gradients on every owner. A parameter without one is left alone."""
        current_contexts().find(context_id)
        with record_function("DistributedOptimizer.step"):
            self._on_shards_with_changes("step", context_id)

    def clip_grad_norm_(self, context_id: int, max_norm: float, norm_type: float = 2.0) -> Any:
        """Scale the context's gradients down until their norm over all owners is `max_norm`.

        Returns the norm that they had, as a tensor on the CPU.
        """
        current_contexts().find(context_id)
        if not isinstance(max_norm, numbers.Real | torch.Tensor):
            raise TypeError(f"max_norm must be a number, not {max_norm!r}")
        if not max_norm >= 0:
            raise ValueError(f"max_norm must be at least 0, not {max_norm}")
        count, norm_type = len(self._shards), float(norm_type)
        parts = self._on_shards("gradient_norms", [(context_id, norm_type)] * count)
        norms = [each for part in parts for each in part]
        if not norms:
            return torch.tensor(0.0)
        total = torch.linalg.vector_norm(torch.cat(norms), norm_type)
        factor = float(float(max_norm) / (total + 1e-6))  # as torch has it, so that results agree
        if not factor >= 1:
            self._on_shards("scale_gradients", [(context_id, factor)] * count)
        return total

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Does nothing, since each context begins with no gradients."""

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state on the CPU, in the layout of one optimizer of all parameters."""
        state: dict[Any, Any] = {}
        groups: dict[int, _Group] = {}
        parts = self._on_shards_with_changes("state_dict")
        for (owned, positions), part in zip(self._layout, parts, strict=True):
            state |= {positions[index]: value for index, value in part["state"].items()}
            if len(part["param_groups"]) != len(owned):
                raise ValueError(
                    "optimizer_class has split a group, so its state has no layout to be saved in. "
                    "Give the parts as groups in params_rref."
                )
            groups |= zip(owned, part["param_groups"], strict=True)
        listed, start = [], 0
        for number, size in enumerate(self._sizes()):
            listed.append({**groups[number], "params": list(range(start, start + size))})
            start += size
        return {"state": dict(sorted(state.items())), "param_groups": listed}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore state and settings. The parameters may have other owners than when saved."""
        if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= set(state_dict):
            raise ValueError("state_dict must be a dict with 'state' and 'param_groups'")
        state, groups = on_host((state_dict["state"], state_dict["param_groups"]))
        sizes = [len(group["params"]) for group in groups]
        if sizes != self._sizes():
            raise ValueError(
                f"The saved state has groups of {sizes} parameters, but this optimizer has "
                f"{self._sizes()}."
            )
        keys = [key for group in groups for key in group["params"]]
        arguments = []
        for owned_groups, positions in self._layout:
            owned = {i: state[keys[at]] for i, at in enumerate(positions) if keys[at] in state}
            arguments.append((owned, [groups[number] for number in owned_groups]))
        self._on_shards("load_state_dict", arguments)
        self._fetch_settings()

    add_param_group = _unsupported("add_param_group")
    register_step_pre_hook = _unsupported("register_step_pre_hook")
    register_step_post_hook = _unsupported("register_step_post_hook")

    def __getstate__(self) -> dict[str, Any]:
        # A scheduler puts a `step` of its own here, which refers to this very object.
        return {name: value for name, value in vars(self).items() if name != "step"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def _sizes(self) -> list[int]:
        return [len(group["params"]) for group in self.param_groups]

    def _fetch_settings(self) -> None:
        parts = self._on_shards("settings", [()] * len(self._shards))
        self.defaults = parts[0][0]
        for (owned, _), (_, groups) in zip(self._layout, parts, strict=True):
            for number, settings in zip(owned, groups, strict=True):
                self.param_groups[number].update(settings)
        self._sent = [copy.deepcopy(settings_of(group)) for group in self.param_groups]

    def _on_shards_with_changes(self, method: str, *args: Any) -> list[Any]:
        """Only what has changed here goes along, since an optimizer may change settings too."""
        changes: Changes = {}
        for number, (group, sent) in enumerate(zip(self.param_groups, self._sent, strict=True)):
            for key, value in group.items():
                before = sent.get(key, _ABSENT)
                if value is not before and key not in LISTS and not _is_same(value, before):
                    changes.setdefault(number, {})[key] = copy.deepcopy(value)
        if not changes:
            return self._on_shards(method, [(*args, changes)] * len(self._shards))
        on_cpu = on_host(changes)
        arguments = [
            (*args, {at: on_cpu[number] for at, number in enumerate(owned) if number in changes})
            for owned, _ in self._layout
        ]
        results = self._on_shards(method, arguments)
        for number, settings in changes.items():
            self._sent[number].update(settings)
        return results

    def _on_shards(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        """The others work while this worker does its own part."""
        calls: list[Future[Any]] = []
        own = None
        outer = gradient_hook.set(no_gradient)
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


def _is_same(one: Any, other: Any) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    if torch.is_tensor(one):
        return torch.equal(one, other)
    return (one == other) is True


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
