"""Which runs a comparison counts, and when it gives no verdict."""

import pytest

from tests.compare.support import (
    get_arm,
    get_comparison,
    make_grade,
    make_grades_with_outcomes,
    make_grades_with_tokens,
    make_report,
)
from tracebench.graders.grade import Activation, Check, HookActivation, Provenance, ServerActivation
from tracebench.log.records import ComparisonSettings

LOW_TOKENS, HIGH_TOKENS = [500, 510, 520, 530, 540], [1000, 1010, 1020, 1030, 1040]


def test_timeout_and_limit_count_as_not_passed_and_outage_is_excluded():
    notes = make_grades_with_outcomes("notes", "ppppppptli", recall=1.0)
    report = make_report(make_grades_with_outcomes("native", "p" * 10, recall=1.0), notes)
    for metric in ("pass_rate", "recall"):
        rate = get_comparison(report, metric)
        assert (rate.value, rate.n, rate.incomplete, rate.verdict) == (pytest.approx(7 / 9), 9, 1, "inconclusive")
    arm = get_arm(report, "notes")
    assert (arm.runs, arm.passed, arm.failed, arm.cut_short, arm.left_out) == (10, 7, 0, 2, 1)
    assert arm.invalid == {"infrastructure": 1, "limit": 1, "timeout": 1}
    assert "notes: 1 of 10 runs left out (1 infrastructure)." in report.validity.warnings


@pytest.mark.parametrize("cause", ["timeout", "limit", "infrastructure", "unknown", "impossible"])
@pytest.mark.parametrize(("incomplete_count", "verdict"), [(1, "better"), (2, None)])
def test_too_many_incomplete_values_prevent_verdict(cause, incomplete_count, verdict):
    fields_by_cause = {"unknown": {"tokens": None}, "impossible": {"tokens": 10**200}}
    fields = fields_by_cause.get(cause, {"outcome": cause, "tokens": 200})
    notes = make_grades_with_tokens("notes", (LOW_TOKENS * 2)[incomplete_count:]) + [
        make_grade("notes", **fields) for _ in range(incomplete_count)
    ]
    tokens = get_comparison(make_report(make_grades_with_tokens("native", HIGH_TOKENS * 2), notes), "total_tokens")
    assert tokens.verdict == verdict
    assert verdict or "2 of 10 values of notes are missing or cut short" in tokens.reason


def test_outage_in_baseline_prevents_verdict():
    report = make_report(
        make_grades_with_outcomes("native", "ffffffffii"), make_grades_with_outcomes("notes", "p" * 10)
    )
    assert "2 of 10 values of native" in get_comparison(report, "pass_rate").reason
    assert report.validity.verdict == "invalid"


def test_null_never_becomes_zero():
    native = make_grades_with_tokens("native", [1000, None, 3000, 2000, 2000])
    report = make_report(native, make_grades_with_tokens("notes", LOW_TOKENS, measured={"cost_usd": 0.5}))
    assert (
        get_comparison(report, "total_tokens").baseline_value,
        get_comparison(report, "total_tokens").baseline_n,
    ) == (2000, 4)
    for metric in ("cost_usd", "recall", "cache_creation_input_tokens", "hook_latency_ms"):
        unknown = get_comparison(report, metric)
        assert (unknown.value, unknown.baseline_value, unknown.difference, unknown.verdict) == (None,) * 4
    assert get_arm(report, "notes").figures["cost_usd"].value == 0.5
    assert all(comparison.reason for comparison in report.comparisons if comparison.verdict is None)


def test_only_scenarios_with_values_in_both_arms_are_compared():
    native = make_grades_with_tokens("native", HIGH_TOKENS, "both") + make_grades_with_tokens(
        "native", [90_000] * 5, "native only"
    )
    notes = make_grades_with_tokens("notes", LOW_TOKENS, "both") + make_grades_with_tokens(
        "notes", [200] * 5, "notes only"
    )
    report = make_report(native, notes)
    tokens = get_comparison(report, "total_tokens")
    assert (tokens.baseline_value, tokens.value, tokens.scenarios, tokens.verdict) == (1020, 520, 1, "better")
    assert any("2 scenarios that only one ran" in warning for warning in report.validity.warnings)


def test_fully_excluded_scenario_counts_as_missing():
    checks = {"recall": 1.0, "checks": [Check("fact:x", None)]}
    complete = [make_grades_with_outcomes(arm, "ppppp", "complete", **checks) for arm in ("native", "notes")]
    report = make_report(
        *complete, *(make_grades_with_outcomes(arm, "iiiii", "outage", **checks) for arm in ("native", "notes"))
    )
    assert all(
        "5 of 10 values" in get_comparison(report, metric).reason for metric in ("pass_rate", "recall", "total_tokens")
    )


def test_scenario_without_facts_does_not_count_as_missing_recall():
    controls = [make_grades_with_outcomes(arm, "ppppt", "control") for arm in ("native", "notes")]
    report = make_report(
        *controls,
        make_grades_with_outcomes("native", "fffff", recall=0.0),
        make_grades_with_outcomes("notes", "ppppp", recall=1.0),
    )
    recall = get_comparison(report, "recall")
    assert (recall.value, recall.n, recall.incomplete, recall.verdict) == (1, 5, 0, "better")


def test_replaced_attempt_is_reported_but_excluded_from_statistics():
    attempts = [
        make_grade("notes", outcome=outcome, tokens=99_000, replaced=True) for outcome in ("interrupted", "activation")
    ]
    report = make_report(
        make_grades_with_tokens("native", HIGH_TOKENS), make_grades_with_tokens("notes", LOW_TOKENS), attempts
    )
    assert (get_comparison(report, "total_tokens").value, get_comparison(report, "total_tokens").verdict) == (
        520,
        "better",
    )
    assert (get_arm(report, "notes").runs, get_arm(report, "notes").replaced) == (5, 2)


def test_setup_metrics_are_separate_from_continuation_metrics():
    timed = {"measured": {"duration_ms": 100}, "setup": {"duration_ms": 9000}}
    report = make_report(
        make_grades_with_tokens("native", HIGH_TOKENS, **timed), make_grades_with_tokens("notes", LOW_TOKENS, **timed)
    )
    assert get_comparison(report, "duration_ms").value == 100
    assert get_arm(report, "notes").figures["setup_duration_ms"].value == 9000
    assert get_comparison(report, "total_input_tokens").value == 420


@pytest.mark.parametrize(
    ("repetitions", "verdict", "validity", "release"),
    [
        (1, None, "smoke", False),
        (4, None, "smoke", False),
        (5, "better", "valid", False),
        (9, "better", "valid", False),
        (10, "better", "valid", True),
    ],
)
def test_repetition_count_determines_verdict_and_release_claim(repetitions, verdict, validity, release):
    groups = [
        make_grades_with_tokens(arm, (tokens * 2)[:repetitions], scenario)
        for arm, tokens in (("native", HIGH_TOKENS), ("notes", LOW_TOKENS))
        for scenario in "abcdef"
    ]
    report = make_report(*groups)
    tokens = get_comparison(report, "total_tokens")
    assert (tokens.verdict, report.validity.verdict, report.validity.release_claim) == (verdict, validity, release)
    assert verdict or "smoke" in tokens.reason
    assert (tokens.low is None) == (repetitions == 1) and tokens.difference == -500


@pytest.mark.parametrize("short_arm", ["native", "notes"])
def test_one_scenario_below_min_repetitions_makes_smoke_test(short_arm):
    arms = {"native": HIGH_TOKENS, "notes": LOW_TOKENS}
    groups = [
        make_grades_with_tokens(arm, arms[arm][1:] if (arm, name) == (short_arm, "b") else arms[arm], name)
        for arm in arms
        for name in "ab"
    ]
    assert "smoke test: 4 repetitions" in get_comparison(make_report(*groups), "total_tokens").reason


@pytest.mark.parametrize(
    ("tier", "verdict"),
    [("live", "better"), ("imported", "better"), ("manual", "better"), ("rehearsal", None), ("simulated", None)],
)
def test_scripted_tiers_have_statistics_but_no_verdict(tier, verdict):
    report = make_report(
        make_grades_with_tokens("native", HIGH_TOKENS, tier=tier),
        make_grades_with_tokens("notes", LOW_TOKENS, tier=tier),
    )
    assert (get_comparison(report, "total_tokens").difference, get_comparison(report, "total_tokens").verdict) == (
        -500,
        verdict,
    )
    assert verdict or not any(comparison.verdict for comparison in report.comparisons + report.scenario_comparisons)
    assert any("proves delivery, not that" in note for note in report.validity.notes) == (tier == "rehearsal")


def test_tiers_are_not_pooled():
    groups = (
        make_grades_with_tokens("native", HIGH_TOKENS),
        make_grades_with_tokens("notes", LOW_TOKENS),
        make_grades_with_tokens("notes", [200] * 5, tier="manual"),
    )
    report = make_report(*groups)
    live, manual = (get_comparison(report, "total_tokens", f"notes ({tier})") for tier in ("live", "manual"))
    assert (live.value, live.verdict, manual.value, manual.verdict) == (520, "better", 200, None)
    assert "tier" in manual.reason


@pytest.mark.parametrize(
    "failure", [{"outcome": "activation"}, {"outcome": "timeout", "activation": Activation(valid=False)}]
)
@pytest.mark.parametrize("arm", ["native", "notes"])
def test_one_activation_failure_prevents_all_verdicts_of_pair(arm, failure):
    report = make_report(
        make_grades_with_tokens("native", HIGH_TOKENS * 4),
        make_grades_with_tokens("notes", LOW_TOKENS * 4),
        [make_grade(arm, **failure)],
    )
    assert {comparison.reason for comparison in report.comparisons} == {f"activation failed in 1 run of {arm}"}
    assert (report.validity.verdict, report.validity.activation_valid) == ("invalid", False)


@pytest.mark.parametrize(
    ("item", "fields", "expected_detail"),
    [
        ("model", {"stamp": {"model": "opus"}}, "opus against sonnet"),
        ("client_version", {"stamp": {"client_version": "3.0"}}, "3.0 against 2.1.0"),
        ("revision", {"stamp": {"revision": "def456"}}, "def456 against abc123"),
        ("revision", {"stamp": {"revision": None, "sandbox": "none"}}, "an empty work tree against abc123"),
        ("revision", {"stamp": {"dirty_digest": "77"}}, "abc123+77 against abc123"),
        ("scenario", {"scenario_digest": "edited"}, "in task"),
        ("limits", {"stamp": {"limits": {"timeout_seconds": 60}}}, "timeout_seconds=60"),
        ("permissions", {"stamp": {"permissions": "bypass"}}, "bypass against safe"),
        ("machine", {"stamp": {"os": "Darwin"}}, "Darwin against Linux"),
        ("client", {"client": "codex", "stamp": {"client_version": "0.1"}}, "codex against claude"),
    ],
)
def test_stamp_difference_prevents_comparison_unless_listed_in_vary(item, fields, expected_detail):
    native, notes = (
        make_grades_with_tokens("native", HIGH_TOKENS),
        make_grades_with_tokens("notes", LOW_TOKENS, **fields),
    )
    report = make_report(native, notes)
    assert get_comparison(report, "total_tokens").reason.startswith("not comparable")
    assert any(expected_detail in warning for warning in report.validity.warnings)
    varied = make_report(
        native, make_grades_with_tokens("notes", LOW_TOKENS, terms=ComparisonSettings(vary=[item]), **fields)
    )
    assert (
        get_comparison(varied, "total_tokens").verdict == "better" and expected_detail in varied.pairs[0].varied[item]
    )
    assert get_comparison(make_report(native, notes, vary=[item]), "total_tokens").verdict == "better"


def test_revision_may_differ_by_scenario_and_missing_item_is_unverified():
    groups = [
        make_grades_with_tokens(
            arm, tokens, scenario, stamp={"revision": scenario, "permissions": permissions}, tier="imported"
        )
        for arm, tokens, permissions in (("native", HIGH_TOKENS, "safe"), ("notes", LOW_TOKENS, None))
        for scenario in "ab"
    ]
    report = make_report(*groups)
    assert get_comparison(report, "total_tokens").verdict == "better"
    assert report.validity.warnings == ["Unverified for notes: permissions."]


@pytest.mark.parametrize(("baseline_os", "verdict"), [("Darwin", "better"), ("Linux", None)])
def test_excluded_run_counts_towards_shared_machines(baseline_os, verdict):
    notes = [*make_grades_with_tokens("notes", LOW_TOKENS * 2), make_grade("notes", tokens=500, stamp={"os": "Darwin"})]
    native = [
        *make_grades_with_tokens("native", HIGH_TOKENS * 2),
        make_grade("native", outcome="infrastructure", stamp={"os": baseline_os}),
    ]
    report = make_report(native, notes)
    assert get_comparison(report, "total_tokens").verdict == verdict
    assert "notes: repetitions of one scenario differ in machine." in report.validity.warnings


def test_pass_at_k_and_pass_all_k():
    states = ["x", "x", "x", "y", "z"]
    stateful = [
        make_grade("stateful", has_state=True, state_digest=state, repetition=n) for n, state in enumerate(states)
    ]
    groups = (
        make_grades_with_outcomes("native", "pppff", "a"),
        make_grades_with_outcomes("native", "pffft", "b"),
        stateful,
    )
    report = make_report(*groups, k=2)
    native = get_arm(report, "native").reliability
    # Of the 10 pairs in comparison scenario: 9 and 4 contain a pass, 3 and 0 contain two.
    assert (native.pass_at_1, native.pass_at_k, native.pass_all_k) == pytest.approx((0.4, 0.65, 0.15))
    assert get_arm(report, "stateful").reliability.pass_all_k == pytest.approx(0.3)
    assert (
        make_report(make_grades_with_outcomes("its state command failed", "ppp", has_state=True))
        .arms[0]
        .reliability.pass_all_k
        is None
    )
    assert get_arm(make_report(*groups), "native").reliability.k == 5
    assert get_arm(make_report(*groups, k=6), "native").reliability.pass_at_k is None


def test_pareto_front_is_computed_per_tier():
    report = make_report(
        make_grades_with_tokens("native", HIGH_TOKENS), make_grades_with_tokens("notes", LOW_TOKENS, tier="rehearsal")
    )
    assert [point.on_front for point in report.pareto.points] == [True, True]


def test_pareto_front_uses_shared_scenarios_and_skips_censored_arms():
    arms = {"native": ("ppfff", 1.0), "notes": ("ppppp", 3.0), "wasteful": ("ppppf", 4.0), "censored": ("ppttt", 0.1)}
    groups = [
        make_grades_with_outcomes(arm, outcomes, measured={"cost_usd": cost}) for arm, (outcomes, cost) in arms.items()
    ]
    extra = make_grades_with_outcomes("notes", "fffff", "notes only", measured={"cost_usd": 50.0})
    front = make_report(*groups, extra).pareto
    assert (front.cost_metric, front.scenarios) == ("cost_usd", 1)
    assert {point.arm: (point.cost, point.pass_rate, point.on_front) for point in front.points} == {
        "native": (1, 0.4, True),
        "notes": (3, 1, True),
        "wasteful": (4, 0.8, False),
        "censored": (0.1, 0.4, None),
    }
    assert make_report(*groups, make_grades_with_outcomes("codex", "ppppp")).pareto.cost_metric == "total_tokens"


def test_breakdowns_by_category_difficulty_and_scenario():
    labels = {"a": ("recall", "easy", 100), "b": ("recall", "hard", 300), "c": ("coding", None, 0)}
    groups = [
        make_grades_with_tokens(
            arm,
            [tokens - factor * saving for tokens in HIGH_TOKENS],
            scenario,
            category=category,
            difficulty=difficulty,
        )
        for scenario, (category, difficulty, saving) in labels.items()
        for arm, factor in (("native", 0), ("notes", 1))
    ]
    report = make_report(*groups)
    grouped = [
        comparison
        for comparison in report.breakdowns + report.scenario_comparisons
        if comparison.metric == "total_tokens"
    ]
    assert {(comparison.scope, comparison.group): comparison.difference for comparison in grouped} == {
        ("category", "recall"): -200,
        ("category", "coding"): 0,
        ("difficulty", "easy"): -100,
        ("difficulty", "hard"): -300,
        ("scenario", "a"): -100,
        ("scenario", "b"): -300,
        ("scenario", "c"): 0,
    }


def test_activation_totals_of_untapped_hook_are_unknown():
    def make_activated_grade(fired, called):
        hooks = [
            HookActivation(name="inject", event="SessionStart", fired=fired, failed=0, timed_out=0),
            HookActivation(name="prompt", event="Stop", fired=None, failed=None, timed_out=None),
        ]
        server = ServerActivation(
            name="notes", connected=True, called=called, searched=called, functional=called or None
        )
        fact = Provenance(fact="x", found=called, delivered=True, channel="mcp")
        return make_grade("notes", activation=Activation(valid=True, hooks=hooks, servers=[server]), provenance=[fact])

    total = make_report([make_activated_grade(3, True), make_activated_grade(0, False)]).arms[0].activation
    assert [(hook.fired_in, hook.fired) for hook in total.hooks] == [(1, 3), (None, None)]
    assert [
        (proportion.count, proportion.known) for proportion in (total.servers[0].called, total.servers[0].functional)
    ] == [
        (1, 2),
        (1, 1),
    ]
    assert total.facts == {"ignored": 1, "mcp": 1}


def test_arm_without_counted_runs_reports_missing_values_not_smoke_test():
    report = make_report(make_grades_with_outcomes("native", "pp"), make_grades_with_outcomes("notes", "ii"))
    assert "2 of 2 values of notes are missing" in get_comparison(report, "pass_rate").reason


def test_arms_that_differ_in_their_sandbox_are_not_comparable():
    native = make_grades_with_tokens("native", HIGH_TOKENS, stamp={"sandbox": "bubblewrap"})
    report = make_report(native, make_grades_with_tokens("notes", LOW_TOKENS, stamp={"sandbox": "none"}))
    assert get_comparison(report, "total_tokens").reason.startswith("not comparable")
    assert any("none against bubblewrap" in warning for warning in report.validity.warnings)
    assert any(note.startswith("Recorded without a sandbox: notes.") for note in report.validity.notes)
