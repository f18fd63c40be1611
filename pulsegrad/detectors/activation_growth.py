"""Activations and attention logits that grow until they do harm."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pulsegrad._util.text import number
from pulsegrad.detectors.base import ModuleDetector, Verdict, setting
from pulsegrad.detectors.context import ContextDetector
from pulsegrad.detectors.incidents import incidents_in
from pulsegrad.detectors.modules import label, others
from pulsegrad.records import ROOT, Finding, Kind, ModelInfo
from pulsegrad.window import Step, Window

_BLOWN = ("grad_explosion", "loss_spike", "loss_divergence", "loss_plateau", "clipping")

_BASELINE_SAMPLES = 2
"""A module's starting size is the larger of its first samples, since one batch may be quiet."""
_LARGE = 500
"""Outputs under this size do no harm, however much they have grown."""
_ON_THE_WAY = 5
"""Growth to within this factor of that size dates a finding that comes later."""
_GROWTH_WITH_DEPTH = 1e4
"""No sound initialisation makes a layer's outputs this many times those of the first layers."""
_SMALLEST_INPUT = 0.1
"""First layers count as at least this large, so that tiny embeddings do not inflate the growth."""
_RANGE_WORTH_TELLING = 0.01
"""Under this share of the dtype's range, overflow is too far off to mention."""
_GROWTH_WORTH_TELLING = 2
"""With less growth than this, the outputs were large from the start."""

_LOGITS_DIVERGE = 10
"""At this multiple of ``limit``, the runs of the cited study diverged."""
_LOGITS_STILL_GROW = 2
"""Logits over ``limit`` must have grown by this factor: a pretrained model's may be large but steady."""
_LOGITS_EARLY_SHARE = 0.2
"""Fast growth is reported at this share of ``limit``, to leave time to act."""
_LOGITS_FAST_GROWTH = 20
"""Growth by this factor is more than sharpening attention needs."""

_GROWS_WITH_DEPTH = (
    "Outputs grow with depth: initialise with smaller weights, or add normalisation."
)


class _Baseline:
    """Remembers how large each module's statistic was at the start."""

    def __init__(self) -> None:
        self.values: dict[str, float] = {}
        self._seen: dict[str, int] = {}

    def growth(self, name: str, value: float) -> float:
        """Take a sample, and return its size over the module's starting size."""
        self._seen[name] = self._seen.get(name, 0) + 1
        if self._seen[name] <= _BASELINE_SAMPLES or not self.values[name]:
            self.values[name] = max(self.values.get(name, 0.0), value)
        return value / self.values[name] if self.values[name] else 1.0


@dataclass
class ActivationGrowth(ContextDetector):
    """Reports layers whose largest output grows with time or depth, or is close to overflowing."""

    factor: float = setting(50.0, above=1)
    headroom: float = setting(0.4, at_most=1)
    samples, steps = 1, 0
    reads_targets = True
    needs = ("act_max", "act_range_used")
    kinds = (
        Kind(
            "activation_growth",
            "A layer's outputs keep growing, or are close to the largest number of their dtype.",
            title="Activations keep growing",
            signal="The largest output is `factor` times its first value and over 500; or it uses "
            "`headroom` of the dtype's range; or outputs grow 10,000-fold with depth.",
            look_alikes="Pretrained language models have huge but steady activations. Layers "
            "grow to reach large targets. A step whose spike is laid to its batch is left out.",
            remedy="Normalise or rescale this layer's output. In fp16, run it in bf16 or float32.",
            symptoms=(
                "activations explode grow",
                "fp16 overflow 65504",
                "huge hidden states outputs",
            ),
            explains=(
                *_BLOWN,
                *("loss_scale_collapse", "saturation", "activation_collapse", "dead_units"),
            ),
        ),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._baseline = _Baseline()
        self._bad_batches: set[int] = set()
        """The steps of the present window whose spike was laid to their data."""

    def observe(self, window: Window) -> Iterator[Finding]:
        self._bad_batches = {i.step for i in incidents_in(window) if i.blame in ("rows", "batch")}
        return super().observe(window)

    def judge(self, step: Step, model: ModelInfo) -> Mapping[str, int]:
        if step.number in self._bad_batches:
            return {}
        peaks, sizes = step.modules("act_max"), step.modules("act_std")
        range_used = step.modules("act_range_used")
        seen = [info for info in model.modules if math.isfinite(peaks.get(info.name, math.nan))]
        layers = [info.name for info in seen if info.parameters]
        if not layers:
            return {}
        input_size = max(*(sizes.get(name, 0.0) for name in layers[:2]), _SMALLEST_INPUT)
        last = layers[-1]
        large = max(_LARGE, peaks[last]) if self.stretched(step) else _LARGE
        verdicts: dict[str, int] = {}
        for info in seen:
            name, peak = info.name, peaks[info.name]
            if not info.parameters and (info.role or name == ROOT):
                continue  # These only repeat a layer's output. A block shows the residual stream.
            has_grown = self._baseline.growth(name, peak) > self.factor
            # The last layer, and whatever holds it, gives what the targets ask for.
            is_inner = name != last and not last.startswith(f"{name}.")
            with_time = is_inner and has_grown and peak > large
            with_depth = sizes.get(name, 0.0) > _GROWTH_WITH_DEPTH * input_size and peak > large
            near_overflow = range_used.get(name, 0.0) > self.headroom
            if with_time or (info.parameters and (with_depth or near_overflow)):
                verdicts[name] = Verdict.BAD
            elif has_grown and peak > large / _ON_THE_WAY:
                verdicts[name] = Verdict.MAYBE
            else:
                verdicts[name] = Verdict.FINE
        return verdicts

    def describe(self, step: Step, model: ModelInfo, names: list[str]) -> dict[str, Any]:
        peak = step.modules("act_max")[names[0]]
        used = step.modules("act_range_used").get(names[0], 0.0)
        first = self._baseline.values[names[0]]
        details = ""
        if peak > _GROWTH_WORTH_TELLING * first:
            details += f", up from {number(first)}"
        if used > _RANGE_WORTH_TELLING:
            details += f", which is {used:.0%} of the largest number that its dtype holds"
        place = f"{label(names[0], model)}{others(names)}"
        return {
            "message": f"Outputs reach {number(peak)} in {place}{details}.",
            "advice": "" if details else _GROWS_WITH_DEPTH,
            "evidence": {"act_max": peak, "first": first, "range_used": used},
            "stat": "act_max",
        }


@dataclass
class AttentionLogitGrowth(ModuleDetector):
    """Reports attention logits that grow until the softmax picks a single key.

    The limits follow Wortsman et al. 2023 (arXiv:2309.14322), where the loss degraded near 1e3
    and diverged by 1e4.
    """

    limit: float = setting(1000.0)
    samples, steps = 1, 0
    needs = ("attn_logit_max",)
    kinds = (
        Kind(
            "attention_logit_growth",
            "Attention logits are growing so large that the softmax collapses, or fp16 overflows.",
            title="Attention logits keep growing",
            signal="The largest logit is over `limit` and twice its first value, or over a fifth "
            "of `limit` and 20 times its first value. At 10 times `limit` it is critical in any "
            "case.",
            look_alikes="Large but steady logits of a pretrained model. Checkpointed blocks are "
            "not observed.",
            remedy="Lower the learning rate, and check the 1/sqrt(d) scale. If the logits still "
            "grow, normalise queries and keys (QK-norm).",
            symptoms=(
                "attention scores logits grow",
                "transformer diverges",
                "attention entropy collapse",
            ),
            explains=(
                *_BLOWN,
                *("activation_growth", "weight_drift", "loss_scale_collapse", "grad_vanishing"),
            ),
        ),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._baseline = _Baseline()

    def judge(self, step: Step, model: ModelInfo) -> Mapping[str, bool]:
        verdicts = {}
        for name, logit in step.modules("attn_logit_max").items():
            if not math.isfinite(logit):
                continue
            growth, size = self._baseline.growth(name, logit), logit / self.limit
            verdicts[name] = (
                size > _LOGITS_DIVERGE
                or (size > 1 and growth > _LOGITS_STILL_GROW)
                or (size > _LOGITS_EARLY_SHARE and growth > _LOGITS_FAST_GROWTH)
            )
        return verdicts

    def describe(self, step: Step, model: ModelInfo, names: list[str]) -> dict[str, Any]:
        logits = step.modules("attn_logit_max")
        worst = max(names, key=logits.__getitem__)
        first = self._baseline.values[worst]
        return {
            "module": worst,
            "severity": "critical" if logits[worst] > _LOGITS_DIVERGE * self.limit else "warning",
            "message": f"Attention logits reach {number(logits[worst])} in "
            f"{label(worst, model)}{others(names)}; they began at {number(first)}.",
            "evidence": {"attn_logit_max": logits[worst], "first": first},
            "stat": "attn_logit_max",
        }
