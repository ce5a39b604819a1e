"""Real runs go from `generate --trace` to a tree in a browser."""

import json

import pytest
from playwright.sync_api import expect
from transformers import AutoTokenizer

from phases.check.trace import check_trace
from phases.host.shapes import lineage
from tests.phases.check.trace.runs import read_lines
from tests.phases.diagram.browser import browser, expect_step, expect_whole_trees, show

__all__ = ["browser", "show"]
pytestmark = pytest.mark.slow

SHAPES = ["chain:3", "tree:[[0],[1],[0,0],[1,0],[0,0,0]]", "dynamic:4,3,8", "auto"]


@pytest.fixture
def generate(tiny, tiny_model, tmp_path):
    def run(shape, *flags):
        # Letters alone make every token a whole character.
        lines = [{"prompt": prompt, "regex": "[a-z]{40}"} for prompt in ("Name a river.", "And a lake?")]
        (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, lines)))
        options = ["--draft", tiny_model, "--shape", shape, "--max-tokens", 24, "--temperature", 0, "--json"]
        code, out, _ = tiny(
            "generate", "--prompts", "prompts.jsonl", "--trace", "run.jsonl", *options, *flags
        )
        assert code == 0
        assert check_trace(trace := tmp_path / "run.jsonl").ok
        return trace, [json.loads(line) for line in out.splitlines()]

    return run


def drafts_in(trace):
    """Yield the line, the step and the place in the batch of each verified draft."""
    for line, step in enumerate(read_lines(trace), 1):
        if "accepted" in step:
            yield from ((line, step, at) for at, nodes in enumerate(step["draft_lens"]) if nodes)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_run_is_drawn_with_its_text_and_a_request_is_followed(generate, show, tiny_model, shape):
    trace, results = generate(shape, "--trace-tokens")
    drafts = list(drafts_in(trace))
    for _, step, at in drafts:
        # The target's picks were read back by other code than the draft was.
        path = step["accepted"][at]
        assert [step["drafted_ids"][at][node] for node in path] == step["tokens"][at][:-1]
        assert not path or list(lineage(step["trees"][at], path[-1])) == path

    line, step, at = max(drafts, key=lambda own: len(own[1]["accepted"][own[2]]))
    request, path, ids = (step[field][at] for field in ("requests", "accepted", "drafted_ids"))
    page = show(trace, f"#line-{line}")
    page.set_viewport_size({"width": 900, "height": 700})
    figure = page.locator("figure", has_text=f"request {request}: {len(path)} of {len(ids)} accepted")
    expect(figure.locator(".node.rejected")).to_have_count(len(ids) - len(path))
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    expect(figure.locator(".node.taken title")).to_have_text([tokenizer.decode([ids[node]]) for node in path])
    expect_whole_trees(page)

    page.get_by_role("searchbox").fill(str(request))
    page.keyboard.press("Enter")
    stats = results[request]["stats"]
    expect(page.locator("#followed")).to_contain_text(
        f"{stats['accepted']} of {stats['drafted']} drafts accepted"
    )
    expect(page.locator(".prompt")).to_contain_text("<|im_start|>user↵")
    kept = page.locator(".round").evaluate_all(
        "rounds => rounds.flatMap((r) => [...r.childNodes]).map((n) => n.nodeName === 'DEL' ? '' : n.textContent)"
    )
    assert "".join(kept) == results[request]["text"]
    own = [n for n, step in enumerate(read_lines(trace), 1) if request in step.get("requests", ())]
    for number in own[:3]:
        expect_step(page, f"line {number} ")
        page.keyboard.press("j")


def test_without_tokens_a_dynamic_tree_is_drawn_and_no_text_is_written(generate, show):
    trace, _ = generate("dynamic:4,3,8")
    assert not {"tokens", "inputs", "drafted_ids", "token_text"} & {k for s in read_lines(trace) for k in s}
    line, step, _ = next(drafts_in(trace))
    page = show(trace, f"#line-{line}")
    expect(page.locator(".tree").first.locator(".node")).to_have_count(1 + 8)
    expect(page.locator(".node.taken")).to_have_count(sum(map(len, step["accepted"])))


def test_tokens_need_a_trace(tiny):
    code, _, error = tiny("generate", "Hello", "--trace-tokens")
    assert (code, "--trace-tokens needs --trace" in error) == (2, True)
