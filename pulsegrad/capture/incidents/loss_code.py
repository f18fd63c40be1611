"""The operations between a model's output and the loss, kept as plain data.

That code is the loop's own, so it cannot be run again. Autograd has saved enough of its values to
work most of the others out afterwards: see ``loss_values``.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn import functional as F

from pulsegrad._private import autograd_nodes, graphs, pytorch, saved_tensors
from pulsegrad.capture.tensors import graph
from pulsegrad.capture.tensors.nested import is_plain

Key = tuple[int, int]
"""A tensor in a graph: the number of the node that made it, and which of its results it is."""

LARGEST_KEPT = 8 << 20
"""A tensor of more bytes is not kept alive for our sake."""
_MOST_OPERATIONS = 96
_MOST_BYTES = 64 << 20
_SAFE = {
    *("NllLoss", "NllLoss2D", "LogSoftmax", "MseLoss", "BinaryCrossEntropyWithLogits"),
    *("SmoothL1Loss", "HuberLoss", "View", "UnsafeView", "Squeeze", "Slice", "Select", "ToCopy"),
    *("Mean", "Sum", "Add", "Sub", "Neg", "Abs", "Transpose", "Permute", "Clone"),
}
"""Operations whose backward pass is finite wherever the loss is."""


class Operation(NamedTuple):
    """One autograd node, with no tie to its graph."""

    number: int
    name: str
    """Such as "Log"."""
    inputs: tuple[Key | None, ...]
    """None for a constant. A parameter has a number of -1."""
    saved: dict[str, Any]
    """What it saved for backward: detached tensors and settings, by autograd's names."""


class LossCode(NamedTuple):
    """The operations that lead to one loss."""

    root: Key
    operations: dict[int, Operation]
    values: dict[Key, Tensor]
    """The results that some operation saved."""

    @property
    def signature(self) -> tuple[str, ...]:
        """The same for two steps that ran the same code."""
        return tuple(self.operations[number].name for number in sorted(self.operations))

    @property
    def is_safe(self) -> bool:
        """Whether nothing in it can go wrong in the backward pass alone."""
        return all(operation.name in _SAFE for operation in self.operations.values())


def key_of(tensor: Tensor) -> Key | None:
    """Where a tensor is in its graph; None if it is a constant or a parameter."""
    node = tensor.grad_fn
    return None if node is None else (pytorch.node_number(node), tensor.output_nr)


def _input_key(node: graph.Node | None, result: int) -> Key | None:
    if node is None:
        return None
    return (-1, 0) if graph.is_leaf(node) else (pytorch.node_number(node), result)


def nodes_outside(
    roots: Sequence[graph.Node], inside: Sequence[Container[int]]
) -> dict[int, graph.Node]:
    """The nodes nearest to the roots, by number, up to where a call of a model begins."""
    found: dict[int, graph.Node] = {}
    waiting = list(roots)
    for node in waiting:
        if node is None or graph.is_leaf(node):
            continue
        number = pytorch.node_number(node)
        if number in found or any(number in span for span in inside):
            continue
        found[number] = node
        if len(found) == _MOST_OPERATIONS:
            break
        waiting += [source for source, _ in node.next_functions]
    return found


def read(root: Key, nodes: dict[int, graph.Node], bounded: bool = True) -> LossCode:
    """Take what the nodes have saved, before backward frees it."""
    code = LossCode(root, {}, {})
    room = _MOST_BYTES
    for number, node in nodes.items():
        name, saved, tensors = graph.operation(node), {}, {}
        if not isinstance(node, BackwardCFunction):  # Compiled or custom code tells nothing.
            saved = autograd_nodes.settings(node)
            tensors = dict(saved_tensors.all_saved(node))
        for key, tensor in list(tensors.items()):
            if not is_plain(detached := tensor.detach()):
                del tensors[key]
                continue
            if bounded and tensor.nbytes > min(LARGEST_KEPT, room):
                continue
            room -= tensor.nbytes
            saved[key] = detached
            if (place := key_of(tensor)) is not None:
                code.values[place] = saved[key]
        if (
            name.startswith("NllLoss")
            and "self" in tensors
            and "self" not in saved
            and "ignore_index" in saved
        ):
            saved["terms"] = _picked(tensors, saved)
        if "self_sym_sizes" in saved:  # A view saves the shape that it was given, and not its own.
            saved["shape"] = graphs.output_shape(node, 0)
        inputs = tuple(_input_key(*edge) for edge in node.next_functions)
        code.operations[number] = Operation(number, name, inputs, saved)
    return code


def _picked(tensors: dict[str, Tensor], saved: dict[str, Any]) -> Tensor:
    """Each target's loss, which is far smaller than a language model's scores."""
    scores, ignored = tensors["self"].detach(), saved["ignore_index"]
    return F.nll_loss(scores, tensors["target"], ignore_index=ignored, reduction="none")
