"""A hang is reported while it lasts, and a pause is not."""

import threading
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import pulsegrad as pug
from pulsegrad._private import pytorch
from pulsegrad._private.python import stack_of
from pulsegrad.crash.stall import Stall
from pulsegrad.testing import MemorySink
from tests.helpers import batch, cli_json, eventually, loss_of, mlp, python, train


def stalls(pause, **settings):
    sink = MemorySink()
    with pug.init(sinks=[sink], stall_seconds=1.5, **settings) as sink.session:
        train(12, each=lambda step: pause(sink) if step == 8 else time.sleep(0.05))
    return [
        (finding.severity, change) for _, finding, change in sink.changes if finding.kind == "stall"
    ]


@pytest.mark.slow
def test_a_hang_reaches_the_sinks_with_stacks_and_resolves():
    def wait_for_a_lock(sink):
        over = threading.Event()
        threading.Thread(target=lambda: eventually(lambda: sink.findings) and over.set()).start()
        over.wait(70)
        sink.session.flush()
        summaries.append(cli_json("summary")["death"])

    def train_and_save():
        return stalls(wait_for_a_lock)

    summaries = []
    assert train_and_save() == [("warning", "opened"), ("warning", "resolved")]
    assert "wait_for_a_lock" in Path(pug.load().run.artifacts["stacks"]).read_text()
    assert summaries[0]["how"].startswith("Stalled")
    assert "wait_for_a_lock" in summaries[0]["frame"]
    assert not torch.nn.modules.module._global_forward_pre_hooks


def validate(sink):
    model, until = mlp(), time.monotonic() + 4
    with torch.no_grad():
        while time.monotonic() < until:
            loss_of(model)


def validate_on_slow_data(sink):
    model = torch.nn.Linear(8, 3)  # Of another class than the trained one.
    for _ in range(8):
        loss_of(model)
        time.sleep(0.4)


def save_checkpoint(sink):
    time.sleep(4)


@pytest.mark.slow
@pytest.mark.parametrize("pause", [validate, validate_on_slow_data, save_checkpoint])
def test_a_pause_is_no_stall(pause):
    assert stalls(pause) == []


@pytest.mark.slow
@pytest.mark.parametrize("compiled", ["model", "in place", "function"])
def test_a_compiled_validation_on_slow_data_is_no_stall_but_a_hang_in_it_is(device, compiled):
    sink, model = MemorySink(), mlp().to(device)
    called = torch.compile(model, backend="eager") if compiled == "model" else model
    if compiled == "in place":
        model.compile(backend="eager")

    def predict(x):
        return called(x)

    if compiled == "function":
        predict = torch.compile(predict, backend="eager")

    def pause(step):
        if step == 6:
            for _ in range(10):
                with torch.no_grad():
                    predict(batch()[0].to(device))
                time.sleep(0.4)
        if step == 9:
            threading.Thread(target=lambda: eventually(lambda: stalled_at()) and over.set()).start()
            over.wait(70)
        time.sleep(0.05)

    def stalled_at():
        return [finding.step for finding in sink.findings if finding.kind == "stall"]

    over = threading.Event()
    with pug.init(sinks=[sink], stall_seconds=1.5):
        train(12, called, each=pause, device=device)
    assert stalled_at() == [9]


def test_the_hook_of_a_pause_is_gone_before_the_compiler_traces():
    def backend(graph, inputs):
        traced_with.append(len(hooks))
        return graph

    hooks, traced_with, stall = torch.nn.modules.module._global_forward_pre_hooks, [], Stall(60)
    gate = threading.Semaphore(0)
    (thread := threading.Thread(target=loading_a_batch, args=[gate])).start()
    with ExitStack() as undo:
        undo.callback(stall.rest)
        undo.callback(gate.release)
        stall.keep_from_compiler(undo)
        eventually(lambda: stack_of(thread.ident)[0].f_code.co_name == "wait")
        stall.look(thread.ident, 20.0, step=0, timeout=None)
        assert len(hooks) == 1
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
        stall.look(thread.ident, 1.0, step=0, timeout=None)
        assert (traced_with, len(hooks)) == ([0], 0)


def test_a_session_leaves_the_compiler_as_it_was():
    before = pytorch._compile_callbacks.run_start_callbacks
    pug.init().close()
    assert pytorch._compile_callbacks.run_start_callbacks == before


def save_weights(gate):
    gate.acquire()


def loading_a_batch(gate):
    gate.acquire()


def computing(gate):
    gate.acquire()


def evaluate_and_save(gate):
    computing(gate)


def validate_and_save(gate):
    save_weights(gate)


def stall_after(*stays):
    """Has a thread stand at each place for so many seconds, by a clock that is told to the watch.

    Returns the seconds that a stall is reported with, if one is. The limit is 60 seconds.
    """
    stall, gate, arrived = Stall(60), threading.Semaphore(0), []

    def loop():
        for place, _ in stays:
            stall.mark()
            arrived.append(place)
            place(gate)

    def stands_at(number):
        return len(arrived) > number and stack_of(thread.ident)[0].f_code.co_name == "wait"

    (thread := threading.Thread(target=loop)).start()
    for number, (_, seconds) in enumerate(stays):
        eventually(lambda number=number: stands_at(number))
        for _ in range(seconds):
            stall.look(thread.ident, 1.0, step=8, timeout=None)
        gate.release()
    thread.join()
    stall.rest()
    return stall.open and stall.open.evidence["seconds"]


@pytest.mark.parametrize(
    ("stays", "reported"),
    [
        ([(save_weights, 200), (computing, 5)], None),
        ([(loading_a_batch, 50), (computing, 20)], None),
        ([(save_weights, 200), (loading_a_batch, 70)], 60),
        ([(save_weights, 700)], 600),
        ([(loading_a_batch, 25), (computing, 25)] * 2, 60),
        ([(evaluate_and_save, 70)], 60),
        ([(validate_and_save, 200)], None),
    ],
    ids=[
        *("long save", "two waits", "hang after a save", "hang in a save", "polling"),
        *("hang in an evaluation beside a save", "long save beside an evaluation"),
    ],
)
def test_time_spent_in_one_place_is_not_charged_to_the_next(stays, reported):
    assert stall_after(*stays) == reported


@pytest.mark.slow
def test_reading_a_busy_threads_stack_survives_collections_and_leaves_the_collector_as_it_was():
    python("""
        import gc, threading
        from pulsegrad._private.python import stack_of

        def dive(depth):
            return dive(depth - 1) if depth else time.sleep(0)

        def work():
            while not over.is_set():
                for depth in range(0, 400, 37):
                    dive(depth)

        def give_way(phase, info):
            if threading.current_thread() is threading.main_thread():
                time.sleep(0.0002)

        over, worker = threading.Event(), threading.Thread(target=work, daemon=True)
        worker.start()
        gc.freeze()
        gc.callbacks.append(give_way)
        gc.set_threshold(5)
        for _ in range(300):
            assert stack_of(worker.ident)[-1].f_code.co_name == "_bootstrap"
        assert gc.isenabled()
        gc.disable()
        assert stack_of(worker.ident) and stack_of(0) == [] and not gc.isenabled()
        over.set()
        worker.join()
    """)


@pytest.mark.slow
def test_an_idle_notebook_is_no_stall():
    python("""
        sys.ps1 = ">>> "
        pug.init(stall_seconds=1)
        exec("train(5)")
        time.sleep(4)
    """)
    assert pug.load().findings == []


ENDS_WHILE_SAVING = """
    import threading
    from pulsegrad.crash.trace.rolling_profiler import Rolling

    saving, snapshot = threading.Event(), Rolling.snapshot
    Rolling.snapshot = lambda *given: (saving.set(), time.sleep(1), snapshot(*given))
    pug.init(profile=True)
    train(10, nan_at=8)
    assert saving.wait(60)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "script",
    ["pug.init(profile=True); train(10, nan_at=8)", ENDS_WHILE_SAVING],
    ids=["ends", "late"],
)
def test_a_critical_finding_saves_a_trace(script):
    python(script)
    run = pug.load().run
    assert (run.status, "aten::addmm" in Path(run.artifacts["trace"]).read_text()) == (
        "completed",
        True,
    )


@pytest.mark.slow
def test_a_hang_inside_code_that_the_compiler_has_rewritten():
    def pause(sink):
        over = threading.Event()
        threading.Thread(target=lambda: eventually(lambda: sink.findings) and over.set()).start()

        @torch.compiler.disable
        def wait(work):
            over.wait(70)
            return work()

        @torch.compile(backend="eager")
        def forward(x):
            doubled = 2 * x
            return wait(lambda: doubled + x)  # With a closure, the rewritten code has no hash.

        forward(torch.ones(2))

    assert stalls(pause) == [("warning", "opened"), ("warning", "resolved")]
    assert not pug.load().run.notes
