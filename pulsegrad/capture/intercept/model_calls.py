"""Hears of each call from the training loop into a model, with nothing attached to the model.

``__call__`` is wrapped on the class of each module that the loop calls. To learn those classes,
``nn.Module.__call__`` itself is wrapped until the first step. torch.compile must not trace that
wrapper, or it would compile again when the wrapper goes.
"""

from __future__ import annotations

import builtins
import operator
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType
from typing import Any

import torch
from torch import nn

from pulsegrad._private import pytorch
from pulsegrad._private.pytorch import frame_compiler
from pulsegrad._util.patching import swap
from pulsegrad._util.tensor_ref import TensorRef
from pulsegrad.capture.attribution import frameworks
from pulsegrad.capture.attribution.model_index import unwrapped
from pulsegrad.capture.intercept.compiled_functions import CompiledFunctions, InnerCall
from pulsegrad.capture.intercept.shortcut import Shortcut
from pulsegrad.capture.moments.calls import ModelCall, RandomState
from pulsegrad.capture.pause import pause
from pulsegrad.capture.tensors.devices import autocast_dtype

_MOST_SCOUTED = 2_000
"""A process that calls models this often without a step is not training yet."""
_MOST_CLASSES = 64
_CPU = torch.device("cpu")


class _Thread(threading.local):
    inside = False
    """Whether a model's call is running."""


_thread = _Thread()
_active: ModelCalls | None = None


def call_and_report(original: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Make a call. If it comes from the loop, report it."""
    calls = _active
    if calls is None or _thread.inside or pause.depth:
        return original(*args, **kwargs)
    is_compiled, path = frame_compiler(), calls.shortcut.usable
    if path and not is_compiled and (begun := path.calls.begin(module, args, kwargs)):
        _thread.inside = True
        try:
            output = original(*args, **kwargs)
        finally:
            _thread.inside = False
        try:
            path.calls.end(begun, args, kwargs, output)
        except Exception as error:
            calls.give_up(error)
        return output
    apart = pytorch.outside_compiler if is_compiled else operator.call
    if (call := apart(calls.enter, module, args, kwargs)) is None:
        return original(*args, **kwargs)
    _thread.inside = True
    undo = None
    try:
        undo = apart(calls.announce, call)
        output = original(*args, **kwargs)
    finally:
        _thread.inside = False
        if undo:
            apart(undo.close)
        if calls.scouting:
            apart(calls.resume_scouting)
    apart(calls.leave, call, output)
    return output


pytorch.skip_code(call_and_report.__code__)


def _wrapper(cls: Any) -> Callable[..., Any]:
    """Cloudpickle copies a script's classes whole, so it must work where we are not installed."""
    own, home = vars(cls).get("__call__"), __name__

    def call_module(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if own is not None:
                return own(self, *args, **kwargs)
            return super(cls, self).__call__(*args, **kwargs)
        # Looked up each time, because torch.fx replaces the inherited one while it traces.
        original = super(cls, self).__call__ if own is None else own.__get__(self)
        if (report := getattr(sys.modules.get(home), "call_and_report", None)) is None:
            return original(*args, **kwargs)
        return report(original, self, args, kwargs)

    # Dill stores all of a function's globals, so it gets only those that it needs.
    # After loading, torch.compile finds only ``torch`` among them, so traced lines use no other.
    # It gets no ``__name__``, because torch.compile would import the module of that name.
    scope = {"__builtins__": builtins, "__package__": __package__, "sys": sys, "torch": torch}
    alone = FunctionType(call_module.__code__, scope, closure=call_module.__closure__)
    return pytorch.not_compiled(cls.__call__, alone)


def _is_call_traced(model: nn.Module) -> bool:
    """Whether compiling it traces its class's ``__call__``, and so would depend on our wrapper."""
    cls = type(model)
    is_nested = sum(isinstance(inner, cls) for inner in model.modules()) > 1
    forward = getattr(cls, "forward", None)  # TorchScript's classes have none.
    return is_nested or getattr(forward, "__module__", "torch.").startswith("torch.")


class ModelCalls:
    """Reports each outermost call of a module that has parameters, once it has returned."""

    announce: Callable[[ModelCall], ExitStack | None]
    leave: Callable[[ModelCall, object], None]

    def __init__(self, shortcut: Shortcut, fail: Callable[[str, BaseException], None]) -> None:
        self.shortcut, self._fail = shortcut, fail
        self.scouting = False
        """Whether classes are being learned."""
        self._classes: set[type] = set()
        self._undo = ExitStack()
        self._scout: ExitStack | None = None
        self._scouted = 0
        self._lock = threading.RLock()
        self._known: dict[int, tuple[weakref.ref[Any], weakref.ref[Any], weakref.ref[Any]]] = {}
        """By the id of a called module: it, the model inside its wrappers, and one parameter."""
        self._may_scout = False
        self._functions = CompiledFunctions(self._is_from_loop, self._report_inner, self.give_up)

    def listen(
        self,
        undo: ExitStack,
        announce: Callable[[ModelCall], ExitStack | None],
        report: Callable[[ModelCall, object], None],
    ) -> None:
        """Call ``announce`` before each call, and ``report`` after it, until ``undo`` closes."""
        global _active
        self.announce, self.leave, _active = announce, report, self
        undo.callback(self.close)
        if pytorch.CompiledModule is not None:
            self._wrap(pytorch.CompiledModule)
        self._may_scout = pytorch.before_compiling(self._undo, self._before_compiling)
        self._functions.listen(self._undo)
        self.start_scouting()

    def close(self) -> None:
        """Leave all classes as they were. It takes no lock, since a forked child calls it."""
        global _active
        _active = None if _active is self else _active
        self.scouting = False
        self._unwrap_base()
        self._undo.close()

    def _wrap(self, cls: type) -> None:
        if cls not in self._classes and len(self._classes) < _MOST_CLASSES:
            self._classes.add(cls)
            swap(self._undo, cls, "__call__", _wrapper(cls))

    def start_scouting(self) -> None:
        """Learn the classes of the modules that the loop calls."""
        self.scouting, self._scouted = self._may_scout and _active is self, 0
        self.resume_scouting()

    def resume_scouting(self) -> None:
        """A model's call has ended."""
        with self._lock:
            if self.scouting and self._scout is None:
                self._scout = ExitStack()
                swap(self._scout, nn.Module, "__call__", _wrapper(nn.Module))

    def stop_scouting(self) -> None:
        """The classes are known."""
        with self._lock:
            self.scouting = False
            self._unwrap_base()

    def _unwrap_base(self) -> None:
        scout, self._scout = self._scout, None
        if scout:
            scout.close()

    def _before_compiling(self) -> None:
        if not _thread.inside:
            self.stop_scouting()

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> ModelCall | None:
        """The call, if it is one to report."""
        try:
            return self._enter(module, args, kwargs)
        except Exception as error:
            self.give_up(error)
            return None

    def _is_from_loop(self) -> bool:
        return _active is self and not _thread.inside and not pause.depth

    def _report_inner(self, inner: InnerCall) -> None:
        """A compiled function is about to make this call."""
        with torch.set_grad_enabled(inner.has_grad):
            if (call := self._enter(inner.module, inner.args, inner.kwargs, learns=False)) is None:
                return
            call = call._replace(autocast=inner.autocast, compiled=True)
            if undo := self.announce(call):
                undo.close()
            self.leave(call, None)

    def give_up(self, error: Exception) -> None:
        """Hear of no more calls, after an error of our own."""
        self.close()
        self._fail("the capture of batches", error)

    def _enter(
        self, module: nn.Module, args: Any, kwargs: Any, learns: bool = True
    ) -> ModelCall | None:
        if pytorch.is_inside_backward() or pytorch.is_tracing() or torch.compiler.is_compiling():
            return None
        if pytorch.is_transforming():  # Its tensors cannot be read once the transform has ended.
            return None
        if "forward" in module.__dict__ and frameworks.redirects_call(module):
            return None
        known = self._known.get(id(module))
        if known is None or known[0]() is not module or known[2]() is None:
            known = self._meet(module)
        if known is None or (model := known[1]()) is None or (parameter := known[2]()) is None:
            return None
        if self.scouting and learns:
            self._learn(module, model)
        device = _CPU if parameter.is_cpu else parameter.device
        autocast = autocast_dtype(device)
        compiled = model is not module or pytorch.compiled_call(module) is not None
        return ModelCall(known[1], args, kwargs, RandomState.now(device), autocast, compiled)

    def _meet(self, module: nn.Module) -> Any:
        """None for a module without parameters, and for a wrapper whose inner call will be seen."""
        compiled = pytorch.is_compiled(module)
        if not compiled and frameworks.wrapped_child(module):
            return None
        if (parameter := next(module.parameters(), None)) is None:
            return None
        if len(self._known) > _MOST_SCOUTED:
            self._known.clear()
        model = unwrapped(module) if compiled else module
        self._known[id(module)] = weakref.ref(module), weakref.ref(model), TensorRef(parameter)
        return self._known[id(module)]

    def _learn(self, module: nn.Module, model: nn.Module) -> None:
        """Wrap its class, and let the modules inside it run with no wrapper at all."""
        with self._lock:
            self._unwrap_base()
            self._wrap(type(module))
            # Trainer trains a compiled model, and evaluates the plain one inside it.
            if model is not module and not _is_call_traced(model):
                self._wrap(type(model))
            self._scouted += 1
            self.scouting = self._scouted < _MOST_SCOUTED
