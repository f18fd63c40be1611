"""Ranks the catalogue against a description in plain words, and against a run's findings."""

from __future__ import annotations

import math
import re
import tomllib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import pairwise

from pulsegrad.guide.catalogue import Entry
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


@dataclass(frozen=True)
class Recommendation:
    """One entry, and why it is offered."""

    name: str
    type: str
    score: float
    why: str
    meaning: str
    remedy: str


def _terms(text: str) -> set[str]:
    """Words, reduced to a common form, and each pair of neighbours."""
    text = " ".join(re.findall(r"[a-z0-9]+", re.sub("['\u2019]", "", text.lower())))
    stems = [
        re.sub(r"(?<=...)(ations?|ions?|ing|ed|es|e|s)$", "", word).replace("iz", "is")[:8]
        for word in _SYNONYM.sub(lambda match: _WORD[match.group()], text).split()
        if word not in _SKIPPED
    ]
    return {*stems, *(" ".join(sorted(pair)) for pair in pairwise(stems))}


def _sentences(entry: Entry) -> list[tuple[float, set[str]]]:
    """All that describes an entry, each with how much it says about a symptom."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", entry.name)
    said = (name, *entry.symptoms, *_LANGUAGE["entries"].get(entry.name, ()))
    weighed = [(0.3, entry.remedy), (0.3, entry.signal), (0.8, entry.meaning)]
    return [(weight, _terms(text)) for weight, text in (*weighed, *((1.0, text) for text in said))]


def _fits(text: str, catalogue: dict[str, Entry]) -> dict[str, float]:
    """Rare words count most, and count twice when they meet in one sentence."""
    documents = {
        name: _sentences(entry) for name, entry in catalogue.items() if entry.type != "finding"
    }
    asked, scores = _terms(text), {}
    spread = Counter(
        term for found in documents.values() for term in asked if any(term in s for _, s in found)
    )
    worth = {
        term: math.log(1 + len(documents) / entries) * (_PAIR if " " in term else 1)
        for term, entries in spread.items()
    }
    for name, found in documents.items():
        anywhere = sum(
            value * max((weight for weight, terms in found if term in terms), default=0)
            for term, value in worth.items()
        )
        together = max(weight * sum(worth[t] for t in asked & terms) for weight, terms in found)
        if anywhere:
            scores[name] = (anywhere + together) / 2
    return scores


def recommend(
    text: str, catalogue: dict[str, Entry], findings: Sequence[Finding] = (), most: int = 5
) -> list[Recommendation]:
    """The best fit first. ``findings`` are a run's, the most pressing first."""
    scores = _fits(text, catalogue)
    reasons = dict.fromkeys(scores, "fits the description")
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
