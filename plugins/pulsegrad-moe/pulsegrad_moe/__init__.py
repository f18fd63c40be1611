"""Watches the routers of mixture-of-experts models."""

import pulsegrad as pug
from pulsegrad_moe.detector import ExpertCollapse
from pulsegrad_moe.probe import RouterProbe

__all__ = ["ExpertCollapse", "RouterProbe"]


@pug.hookimpl
def pulsegrad_probes() -> list[type[pug.Probe]]:
    return [RouterProbe]


@pug.hookimpl
def pulsegrad_detectors() -> list[type[pug.Detector]]:
    return [ExpertCollapse]
