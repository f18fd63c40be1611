"""Tiny trainings under Hugging Face and Lightning."""

import torch

from tests.helpers import batch, mlp


def tiny_gpt(vocabulary=64):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_positions": 128, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(
        GPT2Config(vocab_size=vocabulary, bos_token_id=0, eos_token_id=0, **sizes)
    )


def trainer_arguments(kind=None, **options):
    from transformers import TrainingArguments

    usual = {
        "max_steps": 12,
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-3,
        "logging_steps": 1,
    }
    quiet = {"report_to": [], "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
    return (kind or TrainingArguments)("out", **usual | quiet | options)


def lightning_fit(logger=False, **options):
    """Returns the model, and the loss and gradient norm of each step."""
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.truth, self.total = mlp(), {}, 0.0

        def training_step(self, data):
            loss = torch.nn.functional.cross_entropy(self.net(data[0]), data[1])
            self.total += loss.item() / self.trainer.accumulate_grad_batches
            self.log("their_loss", loss)
            return loss

        def on_before_optimizer_step(self, optimizer):
            norm = torch.cat([p.grad.flatten() for p in self.parameters()]).double().norm().item()
            self.truth[len(self.truth) + 1], self.total = (self.total, norm), 0.0

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    module = Module()
    quiet = {
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, logger=logger, log_every_n_steps=1, **quiet, **options
    )
    trainer.fit(module, torch.utils.data.DataLoader([batch() for _ in range(6)], batch_size=None))
    return module, module.truth
