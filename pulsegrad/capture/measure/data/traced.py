"""Keeps a plain sketch of each graph that torch.compile traces, since it hides them from autograd."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from pulsegrad._private import graphs
from pulsegrad.capture.measure.data.loss_lines import innermost_user_line
from pulsegrad.capture.measure.data.operations import Op
from pulsegrad.capture.moments.tap import Tap, Wires

_MOST_GRAPHS = 16
_RENAMED = {
    "iadd": "add",
    "isub": "sub",
    "imul": "mul",
    "truediv": "div",
    "itruediv": "div",
    "square": "pow",
    "subtract": "sub",
    "concat": "cat",
    "concatenate": "cat",
}
_CLASS_LOSS = "input target weight size_average ignore_index reduce reduction"
_ARGUMENTS = {
    "crossentropy": _CLASS_LOSS,
    "nllloss": _CLASS_LOSS,
    "softmax": "input dim",
    "logsoftmax": "input dim",
    "normalize": "input p dim",
    "pad": "input pad mode value",
    "scaleddotproductattention": "query key value attn_mask dropout_p is_causal",
    "multiheadattentionforward": (
        "query key value embed_dim num_heads in_weight in_bias bias_k bias_v add_zero_attn "
        "dropout_p out_weight out_bias training key_padding_mask need_weights attn_mask"
    ),
}
"""The names of the positional arguments, for the operations whose settings are read."""


class TracedOp(Op):
    """An operation of a compiled graph. It holds no tensor, and its shape is the traced one."""

    is_traced = True

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        inputs: Sequence[Op | None],
        settings: Mapping[str, Any],
        needs_grad: bool,
        source: str | None,
    ) -> None:
        self.name, self.shape, self.needs_grad, self.source = name, shape, needs_grad, source
        self._inputs, self._settings = inputs, settings

    @property
    def inputs(self) -> Sequence[Op | None]:
        return self._inputs

    @property
    def parameter_id(self) -> int | None:
        return self._settings.get("parameter")

    def setting(self, name: str) -> Any:
        return self._settings.get(name)


class Sketch(NamedTuple):
    """One traced graph."""

    parameters: Set[int]
    """The ids of the trainable parameters that it takes."""
    results: list[TracedOp]
    """Those that need gradients."""


def _name(node: fx.Node) -> str:
    if node.op in ("placeholder", "get_attr"):
        return "input"
    name = str(getattr(node.target, "__name__", node.target)).replace("_", "").lower()
    return _RENAMED.get(name, name)


def _slice_start(index: Any) -> int | None:
    """Where an index of plain slices begins. None for any other index."""
    parts = index if isinstance(index, tuple) else (index,)
    if not all(isinstance(part, slice) or part is Ellipsis or part is None for part in parts):
        return None
    starts = [part.start for part in parts if isinstance(part, slice) and part.start is not None]
    return sum(starts) if all(isinstance(start, int) for start in starts) else None


def _sketch_of(node: fx.Node, known: Mapping[fx.Node, TracedOp], parameter: int | None) -> TracedOp:
    value, name = graphs.example_of(node), _name(node)
    if isinstance(value, tuple | list) and value:
        value = value[0]
    is_tensor = isinstance(value, Tensor) and not value.is_nested
    shape = tuple(map(graphs.size_hint, value.shape)) if is_tensor else ()
    needs_grad = is_tensor and value.requires_grad
    given = dict(zip(_ARGUMENTS.get(name, "").split(), node.args, strict=False), **node.kwargs)
    settings: dict[str, Any] = {
        key: known[item] if isinstance(item, fx.Node) else item
        for key, item in given.items()
        if isinstance(item, fx.Node | int | str) or key == "pad"
    }
    if name == "pad":
        settings["pad"] = [n if isinstance(n, int) else None for n in settings.get("pad", ())]
    settings["parameter"] = parameter
    inputs: list[Op | None] = [known[item] for item in node.all_input_nodes]
    if name in ("sub", "mul"):
        inputs = [known[item] if isinstance(item, fx.Node) else None for item in node.args]
    if name == "getitem":
        settings["start"] = _slice_start(node.args[1])
        name = "select" if settings["start"] is None else "slice"
        whole = node.args[0]
        if isinstance(whole, fx.Node) and not isinstance(graphs.example_of(whole), Tensor):
            name = "alias"
    source = innermost_user_line(node.stack_trace or "") if needs_grad else None
    if name == "crossentropy" and inputs[0] is not None:
        scores = TracedOp("logsoftmax", inputs[0].shape, inputs[:1], {}, needs_grad, source)
        name, inputs = "nllloss", [scores, *inputs[1:]]
    return TracedOp(name, shape, inputs, settings, needs_grad, source)


def sketch(graph: fx.Graph, example_inputs: Sequence[Any]) -> Sketch:
    """What later steps need to know of a graph."""
    known: dict[fx.Node, TracedOp] = {}
    examples, parameters = iter(example_inputs), set()
    results: list[TracedOp] = []
    for node in graph.nodes:
        if node.op == "output":
            results = [known[item] for item in node.all_input_nodes if known[item].needs_grad]
            continue
        example = next(examples, None) if node.op == "placeholder" else None
        parameter = id(example) if isinstance(example, torch.nn.Parameter) else None
        known[node] = _sketch_of(node, known, parameter)
        if parameter and known[node].needs_grad:
            parameters.add(parameter)
    return Sketch(parameters, results)


class TracedGraphs(Tap):
    """Hears of each graph on its way to the compiler's backend."""

    def __init__(self, wires: Wires) -> None:
        super().__init__(wires)
        self.sketches: deque[Sketch] = deque(maxlen=_MOST_GRAPHS)
        if (builder := graphs.graph_builder()) is not None:
            wires.listen(builder, graphs.COMPILER_CALL, before=self._traced)

    def _traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        found = sketch(args[1].graph, args[2] if len(args) > 2 else ())
        if found.results:
            self.sketches.append(found)

    def result_of(self, node: Any, shape: tuple[int, ...]) -> TracedOp | None:
        """The traced result of this shape, for the autograd node of a compiled function."""
        leaves = (getattr(earlier, "variable", None) for earlier, _ in node.next_functions)
        return self._result(
            {id(leaf) for leaf in leaves if isinstance(leaf, torch.nn.Parameter)}, shape
        )

    def _result(self, parameters: Set[int], shape: tuple[int, ...]) -> TracedOp | None:
        """The latest graph's that takes these parameters. None unless exactly one fits."""
        for found in reversed(list(self.sketches)):
            if found.parameters != parameters:
                continue
            fitting = [op for op in found.results if op.shape == shape] or [
                op
                for op in found.results
                if len(op.shape) == len(shape) and op.shape[-1:] == shape[-1:]
            ]
            if len(fitting) > 1 and not shape:
                return fitting[-1]  # Of several scalars, the total is computed last.
            if len(fitting) == 1:
                return fitting[0]
        return None
