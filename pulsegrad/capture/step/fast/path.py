"""What the fast path does alike on every device: it follows a step's calls, and knows a plain one."""

from __future__ import annotations

import math
import weakref
from abc import ABC, abstractmethod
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
    graph_task,
    is_autocasting,
    is_tracing,
    is_transforming,
    sequence_number,
)
from pulsegrad.capture.attribution.backward_passes import BackwardPasses, SeenGradient
from pulsegrad.capture.attribution.optimizer_view import OptimizerView
from pulsegrad.capture.incidents.kept_passes import KeptPasses, kept_outputs
from pulsegrad.capture.moments.calls import ModelCall, RandomState
from pulsegrad.capture.moments.update import Clip
from pulsegrad.capture.step.fast.full_steps import next_full_step
from pulsegrad.capture.step.fast.known_steps import KnownSteps
from pulsegrad.capture.step.loop_skips import LoopSkips
from pulsegrad.capture.step.record import StepRecord
from pulsegrad.capture.step.recorder import StepRecorder
from pulsegrad.capture.tensors import graph
from pulsegrad.capture.tensors.norms import FEW, NormGroup, NormPlans

grad_of = attrgetter("grad")

# These two are plain tuples, since one of each is made at every step.
Begun = tuple[int, Tensor, Tensor | None, int]
"""At the start of a call: the module's id, the random states of the CPU and of any device, and the
number of the next node."""
Gradients = tuple[Any, float | None, Any]
"""Each gradient's norm, the norm of all, and the norm that any clipping goes by. While they are on
a device, the first and the last are tensors and the second is None."""


class Surroundings(NamedTuple):
    """What a path works with."""

    recorder: StepRecorder
    plans: NormPlans
    skips: LoopSkips
    shapes: Set[object]
    """Of the first argument of each call. A batch of another size is looked at in full."""


def batch_shape(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> object:
    """The shape of a call's first argument, if that is a tensor."""
    first = args[0] if args else next(iter(kwargs.values()), None)
    return first.shape if type(first) is Tensor and not first.is_nested else None


class FastPath(ABC):
    """Made from the record of a step that took the full path. A subclass reads the numbers."""

    is_on_device = False

    def __init__(self, optimizer: Optimizer, last: StepRecord, around: Surroundings) -> None:
        self.recorder = recorder = around.recorder
        self.optimizer = weakref.ref(optimizer)
        self.last_count = next_full_step(recorder.count, recorder.step_seconds) - 1
        """It serves no step beyond this one."""
        self._key = id(optimizer)
        self._ids = tuple(map(id, parameters := optimizer.param_groups[0]["params"]))
        self._device: torch.device = parameters[0].device
        self._parts = [part.ids for part in last.readings[0].parts]
        self._plan = around.plans.get(parameters)
        self._known = KnownSteps(recorder, self._key, (*last.stepped.values(), None, *self._parts))
        self._device_state: Callable[[], Tensor] | None = None
        """Reads the random state of the model's device, unless that is the CPU."""
        self._rate = float(last.values["lr"])
        self._modes = recorder.model.modes()
        self._kept, self._skips = recorder.bad_steps.kept, around.skips
        self._shapes = around.shapes
        self.served_shapes: Set[object] = frozenset()
        """The shapes of its batches, once a step has been taken with them."""
        self._modules: dict[int, weakref.ref[nn.Module]] = {}
        """By id, the model or the parts of it whose calls the full path has shown to be plain."""
        self._is_over = False
        self._leaf: weakref.ref[Tensor] | None = None
        """A parameter that the loss is known to lead to."""
        self._loss_operations: int | None = None
        """How many nodes that loss had, after the model's last call."""
        # Notes on the present step.
        self._calls: dict[int, tuple[Any, ...]] = {}
        """By the module's id, in order."""
        self._call_end = 0
        """The number of the first node after the last of those."""
        self._loss: float | Tensor | None = None
        self._gradient: SeenGradient | None = None
        """That parameter's, where it takes this to tell that the loop has cleared it."""
        self._nodes: range | None = None
        """Those of the backward pass, unless the full path already knows of that."""
        self._clipping: tuple[float, Gradients] | None = None
        """The limit to which all gradients were clipped, and what they were before."""

    @classmethod
    def fits(cls, recorder: StepRecorder, optimizer: Optimizer, last: StepRecord) -> bool:
        """Whether the next steps are likely to be as plain as this one."""
        is_due = next_full_step(recorder.count, recorder.step_seconds) == recorder.count + 1
        if is_due or not recorder.is_plain:
            return False
        if len(last.readings) != 1 or len(last.losses) != 1 or len(optimizer.param_groups) != 1:
            return False
        (parts, _, clip), parameters = last.readings[0], optimizer.param_groups[0]["params"]
        return (
            type(last.values.get("lr")) is float
            and len(parameters) <= FEW
            and not isinstance(optimizer, OptimizerView)
            and (clip is None or _is_plain_clipping(clip, parameters))
            and "loss_scale" not in last.values
            and len(parts) > 0
            and all(type(p) is nn.Parameter and p.dtype is torch.float32 for p in parameters)
            and len({p.device for p in parameters}) == 1
            and cls.can_read(last, parameters)
        )

    # What depends on the device

    @staticmethod
    @abstractmethod
    def can_read(last: StepRecord, parameters: list[Tensor]) -> bool:
        """Whether it can serve the step after this one, on the device of these parameters."""

    @abstractmethod
    def _read_loss(self, loss: Tensor) -> float | Tensor | None:
        """Its value. None if the full path must see it."""

    @abstractmethod
    def _read_gradients(self, parameters: list[Tensor], total: Tensor | None) -> Gradients | None:
        """``total`` is given if they are about to be clipped. None if the full path must see them."""

    def _accept_unread(self, gradients: Gradients, parameters: list[Tensor], rate: float) -> bool:
        """Begin a routine update whose norms are on a device. False if the full path must take it."""
        raise NotImplementedError

    def watch_gradients(self) -> None:
        """On a device: they have been made or clipped, and the loop may now clear them."""
        raise NotImplementedError

    def leave(self) -> None:
        """It takes no further step."""
        self.recorder.trigger.learn_rate(self._key, self._rate)
        self._known.update_histories()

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
        device_state = self._device_state() if self._device_state else None
        return key, torch.default_generator.get_state(), device_state, sequence_number()

    def end_call(self, begun: Begun, args: Any, kwargs: Any, output: object) -> None:
        """The call has returned."""
        self._call_end = sequence_number()
        self._calls[begun[0]] = begun, self._call_end, args, kwargs, output
        if self._is_over:
            self.tell_calls()

    def tell_calls(self) -> None:
        """Give the full path the calls that this has noted."""
        noted, self._calls = self._calls, {}
        if self.recorder.thread != get_ident():
            return
        for (
            key,
            state,
            device_state,
            first_node,
        ), last_node, args, kwargs, output in noted.values():
            random_state = RandomState(state, self._device, device_state)
            call = ModelCall(self._modules[key], args, kwargs, random_state, None, False)
            self._kept.add_call(call, range(first_node, last_node), output)
            self.recorder.coming.add_call(call)
            if self._loss is None:
                self._skips.model_called(key, output, (self.recorder,))

    # The backward pass, the clipping and the update

    def take_loss(self, loss: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """For ``loss.backward()``, if it is the step's first."""
        if self._loss is not None or type(loss) is not Tensor or not args or args[0] is not None:
            return False
        if kwargs.get("inputs") is not None or self.recorder.thread != get_ident():
            return False
        # A loss of as many operations as one that led to the model is taken to lead there too.
        operations = sequence_number() - self._call_end if self._calls else None
        if operations is None or operations != self._loss_operations:
            leaf = graph.first_leaf(loss.grad_fn) if loss.grad_fn else None
            if leaf is None or id(leaf) not in self.recorder.model.reach:
                return False
            self._leaf, self._loss_operations = weakref.ref(leaf), operations
        if (value := self._read_loss(loss)) is None:
            return False
        self._loss = value
        self._nodes = self._kept.spare_pass(value) if type(value) is float else None
        if self._nodes is None:
            self.tell_calls()
            self._skips.forget_output()
            self._kept.keep_routine(loss, value)
            self.recorder.coming.add_pass()
        elif self.is_on_device:  # An output would keep a model that is dropped on its device.
            for key, noted in self._calls.items():
                self._calls[key] = (*noted[:-1], kept_outputs(noted[-1]))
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
        if (gradients := self._read_gradients(parameters, total)) is None:
            return False
        self._clipping = float(limit), gradients
        return True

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
            or parameters[0].device != self._device
            or recorder.model.modes() != self._modes
            or (not optimizer.state and recorder.model.optimizers[self._key].stateful)
        ):
            return False
        limit, gradients = clipping or (None, self._read_gradients(parameters, None))
        if gradients is None:
            return False
        norms, norm, total = gradients
        if norm is not None:
            if self._nodes is None:
                recorder.bad_steps.routine_step()
            self._known.begin_update((self._loss, rate, limit, total, *norms), norm)
        elif not self._accept_unread(gradients, parameters, rate):
            return False
        self._calls.clear()
        self._loss = self._clipping = None
        self._rate, self.served_shapes = rate, self._shapes
        return True

    def _as_parts(self, gradients: Gradients) -> list[NormGroup]:
        """Their norms, as the full path holds them."""
        if isinstance(norms := gradients[0], Tensor):
            return [NormGroup(self._parts[0], norms)]
        rest = iter(norms)
        return [NormGroup(ids, list(islice(rest, len(ids)))) for ids in self._parts]

    def _clip(self) -> Clip | None:
        """The present step's clipping, as the full path holds it."""
        if self._clipping is None:
            return None
        limit, gradients = self._clipping
        parts, total = self._as_parts(gradients), gradients[2]
        return Clip(self._plan.ids, parts, limit, total, frozenset(), False)

    def hand_over(self, passes: BackwardPasses) -> Clip | None:
        """Give the full path the calls and the pass that this has noted. Returns the clipping."""
        self._is_over = True
        self.tell_calls()
        loss, self._loss = self._loss, None
        if loss is None or self._leaf is None or (leaf := self._leaf()) is None:
            return None
        if self._nodes is not None:
            self._kept.keep_spared(self._nodes, float(loss))
            self.recorder.coming.add_pass()
        kept = self._kept.take_routine()
        passes.add_finished(loss, leaf, self._gradient, self.recorder.thread, {KeptPasses: kept})
        if (clip := self._clip()) and self.recorder.is_on_this_thread:
            clip.remember([leaf])
        return clip


def _is_plain_clipping(clip: Clip, parameters: list[Tensor]) -> bool:
    is_by_norm = clip.max_norm is not None and clip.max_norm < math.inf
    return is_by_norm and not clip.read_late and clip.ids == set(map(id, parameters))
