"""When the fast path is taken and left, and what it may hold or leave unread meanwhile."""

import gc
import weakref
from contextlib import nullcontext
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pulsegrad as pug
from benchmarks.standin import late, waits
from pulsegrad.capture.incidents import loss_code
from pulsegrad.capture.incidents.readings import WeightCopy
from pulsegrad.capture.step.queue import StepQueue
from pulsegrad.capture.step.recorder import StepRecorder
from pulsegrad.capture.step.sample_planner import SamplePlanner
from pulsegrad.capture.tensors.norms import NormPlan
from tests.capture.fast_kit import batch_for, loss_of, routine, troubles
from tests.helpers import batch, mlp, on_another_thread, warnings_of


@pytest.mark.parametrize("way", ["by keyword", "in a dictionary"])
def test_a_short_batch_is_seen_however_it_is_given(way):
    class Layer(nn.Linear):
        def forward(self, x):
            return super().forward(x["x"] if isinstance(x, dict) else x)

    torch.manual_seed(0)
    model, (x, y) = Layer(8, 3), batch(64)
    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    easiest = nn.functional.cross_entropy(model(x), y, reduction="none").argsort()[:2]
    with pug.init(sample_every=1000):
        for step in range(1, 76):
            rows = easiest if step == 75 else slice(None)
            output = model(x=x[rows]) if way == "by keyword" else model({"x": x[rows]})
            nn.functional.cross_entropy(output, y[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert troubles(pug.load().window())["short_batch", None] == 75


def test_a_new_optimizer_after_routine_steps_loses_no_step(device):
    torch.manual_seed(0)
    model = mlp().to(device)
    model.clips = False
    with pug.init(sample_every=40):
        for step in range(1, 126):
            if step in (1, 70):
                optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
            routine(model, optimizer)
    run = pug.load()
    assert list(run.series("loss").steps) == list(range(1, 126))
    assert "optimizer_reset" in {finding.kind for finding in run.findings}


@pytest.mark.parametrize("steps", [75, 90])
def test_running_statistics_that_a_routine_step_spoils_are_reported(device, steps, routine_steps):
    torch.manual_seed(0)
    model = mlp().insert(2, nn.BatchNorm1d(16)).to(device)
    model.clips = True
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    with pug.init(sample_every=1000):
        for step in range(1, steps + 1):
            if step == 70:
                model[2].running_var.fill_(torch.inf)
            routine(model, optimizer)
    assert 70 in routine_steps
    (finding,) = (finding for finding in pug.load().findings if finding.kind == "non_finite")
    assert (finding.modules, finding.step) == (("2",), min(steps, 80))


def end_a_run_after_routine_steps(device, close):
    """Only the read at its end can find the spoiled running statistics."""
    torch.manual_seed(0)
    model = mlp().insert(2, nn.BatchNorm1d(16)).to(device)
    model.clips, optimizer = True, torch.optim.Adam(model.parameters(), 1e-4)
    session = pug.init(sample_every=1000)
    for _ in range(75):
        routine(model, optimizer)
    model[2].running_var.fill_(torch.inf)
    close(session)
    return pug.load()


def test_running_statistics_are_read_only_by_the_training_thread(device):
    own = end_a_run_after_routine_steps(device, lambda session: session.close())
    other = end_a_run_after_routine_steps(device, lambda session: on_another_thread(session.close))
    assert (warnings_of(own), warnings_of(other), other.run.steps) == (["non_finite"], [], 75)


def test_a_device_that_has_failed_by_the_end_is_named_in_the_coverage(standin, monkeypatch):
    def fail_and_close(session):
        monkeypatch.setattr(NormPlan, "read", read)
        session.close()

    read = Mock(side_effect=RuntimeError("CUDA error: device-side assert triggered"))
    run = end_a_run_after_routine_steps(standin, fail_and_close).run
    assert run.steps == 75
    assert [(note.topic, note.subject) for note in run.notes] == [("coverage", "device")]


def test_the_path_is_seldom_tried_while_each_step_trains_other_layers(
    device, routine_steps, monkeypatch
):
    # Detectors ask for samples from their own thread, so at a step that varies.
    monkeypatch.setattr(SamplePlanner, "request", lambda planner: None)
    torch.manual_seed(0)
    model = mlp().to(device)
    model.clips = False
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    with pug.init(sample_every=1000):
        for step in range(1, 281):
            model[0].requires_grad_(step > 200 or step % 2 == 0)
            routine(model, optimizer)
    assert 0 < sum(step <= 200 for step in routine_steps) < 12
    assert set(range(274, 281)) <= set(routine_steps)


def test_a_step_that_is_skipped_for_a_norm_within_the_usual_range_keeps_its_number(
    device, routine_steps
):
    torch.manual_seed(0)
    model = mlp().to(device)
    optimizer, (x, y) = torch.optim.SGD(model.parameters(), 1e-9), batch_for(model)
    with pug.init(sample_every=1000):
        norms = []
        for step in range(1, 76):
            output = model(x)
            output.register_hook(partial(torch.mul, other=4 if step in (20, 70, 73) else 1))
            nn.functional.cross_entropy(output, y).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1).item())
            if norms[-1] < 3 * norms[0]:
                optimizer.step()
            optimizer.zero_grad()
    run = pug.load()
    assert {70, 73} <= set(routine_steps)
    assert (run.run.steps, run.series("skipped").steps.tolist()) == (75, [20, 70, 73])


def test_a_safe_loss_is_read_again_ever_more_rarely(monkeypatch):
    model, (x, y), steps, read_at = mlp(), batch(), [], []
    optimizer, read = torch.optim.SGD(model.parameters(), 1e-4), loss_code.read
    monkeypatch.setattr(loss_code, "read", lambda *a: read_at.append(len(steps)) or read(*a))
    with pug.init(sample_every=10_000):
        for step in range(1600):
            steps.append(step)
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
    gaps = dict(zip(read_at, np.diff(read_at), strict=False))
    assert all(gap <= max(64, step // 16) + 1 for step, gap in gaps.items())
    assert read_at[-1] > 1490 and gaps[read_at[-2]] > 85


def run_backward_and_clip(model):
    loss_of(model).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)


def get_a_dictionary(model):
    with model[-1].register_forward_hook(lambda module, args, output: {"logits": output}):
        model(batch_for(model)[0])


@pytest.mark.parametrize("last_act", [run_backward_and_clip, loss_of, get_a_dictionary])
def test_a_model_that_is_dropped_within_a_routine_step_leaves_its_device(
    standin, routine_steps, last_act
):
    model = mlp().to(standin)
    model.clips, optimizer = True, torch.optim.SGD(model.parameters(), 1e-3)
    weights = [weakref.ref(parameter) for parameter in model.parameters()]
    with pug.init(sample_every=1000):
        for _ in range(60):
            routine(model, optimizer)
        last_act(model)
        del model, optimizer
        gc.collect()
        assert 60 in routine_steps and [weight() for weight in weights] == [None] * 4


@pytest.mark.parametrize(("pace", "keeps_up"), [(nullcontext, True), (late, False)])
def test_only_a_device_that_is_behind_has_its_weights_copied(standin, pace, keeps_up, monkeypatch):
    monkeypatch.setattr(SamplePlanner, "request", lambda planner: None)
    model, copies, rows = mlp().to(standin), Mock(), Mock()
    model.clips, optimizer = True, torch.optim.SGD(model.parameters(), 1e-3)
    with pug.init(sample_every=1000), pace():
        for _ in range(50):
            routine(model, optimizer)
        monkeypatch.setattr(WeightCopy, "take", copies)
        monkeypatch.setattr(StepQueue, "add_row", rows)
        for _ in range(10):
            routine(model, optimizer)
    assert (copies.called, rows.called) == (not keeps_up, keeps_up)


def test_the_graph_of_a_dropped_call_is_gone_before_the_next_call(device, routine_steps):
    model = mlp().to(device)
    model.clips, optimizer = False, torch.optim.SGD(model.parameters(), 1e-3)
    with pug.init(sample_every=1000):
        for _ in range(60):
            routine(model, optimizer)
        output, held = weakref.ref(model(batch_for(model)[0])), []
        model[0].register_forward_pre_hook(lambda *call: held.append(output() is not None))
        routine(model, optimizer)
    assert 60 in routine_steps and held == [False]


def test_a_routine_step_neither_changes_training_nor_lets_a_device_run_dry(
    standin, routine_steps, monkeypatch
):
    monkeypatch.setattr("pulsegrad.session.worker._PERIOD", 3600)

    def train():
        torch.manual_seed(0)
        model = mlp().insert(0, nn.Dropout(0.1)).to(standin)
        optimizer, (x, y) = torch.optim.AdamW(model.parameters(), fused=True), batch_for(model)
        before, drained = waits(), []
        with late():
            for _ in range(62):
                nn.functional.cross_entropy(model(x), y).backward()
                mark = torch.accelerator.current_stream(standin).record_event()
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
                drained.append(mark.query())
        return waits() - before, sum(drained[50:]), [p.tolist() for p in model.parameters()]

    bare = train()
    with pug.init(sample_every=1000):
        assert train() == bare
    assert len(routine_steps) > 5


def test_a_short_batch_takes_only_its_own_step_off_the_fast_path(monkeypatch):
    monkeypatch.setattr("pulsegrad.capture.step.fast.full_steps._TINY", 3600)
    monkeypatch.setattr(SamplePlanner, "request", lambda planner: None)
    full, after_update = [], StepRecorder.after_update
    monkeypatch.setattr(
        StepRecorder,
        "after_update",
        lambda recorder, applied: full.append(recorder.count) or after_update(recorder, applied),
    )
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    loader = DataLoader(TensorDataset(*batch(64 * 12 + 48)), 64, shuffle=True)
    with pug.init(sample_every=1000):
        for _ in range(54):
            for x, y in loader:
                nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
                optimizer.zero_grad()
    assert [step for step in full if step > 50 * 13] == [51 * 13, 52 * 13, 53 * 13, 54 * 13]


def test_a_gradient_that_is_nan_from_the_start_leaves_capture_on():
    model = mlp()
    model.append(nn.Identity())[-1].shift = nn.Parameter(torch.tensor(-1.0))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with pug.init(sample_every=1000):
        for _ in range(70):
            shift = model[-1].shift
            (loss_of(model) + torch.where(shift > 0, shift.sqrt(), 0.0)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert len(pug.load().window()) == 70
