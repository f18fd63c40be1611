"""A framework whose own method applies the update, with the integrations of the plugin guide."""

import re
import sys

import pytest
import torch

import pulsegrad as pug
from tests.helpers import ROOT, loss_of, mlp, train

ENGINES = """
import torch


class Engine:
    def __init__(self, model, iteration):
        self.model, self.iteration, self.rate = model, iteration, 0.05

    def apply(self):
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter -= self.rate * parameter.grad
                parameter.grad = None

    def fit(self, loss_of, steps):
        losses = []
        for _ in range(steps):
            (loss := loss_of(self.model)).backward()
            losses.append(loss.item())
            self.apply()
            self.iteration += 1
        return losses
"""
BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL)
GUIDE = "\n".join(["import pulsegrad as pug", *(b for b in BLOCKS if "(pug.Integration)" in b)])


def plugin(integrations, change=""):
    hook = f"@pug.hookimpl\ndef pulsegrad_integrations():\n    return [{integrations}]"
    return f"{GUIDE}\n{change}\n{hook}\n"


@pytest.fixture
def engine(install, tmp_path, monkeypatch):
    (tmp_path / "engines.py").write_text(ENGINES)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "engines", raising=False)
    yield __import__("engines").Engine
    del sys.modules["engines"]


@pytest.mark.parametrize("integrations", ["Engines", "Engines, EngineUpdates"])
def test_steps_have_the_trainers_numbers(integrations, engine, install, device):
    install("engine_plugin", plugin(integrations))

    def loss(model):
        return model(torch.randn(16, 8, device=device)).square().mean()

    with pug.init():
        losses = engine(mlp().to(device), 500).fit(loss, 8)
    window = pug.load().window()
    assert list(window.steps) == list(range(501, 509))
    assert list(window.series("loss").values) == pytest.approx(losses)
    assert list(window.series("lr").values) == [0.05] * 8 * ("EngineUpdates" in integrations)


def test_a_step_function_numbers_updates_by_hand(engine):
    trainer = engine(mlp(), 500)
    with pug.init(step=lambda: trainer.iteration + 1):
        trainer.fit(loss_of, 8)
    assert list(pug.load().window().steps) == list(range(501, 509))


@pytest.mark.parametrize(
    "targets", [("Engine.apply",), (("Engine", "apply"),), "engines:Engine.apply"]
)
def test_a_method_that_is_named_in_another_form_switches_off_its_integration_alone(
    targets, install
):
    install("engine_plugin", plugin("EngineUpdates", f"EngineUpdates.update_methods = {targets!r}"))
    with pug.init(strict=False):
        train(5)
    (note,) = pug.load().run.notes
    assert "engine_updates is switched off" in note.text and '"module:Class.method"' in note.text
    assert len(pug.load().window()) == 5
