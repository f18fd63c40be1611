"""One model's steps, from the calls that were intercepted to records for the worker."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from pulsegrad._private import pytorch
from pulsegrad.capture.attribution.backward_pass import BackwardPass
from pulsegrad.capture.attribution.optimizer_view import OptimizerView
from pulsegrad.capture.attribution.optimizers import TrackedOptimizer, read_rates
from pulsegrad.capture.attribution.trained_model import TrainedModel
from pulsegrad.capture.measure.bad_steps import BadSteps
from pulsegrad.capture.measure.objective import Objective
from pulsegrad.capture.moments.calls import ModelCall
from pulsegrad.capture.moments.loss_graph import LossGraph
from pulsegrad.capture.moments.measurement import MeasuredRun
from pulsegrad.capture.moments.step import Step
from pulsegrad.capture.moments.tap import Tap
from pulsegrad.capture.moments.update import Clip, GradientNorms, NormReading, Scale, Update
from pulsegrad.capture.step.activations import Activations
from pulsegrad.capture.step.callbacks import RunCallbacks
from pulsegrad.capture.step.gradient_norms import read_gradients
from pulsegrad.capture.step.measurements import Measurements
from pulsegrad.capture.step.queue import RowValues, StepQueue
from pulsegrad.capture.step.record import StepRecord
from pulsegrad.capture.step.sample_planner import SamplePlanner
from pulsegrad.capture.tensors.norms import NormPlans

_SLOW = 0.25
"""Beside a step of this many seconds, the full path costs under half a percent."""


class Hooks(Protocol):
    """The forward hooks, which a recorder asks for when a step is to be sampled."""

    @property
    def barred(self) -> bool:
        """Whether they would make compiled code compile again."""

    def add(self, recorder: StepRecorder) -> None:
        """Report this recorder's modules."""

    def remove(self, recorder: StepRecorder) -> None:
        """Stop that."""


class StepRecorder:
    """Records one model's steps: the loss and gradient norms itself, the rest through measurements.

    It has up to two steps in hand. The coming one gathers forward and backward passes. When an
    optimizer steps it becomes the open one, which further optimizers may join until it is closed.
    """

    def __init__(
        self,
        roots: Sequence[nn.Module],
        run: RunCallbacks,
        plans: NormPlans,
        hooks: Hooks,
        taps: Mapping[type[Tap], Tap],
    ) -> None:
        settings = run.settings
        self.run = run
        self.model = TrainedModel(roots, settings)
        self.thread = threading.get_ident()
        """The one that trains the model. No other may touch its tensors."""
        self.count = 0
        """Steps begun."""
        self.last_pass = 0
        """The number of the last backward pass before its latest update."""
        self.last_turn = 0
        """How many steps all optimizers in the process had taken by then."""
        self.records = True
        """False on a rank that only contributes to rank 0's run."""
        self.step_seconds = 0.0
        """Of the latest step that took the full path."""
        self.saw_calls = False
        """Whether any call from the loop into its model has been seen."""
        self.device_type = "cpu"
        """That of the accelerator that it has trained on, if any."""
        self.queue = StepQueue()
        self.coming = Step(1, 0)
        self.latest: StepRecord | None = None
        """The record of the open step."""
        self.planner = SamplePlanner(settings.sample_every, settings.sample_budget)
        self._plans, self._hooks = plans, hooks
        self._open: Step | None = None
        """The open step, until measurements have finished with it."""
        self._update: Update | None = None
        self._open_routine: RowValues | StepRecord | None = None
        """In place of an open step, while the fast path's update is made: its row, or its record."""
        self._bindings: Any = None
        self._trained_in_mode = True
        self._ended = 0.0
        shared = self.model, settings, plans, taps, run.probes(), run.note, run.fail
        self.measurements = Measurements(
            MeasuredRun(
                *shared,
                self.planner.request,
                add_config=run.observed,
                sample_by=self.planner.promise,
            )
        )
        self.bad_steps = self.measurements.get(BadSteps)
        self._objective = self.measurements.get(Objective)
        self.activations = Activations(self.model, self.measurements, run.note)
        self._model_changed()

    @property
    def reads(self) -> bool:
        """Whether this rank's gradients are wanted."""
        return self.records or self.model.sharding.ranks > 1

    @property
    def is_young(self) -> bool:
        """Whether its graphs are still walked whole, since they may reach a model not yet known."""
        return self.count < (16 if len(self.model.reach) <= 256 else 8)

    @property
    def is_plain(self) -> bool:
        """Whether its next step needs no more than a loss and gradient norms."""
        model = self.model
        return (
            self.step_seconds <= _SLOW
            and not (self.coming.sampled or model.has_rival)
            and not model.shares_optimizer
            and len(model.optimizers) == model.sharding.ranks == 1
            and not self.measurements.need_every_step
        )

    @property
    def is_on_this_thread(self) -> bool:
        """Whether the caller may touch the model's tensors."""
        return self.thread == threading.get_ident()

    def move_to(self, thread: int) -> None:
        """This thread trains the model from now on."""
        self.thread = thread

    # The model

    def refresh(self, force: bool = False) -> None:
        """Look at the model again, if it has changed."""
        if self.model.refresh(force):
            self._model_changed()

    def _model_changed(self) -> None:
        self._plans.clear()
        self.measurements.model_changed()

    def narrow(self, wanted: Callable[[str], bool]) -> None:
        """Leave some of the model's modules to another run."""
        self.model.narrow(wanted)
        self.refresh(force=True)
        self.drop_sample()

    def expect(self, optimizer: Optimizer, scheduler: Any = None) -> TrackedOptimizer:
        """Expect this optimizer to take part in steps."""
        tracked = self.model.track(optimizer, scheduler)
        if not self.count:
            self.model.expect(self.model.optimizers)
        return tracked

    def in_training_mode(self) -> bool:
        """Whether the model is in the mode that it was last trained in."""
        return self.model.is_training() == self._trained_in_mode

    # The forward pass

    def before_model_call(self, call: ModelCall) -> ExitStack | None:
        """The loop is about to call the model with autograd on. Close the result afterwards."""
        if not self.in_training_mode():
            return None
        step, seconds = self.coming, self.step_seconds
        return self.activations.before_model_call(step, call, self.module_ran, seconds)

    def model_called(self, call: ModelCall, output: object) -> None:
        """The loop has called the model with autograd on."""
        self.coming.add_call(call)
        self.saw_calls = True
        if self.count:
            self.measurements.tell("model_call", self.coming, call, output)

    def model_evaluated(self, call: ModelCall, output: object) -> None:
        """The loop has called the model with autograd off."""
        if self.count and self.is_on_this_thread:
            self.measurements.tell("evaluation_call", self.coming, call, output)

    def other_model_called(self, call: ModelCall) -> None:
        """The loop has called a module that is no part of the model."""
        if self.count and self.is_on_this_thread:
            self.measurements.tell("other_call", self.coming, call)

    def module_ran(self, name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        """From the forward hook of a sampled step."""
        try:
            self.activations.module_ran(self.coming, name, module, args, kwargs, output)
        except KeyboardInterrupt:
            self.interrupted()
            raise

    def hooks_gave_way(self) -> None:
        """The hooks are gone, because a compiled module is about to run."""
        self.coming.drop_trace()

    # Backward passes and clipping

    def before_backward(self, loss: LossGraph, first: Callable[[], bool] | None) -> None:
        """``first`` is given if the pass concerns this model: is it the first of a step?"""
        if (record := self.latest) is not None:
            if record.busy or (not record.settled and self.model.numbering.same_step()):
                return
            self.close()
        if first:
            is_first = first()
            self.coming.add_pass()
            if self.coming.reads_graph:
                self.measurements.tell("forward_graph", self.coming, loss)
            self.measurements.tell("before_backward", self.coming, loss, is_first)

    def after_backward(self, grad_scale: Callable[[], float | Tensor] | None) -> None:
        """``grad_scale`` is given if the pass concerns this model. Optimizers may have stepped in it."""
        if (record := self.latest) and not (record.busy or record.settled):
            if not self.model.numbering.same_step():
                self._settle(record)
        elif grad_scale and not record:
            self.measurements.tell("after_backward", self.coming, grad_scale())

    def clip_called(self, parameters: Sequence[Tensor], limit: float | None) -> None:
        """This thread is about to clip gradients, whoever's they are."""
        self.measurements.tell("clip_called", self._open or self.coming, parameters, limit)

    def before_clipping(self, grad_scale: float | Tensor) -> None:
        """Some of the model's gradients are about to be clipped."""
        self.measurements.tell("before_clipping", self.coming, grad_scale)

    # The update

    def before_update(self, optimizer: Optimizer, early_calls: Sequence[ModelCall]) -> None:
        """The optimizer's step begins, perhaps with a closure that has yet to run.

        ``early_calls`` are recent calls of models that had no recorder.
        """
        if (record := self.latest) and (id(optimizer) in record.stepped or record.done):
            self.close()
        if not self.count and not self.coming.sampled:
            self.records = self.run.records
            self.refresh(force=True)
            if self.records:
                self.coming.sample()
            else:
                self.measurements.keep_those_for_all_ranks()
            for call in early_calls:
                if id(call.module) in self.model.index.all_modules:
                    self.model_called(call, None)
        if step := self._open if self.latest else self.coming:
            self.measurements.tell("before_update", step, optimizer)

    def take_turn(self, last_pass: int, turn: int) -> None:
        """The backward passes up to this number belong to no later step of this model."""
        self.last_pass, self.last_turn = last_pass, turn

    def _begin_step(self) -> int:
        """Returns its number."""
        if self.latest is not None or self._open_routine is not None:
            self.close()
        self.count += 1
        try:
            return self.model.numbering.next()
        except Exception as error:
            self.run.fail("the step= function", error)
            return self.model.numbering.next()

    def _open_record(self) -> StepRecord:
        """The record of the step that is under way, begun if need be."""
        if (record := self.latest) is not None and self.queue.reopen(record):
            return record
        number = self._begin_step()
        record = self.latest = StepRecord(number, self.model.index)
        if self.coming.trace:
            self._hooks.remove(self)
        self._open, self.coming = self.coming, Step(self.count + 1, number + 1)
        self.queue.add(record)
        return record

    def read(
        self,
        optimizer: Optimizer,
        passes: Sequence[BackwardPass],
        clips: Sequence[Clip],
        scale: Scale | None,
        in_closure: bool = False,
    ) -> None:
        """The optimizer's gradients are complete."""
        model, key = self.model, id(optimizer)
        tracked, parameters = model.optimizers[key], model.share_of(optimizer)
        plan = self._plans.get(parameters)
        if tracked.counted is None or (
            plan.ids is not tracked.planned and plan.ids != tracked.planned
        ):
            self._place(tracked, parameters)
        tracked.begin_update(optimizer, plan.ids, passes[-1].reach if passes else None)
        record = self._open_record()
        first = not record.stepped
        # An optimizer that was not expected finds the step finished, and gets one of its own.
        step = self._open = self._open or Step(self.count, record.number)
        step.add_optimizer(key, record.number)
        for call in step.calls if self.count == 1 and first else ():
            self.measurements.tell("model_call", step, call, None)
        losses = [item.loss for item in passes if not item.relay]
        record.add_optimizer(key, tracked.counted or frozenset(), model.index, losses, scale)
        read_rates(
            optimizer, record.values, len(model.optimizers) == 1 or pytorch.is_inside_backward()
        )
        norms: list[GradientNorms] = []
        share = self._objective.batch_share(step.count, passes)
        if tracked.counted and self.reads:
            norms = read_gradients(
                optimizer, id(tracked), parameters, plan, self._plans, clips, scale
            )
        reading = NormReading(norms, scale)
        if norms:
            alarmed = self._sounds_alarm(key, reading, share, record.values.get("lr"))
            if alarmed and first and not (step.sampled or in_closure):
                step.sample()
                self.measurements.tell_sampled_only("before_update", step, optimizer)
        if parameters and not parameters[0].is_cpu:
            self.device_type = parameters[0].device.type
        record.add_norms(norms, parameters)
        fresh = not tracked.started
        self._update = Update(
            optimizer, tracked, parameters, passes, norms, reading, scale, first, fresh, share
        )
        self.measurements.tell("gradients", step, self._update)

    def _place(self, tracked: TrackedOptimizer, parameters: list[Tensor]) -> None:
        """Learn how an optimizer's parameters lie across ranks."""
        model, optimizer = self.model, tracked.optimizer()
        if not model.index.ids.issuperset(map(id, parameters)):
            self.refresh(force=isinstance(optimizer, OptimizerView))
        originals = optimizer.originals() if isinstance(optimizer, OptimizerView) else {}
        tracked.count(model.sharding.add(parameters, [*model.roots, *model.outer], originals))
        if model.sharding.pipeline:
            self.measurements.keep_those_for_a_stage(self.coming)
        for note in model.sharding.notes():
            self.run.note(note)

    def _sounds_alarm(self, key: int, norms: NormReading, share: float, rate: object) -> bool:
        """Whether the step looks wrong, and the schedule allows a closer look."""
        modes = self.model.modes()
        self._trained_in_mode = modes[0]
        if not self.records:
            return False
        return self.planner.sounds_alarm(self.count, key, norms, share, modes, rate)

    def add_values(self, values: Mapping[str, float | Tensor]) -> None:
        """Add run-level values to the open step, which only its update could tell."""
        if self.latest is not None:
            self.latest.values.update(values)

    def after_update(self, applied: bool = True) -> None:
        """The optimizer has stepped, or the scaler has decided that it will not."""
        record, step, update, self._update = self.latest, self._open, self._update, None
        if record is None or step is None or update is None:
            return
        if applied and update.fresh:
            update.tracked.start(update.optimizer, step.count)
        self.measurements.tell("after_update", step, update, applied)
        if len(record.stepped) == 1:
            self._bindings = self.run.bind(self.model.numbering.trainer)
            record.bind(self._bindings)
            self.plan_next_step()
        record.add_work(step.deferred)
        if not record.settled and record.stepped.keys() >= self.model.expected:
            self._settle(record)
        record.rest()

    # Steps of the fast path

    def before_routine_update(self, step: RowValues | StepRecord) -> int:
        """``step`` is queued once the update has been made. Returns its number."""
        number = self._begin_step()
        self.coming.reuse_for_next(number + 1)
        self._open_routine = step
        return number

    def after_routine_update(self, now: float) -> int | None:
        """``now`` is by ``perf_counter``. Returns the step's number, unless it has been closed."""
        if (step := self._open_routine) is None:
            return None
        numbering = self.model.numbering
        if self.run.binds:
            self._bindings = self.run.bind(numbering.trainer)
        seconds, self._ended, self._open_routine = now - self._ended, now, None
        if isinstance(step, tuple):
            self.queue.add_row(numbering.last, seconds, step, self._bindings)
        else:
            step.close_as_routine(numbering.last, seconds, self._bindings)
            self.queue.add(step)
        return numbering.last

    # Sampling

    def plan_next_step(self) -> None:
        """Have it sampled, if that is due."""
        if not (self.records and self.planner.next_is_due(self.count)):
            return
        self.refresh()
        trace = self.activations.new_trace(hooked=not self._hooks.barred)
        self.coming.sample(trace)
        if trace and trace.hooked:
            self._hooks.add(self)

    def drop_sample(self) -> None:
        """Give up the sample that is planned for the next step."""
        self.coming = Step(self.coming.count, self.coming.number)
        self._hooks.remove(self)

    # The end of a step

    def interrupted(self) -> None:
        """Ctrl-C has struck in our own code, so what measurements have noted may be half done."""
        self._open = self._update = None
        self.drop_sample()

    def _settle(self, record: StepRecord, whole: bool = True) -> None:
        """``whole`` unless an optimizer's step raised."""
        whole = whole and self._open is not None
        step, self._open = self._open or Step(self.count, 0), None
        if whole and (self.is_on_this_thread or pytorch.is_inside_backward()):
            self.measurements.tell("finish", step)
        if step.sampled:
            self.activations.step_ended(step)
            self.planner.schedule.sampled(self.count, step.cost)
        now = time.perf_counter()
        if self._ended:
            record.values["step_time"] = self.step_seconds = now - self._ended
        self._ended = now
        record.add_work(step.deferred)
        record.settle(step.sampled)

    def report_step(self) -> None:
        """Tell the run, once the caller has put its own state in order."""
        if self.latest and self.latest.settled:
            self.run.stepped(self.planner.take_alarm())

    def close(self) -> None:
        """Nothing more belongs to the open step."""
        if self._open_routine:  # Its update has raised.
            self.after_routine_update(time.perf_counter())
        if (record := self.latest) is None:
            return
        if not record.settled:
            self._settle(record, whole=not record.busy)
        if (
            len(self.model.expected) > 1
            or len(record.stepped) > 1
            or len(self.model.optimizers) > 1
        ):
            self.model.expect(record.stepped)
        self.latest = self._open = self._update = None
        record.close()

    def end(self) -> None:
        """No step will follow."""
        self.close()
        if self.count:
            self.measurements.tell("closing", self.coming)
