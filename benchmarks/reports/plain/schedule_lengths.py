"""Schedules of the wrong length, and jobs that resume without theirs or at the wrong batch."""

import copy
import math
from itertools import islice

import torch
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Subset

from benchmarks.reports.case import fault, healthy
from benchmarks.reports.kit import digits
from benchmarks.reports.kit.device import compiled, placed
from benchmarks.reports.kit.loops import update

ROWS, BATCH = 250, 16
BATCHES = math.ceil(ROWS / BATCH)


def train_epochs(schedule, epochs, rows=ROWS, batch=BATCH, accumulate=1):
    model = compiled(digits.mlp())
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    scheduler = schedule(optimizer)
    loader = DataLoader(Subset(digits.dataset(), range(rows)), batch, shuffle=True)
    for _ in range(epochs):
        for number, (x, y) in enumerate(loader, 1):
            digits.loss(model, x, y).backward()
            if number % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()


def one_cycle(steps):
    return lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)


def warm_cosine(warm_up, steps):
    def factor(step):
        if step < warm_up:
            return (step + 1) / warm_up
        return 0.55 + 0.45 * math.cos(math.pi * min(1, (step - warm_up) / (steps - warm_up)))

    return lambda optimizer: lr_scheduler.LambdaLR(optimizer, factor)


@fault("start", "scheduler_out_of_step")
def one_cycle_counts_rows(faulty):
    """The steps of an epoch are given as len(dataset)."""
    train_epochs(one_cycle(2 * (ROWS if faulty else BATCHES)), epochs=2)


@fault("start", "scheduler_out_of_step")
def lambda_counts_rows(faulty):
    """The same in a schedule that is written by hand, under accumulation."""
    steps = 3 * (ROWS if faulty else BATCHES // 2)
    train_epochs(warm_cosine(steps // 10, steps), epochs=3, accumulate=2)


@healthy("start")
def stopped_early_in_a_long_schedule():
    """Training stops after 2 of 30 epochs."""
    train_epochs(one_cycle(30 * BATCHES), epochs=2)


@healthy("start")
def first_of_as_many_epochs_as_rows_in_a_batch():
    """A trial of one epoch, whose schedule is as long as the data set by chance."""
    train_epochs(one_cycle(8 * 32), epochs=1, rows=256, batch=8)


@healthy("start")
def half_of_the_epochs_under_accumulation():
    """The schedule is as long as the run's micro-batches by chance."""
    train_epochs(warm_cosine(4, 6 * BATCHES // 2), epochs=3, accumulate=2)


@healthy("start")
def learning_rate_range_test():
    """The rate rises for as long as the run lasts."""
    train_epochs(lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.01 * 1.1**step), epochs=2)


def job(checkpoint, first, last, restores=False, per_epoch=1, length=40):
    """Takes the schedule from one count to another, and gives the checkpoint."""
    model = digits.mlp()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, length)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    if checkpoint:
        model.load_state_dict(checkpoint["model"])
    if restores:
        optimizer.load_state_dict(checkpoint["optimizer"])
        scheduler.load_state_dict(checkpoint["scheduler"])
    for _ in range(first, last):
        for _ in range(per_epoch):
            update(optimizer, digits.loss(model, *digits.batch()))
        scheduler.step()
    return copy.deepcopy({name: part.state_dict() for name, part in parts.items()})


@fault("start", "scheduler_out_of_step")
def resumes_from_weights_and_step(faulty):
    """The loop goes on from the saved step, with a new optimizer and scheduler."""
    job(job(None, 0, 25), 25, 40, restores=not faulty)


@fault("start", "scheduler_out_of_step")
def resumes_from_weights_and_epoch(faulty):
    """The same with a schedule in epochs."""
    plan = {"per_epoch": 5, "length": 10}
    job(job(None, 0, 6, **plan), 6, 10, restores=not faulty, **plan)


@healthy("start")
def fine_tunes_the_best_checkpoint():
    """A checkpoint from mid-run begins a whole new training with the same settings."""
    job(job(None, 0, 25), 0, 40)


@healthy("start")
def fine_tunes_under_a_shorter_schedule():
    """The new training happens to be as long as the rest of the old one."""
    job(job(None, 0, 25), 0, 15, length=15)


def read_in_two_jobs(batches_from, steps=12, accumulate=3):
    """``batches_from(steps_done)`` gives the batches of a job."""
    checkpoint = None
    for done in (0, steps):
        model = digits.mlp()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        if checkpoint:
            model.load_state_dict(checkpoint[0])
            optimizer.load_state_dict(checkpoint[1])
        batches = iter(batches_from(done))
        for _ in range(steps):
            for x, y in islice(batches, accumulate):
                (digits.loss(model, x, y) / accumulate).backward()
            optimizer.step()
            optimizer.zero_grad()
        checkpoint = copy.deepcopy((model.state_dict(), optimizer.state_dict()))


def slices(rows=digits.TRAINING_ROWS):
    images, classes = (placed(part)[:rows] for part in digits.training())
    return list(zip(images.split(16), classes.split(16), strict=True))


@fault("repetition", "data_replayed")
def resume_skips_steps_not_batches(faulty):
    """A shuffled loader is wound on by the number of steps, whatever is accumulated."""

    def batches_from(done):
        order = torch.Generator().manual_seed(0)
        loader = DataLoader(digits.dataset(), 16, shuffle=True, generator=order)
        return islice(loader, done if faulty else 3 * done, None)

    read_in_two_jobs(batches_from)


@fault("repetition", "data_replayed")
def resume_offset_in_batches_not_rows(faulty):
    """A sampler that goes in order is given its offset in the wrong unit."""

    def batches_from(done):
        start = 3 * done * (4 if faulty else 16)
        return DataLoader(digits.dataset(), 16, sampler=range(start, digits.TRAINING_ROWS))

    read_in_two_jobs(batches_from)


@fault("repetition", "data_replayed")
def resume_slices_too_early(faulty):
    """The same with slices of one tensor."""
    read_in_two_jobs(lambda done: slices()[done if faulty else 3 * done :])


@healthy("repetition")
def resume_in_the_second_epoch():
    """The first job has gone round a training part that is 70% of its tensor."""
    read_in_two_jobs(lambda done: (3 * slices(976))[3 * done :], steps=25)


@healthy("repetition")
def resume_after_an_epoch_of_a_part():
    """An epoch reads 24 batches of a larger data set, and the second job goes on where the first was."""

    def epochs():
        for seed in range(4):
            order = torch.Generator().manual_seed(seed)
            yield from islice(DataLoader(digits.dataset(), 8, shuffle=True, generator=order), 24)

    read_in_two_jobs(lambda done: islice(epochs(), done, None), steps=30, accumulate=1)


@healthy("repetition")
def resume_with_a_new_order():
    """Each job shuffles afresh, and starts at its loader's first batch."""
    read_in_two_jobs(lambda done: DataLoader(digits.dataset(), 16, shuffle=True))


@healthy("repetition")
def resume_with_larger_batches():
    """The second job skips half as many batches, of twice the size."""

    def batches_from(done):
        order = torch.Generator().manual_seed(0)
        loader = DataLoader(digits.dataset(), 16 if done else 8, shuffle=True, generator=order)
        return islice(loader, 3 * done // 2, None)

    read_in_two_jobs(batches_from)
