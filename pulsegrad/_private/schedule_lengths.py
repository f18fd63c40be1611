"""Reads how long one of torch's schedulers is meant to last, without stepping it."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch.optim.lr_scheduler import LRScheduler

from pulsegrad._private.formulas import is_formula
from pulsegrad._private.schedulers import parts_of

_FURTHEST = 10**8
_STRIDE = 1.2
_MOST_SECONDS = 0.02
"""Of CPU time. A lambda that loops up to its count would take longer."""
_FLOOR = 0.2
"""A decay ends under this share of its peak."""


class Lengths(NamedTuple):
    """The counts at which a schedule's parts end. 0 for one that it lacks, or that is not known."""

    warm_up: int = 0
    whole: int = 0


def _first_count(holds: Callable[[int], bool], start: int) -> int | None:
    """The first count from ``start`` on at which something holds, that then holds for a while."""
    before, count = start - 1, start
    while not holds(count):
        if count > _FURTHEST:
            return None
        before, count = count, int(count * _STRIDE) + 1
    while count - before > 1:
        middle = (before + count) // 2
        before, count = (before, middle) if holds(middle) else (middle, count)
    return count


def _of_formula(formula: Callable[[int], float]) -> Lengths:
    deadline = time.thread_time() + _MOST_SECONDS

    def factor(count: int) -> float:
        if time.thread_time() > deadline:
            raise TimeoutError
        try:
            return max(0.0, float(formula(count)))
        except (AssertionError, LookupError, TypeError, ValueError):  # It is past its end.
            return 0.0

    top = _first_count(lambda count: factor(count + 1) <= factor(count), 1)
    if top is None:
        return Lengths()
    warm_up, peak = top if top > 1 else 0, factor(top)
    low = _first_count(lambda count: factor(count) <= _FLOOR * peak, top)
    if not peak or low is None:
        return Lengths(warm_up)
    end = _first_count(lambda count: factor(count + 1) >= factor(count), low)
    is_smooth = end is not None and end > low
    return Lengths(warm_up, end if end and is_smooth else 0)


def _of_sequence(scheduler: Any) -> Lengths:
    parts, milestones = parts_of(scheduler), vars(scheduler).get("_milestones")
    if not parts or not milestones:
        return Lengths()
    first, last = lengths_of(parts[0]), lengths_of(parts[-1])
    return Lengths(min(first.warm_up, milestones[0]), last.whole and milestones[-1] + last.whole)


def lengths_of(scheduler: Any) -> Lengths:
    """A lambda is asked only if it is seen to be a formula over plain values."""
    is_torchs = type(scheduler).__module__ == LRScheduler.__module__
    kind = type(scheduler).__name__ if is_torchs else ""
    try:
        if kind == "OneCycleLR":
            warm_up = scheduler._schedule_phases[0]["end_step"]
            return Lengths(int(warm_up) + 1, int(scheduler.total_steps))
        if kind == "CosineAnnealingLR":
            return Lengths(whole=int(scheduler.T_max))
        if kind == "LinearLR" and scheduler.start_factor < scheduler.end_factor:
            return Lengths(warm_up=int(scheduler.total_iters))
        if kind in ("LinearLR", "PolynomialLR"):
            return Lengths(whole=int(scheduler.total_iters))
        if kind == "SequentialLR":
            return _of_sequence(scheduler)
        if kind == "LambdaLR" and is_formula(scheduler.lr_lambdas[0]):
            with np.errstate(all="ignore"):
                return _of_formula(scheduler.lr_lambdas[0])
    except Exception:  # The formula is slow or refuses, or a length is no finite number.
        return Lengths()
    return Lengths()
