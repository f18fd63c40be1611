"""Evaluations that do not match training, and a view in place of a transpose, under Trainer."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.reports.case import fault
from benchmarks.reports.kit import digits, text
from benchmarks.reports.real.data import SIZES, bert, rows_of, run_trainer


def vit():
    from transformers import ViTConfig, ViTForImageClassification

    shape = {"image_size": 8, "patch_size": 4, "num_channels": 1, "num_labels": 10}
    return ViTForImageClassification(ViTConfig(**SIZES, **shape))


def images(x, y):
    return rows_of(pixel_values=x.view(-1, 1, 8, 8), labels=y)


def train_and_evaluate(model, rows, held_out):
    plan = {"eval_strategy": "steps", "eval_steps": 10, "per_device_eval_batch_size": 64}
    run_trainer(model, rows, held_out=held_out, per_device_train_batch_size=32, **plan)


@fault("data", "eval_input_scale")
def trainer_evaluates_images_without_the_transform(faulty):
    (x, y), (other_x, other_y) = digits.training(), digits.held_out()
    other_x = other_x * 255 if faulty else other_x * 2 - 1
    train_and_evaluate(vit(), images(x * 2 - 1, y), images(other_x, other_y))


@fault("data", "unseen_classes")
def trainer_evaluates_the_end_of_a_sorted_file(faulty):
    x, y = digits.training()
    first, rest = (y.argsort() if faulty else torch.randperm(len(y))).split(1000)
    train_and_evaluate(vit(), images(x[first], y[first]), images(x[rest], y[rest]))


@fault("repetition", "dropout_in_eval")
def model_is_tested_as_trainer_left_it(faulty):
    model, ids = bert("SequenceClassification"), text.windows(256, 12).cpu()
    run_trainer(model, rows_of(input_ids=ids, labels=ids[:, 0] % 2))
    if not faulty:
        model.eval()
    with torch.no_grad():
        for batch in text.windows(96, 12).cpu().split(32):
            model(input_ids=batch)


class ConvolvesTokens(nn.Module):
    """``arrange`` turns an encoder's features into channels."""

    def __init__(self, arrange):
        super().__init__()
        self.arrange, self.encoder = arrange, bert("SequenceClassification").bert
        self.encoder.pooler = None
        self.mix, self.head = nn.Conv1d(32, 16, 3), nn.Linear(16, 2)

    def forward(self, input_ids, labels):
        channels = self.arrange(self.encoder(input_ids).last_hidden_state)
        return {"loss": F.cross_entropy(self.head(self.mix(channels).amax(2)), labels)}


@fault("leaks", "reshape_for_transpose")
def head_views_tokens_as_channels(faulty):
    arrange = (lambda x: x.view(-1, 32, 12)) if faulty else (lambda x: x.transpose(1, 2))
    ids = text.windows(256, 12)
    run_trainer(ConvolvesTokens(arrange), rows_of(input_ids=ids, labels=ids[:, 0] % 2))
