import re

import numpy as np
import pytest
import yaml

from tests.deployment.monitoring import (
    DASHBOARD,
    MONITORING_PASSWORD,
    RULES,
    SHIPPED,
    assert_panels_have_data,
    assert_rules_have_data,
    query_values,
    run_prometheus,
)
from tests.programs import run_program, wait_until
from tests.samples import encode_image, load_chest_pixels, make_simulated_clip
from tests.servers import build_environment, find_free_port, get_metric_values, run_server

ALERTS = {rule["alert"]: rule for rule in RULES if "alert" in rule}


@pytest.fixture(scope="module")
def monitored_replicas(server, tmp_path_factory):
    """Prometheus, and two scraped replicas that have served requests. tests/records covers the records' metrics."""
    metrics_port = find_free_port()
    targets = [server.base_url.netloc.decode(), f"127.0.0.1:{metrics_port}"]
    with (
        run_server(
            env=build_environment(api_keys="key", metrics_port=metrics_port, metrics_keys=MONITORING_PASSWORD)
        ) as second_server,
        run_prometheus(tmp_path_factory.mktemp("watched"), targets) as client,
    ):
        second_server.headers["X-API-Key"] = "key"
        for replica in (server, second_server):
            replica.post("/predict?tau=0", files=[("file", encode_image(load_chest_pixels())), ("file", b"no image")])
            replica.post("/predict?views=parasternal", content=make_simulated_clip())
            replica.post("/predict", content=b"no image")
        yield client, (server, second_server)


def test_prometheus_sums_the_replicas_and_records_the_abstention_rate(monitored_replicas, predictor):
    prometheus, replicas = monitored_replicas
    decision_count = sum(sum(get_metric_values(replica, "demur_decisions_total")) for replica in replicas)
    wait_until(lambda: query_values(prometheus, "sum(demur_decisions_total)") == [decision_count])
    gated_findings = {
        name
        for task in predictor.tasks
        for name, decisions in task.get_possible_decisions().items()
        if "negative" in decisions
    }
    rate_query = f'finding:demur_abstentions:ratio6h{{finding=~"{"|".join(gated_findings)}"}}'
    # `increase` extrapolates each series by itself, so the ratio is not exact.
    wait_until(lambda: query_values(prometheus, rate_query) == pytest.approx([1] * len(gated_findings), abs=0.1))


def test_every_dashboard_query_returns_data(monitored_replicas, predictor):
    prometheus, _ = monitored_replicas
    (variable,) = DASHBOARD["templating"]["list"]
    source = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"])
    assert len(query_values(prometheus, f"count by ({source[2]}) ({source[1]})")) == sum(
        len(task.get_possible_decisions()) for task in predictor.tasks
    )
    assert DASHBOARD["panels"][0]["title"].startswith("Abstention rate")
    assert_panels_have_data(prometheus, of_records=False)


def test_an_image_of_something_else_counts_as_outside_the_domain_for_every_finding_and_the_triage(server, predictor):
    """DemurOutOfDomainSurge takes the minimum over findings, so one finding with another reason would suppress it."""
    task = predictor.tasks[0]
    labels = {"model": task.identity.name, "reason": "outside_domain"}
    before = get_metric_values(server, "demur_abstentions_total", **labels)
    server.post(
        "/predict", content=encode_image(np.random.default_rng(0).integers(256, size=(300, 300), dtype=np.uint8))
    )
    increases = np.subtract(get_metric_values(server, "demur_abstentions_total", **labels), before)
    assert increases.tolist() == [1 for decisions in task.get_possible_decisions().values() if "abstain" in decisions]


def test_every_rule_runs_on_series_that_exist_and_a_few_requests_raise_no_alert(monitored_replicas):
    prometheus, _ = monitored_replicas
    assert_rules_have_data(prometheus, of_records=False)
    assert [name for name, rule in ALERTS.items() if query_values(prometheus, rule["expr"])] == []


def make_counter(name, hourly_increase, **labels):
    """Return one hour of a counter that increases linearly by `hourly_increase`."""
    return make_series(name, f"0+{hourly_increase / 60}x60", **labels)


def make_series(name, points, **labels):
    label_text = ",".join(f'{label}="{value}"' for label, value in labels.items())
    return [{"series": f"{name}{{{label_text}}}", "values": points}]


def make_verdicts(count, abstentions, expected=0.4, reason="low_evidence", finding="edema", instance="a"):
    labels = {"model": "m", "finding": finding, "instance": instance}
    return [
        *make_counter("demur_decisions_total", count - abstentions, decision="negative", **labels),
        *make_counter("demur_decisions_total", abstentions, decision="abstain", **labels),
        *make_counter("demur_abstentions_total", abstentions, reason=reason, **labels),
        *make_series("demur_expected_abstention_ratio", f"{expected}x60", **labels),
    ]


def make_requests(**counts):
    return [entry for code, count in counts.items() for entry in make_counter("demur_requests_total", count, code=code)]


def make_latencies(fast, slow):
    edges = {"1.0": fast, "10.0": fast, "30.0": fast + slow, "+Inf": fast + slow}
    buckets = [
        entry for edge, count in edges.items() for entry in make_counter("demur_predict_seconds_bucket", count, le=edge)
    ]
    return buckets + make_counter("demur_predict_seconds_count", fast + slow)


def make_up_series(*states):
    return [
        entry for name, state in enumerate(states) for entry in make_series("up", state, job="demur", instance=name)
    ]


def make_error_rates(lower_bound, target=0.05, instance="a"):
    labels = ERROR_RATE_LABELS | {"instance": instance}
    return [
        *make_series("demur_observed_lower_bound_ratio", f"{lower_bound}x60", **labels),
        *make_series("demur_observed_lower_bound_ratio", "0.9x60", **labels | {"measure": "ppv"}),
        *make_series("demur_promised_ratio", f"{target}x60", **labels),
    ]


def make_outcome_counts(count, too_few=1, decision="negative", instance="a"):
    labels = NEGATIVE_LABELS | {"decision": decision, "instance": instance}
    return make_series("demur_recorded_verdicts", f"{count}x60", **labels) + make_series(
        "demur_too_few_outcomes", f"{too_few}x60", **labels
    )


def make_tier_counts(count, too_few=1, tier="abstained"):
    return [
        *make_outcome_counts(count, too_few=0),
        *make_series("demur_promised_ratio", "0.05x60", **ERROR_RATE_LABELS),
        *make_series("demur_too_few_tier_outcomes", f"{too_few}x60", **TIER_LABELS | {"tier": tier}),
    ]


TIER_LABELS = {"model": "m", "version": "v", "finding": "edema", "tier": "abstained"}
ERROR_RATE_LABELS = {"model": "m", "version": "v", "finding": "edema", "measure": "false_negative_rate"}
NEGATIVE_LABELS = {"model": "m", "version": "v", "finding": "edema", "decision": "negative"}
EDEMA_LABELS = {"model": "m", "finding": "edema"}
OUTSIDE_DOMAIN = "outside_domain"
# For each alert: its labels, the one-hour inputs on which it fires, and those on which it does not.
ALERT_CASES = {
    "DemurAbstainsTooOften": (
        EDEMA_LABELS,
        [
            make_verdicts(200, 130),
            make_verdicts(40, 36) + make_verdicts(40, 36, instance="b"),
            make_verdicts(100, 30, expected=0.05),
        ],
        [
            make_verdicts(200, 80),
            make_verdicts(10, 10),
            make_verdicts(5000, 2500),
            make_verdicts(55, 31),
            make_verdicts(0, 0),
        ],
    ),
    "DemurAbstainsTooRarely": (
        EDEMA_LABELS,
        [make_verdicts(200, 20), make_verdicts(400, 0, expected=0.05)],
        [make_verdicts(200, 80), make_verdicts(30, 0), make_verdicts(5000, 1500), make_verdicts(100, 0, expected=0.05)],
    ),
    "DemurOutOfDomainSurge": (
        {"model": "m"},
        [
            make_verdicts(100, 50, reason=OUTSIDE_DOMAIN),
            make_verdicts(100, 50, reason=OUTSIDE_DOMAIN)
            + make_counter("demur_decisions_total", 5, model="m", finding="mass", decision="positive")
            + make_verdicts(100, 100, reason="not_calibrated", finding="hernia")
            + make_counter("demur_abstentions_total", 0, model="m", finding="hernia", reason=OUTSIDE_DOMAIN),
        ],
        [
            make_verdicts(100, 10, reason=OUTSIDE_DOMAIN),
            make_verdicts(10, 10, reason=OUTSIDE_DOMAIN),
            make_verdicts(100, 50),
            make_verdicts(100, 60, reason=OUTSIDE_DOMAIN, finding="cardiomegaly")
            + make_verdicts(100, 0, reason=OUTSIDE_DOMAIN),
        ],
    ),
    "DemurBreaksItsPromise": (
        ERROR_RATE_LABELS,
        [make_error_rates(0.06), make_error_rates(0.06) + make_error_rates(0.06, instance="b")],
        [
            make_error_rates(0.04),
            make_error_rates(0.04) + make_error_rates(0.04, instance="b"),
            make_error_rates(0.06, target=0.1),
        ],
    ),
    "DemurNegativesUnchecked": (
        NEGATIVE_LABELS,
        [make_outcome_counts(600)],
        [
            make_outcome_counts(600, too_few=0),
            make_outcome_counts(300) + make_outcome_counts(300, instance="b"),
            make_outcome_counts(600, decision="positive"),
        ],
    ),
    "DemurTierUnchecked": (
        TIER_LABELS,
        [make_tier_counts(600)],
        [make_tier_counts(600, too_few=0), make_tier_counts(300), make_tier_counts(600, tier="urgent")],
    ),
    "DemurRecordsDown": (
        {},
        [
            make_series("demur_records_up", "1x50 0x10", instance="a")
            + make_series("demur_records_up", "1x60", instance="b")
        ],
        [make_series("demur_records_up", "1x59 0"), make_up_series("1x60")],
    ),
    "DemurDown": (
        {},
        [make_up_series("1x50 0x10"), make_up_series("1x50 stale")],
        [make_up_series("1x60"), make_up_series("1x60", "0x60"), make_up_series("1x59 0")],
    ),
    "DemurErrors": (
        {"code": "internal_error"},
        [make_requests(ok=400, internal_error=100)],
        [
            make_requests(internal_error=8),
            make_requests(ok=9000, internal_error=100),
            make_requests(ok=1, unsupported_format=900),
        ],
    ),
    "DemurUnavailable": (
        {"code": "unavailable"},
        [make_requests(ok=400, unavailable=100)],
        [make_requests(unavailable=8), make_requests(ok=9000, unavailable=100)],
    ),
    "DemurLosesAuditLines": (
        {},
        [make_counter("demur_dropped_log_lines_total", 60)],
        [make_series("demur_dropped_log_lines_total", "500x60")],
    ),
    "DemurOverloaded": (
        {"code": "overloaded"},
        [make_requests(ok=400, overloaded=200)],
        [make_requests(overloaded=20), make_requests(ok=9000, overloaded=200)],
    ),
    "DemurSlow": (
        {},
        [make_latencies(fast=300, slow=100)],
        [make_latencies(fast=1000, slow=20), make_latencies(fast=0, slow=20)],
    ),
}


@pytest.mark.parametrize("alert", ALERTS)
def test_each_alert_fires_when_it_should_and_stays_quiet_otherwise(alert, tmp_path):
    labels, firing_inputs, inactive_inputs = ALERT_CASES[alert]
    expected_alerts = [
        {"exp_labels": labels | ALERTS[alert]["labels"], "exp_annotations": ALERTS[alert]["annotations"]}
    ]
    tests = [
        {
            "interval": "1m",
            "input_series": input_series,
            "alert_rule_test": [{"eval_time": "60m", "alertname": alert, "exp_alerts": expected}],
        }
        for inputs, expected in ((firing_inputs, expected_alerts), (inactive_inputs, []))
        for input_series in inputs
    ]
    (tmp_path / "tests.yml").write_text(yaml.safe_dump({"rule_files": [str(SHIPPED / "rules.yml")], "tests": tests}))
    assert "SUCCESS" in run_program("promtool", "test", "rules", tmp_path / "tests.yml")
