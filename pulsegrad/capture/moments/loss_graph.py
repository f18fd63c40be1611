"""A loss with its autograd graph, just before backward frees it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from pulsegrad._private import pytorch
from pulsegrad.capture.tensors import graph


class Operation(NamedTuple):
    """One node of a graph."""

    number: int
    """Its place in the forward pass. ``Timeline.inside`` gives the module around it."""
    name: str
    """Such as "Addmm"."""
    node: graph.Node


class Survey(NamedTuple):
    """The result of one walk over a whole graph."""

    nodes: dict[str, list[tuple[int, graph.Node]]]
    """By operation, each with its number."""
    first_uses: dict[int, int]
    """For each parameter's id, the number of the first node that uses it."""


@lru_cache(maxsize=2048)
def _operation_of(kind: type) -> str:
    return kind.__name__.partition("Backward")[0]


def _survey(roots: Sequence[graph.Node]) -> Survey:
    nodes: dict[str, list[tuple[int, graph.Node]]] = {}
    first_uses: dict[int, int] = {}
    seen, waiting = set(roots), list(roots)
    while waiting:
        node = waiting.pop()
        kind: type = type(node)
        number = pytorch.node_number(node)
        nodes.setdefault(_operation_of(kind), []).append((number, node))
        for source, _ in node.next_functions:
            if source is None:
                continue
            if type(source).__name__ == "AccumulateGrad":
                key = id(source.variable)
                first_uses[key] = min(number, first_uses.get(key, number))
            elif source not in seen:
                seen.add(source)
                waiting.append(source)
    return Survey(nodes, first_uses)


class LossGraph:
    """All measurements share it, so its graph is walked once. Keep neither it nor its nodes."""

    __slots__ = ("_survey", "is_weighted", "roots", "tensors", "value")

    def __init__(
        self,
        tensors: Sequence[Any],
        roots: Sequence[graph.Node],
        value: float | Tensor | None,
        is_weighted: bool = False,
    ) -> None:
        self.is_weighted = is_weighted
        """Whether backward was given a gradient for it."""
        self.tensors = tensors
        """What backward was called on."""
        self.roots = roots
        self.value = value
        """The loss, still scaled: a number, a tensor on its device, or None if it is no scalar."""
        self._survey: Survey | None = None

    def survey(self) -> Survey:
        """The whole graph. The walk costs about a microsecond a node: it is for sampled steps."""
        if self._survey is None:
            self._survey = _survey(self.roots)
        return self._survey

    def operations(self, wanted: Callable[[str], object]) -> list[Operation]:
        """The nodes whose operation's name passes a test, in forward order."""
        found = [
            Operation(number, name, node)
            for name, nodes in self.survey().nodes.items()
            if wanted(name)
            for number, node in nodes
        ]
        return sorted(found, key=lambda operation: operation.number)
