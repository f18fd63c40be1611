"""Hugging Face Trainer, TRL, Accelerate and Lightning, with ``pug.init()`` alone."""

import itertools
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch

import pulsegrad as pug
from tests.capture.frameworks import lightning_fit, tiny_gpt, trainer_arguments
from tests.helpers import loss_of, mlp, python, stored_runs, warnings_of


def with_and_without(train):
    """``train`` returns its model, and its own log by step."""
    outcomes = []
    for disabled in (True, False):
        torch.manual_seed(0)
        with pug.init(disabled=disabled):
            model, log = train()
        outcomes.append([*model.state_dict().values(), torch.get_rng_state()])
    assert all(map(torch.equal, *outcomes))
    (run,) = stored_runs()
    assert warnings_of(run) == []
    assert run.series("loss").steps.tolist() == list(log)
    for index, stat in enumerate(("loss", "grad_norm")):
        np.testing.assert_allclose(
            run.series(stat).values, [row[index] for row in log.values()], rtol=1e-4
        )
    return run


def logged(trainer, **options):
    trainer.train(**options)
    rows = [row for row in trainer.state.log_history if "loss" in row]
    return trainer.model, {row["step"]: (row["loss"], row["grad_norm"]) for row in rows}


def hugging_face(model=None, **options):
    from transformers import Trainer

    rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (52, 8))]
    return Trainer(
        model or tiny_gpt(),
        trainer_arguments(gradient_accumulation_steps=2, **options),
        train_dataset=rows,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"gradient_checkpointing": True, "max_grad_norm": 0.1}, {"bf16": True}]
)
def test_trainer(options):
    assert (
        with_and_without(lambda: logged(hugging_face(**options))).run.step_source == "transformers"
    )


@pytest.mark.slow
def test_a_resumed_trainer_carries_on_its_numbering():
    hugging_face(save_strategy="steps", save_steps=6).train()

    def resume():
        model, log = logged(hugging_face(), resume_from_checkpoint="out/checkpoint-6")
        return model, {step: row for step, row in log.items() if step > 6}

    assert with_and_without(resume).series("loss").steps[0] == 7


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", [None, 4])
def test_a_trainer_that_is_started_again_begins_another_run_with_its_own_numbers(checkpoint):
    with pug.init():
        trainer = hugging_face(max_steps=8, save_strategy="steps", save_steps=4)
        trainer.train()
        trainer.train(resume_from_checkpoint=checkpoint and f"out/checkpoint-{checkpoint}")
    first, second = stored_runs()
    assert first.series("loss").steps.tolist() == list(range(1, 9))
    assert second.series("loss").steps.tolist() == list(range((checkpoint or 0) + 1, 9))
    assert second.run.resumes == (first.run.id if checkpoint else None)
    assert warnings_of(second) == []


def test_a_smoke_test_of_one_step_is_a_run_of_its_own():
    model = tiny_gpt()
    with pug.init():
        for steps in (1, 3):
            hugging_face(model, max_steps=steps).train()
    assert [run.series("loss").steps.tolist() for run in stored_runs()] == [[1], [1, 2, 3]]


@pytest.mark.slow
def test_an_attempt_that_ran_out_of_memory_is_not_called_completed():
    model, calls = tiny_gpt(), []

    def run_out_once(*arguments):
        calls.append(1)
        if len(calls) == 7:
            raise RuntimeError("CUDA out of memory.")

    model.register_forward_pre_hook(run_out_once)
    with pug.init():
        for _ in range(2):
            hugging_face(model, max_steps=5, auto_find_batch_size=True).train()
    endings = [(run.run.steps, run.run.status) for run in stored_runs()]
    assert endings == [(3, "ended"), (5, "completed"), (5, "completed")]


def test_a_second_trainer_on_other_parameters_begins_another_run():
    model = tiny_gpt()
    with pug.init():
        for part in (model.transformer.h[0], model.transformer.h[1]):
            model.requires_grad_(False)
            part.requires_grad_()
            hugging_face(model, max_steps=3).train()
    assert [run.series("loss").steps.tolist() for run in stored_runs()] == [[1, 2, 3]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_trl(method):
    import trl
    from datasets import Dataset
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
    words = topics["types"].split()
    lines = [" " + " ".join(words[start : start + 3]) for start in range(0, 240, 3)]
    data = (
        {"text": lines}
        if method == "SFT"
        else {"prompt": lines[:-2], "chosen": lines[1:-1], "rejected": lines[2:]}
    )

    def train():
        model, reference = (tiny_gpt(len(tokenizer)) for _ in range(2))
        arguments = trainer_arguments(getattr(trl, f"{method}Config"), bf16=False)
        extra = {"ref_model": reference} if method == "DPO" else {}
        options = {
            "args": arguments,
            "train_dataset": Dataset.from_dict(data),
            "processing_class": tokenizer,
        }
        return logged(getattr(trl, f"{method}Trainer")(model, **options, **extra))

    with_and_without(train)


@pytest.mark.slow
@pytest.mark.parametrize("adapters", [False, True])
def test_trainer_takes_the_fast_path(adapters, routine_updates):
    from peft import LoraConfig, get_peft_model
    from transformers import Trainer

    def train():
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (400, 8))]
        config = LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
        model = get_peft_model(tiny_gpt(), config) if adapters else tiny_gpt()
        arguments = trainer_arguments(max_steps=70, eval_strategy="steps", eval_steps=60)
        return logged(Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:8]))

    with_and_without(train)
    assert len(routine_updates) > 5


@pytest.mark.slow
def test_a_batch_with_no_labels_is_named_under_trainer():
    from transformers import Trainer

    def collate(rows):
        ids, number = torch.stack(rows), next(numbers)
        return {"input_ids": ids, "labels": torch.full_like(ids, -100) if number == 8 else ids}

    numbers, rows = itertools.count(1), list(torch.randint(64, (52, 8)))
    with pug.init():
        arguments = trainer_arguments(remove_unused_columns=False)
        Trainer(tiny_gpt(), arguments, collate, train_dataset=rows).train()
    incident = pug.load().incidents[0]
    assert (incident.step, incident.where, incident.blame) == (8, "no_labels", "batch")


def test_accelerate_takes_the_fast_path(routine_updates):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    def train():
        AcceleratorState._reset_state(True)
        accelerator, model, log = Accelerator(cpu=True), mlp(), {}
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        for step in range(1, 71):
            accelerator.backward(loss := loss_of(model))
            log[step] = loss.item(), accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        return model, log

    with_and_without(train)
    assert len(routine_updates) > 5


def test_accelerate():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    def train():
        AcceleratorState._reset_state(True)
        accelerator, model = Accelerator(gradient_accumulation_steps=2, cpu=True), mlp()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        log, total = {}, 0.0
        for _ in range(20):
            with accelerator.accumulate(model):
                accelerator.backward(loss := loss_of(model))
                total += loss.item() / 2
                if accelerator.sync_gradients:
                    log[len(log) + 1], total = (
                        (total, accelerator.clip_grad_norm_(model.parameters(), 0.1)),
                        0.0,
                    )
                optimizer.step()
                optimizer.zero_grad()
        return model, log

    with_and_without(train)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}, {"precision": "bf16-mixed"}],
)
def test_lightning(options):
    run = with_and_without(lambda: lightning_fit(**options))
    assert (run.run.step_source, run.run.chart_offset) == ("lightning", -1)
    assert "net.0" in run.table("act_max").modules


def test_lightning_accumulating_by_hand_is_not_taken_for_a_resumed_run():
    import lightning

    class Manual(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = mlp(), False

        def training_step(self, data, index):
            self.manual_backward(loss_of(self.net))
            if index % 3 == 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    with pug.init():
        lightning.Trainer(accelerator="cpu", max_epochs=1, barebones=True).fit(Manual(), range(12))
    assert (pug.load().run.steps, warnings_of(pug.load())) == (4, [])


@pytest.mark.slow
def test_forked_workers_stay_inert():
    # Once any test has used a device, a fork of this process could not run a backward pass.
    python("""
        class Noise(torch.utils.data.Dataset):
            def __len__(self):
                return 6

            def __getitem__(self, index):
                model = torch.nn.Linear(8, 8)  # A worker may train something of its own.
                model(torch.ones(8)).sum().backward()
                torch.optim.SGD(model.parameters(), 0.1).step()
                pug.log({"from_worker": 1})
                return torch.randn(8)

        with pug.init():
            model = mlp()
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(2):
                for x in torch.utils.data.DataLoader(
                    Noise(), 2, num_workers=1, multiprocessing_context="fork"
                ):
                    optimizer.zero_grad()
                    model(x).square().mean().backward()
                    optimizer.step()
    """)
    (run,) = stored_runs()
    assert (run.run.steps, run.run.status) == (6, "completed")
    assert "from_worker" not in run.run_stats()
