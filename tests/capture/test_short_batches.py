"""A short batch is noisy, so it must leap further than others to be looked into."""

import pytest
import torch
from torch import nn

import pulsegrad as pug
from pulsegrad.capture.incidents.protection import Judge
from pulsegrad.capture.step.sample_planner import SamplePlanner
from tests.helpers import batch, mlp


@pytest.mark.parametrize(
    ("rows", "factor", "is_odd"), [(2, 12, False), (64, 12, True), (2, 1e4, True)]
)
def test_a_short_batch_must_leap_further_to_be_looked_into(
    rows, factor, is_odd, device, monkeypatch
):
    monkeypatch.setattr(SamplePlanner, "request", lambda planner: None)
    torch.manual_seed(0)
    model = mlp().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-7)
    x, y = (tensor[:2].to(device) for tensor in batch())
    with pug.init(sample_every=1000):
        for step in range(1, 71):
            size, weight = (rows, factor) if step == 60 else (64, 1)
            loss = nn.functional.cross_entropy(model(x.repeat(size // 2, 1)), y.repeat(size // 2))
            (loss * weight).backward()
            optimizer.step()
            optimizer.zero_grad()
    run = pug.load()
    assert any(step.number >= 60 for step in run.window().samples) == is_odd
    assert bool(run.incidents) == is_odd


def test_an_operation_on_the_finished_loss_is_not_taken_for_a_batch_of_one():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with pug.init():
        for step in range(10):
            loss = model(batch()[0]).square().mean()
            (loss.abs() if step % 2 else loss).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert "short_batch" not in {event.name for event in pug.load().window().events}


def repeated_rows(sizes, weights):
    """Trains on the same two rows, with these sizes of batch and some steps' losses multiplied."""
    torch.manual_seed(0)
    model, (x, y) = mlp(), batch(2)
    optimizer = torch.optim.SGD(model.parameters(), 1e-7)
    for step, size in enumerate(sizes, 1):
        loss = nn.functional.cross_entropy(model(x.repeat(size // 2, 1)), y.repeat(size // 2))
        (loss * weights.get(step, 1)).backward()
        optimizer.step()
        optimizer.zero_grad()


def test_a_smaller_batch_that_lasts_becomes_the_usual_one():
    with pug.init(sample_every=1000):
        repeated_rows([256] * 50 + [4] * 100, {140: 12})
    assert [incident.step for incident in pug.load().incidents] == [140]


def test_short_batches_leave_the_usual_gradient_norm_as_it_is():
    judge = Judge()
    for share in [1, 1, 1, 1 / 64] * 20:
        judge.norm_level(0, 8.0, share)
    assert judge.norms(0).usual == pytest.approx(8.0)


def test_a_short_batch_is_skipped_for_the_reason_that_was_asked_for():
    with pug.init(skip="loss_spike"):
        repeated_rows([64] * 39 + [2, 64], {40: 12})
    assert [(i.step, i.kind, i.skipped) for i in pug.load().incidents] == [(40, "loss_spike", True)]
