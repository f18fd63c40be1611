"""A loss that never changes, whatever the batch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from pulsegrad.detectors.base import ConfiguredDetector, ended, setting
from pulsegrad.detectors.series import events
from pulsegrad.records import Finding, Kind
from pulsegrad.window import Window

_SAME = 3e-6
"""Of the loss. The same sum in another order may differ by this much."""
_SMALLEST = 1e-3
_LEAST_GRADIENT = 1e-6
_GRADIENTS_DIFFER = 1.02
_HALF_PRECISION_BITS = 11
_RATES_IF_EXACT, _RATES = 4e-6, 1e-4
"""The learning rates must add up to this, or a sound model may not have moved yet."""


def _is_coarse(loss: float) -> bool:
    """Whether half precision can hold it, in which small changes are rounded away."""
    return math.ldexp(math.frexp(loss)[0], _HALF_PRECISION_BITS).is_integer()


def _is_ln2(loss: float) -> bool:
    """Or a multiple of it, summed over micro-batches."""
    times = loss / math.log(2)
    return round(times) > 0 and abs(times / round(times) - 1) < (
        4e-3 if _is_coarse(loss) else 10 * _SAME
    )


@dataclass
class ConstantLoss(ConfiguredDetector):
    """A model that is compared with itself, or whose part in the loss is multiplied by zero."""

    steps: int = setting(12)
    """For how many updates in a row the loss must be the same."""

    needs = ("loss", "grad_norm")
    kinds = (
        Kind(
            "constant_loss",
            "The loss has the same value on every batch.",
            title="The loss never changes",
            signal="From the first step, 12 updates in a row have a loss that is the same to six "
            "digits, while the gradients differ. Or it is ln 2, with no gradient at all.",
            look_alikes="A loss of 0, as in on-policy GRPO, or a standard loss that is rounded "
            "to half precision.",
            remedy="Make the reference a frozen copy: copy.deepcopy(model).requires_grad_(False)"
            ".eval(). With peft, compute it with the adapter disabled.",
            symptoms=("dpo loss stays at 0.6931", "rewards and margins are always zero"),
            explains=(
                "loss_plateau",
                "dead_module",
                "dead_adapter",
                "grad_vanishing",
                "adam_epsilon",
            ),
        ),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._first: tuple[int, float] | None = None
        self._norms: list[float] = []
        self._zero_steps = 0
        self._rate = math.inf
        self._rates = 0.0
        self._is_exact = True
        """Whether every loss so far is the same to the last bit."""
        self._reported = self._moved = False
        self._is_supervised = True

    def observe(self, window: Window) -> Iterator[Finding]:
        for event in events(window, "objective"):
            self._is_supervised = bool(event.data.get("supervised"))
        for step in () if self._moved else window:
            loss, norm = step.values.get("loss"), step.values.get("grad_norm", 0.0)
            if loss is None:
                continue
            since, level = self._first = self._first or (step.number, loss)
            if not abs(loss - level) <= _SAME * abs(level):
                self._moved = True
                if self._reported:
                    yield ended(self.name, step.number)
                return
            is_zero = step.values.get("grad_norm", math.inf) <= _LEAST_GRADIENT
            self._zero_steps = self._zero_steps + 1 if is_zero else 0
            if not self._reported and self._zero_steps >= self.steps and _is_ln2(level):
                self._reported = True
                yield self._without_gradient(since, step.number, level)
            rate, earlier_rate = step.values.get("lr", 1.0), self._rate
            self._rate, self._rates = rate, self._rates + rate
            self._is_exact &= loss == level
            # A classifier whose head starts at zero stands still early in a long warm-up.
            is_warming = self._is_supervised and rate > earlier_rate
            if not (self._reported or is_warming) and norm > _LEAST_GRADIENT and rate > 0:
                self._norms = [*self._norms, norm][-2 * self.steps :]
                if self._is_stuck(level):
                    self._reported = True
                    yield self._finding(since, step.number, level)

    def _is_stuck(self, level: float) -> bool:
        if len(self._norms) < self.steps or abs(level) < _SMALLEST:
            return False
        if self._rates < (_RATES_IF_EXACT if self._is_exact else _RATES):
            return False
        if _is_coarse(level):
            # A classifier's loss stays put while it warms up. A loss over itself is 1 by design.
            may_be_meant = self._is_supervised or level < 0 or level == 1
            if may_be_meant or len(self._norms) < 2 * self.steps:
                return False
        return max(self._norms) > _GRADIENTS_DIFFER * min(self._norms)

    def _without_gradient(self, since: int, step: int, level: float) -> Finding:
        return replace(
            self._finding(since, step, level),
            message=f"The loss is {level:.4f} on every batch, and every gradient is zero, but for "
            "rounding. "
            "That is ln 2, so the score that goes into the loss is always 0.",
            advice="Look for a factor of zero, such as DPO's beta, or for pairs whose chosen and "
            "rejected texts are the same after truncation.",
        )

    def _finding(self, since: int, step: int, level: float) -> Finding:
        message = f"The loss is {level:.4f} on every batch, though its gradients differ. "
        if _is_ln2(level):
            message += (
                "That is ln 2 for each pass, as when a preference model is its own reference."
            )
        else:
            message += "The model may be compared with itself."
        evidence = {"loss": level}
        return Finding(
            self.name, "warning", since, message, last_step=step, evidence=evidence, stat="loss"
        )
