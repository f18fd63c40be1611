"""Each trial of a sweep, task of a pool, test and cell gets its own true run."""

import threading
import time
from pathlib import Path

import optuna
import pytest

import pulsegrad as pug
from pulsegrad.report.verdict import judge
from tests.helpers import (
    ROOT,
    cli_json,
    environment,
    eventually,
    python,
    script,
    stored_runs,
    train,
    warm_execute,
    warnings_of,
)

optuna.logging.set_verbosity(optuna.logging.ERROR)


def endings():
    return {run.run.name: (run.run.status, run.run.steps) for run in stored_runs()}


def health(name):
    stored = pug.load(name)
    return judge(stored.run, stored.findings).health


@pytest.mark.slow
@pytest.mark.parametrize("style", ["with", "each", "once"])
def test_optuna_on_two_threads(style):
    both = threading.Barrier(2, timeout=60)

    def body(trial):
        def each(step):
            if step in (3, 10):
                both.wait()
            pug.log({"number": trial.number})

        trial.suggest_float("rate", 0, 1)
        pug.log({"baseline": trial.number})
        train(20 + trial.number, nan_at=15 if trial.number == 0 else None, each=each)
        if trial.number == 1:
            raise RuntimeError("CUDA out of memory")
        if trial.number == 2:
            raise optuna.TrialPruned
        return 0.0

    def objective(trial):
        if style == "with":
            with pug.init(name=f"trial{trial.number}"):
                return body(trial)
        if style == "each":
            pug.init(name=f"trial{trial.number}")
        return body(trial)

    session = pug.init() if style == "once" else None
    optuna.create_study().optimize(objective, n_trials=4, n_jobs=2, catch=(RuntimeError,))
    if session:
        session.close()
    runs = sorted(stored_runs(), key=lambda run: run.run.config["trial"])
    assert [(run.run.steps, run.run.status, run.run.error) for run in runs] == [
        (20, "completed", None),
        (21, "crashed", "RuntimeError: CUDA out of memory"),
        (22, "interrupted", "pruned by Optuna"),
        (23, "completed", None),
    ]
    assert ["non_finite" in warnings_of(run) for run in runs] == [True, False, False, False]
    assert "CUDA out of memory" in Path(runs[1].run.artifacts["traceback"]).read_text()
    for number, run in enumerate(runs):
        assert run.series("number").values.tolist() == [number] * (20 + number)
        assert run.series("baseline").values.tolist() == [number]
        assert "rate" in run.run.config


def test_a_trial_that_fails_before_its_first_step_has_a_run():
    def objective(trial):
        pug.init(name="huge")
        raise MemoryError

    optuna.create_study().optimize(objective, n_trials=1, catch=(MemoryError,))
    assert endings() == {"huge": ("crashed", 0)}


@pytest.mark.slow
@pytest.mark.parametrize("inits", ["each", "once"])
def test_a_sweep_by_hand_does_not_call_a_caught_error_completed(inits):
    def trial(number):
        if inits == "each":
            pug.init()
        train(5 + number)
        if number == 1:
            raise RuntimeError("CUDA out of memory")

    train(1)  # Lazy imports leave cycles that hold frames, which would hide the first return.
    pug.init()
    for number in range(4):
        try:
            trial(number)
        except RuntimeError:
            continue
    pug.init().close()
    runs = [stored.run for stored in stored_runs()]
    assert [run.status for run in runs] == ["completed", "ended", "completed", "completed"]
    assert f"caught at {__file__}:" in runs[1].error
    assert health(runs[1].id) == "unknown"


def test_close_in_a_finally_block_sees_the_error():
    session = pug.init()
    with pytest.raises(ValueError):
        try:
            train(3)
            raise ValueError("bad batch")
        finally:
            session.close()
    assert session.run.status == "crashed"


def test_an_earlier_folds_clock_stops_at_its_last_step():
    with pug.init():
        kept = [train(3)]
        between = time.time()
        kept.append(train(3))
    first, second = (stored.run for stored in stored_runs())
    assert first.ended <= between + 0.01 and first.ended < second.ended


def test_load_and_findings_are_not_silently_stale(capfd):
    session = pug.init(name="job")
    kept = train(5)
    assert pug.load().run.steps == 5
    train(7, nan_at=3)
    assert (pug.load().run.steps, warnings_of(pug.load())[0]) == (7, "non_finite")
    assert session.findings == [] and kept is not None
    assert "A later model has its own run" in capfd.readouterr().err
    pug.init(name="job")
    pug.load()
    assert "has recorded no step" in capfd.readouterr().err


def test_a_step_ahead_of_ours_holds_back_no_value():
    def each(step):
        pug.log({"accuracy": 0.5}, step=step * 32)
        pug.log({"val_loss": 0.5})

    pug.init()
    train(10, each=each)
    eventually(lambda: stored_runs() and len(stored_runs()[0].series("val_loss")) == 10)
    assert stored_runs()[0].series("accuracy").steps.tolist() == list(range(32, 321, 32))


@pytest.mark.slow
def test_hydra_multirun():
    source = """
        import hydra

        @hydra.main(version_base=None, config_path=None)
        def main(cfg):
            pug.init(name=f"x{cfg.x}")
            train(10)
            if cfg.x == 1:
                raise RuntimeError("CUDA out of memory")

        main()
    """
    done = warm_execute(script(source), "-m", "+x=0,1,2", code=1)
    assert "Exception ignored" not in done.stderr
    assert endings() == {"x0": ("completed", 10), "x1": ("crashed", 10), "x2": ("completed", 10)}
    assert pug.load("x2").run.config["x"] == 2


@pytest.mark.slow
def test_pools_of_processes():
    python("""
        import concurrent.futures, contextlib, joblib, multiprocessing

        def job(name):
            pug.init(name=name)
            train(10)
            if name.endswith("bad"):
                raise RuntimeError("CUDA out of memory")

        train(1)
        names = ["good", "bad", "after"]
        with multiprocessing.get_context("fork").Pool(1) as pool:
            for name in names:
                pool.apply_async(job, [f"pool {name}"]).wait()
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            for name in names:
                pool.submit(job, f"executor {name}").exception()
        for name in names[:2]:
            with contextlib.suppress(RuntimeError):
                joblib.Parallel(2)([joblib.delayed(job)(f"joblib {name}")])
    """)
    found = endings()
    assert len(found) == 8
    for name, ending in found.items():
        assert ending == ("crashed" if name.endswith("bad") else "completed", 10), name


@pytest.mark.slow
def test_pytest():
    source = """
        def test_bad():
            pug.init(name="bad")
            train(5)
            raise RuntimeError("CUDA out of memory")

        def test_good():
            pug.init(name="good")
            train(6)
    """
    tests = script(source, "test_it.py")
    warm_execute("-m", "pytest", "-q", tests, code=1, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert endings() == {"bad": ("crashed", 5), "good": ("completed", 6)}


@pytest.mark.slow
def test_a_notebook(tmp_path):
    from jupyter_client.manager import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    manager.start_kernel(env=environment(IPYTHONDIR=str(tmp_path), PYTHONPATH=str(ROOT)))
    client = manager.client()

    def cell(code):
        reply = client.execute_interactive(code, timeout=200, output_hook=lambda message: None)
        return reply["content"].get("ename")

    try:
        client.start_channels()
        client.wait_for_ready(200)
        cell("import pulsegrad as pug; from tests.helpers import *; session = pug.init(name='nb')")
        cell("model = train(10, nan_at=5)")
        assert cell("assert session.findings") is None
        cell("model = mlp(); optimizer = torch.optim.Adam(model.parameters())")
        assert cell("train(10, model, optimizer=optimizer); raise MemoryError") == "MemoryError"
        assert cell("assert (session.run.name, session.findings) == ('nb-2', [])") is None
        assert cli_json("summary")["verdict"].startswith("CRITICAL: its cell raised MemoryError")
        cell("train(10, model, optimizer=optimizer)")
        assert (health("nb-2"), pug.load().run.steps) == ("healthy", 20)
        paused = pug.load().run.paused
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert endings() == {"nb": ("completed", 10), "nb-2": ("completed", 20)}
    assert pug.load().run.ended == paused
