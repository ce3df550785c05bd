import pytest

from tests.compare.support import get_comparison, make_grade, make_grades_with_tokens, make_report
from tracebench.compare.analysis import compare_grades
from tracebench.errors import TracebenchError


def get_baselines(*runs, **options):
    return {pair.arm: pair.baseline for pair in make_report(runs, **options).pairs}


def test_baseline_option_overrides_declared_baselines():
    runs = [
        make_grade("native"),
        make_grade("notes"),
        make_grade("codex", baseline="codex"),
        make_grade("codex-notes", baseline="codex"),
    ]
    assert get_baselines(*runs) == {"notes": "native", "codex-notes": "codex"}
    assert get_baselines(*runs, baseline="notes") == dict.fromkeys(("native", "codex", "codex-notes"), "notes")


@pytest.mark.parametrize(
    ("expected", "other", "stamp"),
    [
        ("baseline", "a", {}),
        ("Native", "addon", {}),
        ("before", "after", {}),
        ("without_notes", "notes", {}),
        ("native", "native-and-notes", {}),
        ("zebra", "addon", {"hooks": ["SessionStart"]}),
        ("v1", "v2", {}),
    ],
)
def test_default_baseline_is_inferred_and_reported(expected, other, stamp):
    report = make_report([make_grade(other, baseline=None, stamp=stamp), make_grade(expected, baseline=None)])
    assert [(pair.arm, pair.baseline) for pair in report.pairs] == [(other, expected)]
    assert any(f"No baseline was declared, so {expected} was selected" in note for note in report.validity.notes)


def test_default_baseline_has_same_client():
    runs = [
        make_grade(f"{client}-{arm}", client=client, baseline=None)
        for client in ("claude", "codex")
        for arm in ("off", "on")
    ]
    assert get_baselines(*runs) == {"claude-on": "claude-off", "codex-on": "codex-off"}


def test_single_arm_has_statistics_but_no_comparisons():
    report = make_report(make_grades_with_tokens("notes", [400, 600]))
    assert (report.comparisons, report.validity.design) == ([], "single_arm")
    assert report.arms[0].figures["total_tokens"].value == 500
    assert "notes: its baseline native has no runs here." in report.validity.warnings


def test_batches_are_compared_and_never_pooled():
    runs = [make_grade(arm, batch=batch) for batch in ("old", "new") for arm in ("native", "notes")]
    assert get_baselines(*runs) == {"native@new": "native@old", "notes@new": "notes@old"}
    assert get_baselines(*runs, baseline="new") == {"native@old": "native@new", "notes@old": "notes@new"}
    assert get_baselines(*runs, baseline="native@old") == dict.fromkeys(
        ("notes@old", "native@new", "notes@new"), "native@old"
    )
    assert get_baselines(*runs, baseline="native") == {
        "notes@old": "native@old",
        "notes@new": "native@new",
        "native@new": "native@old",
    }
    assert get_baselines(make_grade("native", batch="old"), make_grade("notes", batch="new")) == {
        "notes@new": "native@old"
    }

    report = make_report(
        make_grades_with_tokens("notes", range(500, 505), batch="old"),
        make_grades_with_tokens("notes", range(900, 905), batch="new"),
    )
    assert (get_comparison(report, "total_tokens").difference, get_comparison(report, "total_tokens").verdict) == (
        400,
        "worse",
    )


def test_external_arm_sets_external_design():
    assert make_report([make_grade("native"), make_grade("notes")]).validity.design == "internal"
    assert make_report([make_grade("native"), make_grade("rival", external=True)]).validity.design == "external"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": "nativ"}, 'Did you mean "native"'),
        ({"vary": ["modle"]}, 'Did you mean "model"'),
        ({"margin": 10}, "write 0.1"),
        ({"margin": float("nan")}, "not between 0 and 1"),
        ({"k": 0}, "less than 1"),
    ],
)
def test_invalid_option_raises(options, message):
    with pytest.raises(TracebenchError, match=message):
        make_report([make_grade("native"), make_grade("notes")], **options)


def test_compare_grades_matches_report_comparisons():
    grades = make_grades_with_tokens("native", range(900, 905)) + make_grades_with_tokens("notes", range(500, 505))
    assert compare_grades(grades) == make_report(grades).comparisons
    assert compare_grades([]) == []
