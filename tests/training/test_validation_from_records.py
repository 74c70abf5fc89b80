"""A silent trial's records: outcomes that are a biased sample, leakage, and a shadow model."""

from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from demur import Predictor
from demur.bundles.loading import load_bundle
from demur.records.rates_cache import RatesCache
from demur.records.store import Store
from demur_training.bundles.fingerprints import DatasetFingerprints
from demur_training.bundles.writer import write_bundle
from demur_training.evaluation.decisions import check_error_rate_target
from tests.servers import run_demur_train
from tests.training import site

FINDING = "pleural_effusion"


@pytest.fixture(scope="module")
def trial_model(site_model, tmp_path_factory):
    """`site_model` with only its known rules, so that the worklist tiers do not depend on the shipped calibration."""
    bundle = load_bundle(site_model[1])
    calibration = bundle.card.calibration
    findings = {name: calibration.findings[name] for name in site.HEADINGS}
    card = bundle.card.replace_fields(calibration=calibration.replace_fields(findings=findings, flags={}, triage=None))
    write_bundle(directory := tmp_path_factory.mktemp("trial") / "chest", card, bundle.files, {}, False)
    with Predictor(directory, device="cpu", fingerprints=True) as predictor:
        yield predictor, directory


def run_trial(predictor, records, numbers, one_negative_in=1, drift=False):
    """Store a trial and return a row per study. Negatives are subsampled; with `drift`, every fifth is wrong."""
    readings, truth = site.simulate_trial(predictor.tasks[0].card, numbers)
    results = site.build_results(predictor, readings)
    table = pd.DataFrame({"decision": [traced.result.findings[FINDING].decision for traced in results]}, list(truth))
    negative = table["decision"] == "negative"
    # No study is wholly negative, so a study is in the worklist's high tier or else in its abstained tier.
    table["tier"] = [traced.result.priority for traced in results]
    rank = negative[::-1].groupby(table["tier"]).cumsum()[::-1] - 1
    table["checked"] = ~negative | (rank % one_negative_in == 0)
    table["label"] = [study_labels[FINDING] for study_labels in truth.values()]
    table.loc[negative & (rank // one_negative_in % 5 == 0) & drift, "label"] = 1
    table["weight"] = table.groupby(["tier", "decision"])["checked"].transform(
        lambda checked: len(checked) / checked.sum()
    )
    labels = {accession: {FINDING: label} for accession, label in table.query("checked")["label"].items()}
    return table.assign(reading=readings, identity=site.store_records(records, predictor, results, labels))


def assert_weighted(report, table):
    checked = table.query("checked")
    expected = site.compute_sklearn_metrics(checked["label"], checked["decision"], checked["weight"])
    actual = site.read_report_metrics(report)["summary"]["findings"][FINDING]
    assert site.get_point_estimates(actual, expected) == site.make_approximate(expected)
    return actual


def assert_equal_to_served_rates(report, predictor, records):
    """Assert that each table of `report` has the values and intervals of `GET /rates`, and return those."""
    with closing(Store(str(records))) as store:
        served = {rates.finding: rates for rates in RatesCache(store, predictor.tasks).refresh().findings}
    metrics = site.read_report_metrics(report)
    estimates = served[FINDING].estimates
    for table in (metrics["summary"]["findings"], metrics["findings"]):
        for name in ("sensitivity", "ppv", "false_negative_rate"):
            low, high = estimates[name].interval or (None, None)
            expected = {"value": estimates[name].value, "low": low, "high": high}
            assert table[FINDING][name] == site.make_approximate(expected)
    return estimates


def test_weighting_reveals_misses_and_moves_the_threshold(trial_model, tmp_path):
    (predictor, bundle) = trial_model
    records = tmp_path / "trial.db"
    table = run_trial(predictor, records, range(700), one_negative_in=10, drift=True)
    printed = run_demur_train("evaluate", bundle, records, "--out", tmp_path / "report")
    actual = assert_weighted(tmp_path / "report", table)
    assert_equal_to_served_rates(tmp_path / "report", predictor, records)
    true = table.query("label == 1")
    assert (true.query("checked")["decision"] == "negative").mean() < 0.1
    assert actual["false_negative_rate"]["value"] == pytest.approx((true["decision"] == "negative").mean(), abs=0.05)
    assert actual["promise_is"] == "broken"
    assert f"{FINDING}: weighted by decision" in printed
    assert printed.splitlines()[1] == f"Promise broken for {FINDING.replace('_', ' ')}."
    assert f"weighted, {actual['false_negative_rate']['value']:.1%}" in printed

    run_demur_train("calibrate", bundle, records, "--out", tmp_path / "site")
    with Predictor(tmp_path / "site", device="cpu") as calibrated:
        traced_results = site.build_results(calibrated, true["reading"])
        decisions = [traced.result.findings[FINDING].decision for traced in traced_results]
    assert decisions.count("negative") <= 0.1 * len(true)


def test_with_too_few_outcomes_for_negatives_nothing_is_ruled_out(trial_model, tmp_path):
    (predictor, bundle) = trial_model
    records = tmp_path / "trial.db"
    table = run_trial(predictor, records, range(150), one_negative_in=10)
    assert "not known, as too few studies" in run_demur_train("evaluate", bundle, records, "--out", tmp_path / "r")
    estimates = assert_equal_to_served_rates(tmp_path / "r", predictor, records)
    assert (estimates["sensitivity"].value, estimates["false_negative_rate"].value) == (None, None)
    assert site.read_report_metrics(tmp_path / "r")["overall"]["sensitivity"]["value"] is None
    assert "too few negative answers" in run_demur_train("calibrate", bundle, records, "--out", tmp_path / "site")
    with Predictor(tmp_path / "site", device="cpu") as calibrated:
        verdicts = [traced.result.findings[FINDING] for traced in site.build_results(calibrated, table["reading"])]
    assert {verdict.decision for verdict in verdicts} == {"positive", "abstain"}
    assert min(verdicts, key=lambda verdict: verdict.probability).reason == "not_validated"


def test_a_recalibrated_shadow_is_compared_on_later_patients_with_their_own_weights(trial_model, tmp_path):
    (predictor, bundle) = trial_model
    records = tmp_path / "trial.db"
    report = tmp_path / "report"
    run_trial(predictor, records, range(200), one_negative_in=3)
    run_demur_train("calibrate", bundle, records, "--missed", 0.03, "--out", tmp_path / "site")
    later = run_trial(predictor, records, range(200, 400), one_negative_in=2)
    with Predictor(tmp_path / "site", device="cpu") as shadow:
        results = site.build_results(shadow, later["reading"])
        site.store_records(records, shadow, results, {}, shadow_of=list(later["identity"]))
    shadowed = later.assign(decision=[traced.result.findings[FINDING].decision for traced in results])
    assert "calibrated on are left out" in run_demur_train(
        "evaluate", tmp_path / "site", records, "--against", bundle, "--out", report
    )
    actual = assert_weighted(report, shadowed)

    against = site.read_report_metrics(report)["against"]
    checked = later.query("checked")
    assert against["studies"] == len(checked)
    expected = site.compute_sklearn_metrics(checked["label"], checked["decision"], checked["weight"])
    assert {name: against["findings"][FINDING][name]["other"] for name in expected} == site.make_approximate(expected)
    difference = against["findings"][FINDING]["specificity"]["difference"]
    assert difference["value"] == pytest.approx(actual["specificity"]["value"] - expected["specificity"], abs=2e-4)
    assert difference["low"] <= difference["value"] <= difference["high"]
    differing = later.index[later["checked"] & (later["decision"] != shadowed["decision"])]
    assert sorted(pd.read_csv(report / "differences.csv")["accession"]) == sorted(differing) != []


def test_records_of_another_network_or_of_training_files_or_without_outcomes_are_refused(trial_model, tmp_path):
    (predictor, bundle) = trial_model
    records = tmp_path / "trial.db"

    def get_calibration_error(model, *options):
        return run_demur_train("calibrate", model, records, *options, "--out", tmp_path / "site", succeeds=False)

    readings, labels = site.simulate_trial(predictor.tasks[0].card, range(12))
    site.store_records(records, predictor, site.build_results(predictor, readings), {})
    assert "None of the 12 studies" in get_calibration_error(bundle)
    assert "holds no records of the network" in get_calibration_error("echo")
    assert "leave out --images" in get_calibration_error(bundle, "--images", tmp_path)

    site.store_records(records, predictor, [], labels)
    source = load_bundle(bundle)
    files = source.files | {"fitted.npz": DatasetFingerprints(trained=np.array([readings[3].fingerprint])).dump()}
    write_bundle(tmp_path / "trained", source.card, files, {}, False)
    assert "is trained on 1 of these 12 files" in get_calibration_error(tmp_path / "trained")


@pytest.mark.parametrize(("missed", "count", "expected"), [(0, 29, "kept"), (0, 28, "open"), (7, 30, "broken")])
def test_target_is_checked_by_the_exact_binomial_test(missed, count, expected):
    true = np.ones(count, bool)
    is_error = np.arange(count) < missed
    check = check_error_rate_target(0.1, true, is_error, is_error, np.ones(count), np.arange(count), unproven=False)
    assert (check["promise_is"], check["more_patients_with_it"]) == (expected, int(expected == "open"))
    p_value = stats.binomtest(missed, count, 0.1, alternative="greater").pvalue
    assert check["promise_p_value"] == pytest.approx(p_value, abs=1e-4)


@pytest.mark.parametrize(("miss_rate", "min_fraction", "max_fraction"), [(0.1, 0, 0.08), (0.35, 0.7, 1)])
def test_only_a_missed_target_is_rejected_with_a_tenth_of_negatives_verified(miss_rate, min_fraction, max_fraction):
    rng = np.random.default_rng(0)
    rejections = []
    for _ in range(100):
        true = np.arange(2000) < 200
        negative = rng.random(2000) < np.where(true, miss_rate, 0.7)
        checked = ~negative | (rng.random(2000) < 0.1)
        weights = np.where(negative, negative.sum() / (negative & checked).sum(), 1)
        columns = (column[checked] for column in (true, negative, negative, weights, np.arange(2000)))
        rejections.append(check_error_rate_target(0.1, *columns, unproven=False)["promise_is"] == "broken")
    assert min_fraction <= np.mean(rejections) <= max_fraction
