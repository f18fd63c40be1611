"""Finds where a pass's NaN or infinity was born, and which examples it was born of."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from pulsegrad._private.autograd_nodes import function_name
from pulsegrad.capture.incidents import rows
from pulsegrad.capture.incidents.inquiry import Cause, Inquiry
from pulsegrad.capture.incidents.kept_passes import KeptCall
from pulsegrad.capture.incidents.loss_values import Fault
from pulsegrad.capture.incidents.second_run import Birth, Tracer, is_finite, second_run
from pulsegrad.capture.moments.calls import ModelCall, is_computed
from pulsegrad.capture.tensors.nested import named_tensors

_MOST_TRIALS = 3
"""So many guesses at the rows are tried, each with a run of its own."""


def _results(output: Any) -> list[Tensor]:
    """The model's own losses if it has any, or else all that it returned."""
    tensors = {name: tensor for name, tensor in named_tensors(output) if tensor.is_floating_point()}
    single = {name: tensor for name, tensor in tensors.items() if tensor.numel() == 1}
    if len(single) == len(tensors) and "loss" not in single:  # A detector gives only its losses.
        return list(single.values())
    losses = [tensor for name, tensor in single.items() if "loss" in name]
    return losses or [*single.values()][:1] or list(tensors.values())


def _birth(inquiry: Inquiry, call: ModelCall, backward: bool, **change: Any) -> Birth | None:
    with second_run(call, inquiry.names, **change) as run:
        assert isinstance(run.mode, Tracer)
        output = run.forward(with_graph=backward)
        results = _results(output)
        if backward:
            trained = [p for p in call.module.parameters() if p.requires_grad]
            results = [grad for grad in run.backward(output, trained) if grad is not None]
        inquiry.note_run(call, run.mode)
        return run.mode.birth_of(results)


def _guesses(inquiry: Inquiry, birth: Birth) -> Iterator[list[int]]:
    seen: list[set[int]] = []
    for marks in birth.marks:
        for split in rows.by_row(marks, inquiry.batch):
            places = rows.marked(split)
            if set(places) not in seen and len(places) < inquiry.batch.size:
                seen.append(set(places))
                yield places


def _rows_of_birth(inquiry: Inquiry, kept: KeptCall, birth: Birth, backward: bool) -> list[int]:
    """The examples without which the call is finite. Shapes suggest them, and a run proves it."""
    if birth.where in ("weight", "buffer"):
        return []
    if inquiry.batch.size == 1:
        return [0]
    if birth.where == "input" and inquiry.batch.examples:  # Its marks are of a single example.
        return []
    guesses = list(_guesses(inquiry, birth))[:_MOST_TRIALS]
    # Batch statistics and reductions spread one example's fault before anything is marked.
    guesses += [places for places in inquiry.odd_inputs(kept.call) if places not in guesses][:2]
    for places in guesses:
        change = rows.replacing(inquiry.batch, places)
        if _birth(inquiry, kept.call, backward, change=change) is None:
            return places
    return []


def _in_model(inquiry: Inquiry, backward: bool) -> Cause | None:
    for kept in inquiry.runnable_calls():
        birth = inquiry.attempt(_birth, inquiry, kept.call, backward)
        if birth is None:
            continue
        if birth.where == "unobserved":
            return _in_output(inquiry, kept)
        if birth.where == "input" and _takes_bad_activations(kept.call):
            return None  # The code between two calls made it.
        if not backward and kept.outputs and not _was_bad(kept):
            inquiry.note_difference(kept.call)
            continue
        inquiry.blamed_call = kept.call
        places = inquiry.attempt(_rows_of_birth, inquiry, kept, birth, backward) or []
        blame = "rows" if places else ""
        if birth.where in ("weight", "buffer"):
            blame = "model"
        elif not places and birth.marks and _all_rows(inquiry, birth.marks[0]):
            blame = _batch_or_model(inquiry, kept.call, backward)
        return Cause(
            where="input" if birth.where == "input" else birth.where,
            module=None if birth.where == "input" else birth.place.module,
            operation=birth.operation,
            source=birth.place.source or inquiry.caller(kept.call),
            library_source=birth.place.library,
            places=places,
            blame=blame,
        )
    return None


def _takes_bad_activations(call: ModelCall) -> bool:
    return any(is_computed(t) and not is_finite(t) for t in call.tensors().values())


def _was_bad(kept: KeptCall) -> bool:
    """Whether the first run's output held a NaN or +inf, or was an infinite loss."""
    return any(
        not is_finite(tensor) and (tensor.numel() == 1 or not bool((tensor < math.inf).all()))
        for _, tensor in kept.outputs.values()
    )


def _all_rows(inquiry: Inquiry, marks: Tensor) -> bool:
    split = next(rows.by_row(marks, inquiry.batch), None)
    return split is not None and len(rows.marked(split)) == inquiry.batch.size


def _batch_or_model(inquiry: Inquiry, call: ModelCall, backward: bool) -> str:
    """An earlier batch that was sound tells which."""
    earlier = inquiry.earlier_call(call)
    if earlier is None:
        return "batch_or_model"
    is_sound = inquiry.attempt(lambda: _birth(inquiry, earlier.call, backward) is None)
    return "batch_or_model" if is_sound is None else "batch" if is_sound else "model"


def _in_loss(inquiry: Inquiry, fault: Fault, where: str) -> Cause:
    assert inquiry.loss is not None
    shapes = inquiry.loss.earlier_shapes(fault.operation)
    split = None
    if fault.marks is not None and shapes is not None:
        split = next(rows.by_row(fault.marks, inquiry.batch, shapes), None)
    places = [] if split is None else rows.marked(split)
    blame = "rows" if places else ""
    if len(places) == inquiry.batch.size > 1:
        places, blame = [], "batch" if fault.from_outside else "batch_or_model"
    elif fault.operation.name.startswith("NllLoss") and not places:
        target, ignored = (fault.operation.saved.get(key) for key in ("target", "ignore_index"))
        if target is not None and bool((target == ignored).all()):
            where, blame = "no_labels", "batch"
            places = [0] if inquiry.batch.size == 1 else []
    return Cause(
        where="target" if fault.from_outside else where,
        operation=function_name(fault.operation.name),
        source=inquiry.line_of(fault.operation),
        places=places,
        blame=blame,
        certain=fault.certain,
    )


def _in_data(inquiry: Inquiry) -> Cause | None:
    """What can be said with no second run: that the batch was bad when it came."""
    found = rows.bad_in_loader(inquiry.batch)
    places: Sequence[int] | None = found[1] if found else None
    for tensor in rows.inputs_of(inquiry.kept) if places is None else ():
        if tensor.is_floating_point() and bool((marks := ~(tensor < math.inf)).any()):
            split = next(rows.by_row(marks, inquiry.batch), None)
            places = [] if split is None else rows.marked(split)
            break
    if places is None:
        return None
    source = inquiry.caller(inquiry.kept.calls[0].call) if inquiry.kept.calls else None
    if len(places) == inquiry.batch.size > 1:
        return Cause(where="input", source=source, blame="batch")
    return Cause(where="input", source=source, places=list(places), blame="rows" if places else "")


def _forward_fault(inquiry: Inquiry) -> Fault | None:
    if inquiry.loss is None:
        return None
    keys = [*inquiry.kept.entries, inquiry.loss.code.root]
    return next(filter(None, map(inquiry.loss.forward_fault, keys)), None)


def explain_loss(inquiry: Inquiry) -> Cause:
    """For a pass whose loss is not finite."""
    if cause := _in_model(inquiry, backward=False):
        if cause.where == "input" and not cause.places and (data := _in_data(inquiry)):
            return cause._replace(blame=data.blame, places=data.places)
        if cause.where == "forward" and not cause.places and _lacks_labels(inquiry, cause):
            return _without_labels(inquiry, cause)
        return cause
    bad_calls = [kept for kept in inquiry.kept.calls if _was_bad(kept)]
    is_fed = bad_calls and _takes_bad_activations(bad_calls[0].call)
    if bad_calls and not is_fed and inquiry.has_run(bad_calls[0].call):
        inquiry.note_difference(bad_calls[0].call)
        return Cause()
    fault = inquiry.attempt(_forward_fault, inquiry) if is_fed or not bad_calls else None
    if fault and fault.certain:
        return _in_loss(inquiry, fault, "loss")
    if cause := _in_data(inquiry):
        return cause
    if fault:
        return _in_loss(inquiry, fault, "loss")
    if bad_calls:
        return _in_output(inquiry, bad_calls[0])
    if (
        inquiry.loss
        and inquiry.kept.calls
        and (fault := inquiry.attempt(inquiry.loss.lost_constant))
    ):
        return _in_loss(inquiry, fault, "loss")
    calls = inquiry.kept.calls
    were_finite = calls and all(kept.outputs or inquiry.has_run(kept.call) for kept in calls)
    return Cause(where="loss") if were_finite else Cause()


def _lacks_labels(inquiry: Inquiry, cause: Cause) -> bool:
    """A model's own cross-entropy makes a NaN from finite scores only if it has no label.

    Under Trainer it is a sum, which the model then divides by the count of labels.
    """
    if cause.operation != "div":
        return cause.operation == "nll_loss"
    counts = (kept.call.kwargs.get("num_items_in_batch") for kept in inquiry.kept.calls)
    return any(count is not None and bool(count == 0) for count in counts)


def _without_labels(inquiry: Inquiry, cause: Cause) -> Cause:
    places = [0] if inquiry.batch.size == 1 else []
    return cause._replace(where="no_labels", blame="batch", places=places)


def _in_output(inquiry: Inquiry, kept: KeptCall) -> Cause:
    """The model could not be run again, but its output shows which examples were spoiled."""
    for _, tensor in kept.outputs.values():
        split = next(rows.by_row(~(tensor < math.inf), inquiry.batch), None)
        places = [] if split is None else rows.marked(split)
        if 0 < len(places) < inquiry.batch.size:
            return Cause(places=places, blame="rows")
    return Cause()


def explain_gradients(inquiry: Inquiry) -> Cause | None:
    """For a pass with a finite loss, in a step whose gradients are not. None if it is not at fault."""
    if cause := _in_model(inquiry, backward=True):
        return cause
    # Backward cannot always be run again, and the loss may have left out a NaN in the output.
    if inquiry.obstacle and (cause := _in_model(inquiry, backward=False) or _in_data(inquiry)):
        return cause
    if bad_calls := [kept for kept in inquiry.kept.calls if _was_bad(kept)]:
        return _in_output(inquiry, bad_calls[0])
    fault = inquiry.attempt(inquiry.loss.backward_fault) if inquiry.loss else None
    if fault is None:
        return None
    cause = _in_loss(inquiry, fault, "loss_backward")
    return cause._replace(certain=inquiry.obstacle is None)
