"""Schedules' lengths, resumed data and chat formats, in the Trainer and in TRL."""

import torch

from benchmarks.reports.case import fault, healthy
from benchmarks.reports.kit import text
from benchmarks.reports.real.data import arguments, llama, run_trainer, tokenizer
from benchmarks.reports.real.start import text_rows

TEMPLATE = (
    "{% for turn in messages %}<start>{{ turn.role[0] }}{{ turn.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start>a{% endif %}"
)


def small_llama():
    return llama(num_hidden_layers=1)


def trainer_for(model, rows, settings, **parts):
    from transformers import PrinterCallback, Trainer, TrainingArguments

    trainer = Trainer(
        model, TrainingArguments(**arguments(**settings)), train_dataset=rows, **parts
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


@fault("start", "scheduler_out_of_step")
def trainer_schedule_counts_rows(faulty):
    """The Trainer is handed a scheduler whose length is len(dataset) times the epochs."""
    from transformers import get_cosine_schedule_with_warmup

    model, rows = small_llama(), text_rows()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    steps = 2 * len(rows) // (1 if faulty else 8)
    scheduler = get_cosine_schedule_with_warmup(optimizer, steps // 5, steps)
    plan = {"max_steps": -1, "num_train_epochs": 2}
    trainer_for(model, rows, plan, optimizers=(optimizer, scheduler)).train()


@healthy("start")
def trainer_smoke_test():
    """The real run's warm-up is kept for a trial of a few steps."""
    run_trainer(small_llama(), text_rows(), max_steps=24, warmup_steps=100)


@healthy("repetition")
def trainer_resumes_within_an_epoch():
    """It skips the batches that it has had, under accumulation."""
    rows = text_rows() + text_rows() + text_rows()
    plan = {"max_steps": 18, "gradient_accumulation_steps": 2, "save_strategy": "steps"}
    for checkpoint in (None, "out/checkpoint-10"):
        trainer_for(small_llama(), rows, plan | {"save_steps": 10}).train(checkpoint)


def chat_training(is_templated, template=TEMPLATE):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    words = tokenizer()
    words.add_special_tokens({"additional_special_tokens": ["<start>"]})
    words.chat_template = template
    rows = []
    for question, answer in zip(text.phrases()[:48], text.phrases()[48:], strict=False):
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        rows.append({"messages": turns} if is_templated else {"text": question + answer})
    config = SFTConfig(**arguments(bf16=False, max_steps=4))
    data = Dataset.from_list(rows)
    SFTTrainer(small_llama(), config, train_dataset=data, processing_class=words).train()


@healthy("data")
def chats_in_their_template():
    """TRL applies the template to a column of messages."""
    chat_training(is_templated=True)


@healthy("data")
def plain_text_for_a_chat_model():
    """Further pre-training looks just like a template that was forgotten, so both get a note."""
    chat_training(is_templated=False)
