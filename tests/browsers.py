"""Playwright helpers that drive a real Chromium."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.programs import find_program

expect.set_options(timeout=60_000)


@contextmanager
def launch_chromium():
    path = find_program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@contextmanager
def open_page(browser, url):
    """Yield a page at `url`. Fails on a script error, a CSP violation or a request to another host."""
    errors = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        page.on(
            "request",
            lambda request: request.url.startswith(("http://127.0.0.1:", "data:")) or errors.append(request.url),
        )
        page.goto(url)
        yield page
    assert errors == []
