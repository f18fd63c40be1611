"""Hears of every backward pass, clipping and optimizer step in the process, and tells the tracks."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from pulsegrad._private import pytorch
from pulsegrad.capture import graph, objective, origin, patches
from pulsegrad.capture.adoption import Adoption, Host
from pulsegrad.capture.clipping import Clip, Clips
from pulsegrad.capture.hooks import ForwardHooks
from pulsegrad.capture.norms import Plans
from pulsegrad.capture.passes import Pass, Passes, is_relay, loss_value
from pulsegrad.capture.scaling import Scaling
from pulsegrad.capture.stride import Stride
from pulsegrad.capture.track import Track
from pulsegrad.records import Note

T = TypeVar("T")
_DORMANT = 50
"""After this many steps of other optimizers, graphs are no longer searched for a model."""
_BY_VALUE = "gradient norms are taken after clipping by value, which runs inside compiled code"


class _Step:
    """The outermost ``Optimizer.step`` on a thread."""

    __slots__ = ("nested", "optimizer", "read", "routed", "tracks")

    def __init__(self, optimizer: Optimizer, tracks: tuple[Track, ...] = ()) -> None:
        self.optimizer, self.tracks = optimizer, tracks
        self.nested = self.read = self.routed = False


class _Thread(threading.local):
    step: _Step | None = None
    backward: tuple[Pass | None, Sequence[Track]] | None = None
    """The pass that is running, and the sampled runs that it concerns."""
    paused = 0


class Observer:
    """Nothing but ``TrainingStopped`` leaves its methods."""

    def __init__(self, host: Host) -> None:
        self.on = True
        self.seconds = 0.0
        """Time taken from training."""
        self.traced = patches.Traced()
        self.lock = threading.RLock()
        self._host = host
        self._thread = _Thread()
        self._plans = Plans()
        self.passes, self._clips, self.scaling = Passes(), Clips(self._plans), Scaling()
        self._hooks = ForwardHooks(lambda: self.on and not self._thread.paused)
        self.adoption = Adoption(host, self._plans, self._hooks, self.passes)
        self._steps = 0
        self._search = origin.Search()
        self._stride: Stride | None = None
        self._ceiling = -math.inf
        self._undo = patches.install(self)
        for name, loss in pytorch.missing.items():
            host.note(Note("coverage", name, f"this torch lacks {name}, so {loss}"))

    def close(self) -> None:
        """Leave torch as it was."""
        self.on, self._stride = False, None
        self._hooks.remove()
        self._undo.close()

    @property
    def stepped(self) -> bool:
        """Whether any optimizer has stepped."""
        return self._steps > 0

    @property
    def in_step(self) -> bool:
        """Whether an optimizer may be running our hooks."""
        return self._thread.step is not None

    def pause(self, change: int) -> None:
        """Begin a pause of this thread with 1, and end it with -1."""
        self._thread.paused = max(0, self._thread.paused + change)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """What this thread does meanwhile is no part of training."""
        self.pause(1)
        try:
            yield
        finally:
            self.pause(-1)

    def before_cuda_graph(self) -> None:
        """A copy by the worker would spoil the capture, so it is left with nothing to copy."""
        if self.on:
            self._host.note(Note("coverage", "cuda graph", "CUDA graphs run unobserved"))
            self._host.drain()

    def _guarded(self, work: Callable[..., T], *arguments: Any) -> T | None:
        if not self.on or self._thread.paused:
            return None
        began, enabled = perf_counter(), torch.is_grad_enabled()
        try:
            with self.lock:
                pytorch.set_grad_enabled(False)
                if stride := self._stride:
                    self._stride, self._ceiling = None, stride.ceiling
                    stride.hand_over(self.passes)
                return work(*arguments)
        except Exception as error:
            self.on = False
            self._hooks.remove()
            self._host.fail("capture", error)
            return None
        finally:
            pytorch.set_grad_enabled(enabled)
            self.seconds += perf_counter() - began

    def _quickly(self, work: Callable[..., bool], *arguments: Any) -> bool:
        """Try the short way. Whatever trips it, such as a missing gradient, the full way can handle."""
        began = perf_counter()
        try:
            return self.on and not self._thread.paused and work(*arguments)
        except Exception:
            return False
        finally:
            self.seconds += perf_counter() - began

    def expect_changes(self) -> None:
        """Take the full way through the next step."""
        self._guarded(lambda: None)

    def retire(self, track: Track) -> None:
        """Finish a track's open step, and give it no more."""
        self._guarded(track.close)
        self.adoption.remove(track)

    def group_changed(self, ending: bool) -> None:
        """The default process group has been made, or is about to be destroyed."""
        self._guarded(self._host.group_changed, ending)

    # Backward passes

    def enter_backward(self, tensors: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """True if ``leave_backward`` must follow. Reentrant checkpoints' inner passes do not count."""
        if self._thread.backward or pytorch.graph_task() != -1:
            return False
        if self._stride and self._quickly(self._stride.take_loss, tensors, args, kwargs):
            self._thread.backward = None, ()
            return True
        begun = self._thread.backward = self._guarded(self._begin_pass, tensors, args, kwargs)
        return begun is not None

    def _begin_pass(
        self, tensors: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Pass, list[Track]] | None:
        if isinstance(tensors, Tensor):
            tensors = (tensors,)
        elif not isinstance(tensors, list | tuple):
            return None
        if any(isinstance(t, Tensor) and not pytorch.is_real(t) for t in tensors):
            return None
        only = graph.listed_inputs(args[4] if len(args) > 4 else kwargs.get("inputs"))
        weights = args[0] if args else kwargs.get("grad_tensors")
        relay = weights is not None and is_relay(tensors)
        loss = None if relay else loss_value(tensors, weights)
        roots, tracks = graph.roots_of(tensors), self.adoption.tracks
        awake = [t for t in tracks if self._steps - t.seen < _DORMANT or len(tracks) == 1]
        thorough = not awake or any(track.is_young for track in awake)
        item = self.passes.begin(loss, roots, only, [track.reach for track in awake], thorough)
        item.relay = relay
        if len(roots) == 1 and (supervised := objective.supervised_loss(roots[0])) is not None:
            item.terms = objective.terms(supervised)
        if type(loss) is float:
            # Attention over padding makes NaNs that the loss leaves out.
            masked = not awake or any(track.attends or track.slow for track in awake)
            item.origin = self._search.look(roots, loss, masked)
        reached = [track for track in tracks if not item.reach.isdisjoint(track.reach)]
        concerned = [track for track in reached or awake if track.sample]
        for track in tracks:
            first = partial(self._is_first, track, item) if track in concerned else None
            track.before_backward(roots, first)
        return item, concerned

    def _is_first(self, track: Track, item: Pass) -> bool:
        if item.reach.isdisjoint(track.reach):  # FSDP hides the parameters from the graph.
            return track.sample is not None and not track.sample.passes
        return len(self.passes.pending(track.reach, track.after)) == 1

    def leave_backward(self) -> None:
        """The pass has run, or raised."""
        (item, concerned), self._thread.backward = self._thread.backward or (None, ()), None
        if item or not self._stride:
            for track in self._guarded(self._end_pass, item, concerned) or ():
                track.report_step()

    def _end_pass(self, item: Pass | None, concerned: Sequence[Track]) -> list[Track]:
        if item:
            self.passes.end(item)
        if self._clips.waiting:
            self._clips.drop_stale()
        stepped = [track for track in self.adoption.tracks if track.after == self.passes.count]
        for track in (*stepped, *concerned):
            track.after_backward(self.scaling.in_gradients if track in concerned else None)
        return stepped

    # Clipping and scaling

    def clip(
        self, work: Callable[[list[Tensor]], T], given: Any, max_norm: Any = None, total: Any = 0.0
    ) -> T:
        """Let ``work`` clip the gradients of the parameters that it was given."""
        parameters = [given] if isinstance(given, Tensor) else list(given)
        clip = self._guarded(self._before_clip, parameters, max_norm, total)
        result = work(parameters)
        self._guarded(self._after_clip, clip, parameters)
        return result

    def _before_clip(self, parameters: list[Tensor], max_norm: Any, total: Any) -> Clip | None:
        if any(track.count and not track.reads for track in self.adoption.tracks):
            return None
        limit = None if max_norm is None else float(max_norm)
        clip = self._clips.before(parameters, limit, total, frozenset(self.scaling.unscaled))
        for track in self.adoption.tracks:
            if clip and track.sample and not clip.ids.isdisjoint(track.reach):
                track.sampler.gradients_complete(track.sample, self.scaling.in_gradients())
        return clip

    def _after_clip(self, clip: Clip | None, parameters: list[Tensor]) -> None:
        if clip:
            self._clips.after(clip, parameters)
        self.passes.accept_changes()

    def _notice_compiled_clip(self) -> None:
        if (late := self.traced.clip) is not None:
            self.traced.clip = None
            if clip := self._before_clip(*late):
                clip.read_late = True
        if self.traced.by_value:
            self._host.note(Note("coverage", "clipping", _BY_VALUE))

    def before_unscale(self) -> None:
        """Before ``GradScaler.unscale_``."""
        if self.traced.clip is not None:
            self._guarded(self._notice_compiled_clip)

    def unscaled(self, scaler: Any, optimizer: Any) -> None:
        """After ``GradScaler.unscale_``."""
        self._guarded(self.scaling.note_unscaled, scaler, optimizer)
        self._guarded(self.passes.accept_changes)

    def enter_scaler(self, scaler: Any) -> int:
        """Before ``GradScaler.step``. The answer is for ``after_scaler``."""
        self._guarded(self.scaling.enter, scaler)
        return self._steps

    def after_scaler(self, optimizer: Any, steps: int) -> None:
        """If no optimizer has stepped meanwhile, the scaler skipped the update."""
        if steps == self._steps and self.scaling.stepping is not None:
            for track in self._guarded(self._skip, optimizer) or ():
                track.report_step()

    def _skip(self, optimizer: Any) -> tuple[Track, ...]:
        self._read(step := _Step(pytorch.stepping_optimizer(optimizer)), skipped=True)
        for track in step.tracks:
            track.after_update(step.optimizer, applied=False)
        return step.tracks

    # Optimizer steps

    def enter_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """The global pre hook. It may return new arguments, with the closure wrapped."""
        stride = self._stride
        plain = stride and stride.optimizer() is optimizer and len(args) == 1 and not kwargs
        if (
            stride
            and plain
            and not self._thread.step
            and self._quickly(stride.take_step, optimizer)
        ):
            self._thread.step = step = _Step(optimizer, (stride.track,))
            step.read = True
            return None
        return self._guarded(self._begin_step, optimizer, args, kwargs)

    def _begin_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if (step := self._thread.step) is not None:
            if pytorch.step_depth() > 1:
                step.nested = True
                return None
            for track in step.tracks:  # That step raised.
                track.close()
        self._steps += 1
        step = self._thread.step = _Step(optimizer)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._read(step)
            return None
        if not self.adoption.undecided(optimizer):
            self._route(step)

        @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
        def evaluate(*more: Any, **named: Any) -> Any:
            result = closure(*more, **named)
            if not step.read:
                self._read_after_closure(step)
            return result

        if len(args) > 1:
            return (args[0], evaluate, *args[2:]), kwargs
        return args, {**kwargs, "closure": evaluate}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _read_after_closure(self, step: _Step) -> None:
        self._guarded(self._read, step, False, True)

    def _route(self, step: _Step) -> None:
        step.tracks, step.routed = self.adoption.route(step.optimizer), True
        for track in step.tracks:
            track.before_update(step.optimizer)

    def _read(self, step: _Step, skipped: bool = False, in_closure: bool = False) -> None:
        if not step.routed:
            self._route(step)
        step.read = True
        optimizer, passes, tracks = step.optimizer, self.passes, self.adoption.tracks
        self._notice_compiled_clip()
        scale = self.scaling.take(optimizer, skipped)
        for track in step.tracks:
            member = track.members[id(optimizer)]
            others = [other.reach for other in tracks if other is not track]
            ids = track.reach if track.count else self.adoption.first_reach(track, member)
            claimed = passes.claim(track, ids, track.after, others)
            track.rivals |= track.count > 0 and any(other.after > track.after for other in tracks)
            track.after, track.seen = passes.count, self._steps
            track.read(optimizer, claimed, self._clips.waiting, scale, in_closure)

    def leave_step(self) -> None:
        """The global post hook."""
        step = self._thread.step
        if step is None or self._thread.paused or (step.nested and pytorch.step_depth() > 1):
            return
        self._thread.step = None
        if (stride := self._stride) and self._quickly(self._end_stride_step, stride):
            stride.track.outlet.stepped(False)
        elif self._guarded(self._end_step, step) and pytorch.graph_task() == -1:
            for track in step.tracks:
                track.report_step()

    def _end_stride_step(self, stride: Stride) -> bool:
        stride.track.after_plain_update()
        if stride.track.sample:
            self._stride, self._ceiling = None, stride.ceiling
        return True

    def _end_step(self, step: _Step) -> bool:
        if not step.read:  # The optimizer never called its closure.
            self._read(step)
        for track in step.tracks:
            if track.after != self.passes.count:
                others = [other.reach for other in self.adoption.tracks if other is not track]
                self.passes.discard(track, track.after, others)
                track.after = self.passes.count
            track.after_update(step.optimizer)
            last, alone = track.latest, len(self.adoption.tracks) == 1 and not step.nested
            if (
                alone
                and last
                and not self._thread.backward
                and Stride.fits(track, step.optimizer, last)
            ):
                self._stride = Stride(track, step.optimizer, last, self._plans, self._ceiling)
        return True
