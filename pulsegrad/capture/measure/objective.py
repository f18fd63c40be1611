"""What kind of loss a graph ends in. It tells detectors which movements of the loss mean trouble."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from pulsegrad._private import saved_tensors
from pulsegrad.capture.attribution.backward_passes import BackwardPass
from pulsegrad.capture.measure.data.heads import BINARY
from pulsegrad.capture.measure.data.operations import RESHAPES, Op
from pulsegrad.capture.measure.data.traced import TracedGraphs
from pulsegrad.capture.moments.loss_graph import LossGraph
from pulsegrad.capture.moments.measurement import MeasuredRun, Measurement, When
from pulsegrad.capture.moments.step import Step
from pulsegrad.capture.moments.tap import Tap, Wires
from pulsegrad.capture.moments.update import Update
from pulsegrad.capture.tensors import graph
from pulsegrad.capture.tensors.nested import first_tensor

_PASSING = {"Div", "Mul", "ToCopy", "Mean", "Sum", "View", "Squeeze", "Sqrt", "Clone"}
_SUPERVISED = {
    *("NllLoss", "NllLoss2D", "BinaryCrossEntropy", "BinaryCrossEntropyWithLogits"),
    *("MseLoss", "SmoothL1Loss", "HuberLoss", "Pow", "Abs"),
}
_TRACED_PASSING = RESHAPES | {name.lower() for name in _PASSING}
_COMPILED = "CompiledFunction"

Within = Callable[[graph.Node], Op | None]
"""Gives the supervised loss that a compiled function ends in, if it does."""


def _smooths(node: graph.Node) -> bool:
    """Whether this is the term that label smoothing adds: all log-probabilities, summed."""
    for _ in range(8):
        operation, sources = graph.operation(node), graph.inputs(node)
        if len(sources) != 1 or operation not in _PASSING | {"Neg", "MaskedFill"}:
            return False
        node = sources[0]
        if operation == "Sum" and graph.operation(node) == "LogSoftmax":
            return True
    return False


def _traced_loss(op: Op, depth: int = 0) -> Op | None:
    """A loss over classes within a compiled graph. A regression's targets may move, unseen."""
    if op.name == "nllloss":
        target = op.setting("target")
        is_soft = isinstance(target, Op) and op.first and target.shape == op.first.shape
        return None if is_soft else op
    if op.name in BINARY:
        return op
    sources = op.trained_inputs
    if depth > 6 or not sources:
        return None
    if op.name == "add":
        terms = [_traced_loss(source, depth + 1) for source in sources]
        return terms[0] if all(terms) else None
    has_weights = op.name == "mul" and any(x.shape for x in op.inputs if x and not x.needs_grad)
    if op.name not in _TRACED_PASSING or has_weights or len(sources) > 1:
        return None
    return _traced_loss(sources[0], depth + 1)


def supervised_loss(node: graph.Node, within: Within, depth: int = 0) -> graph.Node | None:
    """The node of a standard loss against targets, if the root is a sum of nothing else."""
    operation = graph.operation(node)
    if operation in _SUPERVISED or (operation == _COMPILED and within(node)):
        return node
    if depth > 6 or (operation != "Add" and operation not in _PASSING):
        return None
    sources = graph.inputs(node)
    if operation == "Add":
        terms = [supervised_loss(s, within, depth + 1) for s in sources if not _smooths(s)]
        return terms[0] if terms and all(term is not None for term in terms) else None
    if operation == "Mul" and depth and getattr(saved_tensors.saved(node, "other"), "ndim", 0):
        return None  # Weights for each example: log-probabilities times advantages.
    return supervised_loss(sources[0], within, depth + 1) if len(sources) == 1 else None


def terms(node: graph.Node) -> int:
    """How many values a supervised loss averages over; 0 if that cannot be seen."""
    tensor = saved_tensors.saved(node, "target")
    tensor = saved_tensors.saved(node, "self") if tensor is None else tensor
    return tensor.numel() if tensor is not None and tensor.dim() else 0


def only_term(root: graph.Node) -> graph.Node | None:
    """The same, if the loss has no other term. Label smoothing is none."""
    node = supervised_loss(root, within=lambda compiled: None)
    while node is not None and root is not node:
        sources = [source for source in graph.inputs(root) if not _smooths(source)]
        if len(sources) != 1:
            return None
        root = sources[0]
    return node


def chance(node: graph.Node) -> float | Tensor | None:
    """The mean loss of a model that has learned nothing."""
    operation = graph.operation(node)
    if saved_tensors.saved_setting(node, "reduction") != 1:
        return None
    if (
        operation.startswith("NllLoss")
        and (scores := saved_tensors.saved(node, "self")) is not None
    ):
        return math.log(scores.shape[1]) if scores.dim() > 1 else None
    if operation.startswith("BinaryCrossEntropy"):
        return math.log(2)
    target = first_tensor(saved_tensors.saved(node, "target")) if operation == "MseLoss" else None
    if target is None or len(target) < 8:
        return None
    return torch.var(target.detach()[:256].float(), dim=0).mean()


def _traced_chance(loss: Op) -> float | None:
    """The same within a compiled graph, which shows no targets."""
    is_legacy = loss.setting("size_average") is not None or loss.setting("reduce") is not None
    if is_legacy or loss.setting("reduction") not in (None, "mean"):
        return None
    if loss.name == "nllloss" and loss.first and len(loss.first.shape) > 1:
        return math.log(loss.first.shape[1])
    return math.log(2) if loss.name in BINARY else None


def _is_undivided(root: graph.Node, loss: graph.Node) -> bool:
    """Whether the loop adds this loss whole to those of the step's other passes."""
    while root is not loss and len(sources := graph.inputs(root)) == 1:
        if graph.operation(root) in ("Div", "Mul"):
            factor = saved_tensors.saved(root, "other")
            if factor is None or not factor.is_cpu or factor.dim() or factor.item() != 1:
                return False
        root = sources[0]
    return root is loss and graph.operation(loss) != _COMPILED


class _Chance:
    """That of one step."""

    level: float | Tensor | None = None
    """Of its first pass."""
    undivided = 0
    """How many of its passes add a supervised loss whole."""


_MOST_PASSES_READ = 2
_NOT_SUPERVISED = -1
_SHORT = 1 / 3
"""A batch under this share of the usual size has a loss too noisy to judge."""
_DECAY = 0.9
"""While batches are smaller, the usual size falls by this factor in each step."""


class LossTerms(Tap):
    """Notes for each pass how many values its loss averages over."""

    def __init__(self, wires: Wires) -> None:
        super().__init__(wires)
        self._traced: WeakKeyDictionary[type, Op | None] = WeakKeyDictionary()
        """By the class of a compiled function's node. Each graph has a class of its own."""

    def within(self, node: graph.Node) -> Op | None:
        """The supervised loss that a compiled function ends in, if it does."""
        if type(node) not in self._traced:
            result = self.wires.tap(TracedGraphs).result_of(node, ())
            self._traced[type(node)] = result and _traced_loss(result)
        return self._traced[type(node)]

    def before_backward(self, loss: LossGraph) -> int:
        node = supervised_loss(loss.roots[0], self.within) if len(loss.roots) == 1 else None
        return _NOT_SUPERVISED if node is None else terms(node)


class Objective(Measurement):
    """Reports ``objective`` when the loss changes its kind, and ``short_batch``."""

    name = "the objective"
    when = When.UNLESS_ROUTINE
    taps = (LossTerms, TracedGraphs)

    def __init__(self, run: MeasuredRun) -> None:
        super().__init__(run)
        self._kind: tuple[bool, bool] | None = None
        self._usual = 0.0
        self._latest = 0, 0
        """The count and the size of the latest step that was seen."""
        self._has_lasted = False

    def before_backward(self, step: Step, loss: LossGraph, first: bool) -> None:
        if step.trace is None or len(loss.roots) != 1:
            return
        within = self.run.tap(LossTerms).within
        if (node := supervised_loss(loss.roots[0], within)) is not None:
            traced = within(node) if graph.operation(node) == _COMPILED else None
            found = step.part(_Chance)
            if found.level is None and step.passes <= _MOST_PASSES_READ:
                found.level = _traced_chance(traced) if traced else chance(node)
            found.undivided += not loss.is_weighted and _is_undivided(loss.roots[0], node)

    def _record_chance(self, step: Step, passes: int) -> None:
        if step.trace and (level := (found := step.part(_Chance)).level) is not None:
            step.scalar("loss_at_chance", level * passes if found.undivided == passes else level)

    def batch_share(self, count: int, passes: Sequence[BackwardPass]) -> float:
        """For a step's short batch, its size over the usual size. 1 for any other."""
        size = min([item.notes[LossTerms] for item in passes if LossTerms in item.notes], default=0)
        usual = self._usual_at(count)
        return size / usual if 0 < size < _SHORT * usual else 1.0

    def _usual_at(self, count: int) -> float:
        """The fast path's steps go unseen. They have a size that two steps in a row had before."""
        seen_at, size = self._latest
        if not self._has_lasted or count <= seen_at + 1:
            return self._usual
        return max(size, self._usual * _DECAY ** (count - seen_at - 1))

    def gradients(self, step: Step, update: Update) -> None:
        sizes = [item.notes[LossTerms] for item in update.passes if LossTerms in item.notes]
        if not (sizes and update.first):
            return
        self._record_chance(step, len(sizes))
        kind = sizes[0] != _NOT_SUPERVISED, self.model.has_rival
        if kind != self._kind:
            self._kind = kind
            step.event("objective", (), {"supervised": kind[0], "rivals": kind[1]})
        if (size := min(sizes)) > 0:
            if update.batch_share < 1:
                step.event("short_batch", (), {"share": update.batch_share})
            self._usual = max(size, _DECAY * self._usual_at(step.count))
            seen_at, before = self._latest
            self._has_lasted = size == before and (self._has_lasted or seen_at == step.count - 1)
            self._latest = step.count, size
