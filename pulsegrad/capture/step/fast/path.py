"""What the fast path does alike on every device: it follows a step, and knows a plain one."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections.abc import Set
from itertools import islice
from math import inf, nan
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, float32, nn
from torch.optim import Optimizer

from pulsegrad._private.pytorch import sequence_number, version
from pulsegrad._util.tensor_ref import TensorRef
from pulsegrad.capture.attribution.backward_passes import BackwardPasses, SeenGradient
from pulsegrad.capture.attribution.model_search import parameters_of
from pulsegrad.capture.attribution.optimizer_view import OptimizerView
from pulsegrad.capture.attribution.optimizers import rate_stats
from pulsegrad.capture.incidents.kept_passes import KeptPasses
from pulsegrad.capture.moments.update import Clip
from pulsegrad.capture.step.fast.full_steps import is_tiny, next_full_step
from pulsegrad.capture.step.fast.known_steps import KnownSteps
from pulsegrad.capture.step.fast.noted_calls import NotedCalls
from pulsegrad.capture.step.loop_skips import LoopSkips
from pulsegrad.capture.step.record import StepRecord
from pulsegrad.capture.step.recorder import StepRecorder
from pulsegrad.capture.tensors import graph
from pulsegrad.capture.tensors.norms import Ids, NormGroup, NormPlans

grad_of = attrgetter("grad")

_KEEP_EVERY = 8
"""Of tiny steps, only one in so many has its calls kept. A spike is laid to its batch or to the model
by the output for such a call, and while a model learns quickly that one must be recent."""
_STEPS_AT_ONCE = 16
"""The histories learn from so many steps at once. Python is much quicker in a loop than on a single
call between two of torch's, when its code has dropped out of the processor's caches."""

# These are plain tuples, which are the quickest to make.
KnownNorms = tuple[list[float], float, float | None]
"""A step's gradient norms on the host: each one, that of all, and the one that a clipping goes by."""
UnreadNorms = tuple[Tensor, None, Tensor | None]
"""The same on a device that is behind, where that of all is not worked out."""
Norms = KnownNorms | UnreadNorms


class Surroundings(NamedTuple):
    """What a path works with."""

    recorder: StepRecorder
    plans: NormPlans
    skips: LoopSkips
    shapes: Set[object]
    """Of the first argument of each call. A batch of another size is looked at in full."""


class FastPath(ABC):
    """Made from the record of a step that took the full path. A subclass reads the numbers."""

    def __init__(self, optimizer: Optimizer, last: StepRecord, around: Surroundings) -> None:
        self.recorder = recorder = around.recorder
        self.optimizer = weakref.ref(optimizer)
        self.planner, self._model, self.thread = recorder.planner, recorder.model, recorder.thread
        self._last_count = next_full_step(recorder.count, recorder.step_seconds) - 1
        """It serves no step beyond this one."""
        self._keep_every = _KEEP_EVERY if is_tiny(recorder.step_seconds) else 1
        self._key = id(optimizer)
        self._ids = tuple(map(id, parameters := parameters_of(optimizer)))
        self._group_count = len(optimizer.param_groups)
        self._rate_stats = rate_stats(last.values)
        """The statistics that hold the learning rate, which is the same in all groups."""
        self._device: torch.device = parameters[0].device
        self.is_on_device: bool = self._device.type != "cpu"
        self._parts = [part.ids for part in last.readings[0].parts]
        self._plans = around.plans
        self._prepare_to_read(parameters, self._ids)
        self._known = KnownSteps(recorder, self._key)
        counted = tuple(last.stepped.values())
        recorder.queue.expect_rows(self._model.index, counted, self._parts, self._rate_stats)
        self._rate = float(last.values["lr"])
        self._modes = self._model.modes()
        self._kept, self._skips = recorder.bad_steps.kept, around.skips
        self._shapes = around.shapes
        self.served_shapes: Set[object] = frozenset()
        """The shapes of its batches, once a step has been taken with them."""
        self._leaf: TensorRef[Tensor] | None = None
        """A parameter that the loss is known to lead to."""
        self._loss_operations: int | None = None
        """How many nodes that loss had, after the model's last call."""
        # Notes on the present step.
        self.calls = NotedCalls(recorder, around.skips, around.shapes, self._device)
        self._loss: float | Tensor | None = None
        self._gradient: SeenGradient | None = None
        """That parameter's, where it takes this to tell that the loop has cleared it."""
        self._spared_nodes: range | None = None
        """Those of the backward pass, if ``KeptPasses`` was spared from keeping it."""
        self._clipping: tuple[float, Norms] | None = None
        """The limit to which all gradients were clipped, and their norms before that."""
        self.may_be_skipped = False
        """Whether the norm that the clipping went by may make the loop leave the step out."""
        self._sleep()

    @classmethod
    def fits(cls, recorder: StepRecorder, optimizer: Optimizer, last: StepRecord) -> bool:
        """Whether the next steps are likely to be as plain as this one."""
        is_due = next_full_step(recorder.count, recorder.step_seconds) == recorder.count + 1
        if is_due or not recorder.is_plain:
            return False
        if not last.settled:  # It awaits an optimizer that is gone. Only the full path can end it.
            return False
        if len(last.readings) != 1 or len(last.losses) != 1:
            return False
        (parts, _, clip), parameters = last.readings[0], parameters_of(optimizer)
        return (
            type(rate := last.values.get("lr")) is float
            and _all_have(optimizer.param_groups, rate)
            and not isinstance(optimizer, OptimizerView)
            and (clip is None or _is_plain_clipping(clip, parameters))
            and "loss_scale" not in last.values
            and len(parts) > 0
            and all(type(p) is nn.Parameter and p.dtype is float32 for p in parameters)
            and len({p.device for p in parameters}) == 1
            and cls.can_read(last, parameters)
        )

    def _prepare_to_read(self, parameters: list[Tensor], ids: Ids) -> bool:
        """False if some of the optimizer's parameters are not among these.

        A loop may clip all the model's parameters, frozen ones too, in another order than the groups'.
        """
        if not (plan := self._plans.get(parameters)).ids.issuperset(self._ids):
            return False
        self._plan, self._read_ids = plan, ids
        self._has_all_gradients = self._parts == [ids]
        """Whether each of them has one, and a routine step reads them all in this order."""
        return True

    # What depends on the device

    @staticmethod
    @abstractmethod
    def can_read(last: StepRecord, parameters: list[Tensor]) -> bool:
        """Whether it can serve the step after this one, on the device of these parameters."""

    @abstractmethod
    def _read_loss(self, loss: Tensor) -> float | Tensor | None:
        """Its value. None if the full path must see it."""

    @abstractmethod
    def _read_norms(self, parameters: list[Tensor], total: Tensor | None) -> Norms | None:
        """Those of their gradients. None if the full path must see them.

        ``total`` is given if they are about to be clipped.
        """

    def _put_off(self, norms: UnreadNorms, parameters: list[Tensor], rate: float) -> bool:
        """Begin a routine update whose norms are judged later. False if the full path must take it."""
        return False

    def leave(self) -> None:
        """It takes no further step."""
        self.recorder.planner.trigger.learn_rate(self._key, self._rate)
        self._known.update_histories()
        self._pass_on_sound_calls()

    def before_full_call(self) -> None:
        """A model is about to be called the full way."""
        # Before the call, since the notes may hold the graph of one that the loop has dropped.
        if torch.is_grad_enabled():
            self.calls.tell()

    def wake(self) -> bool:
        """After the step at which the planner wakes. False if the full path must take the next."""
        recorder = self.recorder
        recorder.plan_next_step()
        if recorder.coming.sampled or recorder.count >= self._last_count:
            return False
        if len(self._known.new) >= 2 * _STEPS_AT_ONCE:
            self._known.update_histories()
        self._sleep()
        return True

    def _sleep(self) -> None:
        until_learning = _STEPS_AT_ONCE - len(self._known.new) // 2
        self.planner.sleep(min(self._last_count, self.recorder.count + until_learning))

    def _pass_on_sound_calls(self) -> None:
        if calls := self.calls.take_sound():
            self.recorder.bad_steps.keep_sound_calls(calls)

    # The backward pass, the clipping and the update

    def take_loss(self, loss: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """For ``loss.backward()``, if it is the step's first."""
        if self._loss is not None or type(loss) is not Tensor or not args or args[0] is not None:
            return False
        if kwargs.get("inputs") is not None:
            return False
        # A loss of as many operations as one that led to the model is taken to lead there too.
        operations = self.calls.spend(next_node := sequence_number())
        if operations is None or operations != self._loss_operations:
            leaf = graph.first_leaf(loss.grad_fn) if loss.grad_fn else None
            if leaf is None or id(leaf) not in self._model.reach:
                return False
            self._leaf, self._loss_operations = TensorRef(leaf), operations
        if (value := self._read_loss(loss)) is None:
            return False
        self._loss, self._spared_nodes = value, None
        if type(value) is float:
            self._spared_nodes = self._kept.spare_pass(value, operations, next_node)
        if self._spared_nodes is None:
            self.calls.tell()
            self._skips.forget_output()
            self._kept.keep_routine(loss, value)
            self.recorder.coming.add_pass()
        return True

    def take_clipping(self, parameters: list[Tensor], limit: Any, total: Any) -> bool:
        """Before gradients are clipped by their norm, ``total``."""
        if (
            self._loss is None
            or self._clipping is not None
            or type(total) is not Tensor
            or type(limit) not in (float, int)
            or limit == inf
        ):
            return False
        ids = tuple(map(id, parameters))
        if ids != self._read_ids and not self._prepare_to_read(parameters, ids):
            return False
        if (norms := self._read_norms(parameters, total)) is None:
            return False
        self._clipping = float(limit), norms
        self.may_be_skipped = self._skips.may_be_bad(norms[2])
        return True

    def watch_gradients(self) -> None:
        """They have been made or clipped, and the loop may now clear them."""
        leaf = self._leaf() if self._leaf else None
        if leaf is None or (grad := leaf.grad) is None:
            return
        self._gradient = TensorRef(grad), version(grad)
        if self._clipping is None:
            if type(self._loss) is not float:  # One that is known is finite.
                self._skips.watch([leaf], self._loss, None, {})
        elif self.may_be_skipped:
            self._skips.watch([leaf], None, self._clipping[1][2], {})

    def take_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> bool:
        """Before the update. ``args`` begins with the optimizer."""
        loss, recorder, model = self._loss, self.recorder, self._model
        if loss is None or self.optimizer() is not optimizer:
            return False
        if (kwargs or len(args) > 1) and not _gives_no_closure(args, kwargs):
            return False
        groups = optimizer.param_groups
        parameters, rate = groups[0]["params"], groups[0]["lr"]
        if len(groups) > 1:
            if not _all_have(groups, rate):
                return False
            parameters = parameters_of(optimizer)
        if (
            recorder.coming.deferred.jobs
            or len(groups) != self._group_count
            or type(rate) is not float
            or not 0.0 < rate <= 2.0 * self._rate
            or tuple(map(id, parameters)) != self._ids
            or parameters[0].dtype is not float32
            or parameters[0].device != self._device
            or model.modes() != self._modes
            or (model.numbering.driver and model.numbering.has_gone_back())
            or (not optimizer.state and model.optimizers[self._key].stateful)
        ):
            return False
        norms: Norms | None
        if self._clipping:
            limit, norms = self._clipping
        else:
            if self._read_ids is not self._ids:
                self._prepare_to_read(parameters, self._ids)
            limit, norms = nan, self._read_norms(parameters, None)
        if norms is None:
            return False
        if norms[1] is not None and type(loss) is float:
            each, whole, clipped_by = norms
            self._known.new += loss, whole
            if self._spared_nodes is None:
                self.calls.forget_sound()
                recorder.bad_steps.routine_step()
            elif not recorder.count % self._keep_every:
                self.calls.keep_as_sound()
                recorder.bad_steps.keep_sound_calls(())  # These replace them, in ``leave``.
            total = nan if clipped_by is None else clipped_by
            recorder.before_routine_update((loss, rate, limit, total, *each))
        elif norms[1] is not None or not self._put_off(norms, parameters, rate):
            return False
        if self._clipping or self.is_on_device:
            self._skips.stepped(norms[2])
        self.calls.forget()
        self._loss = self._clipping = None
        self._rate, self.served_shapes = rate, self._shapes
        return True

    def _as_parts(self, norms: Norms) -> list[NormGroup]:
        """The same, as the full path holds them."""
        if isinstance(each := norms[0], Tensor):
            return [NormGroup(self._parts[0], each)]
        rest = iter(each)
        return [NormGroup(ids, list(islice(rest, len(ids)))) for ids in self._parts]

    def _clip(self) -> Clip | None:
        """The present step's clipping, as the full path holds it."""
        if self._clipping is None:
            return None
        limit, norms = self._clipping
        clipped_by = norms[2]
        assert clipped_by is not None
        parts = self._as_parts(norms)
        return Clip(self._plan.ids, parts, limit, clipped_by, frozenset(), False)

    def hand_over(self, passes: BackwardPasses) -> Clip | None:
        """Give the full path the calls and the pass that this has noted. Returns the clipping."""
        self.calls.close()
        loss, self._loss = self._loss, None
        if loss is None or self._leaf is None or (leaf := self._leaf()) is None:
            return None
        if self._spared_nodes is not None:
            self._kept.keep_spared(self._spared_nodes, float(loss))
            self.recorder.coming.add_pass()
        kept = self._kept.take_routine()
        passes.add_finished(loss, leaf, self._gradient, self.recorder.thread, {KeptPasses: kept})
        if (clip := self._clip()) and self.recorder.is_on_this_thread:
            clip.remember([leaf])
        return clip


def _all_have(groups: list[dict[str, Any]], rate: object) -> bool:
    """Groups often differ only in their weight decay."""
    return all(
        type(own := group.get("lr")) is type(rate) is float and own == rate for group in groups
    )


def _gives_no_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the call is ``step(None)`` or ``step(closure=None)``, as Accelerate makes it."""
    given = [*args[1:], *kwargs.values()]
    return len(given) == 1 and given[0] is None and kwargs.keys() <= {"closure"}


def _is_plain_clipping(clip: Clip, parameters: list[Tensor]) -> bool:
    is_by_norm = clip.max_norm is not None and clip.max_norm < inf
    return is_by_norm and not clip.read_late and clip.ids >= set(map(id, parameters))
