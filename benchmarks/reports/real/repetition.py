"""Repetition and randomness, in the Trainer, Accelerate, datasets and Lightning."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from benchmarks.reports.case import fault, healthy
from benchmarks.reports.kit import digits, text
from benchmarks.reports.kit.loops import update
from benchmarks.reports.real.data import bert, gpt2, llama, rows_of, run_trainer, with_lora
from benchmarks.reports.real.start import text_rows


def fit_lightning(make, loader, validation=None, **settings):
    """``make`` turns a module that classifies digits into the one to train."""
    import lightning

    class Digits(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = digits.mlp()

        def forward(self, images):
            return self.net(images)

        def training_step(self, batch):
            return nn.functional.cross_entropy(self(batch[0]), batch[1])

        def validation_step(self, batch):
            return self.training_step(batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.net.parameters(), 3e-3)

    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = lightning.Trainer(accelerator="cpu", **dict.fromkeys(quiet, False), **settings)
    trainer.fit(make(Digits)(), loader, validation)


@fault("repetition", "reseeded")
def callback_sets_the_seed(faulty):
    """A callback writes repeatable samples, and leaves its seed behind for dropout."""
    from transformers import Trainer, TrainerCallback, set_seed

    class Samples(TrainerCallback):
        def on_step_end(self, args, state, control, model=None, **rest):
            if state.global_step % 4 == 0:
                with torch.random.fork_rng(enabled=not faulty):
                    set_seed(0)
                    model.generate(text.windows(1, 4).cpu(), max_new_tokens=2, do_sample=True)

    class WithSamples(Trainer):
        def __init__(self, *given, **named):
            super().__init__(*given, **named, callbacks=[Samples()])

    run_trainer(gpt2(), text_rows(), cls=WithSamples)


class Lines(IterableDataset):
    """Streams rows of text. Unless it is split, every worker streams all of them."""

    def __init__(self, is_split):
        self.rows, self.is_split = text_rows(), is_split

    def __iter__(self):
        worker = get_worker_info()
        return iter(self.rows[worker.id :: worker.num_workers] if self.is_split else self.rows)


@fault("repetition", "repeated_batches")
def trainer_workers_stream_everything(faulty):
    """An iterable data set does not ask which worker it is in."""
    run_trainer(with_lora(llama()), Lines(not faulty), dataloader_num_workers=2)


@fault("repetition", "repeated_batches")
def lightning_limits_an_unshuffled_loader(faulty):
    """Short epochs were meant to validate more often. Validation is cut short too, rightly."""
    loader = DataLoader(digits.dataset(), 16, shuffle=not faulty)
    limits = {"limit_train_batches": 5, "limit_val_batches": 6, "max_epochs": 4}
    fit_lightning(lambda base: base, loader, DataLoader(digits.dataset(), 16), **limits)


@fault("repetition", "same_data_on_ranks", ranks=2)
def accelerate_loader_not_prepared(faulty):
    """The model and the optimizer go through prepare, and the loader does not."""
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), digits.Denoiser()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-3))
    loader = DataLoader(digits.dataset(), 64, shuffle=True)
    noise = torch.Generator().manual_seed(accelerator.process_index)
    for images, _ in loader if faulty else accelerator.prepare(loader):
        update(optimizer, digits.flow_loss(model, images, noise))


@fault("repetition", "dropout_in_eval")
def head_makes_dropout_in_forward(faulty):
    """A head on BERT builds its dropout on the spot. BERT's own dropout is sound."""

    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = bert("SequenceClassification").bert
            self.drop, self.head = nn.Dropout(0.2), nn.Linear(32, 2)

        def forward(self, input_ids, labels):
            pooled = self.body(input_ids).pooler_output
            logits = self.head(nn.Dropout(0.2)(pooled) if faulty else self.drop(pooled))
            return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}

    from transformers import Trainer

    class Evaluated(Trainer):
        def train(self):
            super().train()
            self.evaluate(self.train_dataset[:8])

    tokens = text.windows(128, 12)
    run_trainer(Tagger(), rows_of(input_ids=tokens, labels=tokens[:, 0] % 2), cls=Evaluated)


@healthy("repetition")
def trainer_validates_with_workers():
    """Several epochs, with workers, accumulation and a validation after each."""
    rows = text_rows()[:64]
    settings = {"eval_strategy": "epoch", "gradient_accumulation_steps": 2, "max_steps": 16}
    run_trainer(gpt2(), rows, held_out=rows[:16], dataloader_num_workers=2, **settings)


@healthy("repetition")
def streamed_dataset_with_workers():
    """The datasets library splits its shards between the workers."""
    from datasets import Dataset

    tokens = np.asarray(text.windows(160, 16).cpu())
    rows = Dataset.from_dict({"input_ids": tokens, "labels": tokens}).to_iterable_dataset(4)
    run_trainer(llama(), rows.shuffle(0).with_format("torch"), dataloader_num_workers=2)
