"""Fixtures that open a trace's page in the system's Chromium."""

import itertools
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from phases.diagram.page import trace_page


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("there is no chromium on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a trace's page, which must load nothing else and log no error."""
    page, file, surprises = browser.new_page(offline=True), tmp_path / "run.html", []
    page.on("pageerror", lambda error: surprises.append(error))
    page.on("console", lambda message: surprises.append(message.text))
    page.on(
        "request",
        lambda request: request.url.startswith(("file:", "blob:", "about:")) or surprises.append(request),
    )

    def open_page(trace, fragment="", others=(), table=None):
        file.write_text(trace_page(trace, *others, table=table), encoding="utf-8")
        page.goto("about:blank")
        page.goto(file.as_uri() + fragment)
        expect(page.locator("#verdict")).not_to_be_empty()
        return page

    yield open_page
    page.close()
    assert surprises == []


def expect_step(page, text):
    expect(page.locator("#step-title")).to_contain_text(text)


def boxes(locator):
    return locator.evaluate_all("nodes => nodes.map((node) => node.getBoundingClientRect().toJSON())")


def expect_whole_trees(page):
    """Every node lies within the step's panel and the window, and on no other."""
    (panel,), nodes = boxes(page.locator("#step")), boxes(page.locator(".tree .node"))
    assert nodes
    right = min(panel["right"], page.viewport_size["width"])
    assert all(panel["left"] <= node["left"] and node["right"] <= right for node in nodes)
    assert not overlaps(nodes)


def overlaps(rectangles):
    return [
        (a, b)
        for a, b in itertools.combinations(rectangles, 2)
        if a["left"] < b["right"]
        and b["left"] < a["right"]
        and a["top"] < b["bottom"]
        and b["top"] < a["bottom"]
    ]
