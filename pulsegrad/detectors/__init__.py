"""The built-in detectors. Each is named for the kind of finding that it reports."""

from pulsegrad.detectors import (
    activations,
    dead,
    explosion,
    fading,
    learning,
    loss,
    non_finite,
    pace,
    precision,
    weights,
    wiring,
)
from pulsegrad.hookspecs import hookimpl
from pulsegrad.parts import Detector

__all__: list[str] = []


@hookimpl
def pulsegrad_detectors() -> list[type[Detector]]:
    """Offer them all."""
    return [
        non_finite.NonFinite,
        precision.GradUnderflow,
        precision.UpdatesLost,
        precision.LossScaleCollapse,
        precision.AdamEpsilon,
        explosion.GradExplosion,
        fading.GradVanishing,
        dead.DeadModule,
        dead.DeadAdapter,
        fading.Clipping,
        wiring.NotOptimized,
        wiring.StaleGrads,
        pace.LrZero,
        wiring.EvalMode,
        wiring.StaleAutocast,
        wiring.OptimizerReset,
        wiring.DoubleSoftmax,
        wiring.LossBroadcast,
        wiring.ReplicaDivergence,
        weights.UpdateRatio,
        weights.WeightDrift,
        weights.StaleSecondMoment,
        activations.DeadUnits,
        activations.Saturation,
        activations.ActivationCollapse,
        activations.ActivationGrowth,
        activations.AttentionLogitGrowth,
        loss.LossSpike,
        loss.LossDivergence,
        learning.LossPlateau,
        learning.Overfitting,
        pace.ThroughputDrop,
    ]
