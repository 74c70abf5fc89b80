"""Tests the PanEcho importer with seeded weights, served together with the shipped chest model."""

import csv
import hashlib
import io
import json
import os
import re
import shutil
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pydicom
import pytest
import torch
from playwright.sync_api import expect, sync_playwright

from demur.bundles.loading import CARD_FILE, load_bundle
from demur.inference.engine import Device
from demur.inference.factory import open_engine
from demur_training.importers import panecho, view_classifier
from tests.browsers import launch_chromium, open_page
from tests.deployment.studies import STENOSIS, get_measurement_groups, make_study_tags, parse_dicom_bytes
from tests.deployment.test_pacs import Pacs
from tests.importers.weights import (
    PANECHO_LOGITS,
    PANECHO_OUTPUTS,
    make_panecho_input,
    make_panecho_weights,
    make_view_weights,
)
from tests.programs import find_program
from tests.samples import (
    convert_video_to_dicom,
    encode_dicom,
    encode_image,
    load_chest_pixels,
    make_cine,
    make_cine_frames,
)
from tests.servers import get_metric_values, run_demur, run_demur_train, run_server

HEAD_BIAS = "AVStenosis_head.1.bias"
LAYER = "encoder.transformer.layers.3.linear1.weight"
LOGIT_OFFSETS = [9.0, 0.0, 0.0]  # added to the head's bias, so the seeded network confidently predicts GRADE
GRADE = "mild_or_moderate"
REAL_VIEW_WEIGHTS = os.environ.get("DEMUR_VIEW_WEIGHTS")
PLAX_FILE = "cardiac-tamponade_plax.mp4"
# What the published classifier gives in PyTorch: the mean over four frames spread over a clip's first 60.
REFERENCE_VIEWS = {
    "cardiac-tamponade_a4c.mp4": ("a4c", 1.00),
    "cardiac-tamponade_ivc.mp4": ("ivc", 0.96),
    PLAX_FILE: ("plax", 1.00),
    "cardiac-tamponade_posterior.mp4": ("indeterminate", 0.62),
    "cardiac-tamponade_psax.mp4": ("psax", 0.97),
    "cardiac-tamponade_subcostal.mp4": ("subcostal", 0.90),
    "rv-dilation_a4c-mcconnell.mp4": ("a4c", 1.00),
    "rv-dilation_psax-d-sign.mp4": ("psax", 0.99),
    "us_cine_mono.dcm": ("plax", 0.98),
    "us_cine_sonosite.dcm": ("a4c", 0.99),
}

needs_real_view_weights = pytest.mark.skipif(
    not REAL_VIEW_WEIGHTS, reason="needs ed_view_orient_fp16.pt: set DEMUR_VIEW_WEIGHTS"
)


@pytest.fixture(scope="module")
def weights():
    return make_panecho_weights()


@contextmanager
def serve_directory(directory):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)) as host:
        threading.Thread(target=host.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{host.server_port}"
        finally:
            host.shutdown()


@contextmanager
def publish_weights(directory, contents):
    """Make each importer module in `contents` download its bytes from a local server of `directory`."""
    with serve_directory(directory) as address, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_HOME", str(directory / "cache"))
        patch.setenv("no_proxy", "127.0.0.1")
        for importer, content in contents.items():
            name = importer.URL.rpartition("/")[2]
            (directory / name).write_bytes(content)
            patch.setattr(importer, "URL", f"{address}/{name}")
            patch.setattr(importer, "SHA256", hashlib.sha256(content).hexdigest())
        yield


@pytest.fixture(scope="module")
def downloaded_bundle(weights, tmp_path_factory):
    """The bundle of the README's import command. Its view classifier is the real one if DEMUR_VIEW_WEIGHTS is set."""
    directory = tmp_path_factory.mktemp("panecho")
    biased = weights | {HEAD_BIAS: weights[HEAD_BIAS] + torch.tensor(LOGIT_OFFSETS)}
    view_content = Path(REAL_VIEW_WEIGHTS).read_bytes() if REAL_VIEW_WEIGHTS else serialize(make_view_weights())
    with publish_weights(
        directory, {panecho: serialize({"weights": biased, "epoch": 3}), view_classifier: view_content}
    ):
        output = run_demur_train("import", "panecho", "--out", directory / "bundle")
        expected = ["MIT", "100%", view_classifier.SHA256, "CC BY-NC-SA 4.0", "100%", panecho.SHA256]
    assert re.search(".*".join(expected), output, re.DOTALL)
    shutil.rmtree(directory / "cache")
    return directory / "bundle"


@pytest.fixture(scope="module")
def bundle(downloaded_bundle, tmp_path_factory):
    """The same bundle without the view classifier."""
    directory = tmp_path_factory.mktemp("panecho-alone")
    shutil.copytree(downloaded_bundle, directory, dirs_exist_ok=True, copy_function=os.link)
    card = load_bundle(directory).card
    (directory / CARD_FILE).unlink()
    (directory / CARD_FILE).write_text(card.replace_fields(auxiliary={}).model_dump_json())
    return directory


@pytest.fixture(scope="module")
def sorting_client(real_data, downloaded_bundle):
    with run_server("--models", "chest", "--models", downloaded_bundle) as client:
        yield client


@pytest.fixture(scope="module")
def client(bundle):
    with run_server("--models", "chest", "--models", bundle) as client:
        yield client


def make_single_window_clip(**tags):
    return make_cine(make_cine_frames(heart_rate=120)[:16], **tags)


def test_logits_match_the_published_implementation(bundle):
    loaded = load_bundle(bundle)
    network = loaded.card.network
    assert network.labels == ["normal", "mild_or_moderate", "severe"]
    assert loaded.card.provenance.licence == "CC BY-NC-SA 4.0"
    with open_engine(loaded.model, network.preparation.input_shape, Device.CPU) as engine:
        for k, logits in PANECHO_LOGITS.items():
            actual = dict(zip(network.labels, engine.run(make_panecho_input(k))["logits"], strict=True))
            expected = {
                name: logit + offset for name, logit, offset in zip(PANECHO_OUTPUTS, logits, LOGIT_OFFSETS, strict=True)
            }
            assert actual == pytest.approx(expected, abs=0.001)


def test_real_clips_and_a_radiograph_are_answered_in_one_request(client, real_data):
    clips = [("file", (path.name, path.read_bytes())) for path in real_data.glob("echo/cardiac-tamponade_p[ls]ax.mp4")]
    answer = client.post(
        "/predict?views=parasternal&group=folder", files=[*clips, ("file", encode_image(load_chest_pixels()))]
    ).json()
    results = {result["kind"]: result for result in answer["results"]}
    exam = results["echo_study"]
    radiograph = results["chest_xray"]
    assert [clip["used"] for clip in exam["clips"]] == [True, True]
    assert (exam["severity"], exam["calibrated"], exam["model"]["name"]) == (GRADE, False, "panecho")
    mean = sum(clip["probabilities"][GRADE] for clip in exam["clips"]) / 2
    assert exam["confidence"] == pytest.approx(mean, abs=1e-6)
    assert all(verdict["probability"] is not None for verdict in radiograph["findings"].values())


def test_grade_appears_in_dicom_sr_csv_and_metrics(client):
    get_decision_counts = partial(get_metric_values, client, "demur_decisions_total", model="panecho", decision=GRADE)
    before = sum(get_decision_counts())
    post = partial(
        client.post,
        "/predict?views=parasternal",
        content=make_single_window_clip(**make_study_tags(SeriesInstanceUID="1.2.3")),
    )
    report = parse_dicom_bytes(post(headers={"accept": "application/dicom"}).content)
    (row,) = csv.DictReader(io.StringIO(post(headers={"accept": "text/csv"}).text))
    assert GRADE in [element.value for element in report.iterall() if element.keyword.endswith("CodeValue")]
    assert (row["finding"], row["decision"]) == ("aortic_stenosis", GRADE)
    assert sum(get_decision_counts()) == before + 2


def test_page_shows_the_grade_and_frames_of_a_cardiac_clip(client):
    upload = {
        "name": "1.dcm",
        "mimeType": "application/dicom",
        "buffer": make_single_window_clip(BodyPartExamined="HEART"),
    }
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=find_program("chromium"), args=["--disable-gpu"]).new_page()
        page.goto(str(client.base_url))
        page.get_by_label("Choose files").set_input_files([upload])
        expect(page.locator(".severity")).to_contain_text("mild or moderate", ignore_case=True, timeout=60_000)
        expect(page.get_by_alt_text("The clip 1.dcm")).to_have_js_property("naturalWidth", 16 * 224)


def test_non_cardiac_clip_is_not_graded(client):
    (exam,) = client.post("/predict", content=make_single_window_clip(BodyPartExamined="LIVER")).json()["results"]
    assert (exam["severity"], exam["reason"]) == ("abstain", "view_unverified")


def serialize(content):
    stream = io.BytesIO()
    torch.save(content, stream)
    return stream.getvalue()


def flip_bit(data):
    return data[:5000] + bytes([data[5000] ^ 1]) + data[5001:]


class ExecutablePickle:
    def __reduce__(self):
        return pytest.fail, ("the weight file's code was run",)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda w: serialize({"weights": {key: w[key] for key in w if key != LAYER}}), f"it has no {LAYER}"),
        (
            lambda w: serialize({"weights": w | {HEAD_BIAS: torch.zeros(4)}}),
            f"{HEAD_BIAS} has the shape (4,), not (3,)",
        ),
        (
            lambda w: serialize({"weights": w | {HEAD_BIAS: torch.full([3], torch.nan)}}),
            f"{HEAD_BIAS} holds values that",
        ),
        (
            lambda w: serialize({"weights": w | {"encoder.transformer.norm.bias": w[HEAD_BIAS]}}),
            "transformer.norm.bias",
        ),
        (lambda w: serialize(w), "under the key 'weights'"),
        (lambda w: serialize([1, 2]), "holds a list"),
        (lambda w: serialize({"weights": w})[:-900], "is truncated"),
        (lambda w: flip_bit(serialize({"weights": torch.ones(9000)})), "does not match its checksum"),
        (lambda w: serialize({"weights": ExecutablePickle()}), "holds more than tensors"),
        (lambda w: b"<!DOCTYPE html>", "is not a PyTorch file"),
        (lambda w: b"", "is not a PyTorch file"),
    ],
)
def test_invalid_weight_file_is_reported_and_writes_no_bundle(weights, make, cause, tmp_path):
    (tmp_path / "f").write_bytes(make({key: torch.zeros(()).expand(weight.shape) for key, weight in weights.items()}))
    assert cause in run_demur_train(
        "import", "panecho", "--weights", tmp_path / "f", "--out", tmp_path / "o", succeeds=False
    )
    assert [path.name for path in tmp_path.iterdir()] == ["f"]


def test_download_verifies_the_checksum_and_is_cached(tmp_path):
    content = serialize({"model": {}})
    hosted_path = tmp_path / "ed_view_orient_fp16.pt"
    run = partial(run_demur_train, "import", "panecho", "--out", tmp_path / "out", succeeds=False)
    with publish_weights(tmp_path, {view_classifier: content}):
        hosted_path.unlink()
        assert re.search("cannot be downloaded: HTTP Error 404.*--view-weights", run(), re.DOTALL)
        hosted_path.write_bytes(content[:-1])
        assert "was truncated or has changed" in run()
        assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
        hosted_path.write_bytes(content)
        assert "its classes are not" in run()  # the file matches the checksum, so the import fails only at its content
        hosted_path.unlink()
        assert "its classes are not" in run()
    assert not (tmp_path / "out").exists()


def post_exam(client, paths, query=""):
    files = [("file", (path.name, path.read_bytes())) for path in paths]
    (study,) = client.post(f"/predict?group=folder{query}", files=files).json()["results"]
    return study


def list_used_files(study):
    return [Path(clip["file"]).name for clip in study["clips"] if clip["used"]]


@needs_real_view_weights
def test_unsorted_exam_has_the_reference_views_and_is_graded_from_plax(sorting_client, downloaded_bundle, real_data):
    provenance = load_bundle(downloaded_bundle).card.auxiliary["views"].provenance
    assert list(provenance.sources.values()) == [view_classifier.SHA256]
    study = post_exam(sorting_client, sorted(real_data.glob("echo/*.mp4")))
    assert (study["severity"], list_used_files(study)) == (GRADE, [PLAX_FILE])
    actual = {clip["file"]: (clip["view"], clip["view_probability"]) for clip in study["clips"]}
    for name in ("us_cine_mono.dcm", "us_cine_sonosite.dcm"):
        dataset = pydicom.dcmread(real_data / "dicom" / name)
        for keyword in ("StudyDescription", "SeriesDescription", "ProtocolName", "StageName", "NumberOfStages"):
            dataset.pop(keyword, None)  # a stress clip is excluded before its view is classified
        (clip,) = sorting_client.post("/predict", content=encode_dicom(dataset)).json()["results"][0]["clips"]
        actual[name] = (clip["view"], clip["view_probability"])
    assert actual == {
        name: (view, pytest.approx(probability, abs=0.03)) for name, (view, probability) in REFERENCE_VIEWS.items()
    }


@needs_real_view_weights
def test_other_views_that_are_declared_parasternal_are_excluded(sorting_client, real_data):
    paths = [
        real_data / "echo" / name
        for name, (view, _) in REFERENCE_VIEWS.items()
        if view in ("a4c", "ivc", "subcostal") and name.endswith("mp4")
    ]
    study = post_exam(sorting_client, paths, "&views=parasternal")
    assert [clip["reason"] for clip in study["clips"]] == ["other_view"] * 4
    assert study["detail"].endswith("Views found: 2 a4c, 1 ivc, 1 subcostal.")


@needs_real_view_weights
def test_cli_grades_an_unsorted_directory(downloaded_bundle, real_data):
    process = run_demur("predict", real_data / "echo", "--models", downloaded_bundle, "--group", "folder", "--json")
    (study,) = json.loads(process.stdout)["results"]
    assert (study["severity"], list_used_files(study)) == (GRADE, [PLAX_FILE])


@needs_real_view_weights
def test_page_grades_an_unsorted_exam(sorting_client, real_data):
    with launch_chromium() as browser, open_page(browser, str(sorting_client.base_url)) as page:
        page.locator("select[name=group]").select_option("folder", force=True)
        page.get_by_label("Choose files").set_input_files(sorted(real_data.glob("echo/*.mp4")))
        timeout_ms = 1000 * sorting_client.timeout.read  # as for the same exam over HTTP
        expect(page.locator(".severity")).to_contain_text("mild or moderate", ignore_case=True, timeout=timeout_ms)
        expect(page.locator(".clips li:not(.unused)")).to_contain_text([PLAX_FILE])
        expect(page.locator(".clips li.unused")).to_have_count(7)


@needs_real_view_weights
def test_orthanc_reports_an_unsorted_exam_from_its_plax_clip(sorting_client, real_data, tmp_path):
    tags = make_study_tags(SeriesInstanceUID="1.2.3")
    clips = {path.name: convert_video_to_dicom(path, **tags) for path in real_data.glob("echo/*.mp4")}
    pacs = Pacs(tmp_path)
    with pacs.running(f"{sorting_client.base_url}/predict"):
        assert pacs.stow(*clips.values()).status_code == 200
        pacs.wait_for("reported")
        (report,) = pacs.find_instances(tags["StudyInstanceUID"], "SR")
    verdict, *excluded = get_measurement_groups(report)
    assert (verdict[STENOSIS], verdict["images"]) == (GRADE, [parse_dicom_bytes(clips[PLAX_FILE]).SOPInstanceUID])
    assert sum(len(group["images"]) for group in excluded) == 7
