"""Ranks the catalogue against a description in plain words, and against a run's findings."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from pulsegrad.guide.catalogue import Entry
from pulsegrad.records import Finding

_STOP_WORDS = (
    "a an and are as at be been but by can do for from get gets had has have how i if in into is "
    "it its me my of on or our over should so some than that the their them then there these they "
    "this to very was we were what when which while why will with would "
)
_SKIPPED = frozenset(_STOP_WORDS.split())
_SAME = {
    "nan": "nans inf infs infinite infinity nonfinite",
    "gradient": "grad grads",
    "explode": "explosion blow blows blew blowing blown skyrockets shoots",
    "huge": "enormous massive giant gigantic large big",
    "vanish": "fade fades fading disappear",
    "tiny": "small minuscule",
    "rise": "up increase increases increasing climb climbs climbing rising grow grows growing grew "
    "larger bigger higher",
    "decrease": "down drop drops fall falls falling improve improving shrink shrinks shrinking",
    "spike": "jump jumps jumped leap leaps leapt peak peaks burst",
    "stuck": "flat plateau plateaus plateaued stagnant stagnates flatlines",
    "hang": "hangs hung hanging freeze freezes froze deadlock deadlocks stall stalls stalled",
    "not": "no never nothing isnt doesnt dont wont arent cant didnt none hardly barely",
    "change": "move moves moving update updates updated updating",
    "learn": "train trains trained learning learns learned",
    "validation": "val eval evaluation test dev heldout",
    "example": "sample samples datapoint datapoints",
    "unit": "neuron neurons",
    "dead": "die dies died dying inactive",
    "layer": "module modules block blocks",
    "weight": "parameter parameters params",
    "rank": "gpu gpus replica replicas node nodes workers",
    "adapter": "lora peft qlora",
    "fp16": "float16 half",
    "bf16": "bfloat16",
    "same": "identical constant equal",
    "slow": "slower slowly slows slowdown sluggish",
    "wrong": "incorrect mislabeled mislabelled mistakes",
    "label": "annotation annotations annotated",
    "predict": "prediction predictions output outputs",
    "resume": "reload reloading restart restarting restore restoring",
    "zero": "0 zeros",
}
_WORD = {other: word for word, others in _SAME.items() for other in others.split()}


@dataclass(frozen=True)
class Recommendation:
    """One entry, and why it is offered."""

    name: str
    type: str
    score: float
    why: str
    meaning: str
    remedy: str


def _terms(text: str) -> list[str]:
    """Words, reduced to a common form, and each pair of neighbours."""
    text = re.sub(r"learning[ -]rate", "lr", re.sub("['\u2019]", "", text.lower()))
    words = [
        _WORD.get(word, word) for word in re.findall(r"[a-z0-9]+", text) if word not in _SKIPPED
    ]
    stems = [
        re.sub(r"(?<=...)(ations?|ions?|ing|ed|es|e|s)$", "", word).replace("iz", "is")[:8]
        for word in words
    ]
    return stems + [" ".join(sorted(pair)) for pair in pairwise(stems)]


def _weights(entry: Entry) -> dict[str, float]:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|_", " ", entry.name)
    weights: dict[str, float] = {}
    for weight, texts in (
        (0.3, (entry.remedy, entry.signal)),
        (0.7, (entry.meaning,)),
        (1.0, (name, *entry.symptoms)),
    ):
        weights |= {term: weight for text in texts for term in _terms(text)}
    return weights


def recommend(
    text: str, catalogue: dict[str, Entry], findings: Sequence[Finding] = (), most: int = 5
) -> list[Recommendation]:
    """Rare words count most. ``findings`` are a run's, the most pressing first."""
    documents = {
        name: _weights(entry) for name, entry in catalogue.items() if entry.type != "finding"
    }
    spread = Counter(term for weights in documents.values() for term in weights)
    asked = set(_terms(text))
    scores, reasons = {}, {}
    for name, weights in documents.items():
        hits = {
            t: weights[t] * math.log(1 + len(documents) / spread[t]) for t in asked & weights.keys()
        }
        if hits:
            scores[name] = sum(value * (0.6 if " " in term else 1) for term, value in hits.items())
            reasons[name] = "fits the description"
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
