"""Reads the results of torch's profilers as plain tuples, and adds FLOPs and module paths.

An operator is (name, start, end, thread, shapes, dtypes, flops, module, bytes allocated), with
times in ns on our clock. An allocation or a release is one with no name and no length.
Each object here belongs to one thread.
"""

import math
import threading
import time
from bisect import bisect
from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from rpcfast._torch.internals import count_function_modes, pop_function_mode, push_function_mode

now = partial(time.clock_gettime_ns, time.CLOCK_MONOTONIC)

# Torch's own bookkeeping, which is no work of the program.
_HIDDEN = ("profiler::", "aten::is_leaf", "aten::output_nr", "aten::_version", "[OutOfMemory]")
# For each product, where its left factor is among the inputs.
_PRODUCTS = {
    "mm": 0,
    "bmm": 0,
    "mv": 0,
    "dot": 0,
    "addmm": 1,
    "baddbmm": 1,
    "addbmm": 1,
    "addmv": 1,
}
_CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")


def _wall_to_monotonic() -> int:
    readings = [(now(), time.time_ns(), now()) for _ in range(3)]
    before, wall, after = min(readings, key=lambda reading: reading[2] - reading[0])
    return (before + after) // 2 - wall


def _is_origin(record: Any) -> bool:
    return record.kind() == "mark" and record.name() == "__start_profile"


class Reader:
    def __init__(self, thread: int) -> None:
        self.thread = thread
        # A scope can outlast one run of the profiler, and then ends in the next.
        self.unfinished: dict[int, tuple[str, int, Any]] = {}

    def forget(self) -> None:
        self.unfinished.clear()

    def unfinished_names(self) -> set[str]:
        return {name for name, _, _ in self.unfinished.values()}

    def finish(self, name: str) -> list[Any]:
        """End the innermost scope of this name now, where torch will not report its end."""
        for handle, (opened, start, shapes) in reversed(self.unfinished.items()):
            if opened == name:
                del self.unfinished[handle]
                return [(name, start, now(), self.thread, shapes, None, 0, None, 0)]
        return []

    def read_legacy(self, threads: list[Any], began: tuple[int, int] | None = None) -> list[Any]:
        """`began` brackets the start of the run, in case torch's clock is not the wall clock."""
        if len(threads) == 1 and len(threads[0]) == 2:  # only the marks of its start and stop
            return []
        origin = next(each for records in threads for each in records if _is_origin(each))
        zero = round(origin.start_us() * 1e3)
        if began is None:
            zero += _wall_to_monotonic()
        else:  # one reading will do, since the bracket bounds its error
            zero = max(began[0], min(began[1], zero + now() - time.time_ns()))
        operators: list[Any] = []
        unfinished, elapsed_us, thread = self.unfinished, origin.cpu_elapsed_us, self.thread
        for records in threads:
            if len(threads) > 1 and (not records or records[0].thread_id() != origin.thread_id()):
                continue
            just_pushed = None
            for record in records:
                kind, name = record.kind(), None
                if kind == "push":
                    name = record.name()
                    # An operator that only passes itself on to a kernel is reported twice.
                    is_repeat = name == just_pushed and name.startswith("aten::")
                    if name and not is_repeat and not name.startswith(_HIDDEN):
                        at = zero + int(elapsed_us(record) * 1e3)
                        unfinished[record.handle()] = name, at, record.shapes()
                elif kind == "pop":
                    if (pushed := unfinished.pop(record.handle(), None)) is not None:
                        opened, start, shapes = pushed
                        at = zero + int(elapsed_us(record) * 1e3)
                        operators.append((opened, start, at, thread, shapes, None, 0, None, 0))
                elif kind == "memory_alloc":
                    at = zero + int(elapsed_us(record) * 1e3)
                    operators.append(self._allocation(at, record.cpu_memory_usage()))
                just_pushed = name
        return operators

    def read_kineto(self, result: Any) -> list[Any]:
        shift, native = _wall_to_monotonic(), threading.get_native_id()
        operators: list[Any] = []
        for event in result.events():
            if (
                event.device_type() != torch.autograd.DeviceType.CPU
                or event.device_resource_id() != native
                or event.name().startswith(_HIDDEN)
            ):
                continue
            start = event.start_ns() + shift
            if event.name() == "[memory]":
                operators.append(self._allocation(start, event.nbytes()))
            elif event.correlation_id():  # the Python calls that `with_stack` adds have none
                span = event.name(), start, start + event.duration_ns(), self.thread
                operators.append((*span, event.shapes(), None, 0, None, 0))
        return operators

    def _allocation(self, at: int, size: int) -> tuple[Any, ...]:
        return None, at, at, self.thread, None, None, 0, None, size


def flops_from_shapes(name: str, shapes: list[Any]) -> int:
    """Two for each multiply-add of a product, and one for each element of an add or a mul."""
    kind = name.removeprefix("aten::").removesuffix("_") if name.startswith("aten::") else ""
    if kind in _PRODUCTS and len(shapes) > _PRODUCTS[kind] + 1:
        left, right = shapes[_PRODUCTS[kind] : _PRODUCTS[kind] + 2]
        return 2 * math.prod(left) * (right[-1] if len(right) > 1 else 1)
    if kind in ("add", "mul") and len(shapes) > 1:
        pairs = zip_longest(shapes[0][::-1], shapes[1][::-1], fillvalue=1)
        return math.prod(right if left == 1 else left for left, right in pairs)
    return 0


class Mark(NamedTuple):
    """One call of a torch function from Python."""

    start: int
    end: int
    module: str | None
    tensors: list[tuple[list[int], str]]
    convolution_flops: int


class Annotator(TorchFunctionMode):
    """Notes at each torch function what the profiler does not: the stack, dtypes, output sizes."""

    def __init__(self) -> None:
        super().__init__()
        self.is_installed = self.is_wanted = False
        self.module_path: Callable[[], str | None] | None = None
        self.marks: list[Mark] = []

    def configure(self, flops: bool, module_path: Callable[[], str | None] | None) -> None:
        self.is_wanted, self.module_path = flops or module_path is not None, module_path
        if self.is_wanted and not self.is_installed:
            push_function_mode(self)
            self.is_installed = True
        elif self.is_installed and not self.is_wanted:
            # Profiles need not nest with other modes. Torch lifts a mode off while it runs, and
            # then this one stays, idle, until the next change.
            for mode in reversed([pop_function_mode() for _ in range(count_function_modes())]):
                if mode is self:
                    self.is_installed = False
                else:
                    push_function_mode(mode)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not self.is_wanted:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "__get__" and func.__self__ in _PLAIN_ATTRIBUTES:
            return func(*args, **kwargs)
        module = self.module_path() if self.module_path else None
        tensors = [
            (list(each.shape), str(each.dtype).removeprefix("torch."))
            for each in (*args, *kwargs.values())
            if type(each) in (torch.Tensor, torch.nn.Parameter) and not each.is_nested
        ]
        start = now()
        result = func(*args, **kwargs)
        end, flops = now(), 0
        if name.partition(".")[0] in _CONVOLUTIONS:
            weight = args[1] if len(args) > 1 else kwargs["weight"]
            flops = 2 * result.numel() * math.prod(weight.shape[1:])
        self.marks.append(Mark(start, end, module, tensors, flops))
        return result

    def annotate(self, operators: list[Any], with_flops: bool) -> list[Any]:
        marks, self.marks = self.marks, []
        if not marks and not with_flops:
            return operators
        starts = [mark.start for mark in marks]
        annotated, counted_until = [], 0
        for operator in sorted(operators, key=lambda each: (each[1], -each[2])):
            name, start, end, thread, shapes, dtypes, flops, module, _ = operator
            if name is None:
                annotated.append(operator)
                continue
            index = bisect(starts, start) - 1
            mark = marks[index] if index >= 0 and start <= marks[index].end else None
            if mark is not None:
                module, dtypes = mark.module, _match_dtypes(shapes, mark.tensors)
            # What an operator with a count does inside is part of that count.
            if with_flops and start >= counted_until:
                if mark is not None and name.removeprefix("aten::") in _CONVOLUTIONS:
                    flops = mark.convolution_flops
                else:
                    flops = flops_from_shapes(name, shapes)
                counted_until = end if flops else counted_until
            annotated.append((name, start, end, thread, shapes, dtypes, flops, module, 0))
        return annotated


_PLAIN_ATTRIBUTES = [
    getattr(torch.Tensor, name) for name in ("shape", "dtype", "device", "requires_grad", "ndim")
]


def _match_dtypes(shapes: list[Any], tensors: list[tuple[list[int], str]]) -> list[str] | None:
    """The dtypes of an operator that takes the function's own tensors, in their order."""
    left = list(tensors)
    dtypes = [left.pop(0)[1] if left and left[0][0] == shape else "" for shape in shapes]
    return None if left or not tensors else dtypes
