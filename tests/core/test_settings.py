"""Settings, as people type and save them."""

import codecs
import sys
from datetime import date
from decimal import Decimal
from pathlib import Path

import pytest

import pulsegrad as pug
from pulsegrad.config.hyperparameters import flatten
from pulsegrad.config.settings import load_settings
from tests.helpers import mlp, recorded, train, warnings_of

FILE = 'name = "from file"\nsample-every = 5\nsinks = ["tensorboard"]\n\n[detectors.loss_spike]\nsigma = 4\n'


def test_an_argument_beats_a_variable_which_beats_the_file(monkeypatch):
    Path("pulsegrad.toml").write_text(FILE)
    monkeypatch.setenv("PULSEGRAD_SAMPLE_EVERY", "7")
    monkeypatch.setenv("PULSEGRAD_SINKS", "wandb")
    settings = load_settings(sinks=["mlflow"])
    assert (settings.name, settings.sample_every, settings.sinks.only) == (
        "from file",
        7,
        ("mlflow",),
    )


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + FILE.encode(),
        FILE.replace("\n", "\r\n").encode(),
        FILE.encode("utf-16"),
        FILE.strip().encode(),
    ],
)
def test_the_file_is_read_however_it_was_saved(content):
    Path("pulsegrad.toml").write_bytes(content)
    assert load_settings().detectors.options == {"loss_spike": {"sigma": 4}}


def test_pyproject_is_found_from_a_subfolder_and_its_dir_is_relative_to_it(tmp_path, monkeypatch):
    monkeypatch.delenv("PULSEGRAD_DIR")
    Path("pyproject.toml").write_text('[tool.pulsegrad]\ndir = "kept"\n')
    Path("src").mkdir()
    monkeypatch.chdir("src")
    assert load_settings().dir == tmp_path / "kept"


@pytest.mark.parametrize(
    "text",
    ["wandb,mlflow", " WandB, MLflow ", "wandb mlflow", '["wandb", "mlflow"]', "'wandb;mlflow'"],
)
def test_lists_in_variables(text, monkeypatch):
    monkeypatch.setenv("PULSEGRAD_SINKS", text)
    assert load_settings().sinks.only == ("wandb", "mlflow")


@pytest.mark.parametrize(
    ("text", "off"),
    [("1", True), ("True", True), ("yes", True), ("0", False), ("false", False), ("", False)],
)
def test_switches_in_variables(text, off, monkeypatch):
    monkeypatch.setenv("PULSEGRAD_DISABLED", text)
    assert load_settings().disabled is off


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"sinks": ["wandbb"]}, "Did you mean 'wandb'"),
        ({"sample_evry": 3}, "Did you mean 'sample_every'"),
        ({"sample_every": 0}, "1 or more"),
        ({"stop_on": "fatal"}, "warning, critical"),
        ({"detectors": {"loss_spik": False}}, "Did you mean 'loss_spike'"),
        ({"detectors": {"loss_spike": {"sigm": 3}}}, "Did you mean 'sigma'"),
        ({"detectors": {"loss_spike": {"sigma": "high"}}}, "must be a number"),
        ({"diagnostics": ["noise"]}, "gns, plasticity, batch"),
        ({"profile": {"active": 0}}, "active of 1 or more"),
        ({"probes": [object()]}, "no pulsegrad.Probe"),
    ],
)
def test_a_bad_setting_raises_at_init_and_leaves_the_earlier_run_going(settings, fix):
    session = pug.init()
    with pytest.raises(pug.SettingsError, match=fix):
        pug.init(**settings)
    train(2)
    session.close()
    assert pug.load().run.steps == 2


def test_a_broken_file_is_named():
    Path("pulsegrad.toml").write_text("sinks = [wandb]")
    with pytest.raises(pug.SettingsError, match=r"pulsegrad\.toml.*line 1"):
        pug.init()


def test_a_missing_package_names_the_fix(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(pug.SettingsError, match="pip install mlflow"):
        pug.init(sinks=["mlflow"])


@pytest.mark.parametrize(
    ("choice", "found"),
    [
        (None, True),
        ({"dead_module": False}, False),
        ("-dead_module", False),
        (["non_finite"], False),
        ({"dead_module": {"steps": 99}}, False),
        ({"dead_module": {"mute": "0*"}}, False),
        ({"dead_module": {"mute": ["2"]}}, True),
    ],
)
def test_detectors_are_switched_off_tuned_and_muted(choice, found):
    model = mlp()
    model[0].weight.register_hook(lambda grad: 0 * grad)
    model[0].bias.requires_grad_(False)
    assert warnings_of(recorded(model=model, detectors=choice)) == ["dead_module"] * found


def test_the_store_and_the_console_have_their_own_switches(store_dir, capfd):
    with pug.init(store=False, console=False) as session:
        train(3, nan_at=2)
    assert session.findings[0].kind == "non_finite"
    assert not store_dir.exists()
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("typed", ['"a","b"', "'a', 'b'", '"a,b"', """'["a", "b"]'""", "a,b"])
def test_a_list_may_be_quoted_whole_or_item_by_item(typed, monkeypatch):
    monkeypatch.setenv("PULSEGRAD_TAGS", typed)
    assert list(load_settings().tags) == ["a", "b"]


def test_dates_in_a_config_keep_their_values():
    config = flatten({"cutoff": date(2024, 1, 2), "share": Decimal("0.5")})
    assert config == {"cutoff": "2024-01-02", "share": "0.5"}


def test_an_async_hook_is_refused():
    class Waits(pug.Sink):
        async def pulsegrad_finding(self, finding):
            pass

    with pytest.raises(pug.SettingsError, match="must not be async"):
        pug.init(sinks=[Waits()])
