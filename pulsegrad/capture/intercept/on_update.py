"""What happens when an optimizer steps."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from threading import get_ident
from typing import Any

import torch
from torch.optim import Optimizer

from pulsegrad._private import pytorch
from pulsegrad.capture.attribution.model_search import parameters_of
from pulsegrad.capture.attribution.optimizer_view import OptimizerView
from pulsegrad.capture.attribution.step_numbers import primed
from pulsegrad.capture.incidents.protection import Action
from pulsegrad.capture.intercept.loop_state import LoopState
from pulsegrad.capture.intercept.on_clipping import OnClipping
from pulsegrad.capture.intercept.optimizer_call import OptimizerCall
from pulsegrad.capture.intercept.withholding import Withheld
from pulsegrad.capture.pause import pause
from pulsegrad.capture.step.fast.path import FastPath
from pulsegrad.capture.step.recorder import StepRecorder


class _Thread(threading.local):
    step: OptimizerCall | None = None
    count = 0
    """Optimizer steps that it has begun."""


class OnUpdate:
    """Gives each update, with its passes and clippings, to the recorders of its models."""

    def __init__(self, loop: LoopState, clipping: OnClipping) -> None:
        self.count = 0
        """Updates begun, by all optimizers in the process."""
        self._loop, self._shortcut, self._clipping = loop, loop.shortcut, clipping
        self._thread = _Thread()
        self._routine: FastPath | None = None
        """Set while the fast path's update is being made, in place of its thread's ``step``."""

    @property
    def count_on_this_thread(self) -> int:
        """Those of them that torch optimizers began on this thread."""
        return self._thread.count

    @property
    def in_step(self) -> bool:
        """Whether an optimizer may be running our hooks."""
        return self._thread.step is not None or self._routine is not None

    # The step of a torch optimizer

    def enter(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """The global pre hook. It may return new arguments, with the closure wrapped."""
        shortcut = self._shortcut
        path = shortcut.usable
        if path is not None and shortcut.offer(FastPath.take_step, path, optimizer, args, kwargs):
            self._routine = path
            return None
        if (path := self._routine) is not None and path.thread == get_ident():
            # That update has raised, or this one is part of it.
            self._thread.step = step = OptimizerCall(optimizer, (path.recorder,))
            step.read, step.fast_path, self._routine = True, path, None
        arguments = self._loop.guard.run(self._begin, optimizer, args, kwargs)
        self.protect(self._thread.step)
        return arguments

    def _begin(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        router, early_calls = self._loop.router, self._loop.early_calls
        if (step := self._thread.step) is not None:
            if pytorch.step_depth() > 1:
                step.nested = True
                return None
            for recorder in step.recorders:  # That step raised.
                recorder.close()
        if pytorch.is_priming(optimizer):
            primed.add(optimizer)
            self._thread.step = None
            return None
        if early_calls and not router.recorders:
            router.adopt_stray(optimizer, early_calls[-1].reference())
        parameters = parameters_of(optimizer)
        is_empty = not parameters and router.expects(optimizer)
        if not (is_empty or any(map(pytorch.is_real, parameters))):  # A dry run.
            self._thread.step = None
            return None
        self.count += 1
        self._thread.count += 1
        step = self._thread.step = OptimizerCall(self._loop.views.view_or_self(optimizer))
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._read(step)
            return None
        if not router.undecided(step.optimizer):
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
    def _read_after_closure(self, step: OptimizerCall) -> None:
        self._loop.guard.run(self._read, step, False, True)
        self.protect(self._thread.step)

    def leave(self) -> None:
        """The global post hook."""
        if (path := self._routine) is not None and path.thread == get_ident():
            self._routine = None
            self._shortcut.end_step(path)
            return
        step = self._thread.step
        if step is None or pause.depth or (step.nested and pytorch.step_depth() > 1):
            return
        self._thread.step = None
        if step.fast_path:
            self._shortcut.end_step(step.fast_path)
            return
        if step.withheld:
            step.withheld.give_back()
        if self._loop.guard.run(self._end, step) and pytorch.graph_task() == -1:
            for recorder in step.recorders:
                recorder.report_step()

    def _end(self, step: OptimizerCall) -> bool:
        if not step.read:  # The optimizer never called its closure.
            self._read(step)
        passes, recorders = self._loop.passes, self._loop.router.recorders
        for recorder in step.recorders:
            if recorder.last_pass != passes.count:
                others = [other.model.in_graphs for other in recorders if other is not recorder]
                passes.discard(recorder, recorder.last_pass, others)
                recorder.take_turn(passes.count, recorder.last_turn)
            recorder.after_update(applied=step.withheld is None)
            self._learn_classes(recorder)
        is_alone = len(recorders) == 1 and not step.nested and pytorch.graph_task() == -1
        only = step.recorders[0] if is_alone and step.recorders else None
        self._shortcut.after_full_step(only, step.optimizer)
        self._close_views(step)
        return True

    # Steps that no torch optimizer announces

    def open_step(self, step: OptimizerCall) -> None:
        """A framework is about to apply an update. The caller holds the guard."""
        self.count += 1
        self._read(step)

    def close_step(self, step: OptimizerCall, applied: bool) -> Sequence[StepRecorder]:
        """It has, or it has skipped it. Returns the recorders that have a step to report."""
        for recorder in step.recorders:
            recorder.after_update(applied)
            self._learn_classes(recorder)
        self._close_views(step)
        return step.recorders

    def skipped_by_scaler(self, optimizer: Any) -> None:
        """A loss scaler has decided not to step this optimizer."""
        for recorder in self._loop.guard.run(self._record_skipped, optimizer) or ():
            self._stop_if_asked(recorder, recorder.bad_steps.take_action())
            recorder.report_step()

    def _record_skipped(self, optimizer: Any) -> tuple[StepRecorder, ...]:
        step = OptimizerCall(self._loop.views.view_or_self(pytorch.stepping_optimizer(optimizer)))
        self._read(step, skipped=True)
        for recorder in step.recorders:
            recorder.after_update(applied=False)
        self._close_views(step)
        return step.recorders

    # What all steps have in common

    def _route(self, step: OptimizerCall) -> None:
        loop = self._loop
        step.recorders, step.routed = loop.router.route(step.optimizer), True
        if isinstance(step.optimizer, OptimizerView):
            loop.views.show(step.optimizer)
        for recorder in step.recorders:
            recorder.move_to(loop.passes.calling_thread(recorder.model.reach))
            recorder.before_update(step.optimizer, loop.early_calls.copy())

    def _read(self, step: OptimizerCall, skipped: bool = False, in_closure: bool = False) -> None:
        loop, source = self._loop, step.source
        view = step.optimizer if isinstance(step.optimizer, OptimizerView) else None
        if view and in_closure:  # The gradients are new since the view was made.
            loop.views.view_or_self(source)
            if step.routed:
                loop.views.show(view)
        if not step.routed:
            self._route(step)
        loop.skips.stepped()
        if loop.by_hand.on and not step.by_hand:
            loop.by_hand.stand_down()
        step.read = True
        optimizer, passes, recorders = step.optimizer, loop.passes, loop.router.recorders
        self._clipping.notice_compiled()
        scale = loop.views.prepare(step, loop.clips.waiting, loop.scaling.take(source, skipped))
        clips = [*step.clips, *loop.clips.waiting] if step.clips else loop.clips.waiting
        for recorder in step.recorders:
            model, member = recorder.model, recorder.model.optimizers[id(optimizer)]
            others = [other.model.in_graphs for other in recorders if other is not recorder]
            # A sharded unit may run for the first time in any step.
            if not recorder.count or (
                model.gathered and passes.has_strays(recorder.last_pass, [model.in_graphs, *others])
            ):
                model.find_gathered()
            ids = model.reach if recorder.count else loop.router.first_reach(recorder, member)
            claimed = passes.claim(recorder, ids, recorder.last_pass, others, model.gathered)
            for other in recorders if recorder.count else ():
                if other.last_pass > recorder.last_pass and other.thread == recorder.thread:
                    model.note_rival()
            if step.is_late:
                model.numbering.hear_late()
            recorder.take_turn(passes.count, self.count)
            recorder.read(optimizer, claimed, clips, scale, in_closure)
        if view:
            view.drop_gradients()

    def protect(self, step: OptimizerCall | None) -> None:
        """Do what ``skip`` and ``stop_on`` ask, once an optimizer's gradients have been read."""
        if step is None or not step.read or pause.depth:
            return
        for recorder in step.recorders:
            action = recorder.bad_steps.take_action()
            if action.skip and not action.error:
                step.withheld = step.withheld or self._loop.guard.run(Withheld, step.source)
            elif action.may_stop:
                self._loop.guard.run(recorder.after_update, False)
                self._stop_if_asked(recorder, action)

    def _stop_if_asked(self, recorder: StepRecorder, action: Action) -> None:
        """The detectors hear of the step before its update, and may have training stopped."""
        if not action.may_stop:
            return
        guard = self._loop.guard
        guard.run(recorder.close)
        if (stop := recorder.run.before_damage(action.error)) is not None:
            self._thread.step = None
            guard.run(self._loop.views.close)
            guard.run(recorder.bad_steps.restore_buffers)
            raise stop

    def _close_views(self, step: OptimizerCall) -> None:
        for recorder in step.recorders:
            if recorder.latest and not recorder.latest.settled:
                return
        self._loop.views.close()

    def _learn_classes(self, recorder: StepRecorder) -> None:
        """A model that was found late, such as a sweep's second, shows its classes in step 2."""
        if recorder.count == 1 and not recorder.saw_calls:
            self._loop.model_calls.start_scouting()
        elif recorder.count <= 2:
            self._loop.model_calls.stop_scouting()
        if early_calls := self._loop.early_calls:
            own, is_first = recorder.model.index.all_modules, recorder.count == 1
            others = [call for call in early_calls.copy() if id(call.module) not in own]
            early_calls.clear()
            early_calls.extend(others if is_first else ())
