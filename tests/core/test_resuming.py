"""A job that is stopped and resumed is one story."""

import copy
import itertools
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import pulsegrad as pug
from pulsegrad.report.verdict import judge
from tests.helpers import cli, cli_json, python, warnings_of


def fresh(seed=0, sgd=False, width=64, device="cpu"):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 4)).to(device)
    if sgd:
        return model, torch.optim.SGD(model.parameters(), 0.3, momentum=0.9)
    return model, torch.optim.Adam(model.parameters(), 2e-2)


def fit(model, optimizer, steps, nan_at=None, label=lambda x: x[:, :4].argmax(1)):
    for step in range(1, steps + 1):
        x = torch.randn(64, 8).to(model[0].weight.device)
        loss = nn.functional.cross_entropy(model(x), label(x))
        (loss * (torch.nan if step == nan_at else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return copy.deepcopy((model.state_dict(), optimizer.state_dict()))


def restored(checkpoint, weights=True, seed=1, **options):
    model, optimizer = fresh(seed, **options)
    if weights:
        model.load_state_dict(checkpoint[0])
    optimizer.load_state_dict(copy.deepcopy(checkpoint[1]))
    return model, optimizer


def part(pair, steps, name="job", settings=None, **options):
    with pug.init(name=name, **settings or {}) as session:
        checkpoint = fit(*pair, steps, **options)
    return pug.load(session.run.id), checkpoint


def health(stored):
    return judge(stored.run, stored.findings).health


def test_a_part_that_is_resumed_under_the_same_init_is_told_whole(monkeypatch):
    monkeypatch.setattr("pulsegrad.session.worker._PERIOD", 3600)
    with pug.init() as session:
        first = fresh()
        fit(*first, 20)
        session.flush()
        saved = fit(*first, 15)
        fit(*restored(saved), 10)
    (earlier,) = pug.load().run.earlier
    assert (earlier.status, earlier.last_step, earlier.kept) == ("completed", 35, 35)


@pytest.mark.slow
def test_three_parts_are_one_story(device):
    first, saved = part(fresh(device=device), 60)
    second, saved = part(restored(saved, device=device), 30)
    third, _ = part(restored(saved, seed=2, device=device), 30)
    assert (first.run.resumes, second.run.resumes) == (None, first.run.id)
    assert [(p.id, p.kept) for p in third.run.earlier] == [(first.run.id, 60), (second.run.id, 90)]
    assert third.job.series("loss").steps.tolist() == list(range(1, 121))
    assert third.job.table("weight_norm").steps[[0, -1]].tolist() == [
        1,
        third.module_steps("weight_norm")[-1],
    ]
    (replay,) = (check for check in third.checks if check.kind == "data_replayed")
    assert replay.status == "passed" and "place in the data is not known" in replay.why
    summary = cli_json("summary")
    assert summary["verdict"].startswith("HEALTHY: no warnings in 120 steps of 3 parts")
    assert summary["loss"]["first"] == first.series("loss").values[0]
    assert f"steps 1 to 60, completed; job ({first.run.id})" in cli("summary").stdout
    assert first.run.id in cli("report", "-o", "-").stdout
    shutil.rmtree(first.run.dir)
    assert pug.load().job.series("loss").steps[0] == 61 and health(pug.load()) == "healthy"


@pytest.mark.parametrize("sgd", [False, True])
def test_weights_that_were_forgotten(sgd):
    first, saved = part(fresh(sgd=sgd), 100)
    second, _ = part(restored(saved, weights=False, sgd=sgd), 20)
    (finding,) = judge(second.run, second.findings).headlines
    assert (finding.kind, finding.severity) == ("resume_jump", "critical")
    assert "not restored" in finding.message and first.run.id in finding.message
    assert finding.evidence["before"] < 0.3 and finding.evidence["after"] > 1
    assert "resume_jump" in [f["kind"] for f in cli_json("replay")["findings"]]


def test_a_layer_that_was_left_out_is_named():
    _, saved = part(fresh(), 100)
    model, optimizer = restored(saved, weights=False)
    model.load_state_dict({k: v for k, v in saved[0].items() if k[0] == "0"}, strict=False)
    second, _ = part((model, optimizer), 10)
    assert [f.modules for f in second.findings if f.kind == "resume_jump"] == [("2",)]


def test_other_labels_are_not_blamed_on_the_weights():
    _, saved = part(fresh(), 100)
    other = {"label": lambda x: x[:, 4:].argmax(1)}
    (finding,) = [f for f in part(restored(saved), 10, **other)[0].findings if "resume" in f.kind]
    assert finding.severity == "warning" and "not restored" not in finding.message
    staged, _ = part(restored(saved), 10, settings={"resumes": False}, **other)
    assert staged.run.resumes is None and "resume_jump" not in warnings_of(staged)


@pytest.mark.slow
def test_another_task_is_no_broken_resume():
    pair, other = fresh(), {"label": lambda x: x[:, 4:].argmax(1)}
    _, saved = part(pair, 100)
    for later in (part(pair, 10, **other), part(restored(saved), 10, name="stage 2", **other)):
        assert later[0].run.resumes and "resume_jump" not in warnings_of(later[0])


def test_a_count_of_frames_is_no_resume():
    for rollout in (10, 50):
        frames = itertools.count(rollout, rollout)
        stored, _ = part(fresh(seed=rollout), 60, settings={"step": frames.__next__})
    assert stored.run.resumes is None


def test_a_nan_after_the_checkpoint_is_told_as_undone():
    pair = fresh()
    with pug.init(name="job"):
        saved = fit(*pair, 40)
        fit(*pair, 10, nan_at=5)
    second, _ = part(restored(saved), 20)
    assert health(second) == "recovered" and not warnings_of(second)
    (nan,) = [f for f in cli_json("findings")["findings"] if f["kind"] == "non_finite"]
    assert nan["step"] == 45 and nan["resolved"] and "went back to step 40" in nan["message"]
    assert second.job.series("loss").steps.tolist() == list(range(1, 61))
    assert cli_json("summary")["non_finite"]["first_step"] is None


def test_a_trouble_that_goes_on_is_one_finding_with_its_first_step():
    _, saved = part(fresh(), 20, nan_at=10)
    second, _ = part(restored(saved), 10)
    assert [f.step for f in second.job.findings if f.kind == "non_finite"] == [10]
    cli("findings", "--fail-on", "critical", code=1)


@pytest.mark.slow
def test_the_right_one_of_several_runs_is_chosen():
    wanted, saved = part(fresh(), 50, settings={"config": {"fold": 1}})
    part(fresh(seed=2), 50, settings={"config": {"fold": 2}})
    part(fresh(width=32), 50, settings={"config": {"fold": 1}})
    part(fresh(), 20, settings={"config": {"fold": 1}})
    other, _ = part(fresh(), 50, name="other")
    assert (
        part(restored(saved), 5, settings={"config": {"fold": 1}})[0].run.resumes == wanted.run.id
    )
    assert part(restored(saved), 5, settings={"resumes": "other"})[0].run.resumes == other.run.id
    assert part(fresh(), 5)[0].run.resumes is None
    with pytest.raises(pug.SettingsError, match="resumes= names no stored run"):
        pug.init(resumes="absent")


def saved_at(pair, steps, more):
    with pug.init(name="job") as session:
        torch.save(checkpoint := fit(*pair, steps), "checkpoint.pt")
        fit(*pair, more)
    return session.run.id, checkpoint


@pytest.mark.parametrize("sgd", [False, True])
def test_seeds_that_differ_in_nothing_else_are_told_apart_by_what_they_saved(sgd, device):
    seeds = [saved_at(fresh(seed, sgd, device=device), 30, 5) for seed in range(3)]
    for run_id, checkpoint in seeds[:2]:
        resumed, _ = part(restored(checkpoint, sgd=sgd, device=device), 10)
        assert [(earlier.id, earlier.kept) for earlier in resumed.run.earlier] == [(run_id, 30)]


def test_an_experiment_from_the_same_checkpoint_is_no_part_of_the_job():
    first, checkpoint = part(fresh(), 30)
    with pytest.raises(ValueError), pug.init(name="experiment"):
        fit(*restored(checkpoint), 5)
        raise ValueError
    resumed, _ = part(restored(checkpoint), 5)
    assert [earlier.id for earlier in resumed.run.earlier] == [first.run.id]


def test_steps_add_up_over_parts_that_each_count_from_1():
    _, checkpoint = saved_at(fresh(sgd=True), 30, 5)
    _, checkpoint = saved_at(restored(checkpoint, sgd=True), 10, 5)
    resumed, _ = part(restored(checkpoint, seed=2, sgd=True), 10)
    assert "50 steps of 3 parts" in judge(resumed.run, resumed.findings).line


def test_a_run_in_format_1_can_be_resumed(store_dir):
    from pulsegrad.store.paths import run_folder
    from pulsegrad.store.reader import StoredRun

    old = StoredRun(Path(__file__).parent / "format-1")
    folder = run_folder(store_dir, old.run.id, old.run.started)
    shutil.copytree(old.run.dir, folder)
    before = (folder / "run.sqlite").read_bytes()
    new, _ = part(fresh(), 5, settings={"resumes": old.run.id, "step": old.run.last_step})
    assert len(new.job.series("loss")) == len(old.series("loss")) + 5
    assert old.findings and {f.kind for f in old.findings} <= {f.kind for f in new.job.findings}
    assert (folder / "run.sqlite").read_bytes() == before


@pytest.mark.slow
def test_mlflow_keeps_the_findings_of_a_part_that_was_killed(mlflow_uri):
    import mlflow

    mlflow.set_tracking_uri(mlflow_uri)
    with mlflow.start_run() as theirs:
        source = f"""
            import mlflow, signal
            from tests.core.test_resuming import fit, fresh

            mlflow.start_run("{theirs.info.run_id}")
            session, pair = pug.init(sinks=["mlflow"], name="first"), fresh()
            torch.save(fit(*pair, 40), "saved.pt")
            fit(*pair, 5, nan_at=2)
            session.flush(60)
            os.kill(os.getpid(), signal.SIGKILL)
        """
        uri = mlflow.get_tracking_uri()
        python(source, code=-9, MLFLOW_TRACKING_URI=uri)
        second, _ = part(restored(torch.load("saved.pt")), 10, settings={"sinks": ["mlflow"]})
    assert [(p.name, p.status, p.kept) for p in second.run.earlier] == [("first", "killed", 40)]
    tags = mlflow.get_run(theirs.info.run_id).data.tags
    assert tags["pulsegrad.verdict"].startswith("RECOVERED: non_finite")
    text = mlflow.artifacts.load_text(f"{theirs.info.artifact_uri}/pulsegrad/findings.md")
    assert "steps 1 to 45, killed" in text


@pytest.mark.parametrize(("is_restored", "waits"), [(False, False), (True, False), (True, True)])
def test_a_lost_schedule_that_counts_epochs(is_restored, waits):
    def epochs(pair, saved=None, steps=True):
        schedule = torch.optim.lr_scheduler.MultiStepLR(pair[1], [4, 5])
        with pug.init(name="job", sample_every=5):
            if saved:
                schedule.load_state_dict(saved)
            for _ in range(3):
                checkpoint = fit(*pair, 20)
                if steps:
                    schedule.step()
        return checkpoint, schedule.state_dict()

    checkpoint, schedule = epochs(fresh(), steps=not waits)
    epochs(restored(checkpoint), schedule if is_restored else None)
    assert warnings_of(pug.load()) == ([] if is_restored else ["scheduler_out_of_step"])


def test_a_fresh_lbfgs_is_no_resume():
    for seed in range(2):
        model, _ = fresh(seed)
        optimizer, x = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=2), torch.randn(16, 8)

        def closure(model=model, x=x):
            model.zero_grad()
            (loss := model(x).square().mean()).backward()
            return loss

        with pug.init(name="job"):
            for _ in range(5):
                optimizer.step(closure)
    assert pug.load().run.resumes is None
