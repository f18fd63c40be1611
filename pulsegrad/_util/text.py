"""Small helpers for words and numbers that people will read."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterable, Sequence

from pulsegrad._util.secrets import scrub

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_FRAMES = re.compile(r"(?m)^(?:Original )?Traceback \(most recent call last\):\n(?: .*\n)*")


def plain(text: object) -> str:
    """One line, with control characters spelled out so that no terminal obeys them."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], str(text))


def encodable(text: str) -> str:
    """Spell out lone surrogates, which undecodable file names leave in a string."""
    return text.encode("utf-8", "backslashreplace").decode()


def number(value: float, digits: int = 3) -> str:
    """A few significant digits, and no exponent for everyday sizes."""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else str(value)
    return f"{value:,.0f}" if 999.5 <= abs(value) < 1e6 else f"{value:.{digits}g}"


def count(amount: int, noun: str) -> str:
    """Such as "1 step" or "1,200 steps"."""
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def some(names: Sequence[str], shown: int = 3) -> str:
    """The first few names, and how many more there are."""
    rest = len(names) - shown
    return ", ".join(names[:shown]) + (f" and {rest:,} more" if rest > 0 else "")


def duration(seconds: float) -> str:
    """A span of time in its most natural unit."""
    for limit, unit, size in ((1, "ms", 1e-3), (120, "s", 1), (7200, "min", 60), (2e5, "h", 3600)):
        if seconds < limit:
            return f"{number(seconds / size)} {unit}"
    return f"{number(seconds / 86400)} days"


def moment(when: float, short: bool = False) -> str:
    """A Unix time on the local clock. The short form leaves out the zone and the present year."""
    local = time.localtime(when)
    if not short:
        return time.strftime("%Y-%m-%d %H:%M %Z", local)
    is_this_year = local.tm_year == time.localtime().tm_year
    return time.strftime("%b %d %H:%M" if is_this_year else "%Y-%m-%d", local)


def hint(word: str, choices: Iterable[str]) -> str:
    """The sentence that follows "unknown X": the nearest choice, or else all of them."""
    from difflib import get_close_matches

    known = sorted(choices)
    if close := get_close_matches(word, known, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(known)}." if known else "There are none to choose from."


def _without_frames(message: str) -> str:
    """A worker's error comes with its traceback as text, which would crowd out the cause."""
    return _FRAMES.sub("", message)


def describe(error: BaseException) -> str:
    """An exception on one line, without credentials."""
    try:
        message = " ".join(scrub(_without_frames(str(error)[:20_000])).split())
    except Exception:
        message = ""
    return f"{type(error).__name__}: {message[:500]}" if message else type(error).__name__
