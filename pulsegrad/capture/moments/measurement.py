"""The base class of measurements."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, cast

from torch import Tensor
from torch.optim import Optimizer

from pulsegrad.capture.attribution.trained_model import TrainedModel
from pulsegrad.capture.moments.calls import ModelCall, ModuleCall
from pulsegrad.capture.moments.loss_graph import LossGraph
from pulsegrad.capture.moments.step import Step
from pulsegrad.capture.moments.tap import AnyTap, Tap
from pulsegrad.capture.moments.update import Update
from pulsegrad.capture.tensors.norms import NormPlans
from pulsegrad.config.settings import Settings
from pulsegrad.parts import Probe
from pulsegrad.records import Note


class When(enum.Enum):
    """The steps at whose moments a measurement is called."""

    SAMPLED = enum.auto()
    """Steps 1, 2, 3, 5, 8 and so on, then rarely, and whenever something looks wrong."""
    UNLESS_ROUTINE = enum.auto()
    """All, but for those that take the fast path. Keep to microseconds."""
    EVERY_STEP = enum.auto()
    """All. This rules out the fast path, so ask for it only for a while."""
    NEVER = enum.auto()
    """None: the measurement has finished, or has nothing to measure in this model."""


@dataclass
class MeasuredRun:
    """What all the measurements of one run share."""

    model: TrainedModel
    settings: Settings
    plans: NormPlans
    taps: Mapping[type[Tap], Tap]
    probes: Sequence[Probe]
    note: Callable[[Note], None]
    fail: Callable[[str, BaseException], None]
    request_sample: Callable[[], None]
    """Asks for some of the next steps to be sampled. Any thread may call it."""
    aside: Step = field(default_factory=lambda: Step(0, 0))
    """Takes the events of moments after which no step may follow, such as a last evaluation."""
    add_config: Callable[[Mapping[str, object]], None] = field(kw_only=True)
    """Records settings that were observed. Those that the user has stated come first."""
    sample_by: Callable[[int], None] = field(kw_only=True)
    """Asks for one sample, at the step with this ``count``. Any thread may call it."""
    _checks: dict[str, tuple[str, str]] = field(default_factory=dict)

    def tap(self, cls: type[AnyTap]) -> AnyTap:
        """The process's instance of a tap."""
        return cast(AnyTap, self.taps[cls])

    def report_now(
        self, name: str, modules: Sequence[str], data: Mapping[str, str | float]
    ) -> None:
        """An event outside any step. It is dated here, since it is stored some steps later."""
        self.aside.event(name, modules, {**data, "since": self.model.numbering.last})

    def checked(self, step: Step, *kinds: str, left_out: str = "") -> None:
        """These kinds of fault were looked for. A finding of that kind then means a failed check.

        ``left_out`` says what part of the check could not be made.
        """
        self._set_status(step, kinds, "passed", left_out)

    def not_applicable(self, step: Step, why: str, *kinds: str) -> None:
        """These kinds of fault cannot occur in this run."""
        self._set_status(step, kinds, "not_applicable", why)

    def not_in_batch(self, step: Step, why: str, *kinds: str) -> None:
        """The batch has nothing to check for these. That holds only if the model's calls are seen."""
        if step.calls:
            self.not_applicable(step, why, *kinds)
        else:
            self.could_not_check(step, "no call of the model was seen", *kinds)

    def could_not_check(self, step: Step, why: str, *kinds: str) -> None:
        """These kinds of fault may be there, unseen. Coverage lists them."""
        self._set_status(step, kinds, "could_not_check", why)

    def _set_status(self, step: Step, kinds: Sequence[str], status: str, why: str) -> None:
        for kind in kinds:
            if self._checks.get(kind) not in ((status, why), ("passed", "")):
                self._checks[kind] = status, why
                step.event("check", (), {"kind": kind, "status": status, "why": why})


class Measurement:
    """Reads one fact from a run's steps. Each run gets its own instance.

    Define the moments that you need; they are listed in the order in which they come. They run on
    the training thread with autograd off, and must neither wait for a device nor change training.
    A measurement that raises is switched off with a note, and the others go on.

    A step may lack its early moments. Its model is found only when the first optimizer steps, and a
    step that looks wrong is sampled from that point on.
    """

    name: ClassVar[str]
    """What it measures, for the note that says that it was switched off."""
    when = When.SAMPLED
    """An instance may change its own, from within any of its moments."""
    all_ranks: ClassVar[bool] = False
    """Whether it also runs on ranks that record no run. Their steps are never sampled."""
    last_stage_kinds: ClassVar[tuple[str, ...]] = ()
    """Set if it reads labels or the loss's graph: the kinds that a pipeline's rank 0 cannot check."""
    taps: ClassVar[tuple[type[Tap], ...]] = ()

    def __init__(self, run: MeasuredRun) -> None:
        self.run, self.model = run, run.model

    def model_changed(self) -> None:
        """There is a new ``model.index``, as at the start. This comes whatever ``when`` says."""

    def model_call(self, step: Step, call: ModelCall, output: object) -> None:
        """The loop has called the model for training, compiled or not.

        The first step's calls are told late, just before its update, with None for the output.
        """

    def evaluation_call(self, step: Step, call: ModelCall, output: object) -> None:
        """The loop has called the model without autograd. This comes unless ``when`` is NEVER."""

    def other_call(self, step: Step, call: ModelCall) -> None:
        """The loop has called a module outside the model. This comes unless ``when`` is NEVER."""

    def forward(self, step: Step, call: ModuleCall) -> None:
        """A module has run for training. Only steps that have a ``trace`` have this moment."""

    def forward_graph(self, step: Step, graph: LossGraph) -> None:
        """The operations that those modules ran. ``step.trace.timeline`` places them.

        For a compiled model, this and ``forward`` tell of an extra eager pass before the real one.
        """

    def before_backward(self, step: Step, loss: LossGraph, first: bool) -> None:
        """A backward pass is about to run. ``first`` if no earlier one counts towards the step."""

    def recomputed(self, step: Step, call: ModuleCall) -> None:
        """A module has run again within it, as under checkpointing. This too needs a ``trace``."""

    def after_backward(self, step: Step, grad_scale: Tensor | float) -> None:
        """It has run. Gradients divided by ``grad_scale`` are free of the loss scale."""

    def clip_called(self, step: Step, parameters: Sequence[Tensor], limit: float | None) -> None:
        """One of torch's clipping functions is called, for any parameters or none.

        ``limit`` is None for clipping by value. A call after an update belongs to the next step.
        """

    def before_clipping(self, step: Step, grad_scale: Tensor | float) -> None:
        """Gradients are about to be clipped."""

    def before_update(self, step: Step, optimizer: Optimizer) -> None:
        """An optimizer's step begins. With a closure, the moments above come after this one."""

    def gradients(self, step: Step, update: Update) -> None:
        """That optimizer is about to use its gradients."""

    def after_update(self, step: Step, update: Update, applied: bool) -> None:
        """It has stepped, or a loss scaler has skipped it."""

    def finish(self, step: Step) -> None:
        """All optimizers have stepped."""

    def closing(self, step: Step) -> None:
        """The run ends, on any thread, so report to ``run.aside``. This comes unless NEVER."""


MOMENTS = tuple(
    name for name, value in vars(Measurement).items() if callable(value) and name[0] != "_"
)
