"""The weighted rates and their bounds, against hand calculations, SciPy, simulated trials and the real server."""

import numpy as np
import pytest
from scipy import stats

from demur.records.rates import ALERT_CONFIDENCE, RateEstimator
from demur.records.tiers import Tier
from tests.records import simulation
from tests.records.toy import FINDINGS, MISSED, list_records, make_toy_radiograph, post_files
from tests.records.trial import KEY
from tests.servers import build_environment, get_metric_values, run_demur_train, run_server
from tests.training.site import read_report_metrics


def estimate_rates(strata, negative="negative"):
    """`strata` maps a tier and a decision to the counts of true cases, other outcomes, and verdicts without one."""
    counts = {
        (Tier(tier), decision, truth): count
        for (tier, decision), stratum_counts in strata.items()
        for truth, count in zip(("positive", "negative", ""), stratum_counts, strict=True)
    }
    return RateEstimator(counts, negative).estimate_rates()


def get_known_values(rates):
    return {measure: rate.value for measure, rate in rates.items() if rate.is_known and rate.case_count}


def test_cases_are_weighted_by_tier_and_decision():
    rates = estimate_rates(
        {
            ("high", "positive"): (30, 10, 40),
            ("high", "negative"): (5, 35, 0),
            ("abstained", "abstain"): (25, 25, 0),
            ("sampled", "negative"): (1, 39, 0),
            ("negative", "negative"): (0, 0, 360),
        }
    )
    # Of 100 true cases, 5 + 10 x 1 were missed, 2 x 30 detected, and 25 left to a reader.
    expected = {"false_negative_rate": 0.15, "sensitivity": 0.6, "ppv": 0.75, "error": 35 / 520}
    assert get_known_values(rates) == pytest.approx(expected)
    assert (rates["sensitivity"].case_count, rates["false_negative_rate"].events.count) == (61, 6)


def test_doubted_negatives_outside_the_sample_represent_only_themselves():
    strata = {("high", "positive"): (90, 0, 0), ("sampled", "negative"): (0, 100, 0)}
    rates = estimate_rates(strata | {("negative", "negative"): (10, 0, 890)})
    assert rates["false_negative_rate"].value == pytest.approx(0.1)


def test_a_small_stratum_without_outcomes_is_represented_by_its_decision_in_the_nearest_tier():
    strata = {("high", "positive"): (50, 0, 0), ("high", "abstain"): (0, 0, 4), ("abstained", "abstain"): (20, 20, 0)}
    assert get_known_values(estimate_rates(strata))["sensitivity"] == pytest.approx(50 / 72)


@pytest.mark.parametrize(
    "sparse_stratum",
    [
        {("negative", "negative"): (0, 0, 100)},
        {("abstained", "negative"): (1, 28, 100)},
        {("high", "abstain"): (0, 0, 50)},  # the tier has enough outcomes, but none for this decision
    ],
)
def test_a_tier_with_too_few_outcomes_makes_the_rates_unknown(sparse_stratum):
    strata = {("high", "positive"): (30, 10, 0), ("high", "negative"): (2, 38, 0)}
    assert len(get_known_values(estimate_rates(strata))) == 4
    rates = estimate_rates(strata | sparse_stratum)
    assert not get_known_values(rates).keys() & {"sensitivity", "false_negative_rate"}
    assert rates["false_negative_rate"].check_target(0.9) == "not_validated"


def test_the_alert_bound_supposes_the_best_of_an_unread_tier():
    strata = {("high", "negative"): (40, 0, 0), ("high", "positive"): (10, 0, 0), ("abstained", "abstain"): (0, 0, 50)}
    rate = estimate_rates(strata)["false_negative_rate"]
    assert not rate.is_known
    assert rate.compute_lower_bound(ALERT_CONFIDENCE) == pytest.approx(stats.beta.ppf(1 - ALERT_CONFIDENCE, 40, 61))


def test_a_rule_in_only_finding_has_a_sensitivity():
    strata = {("urgent", "positive"): (3, 1, 0), ("abstained", "not_excluded"): (11, 89, 100)}
    assert get_known_values(estimate_rates(strata, None)) == pytest.approx({"ppv": 0.75, "sensitivity": 3 / 25})


@pytest.mark.parametrize(
    ("missed", "detected", "status"), [(0, 28, "open"), (0, 29, "kept"), (7, 23, "broken"), (300, 3000, "kept")]
)
def test_with_every_case_checked_the_interval_and_the_test_are_exact(missed, detected, status):
    strata = {("negative", "negative"): (missed, 50, 0), ("high", "positive"): (detected, 0, 0)}
    rate = estimate_rates(strata)["false_negative_rate"]
    assert rate.compute_interval() == pytest.approx(tuple(stats.binomtest(missed, missed + detected).proportion_ci()))
    assert rate.compute_p_value(0.1) == pytest.approx(stats.binom.sf(missed - 1, missed + detected, 0.1))
    assert rate.check_target(0.1) == status


@pytest.mark.parametrize("study_count", [300, 1000])
def test_trials_stopped_at_random_points_give_unbiased_rates_and_valid_verdicts(study_count):
    summary = simulation.run_trials(study_count)
    assert summary["known"] >= simulation.TRIAL_COUNT / 2
    assert abs(summary["bias"]) < min(0.005, 3 * summary["bias_standard_error"])
    assert summary["coverage"] >= 0.93
    assert summary["broken"] <= 0.05
    assert summary["alerts"] <= 1


def test_a_model_that_misses_three_times_its_target_is_called_broken():
    assert simulation.run_trials(1000, target_factor=1 / 3)["broken"] > 0.8


def test_the_server_and_the_report_give_the_order_and_rates_of_the_simulation(toy, tmp_path):
    trial = simulation.simulate_trial(np.random.default_rng(1), 400, len(FINDINGS))
    store = tmp_path / "trial.db"
    settings = build_environment(records_key=KEY, urgent_findings=FINDINGS[-1])
    with run_server("--models", toy, "--records", store, env=settings) as client:
        post_files(client, *(make_toy_radiograph(index, *logits) for index, logits in enumerate(trial.logits)))
        records = list_records(client)[::-1]
        tiers = trial.assign_tiers([record["tier"] == "sampled" for record in records])
        assert [record["tier"] for record in records] == tiers.tolist()
        order = simulation.sort_worklist(tiers)
        worklist = list_records(client, status="awaiting", limit=70)
        assert [record["accession"] for record in worklist] == [f"A{index}" for index in order]

        statuses = []
        for labelled_count in (20, 130, 230):
            outcomes = [
                {"accession": f"A{index}", "labels": dict(zip(FINDINGS, trial.is_present[index].tolist(), strict=True))}
                for index in order[:labelled_count]
            ]
            client.post("/outcomes", json=outcomes).raise_for_status()
            served_rates = {entry["finding"]: entry for entry in client.get("/rates").json()["rates"]}
            for column, finding in enumerate(FINDINGS):
                expected = simulation.estimate_rates(trial, tiers, order[:labelled_count], column)
                actual = served_rates[finding]
                assert actual["rates"] == pytest.approx(get_known_values(expected))
                for measure in actual["rates"]:
                    estimate = actual["estimates"][measure]
                    assert estimate["interval"] == pytest.approx(expected[measure].compute_interval())
                assert actual["true_cases"] == trial.is_present[order[:labelled_count], column].sum()
                assert actual["promise_is"] == expected["false_negative_rate"].check_target(MISSED)
                statuses.append(actual["promise_is"] != "not_validated")
        assert (statuses[0], statuses[-1]) == (False, True)
        assert get_metric_values(client, "demur_too_few_tier_outcomes", finding="edema") == [0] * 4

    run_demur_train("evaluate", toy, store, "--out", tmp_path / "report")
    reported = read_report_metrics(tmp_path / "report")["summary"]["findings"]
    for finding in FINDINGS:
        served = served_rates[finding]
        assert reported[finding]["promise_is"] == served["promise_is"]
        for measure in ("false_negative_rate", "sensitivity", "ppv"):
            assert reported[finding][measure]["value"] == pytest.approx(served["rates"][measure], abs=1e-4)
