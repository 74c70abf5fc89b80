"""The impression, the priority and `not_excluded`: their rules, and that every output has them."""

import csv
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from demur import ChestResult, DemurError, EchoResult, Predictor, Reason
from demur.tasks.impression import build_impression
from demur.tasks.priority import DEFAULT_URGENT_FINDINGS, compute_priority
from tests.bundles import write_flagging_bundle
from tests.deployment.studies import (
    ANSWERS,
    SNOMED,
    get_impressions,
    get_measurement_groups,
    get_priority_code,
    make_study_radiograph,
    make_study_tags,
    parse_dicom_bytes,
)
from tests.samples import load_chest_pixels
from tests.servers import build_environment, get_metric_values, run_demur, run_server

COMMON_FIELDS = {"files": ["a"], "study_uid": None, "model": {"name": "m", "version": "1", "trained_on": "nothing"}}
POSITIVE = {"decision": "positive"}
NEGATIVE = {"decision": "negative"}
UNSURE = {"decision": "abstain", "reason": "low_confidence"}
OUTSIDE_DOMAIN = {"decision": "abstain", "reason": "outside_domain"}
RIGHT_LOWER = {"location": {"side": "right", "zone": "lower"}}
RULE_IN_ONLY = {name: {"probability": 0.04} for name in ("pneumothorax", "mass", "nodule")}
RATIO = {"value": 0.4712, "heart": [[0.36, 0.62], [0.7, 0.62]], "thorax": [[0.13, 0.7], [0.86, 0.7]]}
GRADES = {"normal": 0.1, "early": 0.2, "significant": 0.7}


def make_chest_result(triage, findings, **fields):
    triage = {"decision": triage} if isinstance(triage, str) else triage
    return ChestResult(tau=0.4, triage=triage, findings=findings, **COMMON_FIELDS | fields)


def make_echo_result(severity, **fields):
    return EchoResult(severity=severity, clips=[], **COMMON_FIELDS | {"probabilities": GRADES} | fields)


@pytest.fixture(scope="module")
def flagging_bundle(tmp_path_factory):
    return write_flagging_bundle(tmp_path_factory.mktemp("flagging"))


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (
            make_chest_result(
                "abnormal",
                {"edema": NEGATIVE, "pleural_effusion": POSITIVE | RIGHT_LOWER},
                not_excluded=RULE_IN_ONLY,
                measurements={"cardiothoracic_ratio": RATIO},
            ),
            "Right pleural effusion. Cardiothoracic ratio 0.47. Not excluded: pneumothorax, mass, nodule.",
        ),
        (
            make_chest_result(
                "abnormal",
                {"consolidation": POSITIVE | RIGHT_LOWER, "edema": UNSURE},
                flags={"pneumothorax": {"probability": 0.8, "location": {"side": "left", "zone": "upper"}}},
            ),
            "Left pneumothorax; right lower zone consolidation. Undetermined, needs a reader: pulmonary edema.",
        ),
        (
            make_chest_result("abnormal", {"edema": NEGATIVE}),
            "Abnormal radiograph, with no specific finding identified.",
        ),
        (make_chest_result("normal", {"edema": NEGATIVE}), "Negative for pulmonary edema."),
        (
            make_chest_result(UNSURE, {"edema": NEGATIVE}),
            "Undetermined whether normal, needs a reader; negative only for pulmonary edema.",
        ),
        (
            make_chest_result(OUTSIDE_DOMAIN, {"edema": OUTSIDE_DOMAIN, "atelectasis": OUTSIDE_DOMAIN}),
            "Not assessed, needs a reader: outside the model's scope.",
        ),
        (make_echo_result("significant"), "Aortic stenosis (significant)."),
        (make_echo_result("normal"), "Negative for aortic stenosis."),
        (
            make_echo_result("abstain", reason="conflicting_clips"),
            "Undetermined, needs a reader: aortic stenosis, which at least one clip suggests.",
        ),
        (
            make_echo_result("abstain", reason="no_usable_clips", probabilities=None),
            "Aortic stenosis not assessed, needs a reader: no usable clip.",
        ),
    ],
)
def test_impression_wording(result, expected):
    assert build_impression(result) == expected


ABSTENTIONS = st.sampled_from(Reason).map(lambda reason: {"decision": "abstain", "reason": reason})


@given(
    st.dictionaries(
        st.sampled_from(["cardiomegaly", "consolidation", "atelectasis"]),
        st.sampled_from([POSITIVE, NEGATIVE]) | ABSTENTIONS,
        min_size=1,
    ),
    st.sampled_from(["normal", "abnormal"]) | ABSTENTIONS,
    st.booleans(),
)
def test_impression_never_reassures_after_an_abstention_or_an_unread_file(findings, triage, is_complete):
    result = make_chest_result(triage, findings, complete=is_complete, not_excluded=RULE_IN_ONLY)

    impression = build_impression(result).lower()

    decisions = [verdict["decision"] for verdict in findings.values()]
    is_all_negative = set(decisions) == {"negative"} and is_complete
    assert ("negative" in impression) == (is_all_negative and triage != "abnormal")
    assert impression.startswith("negative") == (is_all_negative and triage == "normal")
    assert ("incomplete study" in impression) == (not is_complete)
    assert "abstain" not in decisions or "needs a reader" in impression
    first_sentence = impression.partition(".")[0]
    assert all(name in first_sentence for name, verdict in findings.items() if verdict == POSITIVE)
    assert impression.endswith("not excluded: pneumothorax, mass, nodule.")


@pytest.mark.parametrize(
    ("result", "urgent_findings", "expected"),
    [
        (make_chest_result("abnormal", {}, flags={"pneumothorax": {"probability": 0.8}}), None, "urgent"),
        (make_chest_result("abnormal", {"pneumothorax": POSITIVE}), None, "urgent"),
        (make_chest_result("abnormal", {"pneumothorax": POSITIVE}), {"edema"}, "high"),
        (make_chest_result("abnormal", {"edema": POSITIVE}, not_excluded=RULE_IN_ONLY), None, "high"),
        (make_chest_result("abnormal", {"edema": NEGATIVE}), None, "high"),
        (make_chest_result("abnormal", {"edema": NEGATIVE}), {"triage"}, "urgent"),
        (make_chest_result(UNSURE, {"pneumothorax": UNSURE}), None, "routine"),
        (make_chest_result("normal", {"edema": NEGATIVE}, not_excluded=RULE_IN_ONLY), None, "routine"),
        (make_echo_result("significant"), None, "urgent"),
        (make_echo_result("significant"), {"pneumothorax"}, "high"),
        (make_echo_result("significant"), {"aortic_stenosis:early"}, "urgent"),
        (make_echo_result("early"), None, "high"),
        (make_echo_result("early"), {"aortic_stenosis:early"}, "urgent"),
        (make_echo_result("early"), {"aortic_stenosis:significant"}, "high"),
        (make_echo_result("normal"), None, "routine"),
        (make_echo_result("abstain", reason="low_confidence"), None, "routine"),
    ],
)
def test_priority(result, urgent_findings, expected):
    assert compute_priority(result, urgent_findings or DEFAULT_URGENT_FINDINGS) == expected


def test_urgent_findings_come_from_the_argument_or_the_environment_and_are_validated(flagging_bundle, monkeypatch):
    image = make_study_radiograph(make_study_tags(), ViewPosition="AP")
    monkeypatch.setenv("DEMUR_URGENT_FINDINGS", " Pleural effusion, MASS,")
    for argument, expected in ((None, "urgent"), ("none", "high")):
        with Predictor(flagging_bundle, "cpu", urgent_findings=argument) as predictor:
            assert predictor.predict(image).results[0].priority == expected
    with pytest.raises(DemurError, match=r"names pnuemothorax, which no loaded model answers.* pneumothorax"):
        Predictor(flagging_bundle, "cpu", urgent_findings=["mass", "pnuemothorax"])
    with pytest.raises(DemurError, match=r"names aortic_stenosis:normal, .* aortic_stenosis:early"):
        Predictor("echo", "cpu", urgent_findings="aortic_stenosis:normal")


def test_not_excluded_is_each_rule_in_only_finding_that_is_not_flagged(flagging_bundle):
    tags = make_study_tags()
    unflagged = make_study_radiograph(tags, ViewPosition="PA")
    flagged = make_study_radiograph(tags, load_chest_pixels()[4:], ViewPosition="AP")
    noise = make_study_radiograph(tags, np.random.default_rng(0).integers(0, 256, (300, 300), dtype=np.uint8))
    truncated = make_study_radiograph(tags)[:-500]
    low = pytest.approx(1 / (1 + np.exp(5)))  # the bundle's bias is -5
    cases = [
        ([unflagged], [], {"mass": None, "pneumothorax": low}),  # the bundle assesses a mass only on AP images
        ([noise], [], {"mass": None, "pneumothorax": None}),
        ([noise, unflagged], [], {"mass": None, "pneumothorax": low}),
        ([unflagged, truncated], [], {"mass": None, "pneumothorax": low}),
        ([unflagged, flagged, truncated], ["mass"], {"pneumothorax": low}),
    ]
    with Predictor(flagging_bundle, "cpu") as predictor:
        for files, flags, not_excluded in cases:
            (result,) = predictor.predict(*files, group="study").results
            assert list(result.flags) == flags
            assert {name: entry.probability for name, entry in result.not_excluded.items()} == not_excluded
            assert result.impression.endswith(f"Not excluded: {', '.join(not_excluded)}.")
            assert ("Incomplete study" in result.impression) == (truncated in files)


def test_every_output_has_the_same_impression_priority_and_unflagged_pneumothorax(flagging_bundle, tmp_path):
    path = tmp_path / "ap.dcm"
    path.write_bytes(make_study_radiograph(make_study_tags(), ViewPosition="AP"))
    system = "https://hospital.example/accession"
    environment = build_environment(urgent_findings="mass", models=flagging_bundle, accession_system=system)
    with run_server(env=environment) as server:
        as_json, as_csv, as_dicom, as_fhir = (
            server.post("/predict", content=path.read_bytes(), headers={"accept": media_type})
            for media_type in ("application/json", "text/csv", "application/dicom", "application/fhir+json")
        )
        assert get_metric_values(server, "demur_results_total", priority="urgent") == [4]
        for metric in ("demur_decisions_total", "demur_abstentions_total"):
            assert sum(get_metric_values(server, metric, finding="pneumothorax")) == 0
    text = run_demur("predict", path, env=environment).stdout
    summary = run_demur("predict", path, "--out", tmp_path / "out.csv", env=environment).stdout

    (result,) = as_json.json()["results"]
    impression = result["impression"]
    assert list(result)[:2] == ["impression", "priority"]
    assert (result["priority"], list(result["not_excluded"])) == ("urgent", ["pneumothorax"])
    assert "mass" in impression.lower().partition(".")[0]
    assert text.splitlines()[1:3] == [impression, "Priority: urgent"]
    for output in (text, summary):
        assert any(line.startswith("pneumothorax") and "not excluded" in line for line in output.splitlines())
    for table in (as_csv.text, (tmp_path / "out.csv").read_text()):
        rows = list(csv.DictReader(io.StringIO(table)))
        assert {(row["impression"], row["priority"]) for row in rows} == {(impression, "urgent")}
        assert [(row["finding"], row["decision"], row["reason"]) for row in rows if row["not_excluded"] == "True"] == [
            ("pneumothorax", "abstain", "not_validated")
        ]
    report = parse_dicom_bytes(as_dicom.content)
    assert (get_impressions(report), get_priority_code(report)) == ([impression], "103391001")
    (group,) = (group for group in get_measurement_groups(report) if SNOMED["pneumothorax"] in group)
    assert (group[SNOMED["pneumothorax"]], group["abstention"]) == (ANSWERS["abstain"], "not_validated")
    diagnostic_report, *observations = (entry["resource"] for entry in as_fhir.json()["entry"])
    assert diagnostic_report["conclusion"].startswith(impression)
    assert diagnostic_report["identifier"][0]["system"] == system
    by_code = {observation["code"]["coding"][0]["code"]: observation for observation in observations}
    assert by_code[SNOMED["pneumothorax"]]["dataAbsentReason"]["coding"][1]["code"] == "not_validated"
    assert by_code["260870009"]["valueCodeableConcept"]["coding"][0]["code"] == "103391001"


@pytest.mark.parametrize("setting", ["urgent_findings", "accession_system"])
def test_server_does_not_start_with_an_invalid_setting(setting):
    process = run_demur("serve", "--models", "echo", env=build_environment(**{setting: "pnuemothorax"}))
    assert (process.returncode, f"DEMUR_{setting.upper()}" in process.stderr) == (1, True)
    assert "Traceback" not in process.stderr
