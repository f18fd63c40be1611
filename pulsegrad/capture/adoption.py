"""Decides which run an optimizer belongs to, the first time that it steps."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Sequence, Set
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pulsegrad._private.pytorch import graph_task, own_parameters, stepping_optimizer
from pulsegrad.capture.discovery import Survey, parameters_of
from pulsegrad.capture.elements import pick
from pulsegrad.capture.hooks import ForwardHooks
from pulsegrad.capture.members import Member
from pulsegrad.capture.norms import Plans, local
from pulsegrad.capture.outlet import Outlet
from pulsegrad.capture.passes import Passes
from pulsegrad.capture.track import Track
from pulsegrad.capture.weights import Landmark
from pulsegrad.globs import matches
from pulsegrad.records import Note

_WATCH = "Add this line after building both: pug.watch(model, optimizer)"
_SEARCH_SECONDS, _SEARCH_SHARE = 60.0, 0.1
"""Looking for new models may take this long, and this share of the time on top."""
_TOO_MANY = Note(
    "coverage",
    "models",
    "models are made faster than they can be looked for, so some get no run. "
    "Name those that matter with pug.watch(model, optimizer)",
)


class Host(Protocol):
    """What capture needs from the process's sessions."""

    def open_run(self, part: str | None) -> Outlet | None:
        """A run for a model that was found, or for this part of one. None to leave it alone."""

    def started(self, track: Track) -> None:
        """A run has got its model."""

    def ended(self, track: Track) -> None:
        """Another run takes over this one's model."""

    def group_changed(self, ending: bool) -> None:
        """The default process group has been made, or is about to be destroyed."""

    def drain(self) -> None:
        """Wait until the worker has taken every step so far."""

    def note(self, note: Note) -> None:
        """Say something about all runs."""

    def fail(self, subject: str, error: BaseException) -> None:
        """Say that a part is switched off."""


def _subtree(track: Track, ids: Set[int]) -> str:
    """The innermost module that holds all these parameters; empty for the whole model."""
    paths = [name.split(".") for key, name in track.layout.owners.items() if key in ids]
    return ".".join(os.path.commonprefix(paths)) if paths else ""  # noqa: RUF071 (lists)


def _elements_now(track: Track, landmark: Landmark) -> Tensor | None:
    module = track.layout.module(landmark.module) if landmark.module in track.layout.order else None
    largest = max(own_parameters(module), key=torch.numel, default=None) if module else None
    if largest is None or not local(largest).numel():
        return None
    now = pick(largest.detach())
    return now.float().cpu() if now.shape == landmark.after.shape else None


def _reinitialised(track: Track) -> bool:
    """Whether the weights are back at the run's start, or bear no likeness to those last seen."""
    if not track.sampler.landmarks:
        return False
    first, last = track.sampler.landmarks[0], track.sampler.landmarks[-1]
    if (now := _elements_now(track, last)) is None:
        return False
    start, then = first.before.float().cpu(), last.after.float().cpu()
    if torch.equal(now, then):
        return False
    return torch.equal(now, start) or (
        len(now) >= 32 and float(torch.cosine_similarity(now, then, dim=0)) < 0.3
    )


def _rightful(holders: Sequence[Track], ids: Set[int]) -> list[Track]:
    """Models may share a part. One that holds all the parameters ousts those trained earlier."""
    shares = {track: len(ids & track.layout.owners.keys()) for track in holders}
    best = max(reversed(holders), key=shares.__getitem__)
    whole = all(ids & track.layout.owners.keys() <= best.reach for track in holders)
    return [best, *(t for t in holders if t is not best and not (whole and t.count))]


class Adoption:
    """Keeps the tracks, and the way from each optimizer to its own."""

    def __init__(self, host: Host, plans: Plans, hooks: ForwardHooks, passes: Passes) -> None:
        self.tracks: tuple[Track, ...] = ()
        self.automatic = True
        """Once the user names a model, no other is taken on."""
        self._host, self._plans, self._hooks, self._passes = host, plans, hooks, passes
        self._routes: dict[int, tuple[weakref.ref[Optimizer], tuple[Track, ...]]] = {}
        self._next_survey = 0.0
        self._fruitless = 0
        self._began, self._searched = time.monotonic(), 0.0

    def add(self, roots: Sequence[nn.Module], outlet: Outlet) -> Track:
        """Start a track."""
        track = Track(roots, outlet, self._plans, self._hooks)
        self.tracks += (track,)
        self._routes = {key: route for key, route in self._routes.items() if route[1]}
        self._host.started(track)
        return track

    def watch(self, model: nn.Module, optimizers: Sequence[Optimizer], outlet: Outlet) -> Track:
        """Start a track for a model that the user has named."""
        self.automatic = False
        track = self.add([model], outlet)
        for optimizer in optimizers:
            track.add(stepping_optimizer(optimizer))
        self._routes.clear()
        return track

    def remove(self, track: Track) -> None:
        """End a track. Its optimizers are looked at afresh if they step again."""
        track.on = False
        track.drop_sample()
        self.tracks = tuple(other for other in self.tracks if other is not track)
        self._routes = {key: route for key, route in self._routes.items() if track not in route[1]}

    def undecided(self, optimizer: Optimizer) -> bool:
        """Whether it may take its loss to tell if this optimizer belongs with a known run."""
        known = self._routes.get(id(optimizer))
        return self.automatic and bool(self.tracks) and not (known and known[0]() is optimizer)

    def first_reach(self, track: Track, member: Member) -> Set[int]:
        """The parameters by which a run's first loss is known.

        A part with an optimizer and a loss of its own is left out: it is about to get its own run.
        """
        ids = {*track.reach, *member.ids}
        for other in track.members.values() if self.automatic else ():
            if other is not member and self._passes.confined(other.ids, track.reach):
                ids -= other.ids
        return ids

    def route(self, optimizer: Optimizer) -> tuple[Track, ...]:
        """The tracks that an optimizer's steps go to."""
        known = self._routes.get(id(optimizer))
        if known is not None and known[0]() is optimizer:
            return known[1]
        self._routes = {key: route for key, route in self._routes.items() if route[0]()}
        tracks = self._place(optimizer)
        self._routes[id(optimizer)] = weakref.ref(optimizer), tracks
        return tracks

    def _place(self, optimizer: Optimizer) -> tuple[Track, ...]:
        ids = frozenset(map(id, parameters_of(optimizer)))
        alive = [track for track in self.tracks if track.roots]
        named = [
            t for t in alive if (m := t.members.get(id(optimizer))) and m.optimizer() is optimizer
        ]
        for track in alive if not named else ():
            track.refresh()
        holders = named or [track for track in alive if not ids.isdisjoint(track.layout.owners)]
        if not named and len(holders) > 1:
            holders = _rightful(holders, ids)
        holders = holders or [track for track in alive if not ids.isdisjoint(track.layout.ids)][:1]
        if self.automatic and not named and (not holders or self._is_new_model(optimizer, holders)):
            holders = self._discover(optimizer)
        elif self.automatic and len(holders) == 1:
            holders = self._reconsider(holders[0], optimizer, ids)
        for track in holders:
            track.shares_optimizer = len(holders) > 1
            self._meet(track, optimizer, ids)
        return tuple(holders)

    def _is_new_model(self, optimizer: Optimizer, holders: Sequence[Track]) -> bool:
        """Whether it trains a model that only shares a part, such as a backbone, with known ones."""
        fresh = any(
            isinstance(p, nn.Parameter) and all(id(p) not in t.layout.ids for t in self.tracks)
            for p in parameters_of(optimizer)
        )
        if not fresh or (survey := self._search()) is None:
            return False
        known = {id(root) for track in holders for root in track.roots}
        return known.isdisjoint(map(id, survey.model_of(optimizer).roots))

    def _search(self) -> Survey | None:
        """For a model. Federated learning and meta-learning make thousands, each for a few steps."""
        began = time.monotonic()
        if self._searched > _SEARCH_SECONDS + _SEARCH_SHARE * (began - self._began):
            self._host.note(_TOO_MANY)
            return None
        survey = Survey()
        self._searched += time.monotonic() - began
        return survey

    def _survey(self) -> Survey | None:
        """A loop may make an optimizer for every batch, so looking is held to a share of the time."""
        if (began := time.monotonic()) < self._next_survey:
            return None
        survey = Survey()
        self._next_survey = began + 50 * (time.monotonic() - began)
        return survey

    def _discover(self, optimizer: Optimizer) -> list[Track]:
        if not any(isinstance(p, nn.Parameter) for p in parameters_of(optimizer)):
            survey = None if self.tracks else self._survey()
        else:
            survey = self._survey() if self._fruitless > 3 else self._search()
        if survey is None:
            return []
        found, kind = survey.model_of(optimizer), type(optimizer).__name__
        self._fruitless = 0 if found.roots else self._fruitless + 1
        if found.doubt and (found.roots or not self.tracks):
            watching = " + ".join(type(root).__name__ for root in found.roots) or "nothing"
            text = f"CANNOT TELL WHICH MODEL {kind} trains: {found.doubt}. Watching {watching}. {_WATCH}"
            self._host.note(Note("coverage", "model", text))
        if not found.roots or (outlet := self._host.open_run(None)) is None:
            return []
        track = self.add(found.roots, outlet)
        self._enrol(track, optimizer, survey)
        return [track]

    def _enrol(self, track: Track, optimizer: Optimizer, survey: Survey) -> None:
        """Learn of the model's other optimizers, so that they are not missed in the first step."""
        track.members.pop(id(optimizer), None)
        taken = set(track.add(optimizer, survey.scheduler(optimizer)).ids)
        for other in survey.optimizers:
            ids = set(map(id, parameters_of(other))) if isinstance(other, Optimizer) else set()
            if ids.isdisjoint(taken) and not ids.isdisjoint(track.layout.owners):
                track.members.pop(id(other), None)
                track.add(other, survey.scheduler(other))
                taken |= ids

    def _reconsider(self, track: Track, optimizer: Optimizer, ids: Set[int]) -> list[Track]:
        """A second optimizer on a known model may still mean another run."""
        others = [
            m
            for key, m in track.members.items()
            if m.met and (key != id(optimizer) or not m.optimizer())
        ]
        again = any(not ids.isdisjoint(member.ids) for member in others)
        if track.numbering.restarts(again) or (again and _reinitialised(track)):
            self.remove(track)
            self._host.ended(track)
            return self._discover(optimizer)
        if again:
            return [track]
        since = track.after if track.count > 1 else 0
        own = self._passes.pending(ids, since) if graph_task() == -1 else []
        theirs = {key for member in others for key in member.ids}
        if not own or not others:
            return [track]
        mutual = any(not m.reach.isdisjoint(ids) for m in others) and not own[-1].reach.isdisjoint(
            theirs
        )
        part = _subtree(track, ids)
        owners = track.layout.owners
        if mutual or not part or any(matches(owners.get(key, ""), [part]) for key in theirs):
            return [track]
        if (outlet := self._host.open_run(part)) is None:
            return []
        track.close()
        member = track.members.pop(id(optimizer), None)
        track.narrow(lambda name: not matches(name, [part]))
        split = self.add(track.roots, outlet)
        split.compiled = track.compiled
        split.narrow(lambda name: matches(name, [part]))
        split.add(optimizer, member and member.scheduler())
        return [split]

    def _meet(self, track: Track, optimizer: Optimizer, ids: Set[int]) -> None:
        if (
            not track.count
            and not self.automatic
            and not any(m.met for m in track.members.values())
        ):
            self._enrol(track, optimizer, Survey())
        known = track.members.get(id(optimizer))
        if known and known.met and known.optimizer() is optimizer:
            return
        rivals = {
            key: member
            for key, member in track.members.items()
            if member.optimizer() is not optimizer and not ids.isdisjoint(member.ids)
        }
        survey = self._survey() if rivals else None
        member = track.add(optimizer, survey and survey.scheduler(optimizer))
        member.met = True
        member.replaces = any(
            m.started and m.type == member.type and m.ids == ids for m in rivals.values()
        )
        for key, rival in rivals.items():
            if key != id(optimizer) and (rival.optimizer() is None or not rival.met):
                del track.members[key]
        if rivals:
            track.close()
        if rivals or not any(other.met for other in track.members.values() if other is not member):
            track.numbering.meet(optimizer)
        if member.type not in track.layout.info.optimizers and track.count:
            track.refresh(force=True)
