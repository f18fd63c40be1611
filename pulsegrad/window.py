"""Batches of statistics, as detectors and sinks see them. All arrays are read-only.

NaN is a value like any other here. What was not observed is absent, or marked so.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pulsegrad.records import ModelInfo

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]


def _frozen(values: ArrayLike, dtype: type) -> NDArray[Any]:
    """Copy into immutable bytes, so that not even ``setflags`` makes the array writable."""
    array: NDArray[Any] = np.asarray(values, dtype=dtype)
    base: object = array.base
    if type(base) is bytes:
        return array
    return np.ndarray(array.shape, dtype, array.tobytes())


@dataclass(frozen=True, eq=False, init=False)
class Series:
    """One run-level statistic, at the steps where it was observed, in step order."""

    steps: Ints
    values: Floats

    def __init__(self, steps: ArrayLike = (), values: ArrayLike = ()) -> None:
        vars(self).update(steps=_frozen(steps, np.int64), values=_frozen(values, np.float64))

    def __len__(self) -> int:
        return len(self.steps)


@dataclass(frozen=True, eq=False, init=False)
class Table:
    """One per-module statistic: a row for each step that has it, a column for each module.

    Columns may differ from one window to the next. ``values`` is NaN where ``observed`` is false.
    """

    steps: Ints
    modules: tuple[str, ...]
    values: Floats
    observed: Bools

    def __init__(
        self,
        steps: ArrayLike = (),
        modules: Sequence[str] = (),
        values: ArrayLike = (),
        observed: ArrayLike | None = None,
    ) -> None:
        numbers = _frozen(steps, np.int64)
        cells = np.asarray(values, dtype=np.float64).reshape(len(numbers), len(modules))
        if observed is None:
            seen = np.ones(cells.shape, dtype=np.bool_)
        else:
            seen = np.asarray(observed, dtype=np.bool_).reshape(cells.shape)
            cells = np.where(seen, cells, np.nan)
        vars(self).update(
            steps=numbers,
            modules=tuple(modules),
            values=_frozen(cells, np.float64),
            observed=_frozen(seen, np.bool_),
        )

    def __len__(self) -> int:
        return len(self.steps)

    def column(self, module: str) -> Series:
        """One module's observed values; empty if the table does not have it."""
        if module not in self.modules:
            return Series()
        index = self.modules.index(module)
        seen = self.observed[:, index]
        return Series(self.steps[seen], self.values[seen, index])

    def rows(self, keep: Bools | slice) -> Table:
        """The table with only some of its steps."""
        return Table(self.steps[keep], self.modules, self.values[keep], self.observed[keep])

    @staticmethod
    def join(tables: Sequence[Table]) -> Table:
        """Stack consecutive tables, over the union of their modules."""
        if len(tables) <= 1:
            return tables[0] if tables else _NO_TABLE
        steps = np.concatenate([table.steps for table in tables])
        if all(table.modules == tables[0].modules for table in tables):
            return Table(
                steps,
                tables[0].modules,
                np.concatenate([table.values for table in tables]),
                np.concatenate([table.observed for table in tables]),
            )
        modules = tuple(dict.fromkeys(name for table in tables for name in table.modules))
        place = {name: index for index, name in enumerate(modules)}
        values = np.zeros((len(steps), len(modules)))
        observed = np.zeros(values.shape, dtype=np.bool_)
        start = 0
        for table in tables:
            cells = slice(start, start + len(table)), [place[name] for name in table.modules]
            values[cells], observed[cells] = table.values, table.observed
            start += len(table)
        return Table(steps, modules, values, observed)


_NO_SERIES = Series()
_NO_TABLE = Table()


@dataclass(frozen=True)
class Histogram:
    """The finite values of a sample, binned: one more edge than counts."""

    step: int
    stat: str
    module: str | None
    edges: tuple[float, ...]
    counts: tuple[int, ...]


@dataclass(frozen=True)
class Event:
    """An exact observation that is not a number, such as where a NaN was born."""

    step: int
    name: str
    modules: tuple[str, ...] = ()
    data: Mapping[str, str | float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        vars(self).update(modules=tuple(self.modules), data=MappingProxyType(dict(self.data)))


@dataclass(frozen=True)
class Step:
    """One step of a window, in plain Python numbers. None means not observed."""

    number: int
    sampled: bool
    values: Mapping[str, float]
    """Run-level statistics by name."""
    _window: Window = field(repr=False, compare=False)

    @property
    def loss(self) -> float | None:
        """Unscaled, and summed over accumulation."""
        return self.values.get("loss")

    @property
    def lr(self) -> float | None:
        """The first parameter group's learning rate."""
        return self.values.get("lr")

    @property
    def grad_norm(self) -> float | None:
        """Over the whole model, unscaled and before clipping."""
        return self.values.get("grad_norm")

    @property
    def skipped(self) -> bool:
        """Whether the loss scaler skipped the update."""
        return bool(self.values.get("skipped"))

    def modules(self, stat: str) -> dict[str, float]:
        """A per-module statistic at this step, by module name; empty if not observed."""
        table = self._window.table(stat)
        row = table.steps.searchsorted(self.number)
        if row == len(table.steps) or table.steps[row] != self.number:
            return {}
        cells = zip(table.modules, table.values[row].tolist(), strict=True)
        return dict(compress(cells, table.observed[row].tolist()))


@dataclass(frozen=True, eq=False, init=False)
class Window:
    """Consecutive steps of one run. Iterating gives one ``Step`` at a time.

    A number given to ``pug.log`` belongs to the step before the call, which an earlier window may
    have carried. So a series can have a step that ``steps`` lacks, and ``steps`` can be empty.
    """

    steps: Ints
    times: Floats
    """Unix time at the end of each step."""
    sampled: Bools
    run_stats: Mapping[str, Series]
    module_stats: Mapping[str, Table]
    events: tuple[Event, ...]
    histograms: tuple[Histogram, ...]
    model: ModelInfo

    def __init__(
        self,
        steps: ArrayLike = (),
        *,
        times: ArrayLike | None = None,
        sampled: ArrayLike | None = None,
        run_stats: Mapping[str, Series] | None = None,
        module_stats: Mapping[str, Table] | None = None,
        events: Sequence[Event] = (),
        histograms: Sequence[Histogram] = (),
        model: ModelInfo | None = None,
    ) -> None:
        numbers = _frozen(steps, np.int64)
        vars(self).update(
            steps=numbers,
            times=_frozen(np.zeros(len(numbers)) if times is None else times, np.float64),
            sampled=_frozen(np.zeros(len(numbers)) if sampled is None else sampled, np.bool_),
            run_stats=MappingProxyType({k: v for k, v in (run_stats or {}).items() if len(v)}),
            module_stats=MappingProxyType(
                {k: v for k, v in (module_stats or {}).items() if len(v)}
            ),
            events=tuple(events),
            histograms=tuple(histograms),
            model=model or ModelInfo(),
        )

    def series(self, stat: str) -> Series:
        """A run-level statistic; empty if it was not observed here."""
        return self.run_stats.get(stat, _NO_SERIES)

    def table(self, stat: str) -> Table:
        """A per-module statistic; empty if it was not observed here."""
        return self.module_stats.get(stat, _NO_TABLE)

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Step]:
        return iter(self._as_steps)

    @cached_property
    def samples(self) -> tuple[Step, ...]:
        """The sampled steps alone, which is much quicker than iterating over all."""
        found = []
        for number in compress(self.steps.tolist(), self.sampled.tolist()):
            values = {}
            for stat, series in self.run_stats.items():
                row = series.steps.searchsorted(number)
                if row < len(series) and series.steps[row] == number:
                    values[stat] = float(series.values[row])
            found.append(Step(number, True, MappingProxyType(values), self))
        return tuple(found)

    @cached_property
    def _as_steps(self) -> tuple[Step, ...]:
        values: dict[int, dict[str, float]] = {number: {} for number in self.steps.tolist()}
        for stat, series in self.run_stats.items():
            for number, value in zip(series.steps.tolist(), series.values.tolist(), strict=True):
                values.setdefault(number, {})[stat] = value
        sampled = set(self.steps[self.sampled].tolist())
        return tuple(
            Step(number, number in sampled, MappingProxyType(values[number]), self)
            for number in sorted(values)
        )

    def between(self, first: int, last: int) -> Window:
        """The part from step ``first`` to step ``last``, both included."""

        def span(steps: Ints) -> slice:
            return slice(np.searchsorted(steps, first), np.searchsorted(steps, last, "right"))

        own = span(self.steps)
        return Window(
            self.steps[own],
            times=self.times[own],
            sampled=self.sampled[own],
            run_stats={
                stat: Series(series.steps[span(series.steps)], series.values[span(series.steps)])
                for stat, series in self.run_stats.items()
            },
            module_stats={
                stat: table.rows(span(table.steps)) for stat, table in self.module_stats.items()
            },
            events=[event for event in self.events if first <= event.step <= last],
            histograms=[item for item in self.histograms if first <= item.step <= last],
            model=self.model,
        )

    @staticmethod
    def join(windows: Sequence[Window]) -> Window:
        """Make one window of consecutive ones."""
        if len(windows) <= 1:
            return windows[0] if windows else Window()
        return Window(
            np.concatenate([window.steps for window in windows]),
            times=np.concatenate([window.times for window in windows]),
            sampled=np.concatenate([window.sampled for window in windows]),
            run_stats={
                stat: Series(
                    np.concatenate([window.series(stat).steps for window in windows]),
                    np.concatenate([window.series(stat).values for window in windows]),
                )
                for stat in dict.fromkeys(s for window in windows for s in window.run_stats)
            },
            module_stats={
                stat: Table.join([w.table(stat) for w in windows if stat in w.module_stats])
                for stat in dict.fromkeys(s for window in windows for s in window.module_stats)
            },
            events=[event for window in windows for event in window.events],
            histograms=[item for window in windows for item in window.histograms],
            model=windows[-1].model,
        )
