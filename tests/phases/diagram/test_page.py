import itertools
import re
from collections import Counter

import pytest
from playwright.sync_api import expect

from phases import InvalidInputError, Row, Table
from phases.diagram.page import trace_page
from phases.toy import Aim, ModelDrafter
from tests.phases.check.trace.runs import VERSION_1, make_loop, read_lines, record, write_trace
from tests.phases.diagram.browser import boxes, expect_step, expect_whole_trees, overlaps

pytestmark = pytest.mark.slow

ROUND = ["DRAFT_EXTEND", "DRAFT", "VERIFY"]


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
    expect(page.locator("#verdict")).to_have_text("cannot pass")
    expect(page.locator("main")).to_be_hidden()


def test_too_many_phases_are_refused(tmp_path):
    with pytest.raises(InvalidInputError, match="32 phases"):
        trace_page(write_trace(tmp_path / "run.jsonl", ({"phase": f"P{n}"} for n in range(40))))


def test_one_request_is_found_and_followed_among_50_000_steps(show, tmp_path):
    def steps():
        for number in range(50_000):
            requests = [f"req-{number // 20}", *(["a&b #7"] if number in (31_000, 31_700, 42_001) else [])]
            each = len(requests)
            drafts = {"draft_lens": [3] * each, "accepted": [[0, 1]] * each, "picked": [3] * each}
            yield {"phase": "VERIFY", "requests": requests, **drafts}

    trace = write_trace(tmp_path / "run.jsonl", steps(), transitions={"VERIFY": ["VERIFY"]})
    page = show(trace)
    expect_step(page, "step 0,")
    page.keyboard.press("/")
    page.keyboard.type("no n")
    expect(page.locator("#matches")).to_have_text("no such request")
    page.get_by_role("searchbox").fill("REQ-20")
    expect(page.locator("#matches")).to_contain_text("and 99 more")
    page.keyboard.press("Enter")
    expect_step(page, "step 400,")

    page.get_by_role("searchbox").fill("#7")
    page.locator("#matches button").click()
    expect(page.locator("#followed")).to_have_text(
        "request a&b #7 3 steps · 9 tokens picked · 6 of 9 drafts accepted"
    )
    expect_step(page, "step 31,000,")
    for key, step in [
        ("j", "31,700"),
        ("j", "42,001"),
        ("j", "42,001"),
        ("ArrowRight", "42,002"),
        ("k", "42,001"),
    ]:
        page.keyboard.press(key)
        expect_step(page, f"step {step},")
    expect(page.locator(".cell:not(.other)")).to_have_count(1)
    expect(page.locator("figcaption").first).to_have_text("request a&b #7: 2 of 3 accepted")
    page.locator(".round").nth(1).click()
    expect(page).to_have_url(re.compile("#line-31702&request="))

    page.reload()
    expect_step(page, "step 31,700,")
    expect(page.locator(".round")).to_have_text(["2/3"] * 3)
    page.keyboard.press("Escape")
    expect(page).to_have_url(re.compile("#line-31702$"))
    expect(page.locator("#story")).to_be_hidden()


def test_ranks_number_their_own_requests_and_long_ids_stay_exact(show, tmp_path):
    steps = [{"rank": r, "phase": "DECODE", "requests": [2**63 + n]} for n in (0, 1, 1) for r in (0, 1)]
    page = show(write_trace(tmp_path / "run.jsonl", steps), f"#request={2**63 + 1}&rank=1")
    expect(page.locator("#followed")).to_have_text(f"request {2**63 + 1} on rank 1 2 steps")
    expect_step(page, "step 1, rank 1")


def test_the_address_keeps_up_with_a_held_key(show, tmp_path):
    page = show(write_trace(tmp_path / "run.jsonl", [{"phase": "DECODE"}] * 400))
    expect_step(page, "step 0,")
    visited = page.evaluate("history.length")
    page.evaluate("for (let n = 0; n < 300; n++) document.getElementById('forward').click()")
    expect(page).to_have_url(re.compile("#line-302$"))
    assert page.evaluate("history.length") == visited


def test_failed_steps_are_counted_marked_and_reached(show, tmp_path):
    steps = [{"phase": "DECODE"} | ({"error": "OutOfMemory"} if n in (3, 7) else {}) for n in range(9)]
    page = show(write_trace(tmp_path / "run.jsonl", steps), "#line-2")
    expect(page.locator("#verdict")).to_have_text("no rule broken")
    expect(page.locator("#totals")).to_contain_text("failed steps2")
    expect(page.locator(".cell.failed")).to_have_count(2)
    page.keyboard.press("n")
    expect_step(page, "step 3,")
    page.get_by_role("button", name="Next failed step").click()
    expect_step(page, "step 7,")
    expect(page.locator(".failure")).to_have_text("failed OutOfMemory")


def test_cut_findings_a_silent_rank_and_an_unknown_phase(show, tmp_path):
    steps = [{"rank": rank, "phase": "WARM_UP"} for _ in range(6) for rank in (0, 2)]
    page = show(write_trace(tmp_path / "run.jsonl", steps, ranks=3))
    expect(page.locator("#report")).to_contain_text("and 7 more")
    expect(page.locator(".finding")).to_contain_text('"transitions" in the header')
    expect(page.locator("#overview-ranks div")).to_have_text(["rank 0", "rank 1", "rank 2"])
    expect(page.locator("#closeup")).to_contain_text("rank 1wrote no steps")
    page.keyboard.press("ArrowDown")
    expect_step(page, "step 0, rank 2")


def test_a_step_without_a_time_did_not_take_none(show, tmp_path):
    seconds = [("EXTEND", 3), ("DRAFT", None), ("DECODE", 1), ("DECODE", None), ("IDLE", 0.001)]
    steps = [{"phase": phase} | ({"seconds": own} if own else {}) for phase, own in seconds]
    page = show(write_trace(tmp_path / "run.jsonl", steps))
    assert set(page.locator("#legend li").all_text_contents()) == {
        "EXTEND 1, 75% of measured time",
        "DRAFT 1, not timed",
        "DECODE 2, 25% of measured time (1 timed)",
        "IDLE 1, <1% of measured time",
    }


@pytest.mark.parametrize("count", [8, 9, 32])
def test_phases_do_not_overlap(show, tmp_path, count):
    names = [f"A_LONG_PHASE_NAME_{n}" for n in range(count)]
    transitions = {name: [name, names[(n + 1) % count]] for n, name in enumerate(names)}
    page = show(write_trace(tmp_path / "run.jsonl", ({"phase": n} for n in names), transitions=transitions))
    expect(page.locator(".state")).to_have_count(count)
    (frame,), states = boxes(page.locator("#machine")), boxes(page.locator(".state"))
    assert not overlaps(states)
    for part in [*states, *boxes(page.locator(".edge path"))]:
        assert frame["left"] <= part["left"] <= part["right"] <= frame["right"]
        assert frame["top"] <= part["top"] <= part["bottom"] <= frame["bottom"]


@pytest.mark.parametrize("parents", [range(-1, 63), [-1] * 16 + list(range(48))], ids=["deep", "wide"])
def test_a_narrow_window_crops_no_tree(show, tmp_path, parents):
    step = {"phase": "VERIFY", "requests": ["0123456789" * 9], "trees": [list(parents)], "accepted": [[0]]}
    text = {"drafted_ids": [[1] * 64], "token_text": {"1": " international"}}
    page = show(write_trace(tmp_path / "run.jsonl", [step | text]))
    for width in (1010, 900, 360):
        page.set_viewport_size({"width": width, "height": 700})
        expect(page.locator(".tree .node")).to_have_count(65)
        expect_whole_trees(page)


def test_drafts_are_shown_as_text(show, tmp_path):
    spelt = dict(enumerate(["<b>", " sat", " ran", " on", " by", " the", "\n", "The cat"]))
    verify = {
        "trees": [[-1, -1, 1, 1, 2]],
        "drafted_ids": [[0, 1, 3, 4, 5]],
        "accepted": [[1]],
        "tokens": [[1, 6]],
    }
    steps = [{"phase": "EXTEND", "inputs": [[7]]}, {"phase": "DRAFT"}, {"phase": "VERIFY", **verify}]
    trace = write_trace(tmp_path / "run.jsonl", (s | {"requests": [4], "token_text": spelt} for s in steps))
    page = show(trace, "#line-4")
    expect(page.locator("figcaption")).to_have_text("request 4: 1 of 5 accepted, then the target picked ↵")
    expect(page.locator(".node.taken text")).to_have_text(["·sat"])
    expect(page.locator(".node.rejected text")).to_have_text(["<b>", "·on", "·the", "·by"])
    page.get_by_title("Follow this request").click()
    expect(page.locator(".prompt")).to_have_text("The cat")
    expect(page.locator(".round > *")).to_have_text([" sat", " on the"])


def test_an_unknown_tree_still_gives_its_count(show, tmp_path):
    steps = [{"phase": "VERIFY", "rows": [9], "accepted": [[0, 3, 5]]}]
    page = show(write_trace(tmp_path / "run.jsonl", steps, max_draft_len=4, max_total_draft_tokens=8))
    expect(page.locator("figure")).to_contain_text("3 of 8 acceptedThe shape is unknown")


def test_a_table_takes_the_place_of_the_headers_machine(show, tmp_path):
    table = Table("fill", [Row("fill", "step", "send"), Row("send", "step", "fill")])
    steps = [{"phase": "fill"}, {"phase": "send", "guard": "bananas"}]
    page = show(write_trace(tmp_path / "run.jsonl", steps), table=table)
    expect(page.locator(".state")).to_have_text(["fill", "send"])
    expect(page.locator(".finding")).to_contain_text("the guard is 'bananas'")


def test_version_1_still_opens(show):
    at = next(n for n, step in enumerate(read_lines(VERSION_1), 1) if any(step.get("accepted", ())))
    page = show(VERSION_1, f"#line-{at}")
    expect(page.locator("#verdict")).to_have_text("no rule broken")
    expect(page.locator(".node.taken").first).to_be_visible()
