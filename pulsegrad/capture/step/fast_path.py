"""The fast path: a routine step of a small model, where Python's own time is much of the cost.

It serves one optimizer and one backward pass on the CPU, with nothing sampled or scaled. It only
notes what it hears. At anything unusual it declines, and hands its notes over to the full path.
Both give the same windows, which tests/capture/test_fast_path.py holds.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Mapping, Set
from itertools import islice
from operator import attrgetter
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pulsegrad._private.pytorch import (
    compiled_call,
    foreach_norm,
    graph_task,
    is_autocasting,
    is_tracing,
    is_transforming,
    sequence_number,
)
from pulsegrad.capture.attribution.backward_passes import BackwardPasses
from pulsegrad.capture.attribution.optimizer_view import OptimizerView
from pulsegrad.capture.incidents.kept_passes import KeptPasses
from pulsegrad.capture.moments.calls import ModelCall, RandomState
from pulsegrad.capture.moments.update import Clip
from pulsegrad.capture.step.record import StepRecord
from pulsegrad.capture.step.recorder import StepRecorder
from pulsegrad.capture.tensors import graph
from pulsegrad.capture.tensors.norms import FEW, TINY, NormGroup, NormPlans, Values

_item = Tensor.item
_grad = attrgetter("grad")
_STEPS_AT_ONCE = 16
"""The histories learn from so many steps at once. Python is much quicker in a loop than on a single
call between two of torch's, when its code has dropped out of the processor's caches."""
_CPU = torch.device("cpu")

Begun = tuple[int, Tensor, int]
"""At the start of a call: the module's id, the random state and the number of the next node."""


class Clipping(NamedTuple):
    """A clipping of all the optimizer's gradients by their norm."""

    parameters: list[Tensor]
    norms: list[float]
    limit: float
    total: float


def batch_shape(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> object:
    """The shape of a call's first argument, if that is a tensor."""
    first = args[0] if args else next(iter(kwargs.values()), None)
    return first.shape if type(first) is Tensor and not first.is_nested else None


class FastPath:
    """Made from the record of a step that took the full path."""

    def __init__(
        self,
        recorder: StepRecorder,
        optimizer: Optimizer,
        last: StepRecord,
        plans: NormPlans,
        shapes: Set[object],
        tell_output: Callable[[int, object], None],
    ) -> None:
        self.recorder = recorder
        self.optimizer = weakref.ref(optimizer)
        self.last_count = recorder.next_full_step() - 1
        """It serves no step beyond this one."""
        self._ids = tuple(map(id, parameters := optimizer.param_groups[0]["params"]))
        self._parts = [part.ids for part in last.readings[0].parts]
        plan = plans.get(parameters)
        self._plan = None if plan.is_simple and self._parts == [self._ids] else plan
        """Needed if some gradients are large or absent."""
        self._arrangement = (*last.stepped.values(), None, *self._parts)
        self._rate = float(last.values["lr"])
        self._modes = recorder.model.modes()
        self._kept, self._judge = recorder.bad_steps.kept, recorder.bad_steps.judge
        self._key = id(optimizer)
        self._low, self._high = self._routine_norms()
        self._new_losses: list[float] = []
        self._new_norms: list[float] = []
        """Of the steps that the histories have yet to learn from."""
        self._tell_output = tell_output
        self._shapes = shapes
        """Of the first argument of each call. A batch of another size is looked at in full."""
        self.served_shapes: Set[object] = frozenset()
        """The same, once a step has been taken with them."""
        self._modules: dict[int, weakref.ref[nn.Module]] = {}
        """By id, the model or the parts of it whose calls the full path has shown to be plain."""
        self._is_over = self._leads_to_parameters = False
        # Notes on the present step.
        self._calls: dict[int, tuple[Any, ...]] = {}
        """By the module's id, in order."""
        self._output: object = None
        """Of the last of those."""
        self._loss: float | None = None
        self._end: graph.Node = None
        """A node of the model's that the loss leads to."""
        self._nodes: range | None = None
        """Those of the backward pass, unless the full path already knows of that."""
        self._clipping: Clipping | None = None

    @staticmethod
    def fits(recorder: StepRecorder, optimizer: Optimizer, last: StepRecord) -> bool:
        """Whether the next steps are likely to be as plain as this one."""
        if not recorder.is_plain:
            return False
        if len(last.readings) != 1 or len(last.losses) != 1 or len(optimizer.param_groups) != 1:
            return False
        (parts, _, clip), parameters = last.readings[0], optimizer.param_groups[0]["params"]
        return (
            type(last.losses[0]) is type(last.values.get("lr")) is float
            and len(parameters) <= FEW
            and not isinstance(optimizer, OptimizerView)
            and (clip is None or _is_plain_clipping(clip, parameters))
            and "loss_scale" not in last.values
            and len(parts) > 0
            and all(_are_ordinary(values) for _, values in parts)
            and math.isfinite(last.losses[0])
            and all(type(p) is torch.nn.Parameter and p.is_cpu for p in parameters)
            and all(p.dtype is torch.float32 for p in parameters)
        )

    # The model's calls

    def takes_call(self, call: ModelCall) -> bool:
        """For a training call of the model that came the full way. The next may come quicker."""
        if batch_shape(call.args, call.kwargs) not in self._shapes:
            return False
        # The loop may have dropped a batch, whose traces only the full path looks for.
        if any(made.module is call.module for made in self.recorder.coming.calls):
            return False
        if not (call.compiled or call.autocast or "forward" in vars(call.module)):
            self._modules[id(call.module)] = call.reference
        self.recorder.coming.add_call(call)
        return True

    def begin_call(self, module: nn.Module, args: Any, kwargs: Any) -> Begun | None:
        """What ``end_call`` needs, or None if this is not the module's one ordinary call."""
        if (
            (known := self._modules.get(key := id(module))) is None
            or known() is not module
            or key in self._calls
            or self._loss is not None
            or not torch.is_grad_enabled()
            or batch_shape(args, kwargs) not in self._shapes
            or self.recorder.thread != get_ident()
            or is_autocasting()
            or graph_task() != -1
            or self._kept.lines.wanted
            or self.recorder.coming.calls
            or is_tracing()
            or is_transforming()
            or compiled_call(module)
        ):
            return None
        return key, torch.default_generator.get_state(), sequence_number()

    def end_call(self, begun: Begun, args: Any, kwargs: Any, output: object) -> None:
        """The call has returned."""
        self._calls[begun[0]] = begun, sequence_number(), args, kwargs, output
        self._output = output
        if self._is_over:
            self.tell_calls()

    def tell_calls(self) -> None:
        """Give the full path the calls that this has noted."""
        noted, self._calls, self._output = self._calls, {}, None
        if self.recorder.thread != get_ident():
            return
        for (key, state, first_node), last_node, args, kwargs, output in noted.values():
            random_state = RandomState(state, _CPU, None)
            call = ModelCall(self._modules[key], args, kwargs, random_state, None, False)
            self._kept.add_call(call, range(first_node, last_node), output)
            self.recorder.coming.add_call(call)
            if self._loss is None:
                self._tell_output(key, output)

    # The backward pass, the clipping and the update

    def take_loss(self, loss: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """For ``loss.backward()``, if it is the step's first."""
        if self._loss is not None or type(loss) is not Tensor or not args or args[0] is not None:
            return False
        if kwargs.get("inputs") is not None or (node := loss.grad_fn) is None:
            return False
        try:
            value = _item(loss)
        except RuntimeError:  # It is not one real number, which backward will complain of.
            return False
        if type(value) is not float or not -math.inf < value < self._judge.losses.bar:
            return False
        if self.recorder.thread != get_ident():
            return False
        # Once it is known to lead on to a parameter, the walk can end at the model's output.
        output = self._output if self._leads_to_parameters else None
        stop = output.grad_fn if type(output) is Tensor else None
        if (end := graph.follow_first_inputs(node, stop)) is not stop:
            if id(getattr(end, "variable", None)) not in self.recorder.model.reach:
                return False
            self._leads_to_parameters = True
        self._loss, self._end = value, end
        self._nodes = self._kept.spare_pass(value)
        if self._nodes is None:
            self.tell_calls()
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
            or limit == math.inf
            or tuple(map(id, parameters)) != self._ids
            or self.recorder.thread != get_ident()
        ):
            return False
        # A loop may skip a step for an unusual norm, which only the full path notices.
        norms = self._read(parameters)
        if norms is None or not self._low <= math.hypot(*norms) <= self._high:
            return False
        self._clipping = Clipping(parameters, norms, float(limit), _item(total))
        return True

    def _read(self, parameters: list[Tensor]) -> list[float] | None:
        """Their gradients' norms, unless some are missing or too small to trust."""
        grads = list(map(_grad, parameters))
        if self._plan is None:
            try:
                norms = list(map(_item, foreach_norm(grads)))
            except (TypeError, RuntimeError):  # A gradient is missing or sparse.
                return None
        else:
            parts = self._plan.read(grads)
            if [part.ids for part in parts] != self._parts:
                return None
            norms = [norm for part in parts for norm in part.values]
        return norms if min(norms) > TINY else None

    def take_step(self, optimizer: Optimizer) -> bool:
        """Before the update."""
        if self._loss is None or self.optimizer() is not optimizer:
            return False
        recorder, groups, clipping = self.recorder, optimizer.param_groups, self._clipping
        parameters, rate = groups[0]["params"], groups[0]["lr"]
        if (
            recorder.coming.deferred.jobs
            or len(groups) != 1
            or type(rate) is not float
            or not 0 < rate <= 2 * self._rate
            or tuple(map(id, parameters)) != self._ids
            or parameters[0].dtype is not torch.float32
            or not parameters[0].is_cpu
            or recorder.model.modes() != self._modes
            or (not optimizer.state and recorder.model.optimizers[id(optimizer)].stateful)
        ):
            return False
        if (norms := clipping.norms if clipping else self._read(parameters)) is None:
            return False
        if not self._low <= (total := math.hypot(*norms)) <= self._high:
            return False
        self._new_losses.append(self._loss)
        self._new_norms.append(total)
        if self._nodes is None:
            recorder.bad_steps.routine_step()
        clipped = (clipping.limit, clipping.total) if clipping else (None, None)
        recorder.before_routine_update((self._loss, rate, *clipped, *norms), self._arrangement)
        self._calls.clear()
        self._output = self._loss = self._end = self._clipping = None
        self._rate, self.served_shapes = rate, self._shapes
        if len(self._new_norms) >= _STEPS_AT_ONCE:
            self.update_histories()
        return True

    def update_histories(self) -> None:
        """Have those that judge steps learn from the latest ones."""
        losses, self._new_losses = self._new_losses, []
        totals, self._new_norms = self._new_norms, []
        self._judge.losses.learn(*losses)
        self._judge.norms(self._key).learn(*totals)
        self.recorder.trigger.learn(self._key, totals, self._rate)
        self._low, self._high = self._routine_norms()

    def _routine_norms(self) -> tuple[float, float]:
        """Between these two, a gradient norm is neither sampled nor looked into."""
        low, high = self.recorder.trigger.usual_range(self._key)
        return low, min(high, self._judge.norms(self._key).bar)

    def hand_over(self, passes: BackwardPasses) -> Clip | None:
        """Give the full path the calls and the pass that this has noted. Returns the clipping."""
        self._is_over = True
        self.tell_calls()
        loss, end, self._loss, self._end = self._loss, self._end, None, None
        if loss is None or (leaf := graph.first_leaf(end)) is None:
            return None
        if self._nodes is None:
            kept = self._kept.take_routine()
        else:
            kept = self._kept.keep_spared(self._nodes, loss)
            self.recorder.coming.add_pass()
        passes.add_finished(loss, leaf, self.recorder.thread, {KeptPasses: kept})
        if (clipping := self._clipping) is None:
            return None
        norms = iter(clipping.norms)
        parts = [NormGroup(ids, list(islice(norms, len(ids)))) for ids in self._parts]
        clip = Clip(frozenset(self._ids), parts, clipping.limit, clipping.total, frozenset(), False)
        if self.recorder.is_on_this_thread:
            clip.remember(clipping.parameters)
        return clip


def _are_ordinary(norms: Values) -> bool:
    return type(norms) is list and min(norms) > TINY and sum(norms) < math.inf


def _is_plain_clipping(clip: Clip, parameters: list[Tensor]) -> bool:
    is_by_norm = clip.max_norm is not None and clip.max_norm < math.inf
    return is_by_norm and not clip.read_late and clip.ids == set(map(id, parameters))
