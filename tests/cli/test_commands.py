"""What `pug` prints."""

import csv
import io
import json
import subprocess
from collections import OrderedDict
from pathlib import Path

import jsonschema
import pytest
import torch
from torch import nn

import pulsegrad as pug
from pulsegrad.diagnostics import BatchInspector, write_json_report
from tests.helpers import (
    BIN,
    ROOT,
    cli,
    cli_json,
    environment,
    execute,
    mlp,
    recorded,
    script,
    stored_runs,
    torchrun,
    train,
    warm_execute,
)

NASTY = "=1+1 [red]<b>ü\x1b[2J"


def valid(name, document):
    jsonschema.validate(document, json.loads((ROOT / f"schemas/{name}.json").read_text()))


def test_all_json_is_strict_and_fits_its_schema(tmp_path):
    recorded(20, name="a")
    with pytest.raises(ValueError, match="end"), pug.init(name="b"):
        train(20, nan_at=15, each=lambda step: step == 20 and int("end"))
    for name, *arguments in (
        *(
            ("ls",),
            ("summary",),
            ("summary", "a"),
            ("findings",),
            ("show", "0"),
            ("diff", "a", "b"),
            ("replay",),
            ("compare", "a", "b"),
        ),
        *(("plugins",), ("recommend", "nan"), ("explain", "non_finite"), ("integration", "aum")),
    ):
        valid(name, cli_json(name, *arguments))
    valid("explain-all", cli_json("explain"))
    valid(
        "diagnostics-report",
        json.loads(
            write_json_report(BatchInspector().inspect([]), tmp_path / "r.json").read_text()
        ),
    )
    rows = [json.loads(line) for line in cli("export").stdout.splitlines()]
    for row in rows[::25]:
        valid("export-row", row)
    assert [row["step"] for row in rows] == sorted(row["step"] for row in rows)
    assert {"step": 15, "module": "", "stat": "loss", "value": "NaN"} in rows


def test_a_run_is_found_by_name_then_id_then_prefix():
    assert "No runs" in cli("ls").output
    assert "pug.init()" in cli("summary", code=1).output
    first = recorded(2, name="baseline").run.id
    second = recorded(2, name=first).run.id
    for wanted, found in (
        ([], second),
        ([first], second),
        ([first[:7]], first),
        (["baseline"], first),
    ):
        assert cli_json("summary", *wanted)["run"]["id"] == found
    assert "Did you mean 'baseline'" in cli("summary", "baselime", code=1).output


def test_the_summary_fits_one_screen_however_much_is_wrong():
    class Everything(pug.Detector):
        def observe(self, window):
            return [
                pug.Finding(
                    f"kind_{n}", "warning", 1, "word " * 200, module="m" * 300, advice="word " * 200
                )
                for n in range(30)
            ]

    recorded(20, nan_at=15, detectors=[Everything], name="n" * 200)
    lines = cli("summary", env={"COLUMNS": "80"}).output.splitlines()
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 80
    assert lines[0].startswith("CRITICAL: non_finite since step 15")
    assert all(
        any(line.startswith(label) for line in lines)
        for label in ("Status", "Loss", "NaN/Inf", "Top grads", "Dead units", "Throughput")
    )


def test_names_stay_text_in_any_terminal_and_in_csv():
    recorded(5, name=NASTY, model=nn.Sequential(OrderedDict({NASTY: nn.Linear(8, 3)})))
    for command in ("summary", "ls"):
        shown = execute(
            BIN / "pug",
            command,
            PYTHONIOENCODING="ascii",
            NO_COLOR="1",
            FORCE_COLOR="1",
            COLUMNS="100",
        ).stdout
        assert "[red]<b>" in shown
        assert "\x1b" not in shown
    assert {
        row["module"]
        for row in csv.DictReader(io.StringIO(cli("export", "--format", "csv").stdout))
    } == {"", f"'{NASTY}", "(root)"}


@pytest.mark.slow
def test_a_closed_pipe_is_no_error():
    recorded(2000)
    assert execute("bash", "-c", f"{BIN}/pug export | head -1").stderr == ""


def test_follow_shows_a_live_run_until_it_ends():
    with pug.init() as session:
        train(5)
        session.flush()
        follower = subprocess.Popen(
            [BIN / "pug", "summary", "--follow"],
            stdout=subprocess.PIPE,
            text=True,
            env=environment(),
        )
        assert follower.stdout.readline().startswith("HEALTHY")
    assert "completed, 5 steps" in follower.communicate(timeout=60)[0]


def test_fail_on():
    recorded(5)
    cli("findings", "--fail-on", "warning")
    recorded(5, nan_at=4)
    assert "non_finite" in cli("findings", "--fail-on", "warning", code=1).output


def test_show_and_diff():
    for name in ("same", "also", "apart"):
        torch.manual_seed(0)
        model, steps = mlp(), []
        if name == "apart":
            model[2].bias.register_hook(
                lambda grad, steps=steps: grad * (2 if len(steps) >= 7 else 1)
            )
        with pug.init(name=name):
            train(20, model, each=steps.append)
    assert "agree over 20" in cli("diff", "same", "also").output
    parted = cli_json("diff", "same", "apart")
    assert (parted["step"], [gap["module"] for gap in parted["modules"]]) == (8, ["2"])
    assert "update_ratio" in cli("show", "2", "same").output
    assert "No single module" in cli("show", "nothing", code=1).output


def test_rm_asks_first_and_spares_a_live_run():
    recorded(2, name="old")
    cli("rm", "old", input="n\n", code=1)
    with pug.init(name="live") as session:
        train(2)
        session.flush()
        assert "still running" in cli("rm", "old", "live", "--yes", code=1).output
    cli("rm", "old", input="y\n")
    assert [run.run.name for run in stored_runs()] == ["live"]


@pytest.mark.slow
def test_run_keeps_arguments_and_the_exit_code():
    Path("sibling.py").write_text("STEPS = 4")
    name = script(
        "import sibling; train(sibling.STEPS); print(__name__, sys.argv); sys.exit(7)", "fit.py"
    )
    done = warm_execute(BIN / "pug", "run", name, "--name", "theirs", "--help", code=7)
    assert done.stdout == "__main__ ['fit.py', '--name', 'theirs', '--help']\n"
    run = pug.load().run
    assert (run.name, run.steps, run.status) == ("fit", 4, "crashed")


@pytest.mark.slow
def test_run_starts_a_script_or_a_module_as_python_does():
    Path("pack").mkdir()
    Path("pack/fit.py").write_text(
        "import sys\nprint(__file__, __package__, sys.argv, sys.path[0], "
        "sys.modules['__main__'].__file__)"
    )
    for target in (["pack/fit.py"], ["-m", "pack.fit"]):
        ours = execute(BIN / "pug", "run", *target, "-m", "x").stdout
        assert ours == execute(BIN / "python", *target, "-m", "x").stdout
    assert "no module named 'nope'" in execute(BIN / "pug", "run", "-m", "nope", code=2).stderr


@pytest.mark.slow
def test_run_under_torchrun():
    torchrun(
        2,
        "-m",
        "pulsegrad",
        "run",
        script(
            "torch.distributed.init_process_group('gloo'); train(4, "
            "nn.parallel.DistributedDataParallel(mlp()))"
        ),
        cold=True,
    )
    assert [(run.run.steps, run.run.world_size) for run in stored_runs()] == [(4, 2)]


def test_listing_runs_loads_no_numpy():
    recorded(5, name="listed")
    command = BIN / "python", "-X", "importtime", "-m", "pulsegrad", "ls"
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, check=True)
    assert "listed" in done.stdout
    assert "sqlite3" in done.stderr
    assert "numpy" not in done.stderr


def test_replaying_one_detector_does_not_call_a_broken_run_healthy():
    recorded(20, nan_at=10)
    printed = cli("replay", "-d", "loss_spike").output
    assert printed.startswith("CRITICAL: non_finite") and "loss_spike gave 0 findings" in printed


def test_a_run_that_is_named_latest_does_not_stand_for_a_newer_one():
    recorded(2, name="latest")
    newer = recorded(2, name="newer")
    assert pug.load().run.id == newer.run.id


def test_a_comparison_is_not_written_as_html_into_a_csv_file():
    recorded(2)
    assert "--json" in cli("compare", "-o", "table.CSV", code=2).output
    assert not Path("table.CSV").exists()
