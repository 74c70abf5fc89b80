"""The radiograph viewer, in Chromium."""

import io
import zipfile

import cv2
import numpy as np
import pytest
from playwright.sync_api import expect

from tests.deployment.page_actions import choose_files, open_option, to_file_payloads
from tests.deployment.studies import make_study_radiograph, make_study_tags
from tests.samples import encode_image, load_chest_pixels, make_zip

RATIO = {"value": 0.5, "heart": [[0.35, 0.6], [0.75, 0.6]], "thorax": [[0.1, 0.7], [0.9, 0.7]]}
PHONE_SIZE = {"width": 390, "height": 700}


def make_chest(width, height=600):
    """Return the sample radiograph at a size that identifies it."""
    return cv2.resize(load_chest_pixels(), (width, height))


def make_heat_map(peak_log_odds, **fields):
    """Return a 4 x 4 map whose upper left quarter has `peak_log_odds`."""
    values = np.full((4, 4), -6.0)
    values[:2, :2] = peak_log_odds
    return {"values": values.tolist(), "scale": [0, 8, 20, 45, 100], "peak": [0.25, 0.25], **fields}


def show_result(page, server, files, heat_maps, ratio=RATIO, query=""):
    """Read `files`, with the heat maps and the ratio of the service's result replaced by known ones."""
    form = [("file", file) for file in files.items()]
    prediction = server.post(f"/predict?previews=true{query}", files=form).json()
    (result,) = prediction["results"]
    result["measurements"]["cardiothoracic_ratio"] = ratio
    for name, heat_map in heat_maps.items():
        result["findings"][name]["heat_map"] = heat_map
    page.route("**/predict?*", lambda route: route.fulfill(json=prediction))
    choose_files(page, files)
    wait_for_image(page)


def wait_for_image(scope, width=None):
    expect(scope.locator(".viewport")).to_have_attribute("aria-busy", "false")
    expect(scope.locator(".loading")).to_be_empty()
    if width:
        expect(scope.locator(".radiograph")).to_have_attribute("width", str(width))


def read_pixel(canvas, x, y):
    """Return the RGBA values of `canvas` at fractions of its width and height."""
    script = "(c, [x, y]) => [...c.getContext('2d').getImageData(x * c.width, y * c.height, 1, 1).data]"
    return canvas.evaluate(script, [x, y])


def measure_layer(page, selector=".radiograph"):
    """Return the left edge, top edge and width of a layer, as fractions of the viewport."""
    layer, viewport = (page.locator(name).bounding_box() for name in (selector, ".viewport"))
    left = (layer["x"] - viewport["x"]) / viewport["width"]
    top = (layer["y"] - viewport["y"]) / viewport["height"]
    return pytest.approx((left, top, layer["width"] / viewport["width"]), abs=0.02)


def locate_point(page, x, y):
    box = page.locator(".viewport").bounding_box()
    return {"x": box["x"] + x * box["width"], "y": box["y"] + y * box["height"]}


def simulate_mouse_drag(page, start, end, button="left"):
    page.mouse.move(**locate_point(page, *start))
    page.mouse.down(button=button)
    page.mouse.move(**locate_point(page, *end), steps=3)
    page.mouse.up(button=button)


def simulate_touch_drag(page, starts, ends):
    session = page.context.new_cdp_session(page)
    paths = np.linspace(starts, ends, 5)
    steps = [[locate_point(page, *point) | {"id": index} for index, point in enumerate(points)] for points in paths]
    for kind, points in zip(["touchStart", *["touchMove"] * 4, "touchEnd"], [*steps, []], strict=True):
        if kind == "touchEnd":
            page.wait_for_timeout(200)  # lifting a moving finger starts a fling, and Chromium ignores a tap during one
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})


def read_window(page):
    return pytest.approx([float(page.get_by_label(name).input_value()) for name in ("Level", "Width")], abs=0.01)


def test_mouse_zooms_pans_and_windows_an_image_in_its_own_aspect_ratio(page, server):
    show_result(page, server, {"pa.png": encode_image(make_chest(2048, 1600))}, {})
    image = page.locator(".radiograph")
    image.scroll_into_view_if_needed()
    box = image.bounding_box()
    assert (image.get_attribute("width"), box["width"] / box["height"]) == ("1536", pytest.approx(1.28, abs=0.01))
    assert measure_layer(page, ".ratio .heart") == (0.35, 0.6, 0.4)

    page.mouse.click(**locate_point(page, 0.25, 0.5))
    page.mouse.wheel(0, -300)
    expect(page.locator(".viewport")).to_contain_class("zoomed")
    assert measure_layer(page) == (-0.25, -0.5, 2)
    simulate_mouse_drag(page, (0.5, 0.5), (0.3, 0.6))
    assert measure_layer(page) == (-0.45, -0.4, 2)
    assert measure_layer(page, ".ratio .heart") == (0.25, 0.8, 0.8)

    grey = read_pixel(image, 0.5, 0.3)[0]
    simulate_mouse_drag(page, (0.5, 0.5), (0.25, 0.6), button="right")
    assert read_window(page) == [0.6, 0.75]
    assert read_pixel(image, 0.5, 0.3)[0] == pytest.approx(255 * ((grey / 255 - 0.6) / 0.75 + 0.5), abs=3)
    page.get_by_role("button", name="Reset").click()
    assert (measure_layer(page), read_pixel(image, 0.5, 0.3)[0]) == ((0, 0, 1), grey)


def test_keyboard_selects_a_file_and_controls_the_viewer(page):
    with page.expect_file_chooser() as chooser:
        page.keyboard.press("Tab")
        page.keyboard.press("Tab")
        # Playwright intercepts the chooser asynchronously, so this round trip must precede the key that opens it.
        expect(page.get_by_label("Choose files")).to_be_focused()
        page.keyboard.press("Enter")
    chooser.value.set_files(to_file_payloads({"pa.png": encode_image(make_chest(500))}))
    wait_for_image(page, 500)

    for key in [*["Tab"] * 3, "+", "ArrowRight", "Shift+ArrowLeft", "Shift+ArrowDown"]:
        page.keyboard.press(key)

    assert (measure_layer(page), read_window(page)) == ((-0.35, -0.25, 1.5), [0.55, 0.95])
    page.keyboard.press("0")
    assert (measure_layer(page), read_window(page)) == ((0, 0, 1), [0.5, 1])
    page.get_by_role("button", name="Show the heat map for Edema").press("Enter")
    expect(page.locator(".heat-map")).to_be_visible()
    page.keyboard.press("Enter")
    expect(page.locator(".heat-map")).to_be_hidden()


def test_phone_pinches_pans_windows_and_keeps_the_image_in_view(browser, server):
    with browser.new_context(viewport=PHONE_SIZE, has_touch=True, is_mobile=True) as context:
        page = context.new_page()
        page.goto(str(server.base_url))
        show_result(page, server, {"pa.png": encode_image(make_chest(500))}, {"pleural_effusion": make_heat_map(8)})
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE_SIZE["width"]

        page.locator(".viewport").scroll_into_view_if_needed()
        simulate_touch_drag(page, [(0.4, 0.5), (0.6, 0.5)], [(0.3, 0.5), (0.7, 0.5)])
        assert measure_layer(page) == (-0.5, -0.5, 2)
        simulate_touch_drag(page, [(0.5, 0.5)], [(0.5, 0.8)])
        assert measure_layer(page) == (-0.5, -0.2, 2)
        page.get_by_role("button", name="Window").tap()
        expect(page.get_by_role("button", name="Window")).to_have_attribute("aria-pressed", "true")
        simulate_touch_drag(page, [(0.6, 0.6)], [(0.3, 0.4)])
        assert read_window(page) == [0.3, 0.7]

        button = page.get_by_role("button", name="Show the heat map for Pleural effusion")
        button.evaluate("button => scrollBy(0, button.getBoundingClientRect().top - 60)")
        expect(page.locator(".viewport")).not_to_be_in_viewport()
        button.tap()
        expect(page.locator(".display")).to_be_in_viewport(ratio=0.99)
        display = page.locator(".display").bounding_box()
        assert button.bounding_box()["y"] > display["y"] + display["height"]


def test_heat_map_colour_depends_on_log_odds_alone(page, server):
    heat_maps = {"edema": make_heat_map(-1), "atelectasis": make_heat_map(14), "consolidation": make_heat_map(150)}
    show_result(page, server, {"pa.png": encode_image(make_chest(500))}, heat_maps)
    canvas = page.locator(".heat-map")

    for name, expected in [
        ("Edema", [0, 0, 0, 0]),
        ("Atelectasis", [172, 40, 150, 92]),
        ("Consolidation", [255, 250, 60, 158]),
    ]:
        page.get_by_role("button", name=f"Show the heat map for {name}").click()
        assert read_pixel(canvas, 0.2, 0.2) == pytest.approx(expected, abs=2)
        assert [read_pixel(canvas, x, y)[3] for x, y in ((0.8, 0.2), (0.2, 0.8))] == [0, 0]
        expect(page.locator(".colour-key strong")).to_have_text(name)
    expect(page.locator(".colour-key .steps span")).to_have_text(["0", "8", "20", "45", "100"])
    assert read_pixel(page.locator(".colour-key canvas"), 3 / 8, 0) == pytest.approx([172, 40, 150, 92], abs=3)


def test_overlays_of_a_study_appear_only_on_their_own_radiograph(page, server):
    tags = make_study_tags()
    files = {f"{width}.dcm": make_study_radiograph(tags, make_chest(width)) for width in (500, 550)}
    files = {"lateral.dcm": make_study_radiograph(tags, ViewPosition="LL")} | files
    show_result(page, server, files, {"edema": make_heat_map(8, film=1)}, RATIO | {"film": 0}, "&group=study")
    wait_for_image(page, 500)
    expect(page.locator(".ratio")).to_be_visible()

    page.get_by_role("button", name="Show the heat map for Edema").click()
    wait_for_image(page, 550)
    expect(page.locator(".heat-map")).to_be_visible()
    expect(page.locator(".ratio")).to_be_hidden()

    page.get_by_role("button", name="500.dcm").click()
    wait_for_image(page, 500)
    expect(page.locator(".heat-map")).to_be_hidden()


def make_legacy_zip(name, data):
    """Return a zip with one entry, whose name is in code page 437 as old Windows versions write it."""
    stream = io.BytesIO()
    placeholder = "x" * len(name)
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(placeholder, data)
    return stream.getvalue().replace(b"\0" + placeholder.encode(), b"\0" + name.encode("cp437"))


def test_each_patient_gets_their_own_image_which_is_requested_only_when_opened(page):
    widths = range(500, 600, 20)
    first, second, third, fourth, fifth = (
        make_study_radiograph(make_study_tags(PatientID=str(width), AccessionNumber=str(width)), make_chest(width))
        for width in widths
    )
    uploads = [
        ("export.zip", make_zip({"a/IM1": first, "b/IM1": second, "inner.zip": make_zip({"a/IM1": third})})),
        ("export.zip", make_zip({"a/IM1": fourth})),
        ("old.zip", make_legacy_zip("M\u00fcller.dcm", fifth)),
    ]
    page.evaluate("""() => {
        const originalFetch = fetch;
        const getSize = (file) => file.size;
        window.imageUploadSizes = [];
        window.fetch = (url, options) => {
            if (String(url).startsWith("image")) imageUploadSizes.push(options.body.getAll("file").map(getSize));
            return originalFetch(url, options);
        };
    }""")
    payloads = [payload for name, data in uploads for payload in to_file_payloads({name: data})]
    page.get_by_label("Choose files").set_input_files(payloads)
    expect(page.locator(".line")).to_have_count(5)
    assert page.evaluate("imageUploadSizes") == []

    for width in widths:
        study = page.locator("tbody", has=page.locator(f"[data-label=Accession]:text-is('{width}')"))
        study.locator(".line button").click()
        wait_for_image(study, width)

    assert page.evaluate("imageUploadSizes")[0] == [len(first), len(fourth)]


def test_failed_image_request_shows_the_preview_with_the_cause_and_can_be_retried(page):
    page.route("**/image?*", lambda route: route.fulfill(status=429, json={"detail": "Demur is busy."}), times=1)
    open_option(page, "One result for").select_option("study")
    choose_files(page, {"pa.png": encode_image(make_chest(700))})

    expect(page.locator(".loading")).to_contain_text("the image could not be loaded. Demur is busy.")
    assert read_pixel(page.locator(".radiograph"), 0.5, 0.5)[0] > 0
    page.get_by_role("button", name="Try again").click()
    wait_for_image(page, 700)
