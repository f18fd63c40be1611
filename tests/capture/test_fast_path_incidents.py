"""A bad step among routine ones is found and explained as on the full path."""

from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import pulsegrad as pug
from benchmarks.standin import late
from pulsegrad.capture.incidents.history import Level, NormHistory
from pulsegrad.capture.step.fast.noted_calls import NotedCalls
from pulsegrad.capture.step.sample_planner import SamplePlanner
from tests.capture.fast_kit import InParts, batch_for, deep, loss_of, routine
from tests.helpers import batch, mlp
from tests.incidents.kit import SIZE, Net, data, fit, line_of, takes_root, watched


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


def test_a_bad_row_in_a_routine_step_of_a_deep_model_is_found(device, routine_steps):
    torch.manual_seed(0)
    train_to_a_bad_row(deep().to(device))
    assert routine_steps[-1] == 70
    (incident,) = pug.load().incidents
    assert (incident.step, incident.where, incident.positions) == (70, "input", (7,))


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
