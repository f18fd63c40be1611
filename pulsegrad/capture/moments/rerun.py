"""Runs a model's call again, and leaves no trace of that in training."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from pulsegrad._private import pytorch
from pulsegrad.capture.attribution.trained_model import TrainedModel
from pulsegrad.capture.moments.calls import ModelCall, RandomState
from pulsegrad.capture.moments.python_state import keep_python_state
from pulsegrad.capture.pause import paused


def why_not(model: TrainedModel) -> str | None:
    """The reason why this rank cannot run the model by itself; None if it can."""
    if model.sharding.split or model.hides_weights:
        return "a sharded model cannot be run by one rank alone"
    synchronised = (isinstance(module, nn.SyncBatchNorm) for _, module in model.index.modules())
    if model.sharding.ranks > 1 and any(synchronised):
        return "a model with SyncBatchNorm cannot be run by one rank alone"
    return None


def _copy_buffers(undo: ExitStack, model: nn.Module) -> None:
    """Give the modules copies of their buffers to write to."""
    copies: dict[int, Tensor] = {}
    for module in model.modules():
        buffers = pytorch.buffer_table(module)
        originals = dict(buffers.items())
        for name, buffer in originals.items():
            if buffer is not None:
                buffers[name] = copies.setdefault(id(buffer), buffer.clone())
            undo.callback(buffers.__setitem__, name, buffer)


@contextmanager
def leaving_no_trace(call: ModelCall) -> Iterator[None]:
    """Inside, ``call.module`` runs uncompiled, with the call's random state and precision.

    Afterwards its buffers, the Python objects that it reaches and all default generators are as
    they were before. Ask ``why_not`` first. It raises ``Refused`` if the model reads an iterator.
    """
    device = call.random_state.device
    with ExitStack() as undo:
        undo.enter_context(paused())
        keep_python_state(undo, call.module, call.args, call.kwargs)
        undo.enter_context(pytorch.running_eagerly())
        # The model may have been moved since the fast path learned its device.
        for place in {device, next(call.module.parameters(), torch.empty(0)).device}:
            undo.callback(RandomState.now(place).restore)
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        _copy_buffers(undo, call.module)
        if torch.amp.is_autocast_available(device.type):
            # With a cache, training would be served the weights that were cast here.
            casting = call.autocast is not None
            undo.enter_context(
                torch.autocast(device.type, call.autocast, casting, cache_enabled=False)
            )
        call.random_state.restore()
        yield
