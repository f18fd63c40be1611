"""One row holds a fill value such as 1e20. The loss recovers, but Adam's state may not."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

import pulsegrad as pug
from benchmarks.standin import late
from tests.helpers import batch, cli_json, loss_of, mlp, warnings_of

KIND, BAD = "second_moment_swamped", 30


def train(device, fill, steps=60, each=lambda step, optimizer: None, clip=None, at=BAD, **adam):
    torch.manual_seed(0)
    with pug.init(sample_every=10):
        model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3)).to(device)
        optimizer = torch.optim.Adam(model.parameters(), 1e-3, **adam)
        for step in range(1, steps + 1):
            x, y = batch()
            if step == at:
                x[3] = fill
                y[3] = model(x.to(device))[3].argmin().item()
            nn.functional.cross_entropy(model(x.to(device)), y.to(device)).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()
            each(step, optimizer)
    return {finding.kind: finding for finding in pug.load().findings}


@pytest.mark.parametrize(("fill", "state"), [(1e25, "overflowed"), (1e12, "has reached")])
def test_frozen_weights_are_reported_under_their_cause(device, fill, state):
    found = train(device, fill, steps=140)
    swamped = found[KIND]
    assert BAD <= swamped.step <= BAD + 2 and not swamped.resolved
    assert state in swamped.message and set(swamped.modules) == {"0", "2"}
    overflows = fill > 1e19 and str(device) != "cpu"  # See the limits in docs/incidents.md.
    assert swamped.caused_by == ("non_finite" if overflows else "grad_explosion")
    assert found[swamped.caused_by].resolved and "activation_growth" not in found
    assert [(item.step, item.positions) for item in pug.load().incidents] == [(BAD, (3,))]
    assert cli_json("summary")["health"] == "warning"


@pytest.mark.parametrize("pace", [nullcontext, late])
def test_one_huge_row_in_a_sampled_step_is_no_growth_of_activations(standin, pace):
    with pace():
        found = train(standin, 1e12)
    assert "activation_growth" not in found and found["grad_explosion"].step == BAD


def test_it_ends_when_the_state_is_reset(device):
    found = train(device, 1e25, 80, lambda step, optimizer: step == 45 and optimizer.state.clear())
    assert found[KIND].resolved


@pytest.mark.parametrize("amsgrad", [False, True])
def test_it_ends_when_the_moments_have_shrunk_which_those_of_amsgrad_never_do(device, amsgrad):
    assert train(device, 1e9, 120, betas=(0.5, 0.7), amsgrad=amsgrad)[KIND].resolved != amsgrad


def test_the_first_batch_may_be_the_huge_one(device):
    assert not train(device, 1e12, at=1)[KIND].resolved


def test_clipping_protects_the_moments(device):
    assert KIND not in train(device, 1e12, clip=1.0)


@pytest.mark.parametrize(
    "factor",
    [
        lambda step: 1e6 if step > 20 else 1.0,
        lambda step: 1e6 if 20 < step < 45 else 1.0,
        lambda step: 1e6 * 0.5**step,
        lambda step: 1.0 if step % 10 == 5 else 1e-8,
    ],
    ids=["stay large", "large for a phase", "shrink", "hard batches between samples"],
)
def test_gradients_that_change_their_size_swamp_nothing(factor):
    torch.manual_seed(0)
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    with pug.init(sample_every=10):
        for step in range(1, 71):
            (loss_of(model) * factor(step)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert KIND not in warnings_of(pug.load())


@pytest.mark.parametrize(("moment", "is_named"), [(torch.inf, True), (1e12, False)])
def test_of_the_moments_in_a_checkpoint_only_infinite_ones_are_named(device, moment, is_named):
    model = mlp().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)

    def step():
        loss_of(model, device=device).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    optimizer.state[model[0].weight]["exp_avg_sq"].fill_(moment)
    with pug.init():
        for _ in range(10):
            step()
    assert (KIND in warnings_of(pug.load())) == is_named
