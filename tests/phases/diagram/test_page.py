import itertools
import shutil
from collections import Counter

import pytest
from playwright.sync_api import expect, sync_playwright

from phases import InvalidInputError
from phases.diagram.page import trace_page
from phases.toy import Aim, ModelDrafter
from tests.phases.check.trace.runs import make_loop, read_lines, record, write_trace

pytestmark = pytest.mark.slow

ROUND = ["DRAFT_EXTEND", "DRAFT", "VERIFY"]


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
        "request", lambda request: request.url.startswith(("file:", "blob:")) or surprises.append(request)
    )

    def open_page(trace, fragment="", others=()):
        file.write_text(trace_page(trace, *others), encoding="utf-8")
        page.goto(file.as_uri() + fragment)
        expect(page.locator("#verdict")).not_to_be_empty()
        return page

    yield open_page
    page.close()
    assert surprises == []


def expect_step(page, text):
    expect(page.locator("#step-title")).to_contain_text(text)


def test_the_files_of_two_ranks_are_one_page(show, tmp_path):
    phases = [["EXTEND", "DECODE", "DECODE"], ["EXTEND", "DECODE", "IDLE"]]
    first, second = (
        write_trace(
            tmp_path / f"{rank}.jsonl", [{"phase": p, "rank": rank, "padding": {"rows": 7}} for p in own]
        )
        for rank, own in enumerate(phases)
    )
    page = show(first, "#line-3-rank-1", [second])
    expect_step(page, "DECODEstep 1, rank 1, line 3")
    expect(page.locator("main")).to_contain_text("agreed rows7")
    page.get_by_role("link", name="rank 1, line 4").click()
    expect_step(page, "IDLEstep 2, rank 1, line 4")
    page.keyboard.press("ArrowUp")
    expect_step(page, "DECODEstep 2, rank 0, line 4")


def test_a_real_run(show, tmp_path):
    ticks = itertools.count()
    loop = make_loop(ModelDrafter(Aim.NOISY))
    loop.scheduler.clock = lambda: next(ticks) / 1000
    trace = record(tmp_path / "run.jsonl", loop, [1, 2, 3], max_tokens=20)
    steps = read_lines(trace)[1:]
    at, verify = next((n, step) for n, step in enumerate(steps) if step.get("accepted", [[]])[0])
    page = show(trace, f"#line-{at + 2}")

    expect(page.locator("#verdict")).to_have_text("no rule broken")
    expect_step(page, f"VERIFYstep {at}, rank 0, line {at + 2} · after DRAFT by proposed")
    expect(page.get_by_role("row", name="tree_mask")).to_contain_text("[1, 4, 4][batch, width, width]")
    expect(page.locator(".tree circle")).to_have_count(4)
    expect(page.locator(".tree circle.taken")).to_have_count(len(verify["accepted"][0]))
    expect(page.locator(".state.current")).to_have_text("VERIFY")

    uses = Counter(itertools.pairwise(step["phase"] for step in steps))
    taken = page.locator(".edge:not(.unused)")
    assert set(taken.locator("title").all_text_contents()) == {
        f"{a} → {b}: {n}" for (a, b), n in uses.items()
    }
    widths = [float(path.get_attribute("stroke-width")) for path in taken.locator("path").all()]
    assert widths == sorted(widths)
    assert widths[0] < widths[-1]

    page.get_by_label("by time").check()
    expect(page.locator("#axis")).to_contain_text("ms")
    page.get_by_role("button", name="Next step").click()
    expect_step(page, f"step {at + 1},")
    page.locator(".cell").first.click()
    expect_step(page, "EXTENDstep 0,")


def test_100_000_steps_by_keyboard(show, tmp_path):
    def steps():
        for number, rank in itertools.product(range(50_000), (0, 1)):
            wrong = (number, rank) in ((302, 0), (45_002, 1))
            fields = {"rows": [4], "runtime_draft_len": 1 if wrong else 3, "starts": [number]}
            yield {"rank": rank, "phase": ROUND[number % 3], **fields}

    page = show(write_trace(tmp_path / "run.jsonl", steps()))
    expect(page.locator("#verdict")).to_have_text("draft-len (2)")
    expect(page.locator("#totals")).to_contain_text("100,000")
    expect_step(page, "step 302, rank 0")
    for key, title in [
        ("ArrowRight", "step 303, rank 0"),
        ("Shift+ArrowLeft", "step 203, rank 0"),
        ("ArrowDown", "step 203, rank 1"),
        ("End", "step 49,999, rank 1, line 100,001"),
        ("ArrowRight", "step 49,999"),
        ("ArrowUp", "step 49,999, rank 0"),
        ("Home", "step 0,"),
        ("n", "step 302,"),
        ("p", "step 45,002, rank 1"),
    ]:
        page.keyboard.press(key)
        expect_step(page, title)
    expect(page.locator(".finding")).to_have_text(
        "draft-len runtime_draft_len is 1, but the draft has 3 nodes"
    )
    expect(page.get_by_role("cell", name="45002")).to_be_visible()
    expect(page.locator(".cell.current.broken")).to_have_count(1)
    assert page.locator("*").count() < 1000

    box = page.locator("#overview").bounding_box()
    page.locator("#overview").click(position={"x": box["width"] * 0.51, "y": 5})
    expect_step(page, "step 25,")
    page.get_by_role("link", name="line 606").click()
    expect_step(page, "step 302, rank 0")


def test_text_stays_text(show, tmp_path):
    text = "</script><!--<img src=x onerror=\"document.title='ran'\"> $data \u2028 &amp;"
    step = {
        "phase": text,
        "guard": text,
        "requests": [text],
        "plan_type": text,
        "error": text,
        "buffers": {text: [1], "constructor": [2]},
        "pages": {text: 1},
        "forwards": [{"kernel": text, "ran": {"settings": [{text: text}]}}],
        "seed_keys": [{"request": text, "seed": 2**63 - 1, "position": 1}],
        "violation": {"rule": text, "detail": text},
    }
    page = show(write_trace(tmp_path / "<b>.jsonl", [step], engine=text, transitions={text: ["__proto__"]}))
    expect(page.locator(".finding")).to_have_count(1)
    assert page.locator(".chip").text_content() == text
    assert page.locator("#step").text_content().count(text) == 11
    assert str(2**63 - 1) in page.locator("#step").text_content()
    assert page.locator("img").count() == 0
    assert page.title() == "<b>.jsonl · specphase trace"


def test_an_illegal_edge_and_a_rank_that_stops(show, tmp_path):
    steps = [{"phase": "EXTEND"}, {"rank": 3, "phase": "EXTEND"}, {"phase": "VERIFY"}]
    page = show(write_trace(tmp_path / "run.jsonl", steps))
    expect(page.locator(".edge.illegal title")).to_have_text("EXTEND → VERIFY: 1")
    expect(page.locator(".finding")).to_contain_text("rank 3 stopped after 1 of 2 steps")
    page.get_by_role("button", name="Next broken rule").click()
    expect(page.locator(".finding")).to_contain_text("legal-transition")


def test_a_trace_with_no_whole_step(show, tmp_path):
    (tmp_path / "run.jsonl").write_text('{"specphase_trace": 1}\n{"pha')
    page = show(tmp_path / "run.jsonl")
    expect(page.locator("#report")).to_contain_text("line 2, the last, is truncated")
    expect(page.locator("main")).to_be_hidden()


def test_too_many_phases_are_refused(tmp_path):
    with pytest.raises(InvalidInputError, match="32 phases"):
        trace_page(write_trace(tmp_path / "run.jsonl", ({"phase": f"P{n}"} for n in range(40))))
