"""Every private name of Lightning and Transformers that we rely on, and how trainers are found."""

from __future__ import annotations

import sys
from typing import Any

_PACKAGES = {
    "transformers": "transformers",
    "lightning": "lightning",
    "pytorch_lightning": "lightning",
}


def framework(trainer: object) -> str | None:
    """ "transformers" or "lightning" for one of their trainers, else None."""
    for cls in type(trainer).__mro__:
        if cls.__name__ == "Trainer" and (name := _PACKAGES.get(cls.__module__.split(".")[0])):
            return name
    return None


def find_trainer() -> object | None:
    """The trainer whose loop this thread is in."""
    frames = []
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_globals.get("__name__", "").split(".")[0] in _PACKAGES:
            frames.append(frame)
    # From the outside in: reading a frame's locals keeps them alive, and inner ones hold batches.
    for frame in reversed(frames):
        if "self" in frame.f_code.co_varnames and framework(owner := frame.f_locals.get("self")):
            return owner  # type: ignore[no-any-return]
    return None


def steps_done(trainer: Any) -> int:
    """The counter that the trainer's own charts use, while a step is under way."""
    if hasattr(trainer, "fit_loop"):
        loop = trainer.fit_loop.epoch_loop
        return int(getattr(loop, "_batches_that_stepped", trainer.global_step))
    return int(trainer.state.global_step)


def from_scratch(trainer: object | None) -> bool:
    """Whether Lightning began with no checkpoint. Its count takes in batches without a step."""
    return getattr(trainer, "ckpt_path", "") is None


def lightning_mlflow_run(trainer: object) -> tuple[str, str | None] | None:
    """Run id and URI of a Lightning ``MLFlowLogger``. Its public properties would create a run."""
    for logger in getattr(trainer, "loggers", ()):
        if hasattr(logger, "_mlflow_client") and (run_id := getattr(logger, "_run_id", None)):
            return run_id, getattr(logger, "_tracking_uri", None)
    return None
