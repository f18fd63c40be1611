"""The fast path's notes on the calls of a model. The full path gets them only if it needs them."""

from __future__ import annotations

import weakref
from collections.abc import Container, Mapping, Set
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn

from pulsegrad._private.pytorch import (
    compiled_call,
    graph_task,
    is_autocasting,
    is_tracing,
    is_transforming,
    known_version,
    sequence_number,
)
from pulsegrad.capture.incidents.kept_passes import (
    KeptCall,
    KeptOutputs,
    kept_outputs,
)
from pulsegrad.capture.incidents.loss_code import LARGEST_KEPT
from pulsegrad.capture.incidents.origins import Origins
from pulsegrad.capture.moments.calls import (
    ModelCall,
    RandomState,
    detached_arguments,
    device_random_state,
    has_graph,
)
from pulsegrad.capture.step.loop_skips import LoopSkips
from pulsegrad.capture.step.recorder import StepRecorder
from pulsegrad.capture.tensors.nested import is_plain

_random_state = torch.default_generator.get_state

# These are plain tuples, which are the quickest to make.
Begun = tuple[int, Tensor, Tensor, Tensor | None, int]
"""At the start of a call: the module's id, its first argument, the random states of the CPU and of
any device, and the number of the next node."""
_Noted = tuple[Begun, int, Any, Any, int, Origins | None, object]
"""A call: its start, the number of the node after it, its positional and keyword arguments, the
version of the first of those, their origins if the output's graph is dropped, and its output."""


def batch_shape(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> object:
    """The shape of a call's first argument, if that is a tensor."""
    first = args[0] if args else next(iter(kwargs.values()), None)
    return first.shape if type(first) is Tensor and not first.is_nested else None


def _is_small(output: object) -> bool:
    return type(output) is Tensor and is_plain(output) and output.nbytes <= LARGEST_KEPT


def _without_graph(note: _Noted) -> _Noted:
    begun, last_node, args, kwargs, version, _, output = note
    if len(args) + len(kwargs) > 1 or begun[1].requires_grad:
        args, kwargs = detached_arguments(args, kwargs)
        begun = begun[0], begun[1].detach(), *begun[2:]
    outputs = output if isinstance(output, KeptOutputs) else kept_outputs(output)
    return begun, last_node, args, kwargs, version, None, outputs


PlainModules = dict[int, tuple[weakref.ref[nn.Module], bool]]
"""By id, the model or the parts of it whose calls the full path has shown to be plain. Each comes
with whether it was in training mode then."""


def still_plain(modules: PlainModules, own: Container[int]) -> PlainModules:
    """Those that a later path may take for plain too. ``own`` are the ids of its model's modules."""
    return {
        key: (reference, training)
        for key, (reference, training) in modules.items()
        if key in own
        and (module := reference()) is not None
        and module.training is training
        and "forward" not in vars(module)
    }


class NotedCalls:
    """Those of the present step. ``shapes`` are the usual ones of their first arguments."""

    def __init__(
        self, recorder: StepRecorder, skips: LoopSkips, shapes: Set[object], device: torch.device
    ) -> None:
        self._recorder, self._skips, self._shapes, self._device = recorder, skips, shapes, device
        self._kept, self._thread = recorder.bad_steps.kept, recorder.thread
        self._device_state = device_random_state(device)
        self._drops_graphs = device.type != "cpu"
        """An output's graph holds activations and weights, and a device has little room."""
        self.modules: PlainModules = {}
        self._noted: dict[int, _Noted] = {}
        """By the module's id, in order."""
        self._sound: list[_Noted] = []
        """Those of a recent step that was sound, with no graph."""
        self._end = 0
        """The number of the first node after the last of those."""
        self._are_spent = self._is_closed = False

    def take(self, call: ModelCall, output: object) -> bool:
        """For a training call of the model that came the full way. The next may come quicker."""
        coming = self._recorder.coming
        if batch_shape(call.args, call.kwargs) not in self._shapes:
            return False
        # The loop may have dropped a batch, whose traces only the full path looks for.
        if any(made.module is call.module for made in coming.calls):
            return False
        is_wrapped = call.compiled or call.autocast or "forward" in vars(call.module)
        if not is_wrapped and (not self._drops_graphs or _is_small(output)):
            known = self.modules.get(id(call.module))
            if known is None or known[0]() is not call.module:
                self.modules[id(call.module)] = call.reference, call.module.training
        coming.add_call(call)
        return True

    def begin(self, module: nn.Module, args: Any, kwargs: Any) -> Begun | None:
        """What ``end`` needs, or None if this is not the module's one ordinary call."""
        # This spells out ``batch_shape``, to save a call in every step.
        first = args[0] if args else next(iter(kwargs.values()), None)
        if (
            (known := self.modules.get(key := id(module))) is None
            or known[0]() is not module
            or key in self._noted
            or self._are_spent
            or not is_grad_enabled()
            # A note holds its graph, and no backward pass may follow an evaluation.
            or module.training is not known[1]
            or type(first) is not Tensor
            or self._thread != get_ident()
            or is_autocasting()
            or graph_task() != -1
            or self._kept.lines.wanted
            or self._recorder.coming.calls
            or is_tracing()
            or is_transforming()
            or compiled_call(module)
        ):
            return None
        try:
            if first.shape not in self._shapes or first.is_inference():
                return None
            device_state = self._device_state() if self._device_state else None
        except RuntimeError:  # A nested tensor, or a device that has failed.
            return None
        return key, first, _random_state(), device_state, sequence_number()

    def end(self, begun: Begun, args: Any, kwargs: Any, output: object) -> None:
        """The call has returned."""
        key, first, _, _, first_node = begun
        self._end = end = sequence_number()
        origins = None
        if self._drops_graphs:
            if (first.requires_grad or len(args) + len(kwargs) > 1) and has_graph(args, kwargs):
                origins = Origins(args, kwargs, output, range(first_node, end))
            output = kept_outputs(output)
        self._noted[key] = begun, end, args, kwargs, known_version(first), origins, output
        if self._is_closed:
            self.tell()

    def spend(self, next_node: int) -> int | None:
        """Backward begins. Returns how many nodes were made since the last call, if that was noted."""
        self._are_spent = True
        return next_node - self._end if self._noted else None

    def forget(self) -> None:
        """Their step is over."""
        self._noted.clear()
        self._are_spent = False

    def tell(self) -> None:
        """Give them to the full path."""
        noted, self._noted = self._noted, {}
        if self._recorder.thread != get_ident():
            return
        for key, note in noted.items():
            kept, output = self._as_kept(note), note[-1]
            self._kept.add_call(kept)
            self._recorder.coming.add_call(kept.call)
            if self._are_spent:
                continue
            # The loop may have dropped the batch, so its output is looked at for a NaN.
            if not isinstance(output, KeptOutputs):
                self._skips.model_called(key, output, (self._recorder,))
            elif "" in output:
                self._skips.keep_output(key, output[""][1])

    def keep_as_sound(self) -> None:
        """Let them outlive their step, which was sound."""
        self._sound = list(map(_without_graph, self._noted.values()))

    def forget_sound(self) -> None:
        """A later step's calls have been kept."""
        self._sound = []

    def take_sound(self) -> list[KeptCall]:
        """The latest that were kept so, once."""
        notes, self._sound = self._sound, []
        return list(map(self._as_kept, notes))

    def _as_kept(self, note: _Noted) -> KeptCall:
        begun, last_node, args, kwargs, version, origins, output = note
        key, _, state, device_state, first_node = begun
        random_state = RandomState(state, self._device, device_state)
        call = ModelCall(self.modules[key][0], args, kwargs, random_state, None, False)
        nodes = range(first_node, last_node)
        if isinstance(output, KeptOutputs):
            return KeptCall(call.cut_loose(), nodes, output, version, origins)
        return KeptCall.of(call, nodes, output, version)

    def close(self) -> None:
        """The fast path has ended. A call that is still running is told when it returns."""
        self._is_closed = True
        self.tell()
