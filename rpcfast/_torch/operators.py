"""Reads the results of torch's profilers as plain tuples, and adds FLOPs and module paths.

An operator is (name, start, end, thread, shapes, dtypes, flops, module, bytes allocated), with
times in ns on our clock. An allocation or a release is one with no name and no length.
Each object here belongs to one thread.
"""

import threading
import time
from bisect import bisect
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from rpcfast._torch import flops as formulas
from rpcfast._torch.internals import count_function_modes, pop_function_mode, push_function_mode

now = partial(time.clock_gettime_ns, time.CLOCK_MONOTONIC)
_here = threading.local()

# Torch's own bookkeeping, which is no work of the program.
_HIDDEN = (
    *("profiler::", "aten::is_leaf", "aten::output_nr", "aten::_version", "[OutOfMemory]"),
    *("PythonDispatchMode", "PythonSubclass"),
)


def _wall_to_monotonic() -> int:
    readings = [(now(), time.time_ns(), now()) for _ in range(3)]
    before, wall, after = min(readings, key=lambda reading: reading[2] - reading[0])
    return (before + after) // 2 - wall


def _is_origin(record: Any) -> bool:
    return record.kind() == "mark" and record.name() == "__start_profile"


def _repeats(name: str | None, parent: str | None) -> bool:
    """An operator is reported again as it passes through a kernel, autocast or Python dispatch."""
    return name == parent and name is not None and name.startswith("aten::")


def _without_repeats(operators: list[Any]) -> list[Any]:
    kept: list[Any] = []
    outer: list[Any] = []
    for operator in sorted(operators, key=lambda each: (each[1], -each[2])):
        while outer and outer[-1][2] < operator[2]:
            outer.pop()
        if not outer or not _repeats(operator[0], outer[-1][0]):
            kept.append(operator)
            outer.append(operator)
    return kept


class OperatorReader:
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
            for record in records:
                kind = record.kind()
                if kind == "push":
                    name = record.name()
                    is_repeat = unfinished and _repeats(
                        name, next(reversed(unfinished.values()))[0]
                    )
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
        return _without_repeats(operators)

    def _allocation(self, at: int, size: int) -> tuple[Any, ...]:
        return None, at, at, self.thread, None, None, 0, None, size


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
        self.is_installed = self.is_wanted = self.counts_flops = self.is_in_function = False
        self.when_out: Callable[[], None] | None = None  # what had to wait for that to end
        self.module_path: Callable[[], str | None] | None = None
        self.marks: list[Mark] = []
        self.backward_flops: list[tuple[int, int]] = []  # of convolutions, with a time just after

    def configure(self, flops: bool, module_path: Callable[[], str | None] | None) -> None:
        self.is_wanted, self.module_path = flops or module_path is not None, module_path
        self.counts_flops, _here.annotator = flops, self
        if flops:
            formulas.load()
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
        self.is_in_function = True
        try:
            start = now()
            result = func(*args, **kwargs)
            end, flops, kind = now(), 0, name.partition(".")[0]
            if self.counts_flops and kind in formulas.CONVOLUTIONS:
                flops = formulas.of_convolution(kind, args, kwargs, result, _note_backward)
            self.marks.append(Mark(start, end, module, tensors, flops))
        finally:
            self.is_in_function = False
        if self.when_out is not None:
            waiting, self.when_out = self.when_out, None
            waiting()
        return result

    def annotate(self, operators: list[Any], with_flops: bool) -> list[Any]:
        marks, self.marks = self.marks, []
        noted, self.backward_flops = self.backward_flops, []
        if not marks and not with_flops:
            return operators
        backward = sorted(each[1] for each in operators if each[0] == formulas.CONVOLUTION_BACKWARD)
        by_start = {backward[at - 1]: n for time, n in noted if (at := bisect(backward, time))}
        starts = [mark.start for mark in marks]
        annotated, counted_until, counted_at = [], 0, 0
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
                if mark is not None and name.removeprefix("aten::") in formulas.CONVOLUTIONS:
                    flops = mark.convolution_flops
                elif name == formulas.CONVOLUTION_BACKWARD:
                    flops = by_start.get(start, 0)
                else:
                    flops = formulas.from_shapes(name, shapes)
                if flops:
                    counted_until, counted_at = end, len(annotated)
            elif with_flops:  # under vmap, the outer one shows the shapes of a single sample
                outer, inner = annotated[counted_at], formulas.from_shapes(name, shapes)
                if inner > outer[6]:
                    annotated[counted_at] = *outer[:6], inner, *outer[7:]
            annotated.append((name, start, end, thread, shapes, dtypes, flops, module, 0))
        return annotated


def _note_backward(flops: int) -> None:
    """Backward may run on another thread than its forward did, or when nobody counts any more."""
    annotator = getattr(_here, "annotator", None)
    if annotator is not None and annotator.counts_flops:
        annotator.backward_flops.append((now(), flops))


_PLAIN_ATTRIBUTES = [
    getattr(torch.Tensor, name) for name in ("shape", "dtype", "device", "requires_grad", "ndim")
]


def _match_dtypes(shapes: list[Any], tensors: list[tuple[list[int], str]]) -> list[str] | None:
    """The dtypes of an operator that takes the function's own tensors, in their order."""
    left = list(tensors)
    dtypes = [left.pop(0)[1] if left and left[0][0] == shape else "" for shape in shapes]
    return None if left or not tensors else dtypes
