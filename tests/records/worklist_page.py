"""Playwright helpers for the worklist page."""

from contextlib import contextmanager

from playwright.sync_api import expect

from tests.browsers import open_page
from tests.records.toy import list_records

VIEWPORTS = {"desktop": {"width": 1280, "height": 800}, "phone": {"width": 360, "height": 740}}


class WorklistPage:
    """A reader's browser tab."""

    def __init__(self, page):
        self.page = page
        self.names = page.locator(".line th button:visible")
        self.status = page.get_by_role("status")
        self.banner = page.locator("#unsaved")

    def enter_key(self, key):
        self.page.get_by_label("Key").fill(key)
        self.send_keys("Enter")

    def send_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def click_button(self, name, study=None):
        (self.get_row(study) if study else self.page).get_by_role("button", name=name, exact=True).click()

    def get_row(self, study):
        return self.page.locator("tbody").filter(has=self.page.get_by_role("button", name=study, exact=True))

    def get_choice(self, study, finding, choice):
        return self.get_row(study).get_by_role("radiogroup", name=finding).get_by_label(choice, exact=True)

    def enter_labels(self, study, choices):
        """Open the editor of `study` if it is closed, and check `choices`, which are by finding."""
        toggle = self.page.get_by_role("button", name=study, exact=True)
        if toggle.get_attribute("aria-expanded") == "false":
            toggle.click()
        for finding, choice in choices.items():
            self.get_choice(study, finding, choice).check()

    def save_labels(self, study, choices):
        self.enter_labels(study, choices)
        self.click_button("Save", study)
        self.expect_saved(study)

    def expect_saved(self, study):
        expect(self.status).to_have_text(f"Saved {study}.")

    def submit_search(self, text):
        self.page.get_by_role("searchbox").fill(text)
        self.send_keys("Enter")

    def upload_sheet(self, content):
        self.click_button("Upload a sheet")
        self.page.get_by_label("Sheet (CSV or xlsx)").set_input_files(
            {"name": "audit", "mimeType": "application/octet-stream", "buffer": content}
        )
        self.click_button("Upload")

    def intercept_next_save(self):
        """Return a list that receives the route of the next save. That request waits for `route.continue_()`."""
        routes = []
        self.page.route("**/outcomes?", lambda route: routes.append(route), times=1)
        return routes

    def request_refresh(self):
        """Refresh at once, as on a return to the tab."""
        self.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    def assert_fits_width(self):
        overflowing = self.page.evaluate(
            """[...document.querySelectorAll("main *")]
                .filter((node) => node.getBoundingClientRect().right > innerWidth).map((node) => node.outerHTML)"""
        )
        assert overflowing == []


@contextmanager
def open_worklist(browser, service, viewport="desktop", key="reader"):
    with open_page(browser, f"{service.base_url}/page/worklist.html") as page:
        page.set_viewport_size(VIEWPORTS[viewport])
        worklist = WorklistPage(page)
        worklist.enter_key(key)
        yield worklist
        worklist.assert_fits_width()


def get_labels(service, accession):
    return list_records(service, accession=accession)[0]["labels"]
