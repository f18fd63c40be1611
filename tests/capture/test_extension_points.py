"""What probes, integrations and measurements are given, and what is left of that afterwards."""

import copy
import pickle

import cloudpickle
import pytest
import torch
from torch import nn

import pulsegrad as pug
from pulsegrad.capture.measure import MEASUREMENTS
from pulsegrad.capture.moments.calls import ModelCall, RandomState
from pulsegrad.capture.moments.measurement import Measurement
from pulsegrad.capture.moments.rerun import leaving_no_trace
from pulsegrad.capture.step import measurements
from tests.helpers import mlp, recorded, train


class Witness(pug.Probe):
    def watches(self, name, module):
        return name == "0"

    def first_batch(self, site):
        site.event("batch", rows=len(site.args[0]), peak=site.args[0].max())

    def before_backward(self, site):
        return {"seen_loss": site.loss.detach()}

    def weights(self, site):
        return {"seen_rate": site.optimizer.param_groups[0]["lr"]}


def test_a_probe_sees_the_first_batch_the_loss_and_the_optimizer(device):
    model, x = mlp().to(device), torch.arange(40.0).reshape(5, 8).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.003)
    with pug.init(probes=[Witness], sample_every=1):
        for _ in range(4):
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    run = pug.load()
    (event,) = (event for event in run.window().events if event.name == "batch")
    assert (event.step, event.data) == (1, {"rows": 5, "peak": 39})
    assert list(run.series("seen_loss", "0").values) == pytest.approx(run.series("loss").values[1:])
    assert list(run.series("seen_rate", "0").values) == pytest.approx([0.003] * 4)


FRAMEWORK = """
import pulsegrad as pug

class Engine:
    done = 100

    def fit(self, train):
        train(3, each=lambda step: setattr(self, "done", self.done + 10))

class Engines(pug.Integration):
    packages = ("engines",)

    def is_trainer(self, candidate):
        return self.is_instance(candidate, "Engine")

    def steps_done(self, trainer):
        return trainer.done

@pug.hookimpl
def pulsegrad_integrations():
    return [Engines]
"""


def test_a_plugins_integration_numbers_the_steps(install):
    install("engines", FRAMEWORK)
    with pug.init():
        __import__("engines").Engine().fit(train)
    assert list(pug.load().series("loss").steps) == [101, 111, 121]


def test_an_integration_that_raises_is_switched_off_alone(install):
    install("engines", FRAMEWORK.replace("trainer.done", "trainer.missing"))
    with pug.init(strict=False):
        __import__("engines").Engine().fit(train)
    run = pug.load()
    assert run.run.steps == 3
    assert "integration engines" in [note.subject for note in run.run.notes]


class FailsOnTheWorker(Measurement):
    name = "a fact"

    def finish(self, step):
        step.deferred.defer(lambda numbers: 1 / 0)


class FailsAtOnce(Measurement):
    name = "a fact"

    def finish(self, step):
        raise ZeroDivisionError


@pytest.mark.parametrize("broken", [FailsAtOnce, FailsOnTheWorker])
def test_a_measurement_that_raises_is_switched_off_alone(monkeypatch, broken):
    monkeypatch.setattr(measurements, "MEASUREMENTS", (broken, *MEASUREMENTS))
    run = recorded(10, strict=False, sample_every=1)
    (failure,) = (note for note in run.run.notes if note.topic == "failure")
    assert "ZeroDivisionError" in failure.text
    assert len(run.series("loss")) == len(run.table("weight_norm")) == 10


def test_models_can_be_copied_while_watched_and_their_classes_end_as_they_were():
    class Net(nn.Sequential):
        pass

    base, model = nn.Module.__call__, Net(*mlp())
    with pug.init():
        train(3, model)
        assert "__call__" in vars(Net)
        copies = copy.deepcopy(model), pickle.loads(cloudpickle.dumps(model))
    assert nn.Module.__call__ is base
    with pug.init():
        train(3)
    assert "__call__" not in vars(nn.Sequential)
    x = torch.randn(2, 8)
    assert all(torch.equal(other(x), model(x)) for other in copies)


def test_a_rerun_gives_the_same_output_and_leaves_no_trace(device):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()).to(device)
    x = torch.randn(16, 8).to(device)
    call = ModelCall(lambda: model, (x,), {}, RandomState.now(x.device), None, False)
    output = model(x)
    state, before = copy.deepcopy(model.state_dict()), RandomState.now(x.device)
    with leaving_no_trace(call):
        assert torch.equal(model(x).cpu(), output.cpu())
    assert torch.equal(RandomState.now(x.device).cpu, before.cpu)
    assert all(torch.equal(state[key].cpu(), now.cpu()) for key, now in model.state_dict().items())
