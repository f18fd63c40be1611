"""Chooses which series and points a tracker gets, and gives them names that all trackers take."""

from __future__ import annotations

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from pulsegrad import stats
from pulsegrad.globs import matches
from pulsegrad.records import Finding, ModelInfo
from pulsegrad.report.blocks import blocks_of, roll_up
from pulsegrad.window import Bools, Histogram, Window

_RUN_STATS = {
    "loss",
    "lr",
    "grad_norm",
    "step_time",
    "loss_scale",
    "clip_coef",
    "weight_norm",
    "update_ratio",
}
_MODULE_STATS = ("grad_norm", "update_ratio", "dead_frac", "act_max", "attn_logit_max")
_MOST_BLOCKS, _MOST_NAMED, _MOST_EXTRA = 24, 24, 3
_SLOW_STEP = 1.0


@dataclass
class Row:
    """The points of one step."""

    step: int
    time: float | None
    values: dict[str, float] = field(default_factory=dict)
    histograms: dict[str, Histogram] = field(default_factory=dict)


class Names:
    """Names of letters, digits and ``_.-``. One that had to change gets a checksum, so none collide."""

    def __init__(self) -> None:
        self._given: dict[str, str] = {}
        self._taken: set[str] = set()

    def __call__(self, name: str) -> str:
        if name not in self._given:
            safe = re.sub(r"[^A-Za-z0-9_.-]|^\.|\.$", "_", name)[-100:]
            if safe != name or safe.lower() in self._taken:  # W&B ignores case.
                safe += f"-{zlib.crc32(name.encode(errors='replace')):08x}"
            self._taken.add(safe.lower())
            self._given[name] = safe
        return self._given[name]


class Charts:
    """Keys are ``<prefix>/<stat>`` for the run, and ``<prefix>_<stat>/<module>`` for its parts."""

    def __init__(self, prefix: str, globs: Sequence[str], every: int | None) -> None:
        self.prefix = prefix
        self._globs, self._every = globs, every
        self._stat, self._module = Names(), Names()
        self._named: dict[str, set[str]] = {}
        self._extra: list[str] = []
        self._model: ModelInfo | None = None
        self._blocks: dict[str, str] = {}
        self._chosen: set[str] = set()

    def follow(self, finding: Finding, model: ModelInfo) -> None:
        """From now on, also chart the modules that a finding names."""
        factors = [
            info.name for info in model.modules if info.adapter and info.adapter == finding.module
        ]
        for name in (*finding.modules[:3], *factors):
            if name in self._named or len(self._named) < _MOST_NAMED:
                self._named.setdefault(name, set()).update(
                    ("grad_norm", finding.stat or "grad_norm")
                )

    def _due(self, window: Window) -> Bools:
        """Each of the first 100 steps, then every 10th, then every 100th; and all sampled or slow ones."""
        steps, times = window.steps, window.series("step_time")
        stride = self._every or np.where(steps <= 100, 1, np.where(steps <= 10_000, 10, 100))
        due: Bools = (steps % stride == 0) | window.sampled
        return due if self._every else due | np.isin(steps, times.steps[times.values > _SLOW_STEP])

    def rows(self, window: Window) -> list[Row]:
        """In step order."""
        due = self._due(window)
        times = dict(zip(window.steps[due].tolist(), window.times[due].tolist(), strict=True))
        rows: dict[int, Row] = {}

        def row(step: int) -> Row:
            return rows.get(step) or rows.setdefault(step, Row(step, times.get(step)))

        for stat, series in window.run_stats.items():
            own = stat not in stats.BUILT_IN and not stat.startswith("lr_group_")
            if own or stat in _RUN_STATS:
                key = f"{self.prefix}/{self._stat(stat)}"
                for step, value in zip(series.steps.tolist(), series.values.tolist(), strict=True):
                    if own or step in times:
                        row(step).values[key] = value
        for step, key, value in self._per_module(window):
            row(step).values[key] = value
        for item in window.histograms:
            row(item.step).histograms[f"{self.prefix}_histograms/{self._stat(item.stat)}"] = item
        return [rows[step] for step in sorted(rows)]

    def _per_module(self, window: Window) -> list[tuple[int, str, float]]:
        if len(window) and not window.sampled.any():
            return []
        if window.model is not self._model:
            self._model, self._blocks = window.model, blocks_of(window.model, _MOST_BLOCKS)
            self._chosen = {
                info.name for info in window.model.modules if matches(info.name, self._globs)
            }
        points = []
        for stat, table in window.module_stats.items():
            if stat == "grad_norm":
                table = table.rows(np.isin(table.steps, window.steps[window.sampled]))
            if (
                stat not in stats.BUILT_IN
                and stat not in self._extra
                and len(self._extra) < _MOST_EXTRA
            ):
                self._extra.append(stat)
            usual = stat in _MODULE_STATS or stat in self._extra
            single = {name for name, wanted in self._named.items() if stat in wanted}
            single |= (
                self._chosen
                if usual or stat == "weight_norm" or stat not in stats.BUILT_IN
                else set()
            )
            blocks = self._blocks if usual else {}
            apart = {name: name for name in single - set(blocks.values())}
            for part in (roll_up(stat, table, groups) for groups in (blocks, apart) if groups):
                keys = [f"{self.prefix}_{self._stat(stat)}/{self._module(n)}" for n in part.modules]
                cells = zip(
                    *np.nonzero(part.observed), part.values[part.observed].tolist(), strict=True
                )
                points += [(int(part.steps[r]), keys[c], value) for r, c, value in cells]
        return points
