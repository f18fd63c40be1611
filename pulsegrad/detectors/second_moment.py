"""Adam's estimate of the gradients' size, when it lags behind them or is far too large."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pulsegrad._util.text import count, number
from pulsegrad.detectors.base import EventDetector, setting
from pulsegrad.detectors.context import ContextDetector
from pulsegrad.detectors.modules import label, others
from pulsegrad.detectors.series import LatestEvent
from pulsegrad.records import Finding, Kind, ModelInfo
from pulsegrad.window import Event, Step, Window

_USUAL_BETA2 = 0.999
"""PyTorch's default, for a run that did not report its own."""
_LEAST_FORGETTING = 1e-9
"""Stands in for 1 - beta2 where beta2 is 1."""
_SHARE_OF_MOST = 0.5
"""beta2 caps the ratio, so with a small beta2 this share of the cap is already too much."""
_LOWEST_LIMIT = 2.3
"""Batch noise alone gives ratios of up to about 2."""
_YOUNG_LIMIT = 5.0
"""The limit while v rests on few steps, and so cannot lag far."""
_YOUNG_SHARE = 0.4
"""The ratio cannot pass the root of the number of steps. The limit grows with this share of it."""
_CAP_FOR_FULL_STEPS = 15
"""With a cap under this, momentum keeps even a lagging update smaller than the learning rate."""

_MOVING_TARGETS = {
    "severity": "info",
    "advice": "The targets seem to have moved, as they do when a target network is updated, and "
    "the model is following them. Nothing needs to change unless the loss stays up.",
}


@dataclass
class StaleSecondMoment(ContextDetector):
    """Reports gradients that are much larger than Adam's running estimate v expects.

    The signal is the root mean square of g / sqrt(v), from Wortsman et al. 2023 (arXiv:2304.13013).
    """

    rms: float = setting(8.0)
    samples, steps = 3, 0
    reads_targets = True
    needs = ("adam_rms",)
    kinds = (
        Kind(
            "stale_second_moment",
            "Gradients have outgrown Adam's estimate of their size, so its steps are too large.",
            title="Adam's second moment lags behind",
            signal="sqrt(mean(g^2 / v)) above `rms`, or above half of what beta2 allows, in 3 "
            "samples running, with updates larger than the learning rate.",
            look_alikes="One odd batch, and rare rows of an embedding. When the model follows targets "
            "that move, as after the update of a target network, it is `info`.",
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
        super().__post_init__()
        self._optimizer = LatestEvent("optimizer_started")

    def observe(self, window: Window) -> Iterator[Finding]:
        self._optimizer.feed(window)
        return super().observe(window)

    def judge(self, step: Step, model: ModelInfo) -> Mapping[str, bool]:
        self._optimizer.advance(step.number)
        forgetting = max(1 - self._optimizer.get("beta2", _USUAL_BETA2), _LEAST_FORGETTING)
        cap = 1 / math.sqrt(forgetting)
        updates = step.values.get("optimizer_step", math.inf)
        limit_by_age = max(_YOUNG_LIMIT, _YOUNG_SHARE * math.sqrt(updates))
        limit = max(_LOWEST_LIMIT, min(self.rms, _SHARE_OF_MOST * cap, limit_by_age))
        hasty_move = min(1.0, cap / _CAP_FOR_FULL_STEPS) * (step.lr or 0.0)
        moves = step.modules("update_rms")
        return {
            name: value > limit and moves.get(name, math.inf) > hasty_move
            for name, value in step.modules("adam_rms").items()
            if name not in model.by_name or model.by_name[name].role != "embedding"
        }

    def describe(self, step: Step, model: ModelInfo, names: list[str]) -> dict[str, Any]:
        values = step.modules("adam_rms")
        worst = max(names, key=values.__getitem__)
        found = {
            "module": worst,
            "message": f"Gradients are {number(values[worst])} times what Adam expects in "
            f"{label(worst, model)}{others(names)}.",
            "evidence": {"adam_rms": values[worst]},
            "stat": "adam_rms",
        }
        return found | _MOVING_TARGETS if self._follows_targets(step) else found

    def _follows_targets(self, step: Step) -> bool:
        """Whether this step's loss is what a shift of the targets, and no instability, would give."""
        return step.loss is not None and self.targets.explain(step.number, step.loss)


class SecondMomentSwamped(EventDetector):
    """Reports weights that Adam has all but stopped moving, long after the loss looks fine again."""

    needs = ("adam_rms",)
    kinds = (
        Kind(
            "second_moment_swamped",
            "A huge gradient has filled Adam's second moment, so those weights hardly move any more.",
            title="A huge gradient has frozen weights",
            signal="In 5% of a module's sampled elements, v is infinite, or is over a million and "
            "over a million times the largest ordinary squared gradient.",
            look_alikes="Gradients that shrink as the model converges, or that stay large. Finite "
            "moments that a checkpoint brings are taken as they are. Adamax and RMSprop are not checked.",
            remedy="Go back to a checkpoint before this step, or reset the optimizer's state. Then "
            "mend the batch, and clip gradients.",
            symptoms=(
                "exp_avg_sq is inf",
                "weights stopped updating after a huge gradient",
                "adam stuck after a spike",
            ),
            explains=("loss_plateau", "update_ratio", "updates_lost", "dead_module"),
        ),
    )
    stat = "update_ratio"
    example_events = (Event(5, "second_moment_swamped", ("fc",), {"share": 0.4, "moment": 1e30}),)

    def describe(self, event: Event, model: ModelInfo) -> str:
        first, *rest = event.modules
        moment = float(event.data["moment"])
        elsewhere = f", as have some in {count(len(rest), 'other module')}" if rest else ""
        state = "has overflowed, and will stay infinite"
        if moment < math.inf:
            state = f"has reached {number(moment)}, and shrinks slowly if at all"
        return (
            f"About {event.data['share']:.0%} of the weights in {label(first, model)} have all but "
            f"stopped moving{elsewhere}. Adam's second moment {state}."
        )
