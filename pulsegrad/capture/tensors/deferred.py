"""How numbers leave the training thread: as small tensors that the worker unpacks later."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pulsegrad.window import Bools, Event, Floats, Histogram

Column = tuple[Sequence[str], Floats, Bools | None]
Finish = Callable[..., None]
Value = Tensor | float | Sequence[Tensor] | Sequence[float]
Job = tuple[Finish, tuple[Value, ...]]


class StepValues:
    """One step's finished numbers, filled in on the worker."""

    def __init__(self, step: int, scalars: dict[str, float]) -> None:
        self.step = step
        self.scalars = scalars
        self.columns: dict[str, list[Column]] = {}
        self.events: list[Event] = []
        self.histograms: list[Histogram] = []
        self.censuses: list[Any] = []

    def scalar(self, stat: str, value: float) -> None:
        """Set a run-level value."""
        self.scalars[stat] = float(value)

    def column(
        self, stat: str, modules: Sequence[str], values: ArrayLike, observed: Bools | None = None
    ) -> None:
        """Set a value for each of these modules. Later calls add to earlier ones."""
        if modules and (observed is None or observed.any()):
            column = modules, np.asarray(values, dtype=np.float64), observed
            self.columns.setdefault(stat, []).append(column)

    def event(
        self, name: str, modules: Sequence[str] = (), data: Mapping[str, str | float] | None = None
    ) -> None:
        """Record an exact observation."""
        self.events.append(Event(self.step, name, tuple(modules), data or {}))

    def set_status(self, kind: str, status: str, why: str = "") -> None:
        """As ``MeasuredRun.checked`` and its kin, for what only the worker can know."""
        self.event("check", (), {"kind": kind, "status": status, "why": why})


class DeferredWork:
    """Work that one step leaves for the worker."""

    __slots__ = ("jobs",)

    def __init__(self) -> None:
        self.jobs: list[Job] = []

    def take(self) -> list[Job]:
        """Hand over the jobs so far."""
        jobs, self.jobs = self.jobs, []
        return jobs

    def defer(self, finish: Finish, *values: Value) -> None:
        """Have the worker call ``finish(numbers, *arrays)``, in the order deferred.

        Each value arrives as a flat float64 array; a list arrives as one. Tensors must be small,
        plain and detached, and nobody may write to them afterwards. Those in a list must be all
        flat or all scalars. ``finish`` must not hold the model.
        """
        self.jobs.append((finish, values))

    def event(
        self, name: str, modules: Sequence[str] = (), data: Mapping[str, str | float] | None = None
    ) -> None:
        """Record an exact observation that needs no tensor."""
        self.defer(lambda numbers: numbers.event(name, modules, data))


def _to_host(flat: Tensor) -> Tensor:
    """The only place where data leaves a device. It waits on the worker, without the GIL."""
    if flat.device.type != "cuda":
        return flat.cpu()
    copy = flat.to("cpu", non_blocking=True)
    arrived = torch.cuda.Event(blocking=True)
    arrived.record(torch.cuda.current_stream(flat.device))
    arrived.synchronize()
    return copy


class HostCopies:
    """Tensors of a batch of steps, brought to the host in one copy for each device and dtype."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        groups: dict[tuple[Any, ...], dict[int, Tensor]] = {}
        for tensor in tensors:
            groups.setdefault((tensor.device, tensor.dtype), {})[id(tensor)] = tensor
        self._arrays: dict[int, Floats] = {}
        for members in groups.values():
            flat = torch.cat([tensor.reshape(-1) for tensor in members.values()])
            array, start = _to_host(flat).double().numpy(), 0
            for key, tensor in members.items():
                self._arrays[key] = array[start : (start := start + tensor.numel())]

    def number(self, value: Tensor | float) -> float:
        """A scalar's value."""
        return float(self._arrays[id(value)][0]) if isinstance(value, Tensor) else value

    def listed(self, value: Tensor | list[float]) -> list[float]:
        """Norms, wherever they were made."""
        return value if isinstance(value, list) else self._arrays[id(value)].tolist()

    def array(self, value: Any) -> Floats:
        """A deferred value, as a flat array."""
        if isinstance(value, Tensor):
            return self._arrays[id(value)]
        if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
            return np.concatenate([self.array(item) for item in value])
        return np.asarray(value, dtype=np.float64).reshape(-1)


def gathered(value: Value) -> Any:
    """A list of like tensors as one, which makes ``HostCopies`` much quicker."""
    if not isinstance(value, list) or not value or not all(isinstance(t, Tensor) for t in value):
        return value
    first: Any = value[0]
    try:
        return torch.cat(value) if first.dim() else torch.stack(value)
    except RuntimeError:  # They are on several devices.
        return value


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors of a deferred value."""
    items = value if isinstance(value, list | tuple) else [value]
    return [item for item in items if isinstance(item, Tensor)]
