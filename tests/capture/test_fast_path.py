"""The fast path records what the full path does, on every device."""

import gc
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pulsegrad as pug
from benchmarks.standin import late, waits
from pulsegrad.capture.incidents import loss_code
from pulsegrad.capture.incidents.history import Level, NormHistory
from pulsegrad.capture.incidents.readings import WeightCopy
from pulsegrad.capture.step.fast.noted_calls import NotedCalls
from pulsegrad.capture.step.fast.path import FastPath
from pulsegrad.capture.step.queue import StepQueue
from pulsegrad.capture.step.recorder import StepRecorder
from pulsegrad.capture.step.sample_planner import SamplePlanner
from pulsegrad.capture.tensors.norms import FEW
from pulsegrad.session.api import current
from tests.helpers import DEVICES, batch, mlp, on_another_thread
from tests.incidents.kit import SIZE, Net, data, fit, line_of, takes_root, watched

STEPS, ODD = 62, 43


class InParts(nn.Sequential):
    """The loop calls its parts by themselves, and one of them attends."""

    def __init__(self):
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        super().__init__(
            nn.Linear(1, 8), layer, nn.Sequential(nn.BatchNorm1d(64), nn.Linear(64, 3))
        )

    def __call__(self, x):
        return self[2](self[1](self[0](x[..., None])).flatten(1))


class Residual(nn.Linear):
    def forward(self, x):
        return x + 0.1 * super().forward(x).tanh()


def deep():
    """It has so many like tensors that the CPU reads them in stacks, out of their order."""
    return nn.Sequential(*(Residual(8, 8) for _ in range(FEW // 2)), *mlp())


MODELS = {
    "plain": mlp,
    "clipping and batch norm": lambda: mlp().insert(2, nn.BatchNorm1d(16)),
    "in parts": InParts,
    "deep, with clipping": deep,
}

SETUPS = [
    *((kind, "cpu", nullcontext) for kind in MODELS),
    *(("plain", device, nullcontext) for device in DEVICES[1:]),
    ("clipping and batch norm", "standin", late),
    ("deep, with clipping", "standin", late),
    ("clipping and a device that lags", "standin", nullcontext),
]


def batch_for(model, size=16):
    return [tensor.to(next(model.parameters()).device) for tensor in batch(size)]


def loss_of(model, size=16):
    x, y = batch_for(model, size)
    return nn.functional.cross_entropy(model(x), y)


def routine(model, optimizer, size=16, factor=1.0, before_step=lambda: None):
    loss = loss_of(model, size)
    (loss if factor == 1 else loss * factor).backward()
    if model.clips:
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    before_step()
    optimizer.step()
    optimizer.zero_grad()


def accumulate(model, optimizer):
    loss_of(model).backward()
    routine(model, optimizer)


def discard_a_pass(model, optimizer):
    loss_of(model).backward()
    optimizer.zero_grad()
    routine(model, optimizer)


def discard_a_pass_in_place(model, optimizer):
    loss_of(model).backward()
    optimizer.zero_grad(set_to_none=False)
    routine(model, optimizer)


def clip(model, optimizer):
    loss_of(model).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
    optimizer.zero_grad()


def skip_a_nan(model, optimizer):
    (loss_of(model) * torch.nan).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.zero_grad()


def skip_a_nan_output(model, optimizer):
    model(batch_for(model)[0] * torch.nan).mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.zero_grad()


def leap_after_clipping(model, optimizer):
    routine(model, optimizer, before_step=lambda: optimizer.param_groups[0].update(lr=3e-3))


def call_twice(model, optimizer):
    loss_of(model)
    routine(model, optimizer)


def with_closure(model, optimizer):
    optimizer.step(lambda: loss_of(model).backward())
    optimizer.zero_grad()


def update_raises(model, optimizer):
    with optimizer.register_step_pre_hook(lambda *call: 1 / 0), pytest.raises(ZeroDivisionError):
        routine(model, optimizer)
    optimizer.zero_grad()


def drop_a_nan_output(model, optimizer):
    model(batch_for(model)[0] * torch.nan)
    routine(model, optimizer)


def update_on_another_thread(model, optimizer):
    loss_of(model).backward()
    on_another_thread(optimizer.step)
    optimizer.zero_grad()


def end_the_path_from_another_thread(model, optimizer):
    end = current().dispatcher._guard.end_fast_path
    with optimizer.register_step_pre_hook(lambda *call: on_another_thread(end)):
        routine(model, optimizer)


def change(action):
    return lambda model, optimizer: (action(model, optimizer), routine(model, optimizer))


ODD_STEPS = {
    "none": routine,
    "accumulation": accumulate,
    "discarded pass": discard_a_pass,
    "pass discarded in place": discard_a_pass_in_place,
    "clipping": clip,
    "skipped nan": skip_a_nan,
    "skipped nan output": skip_a_nan_output,
    "rate leaps after clipping": leap_after_clipping,
    "unused call": call_twice,
    "closure": with_closure,
    "update raises": update_raises,
    "step on another thread": partial(on_another_thread, routine),
    "update on another thread": update_on_another_thread,
    "ended by another thread": end_the_path_from_another_thread,
    "dropped nan": drop_a_nan_output,
    "no backward": lambda model, optimizer: optimizer.step(),
    "short batch": lambda model, optimizer: routine(model, optimizer, size=3),
    "spike": lambda model, optimizer: routine(model, optimizer, factor=1e3),
    "zero loss": lambda model, optimizer: routine(model, optimizer, factor=0.0),
    "nan": lambda model, optimizer: routine(model, optimizer, factor=torch.nan),
    "new rate": change(lambda model, optimizer: optimizer.param_groups[0].update(lr=1e-5)),
    "frozen layer": change(lambda model, optimizer: model[0].requires_grad_(False)),
    "lost state": change(lambda model, optimizer: optimizer.state.clear()),
}


@contextmanager
def behind_from_backward_on(model):
    """The device keeps up with the forward pass, so the loss comes at once and the norms do not."""
    with ExitStack() as block:

        def fall_behind(gradient):
            block.enter_context(late())

        with model[-1].weight.register_hook(fall_behind):
            yield


def window_of(odd_step, kind, device):
    torch.manual_seed(0)
    model = MODELS.get(kind, mlp)().to(device)
    model.clips = "clipping" in kind
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    with pug.init(sample_every=55) as session:
        for step in range(1, STEPS + 1):
            lags = "lags" in kind and step % 3
            with behind_from_backward_on(model) if lags else nullcontext():
                (odd_step if step == ODD else routine)(model, optimizer)
    return pug.load(session.run.id).window()


@pytest.mark.slow
@pytest.mark.parametrize("odd_step", ODD_STEPS.values(), ids=ODD_STEPS)
@pytest.mark.parametrize(("kind", "device", "pace"), SETUPS, indirect=["device"])
def test_both_paths_give_the_same_window(odd_step, kind, device, pace, monkeypatch):
    monkeypatch.setattr("pulsegrad.capture.step.fast.full_steps._ALL_UP_TO", 22)
    monkeypatch.setattr("pulsegrad.session.worker._PERIOD", 3600)
    # Detectors ask for samples from their own thread, so at a step that varies.
    monkeypatch.setattr(SamplePlanner, "request", lambda planner: None)
    taken, take_step = [], FastPath.take_step
    monkeypatch.setattr(
        FastPath, "take_step", lambda *call: taken.append(take_step(*call)) or taken[-1]
    )
    with pace():
        fast = window_of(odd_step, kind, device)
    assert sum(taken) > 10
    monkeypatch.setattr(FastPath, "fits", lambda *call: False)
    with pace():
        full = window_of(odd_step, kind, device)

    assert list(fast.steps) == list(full.steps) == list(range(1, STEPS + 1))
    for stat in ("loss", "lr", "grad_norm", "clip_coef", "clip_max_norm", "skipped"):
        np.testing.assert_array_equal(fast.series(stat).steps, full.series(stat).steps)
        np.testing.assert_allclose(fast.series(stat).values, full.series(stat).values, rtol=1e-6)
    norms = fast.table("grad_norm"), full.table("grad_norm")
    assert norms[0].modules == norms[1].modules
    np.testing.assert_array_equal(norms[0].observed, norms[1].observed)
    np.testing.assert_allclose(norms[0].values, norms[1].values, rtol=1e-6)
    assert {event.name for event in fast.events} == {event.name for event in full.events}
    assert troubles(fast) == troubles(full)


def troubles(window):
    """The first step of each. Spoiled buffers are reported again at every full step."""
    names = ("incident", "non_finite", "short_batch")
    latest_first = [event for event in reversed(window.events) if event.name in names]
    return {(event.name, event.data.get("where")): event.step for event in latest_first}


def test_one_explosion_does_not_hide_a_smaller_one():
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    with pug.init(sample_every=1000):
        for step in range(1, 206):
            factor = {100: 1e4, 205: 2e3}.get(step, 1)
            with model[0].weight.register_hook(partial(torch.mul, other=factor)):
                loss_of(model).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert [incident.step for incident in pug.load().incidents] == [100, 205]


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


def train_to_a_bad_row(model, clips=False):
    """Row 7 of step 70 is infinite. Returns that batch."""
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    with pug.init(sample_every=1000):
        for step in range(1, 71):
            x, y = batch_for(model)
            if step == 70:
                x[7] = torch.inf
            nn.functional.cross_entropy(model(x), y).backward()
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    return x


@pytest.fixture
def routine_steps(monkeypatch):
    """The counts of the steps whose forward pass the fast path has taken."""
    counts, take_loss = [], FastPath.take_loss

    def noting(path, *call):
        counts.append(path.recorder.count + 1)
        return take_loss(path, *call)

    monkeypatch.setattr(FastPath, "take_loss", noting)
    return counts


def test_a_bad_row_in_a_routine_step_of_a_deep_model_is_found(device, routine_steps):
    torch.manual_seed(0)
    train_to_a_bad_row(deep().to(device))
    assert routine_steps[-1] == 70
    (incident,) = pug.load().incidents
    assert (incident.step, incident.where, incident.positions) == (70, "input", (7,))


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
    model = MODELS["clipping and batch norm"]().to(device)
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


@pytest.mark.parametrize("spike", [70, 78])
def test_a_spike_is_compared_with_the_step_before_unless_steps_are_tiny(device, spike, monkeypatch):
    monkeypatch.setattr("pulsegrad.capture.step.fast.full_steps._TINY", 0.0)
    torch.manual_seed(0)
    model = mlp().to(device)
    model.clips = False
    nn.init.constant_(model[-1].bias, 5.0)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    with pug.init(sample_every=1000):
        for step in range(1, spike + 1):
            routine(model, optimizer, factor=100 if step == spike else 1)
            if step > spike - 6:  # The outputs grow by 15% a step, and the loss stays as it is.
                model[-1].bias.data *= 1.15
    (incident,) = pug.load().incidents
    assert (incident.step, incident.blame) == (spike, "batch")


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


@pytest.mark.parametrize("clips", [False, True])
def test_a_bad_row_in_a_routine_step_is_found_by_a_second_run(device, clips, routine_steps):
    torch.manual_seed(0)
    x = train_to_a_bad_row(mlp().insert(0, nn.Dropout(0.1)).to(device), clips)
    assert routine_steps[-1] == 70
    (incident,) = pug.load().incidents
    assert (incident.step, incident.where, incident.positions) == (70, "input", (7,))
    assert incident.second_run == "same" and torch.equal(incident.batch["args"][0], x.cpu())


def test_a_nan_in_a_routine_step_is_traced_through_the_parts_of_a_model(monkeypatch):
    noted, end = [], NotedCalls.end
    monkeypatch.setattr(
        NotedCalls,
        "end",
        lambda calls, *call: noted.append(calls._recorder.count + 1) or end(calls, *call),
    )
    torch.manual_seed(0)
    train_to_a_bad_row(InParts())
    assert noted.count(70) == 3
    (incident,) = pug.load().incidents
    assert (incident.step, incident.where, incident.positions) == (70, "input", (7,))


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


def test_a_batch_that_is_overwritten_in_a_routine_step_is_not_run_again(device, routine_steps):
    torch.manual_seed(0)
    model = mlp().to(device)
    optimizer, (x, y) = torch.optim.SGD(model.parameters(), 1e-3), batch_for(model)
    with pug.init(sample_every=1000):
        for step in range(1, 71):
            output = model(x)
            output.register_hook(partial(torch.mul, other=torch.nan if step == 70 else 1))
            nn.functional.cross_entropy(output, y).backward()
            x.add_(1e-3)
            optimizer.step()
            optimizer.zero_grad()
    (incident,) = pug.load().incidents
    assert (routine_steps[-1], incident.second_run) == (70, "not_made")
    assert incident.obstacle == "the loop has overwritten the batch"


@pytest.mark.parametrize("at", [30, 70])
def test_a_term_that_joins_the_loss_late_is_looked_into(device, at):
    torch.manual_seed(0)
    model = mlp().to(device)
    optimizer, (x, y) = torch.optim.SGD(model.parameters(), 1e-3), batch_for(model)
    with pug.init(sample_every=1000):
        for step in range(1, at + 1):
            loss = nn.functional.cross_entropy(output := model(x), y)
            if step == at:
                loss = loss + (output - output.detach()).square().sum().sqrt()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    (incident,) = pug.load().incidents
    assert (incident.step, incident.where, incident.operation) == (at, "loss_backward", "sqrt")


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


def fit_always_behind(model, x, y, device):
    with late():
        fit(model, x, y, device)


def fit_behind_in_backward(model, x, y, device):
    with ExitStack() as behind:
        model.to(device).first.weight.register_hook(lambda _: behind.enter_context(late()))
        fit(model, x, y, device, each=lambda step: behind.close())


@pytest.mark.parametrize("train", [fit_always_behind, fit_behind_in_backward])
def test_a_nan_gradient_that_arrives_a_step_late_is_traced_with_the_earlier_weights(
    standin, routine_steps, train
):
    x, y = data(72 * SIZE)
    x[69 * SIZE + 3, -1] = -1.0
    (incident,) = watched(
        lambda: train(Net(takes_root), x, y, standin), sample_every=1000
    ).incidents
    assert 70 in routine_steps
    assert (incident.step, incident.where, incident.rows) == (70, "backward", (69 * SIZE + 3,))
    assert incident.source == line_of(takes_root, ".sqrt()")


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


@pytest.mark.parametrize("at", [45, 63, 110])
def test_wrong_labels_are_not_blamed_on_a_model_that_learns_quickly(at):
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    with pug.init(sample_every=1000):
        for step in range(1, at + 1):
            x, y = batch(64)
            labels = x[:, :3].argmin(1) if step == at else y
            nn.functional.cross_entropy(model(x), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert [(item.step, item.blame) for item in pug.load().incidents] == [(at, "batch")]


def test_wrong_labels_are_not_blamed_on_a_model_that_has_followed_a_drift(device, monkeypatch):
    monkeypatch.setattr("pulsegrad.capture.step.fast.full_steps._SOME_UP_TO", 0)
    monkeypatch.setattr("pulsegrad.capture.step.fast.full_steps._TINY", 3600)
    monkeypatch.setattr("pulsegrad.capture.incidents.kept_passes._LOOK_EVERY", 512)
    monkeypatch.setattr(SamplePlanner, "request", lambda planner: None)
    torch.manual_seed(0)
    model = nn.Linear(8, 4).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 2e-2)
    with pug.init(sample_every=1000):
        for step in range(1, 191):
            x, angle = batch_for(model, 64)[0], np.clip((step - 70) / 100, 0, 1) * np.pi
            y = x[:, :4] * np.cos(angle) + x[:, 4:] * np.sin(angle) + torch.randn_like(x[:, 4:])
            nn.functional.mse_loss(model(x), y + 6 * (step == 190)).backward()
            optimizer.step()
            optimizer.zero_grad()
    (incident,) = pug.load().incidents
    assert incident.step == 190 and incident.blame != "model"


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


def test_a_model_that_is_also_called_under_a_function_transform_keeps_its_incidents():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with pug.init():
        for step in range(1, 11):
            x = batch()[0] * (torch.nan if step == 10 else 1)
            slopes = torch.func.vmap(torch.func.jacrev(model))(x)
            (model(x).square().mean() + slopes.square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert [(item.step, item.kind) for item in pug.load().incidents] == [(10, "non_finite")]


@given(st.lists(st.floats(1e-3, 1e3), min_size=1, max_size=60), st.floats(1e-3, 0.999))
@settings(max_examples=50, derandomize=True, deadline=None)
def test_the_bar_for_norms_is_where_their_judgement_changes(norms, share):
    history = NormHistory()
    history.learn(*norms)
    assert history.judge(share * history.bar) is Level.USUAL
    assert history.judge(1.001 * history.bar) is not Level.USUAL
