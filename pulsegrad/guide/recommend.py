"""Ranks the catalogue against a description in plain words, and against a run's findings."""

from __future__ import annotations

import math
import re
import tomllib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib.resources import files
from itertools import pairwise
from typing import NamedTuple

from pulsegrad.guide.catalogue import Entry, with_tasks
from pulsegrad.records import Finding

_LANGUAGE = tomllib.loads(files("pulsegrad.guide").joinpath("language.toml").read_text("utf-8"))
_SKIPPED = frozenset(_LANGUAGE["skipped"].split())
_WORD = {
    other.replace("_", " "): word
    for word, others in _LANGUAGE["same"].items()
    for other in others.split()
}
_SYNONYM = re.compile(rf"\b(?:{'|'.join(sorted(_WORD, key=len, reverse=True))})\b")
_PAIR = 0.6
"""What two neighbouring words count for, on top of each alone."""
_RUNNER_UP = 0.2
"""What an entry's second closest sentence counts for, beside its closest."""
_VAGUE = 0.3
"""What a word such as "model" counts for, which most questions have whatever they are about."""
_UNKNOWN = 0.5
"""How much a word that no entry has counts against a match, beside the rarest one that any has."""
_LEAST_SHARE = 0.28
"""An entry must account for this much of a question."""
_LONE_SHARE = 0.42
"""Or this much, if it shares only one telling word with the question."""
_CLOSE_SHARE = 0.5
"""A match that accounts for less is offered as a loose one."""
LOOSE = "shares only a few words with the description"
_ELSEWHERE = ""
"""The name under which topics that PulseGrad does not cover compete with the entries."""
_NEAR_BEST = 0.5
"""Entries that score under this share of the best are left out."""


@dataclass(frozen=True)
class Recommendation:
    """One entry, and why it is offered."""

    name: str
    type: str
    score: float
    why: str
    meaning: str
    remedy: str


class _Fit(NamedTuple):
    score: float
    share: float
    """How much of the question the entry accounts for."""


@lru_cache(maxsize=8192)
def _stem(word: str) -> str:
    word = re.sub(r"(?<=..)(ies|ied)$", "y", word)
    word = re.sub(r"(?<=...)(ations?|ions?|ing|ed|es|e|(?<!s)s|ly)$", "", word)
    return re.sub(r"([b-df-hj-np-tv-z])\1$", r"\1", word.replace("iz", "is"))[:9]


def _terms(text: str) -> set[str]:
    """Words, reduced to a common form, and each pair of neighbours."""
    text = " ".join(re.findall(r"[a-z0-9]+", re.sub("['\u2019]", "", text.lower())))
    words = _SYNONYM.sub(lambda match: _WORD[match.group()], text).split()
    stems = [_stem(word) for word in words if word not in _SKIPPED]
    return {*stems, *(" ".join(sorted(pair)) for pair in pairwise(stems))}


def _sentences(entry: Entry) -> list[tuple[float, set[str]]]:
    """All that describes an entry, each with how much it says about a symptom."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", entry.name)
    said = (name, entry.title, *entry.symptoms, *_LANGUAGE["entries"].get(entry.name, ()))
    weighed = [(0.4, entry.remedy), (0.3, entry.signal), (0.8, entry.meaning)]
    return [(weight, _terms(text)) for weight, text in (*weighed, *((1.0, text) for text in said))]


def _closeness(asked: set[str], terms: set[str]) -> float:
    """Up to 2 for a sentence that says nothing but what was asked, so that it beats a longer one."""
    return 0.8 + 1.2 * len(asked & terms) / max(1, len(terms))


def _is_named(entry: Entry | None, words: set[str]) -> bool:
    """Whether a question has every word of the entry's title, however much else it says."""
    title = {term for term in _terms(entry.title) if " " not in term} if entry else set()
    return bool(title) and title <= words


def _fits(text: str, catalogue: dict[str, Entry]) -> dict[str, _Fit]:
    """Rare words count most, and count twice when they meet in one sentence.

    An entry that accounts for little of the question is left out, so there may be none.
    """
    documents = {
        name: _sentences(entry) for name, entry in catalogue.items() if entry.type != "finding"
    }
    documents[_ELSEWHERE] = [(1.0, _terms(topic)) for topic in _LANGUAGE["elsewhere"]]
    asked = _terms(text)
    vague = {_stem(word) for word in _LANGUAGE["vague"].split()}
    spread = Counter(
        term for found in documents.values() for term in asked if any(term in s for _, s in found)
    )
    worth = {
        term: math.log(1 + len(documents) / entries)
        * (_PAIR if " " in term else 1)
        * (_VAGUE if term in vague else 1)
        for term, entries in spread.items()
    }
    words = {term for term in asked if " " not in term}
    telling = words - vague
    unknown = _UNKNOWN * math.log(1 + len(documents))
    whole = sum(worth.get(word, 0 if word.isdigit() else unknown) for word in words)

    fits = {}
    for name, found in documents.items():
        anywhere = sum(
            value * max((weight for weight, terms in found if term in terms), default=0)
            for term, value in worth.items()
        )
        met = [(weight * sum(worth[t] for t in asked & terms), terms) for weight, terms in found]
        explained = (anywhere + max(value for value, _ in met)) / 2
        closest, runner_up = sorted(value * _closeness(asked, t) for value, t in met)[:-3:-1]
        shared = {term for weight, terms in found if weight > 0.5 for term in asked & terms}
        # A pair of neighbours tells something even when each of its words is vague.
        clues = len(shared & telling) + len(shared - words)
        is_enough = explained >= whole * (_LEAST_SHARE if clues > 1 else _LONE_SHARE)
        if clues and (is_enough or _is_named(catalogue.get(name), words)):
            score = (anywhere + closest + _RUNNER_UP * runner_up) / 2
            fits[name] = _Fit(score, explained / whole)
    best = max((fit.score for fit in fits.values()), default=0.0)
    if _ELSEWHERE in fits and fits.pop(_ELSEWHERE).score == best:
        return {}
    return {name: fit for name, fit in fits.items() if fit.score >= _NEAR_BEST * best}


def recommend(
    text: str, catalogue: dict[str, Entry], findings: Sequence[Finding] = (), most: int = 5
) -> list[Recommendation]:
    """The best fit first, or none. ``findings`` are a run's, the most pressing first."""
    catalogue = with_tasks(catalogue)
    fits = _fits(text, catalogue)
    scores = {name: fit.score for name, fit in fits.items()}
    reasons = {
        name: "fits the description" if fit.share >= _CLOSE_SHARE else LOOSE
        for name, fit in fits.items()
    }
    for place, finding in enumerate(findings):
        entry, worth = catalogue.get(finding.kind), 40 / (2 + place)
        for name in (finding.kind, *entry.next) if entry else ():
            own = name == finding.kind
            scores[name] = scores.get(name, 0.0) + (worth if own else 0.6 * worth)
            if own or not reasons.get(name, "").startswith("found"):
                reasons[name] = (
                    f"found in this run: {finding.message}" if own else f"follows up {finding.kind}"
                )
    ranked = sorted(scores, key=lambda name: -scores[name])[:most]
    return [
        Recommendation(
            name, entry.type, round(scores[name], 2), reasons[name], entry.meaning, entry.remedy
        )
        for name in ranked
        if (entry := catalogue[name]) and scores[name] >= 0.2 * scores[ranked[0]]
    ]
