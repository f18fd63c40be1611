"""Merging, resolving and folding."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pulsegrad import Finding, Kind
from pulsegrad.pipeline.findings import Ledger

KINDS = {
    kind.name: kind
    for kind in (
        Kind("a", "", explains=("b",)),
        Kind("b", "", explains=("a", "c")),
        Kind("nan", "", explains=("*",)),
    )
}


def after(*findings):
    ledger = Ledger(KINDS)
    ledger.add(findings)
    return {finding.kind: finding for finding in ledger.findings}


def test_repeats_become_one_finding_with_all_their_modules():
    (merged,) = after(
        *(Finding("a", "warning", 5 + n, "", module=f"m{n}") for n in range(96))
    ).values()
    assert (merged.step, merged.last_step, merged.module, len(merged.modules)) == (5, 100, "m0", 96)


def test_symptoms_fold_under_the_root_cause_but_what_came_before_a_nan_does_not():
    found = after(
        *(
            Finding(kind, "warning", step, "")
            for kind, step in (("a", 1), ("b", 2), ("c", 3), ("nan", 50), ("d", 51))
        )
    )
    assert {kind: f.caused_by for kind, f in found.items()} == {
        "a": None,
        "b": "a",
        "c": "a",
        "nan": None,
        "d": "nan",
    }


def test_a_late_effect_does_not_head_the_cause_that_led_to_it():
    explains = {"decay": ("collapse",), "collapse": ("still",), "still": ("decay",)}
    ledger = Ledger({name: Kind(name, "", explains=kinds) for name, kinds in explains.items()})
    steps = {"decay": 50, "collapse": 50, "still": 250}
    ledger.add(Finding(kind, "warning", step, "") for kind, step in steps.items())
    assert [f.kind for f in ledger.findings if f.caused_by is None] == ["decay"]


def test_what_is_harmless_neither_dates_nor_reopens_a_warning():
    harmless = Finding("a", "info", 1, "", module="pooler")
    over = Finding("a", "info", 90, "", resolved=True)
    (found,) = after(harmless, Finding("a", "warning", 70, "", module="m"), over, harmless).values()
    assert (found.step, found.modules, found.resolved) == (70, ("m",), True)


def test_sinks_hear_of_opening_changing_and_resolving():
    ledger, heard = Ledger({}), []
    for severity, resolved in (
        ("warning", False),
        ("warning", False),
        ("critical", False),
        ("info", True),
        ("warning", False),
    ):
        ledger.add([Finding("a", severity, 1, "", resolved=resolved)])
        heard += [change for _, change in ledger.news()]
    assert heard == ["opened", "changed", "resolved", "opened"]


reports = st.builds(
    Finding,
    st.sampled_from(["a", "b", "c", "nan"]),
    st.sampled_from(["info", "warning", "critical"]),
    st.integers(1, 200),
    st.just(""),
    module=st.sampled_from([None, "x", "y"]),
    resolved=st.booleans(),
)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(reports, max_size=12))
def test_batching_changes_nothing_and_every_cause_is_a_headline(findings):
    one_by_one = Ledger(KINDS)
    for finding in findings:
        one_by_one.add([finding])
    together = after(*findings)
    assert one_by_one.findings == list(together.values())
    assert all(together[f.caused_by].caused_by is None for f in together.values() if f.caused_by)


@pytest.mark.parametrize("at", [5, 53])
def test_a_late_cause_that_has_passed_does_not_head_what_began_before_and_goes_on(at):
    early, late = Finding("c", "warning", 2, "", last_step=140), Finding("b", "warning", at, "")
    assert after(early, late)["c"].caused_by == "b"
    assert after(early, late, Finding("b", "warning", at, "", resolved=True))["c"].caused_by is None
