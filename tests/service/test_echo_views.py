"""Clip selection, on a bundle of two tiny graphs that read a clip's grade and view probabilities from its pixels."""

import base64
import json
import tracemalloc
from unittest import mock

import cv2
import imagecodecs
import numpy as np
import onnx.parser
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from demur import Predictor
from demur.bundles.loading import MODEL_FILE, load_bundle
from demur.errors import InferenceError
from demur.imaging.dicom.header import ImageHeader
from demur.imaging.ultrasound import clip as clip_module
from demur.schemas.model_card import AuxiliaryNetwork, EchoCard, EchoNetworkSpec, Provenance
from demur.schemas.options import EchoViews
from demur.schemas.preprocessing import ClipMethod, ClipPreprocessing
from demur.tasks.echo.views import select_view
from demur_training.bundles.auxiliary import ViewClassifier
from demur_training.echo.tables import EchoSet
from demur_training.workflow import write_imported_bundle
from tests.samples import make_cine, make_sequence_item
from tests.servers import run_demur_train
from tests.service.test_decisions import make_constant_calibration

VIEWS = ["plax", "psax", "a4c", "ivc"]
BRIGHTNESS = {"invalid": 50, "normal": 130, "severe": 210}
# Maps the brightness of the sector's centre to the logits of normal and severe. Below 90 they are not finite.
GRADER = """<ir_version: 8, opset_import: ["": 13]>
    grader (float[N, 3, 8, 8] pixels) => (float[N, 2] logits)
    <int64[2] starts = {3, 3}, int64[2] ends = {5, 5}, int64[2] axes = {2, 3}, float[1] middle = {170},
     float[2] gain = {-0.1, 0.1}, float[1] limit = {90}> {
        centre = Slice (pixels, starts, ends, axes)
        flat = Flatten (centre)
        mean = ReduceMean <axes = [1]> (flat)
        above = Sub (mean, middle)
        scores = Mul (above, gain)
        margin = Sub (mean, limit)
        offset = Sqrt (margin)
        logits = Add (scores, offset)
    }"""
# Reads the four cells that `make_clip` draws above the sector.
CLASSIFIER = """<ir_version: 8, opset_import: ["": 13]>
    classifier (float[N, 3, 128, 128] pixels) => (float[N, 4] probabilities)
    <int64[3] starts = {0, 4, 16}, int64[3] ends = {1, 5, 128}, int64[3] axes = {1, 2, 3}, int64[3] steps = {1, 1, 32},
     float[1] scale = {200}> {
        cells = Slice (pixels, starts, ends, axes, steps)
        flat = Flatten (cells)
        probabilities = Div (flat, scale)
    }"""


def make_clip(grade="normal", seed=0, tags=None, **view_probabilities):
    coarse = np.random.default_rng([seed, *map(ord, "".join(view_probabilities))]).uniform(-25, 25, (12, 12, 12))
    tissue = np.stack([cv2.resize(frame, (96, 96), interpolation=cv2.INTER_NEAREST) for frame in coarse])
    frames = np.pad(tissue + BRIGHTNESS[grade], ((0, 0), (32, 32), (32, 32))).astype(np.uint8)
    frames[:, 16:24, 16:144] = np.repeat([round(200 * view_probabilities.get(view, 0)) for view in VIEWS], 32)
    return make_cine(frames, **{"StudyInstanceUID": "1.2.3"} | (tags or {}))


def write_echo_bundle(directory, *, has_classifier=True, calibration=None, **network_fields):
    network = EchoNetworkSpec(
        labels=["normal", "severe"],
        outputs={"logits": (2,)},
        preparation=ClipPreprocessing(method=ClipMethod.SQUEEZE, frames=2, size=8, by_frame=True),
        fusion="mean",
        **network_fields,
    )
    provenance = Provenance(trained_on="nothing")
    card = EchoCard(name="tiny", provenance=provenance, network=network, calibration=calibration)
    networks = {MODEL_FILE: onnx.parser.parse_model(GRADER).SerializeToString()}
    if has_classifier:
        spec = AuxiliaryNetwork(
            preparation=ClipPreprocessing(method=ClipMethod.VIEW_FRAMES, frames=4, size=128, by_frame=True),
            outputs={"probabilities": (len(VIEWS),)},
            labels=VIEWS,
            provenance=provenance,
        )
        classifier = ViewClassifier(spec, onnx.parser.parse_model(CLASSIFIER).SerializeToString())
        card = classifier.add_to_card(card)
        networks |= classifier.files
    write_imported_bundle(directory, card, networks, overwrite=False)
    return directory


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return write_echo_bundle(tmp_path_factory.mktemp("views"))


@pytest.fixture(scope="module")
def predict_study(bundle):
    with Predictor(bundle, device="cpu") as predictor:

        def predict(*clips, **options):
            (study,) = predictor.predict(*clips, **options).results
            return study

        yield predict


def test_unsorted_exam_is_graded_from_its_plax_clips(predict_study):
    study = predict_study(
        make_clip("severe", a4c=0.9, plax=0.1), make_clip(plax=0.8, psax=0.2), make_clip("severe", psax=1)
    )
    assert study.severity == "normal"
    assert [(clip.reason, clip.view, clip.view_probability) for clip in study.clips] == [
        ("other_view", "a4c", pytest.approx(0.9)),
        (None, "plax", pytest.approx(0.8)),
        ("view_unverified", "psax", 1),
    ]


def test_grading_network_does_not_run_on_an_excluded_clip(predict_study):
    assert predict_study(make_clip("invalid", ivc=1), make_clip("severe", plax=1)).severity == "severe"
    with pytest.raises(InferenceError):
        predict_study(make_clip("invalid", plax=1))


def test_only_a_selected_clip_is_preprocessed_for_the_grading_network(predict_study):
    with mock.patch.object(
        clip_module, "preprocess_published_clip", wraps=clip_module.preprocess_published_clip
    ) as spy:
        study = predict_study(make_clip(plax=1), make_clip(a4c=1), make_clip(psax=1))
    assert (study.severity, spy.call_count) == ("normal", 1)


def test_memory_does_not_grow_with_the_pixels_of_excluded_clips(predict_study):
    plax_clip = make_clip(plax=1)
    other_clip = make_clip(a4c=1)
    peak_bytes = []
    for clip_count in (5, 200):
        tracemalloc.start()
        assert predict_study(plax_clip, *[other_clip] * (clip_count - 1)).severity == "normal"
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    view_frame_bytes = 4 * 3 * 128 * 128
    assert peak_bytes[1] - peak_bytes[0] < 195 * view_frame_bytes / 2


def test_excluded_clip_has_a_preview_of_one_frame(predict_study):
    study = predict_study(make_clip(plax=1), make_clip(a4c=1), previews=True)
    previews = [base64.b64decode(clip.preview.partition(",")[2]) for clip in study.clips]
    assert [imagecodecs.png_decode(preview).shape for preview in previews] == [(8, 16), (128, 128)]


@pytest.mark.parametrize(
    ("declared", "probabilities", "reason", "view"),
    [
        (None, {"plax": 0.45, "a4c": 0.3, "ivc": 0.25}, "view_unverified", "plax"),
        ("psax", {"psax": 1}, None, "psax"),
        ("psax", {"plax": 1}, "other_view", "plax"),
        ("plax", {"plax": 0.21, "a4c": 0.79}, None, "plax"),
        ("plax", {"plax": 0.19, "psax": 0.81}, "other_view", "psax"),
        ("parasternal", {"plax": 0.1, "psax": 0.12, "ivc": 0.78}, None, "psax"),
        ("parasternal", {"plax": 0.1, "psax": 0.08, "ivc": 0.82}, "other_view", "ivc"),
    ],
)
def test_declared_view_is_checked(predict_study, declared, probabilities, reason, view):
    study = predict_study(make_clip("severe", **probabilities), views=declared)
    assert (study.clips[0].reason, study.clips[0].view) == (reason, view)
    assert study.severity == ("abstain" if reason else "severe")


def test_normal_needs_one_clip_whose_declared_view_is_probable(predict_study):
    doubtful_clip = make_clip(plax=0.45, ivc=0.55)
    study = predict_study(doubtful_clip, views="parasternal")
    assert (study.reason, study.clips[0].used, "under 0.5" in study.detail) == ("not_validated", True, True)
    assert predict_study(doubtful_clip, make_clip(psax=0.55, a4c=0.45), views="parasternal").severity == "normal"


@given(st.lists(st.floats(0.001, 1), min_size=4, max_size=4))
def test_clip_that_is_used_undeclared_is_also_used_if_declared(weights):
    probabilities = dict(zip(VIEWS, np.array(weights) / sum(weights), strict=True))
    if select_view(probabilities, None, False).reason is None:
        for declared in (EchoViews.PLAX, EchoViews.PARASTERNAL):
            selection = select_view(probabilities, declared, False)
            assert (selection.reason, selection.view) == (None, "plax")


def test_study_without_a_usable_clip_lists_its_views(predict_study):
    clips = [make_clip(a4c=1), make_clip(seed=1, a4c=1), make_clip(ivc=1)]
    study = predict_study(*clips)
    assert (study.reason, study.detail.endswith("Views found: 2 a4c, 1 ivc.")) == ("no_usable_clips", True)
    study = predict_study(*clips, make_clip(psax=1))
    assert study.reason == "view_unverified"
    assert study.detail.endswith("views=psax. Views found: 2 a4c, 1 ivc, 1 psax.")


def test_study_without_a_usable_clip_lists_its_exclusion_reasons(predict_study):
    stress_clip = make_clip(plax=1, tags={"StageName": "Peak"})
    assert predict_study(stress_clip).detail.endswith("Excluded: 1 stress.")
    assert predict_study(stress_clip, make_clip(ivc=1)).detail.endswith("Excluded: 1 stress. Views found: 1 ivc.")


def test_plax_clip_that_is_declared_psax_gets_advice_to_declare_no_view(predict_study):
    assert predict_study(make_clip(plax=1), views="psax").detail.endswith("declare no view. Views found: 1 plax.")


def test_clip_tagged_as_another_organ_is_used_only_if_declared(predict_study):
    clip = make_clip(plax=1, tags={"StudyDescription": "US Thyroid"})
    assert predict_study(clip).reason == "view_unverified"
    assert predict_study(clip, views="plax").severity == "normal"


@pytest.mark.parametrize("calibration", [None, make_constant_calibration([0.95, 0.05], weights=[(0, 0, 0)])])
def test_normal_needs_a_declared_view_without_the_classifier(calibration, tmp_path):
    clip = make_clip(a4c=1, tags={"BodyPartExamined": "HEART"})
    with Predictor(write_echo_bundle(tmp_path, has_classifier=False, calibration=calibration), "cpu") as predictor:
        assert predictor.predict(clip).results[0].reason == "not_validated"
        (study,) = predictor.predict(clip, views="plax").results
    assert (study.severity, study.clips[0].view, study.clips[0].view_probability) == ("normal", "plax", None)


@pytest.mark.parametrize(
    ("tags", "reason"),
    [
        ({"ImageType": ["ORIGINAL", "PRIMARY", "TEE", "0001"]}, "transoesophageal"),
        ({"StudyDescription": "Échographie transœsophagienne"}, "transoesophageal"),
        ({"StudyDescription": "Trans-esophageal echo"}, "transoesophageal"),
        ({"StudyDescription": "3DTEE"}, "transoesophageal"),
        ({"StudyDescription": "T.E.E."}, "transoesophageal"),
        ({"StudyDescription": "ECHO TRANSESOPH"}, "transoesophageal"),
        ({"StudyDescription": "TTE and TEE"}, "transoesophageal"),
        ({"StudyDescription": "Pre TEE"}, "transoesophageal"),
        ({"StudyDescription": "TTE (pre-TEE)"}, None),
        ({"TransducerData": ["X7-2t", "1"]}, "transoesophageal"),
        ({"TransducerData": ["X5-1", "1"], "StudyDescription": "TTE complete"}, None),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "TTE", "0001"], "StudyDescription": "TTE and TEE"}, None),
        ({"DimensionOrganizationType": "3D_TEMPORAL"}, "volume"),
        ({"ImageType": ["DERIVED", "PRIMARY", "", "0041"]}, "volume"),
        ({"SeriesDescription": "3D zoom"}, "volume"),
        ({"StudyDescription": "Echo with 3D", "SeriesDescription": "2D/3D"}, None),
        ({"StageName": "Peak"}, "stress"),
        ({"StudyDescription": "Stressechokardiographie"}, "stress"),
        ({"StudyDescription": "Dobutamine echo", "StageName": "Low Dose", "SeriesDescription": "Rest"}, "stress"),
        ({"SeriesDescription": "Rest/Stress"}, "stress"),
        ({"NumberOfStages": 2, "StageName": "Stage 2"}, "stress"),
        ({"StudyDescription": "Stress echo", "NumberOfStages": 2, "StageName": "Baseline"}, None),
        ({"StudyDescription": "Stress echo", "SeriesDescription": "Pre-Stress"}, None),
        ({"StudyDescription": "Echo, respiratory distress", "NumberOfStages": 1}, None),
        ({"StageName": "10 mcg"}, "stress"),
        ({"StageName": "Baseline 0 mcg"}, None),
        ({"StudyDescription": "Stress echo for exercise intolerance"}, "stress"),
        ({"StudyDescription": "Stress-induced ischaemia"}, "stress"),
        ({"StudyDescription": "Stress cardiomyopathy"}, None),
        ({"StudyDescription": "Takotsubo (stress-induced)"}, None),
        ({"StudyDescription": "Exercise intolerance, dyspnoea on exercise"}, None),
        ({"ContrastBolusAgent": "0", "SeriesDescription": "Contrast: none"}, None),
        ({"ContrastBolusAgent": "Definity 0.5 ml"}, "contrast"),
        ({"ContrastBolusAgent": "Definity"}, "contrast"),
        ({"ContrastBolusAgentSequence": [make_sequence_item(CodeMeaning="Perflutren")]}, "contrast"),
        ({"SeriesDescription": "LVO"}, "contrast"),
        ({"ContrastBolusAgent": "None", "ProtocolName": "TTE w/o contrast"}, None),
        ({"StudyDescription": "TTE with contrast"}, None),
        ({"PatientAge": "017Y"}, "paediatric"),
        ({"PatientBirthDate": "20200101", "StudyDate": "20240101"}, "paediatric"),
        ({"StudyDescription": "Pädiatrische Echokardiographie"}, "paediatric"),
        ({"StudyDescription": "Fetal echo", "PatientAge": "031Y"}, "paediatric"),
        ({"StudyDescription": "Pediatric echo", "PatientAge": "018Y"}, None),
    ],
)
def test_tags_exclude_a_clip_even_if_its_view_is_declared(predict_study, tags, reason):
    study = predict_study(make_clip(plax=1, tags=tags), views="plax")
    assert (study.clips[0].reason, study.severity) == (reason, "abstain" if reason else "normal")


def test_one_clip_with_a_childs_age_makes_its_study_outside_the_domain(predict_study, tmp_path):
    clips = [make_clip("severe", plax=1), make_clip("severe", seed=1, plax=1, tags={"PatientAge": "006Y"})]
    study = predict_study(*clips)
    assert (study.reason, study.probabilities, "18 years" in study.detail) == ("outside_domain", None, True)
    assert [(clip.reason, clip.probabilities) for clip in study.clips] == [("paediatric", None)] * 2
    with Predictor(write_echo_bundle(tmp_path, min_age_years=6), "cpu") as predictor:
        assert predictor.predict(*clips).results[0].severity == "severe"


@pytest.mark.parametrize(
    ("name", "reasons"),
    [
        ("echo_newborn.dcm", ("outside_domain", "paediatric")),
        ("echo_transoesophageal.dcm", ("no_usable_clips", "transoesophageal")),
        ("echo_volume_slices.dcm", ("no_usable_clips", "volume")),
    ],
)
def test_real_clip_of_an_unsupported_patient_or_probe_is_not_graded(predict_study, real_data, name, reasons):
    study = predict_study(real_data / "faults-0.2" / name)
    assert (study.reason, study.clips[0].reason) == reasons


@pytest.mark.parametrize(
    ("ages", "expected"), [([None] * 30, 18), ([2, *range(40, 80)], 18), ([0.1, 3.5, 3.9, *range(5, 40)], 3)]
)
def test_trained_models_minimum_age_follows_its_patients(ages, expected):
    from demur_training.echo.plan import compute_min_age_years

    rows = pd.DataFrame({"patient": range(len(ages)), "header": [ImageHeader(age_years=age) for age in ages]})
    assert compute_min_age_years(EchoSet("ages", (), rows, pd.DataFrame())) == expected


def test_calibration_selects_the_clips_that_the_service_does(bundle, tmp_path):
    """Each study's other clips show the opposite grade, so any of them would make the calibration abstain."""
    rows = ["file,study_id,patient_id,view,label"]
    for index in range(24):
        grade, opposite = np.roll(["normal", "severe"], index)
        tags = {"StudyInstanceUID": f"1.2.{index}"}
        clips = [
            ("", make_clip(grade, index, tags, plax=1)),
            ("", make_clip(opposite, index, tags, psax=1)),
            ("PLAX", make_clip(opposite, index, tags, a4c=1)),
            ("IVC", make_clip(opposite, index, tags, ivc=1)),
        ]
        for number, (view, content) in enumerate(clips):
            (tmp_path / f"{index}-{number}.dcm").write_bytes(content)
            rows.append(f"{index}-{number}.dcm,{index},{index},{view},{grade}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    run_demur_train("calibrate", bundle, tmp_path / "labels.csv", "--out", tmp_path / "site")
    report = json.loads((tmp_path / "site/report.json").read_text())
    assert load_bundle(tmp_path / "site").card.calibration.clip_range == (1, 1)
    assert report["clips"]["other_views_used"] == 0
    assert report["overall"]["balanced_accuracy_forced"]["value"] == 1
    with Predictor(tmp_path / "site", "cpu") as predictor:
        (study,) = predictor.predict(*sorted(tmp_path.glob("1-*.dcm"))).results
    assert (study.severity, [clip.used for clip in study.clips]) == ("severe", [True, False, False, False])
