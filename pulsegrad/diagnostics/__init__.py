"""Paper-backed tools that answer the questions after "is it broken?". docs/diagnostics.md has each.

Each works alone. While a session is live, its numbers and findings also go to every sink.
"""

from typing import TYPE_CHECKING, Any

from pulsegrad.diagnostics.batches import BatchInspector, BatchReport
from pulsegrad.diagnostics.collapse import CollapseReport, NeuralCollapseMonitor
from pulsegrad.diagnostics.examples import (
    AUMTracker,
    EL2NTracker,
    Example,
    ExampleDynamicsTracker,
    ExamplesReport,
)
from pulsegrad.diagnostics.gradients import (
    ConfusionReport,
    GradientConfusionMonitor,
    GradientHealthMonitor,
    GradientReport,
)
from pulsegrad.diagnostics.guard import GuardReport, TrainGuard
from pulsegrad.diagnostics.noise import (
    GradientAccumulationGNS,
    NoiseHistory,
    NoiseReport,
    estimate_gns,
)
from pulsegrad.diagnostics.plasticity import PlasticityProbe, PlasticityReport
from pulsegrad.diagnostics.reports import History, Report, write_json_report
from pulsegrad.diagnostics.schedule import DiagnosticsTracker

if TYPE_CHECKING:
    from pulsegrad.diagnostics.callback import PulseGradCallback as PulseGradCallback

# PulseGradCallback is public too. It is left out so that "import *" needs no transformers.
__all__ = [
    "AUMTracker",
    "BatchInspector",
    "BatchReport",
    "CollapseReport",
    "ConfusionReport",
    "DiagnosticsTracker",
    "EL2NTracker",
    "Example",
    "ExampleDynamicsTracker",
    "ExamplesReport",
    "GradientAccumulationGNS",
    "GradientConfusionMonitor",
    "GradientHealthMonitor",
    "GradientReport",
    "GuardReport",
    "History",
    "NeuralCollapseMonitor",
    "NoiseHistory",
    "NoiseReport",
    "PlasticityProbe",
    "PlasticityReport",
    "Report",
    "TrainGuard",
    "estimate_gns",
    "write_json_report",
]


def __getattr__(name: str) -> Any:
    if name != "PulseGradCallback":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pulsegrad.diagnostics.callback import PulseGradCallback

    return PulseGradCallback
