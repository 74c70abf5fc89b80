"""The worklist page in a real browser: its lists, its editor, its rates and its sheets."""

import codecs
import csv

import pytest
from playwright.sync_api import expect

from tests.browsers import open_page
from tests.records.toy import ABSTAIN, NEGATIVE, POSITIVE, list_records, make_toy_radiograph, post_files, write_toy
from tests.records.worklist_page import VIEWPORTS, WorklistPage, get_labels, open_worklist
from tests.samples import make_simulated_clip, make_workbook
from tests.servers import build_environment, run_server

MARKUP = "<img src=x>"
NORMAL = {"edema": 0, "pleural_effusion": 0, "triage": 0}
parametrize_viewports = pytest.mark.parametrize("viewport", VIEWPORTS)


@pytest.fixture(scope="module")
def rule_in_service(tmp_path_factory):
    """A service where effusion is urgent and rule-in-only, like pneumothorax. A1 is flagged, and A2 has edema."""
    directory = tmp_path_factory.mktemp("rule_in")
    bundle = write_toy(directory / "bundle", rule_in_only="pleural_effusion")
    environment = build_environment(api_keys="reader", urgent_findings="pleural_effusion")
    with run_server("--models", bundle, "--records", directory / "records.db", env=environment) as client:
        client.headers["X-API-Key"] = "reader"
        for number, logits in enumerate([(NEGATIVE, POSITIVE), (POSITIVE, NEGATIVE), (ABSTAIN, NEGATIVE)], 1):
            post_files(client, make_toy_radiograph(number, *logits))
        yield client


def test_a_reader_reports_by_keyboard_sees_what_was_wrong_and_corrects_it(browser, service):
    post_files(
        service,
        make_toy_radiograph(1, ABSTAIN, AccessionNumber=MARKUP),
        make_toy_radiograph(2, POSITIVE),
        make_toy_radiograph(3, AccessionNumber="A2", PatientID="P2", StudyInstanceUID="1.2.3.2"),
    )
    with open_page(browser, str(service.base_url)) as page:
        worklist = WorklistPage(page)
        worklist.enter_key("reader")
        page.get_by_role("link", name="Worklist").click()
        expect(worklist.names).to_have_text(["A2", MARKUP])
        expect(worklist.get_row("A2")).to_contain_text("Found edema")
        assert page.locator("main img").count() == 0

        worklist.send_keys("j", "k", "Enter", "Enter")  # nothing is filled in for the reader
        expect(page.get_by_role("alert")).to_contain_text("Nothing new")
        worklist.send_keys("n", "?", "y", "Enter")
        worklist.expect_saved("A2")
        assert get_labels(service, "A2") == {"edema": 0, "pleural_effusion": -1, "triage": 1}
        expect(worklist.names).to_have_text([MARKUP])
        worklist.send_keys("Enter", "y", "r", "Enter")
        expect(page.get_by_text("No study awaits a reader")).to_be_visible()
        assert get_labels(service, MARKUP) == {"edema": 1, "pleural_effusion": 0, "triage": 1}

        worklist.click_button("Wrong answers")
        expect(worklist.get_row("A2")).to_contain_text("Edema: said positive, was negative")
        expect(worklist.names).to_have_text(["A2"])  # an abstention is never wrong
        worklist.send_keys("Enter")
        expect(page.locator(".history")).to_contain_text("Edema: absent; Pleural effusion: unsure")
        worklist.send_keys("y", "-", "Enter")
        worklist.expect_saved("A2")
        last_change = list_records(service, accession="A2")[0]["history"][-1]
        assert last_change["labels"] == {"edema": 1, "pleural_effusion": None}


def test_an_echo_study_is_graded_by_keyboard(browser, service):
    (echo,) = post_files(service, make_simulated_clip(patient="one"), views="plax")
    with open_worklist(browser, service, "phone") as worklist:
        expect(worklist.names).to_have_count(1)
        worklist.send_keys("Enter", "3")
        worklist.assert_fits_width()
        worklist.send_keys("Enter")
        expect(worklist.names).to_have_count(0)
    assert list_records(service, study_uid=echo["study_uid"])[0]["labels"] == {"aortic_stenosis": "significant"}


def test_the_list_is_paged_and_searched_and_a_limited_key_does_not_open_it(browser, service):
    post_files(service, *(make_toy_radiograph(number, POSITIVE) for number in range(1, 56)))
    with open_worklist(browser, service, key="scanner") as worklist:
        expect(worklist.page.get_by_role("alert")).to_contain_text("limited to /predict")
        worklist.click_button("Use another key")
        worklist.enter_key("reader")
        expect(worklist.names).to_have_count(50)
        expect(worklist.page.locator("#counts")).to_contain_text("55 waiting (0 urgent, 55 high")
        worklist.click_button("Show more")
        expect(worklist.names).to_have_count(55)
        worklist.submit_search("a5")
        expect(worklist.names).to_have_text(["A55", "A54", "A53", "A52", "A51", "A50", "A5"])
        worklist.submit_search("3.17")
        expect(worklist.names).to_have_text(["A17"])


@parametrize_viewports
def test_a_partly_read_study_stays_listed_and_blinded_until_it_is_finished(browser, service, viewport):
    post_files(service, make_toy_radiograph(1, POSITIVE))
    with open_worklist(browser, service, viewport) as worklist:
        row = worklist.get_row("A1")
        worklist.page.get_by_label("Hide Demur's answers").check()
        worklist.save_labels("A1", {"Edema": "Absent"})
        expect(row).to_contain_text("Partly read: 2 to go")
        worklist.enter_labels("A1", {})
        assert [text for text in ("45-49, F, PA", "ositive", "High") if text in row.inner_text()] == ["45-49, F, PA"]
        worklist.click_button("Wrong answers")
        expect(worklist.page.get_by_text("Partly read studies are hidden")).to_be_visible()
        expect(worklist.names).to_have_count(0)

        worklist.click_button("Awaiting a reader")
        worklist.save_labels("A1", {"Pleural effusion": "Present", "The whole study": "Abnormal"})
        worklist.click_button("Reported")
        expect(row.get_by_text("Edema: said positive, was negative")).to_be_visible()
        expect(row).to_contain_text("Pleural effusion: present")


@parametrize_viewports
def test_one_tap_saves_a_normal_study_and_normal_beside_a_finding_is_queried(browser, service, viewport):
    post_files(service, make_toy_radiograph(1), make_toy_radiograph(2))
    with open_worklist(browser, service, viewport) as worklist:
        worklist.enter_labels("A1", {})
        worklist.assert_fits_width()
        worklist.click_button("Normal study: save")
        worklist.expect_saved("A1")
        assert get_labels(service, "A1") == NORMAL

        worklist.enter_labels("A2", {"Edema": "Present"})
        worklist.click_button("Normal study: save")
        expect(worklist.get_row("A2").get_by_role("alert")).to_contain_text("marked present: edema")
        assert get_labels(service, "A2") == {}
        worklist.click_button("Save as abnormal")
        worklist.expect_saved("A2")
        assert get_labels(service, "A2") == {"edema": 1, "pleural_effusion": 0, "triage": 1}


@parametrize_viewports
def test_urgent_studies_come_first_and_an_unflagged_true_case_is_shown(browser, rule_in_service, viewport):
    service = rule_in_service
    labels = [{"accession": f"A{number}", "labels": {"edema": 1, "pleural_effusion": 1}} for number in (1, 2, 3)]
    service.post("/outcomes", json=labels).raise_for_status()
    with open_worklist(browser, service, viewport) as worklist:
        expect(worklist.names).to_have_text(["A1", "A2", "A3"])
        expect(worklist.page.locator(".tier")).to_have_text(["Urgent", "High", "Abstained"])
        expect(worklist.page.locator("#counts")).to_contain_text("3 waiting (1 urgent, 1 high, 3 partly read)")
        worklist.click_button("Wrong answers")
        expect(worklist.get_row("A3")).to_contain_text("Pleural effusion: present, but not flagged")

        worklist.click_button("Error rates")
        sensitivity = worklist.page.get_by_role("row", name="Pleural effusion").locator("[data-label=Sensitivity]")
        for text in ("33.3%", "Few cases", "1 of 3 true cases", "2 not flagged"):
            expect(sensitivity).to_contain_text(text)
        (entry,) = (entry for entry in service.get("/rates").json()["rates"] if entry["finding"] == "edema")
        low, high = entry["estimates"]["false_negative_rate"]["interval"]
        edema_row = worklist.page.get_by_role("row", name="Edema")
        expect(edema_row.locator("[data-label='False-negative rate']")).to_contain_text(f"{low:.1%} to {high:.1%}")
        expect(edema_row.locator("[data-label=Promise]")).to_contain_text("Not known yet")


def test_a_rate_is_not_known_while_a_tier_has_too_few_outcomes(browser, service):
    post_files(service, make_toy_radiograph(1, POSITIVE), make_toy_radiograph(2), make_toy_radiograph(3))
    service.post("/outcomes", json=[{"accession": "A1", "labels": {"edema": 1}}]).raise_for_status()
    with open_worklist(browser, service) as worklist:
        worklist.click_button("Error rates")
        row = worklist.page.get_by_role("row", name="Edema")
        expect(row.locator("[data-label='False-negative rate']")).to_contain_text("Not known")
        expect(row).to_contain_text("Read more of the negative studies.")


def test_an_unknown_rate_names_the_decision_with_too_few_outcomes(browser, service):
    post_files(service, *(make_toy_radiograph(number) for number in (1, 2, 3)))
    outcomes = [{"accession": f"A{number}", "labels": NORMAL} for number in (1, 2, 3)]
    service.post("/outcomes", json=outcomes[:2]).raise_for_status()
    with open_worklist(browser, service) as worklist:
        worklist.submit_search("A1")
        worklist.click_button("Error rates")
        expect(worklist.page.get_by_role("searchbox")).to_have_value("")
        row = worklist.page.get_by_role("row", name="Edema")
        expect(row).to_contain_text("Too few negative answers are labelled.")
        service.post("/outcomes", json=outcomes[2:]).raise_for_status()
        worklist.request_refresh()
        expect(row).not_to_contain_text("Too few")


def test_normal_with_a_present_finding_is_reported_after_merged_readings_and_sheets(browser, service):
    post_files(service, *(make_toy_radiograph(number) for number in (1, 2, 3)))
    with open_worklist(browser, service, "phone") as worklist:
        worklist.enter_labels("A1", {"The whole study": "Normal"})
        outcomes = [{"accession": "A1", "labels": {"edema": 1}}, {"accession": "A2", "labels": NORMAL}]
        assert service.post("/outcomes", json=outcomes).json()["normal_with_findings"] == []
        worklist.click_button("Save", "A1")
        expect(worklist.status).to_have_text("Saved A1. It is stored as normal, with edema present.")

        worklist.upload_sheet(b"Accession,Edema,Normal\nA3,,Yes\n")
        expect(worklist.page.get_by_role("alert")).to_contain_text("column 'edema': the cell is empty")
        worklist.upload_sheet(b"Accession,Edema,Normal\nA1,No,Yes\nA2,Yes,n/a\nA3,Yes,Yes\n")
        items = worklist.page.get_by_role("listitem")
        expect(items).to_have_text(["Row 2: A1, edema", "Row 4: A3, edema"])
        worklist.click_button("Select all from the sheet")
        worklist.click_button("Save choices")
        expect(items).to_have_text(["Row 4: A3, edema", "Row 3: A2, edema"])


@parametrize_viewports
def test_a_sheet_is_uploaded_with_its_unmatched_rows_named(browser, service, viewport):
    post_files(service, make_toy_radiograph(1), make_toy_radiograph(2))
    header = ["Accession", "Edema", "Normal", "Comment"]
    sheet = make_workbook([header, ["A1", "Left", "No"]], [header, ["A2", None, "Ja"], [MARKUP + viewport, 0, 1]])
    with open_worklist(browser, service, viewport) as worklist:
        worklist.upload_sheet(sheet)
        expect(worklist.page.get_by_role("alert")).to_contain_text("row 2 of worksheet 'Sheet2', column 'edema'")
        worklist.page.get_by_label("An empty cell is").select_option("absent")
        worklist.click_button("Upload")
        expect(worklist.page.get_by_role("listitem")).to_have_text([f"Sheet2, row 3: {MARKUP}{viewport}"])
        expect(worklist.page.get_by_text("Columns that were not read: comment.")).to_be_visible()
        expect(worklist.banner).to_be_hidden()
    assert get_labels(service, "A1") == {"edema": 1, "triage": 1}
    assert get_labels(service, "A2") == {"edema": 0, "triage": 0}


def test_the_download_holds_more_than_one_page_of_records(browser, service):
    post_files(service, *(make_toy_radiograph(number) for number in range(1, 53)))
    with open_worklist(browser, service) as worklist:
        with worklist.page.expect_download() as download:
            worklist.click_button("Download all")
        assert download.value.path().read_bytes().startswith(codecs.BOM_UTF8)
        rows = csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines())
        assert {row["accession"] for row in rows} >= {f"A{number}" for number in range(1, 53)}


@parametrize_viewports
def test_patients_with_one_accession_number_get_separate_rows_and_an_outcome_is_resolved(browser, service, viewport):
    service.post("/outcomes", json=[{"accession": "ANON", "labels": {"pleural_effusion": 1}}]).raise_for_status()
    post_files(service, *(make_toy_radiograph(number, POSITIVE, AccessionNumber="ANON") for number in (1, 2, 3)))
    with open_worklist(browser, service, viewport) as worklist:
        expect(worklist.names).to_have_text(["ANON"] * 3)
        worklist.send_keys("Enter", "y", "Enter")
        worklist.expect_saved("ANON")
        worklist.click_button("Unresolved outcomes")
        worklist.page.get_by_role("listitem").filter(has_text="1.2.3.1").get_by_role("button", name="Assign").click()
        expect(worklist.page.get_by_text("No outcome is unresolved.")).to_be_visible()
    labels = {record["study_uid"]: record["labels"] for record in list_records(service)}
    assert labels == {"1.2.3.1": {"pleural_effusion": 1}, "1.2.3.2": {}, "1.2.3.3": {"edema": 1}}


def test_without_records_the_pages_say_that_nothing_is_kept(browser, server):
    with open_page(browser, str(server.base_url)) as page:
        expect(page.get_by_text("The service keeps nothing.")).to_be_visible()
        expect(page.get_by_text("Worklist")).to_be_hidden()
        page.goto(f"{server.base_url}/page/worklist.html")
        expect(page.get_by_role("alert")).to_contain_text("keeps no records")
