"""Updates that are far too large or too small for the weights."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import median, median_high, median_low
from typing import Any

from pulsegrad._util.text import number
from pulsegrad.detectors.base import Verdict, setting
from pulsegrad.detectors.context import ContextDetector, Progress
from pulsegrad.detectors.modules import label, layers, others
from pulsegrad.records import Kind, ModelInfo
from pulsegrad.window import Step

OUT_OF_CONTROL = (
    *("grad_explosion", "loss_spike", "loss_divergence", "loss_plateau", "dead_units"),
    *("saturation", "activation_growth", "activation_collapse", "stale_second_moment"),
    *("dead_module", "clipping", "second_moment_swamped"),
)
"""The kinds that follow when weights move too far."""

_FEWEST_PARAMETERS = 256
"""A handful of parameters may rightly move by their own size in one step."""
_HEALTHY_RATIO = 1e-3
"""The usual aim. A ratio that is reported is too large if it is above this, and else too small."""

# Updates that are too large.
_FIRST_STEPS = 20
"""Adam's first steps are its largest, and the weights are at their smallest."""
_STRICTER_LATER = 3
"""After them, ``high`` is divided by this."""
_FROM_ZERO_STEPS = 50
"""Weights that begin at zero need this long to grow, and until then any update is large."""
_LOSS_ROSE = 1.25
"""Large steps do harm if the loss has been this far above the first,"""
_LOSS_STUCK = 0.8
"""or if it is still above this share of the first."""
_LINEAR_LOSS_ROSE = 2
"""Without a hidden layer the first weights' size means nothing, so only such a rise counts."""
_THROWN_LOSS = 3
"""Large first steps have thrown the model off if the mean loss is this many times both chance
and the first loss."""
_THROWN_STEPS = (10, 50)
"""That is judged between these steps: a healthy overshoot is over by the first of them."""
_GRADIENT_FALL = 1000
"""Large first steps have knocked a classifier out if the gradient of its first half has fallen by this
factor from its early peak, while its loss is near chance."""
_KNOCKED_OUT_STEPS = (30, 60)
"""That is reported from the first of these steps on, if it began by the second."""
_RATE_CUT = 3
"""Large updates swell the weights until the ratio looks normal. So the finding ends only once the
learning rate has fallen by this factor."""

# Updates that are too small.
_FINE_TUNE_LOSS = 0.7
"""A loss under this share of chance belongs to a model that was trained before."""
_FINE_TUNE_ROOM = 10
"""Such a model is rightly tuned with smaller steps, so ``low`` is divided by this."""
_PATIENCE_STEPS = 30
"""Tiny updates get this long to show progress."""
_NO_PROGRESS = 0.9
"""With this share of the first loss left, there has been none."""
_RATE_THAT_MOVES = 1e-6
"""At this learning rate or more, an update that changes no weight at all was not applied."""

# One layer against the others.
_SMALLEST_LAYER = 32
"""A layer with fewer parameters moves too erratically to compare."""
_FASTER_THAN_PEERS = 300
"""A head is often given 100 times the backbone's rate on purpose."""
_FASTER_WHEN_HIGH = 30
"""This is enough when the layer's own ratio is above ``high``."""
_HARMLESS_BELOW_HIGH = 30
"""A layer whose ratio is this far under ``high`` is unharmed, however slow its peers are."""
_SLOWER_THAN_PEERS = 1000
"""Layer-wise decay of the rate stays well within this factor."""
_NEAR_LOW = 20
"""A slow layer still learns if its ratio is this many times ``low``."""
_SLOW_LAYER_STEPS = 10
"""Before this step, a layer may be slow because gradients are only beginning to reach it."""

_AIM = "until a step changes the weights by 0.1% to 1%."
_NOT_APPLIED = (
    "There are gradients and a learning rate, yet no weight moves, so another rate is unlikely to "
    "help. Check that optimizer.step() really updates these parameters, and that nothing restores "
    "them. If the step is compiled, try it uncompiled."
)
_NO_CLIPPING_SEEN = (
    " No clipping by norm was seen between backward() and step(). If you rely on it, call it there."
)


def _percent(share: float) -> str:
    return f"{number(100 * share)}%"


def _highest_rate(step: Step) -> float:
    """The highest of the parameter groups' learning rates."""
    rates = (v for stat, v in step.values.items() if stat == "lr" or stat.startswith("lr_group_"))
    return max(rates, default=0.0)


def _bad_or_maybe(is_sure: bool) -> Verdict:
    return Verdict.BAD if is_sure else Verdict.MAYBE


@dataclass
class UpdateRatio(ContextDetector):
    """Reports steps that change the weights far too much or too little.

    It reads the real change of the weights, so it works for any optimizer. The whole model is held
    to ``high`` and ``low``, and each layer is compared with the others.
    """

    high: float = setting(0.3)
    low: float = setting(5e-7)
    samples, steps = 3, 2
    reads_targets = True
    needs = ("update_ratio", "update_rms")
    kinds = (
        Kind(
            "update_ratio",
            "Updates are far too large or too small for the weights, overall or in one layer.",
            title="Updates are out of scale with the weights",
            signal="Update over weights above `high` (a third of that after 20 steps), or under "
            "`low` at the full learning rate with no progress; or one layer 300 times apart from "
            "its peers; or first steps above a third of `high` that leave the loss at 3 times both "
            "chance and its start, or a classifier at chance with its gradients gone. Large "
            "updates swell the weights until the ratio looks normal, so that "
            "finding resolves only once the learning rate is down to a third.",
            look_alikes="Warm-up, decay, zero-initialised layers, and a head at 100 times the "
            "backbone's rate. Large first steps that bring the loss straight down. A fine-tune that "
            "is far better than chance gets a tenth of `low`.",
            remedy="Change the learning rate so that a step moves the weights by about a "
            "thousandth.",
            symptoms=(
                "learning rate too high or too low",
                "weights barely move",
                "updates too large",
            ),
            explains=(*OUT_OF_CONTROL, "weight_drift", "attention_logit_growth", "grad_vanishing"),
        ),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._first: int | None = None
        self._from_zero = False
        self._chance = 0.0
        self._largest_early = 0.0, 0.0
        """The largest ratio of the first steps, and the learning rate that made it."""
        self._early_gradient, self._is_out = 0.0, False
        self._too_fast: dict[str, float] = {}
        """The learning rate at which each module was found to move too much."""

    def judge(self, step: Step, model: ModelInfo) -> Mapping[str, int]:
        ratio = step.values.get("update_ratio")
        self._chance = step.values.get("loss_at_chance", self._chance)
        if self._first is None:
            self._first = step.number
            self._from_zero = ratio is None and not step.skipped
        if ratio is None or not math.isfinite(ratio):
            return {}
        age, progress = step.number - self._first, self.course.at(step.number)
        rate = _highest_rate(step)
        verdicts = self._against_peers(step, model, progress.full_rate, age)
        parameters = sum(info.trainable for info in model.modules)
        if parameters >= _FEWEST_PARAMETERS and "LBFGS" not in model.optimizers:
            if age < _FIRST_STEPS and not self._from_zero:
                self._largest_early = max(self._largest_early, (ratio, rate))
            large = Verdict.FINE
            if not any(verdicts.values()):
                large = self._too_large(ratio, model, progress, age)
                large = large or self._thrown_off(progress, age)
            if knocked_out := self._knocked_out(step, model, progress, age):
                large = large if large > Verdict.FINE else knocked_out
            verdicts[""] = large or self._too_small(step, model, progress, age)
        return {
            name: bad
            for name, bad in verdicts.items()
            if bad or not rate > self._too_fast.get(name, math.inf) / _RATE_CUT
        }

    def _too_large(self, ratio: float, model: ModelInfo, progress: Progress, age: int) -> Verdict:
        limit = self.high if age < _FIRST_STEPS else self.high / _STRICTER_LATER
        if ratio <= limit or (self._from_zero and age < _FROM_ZERO_STEPS):
            return Verdict.FINE
        if len(layers(model)) < 2:
            return _bad_or_maybe(progress.highest > _LINEAR_LOSS_ROSE)
        return _bad_or_maybe(progress.highest > _LOSS_ROSE or progress.latest > _LOSS_STUCK)

    def _thrown_off(self, progress: Progress, age: int) -> Verdict:
        """The first few steps can swell the weights so much that no later ratio looks large."""
        earliest, latest = _THROWN_STEPS
        was_large = self._largest_early[0] > self.high / _STRICTER_LATER
        if was_large and age == 0:
            return Verdict.MAYBE  # The loss can show the harm only from the next step on.
        if not was_large or not self._chance or age > latest or not progress.highest > _LOSS_ROSE:
            return Verdict.FINE
        is_far_up = progress.loss > _THROWN_LOSS * max(self._chance, self.course.first)
        if age >= earliest and is_far_up and progress.latest > _LOSS_ROSE:
            return Verdict.SURE
        return Verdict.MAYBE if age < earliest or is_far_up else Verdict.FINE

    def _knocked_out(self, step: Step, model: ModelInfo, progress: Progress, age: int) -> Verdict:
        """The first few steps can also leave a model whose first layers no gradient reaches any more."""
        norms, (earliest, latest) = step.modules("grad_norm"), _KNOCKED_OUT_STEPS
        reached = [norms[name] for name in layers(model) if name in norms]
        if len(reached) < 2:
            return Verdict.FINE
        typical = median(reached[: len(reached) // 2])
        if age < _FIRST_STEPS:
            self._early_gradient = max(self._early_gradient, typical)
        is_at_chance = progress.loss > _FINE_TUNE_LOSS * self._chance > 0
        self._is_out = (
            self._largest_early[0] > self.high / _STRICTER_LATER
            and typical < self._early_gradient / _GRADIENT_FALL
            and is_at_chance
            and self.targets.at(step.number).classifies
            and (self._is_out or age <= latest)
        )
        if not self._is_out:
            return Verdict.FINE
        return Verdict.BAD if age >= earliest else Verdict.MAYBE

    def _too_small(self, step: Step, model: ModelInfo, progress: Progress, age: int) -> Verdict:
        is_fine_tune = progress.loss < _FINE_TUNE_LOSS * self._chance
        low = self.low / _FINE_TUNE_ROOM if is_fine_tune else self.low
        if step.values["update_ratio"] >= low or not step.grad_norm or progress.warming:
            return Verdict.FINE
        ratios = step.modules("update_ratio")  # A large embedding table hides the other layers.
        if median([ratios[name] for name in layers(model) if name in ratios] or [0.0]) >= low:
            return Verdict.FINE
        is_stuck = age >= _PATIENCE_STEPS and progress.loss_left > _NO_PROGRESS
        return _bad_or_maybe(is_stuck and progress.full_rate)

    def _against_peers(
        self, step: Step, model: ModelInfo, full_rate: bool, age: int
    ) -> dict[str, Verdict]:
        moves, ratios = step.modules("update_rms"), step.modules("update_ratio")
        grads = step.modules("grad_norm")
        names = [
            name
            for name in layers(model)
            if name in ratios and grads.get(name)
            if model.by_name[name].trainable >= _SMALLEST_LAYER
        ]
        if len(names) < 2:
            return {}
        slow_peer = median_low(moves[name] for name in names)
        fast_peer = median_high(moves[name] for name in names)
        usual_grad = median(grads[name] for name in names)
        verdicts = {}
        for name in names:
            move, ratio = moves[name], ratios[name]
            # A small or large gradient moves a layer less or more, and that is no fault of its rate.
            pull = grads[name] / usual_grad
            lead = _FASTER_WHEN_HIGH if ratio > self.high else _FASTER_THAN_PEERS
            is_fast = move > lead * slow_peer * max(1, pull) > 0
            is_slow = 0 < move < fast_peer * min(1, pull) / _SLOWER_THAN_PEERS
            if is_fast and ratio > self.high / _HARMLESS_BELOW_HIGH:
                verdicts[name] = Verdict.BAD
            elif is_slow and ratio < _NEAR_LOW * self.low:
                verdicts[name] = _bad_or_maybe(full_rate and age >= _SLOW_LAYER_STEPS)
            else:
                verdicts[name] = Verdict.FINE
        return verdicts

    def describe(self, step: Step, model: ModelInfo, names: list[str]) -> dict[str, Any]:
        if names:
            ratios = step.modules("update_ratio")
            ratio, rate = ratios[names[0]], _highest_rate(step)
            place = f"{label(names[0], model)}{others(names)}"
            message = f"One step changes the weights of {place} by {_percent(ratio)}"
            if rest := [value for name, value in ratios.items() if name not in names]:
                message += f", against {_percent(median(rest))} in other layers"
        else:
            ratio, rate, message = self._story_of_the_run(step)
        is_fast = ratio > _HEALTHY_RATIO
        if is_fast:
            self._too_fast |= dict.fromkeys(names or [""], rate)
        if ratio == 0 and rate >= _RATE_THAT_MOVES:
            title, advice = "Updates change nothing", _NOT_APPLIED
        else:
            title = f"Updates are far too {'large' if is_fast else 'small'}"
            advice = _rate_advice(step, model, is_fast, is_one_layer=bool(names))
        return {
            "title": title,
            "message": f"{message}.",
            "advice": advice,
            "evidence": {"update_ratio": ratio, "lr": step.lr or 0.0},
            "stat": "update_ratio",
        } | ({"step": self._first} if self._is_out and not names else {})

    def _story_of_the_run(self, step: Step) -> tuple[float, float, str]:
        """The ratio that is at fault, the learning rate that made it, and the words for both."""
        ratio = step.values["update_ratio"]
        age, progress = step.number - (self._first or 0), self.course.at(step.number)
        harm = "hardly any gradient has reached the first layers since" if self._is_out else ""
        if self._thrown_off(progress, age) is Verdict.SURE:
            first = number(self.course.first)
            harm = f"the loss went from {first} to about {number(progress.loss)}"
        if ratio <= self.high and harm:
            ratio, rate = self._largest_early
            story = f"first steps changed the weights by up to {_percent(ratio)} each, and {harm}"
            start = f"At a learning rate of {number(rate)}, the" if rate else "The"
            return ratio, rate, f"{start} {story}"
        start = f"At a learning rate of {number(step.lr)}, one" if step.lr else "One"
        return ratio, _highest_rate(step), f"{start} step changes the weights by {_percent(ratio)}"


def _rate_advice(step: Step, model: ModelInfo, is_fast: bool, is_one_layer: bool) -> str:
    has_own_rate = is_one_layer and "lr_group_1" in step.values
    whose = "this layer's learning rate" if has_own_rate else "the learning rate"
    advice = f"{'Lower' if is_fast else 'Raise'} {whose}, {_AIM}"
    if is_one_layer and not has_own_rate and not is_fast:
        advice = f"Give this layer a parameter group of its own, and raise its rate {_AIM}"
    # The size of an SGD step follows that of the gradient, so there clipping is the other cure.
    if is_fast and "SGD" in model.optimizers and "clip_coef" not in step.values:
        advice += _NO_CLIPPING_SEEN
    return advice
