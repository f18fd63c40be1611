"""The numbers behind a page's charts, within a budget that keeps the page small enough to send."""

from __future__ import annotations

import base64
import gzip
import json
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from pulsegrad._util.text import plain
from pulsegrad.records import ROOT, Finding, Severity
from pulsegrad.report.blocks import NORMS
from pulsegrad.stats import MODULE_PULSE, MODULE_SAMPLE
from pulsegrad.store.reader import StoredRun
from pulsegrad.window import Floats, Series

LOSS_POINTS = 200_000
"""Up to this many steps, zooming into the loss shows every one."""
OTHER_POINTS = 100_000
"""Shared by a page's other curves."""
_FEWEST_POINTS = 2000
_STRETCHES = 250
_MODULE_VALUES = 300_000
_FEWEST_COLUMNS, _MOST_COLUMNS = 24, 400
_UNCHARTED = {"act_range_used", "calls", "dead_examples", "update_rms"}
"""They qualify or repeat another statistic."""


def _text(values: Floats, digits: int) -> list[str]:
    """JavaScript reads "nan" and "inf" alike as NaN, which the charts mark."""
    return list(map(f"{{:.{digits}g}}".format, values.tolist()))


def thinned(series: Series, most: int) -> Series:
    """Evenly spaced points, which keep the mean, and each stretch's extremes, which keep spikes."""
    most = max(most, _FEWEST_POINTS)
    if len(series) <= most:
        return series
    values = np.nan_to_num(series.values, nan=np.inf)
    keep = set(np.linspace(0, len(values) - 1, most - 2 * _STRETCHES).astype(int).tolist())
    for start, end in pairwise(np.linspace(0, len(values), _STRETCHES + 1).astype(int).tolist()):
        keep |= {start + int(values[start:end].argmin()), start + int(values[start:end].argmax())}
    rows = sorted(keep)
    return Series(series.steps[rows], series.values[rows])


def curve(series: Series, most: int) -> dict[str, str]:
    """The gaps between its steps, and its values, as text that compresses well."""
    series = thinned(series, most)
    gaps = np.diff(series.steps, prepend=0).tolist()
    return {"gaps": ",".join(map(str, gaps)), "values": ",".join(_text(series.values, 4))}


def spread(steps: Sequence[int], most: int, marks: Iterable[int]) -> list[int]:
    """About ``most`` of the steps, evenly along the axis, with those on each side of a mark."""
    if len(steps) <= most:
        return list(steps)
    near = np.searchsorted(steps, list(marks)[: most // 6])
    even = np.searchsorted(steps, np.linspace(steps[0], steps[-1], most - 2 * len(near)))
    places = np.clip(np.concatenate([even, near - 1, near]), 0, len(steps) - 1)
    return [steps[place] for place in np.unique(places)]


def module_tables(stored: StoredRun, findings: Sequence[Finding]) -> dict[str, dict[str, Any]]:
    """Each per-module statistic, with a row of text for each module. A gap is an empty cell."""
    meanings = MODULE_SAMPLE | MODULE_PULSE | {"grad_norm": "L2 norm of the gradients."}
    stats = [stat for stat in stored.module_stats() if stat not in _UNCHARTED]
    order = [*MODULE_PULSE, *MODULE_SAMPLE, *stats]
    steps = {stat: stored.module_steps(stat) for stat in sorted(stats, key=order.index)}
    width = sum(
        len(stored.table(stat, steps=[*own[:1], *own[-1:]]).modules) for stat, own in steps.items()
    )
    columns = min(max(_MODULE_VALUES // max(1, width), _FEWEST_COLUMNS), _MOST_COLUMNS)

    tables = {}
    for stat, own in steps.items():
        table = stored.table(stat, steps=spread(own, columns, (f.step for f in findings)))
        if not len(table):
            continue
        rows = {}
        for name, values, seen in zip(table.modules, table.values.T, table.observed.T, strict=True):
            cells = zip(_text(values, 3), seen.tolist(), strict=True)
            rows[plain(name)] = ",".join(cell if observed else "" for cell, observed in cells)
        tables[plain(stat)] = {
            "steps": table.steps.tolist(),
            "of": len(own),
            "rows": list(rows.items()),
            "meaning": meanings.get(stat, "").replace("`", ""),
            "norm": stat in NORMS,
            "share": stat.endswith("_frac") or stat == "eval_mode",
        }
    return tables


def module_list(stored: StoredRun, findings: Sequence[Finding]) -> list[dict[str, Any]]:
    """The modules in order, each with the places in ``findings`` of those that concern it."""
    weights = stored.table("weight_norm", rows=1)
    _, columns = np.nonzero(weights.observed & ~np.isfinite(weights.values))
    ruined = [weights.modules[column] for column in columns]
    named: dict[str, list[int]] = {}
    for place, finding in enumerate(findings):
        names = finding.modules or [ROOT]
        for name in {*names, *ruined} if finding.kind == "non_finite" else names:
            named.setdefault(name, []).append(place)
    return [
        {
            "name": "" if module.name == ROOT else plain(module.name),
            "type": plain(module.type),
            "parameters": module.parameters,
            "trainable": module.trainable,
            "findings": named.get(module.name, []),
        }
        for module in stored.run.model.modules
    ]


def tone(finding: Finding) -> str:
    """The name of its colour."""
    is_over = finding.resolved and finding.severity is not Severity.INFO
    return "recovered" if is_over else finding.severity.value


def packed(data: dict[str, Any]) -> str:
    """As gzip in base64, which browsers unpack by themselves and which cannot end a script tag."""
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), compresslevel=5, mtime=0)).decode()
