import csv
import io
import os
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.deployment.page_actions import choose_files, expand_studies, open_option
from tests.deployment.studies import make_study_radiograph, make_study_tags
from tests.programs import wait_until
from tests.samples import (
    FINDINGS,
    encode_image,
    encode_video,
    load_chest_pixels,
    make_cine,
    make_cine_frames,
    make_dicom,
    make_simulated_clip,
    make_zip,
)
from tests.servers import build_environment, run_server

ABSTAIN_TEXT = "Needs a human reader"
NUMERIC_COLUMNS = ("probability", "uncertainty", "cardiothoracic_ratio")


def test_radiograph_shows_its_impression_verdicts_and_probabilities(page, server):
    image = encode_image(load_chest_pixels())
    (result,) = server.post("/predict?tau=0.9", content=image).json()["results"]
    open_option(page, "Uncertainty limit").fill("0.9")
    choose_files(page, {"pa.png": image})

    expect(page.locator(".impression")).to_contain_text(result["impression"])
    expect(page.locator(".priority")).to_contain_class(result["priority"])
    expect(page.locator("tbody")).to_have_count(
        1 + sum(len(result[key]) for key in ("findings", "flags", "not_excluded"))
    )
    expected_text = {"abnormal": "Abnormal", "normal": "Normal", "abstain": ABSTAIN_TEXT}[result["triage"]["decision"]]
    assert page.locator("tbody .badge").first.inner_text().endswith(expected_text)
    for name, verdict in result["findings"].items():
        row = page.locator("tbody", has=page.get_by_role("rowheader", name=name.replace("_", " ")))
        expected_text = {"positive": "Positive", "negative": "Negative", "abstain": ABSTAIN_TEXT}[verdict["decision"]]
        assert row.locator(".badge").inner_text().endswith(expected_text)
        values = [float(text.lstrip("<>")) for text in row.locator(".figure").all_inner_texts()]
        assert values == pytest.approx([verdict["probability"], verdict["uncertainty"]], abs=0.0101)
        marks = [float(mark.get_attribute("style")[6:-2]) / 100 for mark in row.locator(".mark").all()]
        thresholds = [verdict["negative_below"], verdict["positive_from"], 0.9]
        assert marks == pytest.approx([threshold for threshold in thresholds if 0 < threshold < 1], abs=1e-4)


@pytest.mark.parametrize(
    ("pixels", "reason", "has_values"),
    [
        (load_chest_pixels, "Too little evidence", True),
        (
            lambda: np.random.default_rng(0).integers(0, 256, (300, 300), dtype=np.uint8),
            "Not an image that this model",
            False,
        ),
    ],
)
def test_abstention_asks_for_a_human_reader_and_never_reads_as_negative(page, pixels, reason, has_values):
    open_option(page, "Uncertainty limit").fill("0")
    choose_files(page, {"pa.png": encode_image(pixels())})

    expect(page.get_by_role("status")).to_contain_text("1 needs a reader.")
    expect(page.locator(".impression")).to_contain_text("needs a reader")
    expect(page.locator(".why").last).to_contain_text(reason)
    text = page.locator("table").inner_text()
    assert (text.count(ABSTAIN_TEXT) >= len(FINDINGS), page.locator(".figure").count() > 0) == (True, has_values)
    assert not any(word in text for word in ("Negative", "Normal"))


def test_flagged_and_normal_radiographs_are_distinguished(page, flagging_server):
    page.goto(str(flagging_server.base_url))
    open_option(page, "Uncertainty limit").fill("1")
    choose_files(
        page, {f"{view}.dcm": make_study_radiograph(make_study_tags(), ViewPosition=view) for view in ("PA", "AP")}
    )

    expect(page.locator(".line th")).to_have_text(["AP.dcm", "PA.dcm"])
    expect(page.locator(".line .badge")).to_contain_text(["Found", "Normal"])
    expand_studies(page, 2)
    flagged, normal = page.locator(".result").all()
    expect(flagged.locator("tbody:has-text('Not excluded') th")).to_have_text(["Pneumothorax"])
    expect(normal.locator("tbody:has-text('Not excluded') th")).to_have_text(["Mass", "Pneumothorax"])
    expect(page.locator(".result .priority")).to_have_text(["High priority", "Routine"])
    expect(page.get_by_role("rowheader", name="Mass flag")).to_have_count(1)
    page.get_by_label("Filter by finding").select_option(label="Mass: not excluded (1)")
    expect(page.locator(".line:visible th")).to_have_text(["PA.dcm"])
    page.get_by_role("button", name="Something found (1)").click()
    expect(page.get_by_text("No study passes both filters.")).to_be_visible()
    page.get_by_label("Filter by finding").select_option(label="Mass: positive (1)")
    expect(page.locator(".line:visible th")).to_have_text(["AP.dcm"])


def test_table_row_shows_why_a_file_has_no_verdict(page):
    noise = np.random.default_rng(0).integers(0, 256, (300, 300), dtype=np.uint8)
    pixels = load_chest_pixels()
    choose_files(
        page,
        {"noise.png": encode_image(noise), "pa.png": encode_image(pixels), "ct.dcm": make_dicom(pixels, Modality="CT")},
    )

    expect(page.locator(".line", has_text="noise.png")).to_contain_text("Not an image that this model can judge.")
    expect(page.locator(".line", has_text="ct.dcm").locator("td")).to_contain_text(re.compile("Not read.*CT"))


def test_zipped_echo_study_shows_its_grade_and_clip_usage(page, server):
    clips = {
        "1.dcm": make_simulated_clip(seed=1),
        "2.dcm": make_simulated_clip("PSAX", seed=2),
        "3.dcm": make_simulated_clip(NumberOfFrames=1),
    }
    archive = make_zip(clips | {"real.dcm": make_cine(make_cine_frames()), "notes.txt": b"hello"})
    graded, _ = server.post("/predict?views=parasternal", content=archive).json()["results"]
    open_option(page, "The echo clips show").select_option("parasternal")
    choose_files(page, {"echo.zip": archive})

    expand_studies(page, 2)
    real, study = (page.locator(".result", has_text=name) for name in ("real.dcm", "1.dcm"))
    expect(study.locator(".grade")).to_contain_text(
        ABSTAIN_TEXT if graded["reason"] else graded["severity"].capitalize()
    )
    expect(study.locator(".clips strong")).to_have_text(["Used", "Used", "Left out. A still image"])
    expect(study.locator(".clips li:not(.unused) .view")).to_have_text(["Parasternal, declared"] * 2)
    fused = [float(text.lstrip("<>")) for text in study.locator("td:nth-of-type(1) .figure").all_inner_texts()]
    assert fused == pytest.approx(list(graded["probabilities"].values()), abs=0.0101)
    expect(real.locator(".grade")).to_contain_text(f"{ABSTAIN_TEXT}No model for real patients")
    expect(real.locator(".why")).to_contain_text(re.compile(r"ask whoever runs.* train extra.* \d+ MB"))
    expect(page.locator(".line.unread")).to_contain_text("echo.zip/notes.txt")
    study.get_by_label("Play the clips").check()
    expect(study.locator("img").first).not_to_have_css("object-position", "0px 0px")


def test_dropped_directory_keeps_relative_paths(page, tmp_path):
    for name in ("one/a.mp4", "one/b.mp4", "two/a.mp4"):
        (tmp_path / "videos" / name).parent.mkdir(parents=True, exist_ok=True)
        encode_video(make_cine_frames(heart_rate=90 if "b" in name else 75), tmp_path / "videos" / name)
    session = page.context.new_cdp_session(page)
    data = {"files": [str(tmp_path / "videos")], "items": []}

    for kind in ("dragEnter", "dragOver", "drop"):
        session.send(
            "Input.dispatchDragEvent", {"type": kind, "x": 200, "y": 120, "data": data | {"dragOperationsMask": 1}}
        )

    expect(page.locator(".line")).to_have_count(3)
    page.get_by_role("button", name="Grade each folder as one exam").click()
    expand_studies(page, 2)
    actual = sorted(sorted(clips.locator(".file").all_inner_texts()) for clips in page.locator(".clips").all())
    assert actual == [["videos/one/a.mp4", "videos/one/b.mp4"], ["videos/two/a.mp4"]]


def test_error_replaces_previous_verdicts_and_escapes_names_and_tags(page):
    choose_files(page, {"<i>pa.png": encode_image(load_chest_pixels())})
    expect(page.get_by_role("heading", name="<i>pa.png")).to_be_visible()

    choose_files(page, {"<i>a.txt": b"hello", "knee.dcm": make_dicom(load_chest_pixels(), BodyPartExamined="<I>KNEE")})

    expect(page.get_by_role("alert")).to_contain_text("<i>a.txt: The file is not DICOM")
    expect(page.get_by_role("alert")).to_contain_text("The body part is <I>KNEE.")
    assert page.locator("i, .badge").count() == 0


def test_new_selection_cancels_the_pending_request(page):
    page.route("**/predict?*", lambda route: None, times=1)
    with page.expect_request("**/predict?*"):
        choose_files(page, {"first.png": encode_image(load_chest_pixels())})
    with page.expect_event("requestfailed"):
        choose_files(page, {"second.png": encode_image(load_chest_pixels())})
    expect(page.locator("#results h2")).to_have_text(["second.png"])


def test_cancel_aborts_the_request_and_the_files_can_be_read_again(page):
    page.route("**/predict?*", lambda route: None, times=1)
    with page.expect_request("**/predict?*"):
        choose_files(page, {"pa.png": encode_image(load_chest_pixels())})
    with page.expect_event("requestfailed"):
        page.get_by_role("button", name="Cancel").click()

    expect(page.get_by_role("status")).to_have_text("Cancelled. There is no result.")
    expect(page.locator("#results")).to_be_empty()
    page.keyboard.press("Enter")
    expect(page.locator("#results h2")).to_have_text(["pa.png"])


def test_leaving_asks_first_until_the_results_are_downloaded(page):
    dialog_types = []
    page.on("dialog", lambda dialog: (dialog_types.append(dialog.type), dialog.dismiss()))
    choose_files(page, {"1.dcm": make_simulated_clip()})
    page.locator(".grade").click()

    with page.expect_event("dialog"):
        page.evaluate("location.reload()")
    with page.expect_download():
        page.get_by_role("button", name="Download CSV").click()
    page.reload()

    expect(page.locator("#results")).to_be_empty()
    assert dialog_types == ["beforeunload"]


def test_batch_shows_progress_and_a_sortable_filterable_downloadable_table(page, server):
    files = {
        f"{number}.dcm": make_study_radiograph(make_study_tags(AccessionNumber=f"A{number}")) for number in (9, 10, 2)
    }
    files |= {"=well.dcm": make_simulated_clip(seed=1), "ill.dcm": make_simulated_clip("PLAX", 2.2, "ill", seed=11)}
    files |= {
        "cut-1.dcm": make_simulated_clip(patient="cut"),
        "cut-2.dcm": make_simulated_clip(patient="cut", seed=1)[:-500],
    }
    form = [("file", file) for file in files.items()]
    pending_routes = []
    expected = server.post("/predict", files=form, headers={"accept": "text/csv"}).text
    page.route("**/predict?*", lambda route: pending_routes.append(route))
    page.route("**/progress/*", lambda route: route.fulfill(json={"files_decoded": 3}))
    choose_files(page, files)

    expect(page.get_by_role("status")).to_have_text("Reading\u2026 3 of 7 files")
    expect(page.get_by_role("progressbar")).to_be_visible()
    (request,) = pending_routes
    request.continue_()
    expect(page.get_by_role("status")).to_contain_text("6 results")
    expect(page.get_by_role("progressbar")).to_be_hidden()
    names = page.locator(".line:visible th")
    order = names.all_inner_texts()
    assert order.index("ill.dcm") < order.index("cut-1.dcm") < order.index("=well.dcm") < order.index("cut-2.dcm") == 6
    for numbers in ((2, 9, 10), (10, 9, 2)):
        page.get_by_role("button", name="Accession").click()
        assert names.all_inner_texts()[:3] == [f"{number}.dcm" for number in numbers]
    page.get_by_role("button", name="Incomplete (1)").click()
    expect(names).to_have_text(["cut-1.dcm"])
    page.get_by_role("button", name="cut-1.dcm").click()
    expect(page.locator(".warning")).to_contain_text("Incomplete study.")
    expect(page.locator(".grade .why")).to_contain_text("Part of the study could not be read.")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.locator(".studies > .scrolls").evaluate("table => table.scrollWidth <= table.clientWidth")

    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    assert parse_csv(download.value.path().read_text("utf-8-sig")) == parse_csv(expected)


def parse_csv(text):
    """Parse CSV rows with numeric probabilities. Python and JavaScript format small numbers differently."""
    rows = list(csv.DictReader(io.StringIO(text)))
    return [row | {name: row[name] and float(row[name]) for name in NUMERIC_COLUMNS} for row in rows]


def test_progress_counts_decoded_files_during_a_request(server):
    def generate_body():
        for seed in range(3):
            yield (
                b'--part\r\nContent-Disposition: form-data; name="file"\r\n\r\n'
                + make_simulated_clip(seed=seed)
                + b"\r\n"
            )
        wait_until(lambda: server.get("/progress/mine").json() == {"files_decoded": 2})
        assert server.get("/progress/other").json() == {"files_decoded": 0}
        yield b"--part--\r\n"

    headers = {"content-type": "multipart/form-data; boundary=part", "demur-progress": "mine"}
    assert server.post("/predict", content=generate_body(), headers=headers).status_code == 200


def test_imported_model_shows_its_grades_and_a_calibration_warning(page, server):
    answer = server.post("/predict", content=make_simulated_clip()).json()
    grades = {"none": 0.1, "mild_moderate": 0.85, "severe": 0.05}
    changes = {"severity": "mild_moderate", "reason": None, "probabilities": grades, "worst_case": grades}
    answer["results"][0] |= changes | {"calibrated": False, "confidence": 0.85}
    answer["results"][0]["clips"][0] |= {"probabilities": grades, "view": "plax", "view_probability": 0.97}
    page.route("**/predict?*", lambda route: route.fulfill(json=answer))
    choose_files(page, {"1.dcm": b"1"})

    expect(page.locator(".grade")).to_contain_text("Mild moderateConfidence 0.85")
    expect(page.locator("thead th").last).to_have_text("Mean of the abnormal clips")
    expect(page.locator(".clips .view")).to_have_text("PLAX, probability 0.97")
    expect(page.locator("tbody th")).to_have_text(["None", "Mild moderate", "Severe"])
    expect(page.locator(".warning")).to_contain_text("Not calibrated.")


def test_page_prompts_for_a_key_only_if_required_and_reports_a_stopped_service(page):
    expect(page.get_by_text("The service keeps nothing.")).to_be_visible()
    expect(page.get_by_label("Key")).to_have_count(0)
    key = os.urandom(16).hex()
    with run_server("--models", "echo", env=build_environment(api_keys=key)) as keyed_server:
        page.goto(str(keyed_server.base_url))
        expect(page.get_by_label("Key")).to_be_focused()
        expect(page.get_by_text("Choose files")).to_be_hidden()
        page.keyboard.type("wrong \u20ac\n")
        expect(page.get_by_role("alert")).to_have_text("That key is wrong. Check it, and try again.")
        page.keyboard.type(f" {key}\n")
        expect(page.get_by_label("Key")).to_have_count(0)
        page.reload()
        choose_files(page, {"1.dcm": make_simulated_clip()})
        expect(page.locator(".grade")).to_be_visible()
    page.get_by_role("button", name="Read again").click()
    expect(page.get_by_role("alert")).to_contain_text("Demur did not answer")
    assert page.locator(".grade").count() == 0
