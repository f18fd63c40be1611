"""An uncompiled forward pass of a compiled model, with hooks, just before the real one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pulsegrad._private import saved_tensors
from pulsegrad.capture.moments.calls import ModelCall
from pulsegrad.capture.moments.fence import Fence, Refused
from pulsegrad.capture.moments.forward_trace import ForwardTrace
from pulsegrad.capture.moments.loss_graph import LossGraph
from pulsegrad.capture.moments.rerun import leaving_no_trace
from pulsegrad.capture.tensors import graph
from pulsegrad.capture.tensors.nested import map_tensors, named_tensors

ModuleRan = Callable[[str, nn.Module, Any, Any, Any], None]
"""Takes a module's name, the module, its arguments, its keyword arguments and its output."""

_MOST_BUFFER_BYTES = 1 << 29
_MOST_SAVED_BYTES = 1 << 28
_ACTIVATIONS = ("Relu", "Tanh", "Sigmoid")


class _FewSaved:
    """Keeps only what measurements read from a graph, and only up to a size. No backward follows."""

    def __init__(self, device: torch.device) -> None:
        self._room = _MOST_SAVED_BYTES
        if device.type == "cuda":  # The real pass is about to need all of that.
            peak = torch.cuda.max_memory_allocated(device)
            self._room = (peak - torch.cuda.memory_allocated(device)) // 4

    def pack(self, tensor: Tensor) -> Tensor | None:
        if tensor.layout is not torch.strided or tensor.is_nested:
            return None
        may_be_attention = tensor.dim() in (0, 3, 4)
        if not may_be_attention and graph.operation(tensor.grad_fn) not in _ACTIVATIONS:
            return None
        self._room -= tensor.nbytes
        return tensor.detach() if self._room >= 0 else None


def _copy(tensor: Tensor) -> Tensor:
    """A model may write to its inputs."""
    return tensor.clone()


def _hook(undo: ExitStack, model: nn.Module, trace: ForwardTrace, ran: ModuleRan) -> None:
    """These hooks are the modules' own, so no compiled code on another thread meets them."""

    def enter(module: nn.Module, args: Any) -> None:
        trace.enter()

    for module in model.modules():
        if name := trace.index.names.get(id(module)):
            undo.enter_context(module.register_forward_pre_hook(enter))
            undo.enter_context(module.register_forward_hook(partial(ran, name), with_kwargs=True))


@contextmanager
def eager_pass(call: ModelCall, trace: ForwardTrace, ran: ModuleRan) -> Iterator[LossGraph]:
    """Make the call uncompiled, and give the graph behind its output.

    It raises ``Refused``, with nothing changed, where the pass would leave a trace.
    """
    model = call.module
    if sum(b.numel() * b.element_size() for b in model.buffers()) > _MOST_BUFFER_BYTES:
        raise Refused("its buffers are too large to copy")
    with ExitStack() as undo:
        undo.enter_context(leaving_no_trace(call))
        _hook(undo, model, trace, ran)
        saved = _FewSaved(call.random_state.device)
        with (
            torch.enable_grad(),
            torch.autograd.graph.saved_tensors_hooks(saved.pack, saved_tensors.unpack_kept),
            Fence(own=model.buffers()),
        ):
            args = [map_tensors(_copy, value) for value in call.args]
            kwargs = {name: map_tensors(_copy, value) for name, value in call.kwargs.items()}
            output = model(*args, **kwargs)
        tensors = [tensor for _, tensor in named_tensors(output)]
        yield LossGraph(tensors, graph.roots_of(tensors), None)
