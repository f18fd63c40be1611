"""Runs a model's call again, and leaves no trace of that in training."""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pulsegrad._private import pytorch
from pulsegrad.capture.attribution.trained_model import TrainedModel
from pulsegrad.capture.moments.calls import ModelCall, RandomState
from pulsegrad.capture.moments.python_state import keep_data
from pulsegrad.capture.pause import paused
from pulsegrad.capture.tensors.nested import map_tensors


def why_not(model: TrainedModel) -> str | None:
    """The reason why this rank cannot run the model by itself; None if it can."""
    if model.sharding.split or model.hides_weights:
        return "a sharded model cannot be run by one rank alone"
    synchronised = (isinstance(module, nn.SyncBatchNorm) for _, module in model.index.modules())
    if model.sharding.ranks > 1 and any(synchronised):
        return "a model with SyncBatchNorm cannot be run by one rank alone"
    return None


def _put_back(table: dict[str, Any], saved: dict[str, Any]) -> None:
    table.update(saved)
    for key in table.keys() - saved.keys():
        del table[key]


def _protect(undo: ExitStack, model: nn.Module) -> None:
    """Give the modules copies of their buffers to write to, and undo what they assign."""
    copies: dict[int, Tensor] = {}
    for module in model.modules():
        for table in (vars(module), *pytorch.member_tables(module)):
            undo.callback(_put_back, table, dict(table))
        for parameter in pytorch.parameter_table(module).values():
            keep_data(undo, parameter)
        buffers = pytorch.buffer_table(module)
        originals = dict(buffers.items())
        for name, buffer in originals.items():
            if buffer is not None:
                buffers[name] = copies.setdefault(id(buffer), buffer.clone())
            undo.callback(buffers.__setitem__, name, buffer)


@contextmanager
def leaving_no_trace(call: ModelCall) -> Iterator[None]:
    """Inside, ``call.module`` runs uncompiled, with the call's random state and precision.

    Afterwards its weights, buffers and attributes, and all default generators, are as they were before.
    Ask ``why_not`` first.
    """
    device = call.random_state.device
    with ExitStack() as undo:
        undo.enter_context(paused())
        undo.enter_context(pytorch.running_eagerly())
        undo.callback(RandomState.now(device).restore)
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        _protect(undo, call.module)
        if torch.amp.is_autocast_available(device.type):
            # With a cache, training would be served the weights that were cast here.
            casting = call.autocast is not None
            undo.enter_context(
                torch.autocast(device.type, call.autocast, casting, cache_enabled=False)
            )
        call.random_state.restore()
        yield


def rerun(
    call: ModelCall, args: tuple[Any, ...] | None = None, kwargs: Mapping[str, Any] | None = None
) -> Any:
    """The output of the same call, or of one with other arguments. Autograd is off."""
    with leaving_no_trace(call), torch.no_grad():
        # Copies, because a model may write to its inputs.
        args = tuple(map_tensors(Tensor.clone, a) for a in (call.args if args is None else args))
        named = (call.kwargs if kwargs is None else kwargs).items()
        return call.module(*args, **{name: map_tensors(Tensor.clone, a) for name, a in named})
