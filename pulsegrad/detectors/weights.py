"""How fast the weights move, and where they go."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any

from pulsegrad.detectors.tools import LAYERS, Changes, Paced, Sampled, layers, others
from pulsegrad.records import Finding, Kind, ModelInfo
from pulsegrad.text import number
from pulsegrad.window import Step, Window

_BIG_ENOUGH = 256
"""A handful of parameters may rightly move by their own size in one step."""
_OUT_OF_CONTROL = (
    *(
        "grad_explosion",
        "loss_spike",
        "loss_divergence",
        "loss_plateau",
        "dead_units",
        "saturation",
    ),
    *("activation_growth", "activation_collapse", "attention_logit_growth", "stale_second_moment"),
    *("dead_module", "clipping"),
)


@dataclass
class UpdateRatio(Paced):
    """The real change of the weights, whatever the optimizer."""

    high: float = 0.3
    low: float = 5e-7
    samples, steps = 3, 2
    needs = ("update_ratio", "update_rms")
    kinds = (
        Kind(
            "update_ratio",
            "Updates are far too large or too small for the weights, overall or in one layer.",
            signal="Update over weights above `high` (a third of that after 20 steps), or under "
            "`low` "
            "at the full learning rate with no progress; or one layer 300 times apart from its "
            "peers.",
            look_alikes="Warm-up, decay, zero-initialised layers, and a head at 100 times the "
            "backbone's rate.",
            remedy="Change the learning rate so that a step moves the weights by about a "
            "thousandth.",
            symptoms=(
                "learning rate too high or too low",
                "weights barely move",
                "updates too large",
            ),
            explains=(*_OUT_OF_CONTROL, "weight_drift"),
        ),
    )

    def __post_init__(self) -> None:
        self._first: int | None = None
        self._from_zero = False

    def judge(self, step: Step, model: ModelInfo) -> Mapping[str, bool]:
        ratio = step.values.get("update_ratio")
        if self._first is None:
            self._first, self._from_zero = step.number, ratio is None and not step.skipped
        if ratio is None or not math.isfinite(ratio):
            return {}
        age, progress = step.number - self._first, self.course.at(step.number)
        verdicts = self._against_peers(step, model, progress.full_rate and age >= 10)
        if (
            sum(info.trainable for info in model.modules) >= _BIG_ENOUGH
            and "LBFGS" not in model.optimizers
        ):
            large = ratio > (self.high if age < 20 else self.high / 3) and not (
                self._from_zero and age < 50
            )
            stuck = (
                age >= 30
                and progress.full_rate
                and progress.loss_left > 0.9
                and bool(step.grad_norm)
            )
            verdicts[""] = (large and not any(verdicts.values())) or (stuck and ratio < self.low)
        return verdicts

    def _against_peers(self, step: Step, model: ModelInfo, settled: bool) -> dict[str, bool]:
        sizes, ratios, grads = (
            step.modules(s) for s in ("update_rms", "update_ratio", "grad_norm")
        )
        names = [
            n
            for n in layers(model)
            if n in ratios and grads.get(n) and model.by_name[n].trainable >= 32
        ]
        if len(names) < 2:
            return {}
        moves, pulls = sorted(sizes[name] for name in names), median(grads[name] for name in names)
        lower, upper = moves[(len(moves) - 1) // 2], moves[len(moves) // 2]
        verdicts = {}
        for name in names:
            # A small or large gradient moves a layer less or more, and that is no fault of its rate.
            pull = grads[name] / pulls
            fast = (
                sizes[name] > (30 if ratios[name] > self.high else 300) * lower * max(1, pull) > 0
            )
            slow = (
                settled
                and 0 < sizes[name] < upper * min(1, pull) / 1000
                and ratios[name] < 20 * self.low
            )
            verdicts[name] = (fast and ratios[name] > self.high / 30) or slow
        return verdicts

    def describe(self, step: Step, model: ModelInfo, names: list[str]) -> dict[str, Any]:
        ratio, place = step.values["update_ratio"], "the weights"
        peers = ""
        if names:
            ratios = step.modules("update_ratio")
            ratio, place = ratios[names[0]], f"`{names[0]}`{others(names)}"
            rest = [value for name, value in ratios.items() if name not in names]
            peers = f", against {number(median(rest))} in other layers" if rest else ""
        whose = "this layer's learning rate" if names else "the learning rate"
        return {
            "message": f"One step changes {place} by {number(ratio)} of their size{peers}.",
            "advice": f"{'Lower' if ratio > 1e-3 else 'Raise'} {whose}: about 0.001 per step is "
            "usual.",
            "evidence": {"update_ratio": ratio, "lr": step.lr or 0.0},
            "stat": "update_ratio",
        }


@dataclass
class WeightDrift(Paced):
    """Each module's weight norm, against where it began."""

    factor: float = 10.0
    samples, steps = 1, 0
    needs = ("weight_norm",)
    kinds = (
        Kind(
            "weight_drift",
            "A module's weights have run away, or collapsed towards zero.",
            signal="The norm is `factor` times its first value, with elements of size 2 or more. "
            "Or it "
            "is under 1/`factor` of it with little progress, or under a hundredth.",
            look_alikes="Zero-initialised layers grow, and a last layer grows to reach large "
            "targets.",
            remedy="Check the weight decay's size and sign, the learning rate, and code that "
            "rescales weights.",
            symptoms=(
                "weights grow without bound",
                "weights shrink to zero",
                "weight decay too strong",
            ),
            explains=(*_OUT_OF_CONTROL, "grad_vanishing", "adam_epsilon"),
        ),
    )

    def __post_init__(self) -> None:
        self._first: dict[str, float] = {}

    def judge(self, step: Step, model: ModelInfo) -> Mapping[str, bool]:
        verdicts, last = {}, layers(model)[-1:]
        learns = self.course.at(step.number).loss_left < 0.5
        for name, norm in step.modules("weight_norm").items():
            first, info = self._first.setdefault(name, norm), model.by_name.get(name)
            if info is None or info.trainable < 16 or not math.isfinite(norm):
                continue
            grown = norm > self.factor * first and norm > 2 * math.sqrt(info.trainable)
            shrunk = info.role in LAYERS and norm < first / (100 if learns else self.factor)
            verdicts[name] = shrunk or (
                grown and not (learns and name in last and norm < 1000 * first)
            )
        return verdicts

    def describe(self, step: Step, model: ModelInfo, names: list[str]) -> dict[str, Any]:
        norms = step.modules("weight_norm")
        worst = max(
            names, key=lambda n: abs(math.log((norms[n] + 1e-300) / (self._first[n] + 1e-300)))
        )
        first, now = self._first[worst], norms[worst]
        return {
            "module": worst,
            "message": f"The weight norm {'grew' if now > first else 'fell'} from {number(first)} "
            "to "
            f"{number(now)} in `{worst}`{others(names)}.",
            "evidence": {"weight_norm": now, "first": first},
            "stat": "weight_norm",
        }


@dataclass
class StaleSecondMoment(Sampled):
    """The root mean square of g / sqrt(v), from Wortsman et al. 2023, arXiv:2304.13013."""

    rms: float = 8.0
    samples, steps = 3, 0
    needs = ("adam_rms",)
    kinds = (
        Kind(
            "stale_second_moment",
            "Gradients have outgrown Adam's estimate of their size, so its steps are too large.",
            signal="sqrt(mean(g^2 / v)) above `rms`, or above half of what beta2 allows, in 3 "
            "samples running, with updates larger than the learning rate.",
            look_alikes="One odd batch, and rare rows of an embedding.",
            remedy="Lower beta2 to 0.95, clip gradients, or warm the learning rate up again after "
            "a change of data.",
            symptoms=(
                "loss spikes with Adam",
                "beta2 second moment",
                "sudden instability late in training",
            ),
            explains=("loss_spike",),
        ),
    )

    def __post_init__(self) -> None:
        self._optimizer = Changes("optimizer_started")

    def observe(self, window: Window) -> Iterator[Finding]:
        self._optimizer.feed(window)
        return super().observe(window)

    def judge(self, step: Step, model: ModelInfo) -> Mapping[str, bool]:
        self._optimizer.passed(step.number)
        most = 1 / math.sqrt(max(1 - self._optimizer.get("beta2", 0.999), 1e-9))
        limit, moves = max(2.3, min(self.rms, most / 2)), step.modules("update_rms")
        hasty = min(1.0, most / 15) * (step.lr or 0.0)
        return {
            name: value > limit and moves.get(name, math.inf) > hasty
            for name, value in step.modules("adam_rms").items()
            if name not in model.by_name or model.by_name[name].role != "embedding"
        }

    def describe(self, step: Step, model: ModelInfo, names: list[str]) -> dict[str, Any]:
        values = step.modules("adam_rms")
        worst = max(names, key=values.__getitem__)
        return {
            "module": worst,
            "message": f"Gradients are {number(values[worst])} times what Adam expects in "
            f"`{worst}`{others(names)}.",
            "evidence": {"adam_rms": values[worst]},
            "stat": "adam_rms",
        }
