"""Makes windows of batches, with an event for each step that is not finite."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from pulsegrad.capture.tensors.deferred import Column, StepValues
from pulsegrad.capture.windows.totals import Batch
from pulsegrad.window import Event, Floats, Series, Table, Window


def _merged(columns: Sequence[Column]) -> Column:
    """One step's columns of one statistic. Later values replace earlier ones."""
    if len(columns) == 1:
        return columns[0]
    cells: dict[str, float] = {}
    for modules, values, observed in columns:
        seen = [True] * len(modules) if observed is None else observed
        cells |= {m: v for m, v, ok in zip(modules, values.tolist(), seen, strict=True) if ok}
    return list(cells), np.array(list(cells.values())), None


def _table(rows: Mapping[int, Column]) -> Table:
    """A statistic's table, from its column at each step."""
    modules, values, observed = zip(*rows.values(), strict=True)
    if modules.count(modules[0]) < len(modules):
        return Table.join([Table([step], *column) for step, column in rows.items()])
    if all(seen is None for seen in observed):
        return Table(list(rows), modules[0], values)
    everywhere = np.ones(len(modules[0]), dtype=np.bool_)
    return Table(list(rows), modules[0], values, [everywhere if o is None else o for o in observed])


def _bad(numbers: StepValues | None, stat: str) -> list[str]:
    """The modules for which a sampled statistic is not finite."""
    columns = numbers.columns.get(stat, ()) if numbers else ()
    return [
        names[i]
        for names, values, _ in columns
        for i in np.flatnonzero(~np.isfinite(values)).tolist()
    ]


def _blame(
    batch: Batch, row: int, names: Sequence[str], total: float, order: Mapping[str, int]
) -> list[Event]:
    """Events for a step in which something is not finite."""
    step, values, numbers = batch.steps[row], batch.scalars[row], batch.numbers.get(row)
    bad = [names[i] for i in np.flatnonzero(~np.isfinite(batch.squares[row, :-1])).tolist()]
    # Backward spoils everything before the origin, so the last spoiled module is next to it.
    last = sorted(bad, key=order.__getitem__)[-1:] if order.keys() >= set(bad) else bad[-1:]
    overflowed = values.get("skipped") and "loss_scale" in values
    events = [Event(step, "overflow", tuple(last))] if overflowed else []
    if not abs(values.get("loss", 0.0)) < np.inf:
        return [*events, Event(step, "non_finite", (), {"where": "unobserved"})]
    if not events and not total < np.inf:
        # If the last layer is spoiled too, it may have begun anywhere.
        is_partial = len(bad) < np.count_nonzero(batch.seen[row, :-1])
        return [Event(step, "non_finite", tuple(last if is_partial else ()), {"where": "backward"})]
    if spoiled := _bad(numbers, "weight_norm"):
        events.append(Event(step, "non_finite", tuple(spoiled), {"where": "optimizer"}))
    return events


def _run_stats(steps: Sequence[int], scalars: Sequence[dict[str, float]]) -> dict[str, Series]:
    found = {}
    for stat in sorted(set().union(*scalars)):
        try:
            found[stat] = Series(steps, [values[stat] for values in scalars])
        except KeyError:
            rows = [row for row, values in enumerate(scalars) if stat in values]
            found[stat] = Series([steps[row] for row in rows], [scalars[row][stat] for row in rows])
    return found


def assemble(batch: Batch, order: Mapping[str, int]) -> Window:
    """The window that detectors and sinks see. ``order`` is that in which the modules run."""
    steps, modules = batch.steps, batch.model_index.info.modules
    names = [modules[place].name for place in batch.places.tolist()]
    run_stats = _run_stats(steps, batch.scalars)
    totals: Floats = batch.squares.sum(axis=1)
    applied = np.array([not values.get("skipped") for values in batch.scalars])
    rows, numbers = batch.known & applied, np.array(steps)
    run_stats["grad_norm"] = Series(numbers[rows], np.sqrt(totals[rows]))
    pulse = Table(numbers[rows], names, np.sqrt(batch.squares[rows, :-1]), batch.seen[rows, :-1])
    tables: dict[str, dict[int, Column]] = {}
    events, histograms = [], []
    for _, own in sorted(batch.numbers.items()):
        events += own.events
        histograms += own.histograms
        for stat, columns in own.columns.items():
            tables.setdefault(stat, {})[own.step] = _merged(columns)
    probe = totals + [v.get("loss", 0.0) + v.get("weight_norm", 0.0) for v in batch.scalars]
    for row in np.flatnonzero(~np.isfinite(probe) | ~applied).tolist():
        events += _blame(batch, row, names, totals[row], order)
    return Window(
        steps,
        times=batch.times,
        sampled=batch.sampled,
        run_stats=run_stats,
        module_stats={"grad_norm": pulse} | {stat: _table(rows) for stat, rows in tables.items()},
        events=sorted(events, key=lambda event: event.step),
        histograms=histograms,
        model=batch.model_index.info,
    )
