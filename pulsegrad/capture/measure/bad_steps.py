"""Judges each step just before its update, and has the bad ones looked into."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from pulsegrad._util.devices import unless_device_fails
from pulsegrad.capture.attribution.optimizer_view import OptimizerView
from pulsegrad.capture.incidents.evidence import Evidence
from pulsegrad.capture.incidents.history import Level
from pulsegrad.capture.incidents.investigator import BadStep, Investigator
from pulsegrad.capture.incidents.kept_passes import KeptCall, KeptPass, KeptPasses
from pulsegrad.capture.incidents.protection import Action, Judge, Protection
from pulsegrad.capture.incidents.readings import WeightCopy, step_loss
from pulsegrad.capture.incidents.second_run import is_finite
from pulsegrad.capture.moments.loaders import Loaders
from pulsegrad.capture.moments.measurement import MeasuredRun, Measurement, When
from pulsegrad.capture.moments.step import Step
from pulsegrad.capture.moments.update import GradientNorms, NormReading, Update
from pulsegrad.records import Note
from pulsegrad.store.incidents import EVENT, Incident

_NO_ACTION = Action()
_HUGE_LOSS = 1e12
"""A finite loss of this size may well have gradients whose squares overflow float32."""
_UPDATED = "on a device the gradient norm is known only after the update, which spoiled the weights"
_APART = Note(
    "coverage",
    "skip",
    "loss spikes are not skipped: the ranks are not known to step together, so they cannot agree",
)
_OWN_UPDATE = Note(
    "coverage",
    "skip",
    "skip= leaves nothing out here: no torch.optim optimizer's step applies the update",
)


class _Facts(NamedTuple):
    """One optimizer's part of a step."""

    number: int
    optimizer: int
    passes: Sequence[KeptPass]
    earlier: Sequence[KeptCall]
    loss: float | None
    usual_loss: float
    loss_level: Level
    norms: NormReading
    has_scaler: bool
    batch_share: float


class _Held:
    """The passes of one step, for all its optimizers."""

    def __init__(self) -> None:
        self.passes: list[KeptPass] = []


class BadSteps(Measurement):
    """Reports ``incident``, and says what ``skip`` and ``stop_on`` make of each update.

    The loss is known before the update on any device. The gradient norm is known then only if the
    device has caught up, or if the user has asked for protection; otherwise one step later.
    """

    name = "bad steps"
    when = When.UNLESS_ROUTINE
    all_ranks = True
    taps = (KeptPasses, Loaders)

    def __init__(self, run: MeasuredRun) -> None:
        super().__init__(run)
        self.outbox: deque[Evidence] = deque(maxlen=32)
        """For the worker to store."""
        self.judge = Judge()
        self.kept = run.tap(KeptPasses)
        self._investigator, self._weights = Investigator(run), WeightCopy()
        self._protection: Protection | None = None
        if run.settings.skip or run.settings.stop_on:
            self._protection = Protection(run.settings, self.model.sharding)
            self.when, self.kept.buffers.on = When.EVERY_STEP, True
        self._action = _NO_ACTION
        self._late: dict[int, _Facts] = {}
        self._earlier: Sequence[KeptCall] = ()
        self._reported: int | None = None
        """The latest step that was looked into."""
        self._news = self._spoiled = False
        """Whether a NaN has reached the weights, after which every step has one."""

    # What the recorder and ``OnUpdate`` ask.

    def take_action(self) -> Action:
        """What to do about the update whose gradients were just read."""
        action, self._action = self._action, _NO_ACTION
        return action

    def take_news(self) -> bool:
        """Whether a step has been looked into since this was last asked."""
        news, self._news = self._news, False
        return news

    def restore_buffers(self) -> None:
        """Undo what this step's forward passes did to running statistics."""
        self.kept.buffers.restore(self.model.index.all_modules)

    def routine_step(self) -> None:
        """A step whose numbers are known, and whose pass was kept, has taken the fast path."""
        if routine := self.kept.take_routine():
            self._earlier = routine.without_graph().calls

    def keep_sound_calls(self, calls: Sequence[KeptCall]) -> None:
        """For a routine step whose pass was not kept: its calls, without their graphs."""
        self._earlier = calls

    def put_off_routine(
        self, number: int, key: int, norms: NormReading, parameters: list[Tensor]
    ) -> None:
        """A step whose norms are still on a device has taken the fast path."""
        kept = self.kept.take_routine()
        assert kept is not None
        usual, level = self.judge.losses.mean, self.judge.loss_level(loss := kept.loss)
        facts = _Facts(number, key, [kept], self._earlier, loss, usual, level, norms, False, 1.0)
        self._put_off(facts, parameters)

    def catch_up(self, key: int) -> bool:
        """Judge the step that was put off, if any. False if it may be bad, and is left as it was."""
        if (late := self._late.get(key)) is None:
            return True
        total = late.norms.total() if late.norms.wait() else None
        if total is None or not total * late.batch_share < self.judge.norms(key).bar:
            return False
        self._learn_from(self._late.pop(key))
        return True

    def _learn_from(self, facts: _Facts) -> None:
        """For a step that is known to be sound."""
        self.judge.norm_level(facts.optimizer, facts.norms.total(), facts.batch_share)
        self._spoiled = False
        if facts.passes:
            self._earlier = facts.passes[-1].without_graph().calls

    # Moments.

    def gradients(self, step: Step, update: Update) -> None:
        with unless_device_fails():
            self._see(step, update)

    def _see(self, step: Step, update: Update) -> None:
        key = id(update.optimizer)
        norms = update.reading
        if self._protection:
            readings = update.norms or self._own_norms(update)
            norms = NormReading(readings, update.scale, may_wait=True)
            norms.total()  # This is the wait that leaves the device idle. The loss comes with it.
        if (late := self._late.pop(key, None)) is not None and late.norms.wait():
            self._judge_late(step, late, update.parameters)
        noted = [item.notes.get(KeptPasses) for item in update.passes if not item.relay]
        passes = [kept for kept in noted if kept is not None]
        loss = step_loss(passes) if len(passes) == len(noted) else None
        self.run.tap(Loaders).expect(len(noted))
        held = step.part(_Held)
        held.passes += passes
        passes = passes or held.passes  # An earlier optimizer of this step has claimed them.
        # The first loss is read before its scaler is known.
        is_comparable = update.first and not (update.scale and step.count == 1)
        usual = self.judge.losses.mean
        # A short batch is noisy, so the detectors count only its share of a leap. ``skip`` does not.
        share = 1.0 if self._protection else update.batch_share
        judged = loss if share == 1 or loss is None else usual + share * (loss - usual)
        level = self.judge.loss_level(judged if is_comparable else None)
        has_scaler = update.scale is not None
        facts = _Facts(
            step.number, key, passes, self._earlier, loss, usual, level, norms, has_scaler, share
        )
        if self._protection:
            self._protect(self._protection, facts, update, is_comparable)
        if self._protection or level or not _is_finite(loss) or norms.ready:
            self._judge(step, facts, update.parameters)
        else:
            self._put_off(facts, update.parameters)

    def finish(self, step: Step) -> None:
        for kept in step.part(_Held).passes:
            kept.release()
        if self._protection:
            self.kept.buffers.next_step(self.model.index.all_modules)

    # Judging.

    def _own_norms(self, update: Update) -> list[GradientNorms]:
        """Under a sharding scheme whose norms the run does not record, protection needs them still."""
        if not update.parameters:
            return []
        grads = [parameter.grad for parameter in update.parameters]
        return [GradientNorms(self.run.plans.get(update.parameters).read(grads))]

    def _protect(self, protection: Protection, facts: _Facts, update: Update, first: bool) -> None:
        if protection.misses_spikes:
            self.run.note(_APART)
        parameters = update.parameters
        if isinstance(view := update.optimizer, OptimizerView):
            parameters = list(view.originals().values())  # Master weights may be off the device.
            if view.scaler_key is None and self.run.settings.skip:
                self.run.note(_OWN_UPDATE)
                protection.give_up_skipping()
        if parameters:
            values, device = (facts.loss, facts.norms.total()), parameters[0].device
            self._action = protection.decide(
                facts.number, facts.optimizer, values, first, facts.has_scaler, device
            )
        # Running statistics are each rank's own, and a loss scaler does not guard them.
        is_spoiled = "non_finite" in self.run.settings.skip and not _is_finite(facts.loss)
        if self._action.skip or self._action.is_spoiled or is_spoiled:
            self.restore_buffers()

    def _put_off(self, facts: _Facts, parameters: list[Tensor]) -> None:
        passes = [kept.without_graph() for kept in facts.passes]
        if len(self._late) < 8:
            self._late[facts.optimizer] = facts._replace(passes=passes)
        if len(self.model.optimizers) == 1 and not self.model.hides_gradients:
            self._weights.take(parameters)

    def _judge_late(self, step: Step, facts: _Facts, parameters: list[Tensor]) -> None:
        if (bad := self._bad_step(facts)) is None:
            return
        bad.has_weights = len(self.model.optimizers) == 1 and self._weights.is_of(parameters)
        if not bad.has_weights and bad.incident.kind == "non_finite":
            bad.obstacle = _UPDATED
        with self._weights.put_back(parameters) if bad.has_weights else nullcontext():
            self._report(step, self._investigator.look_into(bad))

    def _judge(self, step: Step, facts: _Facts, parameters: list[Tensor]) -> None:
        if (bad := self._bad_step(facts)) is not None:
            bad.has_weights = len(step.optimizers) == 1
            found = self._investigator.look_into(bad)
            incident = self._blame_optimizer(found.incident, parameters)
            self._report(step, found._replace(incident=incident))

    def _bad_step(self, facts: _Facts) -> BadStep | None:
        """None for a step that is sound, or not worth a look."""
        norm, usual = facts.norms.total(), self.judge.norms(facts.optimizer).usual
        level = self.judge.norm_level(facts.optimizer, norm, facts.batch_share)
        skipped = self._action.skip
        # A loss scaler looks for overflows on purpose, and skips those updates.
        spoils = not _is_finite(norm) and not facts.has_scaler
        was_spoiled, self._spoiled = self._spoiled, spoils and not skipped
        where = "unobserved"
        if (spoils and (skipped or not _may_only_be_huge(facts))) or not _is_finite(facts.loss):
            kind, level = "non_finite", Level.USUAL if was_spoiled else Level.BAD
        elif facts.loss_level:
            kind, level, usual = "loss_spike", facts.loss_level, facts.usual_loss
        elif self._action.skipped_for in ("non_finite", "loss_spike"):
            # This rank's own values are sound, so the cause is on another.
            kind, where, usual = self._action.skipped_for, "elsewhere", facts.usual_loss
        else:
            kind = "grad_explosion"
        if facts.number == self._reported:
            return None
        if not (level or skipped):
            if facts.passes and not was_spoiled:
                self._earlier = facts.passes[-1].without_graph().calls
            return None
        incident = Incident(
            step=facts.number,
            kind=kind,
            where=where,
            rank=self.model.sharding.rank,
            world_size=self.model.sharding.ranks,
            loss=facts.loss,
            grad_norm=norm,
            usual=None if kind == "non_finite" else usual,
            severe=skipped or level is Level.BAD,
            skipped=skipped,
        )
        has_time = self._investigator.has_time_for(incident)
        return BadStep(incident, facts.passes, facts.earlier) if has_time else None

    def _blame_optimizer(self, incident: Incident, parameters: list[Tensor]) -> Incident:
        """Weights that are bad after a sound step were spoiled by its update, if they look it."""
        previous = self.model.numbering.previous
        if incident.where != "weight" or previous is None:
            return incident
        bad = [parameter for parameter in parameters if not is_finite(parameter)]
        states = [o.state.get(p, {}) for o in self.model.live_optimizers() for p in bad]
        kept = [value for state in states for value in state.values() if isinstance(value, Tensor)]
        is_narrow = any(parameter.element_size() < 4 for parameter in bad)
        if len(bad) > 2 or is_narrow or not all(map(is_finite, kept)):
            place = {"module": None, "operation": "", "source": None, "library_source": None}
            return replace(incident, step=previous, where="optimizer", code={}, **place)  # type: ignore[arg-type]
        return incident

    def _report(self, step: Step, found: Evidence) -> None:
        incident = found.incident
        step.event(EVENT, [incident.module] if incident.module else (), incident.event_data())
        self.outbox.append(found)
        self._news, self._reported = True, incident.step


def _is_finite(value: float | None) -> bool:
    return value is None or math.isfinite(value)


def _may_only_be_huge(facts: _Facts) -> bool:
    """Whether a huge loss explains an infinite norm. A device sums the squares in float32."""
    is_huge = facts.loss_level is Level.BAD and abs(facts.loss or 0.0) > _HUGE_LOSS
    return is_huge and not facts.norms.on_host and facts.norms.total() == math.inf
