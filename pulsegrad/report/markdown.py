"""A run's findings as Markdown, for trackers that render it."""

from __future__ import annotations

import re
from collections.abc import Iterable

from pulsegrad.records import Finding, Run
from pulsegrad.report import death
from pulsegrad.report.verdict import Verdict, judge
from pulsegrad.text import plain

COLUMNS = ("severity", "kind", "module", "since step", "state", "what", "try")
_SPECIAL = re.compile(r"[\\`*_\[\]<>|&#~!$]|:(?=//)|(?<=www)\.")


def escape(text: object) -> str:
    """Text that stays text. Character references work in every dialect, and inside tables."""
    return _SPECIAL.sub(lambda match: f"&#{ord(match.group())};", plain(text))


def code(text: str) -> str:
    """A name, in backticks unless it has characters that could end them or a table's cell."""
    return f"`{text}`" if re.fullmatch(r"[\w.() /:-]+", text) else escape(text)


def prose(text: str) -> str:
    """A message, in which backticks mark names. Underscores within words are harmless."""
    parts = re.split(r"`([^`]+)`", text)
    marked = "".join(code(part) if index % 2 else escape(part) for index, part in enumerate(parts))
    return re.sub(r"(?<=[A-Za-z0-9])&#95;(?=[A-Za-z0-9])", "_", marked)


def state(finding: Finding) -> str:
    """Whether it is over, and what it follows from."""
    word = f"ended at step {finding.last_step:,}" if finding.resolved else "open"
    return f"{word}, follows from {finding.caused_by}" if finding.caused_by else word


def rows(verdict: Verdict) -> list[list[str | int]]:
    """The findings in plain text, under ``COLUMNS``."""
    return [
        [f.severity.value, f.kind, f.module or "", f.step, state(f), f.message, f.advice]
        for f in verdict.ordered
    ]


def title(run: Run) -> str:
    """Who is speaking, and of which model."""
    return f"PulseGrad ({prose(run.label)})" if run.label else "PulseGrad"


def headline(run: Run, verdict: Verdict) -> str:
    """The verdict and the worst finding, in a few lines."""
    lines = [f"**{title(run)}: {prose(verdict.line)}**"]
    for finding in verdict.headlines[:1]:
        lines.append(f"{prose(finding.message)} **Try:** {prose(finding.advice)}")
    return "\n\n".join(lines)


def document(run: Run, findings: Iterable[Finding]) -> str:
    """The verdict, all findings, how the run died and what was not observed."""
    verdict = judge(run, findings)
    lines = [f"### {title(run)}: {prose(verdict.line)}", ""]
    if verdict.ordered:
        lines += ["| " + " | ".join(COLUMNS) + " |", "|" + "---|" * len(COLUMNS)]
    for row in rows(verdict):
        cells = [f"**{row[0]}**", *(code(str(cell)) if cell else "" for cell in row[1:3])]
        lines.append("| " + " | ".join(cells + [prose(str(cell)) for cell in row[3:]]) + " |")
    told = death.describe(run)
    remarks = [*(told.lines() if told else ()), *(note.text for note in run.notes)]
    return "\n".join([*lines, "", *(f"- {prose(remark)}" for remark in remarks)]).rstrip() + "\n"
