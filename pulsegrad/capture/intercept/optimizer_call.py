"""One optimizer's step, from its start to its end."""

from __future__ import annotations

from torch.optim import Optimizer

from pulsegrad.capture.attribution.optimizer_view import real_optimizer
from pulsegrad.capture.intercept.withholding import Withheld
from pulsegrad.capture.moments.update import Clip
from pulsegrad.capture.step.fast.path import FastPath
from pulsegrad.capture.step.recorder import StepRecorder


class OptimizerCall:
    """The outermost ``Optimizer.step`` on a thread, or a framework's update."""

    clips: tuple[Clip, ...] = ()
    """Gradient norms that were read for this step alone. They come before any clipping's."""
    max_norm: float | None = None
    """The norm to which a framework's update clips."""
    fast_path: FastPath | None = None
    """Set if it has taken this step."""
    withheld: Withheld | None = None
    """Set if its update is left out."""
    by_hand = False
    """Whether the loop itself changes the weights."""
    is_late = False
    """Whether it was noticed only when the next step had begun."""
    nested = read = routed = False

    def __init__(self, optimizer: Optimizer, recorders: tuple[StepRecorder, ...] = ()) -> None:
        self.optimizer, self.recorders = optimizer, recorders

    @property
    def source(self) -> Optimizer:
        """The torch optimizer behind a view, if there is one."""
        return real_optimizer(self.optimizer)
