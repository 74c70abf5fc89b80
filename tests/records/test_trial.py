"""A silent trial from its first study to a better model, with the real servers around it."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache

import httpx
import numpy as np
import pytest

from tests.deployment.monitoring import (
    assert_panels_have_data,
    assert_rules_have_data,
    query_values,
    run_alertmanager,
    run_prometheus,
)
from tests.programs import wait_until
from tests.records.toy import FINDINGS, MISSED, list_records, make_toy_radiograph, post_files
from tests.records.trial import KEY
from tests.servers import build_environment, get_metric_values, run_demur_train, run_server

STUDIES = range(1, 451)
LATER = range(451, 511)
_rng = np.random.default_rng(0)
# At this site, edema looks milder than the toy expects, so that it misses half. It judges effusion as promised.
SICK = _rng.random((LATER.stop, 2)) < [0.4, 0.25]
SCORES = (np.where(SICK, [-2.2, 3.5], [-6, -4.5]) + _rng.normal(0, 0.9, SICK.shape)).clip(-7.5, 7.5)


@cache
def make_study(number):
    return make_toy_radiograph(number, *SCORES[number])


def post_outcomes(client, checked):
    """Post the true labels. `checked` holds, for each study, which findings a reader has assessed."""
    rows = [
        ",".join(
            [
                f"A{number}",
                *(str(int(sick)) if seen else "" for sick, seen in zip(SICK[number], is_checked, strict=True)),
            ]
        )
        for number, is_checked in checked.items()
    ]
    sheet = "\n".join(["Accession,Edema,Effusion", *rows])
    assert client.post("/outcomes?blank=ignore", content=sheet).json()["unmatched"] == 0


def send_until_killed(client):
    """Send studies from eight clients, kill the server after 40 responses, and return the answered accessions."""
    answered = []

    def send_studies(numbers):
        with suppress(httpx.TransportError):
            for number in numbers:
                answered.append(post_files(client, make_study(number))[0]["accession"])
                if len(answered) >= 40:
                    client.process.kill()

    with ThreadPoolExecutor(8) as clients:
        list(clients.map(send_studies, [STUDIES[start::8] for start in range(8)]))
    assert 40 <= len(answered) < len(STUDIES)
    return answered


def test_a_trial_survives_a_kill_shows_a_drift_and_ends_in_a_model_that_misses_less(location, toy, tmp_path):
    def start_replica(*options):
        started = run_server("--models", toy, "--records", location, *options, env=build_environment(records_key=KEY))
        return stack.enter_context(started)

    with ExitStack() as stack:
        answered = send_until_killed(start_replica())
        first = start_replica()
        stored = Counter(record["accession"] for record in list_records(first))
        assert {stored[accession] for accession in answered} == {1}
        results = post_files(first, *map(make_study, STUDIES))  # the archive sends everything again
        assert sorted(record["accession"] for record in list_records(first)) == sorted(
            f"A{number}" for number in STUDIES
        )

        # Readers check a fifth of the negative studies, and all others.
        decisions = np.array([[result["findings"][name]["decision"] for name in FINDINGS] for result in results])
        ruled_out = decisions == "negative"
        is_negative = ruled_out.all(axis=1, keepdims=True).repeat(len(FINDINGS), axis=1)
        sick = SICK[STUDIES]
        checked = ~is_negative | (is_negative.cumsum(axis=0) % 5 == 0)
        checked[-1] = True  # unchecked studies after the last one calibrated on would count among the later ones
        post_outcomes(
            first, {number: is_checked for number, is_checked in zip(STUDIES, checked, strict=True) if is_checked.any()}
        )
        weights = np.where(is_negative, is_negative.sum(axis=0) / (is_negative & checked).sum(axis=0), 1) * checked
        missed = (weights * sick * ruled_out).sum(axis=0) / (weights * sick).sum(axis=0)
        assert missed == pytest.approx((sick & ruled_out).sum(axis=0) / sick.sum(axis=0), abs=0.15)

        candidate = tmp_path / "candidate"
        run_demur_train("calibrate", toy, location, "--out", candidate)
        second = start_replica("--shadow-models", candidate)
        assert second.get("/rates").json() == first.get("/rates").json()
        assert list_records(second) == list_records(first)

        alertmanager, notified = stack.enter_context(run_alertmanager(tmp_path))
        targets = [replica.base_url.netloc.decode() for replica in (first, second)]
        with run_prometheus(tmp_path, targets, [alertmanager]) as prometheus:
            assert query_values(prometheus, "sum by (instance) (demur_outcomes)") == [checked.sum()] * 2
            wait_until(lambda: query_values(prometheus, "sum(finding:demur_outcomes:count)") == [checked.sum()])
            for name, rate in zip(FINDINGS, missed, strict=True):
                query = f'demur_observed_ratio{{finding="{name}", measure="false_negative_rate"}}'
                assert query_values(prometheus, query) == pytest.approx([rate] * 2)
            assert_panels_have_data(prometheus, of_records=True)
            assert_rules_have_data(prometheus, of_records=True)
            wait_until(lambda: notified)
            assert {(alert["alertname"], alert["finding"]) for alert in notified} == {
                ("DemurBreaksItsPromise", "edema")
            }
            assert query_values(prometheus, "count(ALERTS{alertname='DemurBreaksItsPromise'})") == [1]

        later = post_files(second, *map(make_study, LATER))
        assert {result["model"]["version"] for result in later} == {results[0]["model"]["version"]}
        wait_until(
            lambda: get_metric_values(second, "demur_shadow_requests_total", ending="recorded") == [1], second.log
        )
        post_outcomes(first, dict.fromkeys(LATER, (True, True)))
        assert len(list_records(first)) == len(STUDIES) + len(LATER)
        assert get_metric_values(first, "demur_recorded_verdicts", finding="edema", decision="negative") == [
            sum(result["findings"]["edema"]["decision"] == "negative" for result in results + later)
        ]

    run_demur_train("evaluate", candidate, location, "--against", toy, "--out", tmp_path / "report")
    compared = json.loads((tmp_path / "report/report.json").read_text())["against"]
    assert compared["studies"] == len(LATER)
    misses = compared["findings"]["edema"]["false_negative_rate"]
    negative = np.array([result["findings"]["edema"]["decision"] == "negative" for result in later])
    assert misses["other"] == pytest.approx(negative[SICK[LATER, 0]].mean(), abs=1e-3)
    assert misses["difference"]["high"] < 0
    assert misses["this"] <= MISSED
