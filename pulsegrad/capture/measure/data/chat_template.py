"""Whether the texts that a chat model is trained on are in its tokenizer's chat format."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

import numpy as np

from pulsegrad._util.text import some
from pulsegrad.capture.measure.data.arguments import arguments_of
from pulsegrad.capture.measure.data.model_facts import facts_of
from pulsegrad.capture.moments.measurement import MeasuredRun, Measurement, When
from pulsegrad.capture.moments.step import Step
from pulsegrad.capture.tensors.deferred import StepValues
from pulsegrad.window import Floats

_KIND = "chat_template_unused"
_STEPS = 3
_MOST_TOKENS = 1 << 17
_CHAT = ({"role": "user", "content": "a"}, {"role": "assistant", "content": "b"})
_MARKER = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_IN_ANY_TEXT = ("bos_token_id", "eos_token_id", "pad_token_id", "unk_token_id")


def _markers(tokenizer: Any) -> dict[int, str]:
    """The tokens that only a chat has, by id. Encoding a text would change the tokenizer."""
    try:
        text = tokenizer.apply_chat_template([dict(turn) for turn in _CHAT], tokenize=False)
        found = {tokenizer.convert_tokens_to_ids(word): word for word in _MARKER.findall(text)}
    except Exception:  # The template wants another kind of chat.
        return {}
    common = {None, *(getattr(tokenizer, name, None) for name in _IN_ANY_TEXT)}
    return {token: word for token, word in found.items() if token not in common}


class _Tally:
    """Filled in by the worker."""

    def __init__(self, markers: dict[int, str], since: int) -> None:
        self._markers, self._since = markers, since
        self._rows = 0
        self._has_marker = False

    def add(self, rows: int, numbers: StepValues, ids: Floats) -> None:
        """Take one batch."""
        self._rows += rows
        self._has_marker |= bool(np.isin(ids, list(self._markers)).any())

    def conclude(self, numbers: StepValues) -> None:
        """All batches have come."""
        if not self._has_marker:
            markers = some([f"`{word}`" for word in self._markers.values()])
            numbers.event(
                _KIND, (), {"markers": markers, "texts": self._rows, "since": self._since}
            )


class ChatTemplate(Measurement):
    """Reports ``chat_template_unused``, from the first steps of a trainer that has a tokenizer."""

    name = "the chat template"

    def __init__(self, run: MeasuredRun) -> None:
        super().__init__(run)
        self._tally: _Tally | None = None
        self._batches = 0

    def _begin(self, step: Step) -> _Tally | None:
        driver = self.model.numbering.driver
        tokenizer = driver.ask("tokenizer") if driver else None
        if not getattr(tokenizer, "chat_template", None):
            self.run.not_applicable(step, "no trainer has a tokenizer with a chat template", _KIND)
        elif not facts_of(list(self.model.index.modules())).is_causal_lm:
            self.run.not_applicable(step, "the model is no causal language model", _KIND)
        elif markers := _markers(tokenizer):
            return _Tally(markers, step.number)
        else:
            self.run.could_not_check(step, "the template has no tokens of its own", _KIND)
        return None

    def finish(self, step: Step) -> None:
        self._tally = self._tally or self._begin(step)
        if self._tally is None:
            self.when = When.NEVER
            return
        for call in step.calls:
            if (ids := arguments_of(call).ids.get("input_ids")) is not None:
                self._batches += 1
                copy = ids.reshape(-1)[:_MOST_TOKENS].clone()
                step.deferred.defer(partial(self._tally.add, len(ids)), copy)
        if step.count < _STEPS:
            return
        self.when = When.NEVER
        if self._batches:
            self.run.checked(step, _KIND)
            step.deferred.defer(self._tally.conclude)
        else:
            self.run.could_not_check(step, "the model's ids were not seen", _KIND)
