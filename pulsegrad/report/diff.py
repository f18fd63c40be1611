"""Where two runs part."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pulsegrad.store.reader import StoredRun
from pulsegrad.window import Floats


@dataclass(frozen=True)
class Gap:
    """One statistic's first difference. ``module`` is None for the run as a whole."""

    step: int
    module: str | None
    stat: str
    a: float
    b: float
    difference: float
    """Relative to the larger; 1 where only one is finite."""


def _relative(a: Floats, b: Floats) -> Floats:
    with np.errstate(all="ignore"):
        gaps = np.nan_to_num(np.abs(a - b) / np.maximum(np.abs(a), np.abs(b)), nan=1.0)
    return np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, gaps)


def common_steps(a: StoredRun, b: StoredRun) -> int:
    """How many steps both runs have."""
    return len(np.intersect1d(a.window(tables=False).steps, b.window(tables=False).steps))


def run_gaps(a: StoredRun, b: StoredRun, tolerance: float) -> list[Gap]:
    """The earliest first."""
    gaps = []
    for stat in ("lr", "loss", "grad_norm", "weight_norm"):
        left, right = a.series(stat), b.series(stat)
        steps, i, j = np.intersect1d(left.steps, right.steps, return_indices=True)
        x, y = left.values[i], right.values[j]
        apart = _relative(x, y)
        for row in np.flatnonzero(apart > tolerance)[:1]:
            gaps.append(Gap(int(steps[row]), None, stat, x[row], y[row], apart[row]))
    return sorted(gaps, key=lambda gap: gap.step)


def module_gaps(a: StoredRun, b: StoredRun, tolerance: float) -> list[Gap]:
    """At the first step, among those that both runs sampled, where any module differs."""
    gaps: dict[str, Gap] = {}
    for stat in ("grad_norm", "weight_norm", "update_ratio"):
        left, right = a.table(stat), b.table(stat)
        steps, i, j = np.intersect1d(left.steps, right.steps, return_indices=True)
        names, m, n = np.intersect1d(left.modules, right.modules, return_indices=True)
        # A module that has a value in one run alone counts as zero in the other.
        x = np.where(left.observed, left.values, 0.0)[np.ix_(i, m)]
        y = np.where(right.observed, right.values, 0.0)[np.ix_(j, n)]
        apart = _relative(x, y)
        for row in np.flatnonzero((apart > tolerance).any(axis=1))[:1]:
            for column in np.flatnonzero(apart[row] > tolerance):
                name = str(names[column])
                gap = Gap(
                    int(steps[row]), name, stat, x[row, column], y[row, column], apart[row, column]
                )
                gaps[name] = min(gaps.get(name, gap), gap, key=lambda g: (g.step, -g.difference))
    first = min((gap.step for gap in gaps.values()), default=None)
    return sorted(
        (gap for gap in gaps.values() if gap.step == first), key=lambda gap: -gap.difference
    )
