"""What happens when the loop clips gradients."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, TypeVar

from torch import Tensor
from torch.compiler import is_compiling

from pulsegrad._private import pytorch
from pulsegrad._private.pytorch import frame_compiler, not_compiled, outside_compiler
from pulsegrad._util.patching import swap
from pulsegrad.capture.intercept.loop_state import LoopState
from pulsegrad.capture.moments.tap import Function
from pulsegrad.capture.moments.update import Clip
from pulsegrad.capture.step.fast.path import FastPath
from pulsegrad.records import Note

T = TypeVar("T")
_BY_VALUE = Note(
    "coverage",
    "clipping",
    "gradient norms are taken after clipping by value, which runs inside compiled code",
)


class CompiledClip:
    """Where compiled code leaves word of a clipping, since a call would break its graph."""

    by_norm: tuple[list[Tensor], float, Tensor] | None = None
    by_value = False

    def note_by_norm(self, parameters: list[Tensor], max_norm: float, total: Tensor) -> None:
        """Compiled code clips these gradients."""
        self.by_norm = parameters, max_norm, total

    def note_by_value(self) -> None:
        """Compiled code clips gradients by value."""
        self.by_value = True

    def take(self) -> tuple[list[Tensor], float, Tensor] | None:
        """The clipping by norm that has not been taken yet."""
        found, self.by_norm = self.by_norm, None
        return found


class OnClipping:
    """Reads gradients before they are clipped, and tells the recorders."""

    def __init__(self, loop: LoopState, note: Callable[[Note], None]) -> None:
        self.compiled = CompiledClip()
        self._loop, self._note = loop, note
        self._guard, self._shortcut = loop.guard, loop.shortcut

    def listen(self, undo: ExitStack) -> None:
        """Wrap torch's functions that clip by norm and by value."""
        by_norm = _wrap_whole_clipping if pytorch.CLIPS_IN_ONE else _wrap_scaling_down
        for cell, wrap in (
            (pytorch.NORM_CLIPPING, by_norm),
            (pytorch.VALUE_CLIPPING, _wrap_by_value),
        ):
            if cell is not None:
                swap(undo, cell, "cell_contents", wrap(self, cell.cell_contents))

    def around(
        self,
        work: Callable[..., T],
        given: Any,
        rest: tuple[Any, ...] = (),
        max_norm: Any = None,
        total: Any = 0.0,
    ) -> T:
        """Let ``work`` clip gradients. It takes the parameters that were given, and the ``rest``.

        ``total`` is the norm that it goes by, or None if it returns that.
        """
        guard, shortcut, parameters = self._guard, self._shortcut, given
        if type(given) is not list:  # Asking whether a list is a tensor is slow.
            parameters = [given] if isinstance(given, Tensor) else list(given)
        path = shortcut.usable
        if path and shortcut.offer(FastPath.take_clipping, path, parameters, max_norm, total):
            result = work(parameters, *rest)
            if path.is_on_device or path.may_be_skipped:
                guard.run_plainly(path.watch_gradients)
            return result
        clip = guard.run(self.before, parameters, max_norm, 0.0 if total is None else total)
        result = work(parameters, *rest)
        if clip and total is None:
            guard.run(clip.set_total, result)
        guard.run(self.after, clip, parameters, max_norm, result if total is None else total)
        return result

    def before(
        self, parameters: list[Tensor], max_norm: Any, total: Any, late: bool = False
    ) -> Clip | None:
        """Read the gradients that are about to be clipped."""
        loop, recorders = self._loop, self._loop.router.recorders
        if any(recorder.count and not recorder.reads for recorder in recorders):
            return None
        if parameters and not any(map(pytorch.is_real, parameters)):
            return None
        limit = None if max_norm is None else float(max_norm)
        for recorder in recorders:
            if recorder.is_on_this_thread:
                recorder.clip_called(parameters, limit)
        if not parameters:
            return None
        pieces, unscaled = loop.views.pieces_of(parameters), frozenset(loop.scaling.unscaled)
        clip = loop.clips.before(pieces or parameters, limit, total, unscaled, late)
        loop.views.stand_ins.empty(pieces or ())
        for recorder in recorders:
            if clip and not clip.ids.isdisjoint(recorder.model.reach):
                recorder.before_clipping(loop.scaling.in_gradients())
        return clip

    def after(self, clip: Clip | None, parameters: list[Tensor], max_norm: Any, total: Any) -> None:
        """They have been clipped."""
        loop = self._loop
        is_by_norm = max_norm is not None and any(map(pytorch.is_real, parameters))
        if is_by_norm and not loop.by_hand.is_training:
            loop.skips.after_clip(parameters, total, loop.scaling.unscaled)
        if clip:
            clip.remember(parameters)
        loop.passes.accept_changes()

    def notice_compiled(self) -> None:
        """Read the gradients that compiled code has clipped since this was last called."""
        if (found := self.compiled.take()) is not None:
            self.before(*found, late=True)
        if self.compiled.by_value:
            self._note(_BY_VALUE)


def _wrap_scaling_down(clipping: OnClipping, original: Function) -> Function:
    """For the part of ``clip_grad_norm_`` that is given the total norm."""
    traced = clipping.compiled

    def clip(parameters: Any, max_norm: float, total_norm: Tensor, foreach: Any = None) -> Any:
        if not is_compiling():
            arguments = original, parameters, (max_norm, total_norm, foreach), max_norm, total_norm
            if frame_compiler():
                return outside_compiler(clipping.around, *arguments)
            return clipping.around(*arguments)
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        traced.note_by_norm(parameters, max_norm, total_norm)
        return original(parameters, max_norm, total_norm, foreach)

    return not_compiled(original, clip)


def _wrap_whole_clipping(clipping: OnClipping, original: Function) -> Function:
    """For a torch whose ``clip_grad_norm_`` has no such part."""
    traced = clipping.compiled

    def clip(parameters: Any, max_norm: float, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            work, rest = partial(original, **kwargs), (max_norm, *args)
            return outside_compiler(clipping.around, work, parameters, rest, max_norm, None)
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        total = original(parameters, max_norm, *args, **kwargs)
        traced.note_by_norm(parameters, max_norm, total)
        return total

    return not_compiled(original, clip)


def _wrap_by_value(clipping: OnClipping, original: Function) -> Function:
    traced = clipping.compiled

    def clip(parameters: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            return outside_compiler(clipping.around, partial(original, **kwargs), parameters, args)
        traced.note_by_value()
        return original(parameters, *args, **kwargs)

    return not_compiled(original, clip)
