"""In a real browser, no entry and no stored label is lost without a question."""

import pytest
from playwright.sync_api import expect

from tests.records.toy import POSITIVE, list_records, make_toy_radiograph, post_files
from tests.records.worklist_page import VIEWPORTS, get_labels, open_worklist


@pytest.fixture(autouse=True)
def _post_studies(service):
    post_files(service, make_toy_radiograph(1, POSITIVE), make_toy_radiograph(2, POSITIVE))


@pytest.fixture(params=VIEWPORTS)
def worklist(request, browser, service):
    with open_worklist(browser, service, request.param) as opened:
        expect(opened.names).to_have_text(["A2", "A1"])
        yield opened


def choose_reading(worklist, title, reading):
    worklist.page.locator(".question").get_by_role("radiogroup", name=title).get_by_label(reading).check()


def post_labels(service, accession, **labels):
    service.post("/outcomes", json=[{"accession": accession, "labels": labels}]).raise_for_status()


def test_two_browsers_and_a_sheet_edit_one_study(browser, service, worklist):
    worklist.enter_labels("A1", {"Edema": "Absent", "Pleural effusion": "Absent", "The whole study": "Abnormal"})
    with open_worklist(browser, service) as other_worklist:
        other_worklist.save_labels("A1", {"Edema": "Present", "Pleural effusion": "Present"})
    worklist.request_refresh()  # a refresh must not adopt the other reader's version
    expect(worklist.page.get_by_text("Someone else has saved this study")).to_be_visible()
    worklist.click_button("Save")
    choose_reading(worklist, "Edema", "Mine: Absent")
    worklist.click_button("Save choices")  # one choice is missing
    worklist.assert_fits_width()
    assert get_labels(service, "A1") == {"edema": 1, "pleural_effusion": 1}
    choose_reading(worklist, "Pleural effusion", "Stored: Present")
    worklist.click_button("Save choices")
    worklist.expect_saved("A1")
    assert get_labels(service, "A1") == {"edema": 0, "pleural_effusion": 1, "triage": 1}

    worklist.upload_sheet(b"Accession,Edema,Effusion\nA1,yes,?\nA2,no,no\n")
    expect(worklist.banner).to_contain_text("2 conflicts")
    assert get_labels(service, "A1") == {"edema": 0, "pleural_effusion": 1, "triage": 1}
    assert get_labels(service, "A2") == {"edema": 0, "pleural_effusion": 0}
    choose_reading(worklist, "Row 2: A1, edema", "Stored: Absent")
    choose_reading(worklist, "Row 2: A1, pleural effusion", "From the sheet: Unsure")
    worklist.click_button("Reported")
    worklist.click_button("Show sheet")
    worklist.assert_fits_width()
    post_labels(service, "A1", pleural_effusion=0)  # a fourth edit, while the question is open
    worklist.click_button("Save choices")
    expect(worklist.page.get_by_label("Stored: Absent")).to_have_count(1)
    expect(worklist.page.get_by_text("Choose again")).to_be_visible()
    choose_reading(worklist, "Row 2: A1, pleural effusion", "From the sheet: Unsure")
    worklist.click_button("Save choices")
    expect(worklist.banner).to_be_hidden()
    assert get_labels(service, "A1") == {"edema": 0, "pleural_effusion": -1, "triage": 1}


def test_entries_survive_another_save_a_change_of_view_and_a_reload(service, worklist):
    worklist.enter_labels("A1", {"Edema": "Present"})
    worklist.save_labels("A2", {"Edema": "Absent"})
    worklist.click_button("Error rates")
    expect(worklist.banner).to_contain_text("Unsaved entries in 1 study")
    worklist.click_button("Awaiting a reader")
    worklist.enter_labels("A1", {"Pleural effusion": "Unsure"})
    worklist.send_keys("Escape")
    worklist.page.reload()
    expect(worklist.get_choice("A1", "Edema", "Present")).to_be_checked()
    worklist.save_labels("A1", {})
    assert get_labels(service, "A1") == {"edema": 1, "pleural_effusion": -1}
    expect(worklist.banner).to_be_hidden()


def test_an_entry_made_during_a_slow_save_is_kept_and_not_reported_as_saved(service, worklist):
    routes = worklist.intercept_next_save()
    worklist.enter_labels("A1", {"Edema": "Present"})
    worklist.click_button("Save")
    worklist.enter_labels("A1", {"Edema": "Unsure", "Pleural effusion": "Present"})
    routes[0].continue_()
    expect(worklist.status).to_contain_text("A1 was edited during its save")
    assert get_labels(service, "A1") == {"edema": 1}
    worklist.save_labels("A1", {})  # the reader's own earlier save is no conflict
    assert get_labels(service, "A1") == {"edema": -1, "pleural_effusion": 1}


def test_a_save_that_fails_after_a_change_of_view_is_shown_and_can_be_retried(service, worklist):
    routes = worklist.intercept_next_save()
    worklist.enter_labels("A1", {"Edema": "Present"})
    worklist.click_button("Save")
    worklist.click_button("Error rates")
    routes[0].abort()
    expect(worklist.banner.get_by_text("Not saved: A1.")).to_be_in_viewport()
    worklist.click_button("Show unsaved")
    expect(worklist.get_row("A1").get_by_role("alert")).to_contain_text("did not answer")
    worklist.save_labels("A1", {})
    assert get_labels(service, "A1") == {"edema": 1}


def test_a_study_that_was_deleted_meanwhile_is_not_written_back(service, worklist):
    worklist.enter_labels("A1", {"Edema": "Present"})
    service.delete("/records", params={"accession": "A1"}).raise_for_status()
    worklist.click_button("Save")
    expect(worklist.get_row("A1").get_by_role("alert")).to_have_text("Not saved. The study has been deleted.")
    worklist.click_button("Discard")
    expect(worklist.banner).to_be_hidden()
    assert "A1" not in worklist.page.evaluate("JSON.stringify(sessionStorage)")
    post_files(service, make_toy_radiograph(1, POSITIVE))
    assert list_records(service, accession="A1")[0]["history"] == []


def test_the_list_refreshes_itself_and_keeps_the_open_editor_and_its_focus(browser, service):
    with open_worklist(browser, service) as worklist:
        worklist.page.clock.install()
        worklist.page.reload()
        worklist.enter_labels("A1", {"Edema": "Present"})
        post_files(service, make_toy_radiograph(3, POSITIVE))
        for accession in ("A1", "A2"):
            post_labels(service, accession, edema=1, pleural_effusion=0, triage=1)
        worklist.page.clock.run_for(10_000)
        expect(worklist.page.get_by_text("This study has left the list")).to_be_visible()
        assert sorted(worklist.names.all_inner_texts()) == ["A1", "A3"]
        expect(worklist.get_choice("A1", "Edema", "Present")).to_be_focused()

        worklist.page.route("**/records?*", lambda route: route.abort())
        worklist.request_refresh()
        expect(worklist.page.get_by_text("This view may be out of date")).to_be_visible()
        expect(worklist.get_choice("A1", "Edema", "Present")).to_be_checked()
