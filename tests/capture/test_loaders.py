"""The tap on data loaders knows each batch's indices."""

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

import pulsegrad as pug
from pulsegrad.capture.moments import loaders as loaders_module
from pulsegrad.capture.moments.loaders import Loaders
from pulsegrad.capture.pause import paused
from pulsegrad.session.api import current


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(6))


def tap():
    pug.init()
    return current().dispatcher._taps.by_class[Loaders]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 2, "in_order": False},
    ],
)
def test_each_batch_has_its_own_indices(options):
    loaders = tap()
    loader = DataLoader(torch.arange(22), batch_size=4, shuffle=True, **options)
    for stop_at in (2, None):  # An epoch that is broken off leaves indices behind.
        for number, batch in enumerate(loader):
            assert next(loaders.streams()).batches[-1].indices == batch.tolist()
            if number == stop_at:
                break


def test_an_iterable_data_set_has_no_indices_and_few_batches_are_kept():
    loaders = tap()
    loaders.wanted = 3
    list(DataLoader(Stream()))
    assert [batch.indices for batch in next(loaders.streams()).batches] == [None] * 3


def latest_indices(loaders):
    return [batch.indices for batch in next(loaders.streams()).batches]


def test_loaders_that_take_turns_keep_their_own_batches():
    loaders = tap()
    left, right = (iter(DataLoader(torch.arange(8), size)) for size in (1, 2))
    for iterator in (left, left, right, right, left):
        next(iterator)
    kept = [[batch.indices for batch in stream.batches] for stream in loaders.streams()]
    assert kept == [[[0], [1], [2]], [[0, 1], [2, 3]]]


def test_a_loader_inside_a_data_set_does_not_hide_the_outer_one():
    class Outer(Dataset):
        def __len__(self):
            return 6

        def __getitem__(self, index):
            return next(inner)

    loaders, inner = tap(), iter(DataLoader(torch.arange(6)))
    list(DataLoader(Outer(), 2))
    assert latest_indices(loaders) == [[0, 1], [2, 3], [4, 5]]


def test_a_batch_that_is_taken_in_a_pause_is_not_kept():
    loaders, iterator = tap(), iter(DataLoader(torch.arange(6)))
    next(iterator)
    with paused():
        next(iterator)
    next(iterator)
    assert latest_indices(loaders) == [[0], [2]]


def test_more_batches_are_kept_once_a_step_has_taken_many():
    loaders, iterator = tap(), iter(DataLoader(torch.arange(60)))
    for _ in range(20):
        next(iterator)
    loaders.expect(23)
    for _ in range(7):
        next(iterator)
    assert latest_indices(loaders) == [[index] for index in range(2, 27)]


def test_an_error_of_ours_in_the_middle_of_an_epoch_costs_the_loop_no_batch(monkeypatch, capsys):
    monkeypatch.delenv("PULSEGRAD_STRICT")
    loaders, iterator = tap(), iter(DataLoader(torch.arange(6)))
    next(iterator)
    monkeypatch.setattr(loaders_module, "sequence_number", lambda: 1 / 0)
    assert [batch.item() for batch in iterator] == [1, 2, 3, 4, 5]
    assert latest_indices(loaders) == [[0]]
    assert capsys.readouterr().err.count("the tap Loaders") == 1
