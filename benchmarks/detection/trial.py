"""Runs one case under ``pug.init()`` with default settings, and judges what was found."""

import os
import tempfile
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import pulsegrad as pug
from benchmarks import standin
from benchmarks.detection import faulty, healthy, tasks, unstable  # noqa: F401 (the cases)
from benchmarks.detection.case import CASES
from benchmarks.reports.kit.device import using
from pulsegrad import testing
from pulsegrad.capture.step.sample_schedule import Schedule
from pulsegrad.detectors import pulsegrad_detectors
from pulsegrad.detectors.incidents import incidents_in
from pulsegrad.store.listing import list_runs
from pulsegrad.testing.runs import cut

SAMPLING = {"timed": None, "sparse": 1e6, "dense": 0.0}
"""What a sample is taken to cost, in seconds. The extremes stand for any machine and any model."""


@dataclass
class Result:
    name: str
    seed: int
    passed: bool
    headlines: int
    findings: list[str] = field(default_factory=list)
    delay: int | None = None
    lead: int | None = None
    """Steps by which the first warning came before the loss showed it, or before the run ended."""
    loss_showed: bool = False


def _priced(cost):
    if cost is None:
        return nullcontext()
    sampled = Schedule.sampled
    return mock.patch.object(Schedule, "sampled", lambda self, count, _: sampled(self, count, cost))


def record(name, seed, width, sampling="timed", device="cpu"):
    """Train, and return the sink that saw it and every run's findings."""
    if not CASES[name].runs_on(device):
        raise ValueError(f"{name} runs only on the CPU, not on {device}.")
    if device == "standin":
        standin.load()
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    tasks.SIZE["width"] = width
    sink = testing.MemorySink()
    with tempfile.TemporaryDirectory() as store, mock.patch.dict(os.environ, PULSEGRAD_DIR=store):
        with warnings.catch_warnings(), pug.init(sinks=[sink], console=False, strict=True):
            warnings.simplefilter("ignore")
            with _priced(SAMPLING[sampling]), using(device, compiled=False):
                CASES[name].run()
        entries = list_runs(Path(store))
        windows = [sink.window(key) for key in sink.runs] or [pug.load().window()]
        return windows, [finding for entry in entries for finding in entry.findings]


def _has_origin(case, windows):
    """A NaN counts only if its first step was traced to the right place."""
    if case.origin is None:
        return True
    told = [item for window in windows for item in incidents_in(window)]
    first = min((i for i in told if i.kind == "non_finite"), key=lambda i: i.step, default=None)
    return first is not None and f"{first.where} {first.operation} ".startswith(f"{case.origin} ")


def _named(case, finding):
    if finding.kind != case.kind or (finding.severity == "info") != (
        case.kind == "throughput_drop"
    ):
        return False
    if case.module is None or finding.module is None:
        return case.module == finding.module
    return any(fnmatchcase(finding.module, glob) for glob in case.module.split("|"))


def _first_seen(window, kinds):
    """The step at which one of these detectors speaks, given one step at a time."""
    detectors = [cls() for cls in pulsegrad_detectors() if cls.name in kinds]
    with np.errstate(all="ignore"):
        for piece in cut(window, 1):
            if any(not f.resolved for detector in detectors for f in list(detector.observe(piece))):
                return int(piece.steps[-1])
    return None


def _loss_shows(window):
    """When the median of 20 steps is not finite, or a quarter above its best so far."""
    loss = window.series("loss")
    medians = np.median(np.lib.stride_tricks.sliding_window_view(loss.values, 20), axis=1)
    worse = ~(
        medians
        <= np.fmin.accumulate(medians)
        + 0.25 * np.maximum(np.fmin.accumulate(medians), 0.1 * medians[0])
    )
    return int(loss.steps[19:][worse][0]) if worse.any() else None


def trial(name, seed, width, sampling="timed", device="cpu", timing=True):
    """``timing`` replays the run one step at a time, to find the delay and the lead."""
    case = CASES[name]
    windows, findings = record(name, seed, width, sampling, device)
    serious = [finding for finding in findings if finding.severity != "info"]
    is_named = any(_named(case, finding) for finding in findings)
    result = Result(
        name,
        seed,
        passed=is_named and _has_origin(case, windows) if case.kind else not serious,
        headlines=sum(finding.caused_by is None for finding in serious),
        findings=[
            f"{f.severity} {f.kind} @{f.step} {f.module}"
            + (f" < {f.caused_by}" if f.caused_by else f": {f.message}")
            for f in findings
        ],
    )
    if not timing:
        return result
    if case.kind and result.passed:
        seen = [step for window in windows if (step := _first_seen(window, {case.kind}))]
        result.delay = min(seen) - case.onset if seen else None
    if case.gradual and (warned := _first_seen(windows[0], {finding.kind for finding in serious})):
        shown = _loss_shows(windows[0])
        result.lead, result.loss_showed = (
            (shown or int(windows[0].steps[-1])) - warned,
            shown is not None,
        )
    return result
