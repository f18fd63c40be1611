"""Keeps what it takes to look into a backward pass, until its step is known to be sound."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pulsegrad._private import pytorch
from pulsegrad._util.source import user_line
from pulsegrad.capture.incidents import loss_code
from pulsegrad.capture.incidents.clean_buffers import CleanBuffers
from pulsegrad.capture.incidents.loss_code import LARGEST_KEPT, Key, LossCode
from pulsegrad.capture.incidents.loss_lines import LossLines
from pulsegrad.capture.incidents.origins import MOST_CALLS, Origins, release_origins
from pulsegrad.capture.moments.calls import ModelCall
from pulsegrad.capture.moments.loss_graph import LossGraph
from pulsegrad.capture.moments.tap import Tap, Wires
from pulsegrad.capture.tensors import graph
from pulsegrad.capture.tensors.arrival import Arriving, can_arrive, is_free
from pulsegrad.capture.tensors.nested import named_tensors

_MOST_OUTPUTS = 8
_MOST_LENGTHS = 256
_MOST_PASSES, _MOST_BYTES = 64, 256 << 20
"""Under long accumulation, the passes with the lowest losses give up their batches."""
_LOOK_EVERY, _RAREST_LOOK, _SHARE_OF_RUN = 64, 512, 16
"""A loss that was found safe is read again once in so many passes, in case it has changed. Later
on, the gap is a sixteenth of the passes so far."""


class KeptOutputs(dict[str, tuple[Key | None, Tensor]]):
    """The smaller tensors that a call returned, detached, by their paths."""


class KeptCall(NamedTuple):
    """A training call of any model."""

    call: ModelCall
    nodes: range
    """The numbers of the autograd nodes that it made."""
    outputs: KeptOutputs
    version: int
    """Of its first argument, by which to tell that the loop has reused that tensor since."""
    origins: Origins | None = None
    """Of its arguments, if any came out of a graph."""

    @classmethod
    def of(cls, call: ModelCall, nodes: range, output: object, version: int) -> KeptCall:
        """For a call whose output still has its graph."""
        loose = call.cut_loose()
        origins = None if loose is call else Origins(call.args, call.kwargs, output, nodes)
        with pytorch.hidden_from_modes():
            return cls(loose, nodes, kept_outputs(output), version, origins)

    def without_graph(self) -> KeptCall:
        """A copy whose arguments are detached."""
        return KeptCall(self.call.detached(), self.nodes, self.outputs, self.version)


class KeptPass:
    """One backward pass, with the calls and the code that made its loss."""

    __slots__ = ("__weakref__", "_loss", "calls", "code", "entries", "nodes", "size")

    def __init__(self, calls: list[KeptCall], nodes: range, loss: Arriving | float | None) -> None:
        self.calls = calls
        self.nodes = nodes
        """The numbers of the autograd nodes made since the pass before it."""
        self.code: LossCode | None = None
        self.entries: list[Key] = []
        """The arguments of its calls that are the results of earlier operations."""
        self.size = 0
        self._loss = loss

    @property
    def loss(self) -> float | None:
        """The unscaled loss, if it is known. It waits for the forward pass, and no further."""
        if isinstance(self._loss, Arriving):
            if not self._loss.wait():
                return None
            (loss,), (scale,) = self._loss.read()
            self._loss = loss / scale if scale else math.nan
        return self._loss

    @property
    def badness(self) -> float:
        """The loss, with NaN as infinity, for sorting."""
        loss = self.loss or 0.0
        return loss if math.isfinite(loss) else math.inf

    def release(self) -> None:
        """Let go of all tensors."""
        self.calls, self.code, self.size = [], None, 0

    def without_graph(self) -> KeptPass:
        """A copy that may outlive the step: it holds no graph, and so no parameter."""
        copy = KeptPass(list(map(KeptCall.without_graph, self.calls)), self.nodes, self._loss)
        copy.code, copy.entries = self.code, self.entries
        return copy


def first_version(call: ModelCall) -> int:
    """A number that changes when the call's first argument is written to."""
    first = call.args[0] if call.args else next(iter(call.kwargs.values()), None)
    usable = type(first) is Tensor and not first.is_inference()
    return pytorch.version(first) if usable and first is not None else 0


def kept_outputs(output: object) -> KeptOutputs:
    """What is kept of a call's output. It holds no graph."""
    found = KeptOutputs()
    if type(output) is Tensor and output.layout is torch.strided and not output.is_nested:
        if output.requires_grad and output.nbytes <= LARGEST_KEPT:
            found[""] = loss_code.key_of(output), output.detach()
        return found
    for name, tensor in named_tensors(output):
        if tensor.requires_grad and tensor.nbytes <= LARGEST_KEPT:
            found[name] = loss_code.key_of(tensor), tensor.detach()
            if len(found) == _MOST_OUTPUTS:
                break
    return found


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[KeptCall] = []
        """Those since the last backward pass."""
        self.call_began = self.pass_began = 0


class KeptPasses(Tap):
    """Notes a ``KeptPass`` for each backward pass. ``OnModelCall`` tells it of calls of models."""

    def __init__(self, wires: Wires) -> None:
        super().__init__(wires)
        self.lines = LossLines()
        self.buffers = CleanBuffers()
        self.scale: Callable[[], float | Tensor] = lambda: 1.0
        self.routine: KeptPass | None = None
        self._callers: dict[int, tuple[weakref.ref[nn.Module], str | None]] = {}
        """The user's line that calls each model, by the model's id."""
        self._thread = _Thread()
        self._waiting: list[weakref.ref[KeptPass]] = []
        self._on_close: list[Callable[[], None]] = []
        self._safe_for = 0
        """For so many more passes, the loss's code is taken to be what it was: safe."""
        self._safe_lengths: set[int | None] = set()
        """How many nodes each safe loss had after the last call. Another count means other code."""
        self._passes = 0
        """Since the latest model was first called."""
        self._typical = 0.0

    def close(self) -> None:
        """The session has ended."""
        self.lines.stop()
        self._thread, self.routine = _Thread(), None
        while self._on_close:
            self._on_close.pop()()

    def on_close(self, undo: Callable[[], None]) -> None:
        """Have this called when the session ends."""
        self._on_close = [*self._on_close[-63:], undo]

    def latest_calls(self) -> list[ModelCall]:
        """The calls of all models that led to the latest backward pass, while those are kept."""
        kept = self._waiting[-1]() if self._waiting else None
        return [item.call for item in kept.calls] if kept else []

    def entering(self, call: ModelCall) -> None:
        """The loop is about to call a model."""
        self.lines.stop()
        if self.buffers.on:
            self.buffers.keep(call.module)
        self._thread.call_began = pytorch.sequence_number()

    def called(self, call: ModelCall, output: object) -> None:
        """It has called one for training. With no output, a compiled function is about to."""
        if call.is_dry_run:
            return
        nodes = range(self._thread.call_began, pytorch.sequence_number())
        self.add_call(KeptCall.of(call, nodes, output, first_version(call)))
        key = id(call.reference())
        known = self._callers.get(key)
        is_new = known is None or known[0] is not call.reference
        if is_new:  # Its loss may look like an earlier model's, and be written elsewhere.
            self.lines.learn_again()
            self._passes = 0
            self._callers = {k: item for k, item in self._callers.items() if item[0]() is not None}
        if is_new or self._safe_for % _LOOK_EVERY == 0:
            self._callers[key] = call.reference, user_line()
        if self.lines.wanted and output is not None:
            self.lines.start()

    def add_call(self, call: KeptCall) -> None:
        """Keep it for the next backward pass."""
        calls = self._thread.calls
        calls.append(call)
        del calls[:-MOST_CALLS]

    def caller(self, call: ModelCall) -> str | None:
        """The user's line that calls this model."""
        reference, line = self._callers.get(id(call.reference()), (None, None))
        return line if reference is call.reference else None

    def spare_pass(self, value: float, operations: int | None, next_node: int) -> range | None:
        """For a pass of the fast path: its nodes' numbers, unless its code should be read.

        ``operations`` is how many of them came after the model's last call.
        """
        thread = self._thread
        is_as_before = self._safe_for > 0 and operations in self._safe_lengths
        if not is_as_before or self.lines.recording or thread.calls:
            return None
        self._safe_for -= 1
        self._passes += 1
        self._typical += 0.1 * (value - self._typical)
        began, thread.pass_began = thread.pass_began, next_node
        return range(began, next_node)

    def keep_spared(self, nodes: range, value: float) -> None:
        """Such a pass is wanted after all."""
        calls, self._thread.calls = self._thread.calls, []
        self.routine = KeptPass(calls, nodes, value)

    def keep_routine(self, loss: Tensor, value: float | Tensor) -> None:
        """Keep a pass of the fast path that was not spared."""
        self.routine = self.before_backward(LossGraph((loss,), [loss.grad_fn], value))

    def take_routine(self) -> KeptPass | None:
        """The latest pass of the fast path, once."""
        kept, self.routine = self.routine, None
        return kept

    def before_backward(self, loss: LossGraph) -> KeptPass:
        self.lines.stop()
        thread, now = self._thread, pytorch.sequence_number()
        kept = KeptPass(thread.calls, range(thread.pass_began, now), self._send(loss.value))
        operations = now - thread.calls[-1].nodes.stop if thread.calls else None
        if operations not in self._safe_lengths:
            self._safe_for = 0
        thread.calls, thread.pass_began = [], now
        self._passes += 1
        if len(loss.roots) == 1 and self._needs_code(loss.value):
            with pytorch.hidden_from_modes():
                self._read_code(kept, loss.roots[0])
            if self._safe_for and len(self._safe_lengths) < _MOST_LENGTHS:
                self._safe_lengths.add(operations)
        release_origins()
        self._make_room(kept)
        return kept

    def _send(self, value: float | Tensor | None) -> Arriving | float | None:
        may_wait = self.buffers.on  # The user has asked for protection.
        if value is None or not (can_arrive if may_wait else is_free)(value):
            return None
        scale = self.scale()
        if type(value) is float and type(scale) is float and scale == 1:
            return value
        return Arriving([value, scale])

    def _needs_code(self, value: float | Tensor | None) -> bool:
        """On the CPU, the loss is known by now. An ordinary one from safe code needs no more."""
        if not isinstance(value, float) or not math.isfinite(value):
            return True
        is_ordinary = value < self._typical + 0.3 * abs(self._typical)
        self._typical += 0.1 * (value - self._typical) if is_ordinary else abs(value) * 0.1
        self._safe_for -= 1
        return not is_ordinary or self._safe_for < 0 or self.lines.wanted

    def _read_code(self, kept: KeptPass, root: graph.Node) -> None:
        origins = [item.origins for item in kept.calls if item.origins]
        roots = [root, *(node for found in origins for node in found.nodes())]
        nodes = loss_code.nodes_outside(roots, [item.nodes for item in kept.calls])
        kept.entries = [key for found in origins for key in found.keys]
        kept.code = loss_code.read((pytorch.node_number(root), 0), nodes)
        gap = min(max(_LOOK_EVERY, self._passes // _SHARE_OF_RUN), _RAREST_LOOK)
        self._safe_for = gap if kept.code.is_safe else 0
        self.lines.learn(kept.code, nodes)

    def _make_room(self, newest: KeptPass) -> None:
        held = [kept for ref in self._waiting if (kept := ref()) and (kept.calls or kept.code)]
        if not held:
            self._waiting = [weakref.ref(newest)]
            return
        for kept in held:
            kept.size = kept.size or _size(kept)
        while len(held) >= _MOST_PASSES or sum(kept.size for kept in held) > _MOST_BYTES:
            least = min(held, key=lambda kept: kept.badness)
            least.release()
            held.remove(least)
        self._waiting = [weakref.ref(kept) for kept in (*held, newest)]


def _size(kept: KeptPass) -> int:
    tensors: list[Any] = list(kept.code.values.values()) if kept.code else []
    for item in kept.calls:
        tensors += [tensor for _, tensor in item.outputs.values()]
        tensors += item.call.tensors().values()
    return 1 + sum(tensor.nbytes for tensor in tensors)
