"""User actions on the upload page."""

from playwright.sync_api import expect


def to_file_payloads(files):
    return [{"name": name, "mimeType": "application/octet-stream", "buffer": data} for name, data in files.items()]


def open_option(page, label):
    expect(page.get_by_label(label)).to_be_hidden()
    page.get_by_text("Options").click()
    return page.get_by_label(label)


def choose_files(page, files):
    page.get_by_label("Choose files").set_input_files(to_file_payloads(files))


def expand_studies(page, count):
    expect(page.locator(".line button")).to_have_count(count)
    for opener in page.locator(".line button").all():
        opener.click()
