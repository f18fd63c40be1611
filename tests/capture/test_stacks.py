"""The true-number suite under DeepSpeed, FSDP1, DDP's options and pipelines, on gloo for real."""

import json
from pathlib import Path

import numpy as np
import pytest

from pulsegrad.store.listing import list_runs
from pulsegrad.store.reader import StoredRun
from tests.capture.stack_job import CASES
from tests.capture.stack_reference import LIMIT, STEPS, Net, reference
from tests.helpers import STACK_LIBRARIES, torchrun, warnings_of

pytestmark = pytest.mark.slow
JOB = Path(__file__).with_name("stack_job.py")


def launch(ranks, names):
    """All in one launch, since starting takes longer than training."""
    torchrun(ranks, JOB, *names)
    return check_all(ranks, names, Path.cwd())


def check_all(ranks, names, folder):
    runs = [StoredRun(entry.folder) for entry in list_runs(folder / "store")]
    problems = {}
    for name in names:
        try:
            assert [path.read_text() for path in folder.glob(f"{name}.error*")] == []
            (run,) = [run for run in runs if run.run.name == name]
            check(run, name, ranks, json.loads((folder / f"{name}.json").read_text()))
        except (AssertionError, ValueError) as error:
            problems[name] = error
    if problems:
        raise ExceptionGroup(f"wrong under {', '.join(problems)}", list(problems.values()))
    assert len(runs) == len(names)


def truth_of(name, ranks, skipped):
    if name.startswith("pipe"):
        truth = reference(ranks // 2, 2, skipped, clips=False, micro_first=True)
        truth.losses[skipped[:1]] = np.nan  # The first bad step has a NaN in its input.
        return truth
    if name == "ddp_subgroup":
        return reference(1, stride=ranks)
    arguments = CASES[name].args
    accumulation = arguments[1] if len(arguments) > 1 else 1
    return reference(ranks, accumulation, skipped, clips=name != "ddp_ignored")


def by_layer(table):
    assert sorted(table.modules) == sorted(Net.LAYERS)
    return table.values[:, [table.modules.index(name) for name in Net.LAYERS]]


def check_stop(run, result):
    assert result["identical"]
    (incident,) = run.incidents
    assert (incident.step, incident.rank, incident.positions, incident.skipped) == (
        5,
        1,
        (3,),
        False,
    )
    assert (run.run.steps, warnings_of(run)) == (5, ["non_finite"])
    assert "skip= leaves nothing out" in " ".join(note.text for note in run.run.notes)


def check(run, name, ranks, result):
    if name == "zero3_stop":
        check_stop(run, result)
        return
    skipped, truth = result["skipped"], truth_of(name, ranks, result["skipped"])
    applied = np.array([step not in skipped for step in range(STEPS)])
    close = {"rtol": 5e-2 if "bf16" in name else 1e-2 if "fp16" in name else 2e-4, "err_msg": name}
    assert result["identical"]
    assert (run.run.status, run.run.steps, run.run.model.type) == ("completed", STEPS, "Net")
    assert [note for note in run.run.notes if note.topic == "failure"] == []
    assert warnings_of(run) == ["non_finite"] * ("skip" in name), run.findings
    assert run.series("loss").steps.tolist() == list(range(1, STEPS + 1))
    unchecked = {item.kind for item in run.checks if item.status == "could_not_check"}
    assert ("double_softmax" in unchecked) == name.startswith("pipe")
    assert ("gradients_discarded" in unchecked) == name.startswith("zero")
    notes = " ".join(note.text for note in run.run.notes)
    assert ("origin and rows are not observed" in notes) == name.startswith("pipe")
    if name.startswith("fsdp"):  # Rank 0 has found the scheduler behind the flat parameters.
        assert len(run.series("scheduler_step"))
    if name == "ddp_ignored":  # Each rank has a head of its own, which the reference has not.
        assert "norms are rank 0's alone" in notes
        return
    if name == "zero0_fp16":  # DeepSpeed divides gradients by a scale that they never had.
        first = run.series("loss").values[0], run.series("grad_norm").values[0]
        wanted = truth.losses[0], np.linalg.norm(truth.gradients[0])
        np.testing.assert_allclose(first, wanted, **close)
        return
    np.testing.assert_allclose(run.series("loss").values, truth.losses, **close)
    marks = run.series("skipped")
    left_out = {
        *marks.steps[marks.values > 0].tolist(),
        *(i.step for i in run.incidents if i.skipped),
    }
    assert sorted(step - 1 for step in left_out) == skipped
    assert bool(skipped) == any(word in name for word in ("fp16", "scaler", "skip"))

    table, totals = run.table("grad_norm"), np.linalg.norm(truth.gradients, axis=1)
    assert [run.run.model.by_name[n].trainable for n in Net.LAYERS] == [144, 272, 272, 51]
    rows = applied[table.steps - 1]
    np.testing.assert_allclose(
        by_layer(table)[rows], truth.gradients[table.steps[rows] - 1], **close
    )
    assert len(table.steps) >= 4
    norms = run.series("grad_norm").values
    np.testing.assert_allclose(norms[np.isfinite(norms)], totals[applied], **close)
    # In a step in which its scale grows, ZeRO 3 clips by a norm that it unscales with the new one.
    if not name.startswith(("pipe", "zero3_fp16")):
        clipping = run.series("clip_coef")
        wanted = np.minimum(1, LIMIT / totals)
        assert wanted.min() < 0.8
        kept = applied[clipping.steps - 1]
        np.testing.assert_allclose(clipping.values[kept], wanted[applied], **close)

    weights = run.table("weight_norm")
    assert len(weights.steps) >= 5
    np.testing.assert_allclose(by_layer(weights), truth.weights[weights.steps - 1], **close)
    updates = run.table("update_ratio")
    moved = applied[updates.steps - 1]
    column = updates.values[moved, updates.modules.index("first")]
    ratios = column / truth.updates[updates.steps[moved] - 1, 0]  # Estimated from rank 0's shard.
    assert len(ratios) >= 4 and ((ratios > 0.6) & (ratios < 1.6)).all(), ratios


@pytest.mark.long
@pytest.mark.skipif(not STACK_LIBRARIES.exists(), reason="`make test` installs DeepSpeed")
def test_deepspeed():
    launch(2, [name for name in CASES if name.startswith("zero")])


def test_fsdp1_ddp_and_pipelines():
    launch(2, [name for name in CASES if not name.startswith("zero") and name != "pipe_fsdp2"])


def test_a_pipeline_of_sharded_stages():
    launch(4, ["pipe_fsdp2"])
