"""A bad step in words, for findings and for ``pug incident``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pulsegrad._util.codec import jsonable
from pulsegrad._util.text import number, some
from pulsegrad.store.incidents import Incident

_EPSILON = "Look there for a square root, norm, power or log at zero, and put an epsilon inside it."
_CAN_ONLY_OVERFLOW = ("mse_loss", "exp", "mul", "sum")
_OVERFLOWED = (
    "The values were too large for their type. If the outputs had been growing, mend that first. "
    "Otherwise scale the targets, or work out the loss in float32."
)
_STORIES = {
    "input": (
        "The batch already held a NaN or infinity",
        "Check this step's batch and its preprocessing, such as a division by a zero deviation.",
    ),
    "target": (
        "A NaN or infinity {probably}came into the loss with a target or another constant",
        "Check this step's targets and weights, and how they are made.",
    ),
    "no_labels": (
        "Every label of the batch is ignored, or it is empty, so its mean loss is 0 / 0",
        "Drop examples that have no label left, for instance after truncation.",
    ),
    "forward": (
        "A NaN or infinity was {probably}born in the forward pass{of}{at}",
        "Look there for an overflow (use bf16 or float32), a log or division of zero, or an "
        "attention row that is wholly masked.",
    ),
    "loss": (
        "The model's output was finite, and a NaN or infinity was {probably}born in the loss{at}",
        "Check for a batch whose labels are all ignored, and for a log or division of zero in the "
        "loss.",
    ),
    "backward": (
        "The loss was finite, but backward made a NaN or infinity{inside}{at}",
        _EPSILON,
    ),
    "loss_backward": (
        "The loss was finite, but its own backward pass {probably}made a NaN or infinity{at}",
        _EPSILON,
    ),
    "gradients": (
        "The loss was finite and the gradients were not{back}. Where that began was not observed",
        "Look after that module for a square root, norm, power or log at zero. "
        'With skip="non_finite" the step is looked into before its update.',
    ),
    "optimizer": (
        "The optimizer's update turned finite gradients into non-finite weights",
        "Lower the learning rate. For Adam on fp16 weights, keep float32 weights under autocast, "
        "or raise eps to 1e-4.",
    ),
    "weight": (
        "The weights{of} held a NaN or infinity before this step",
        "Check the checkpoint, the initialisation, and any code that writes to these weights.",
    ),
    "buffer": (
        "The running statistics{of} are not finite, so evaluation will be wrong",
        "Restore a checkpoint or reset that layer's running statistics, and mend the overflow "
        "before it.",
    ),
    "constant": (
        "A tensor that the forward pass{of} uses{at} held a NaN or infinity before this step",
        "Check how that buffer or constant is made, and any code that writes to it.",
    ),
    "elsewhere": (
        "The gradients are not finite, though rank {rank}'s loss was. No rank has reported the origin so far",
        "`pug incident` has what the ranks kept of this step.",
    ),
    "unobserved": (
        "The loss or the gradients are not finite; where that began was not observed",
        "`pug incident` has what was kept of this step. Rerun its batch uncompiled, under "
        "torch.autograd.detect_anomaly(), to find the origin.",
    ),
}
_BLAME = {
    "batch": "The batch as a whole is at fault, not single rows: the model handles the one before.",
    "model": "The model is at fault, not this batch: it now fails on the one before too.",
    "batch_or_model": "No few rows caused it: the whole batch or the model is at fault.",
}
_DIFFERENT = (
    "A second run of the same batch, with the same weights and random state, gave a different "
    "result. That points at hardware or a race, not at data."
)
_SECOND_RUNS = {
    "different": _DIFFERENT,
    "different_uncompiled": "A second, uncompiled run of the same batch gave a different result. "
    "That points at the compiled code, hardware or a race, not at data.",
}
HARDWARE_ADVICE = (
    "Check this machine's devices for errors, and any custom kernel or extra stream for a race."
)
_SPIKE_ADVICE = {
    "rows": "Look at those examples: `pug incident` shows them. Mend or drop them if they are wrong.",
    "batch": "Look at this step's batch, which `pug incident` has, and at any change to the loss.",
    "model": "Look at the update before this step. If this recurs, lower the learning rate.",
}
_TITLES = {
    "non_finite": "NaN or infinity",
    "loss_spike": "the loss spiked",
    "grad_explosion": "gradients exploded",
}
_SHOWN = 8
_EXAMPLES_SHOWN = 12


def differs(incident: Incident) -> bool:
    """Whether its second run gave another result."""
    return incident.second_run in _SECOND_RUNS


def origin(incident: Incident, module: str | None) -> tuple[str, str]:
    """How a NaN or infinity arose, with no full stop, and what to try. ``module`` is as shown."""
    if differs(incident) and incident.where == "unobserved":
        return "The model's output held a NaN or infinity", HARDWARE_ADVICE
    story, advice = _STORIES.get(incident.where, _STORIES["unobserved"])
    if incident.where == "loss" and incident.operation in _CAN_ONLY_OVERFLOW:
        advice = _OVERFLOWED
    story = story.format(
        of=f" of {module}" if module else "",
        inside=f" in {module}" if module else "",
        back=f", from {module} back" if module else "",
        at=f", at {incident.operation}" if incident.operation else "",
        probably="" if incident.certain else "probably ",
        rank=incident.rank,
    )
    if incident.obstacle and incident.where in ("unobserved", "gradients", "elsewhere"):
        story += f": {incident.obstacle}"
    return story, advice


def details(incident: Incident) -> list[str]:
    """Sentences on whose fault it was. Data set rows are left to ``Finding.rows``."""
    sentences = [_SECOND_RUNS[incident.second_run]] if differs(incident) else []
    is_said = incident.where in ("weight", "optimizer", "constant", "no_labels")
    if incident.blame == "batch" and incident.where in ("input", "target"):
        sentences.append("Every row of the batch has one.")
    elif incident.blame in _BLAME and not is_said:
        sentences.append(_BLAME[incident.blame])
    batch = f"micro-batch {incident.micro_batch}" if incident.micro_batch else "the batch"
    if incident.positions and not incident.rows:
        places = some([str(place) for place in incident.positions], _SHOWN)
        noun = "position" if len(incident.positions) == 1 else "positions"
        sentences.append(f"It came from {noun} {places} of {batch}. Positions count from 0.")
    elif incident.rows and incident.kind != "non_finite":
        amount = len(incident.rows)
        sentences.append("One row caused it." if amount == 1 else f"{amount:,} rows caused it.")
    if incident.rank and incident.where != "elsewhere":
        sentences.append(f"That was on rank {incident.rank}.")
    if incident.skipped:
        sentences.append("Its update was left out.")
    return sentences


def repeat(incident: Incident) -> list[str]:
    """A sentence, if its rows have been bad before."""
    if incident.bad_before is None:
        return []
    return [bad_at([incident.bad_before, incident.step], len(incident.rows))]


def bad_at(steps: list[int], rows: int) -> str:
    """A sentence for so many rows that were bad at two steps or more."""
    subject = "The same row was" if rows == 1 else "The same rows were"
    first, *later = (f"{step:,}" for step in steps)
    return f"{subject} bad at step {first} and again at {some(later, 3)}."


def summary(incident: Incident) -> str:
    """All of it in a few sentences."""
    if incident.kind == "non_finite":
        lead = origin(incident, incident.module and f"`{incident.module}`")[0] + "."
    elif incident.where == "elsewhere":
        lead = f"The mean loss over all ranks leapt, though rank {incident.rank}'s did not."
    else:
        is_loss = incident.kind == "loss_spike"
        name, value = ("loss", incident.loss) if is_loss else ("gradient norm", incident.grad_norm)
        lead = f"The {name} leapt."
        if value is not None and incident.usual is not None:
            lead = f"The {name} leapt from about {number(incident.usual)} to {number(value)}."
        if not incident.blame and not differs(incident):
            lead += f" Its rows could not be told apart{incident.obstacle and ': '}"
            lead += f"{incident.obstacle}."
    return " ".join([lead, *details(incident), *repeat(incident)])


def title(incident: Incident) -> str:
    """What went wrong, in a few words."""
    return _TITLES.get(incident.kind, incident.kind)


def line(incident: Incident) -> str:
    """Its step, title, rows and line of code, for a list."""
    words = f"step {incident.step:,}: {title(incident)}"
    if incident.rows:
        noun = "row" if len(incident.rows) == 1 else "rows"
        words += f", from {noun} {some([str(row) for row in incident.rows])}"
    if incident.source:
        words += f", at {incident.source}"
    return words + (" (skipped)" if incident.skipped else "")


def most_telling_first(incidents: Sequence[Incident]) -> list[Incident]:
    """NaNs, then spikes. Slight ones, and those whose rows were bad before, come last."""
    return sorted(
        incidents,
        key=lambda i: (not i.severe, i.bad_before is not None, i.kind != "non_finite", i.step),
    )


def examples_to_show(incident: Incident) -> list[int]:
    """Places in the batch: the blamed ones, then those with the highest losses for comparison."""
    losses, blamed = dict(enumerate(incident.row_losses)), incident.positions
    others = [place for place in range(incident.batch_size) if place not in blamed]
    places = [*blamed, *sorted(others, key=lambda place: -losses.get(place, 0.0))]
    return places[: min(_EXAMPLES_SHOWN, len(blamed) + 3) if blamed else _EXAMPLES_SHOWN]


def spike_advice(incident: Incident) -> str:
    """What to try, if the cause changes that; else empty."""
    if differs(incident):
        return HARDWARE_ADVICE
    return _SPIKE_ADVICE.get(incident.blame, "")


def as_json(incident: Incident) -> dict[str, Any]:
    """Its fields, with its ``summary``."""
    return dict(jsonable(incident)) | {"summary": summary(incident)}
