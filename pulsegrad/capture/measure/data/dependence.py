"""Changes some of a call's inputs, and measures how far the other outputs move."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pulsegrad.capture.moments.calls import ModelCall
from pulsegrad.capture.moments.fence import Fence
from pulsegrad.capture.moments.rerun import leaving_no_trace
from pulsegrad.capture.tensors.nested import first_tensor, map_tensors

_FULL_PRECISION, _HALF_PRECISION, _ROUTED = 1e-4, 2e-3, 5e-2
"""Smaller changes, relative to the outputs' size, may be rounding. Experts regroup their tokens."""

Pick = Callable[[Tensor], Tensor | None]
"""Takes the part of an output that must not change. None for a tensor of another layout."""


class Outputs(NamedTuple):
    """What one pass gave."""

    parts: dict[str, Tensor]
    """The picked part of each module's output, in the order in which they ended."""
    shapes: dict[str, tuple[int, ...]]
    """Of every module's output."""


class Change(NamedTuple):
    """An output that moved."""

    size: float
    """Relative to that output's own size."""
    module: str
    """The first module whose output moved."""


class Probe:
    """Runs one call again and again. It waits for the device, so it is for deep checks alone."""

    def __init__(self, call: ModelCall, names: Mapping[int, str]) -> None:
        self._call = call
        self._modules = [(names[id(m)], m) for m in call.module.modules() if id(m) in names]
        types = " ".join(type(module).__name__.lower() for _, module in self._modules)
        self.is_routed = any(word in types for word in ("moe", "expert", "router", "switch"))
        dtypes = {p.dtype for p in call.module.parameters()} | {call.autocast}
        is_half = bool(dtypes & {torch.float16, torch.bfloat16})
        self.tolerance = _HALF_PRECISION if is_half else _FULL_PRECISION
        if self.is_routed:
            self.tolerance = _ROUTED

    def run(self, pick: Pick, change: Callable[[Tensor], Tensor] = Tensor.clone) -> Outputs:
        """Run it in eval mode, in which batch norm and augmentations leave the rows apart."""
        outputs = Outputs({}, {})

        def keep(name: str, output: object) -> None:
            if (tensor := first_tensor(output)) is None:
                return
            outputs.shapes[name] = tuple(tensor.shape)
            if (part := pick(tensor)) is not None:
                outputs.parts.pop(name, None)
                # A few features of each are enough, and keep a large model's memory as it is.
                stride = max(1, part.shape[-1] // 32) if part.dim() > 1 else 1
                outputs.parts[name] = part[..., ::stride].to(torch.float32, copy=True)

        call = self._call
        with ExitStack() as undo:
            undo.enter_context(leaving_no_trace(call))
            undo.enter_context(torch.no_grad())
            for module in call.module.modules():
                module.training = False
            for name, module in self._modules:
                undo.enter_context(module.register_forward_hook(_hook(keep, name)))
            undo.enter_context(Fence(own=call.module.buffers()))
            args = [map_tensors(change, item) for item in call.args]
            call.module(*args, **{k: map_tensors(change, v) for k, v in call.kwargs.items()})
        return outputs

    def compare(self, before: Outputs, after: Outputs, again: Outputs | None) -> Change | None:
        """How the last output moved. ``again`` repeats ``before``, and so shows mere noise."""
        sizes = _changes(before, after)
        if not sizes:
            return None
        last = next(reversed(sizes))
        noise = _changes(before, again).get(last, 0.0) if again else 0.0
        least = max(self.tolerance, 10 * noise)
        if not sizes[last] > least:
            return None
        return Change(sizes[last], next(name for name, size in sizes.items() if size > least))

    def leak(self, pick: Pick, change: Callable[[Tensor], Tensor]) -> tuple[Outputs, Change | None]:
        """The unchanged outputs, and how the picked part of them moves with a change."""
        before, after = self.run(pick), self.run(pick, change)
        if self.compare(before, after, None) is None:
            return before, None
        return before, self.compare(before, after, self.run(pick))


def _hook(keep: Callable[[str, object], None], name: str) -> Callable[..., None]:
    def hook(module: nn.Module, args: Any, output: object) -> None:
        keep(name, output)

    return hook


def _changes(before: Outputs, after: Outputs) -> dict[str, float]:
    sizes = {}
    for name, old in before.parts.items():
        new = after.parts.get(name)
        if new is not None and new.shape == old.shape and old.numel():
            old, new = (part.nan_to_num(0.0, 0.0, 0.0) for part in (old, new))
            sizes[name] = float((new - old).norm() / old.norm().clamp(min=1e-30))
    return sizes
