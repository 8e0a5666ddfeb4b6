"""The pages, in real Chromium."""

import shutil

import onnx
import pytest
from playwright.sync_api import expect, sync_playwright

import qcompiler as qc
from qcompiler.measure.tally import OutputQuality
from qcompiler.report.comparison import ActivationQuantizer, Distribution
from qcompiler.report.page import charts, sections
from qcompiler.report.page.document import render
from tests.comparisons import anonymous, cnn, data, shrunk, theirs
from tests.conftest import unavailable
from tests.graphs import samples
from tests.networks import residual
from tests.reports import frozen, write

expect.set_options(timeout=30_000)

ROWS = "section:has(h2:text-is('Layers')) tbody tr:not(.drawer):visible"


@pytest.fixture(scope="module")
def page():
    """One tab for all, which compiles Plotly once."""
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        unavailable("needs chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])
        yield browser.new_page(offline=True)


@pytest.fixture
def visit(page, tmp_path):
    """Opens the page in `tmp_path`, offline. Any error, or any request for something else, fails the test."""
    faults, url = [], (tmp_path / "index.html").as_uri()
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda message: message.type == "error" and faults.append(message.text),
        "request": lambda request: request.url == url or faults.append(request.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    page.set_viewport_size({"width": 1280, "height": 800})
    page.emulate_media(color_scheme="light")

    def go(record=None, framed=False):
        if record is not None:
            write(record, tmp_path)
        page.goto(url)
        inner = page.frame_locator("iframe") if framed else page
        expect(inner.locator("html[data-drawn]")).to_be_attached()
        return inner

    yield go
    for event, listener in listeners.items():
        page.remove_listener(event, listener)
    assert not faults


def column(page, head):
    index = page.locator("section:has(h2:text-is('Layers')) th").all_inner_texts().index(head)
    return [text.strip() for text in page.locator(f"{ROWS} td:nth-child({index + 1})").all_text_contents()]


@pytest.mark.parametrize(
    ("kind", "titles"),
    [
        ("comparison", ["Error along the depth", "Widths"]),
        ("pruning", ["Channels of each layer"]),
        ("training", ["Loss", "Error along the depth"]),
        ("sweep", ["Size and SQNR"]),
    ],
)
def test_each_other_kind_draws_its_charts_and_fits_a_phone(visit, kind, titles):
    page = visit(frozen(kind))
    assert set(titles) <= set(page.locator("figure:has(.trace path) h3").all_inner_texts())
    expect(page.locator("h1")).to_have_text("No verdict")
    expect(page.locator("section").last).to_contain_text("calibration.npz")
    page.set_viewport_size({"width": 360, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 360")


def test_the_verdict_the_table_and_the_theme(visit):
    report = frozen("quantization")
    page, layers = visit(report), report.comparison.layers
    titles = {"Error along the depth", "Widths", "Bytes of weights", "Live memory along the schedule", "Loss"}
    assert titles <= set(page.locator("figure:has(.trace path) h3").all_inner_texts())
    for text in (
        f"{report.sqnr_db:.1f} dB",
        "weights=3bits",
        "Conforms",
        *(each.paste for each in report.advice if each.paste),
    ):
        expect(page.locator("#verdict")).to_contain_text(text)

    names = [layer.name for layer in layers]
    falling, rising = (
        [layer.name for layer in sorted(layers, key=lambda layer: sign * layer.similarity.sqnr_db)] for sign in (-1, 1)
    )
    assert column(page, "Layer") == names != rising
    for order in (rising, falling, names):
        page.get_by_role("button", name="SQNR dB").click()
        assert column(page, "Layer") == order
    page.locator(ROWS).last.click()
    expect(page.locator(".drawer")).to_contain_text("Histogram of the input")
    page.locator(ROWS).last.click()
    page.get_by_role("searchbox").fill("CONV")
    assert column(page, "Layer") == ["stem", "wide", "back"]

    page.locator(ROWS).nth(1).press("Enter")
    histogram, scales = (page.locator(".drawer figure").nth(index) for index in (0, 1))
    wide = layers[names.index("wide")]
    expect(scales.locator(".point")).to_have_count(16)
    band = histogram.locator(".plot").evaluate("plot => [plot.layout.shapes[0].x0, plot.layout.shapes[0].x1]")
    assert tuple(band) == wide.activation.range
    page.locator(ROWS).nth(1).click()
    expect(page.locator(".drawer")).to_have_count(0)

    page.get_by_role("searchbox").fill("no such layer")
    page.get_by_role("button", name="Show the layer").first.click()
    expect(page.locator("tr[aria-expanded=true]")).to_contain_text(report.comparison.findings[0].layer)
    expect(page.locator("tr[aria-expanded=true]")).to_be_in_viewport()

    page.locator(".plot").first.locator(".point").first.click(force=True)
    expect(page.locator(ROWS).first).to_have_attribute("aria-expanded", "true")

    page.emulate_media(color_scheme="dark")
    expect(page.locator(".main-svg").first).to_have_css("background-color", "rgb(23, 27, 36)")
    page.locator("#theme").click()
    expect(page.locator(".main-svg").first).to_have_css("background-color", "rgb(255, 255, 255)")


def test_names_stay_text(visit, shared, tmp_path):
    case = shared / "awkward" / "odd_tensor_names"
    proto = onnx.load(case / "model.onnx")
    names = ["</script><b>bold</b> & <a href='#'>link</a>", "{{ 7 * 7 }} %{x}\x1b[31m\u202e"]
    for node, name in zip((node for node in proto.graph.node if node.op_type == "Conv"), names, strict=False):
        node.name = name
    qc.quantize(proto, case / "calibration.npz", report=tmp_path, weight_bits=4)
    page = visit()
    for name in (proto.graph.input[0].name, names[0], r"{{ 7 * 7 }} %{x}\x1b[31m\u202e"):
        assert any(name in cell for cell in column(page, "Layer"))
    for row in page.locator("tr[data-drawer]").all():
        row.press("Enter")
    expect(page.locator(".drawer", has_text="100% {ready}, it's <i>on</i>").first).to_be_visible()
    page.locator(".plot").first.evaluate("plot => Plotly.Fx.hover(plot, [{curveNumber: 0, pointNumber: 0}])")
    expect(page.locator(".hovertext")).to_contain_text(proto.graph.input[0].name)
    expect(page.locator("main b, main i, main a, main script")).to_have_count(0)


def test_a_notebook_shows_a_result(visit, tmp_path):
    result = qc.quantize(residual(), samples(residual()))
    (tmp_path / "index.html").write_text(f"<meta charset=utf-8><h1>Mine</h1>{result._repr_html_()}", encoding="utf-8")
    frame = visit(framed=True)
    assert column(frame, "Layer") == ["stem", "wide", "back", "head"]
    frame.get_by_role("link", name="Passes").click()
    expect(frame.get_by_role("heading", name="Passes")).to_be_in_viewport()
    expect(frame.locator("#passes")).to_be_focused()


def test_the_culprit_is_marked_and_found_by_any_name_and_its_remedy_comes_first(visit):
    found = qc.compare(cnn(), anonymous(shrunk(theirs(), "s", 3))[0], data(16))
    culprit = found.findings[0]
    place = [layer.name for layer in found.layers].index(culprit.layer)
    layers = [each.model_copy(update={"own_db": 90 if at == place else 20}) for at, each in enumerate(found.layers)]
    page = visit(found.model_copy(update={"layers": tuple(layers), "notes": ("Run `qcompiler x` on 'a `b` c'.",)}))
    (mark,) = page.locator(".plot").first.evaluate("plot => plot.layout.annotations")
    assert (mark["x"], mark["text"]) == (place + 1, f"{culprit.layer}: {culprit.share:.0%}")
    for name in ("w2", "act2", culprit.tensor):
        page.get_by_role("searchbox").fill(name)
        assert culprit.layer in column(page, "Layer") and len(column(page, "Layer")) <= 2
    page.locator(ROWS).first.click()
    expect(page.locator(".drawer td > div > :first-child pre")).to_have_text(culprit.paste)
    assert page.locator(".notes").inner_text() == "Run qcompiler x on 'a `b` c'."
    assert page.locator("main").inner_text().count("`") == 2

    page.get_by_role("link", name="Cost").press("Enter")
    expect(page.locator("#cost")).to_be_focused()
    assert page.url.endswith("#cost")


def test_a_finger_on_a_chart_scrolls_the_page(page, visit):
    fingers = page.context.new_cdp_session(page)
    fingers.send("Emulation.setTouchEmulationEnabled", {"enabled": True})
    page.set_viewport_size({"width": 390, "height": 700})
    visit(frozen("comparison")).get_by_role("link", name="Error").press("Enter")
    box, start = page.locator(".nsewdrag").first.bounding_box(), page.evaluate("scrollY")
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] - 10
    for step, kind in enumerate(["touchStart", *["touchMove"] * 6]):
        fingers.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y - 20 * step}]})
    fingers.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    fingers.detach()
    page.wait_for_function(f"() => scrollY > {start} + 50")


def test_a_card_leads_with_the_figure_that_the_verdict_goes_by():
    outputs = [OutputQuality("classes", 20, 20, 90, interval=(85, 93)), OutputQuality("boxes", 42, 1, None)]
    cards = [(card.label, card.value, card.lines[0]) for card in sections.quality_cards(outputs)]
    assert cards == [("Worst channels", "1.0 dB", "'boxes'"), ("agreement", "90.0%", "'classes', likely 85 to 93")]


@pytest.mark.parametrize(("clipped", "red"), [(0, []), (0.01, [3]), (0.1, [2, 3])])
def test_a_histogram_is_red_only_where_values_are_clipped(clipped, red):
    seen = Distribution(low=0, high=4, counts=(60, 30, 9, 1))
    quantizer = ActivationQuantizer(format="uint2", bits=2, range=(0, 1.9), clipped=clipped, histogram=seen)
    colours = charts.histogram(quantizer, "output").figure["data"][0]["marker"]["color"]
    assert [index for index, colour in enumerate(colours) if colour == "--bad"] == red


def test_a_page_of_300_wide_layers_stays_under_5_mb():
    found = frozen("comparison")
    layer = next(layer for layer in found.layers if layer.weights and layer.activation)
    scales = abs(samples(residual(), 4800)["x"].reshape(300, 3072)).tolist()
    weights = [layer.weights.model_copy(update={"scales": tuple(own)}) for own in scales]
    layers = [layer.model_copy(update={"name": f"layer{i}", "weights": own}) for i, own in enumerate(weights)]
    assert len(render(found.model_copy(update={"layers": tuple(layers)})).encode()) < 5e6
