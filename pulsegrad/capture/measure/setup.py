"""The optimizer's settings, the loader's, and the precision, for the run's config."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch

from pulsegrad._private.trainers import accelerate_autocast
from pulsegrad.capture.moments.calls import ModuleCall
from pulsegrad.capture.moments.loaders import Loaders, Stream
from pulsegrad.capture.moments.measurement import MeasuredRun, Measurement, When
from pulsegrad.capture.moments.step import Step
from pulsegrad.capture.moments.update import Update

_MOST_OPTIMIZERS = 4
_MOST_GROUPS = 8
_LAST_STEP = 2
"""The first with forward hooks, which show an autocast region inside the model."""
_NO_SETTINGS = {"params", "param_names", "initial_lr", "differentiable", "capturable"}


def _is_plain(value: object) -> bool:
    """Reading a tensor on a device would wait for it."""
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    if isinstance(value, torch.Tensor):
        return value.is_cpu and value.ndim == 0
    return isinstance(value, int | float | str)


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    """With the rate that the user chose, where a scheduler has already changed it."""
    found = {key: value for key, value in group.items() if key not in _NO_SETTINGS}
    found["lr"] = group.get("max_lr", group.get("initial_lr", group.get("lr")))
    return {key: value for key, value in found.items() if _is_plain(value)}


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Setup(Measurement):
    """Adds ``optimizer.*``, ``loader.*``, ``batch_size`` and ``precision`` to the config."""

    name = "the run's settings"
    taps = (Loaders,)

    def __init__(self, run: MeasuredRun) -> None:
        super().__init__(run)
        self._optimizers: list[int] = []
        self._precision = ""

    def forward(self, step: Step, call: ModuleCall) -> None:
        is_candidate = self._precision == call.info.dtype == "float32"
        if not is_candidate or call.info.role not in ("linear", "conv") or call.tensor is None:
            return
        if call.tensor.dtype in (torch.float16, torch.bfloat16):
            self._set_precision(f"{_name(call.tensor.dtype)} autocast")

    def gradients(self, step: Step, update: Update) -> None:
        key = id(update.optimizer)
        if key not in self._optimizers and len(self._optimizers) < _MOST_OPTIMIZERS:
            self._optimizers.append(key)
            self._describe(update)
        if step.count == 1 and update.first:
            self._set_precision(self._find_precision(step))
            stream = self._stream()
            if size := self._batch_size(step, stream):
                self.run.add_config({"batch_size": size})
            if stream:
                loader = {"rows": stream.rows, "sampler": stream.sampler_type}
                self.run.add_config({f"loader.{k}": v for k, v in loader.items() if v is not None})

    def finish(self, step: Step) -> None:
        if step.count >= _LAST_STEP:
            self.when = When.NEVER

    def _describe(self, update: Update) -> None:
        first, *others = map(_settings, update.optimizer.param_groups[:_MOST_GROUPS])
        found = {"type": update.tracked.type, **first}
        for number, group in enumerate(others, 1):
            found[f"group_{number}"] = {k: v for k, v in group.items() if v != first.get(k)}
        place = len(self._optimizers)
        self.run.add_config({"optimizer" if place == 1 else f"optimizer_{place}": found})

    def _set_precision(self, precision: str) -> None:
        self._precision = precision
        self.run.add_config({"precision": precision} if precision else {})

    def _find_precision(self, step: Step) -> str:
        casts = [_name(call.autocast) for call in step.calls if call.autocast]
        casts += filter(None, map(accelerate_autocast, self.model.roots))
        if casts:
            return f"{casts[0]} autocast"
        sizes: Counter[str] = Counter()
        for info in self.model.index.info.modules:
            sizes[info.dtype] += info.parameters
        return sizes.most_common(1)[0][0] if sizes else ""

    def _stream(self) -> Stream | None:
        """That of the loader which gave the latest batch."""
        streams = self.run.tap(Loaders).streams()
        return next((s for s in streams if s.iterator() is not None and s.batches), None)

    def _batch_size(self, step: Step, stream: Stream | None) -> int | None:
        """Of one forward pass on this rank."""
        if stream and (indices := stream.batches[0].indices):
            return len(indices)
        if not step.calls:
            return None
        call = step.calls[0]
        if any(getattr(module, "batch_first", True) is False for module in call.module.modules()):
            return None  # Its first dimension may be time.
        sizes = {tensor.shape[0] for tensor in call.tensors().values() if tensor.ndim > 1}
        return sizes.pop() if len(sizes) == 1 else None
