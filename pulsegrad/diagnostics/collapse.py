"""Neural collapse, of Papyan, Han and Donoho 2020 (arXiv:2008.08186)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from pulsegrad.diagnostics import live
from pulsegrad.diagnostics.reports import History, Report, WithHistory


@dataclass(frozen=True, kw_only=True)
class CollapseReport(Report):
    """Each of the three is 0 at full collapse."""

    nc1: float
    """tr(Σ_within Σ_between⁺) / classes."""
    nc2: float
    """Distance of the centred class means' Gram matrix from a simplex's, both of unit norm."""
    nc3: float | None
    """Distance between the classifier and the centred class means, both of unit norm."""
    ncc_accuracy: float
    """Of assigning each example to the nearest class mean."""
    classes: int
    tool: ClassVar = "neural_collapse"
    charted: ClassVar = {name: name for name in ("nc1", "nc2", "nc3", "ncc_accuracy")}


def _distance(a: Tensor, b: Tensor) -> float:
    return float((a / a.norm().clamp(min=1e-300) - b / b.norm().clamp(min=1e-300)).norm())


class NeuralCollapseMonitor(WithHistory):
    """For the last hidden layer's features."""

    def __init__(self) -> None:
        self.history: History[CollapseReport] = History()

    def measure(
        self, features: Any, labels: Any, classifier_weight: Any = None, step: int | None = None
    ) -> CollapseReport:
        """``features`` is examples by units, and ``classifier_weight`` classes by units."""
        rows, given = (
            torch.as_tensor(features).detach().cpu().double(),
            torch.as_tensor(labels).cpu().long(),
        )
        if rows.dim() < 2 or given.shape != rows.shape[:1]:
            raise ValueError(
                f"Each row of features {tuple(rows.shape)} needs one label; labels are "
                f"{tuple(given.shape)}."
            )
        rows, given = rows.flatten(1)[given >= 0], given[given >= 0]
        classes, own, sizes = given.unique(return_inverse=True, return_counts=True)
        if len(classes) < 2 or not rows.isfinite().all():
            raise ValueError("Neural collapse needs finite features, of at least two classes.")
        means = (
            rows.new_zeros(len(classes), rows.shape[1]).index_add_(0, own, rows) / sizes[:, None]
        )
        centred = means - means.mean(0)
        # With M the centred means, Σ_between⁺ is classes * M⁺ M⁺ᵀ, so no square matrix is needed.
        within = (rows - means[own]) @ torch.linalg.pinv(centred, rtol=1e-6)
        nc3 = None
        if classifier_weight is not None:
            weight = torch.as_tensor(classifier_weight).detach().cpu().double()
            if (
                weight.dim() != 2
                or weight.shape[1] != rows.shape[1]
                or len(weight) <= classes.max()
            ):
                raise ValueError(
                    f"classifier_weight must be classes by {rows.shape[1]}, not "
                    f"{tuple(weight.shape)}."
                )
            nc3 = _distance(weight[classes], centred)
        report = CollapseReport(
            step=step,
            warnings=() if centred.any() else ("All classes have the same mean.",),
            nc1=float(within.square().sum() / len(rows)),
            nc2=_distance(
                centred @ centred.T, torch.eye(len(classes), dtype=torch.float64) - 1 / len(classes)
            ),
            nc3=nc3,
            ncc_accuracy=float((torch.cdist(rows, means).argmin(1) == own).double().mean()),
            classes=len(classes),
        )
        live.publish(report)
        return self.history.add(report)
