"""How numbers leave the training thread: as tensors in a tray, unpacked by the worker."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from pulsegrad.window import Bools, Event, Floats, Histogram

if TYPE_CHECKING:
    from torch import Tensor

Column = tuple[Sequence[str], Floats, Bools | None]


class Numbers:
    """One step's finished numbers, filled in on the worker."""

    def __init__(self, step: int) -> None:
        self.step = step
        self.scalars: dict[str, float] = {}
        self.columns: dict[str, list[Column]] = {}
        self.events: list[Event] = []
        self.histograms: list[Histogram] = []

    def scalar(self, stat: str, value: float) -> None:
        """Set a run-level value."""
        self.scalars[stat] = float(value)

    def column(
        self, stat: str, modules: Sequence[str], values: ArrayLike, observed: Bools | None = None
    ) -> None:
        """Set a value for each of these modules. Later calls add to earlier ones."""
        column = modules, np.asarray(values, dtype=np.float64), observed
        self.columns.setdefault(stat, []).append(column)

    def event(
        self, name: str, modules: Sequence[str] = (), data: Mapping[str, str | float] | None = None
    ) -> None:
        """Record an exact observation."""
        self.events.append(Event(self.step, name, tuple(modules), data or {}))


Finish = Callable[..., None]


class Tray:
    """Work that one step leaves for the worker."""

    __slots__ = ("jobs",)

    def __init__(self) -> None:
        self.jobs: list[tuple[Finish, tuple[Tensor | float, ...]]] = []

    def defer(self, finish: Finish, *values: Tensor | float) -> None:
        """Have the worker call ``finish(numbers, *arrays)``, in the order deferred.

        Each value arrives as a float64 array of its own shape. Tensors must be small, plain and
        detached, and nobody may write to them afterwards. ``finish`` must not hold the model.
        """
        self.jobs.append((finish, values))
