"""The page of `explain --html`, in a real browser."""

import itertools
import os
import random
import shutil

import pytest
from command_line import sketchfuse, written
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from sketchfuse.compiler.workbench.page.folding import representatives
from sketchfuse.compiler.workbench.page.layout import lay_out

MARKUP = "</script><img src=x onerror=document.title='changed'><!-- $data &amp;"
NET = f"""model "{MARKUP}"(x: f32[1, 4, 9, 9]) -> (y) {{
  w = weight f32[4, 4, 3, 3] seeded
  c = conv2d(x, w, pad=1)
  "{MARKUP}" = tanh(c)
  y = concat(exp("{MARKUP}"), sigmoid(x), axis=1)
}}"""


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("no browser; install one with `apt-get install chromium chromium-driver`")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    quiet = "disable-background-networking", "disable-component-update", "disable-sync", "disable-quic", "no-first-run"
    for flag in ("headless", "disable-gpu", "disable-dev-shm-usage", "window-size=1400,900", *quiet):
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    def show(text, *options):
        page = tmp_path / "page.html"
        report = sketchfuse("explain", written(tmp_path / "m.sf", text), "--html", page, "--json", *options).json
        browser.get(page.as_uri())
        return report

    yield show
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def select(browser, selector):
    return browser.find_elements(By.CSS_SELECTOR, selector)


def details(browser):
    return browser.find_element(By.ID, "details").text


def search(browser, text):
    browser.find_element(By.ID, "search").send_keys(text, Keys.ENTER)


def test_clicks_show_source_and_reasons_and_names_stay_text(browser, show, target):
    report = show(NET, "--target", target, "--fusion", "none")
    assert browser.find_element(By.ID, "model").text == MARKUP
    search(browser, "onerror")
    (chosen,) = select(browser, ".chosen")
    browser.find_element(By.ID, "overview").click()
    assert not select(browser, "#details pre")
    chosen.click()
    assert MARKUP in details(browser)
    assert select(browser, "#details pre")[0].text.startswith("grid ")
    assert ("__kernel" if target == "opencl" else "prim_func") in select(browser, "#details pre")[1].text

    edges = select(browser, ".unfused")
    assert len(edges) == len(report["unfused"])
    webdriver.ActionChains(browser).click(edges[0]).perform()
    assert "Not fused" in details(browser)
    assert report["unfused"][0]["reason"] in details(browser)
    assert not select(browser, "img")


def test_a_profiled_page_has_a_box_and_a_roofline_point_for_each_sketch(browser, show):
    report = show(NET, "--profile")
    assert len(select(browser, "#graph .kernel")) == len(report["sketches"]) == len(select(browser, "#roofline .point"))
    select(browser, "#roofline .point")[-1].click()
    assert "Measured" in details(browser)


def test_repeated_layers_are_folded_and_can_be_drawn_apart(browser, show):
    body = "w = weight f32[8, 8] seeded; h = x; for i in range(250) { h = tanh(h @ w) + h }; last = exp(h)"
    show(f"model deep(x: f32[4, 8]) -> (last) {{ {body} }}", "--fusion", "none")
    kernels = [box.text.split("\n") for box in select(browser, "#graph .kernel")]
    assert [(lines[0], *lines[2:]) for lines in kernels] == [
        ("matmul", "\N{MULTIPLICATION SIGN}250"),
        ("tanh", "\N{MULTIPLICATION SIGN}250"),
        ("add", "\N{MULTIPLICATION SIGN}250"),
        ("exp",),
    ]
    assert {label.text for label in select(browser, ".shape")} == {"f32[4, 8]"}
    select(browser, "#graph .kernel")[1].click()
    select(browser, "button.repeat")[-1].click()
    assert "pointwise_748: tanh" in details(browser)
    browser.find_element(By.ID, "fold").click()
    script = (
        "return [...document.querySelectorAll('#graph rect')].map(box => [box.x.baseVal.value, box.y.baseVal.value])"
    )
    corners = sorted((y, x) for x, y in browser.execute_script(script))
    assert len(corners) == 753
    assert all(y < next_y or x + 220 <= next_x for (y, x), (next_y, next_x) in itertools.pairwise(corners))
    search(browser, "last")
    assert "last = exp(" in details(browser)
    assert browser.execute_script("return document.getElementById('canvas').scrollTop") > 10_000


@pytest.mark.parametrize("boxes", [0, 1, 30, 400])
def test_lines_run_downwards_and_pass_through_no_box(boxes):
    generator = random.Random(boxes)
    order = generator.sample(range(boxes), boxes)
    edges = {(generator.choice(order[:at]), order[at]) for at in range(1, boxes) for _ in range(generator.randrange(3))}
    places, routes = lay_out(boxes, edges)
    assert (len(places), set(routes)) == (boxes, edges)
    for (column, row), (other_column, other_row) in itertools.combinations(places, 2):
        assert row != other_row or abs(column - other_column) > 0.99
    for (source, reader), bends in routes.items():
        top, bottom = places[source][1], places[reader][1]
        assert top < bottom
        assert {row for _, row in bends} == {top + 1, bottom - 1} - {top, bottom}
        for lane, _ in bends:
            assert all(abs(column - lane) > 0.5 for column, row in places if top < row < bottom)


def test_names_that_packing_reuses_make_no_loop(browser, show):
    body = "reshape = exp(w); transpose = tanh(reshape); packed = -transpose; y = (x @ packed) @ reshape"
    report = show(f"model m(x: f32[64, 64], w: f32[64, 64]) -> (y) {{ {body} }}", "--fusion", "none")
    assert len(select(browser, "#graph .box")) == 3 + len(report["sketches"])
    for box, sketch in zip(select(browser, "#graph .kernel"), report["sketches"], strict=True):
        box.click()
        assert len(select(browser, "#inside .box")) == len(sketch["components"])


def test_the_longest_repeats_are_folded_first():
    assert representatives("xababcababcababcy") == [0, *3 * [1, 2, 3, 4, 5], 16]
    assert representatives("abab") == [0, 1, 2, 3]
    assert representatives("") == []
