"""Global forward hooks, which exist only while some run waits for a sampled forward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.modules import module as modules

from pulsegrad._private.pytorch import forget_forward_hook

if TYPE_CHECKING:
    from pulsegrad.capture.track import Track

_is_tracing: Callable[[], bool] = vars(torch.jit)["is_tracing"]


class ForwardHooks:
    """Hands each module's calls to the run that the module belongs to."""

    def __init__(self, listening: Callable[[], bool]) -> None:
        self._listening = listening
        self._tracks: tuple[Track, ...] = ()
        self._handles: tuple[Any, ...] = ()

    def add(self, track: Track) -> None:
        """Start to serve a run."""
        if track not in self._tracks:
            self._tracks += (track,)
        self._handles = self._handles or (
            modules.register_module_forward_pre_hook(self._before),
            modules.register_module_forward_hook(self._after, with_kwargs=True, always_call=True),
        )

    def remove(self, track: Track | None = None) -> None:
        """Stop serving one run, or all."""
        self._tracks = tuple(other for other in self._tracks if track not in (None, other))
        if not self._tracks:
            handles, self._handles = self._handles, ()
            for handle in handles:
                forget_forward_hook(handle)

    def _before(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling():
            return
        for track in self._tracks:
            sample = track.sample
            if (
                sample
                and sample.forward
                and id(module) in sample.layout.names
                and self._sees(track)
            ):
                sample.forward.enter()

    def _after(self, module: nn.Module, args: Any, *rest: Any) -> None:
        if torch.compiler.is_compiling():
            return
        for track in self._tracks:
            sample = track.sample
            if sample and (name := sample.layout.names.get(id(module))) and self._sees(track):
                # When forward raises, torch passes no keyword arguments.
                kwargs, output = rest if len(rest) == 2 else ({}, None)
                track.sampler.module_ran(sample, name, module, (args, kwargs, output))

    def _sees(self, track: Track) -> bool:
        return self._listening() and track.in_training_mode() and not _is_tracing()
