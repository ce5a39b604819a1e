"""Each case is a sound trace with one thing changed."""

import pytest

from phases import Rule
from phases.check.trace import check_trace
from tests.phases.check.trace.runs import write_trace

HEADER = {
    "max_draft_len": 1,
    "max_total_draft_tokens": 3,
    "supports_trees": True,
    "max_context": 16,
    "pages": 8,
    "reserved_page": 0,
    "sizes": {"vocab_size": 50},
    "weight_layout": "gate-up",
    "kernels": {
        "any": {"phases": ["EXTEND", "DECODE", "TARGET_VERIFY", "DRAFT_EXTEND"], "layout": "gate-up"},
        "cutlass": {"phases": ["EXTEND"]},
        "swapped": {"phases": ["DECODE"], "layout": "up-gate"},
    },
}
SETTINGS = {"scale": 0.125, "window": 4096, "soft_cap": 50.0}
EXTEND, DRAFT_EXTEND, DRAFT, VERIFY, DECODE = range(5)


def forward(rows, **changes):
    attention = {"rows": rows, "settings": [SETTINGS]}
    return [{"kernel": "any", "planned": attention, "ran": attention, **changes}]


def key(position, seed=7):
    return [{"request": "a", "seed": seed, "position": position}]


def sound_steps():
    def step(phase, start, rows, **fields):
        kind = phase.title().replace("_", "") + "Input"
        return {
            "phase": phase,
            "requests": ["a"],
            "starts": [start],
            "rows": [rows],
            "plan_type": kind,
            "state_slots": [{"slot": 1}],
            **fields,
        }

    return [
        step("EXTEND", 0, 4, picked=[1], seed_keys=key(4), pages={"free": 6, "held": 2}),
        step("DRAFT_EXTEND", 0, 5, forwards=forward([5, 1], filler_rows=1, filler_pages=[0])),
        step("DRAFT", 5, 3, draft_lens=[3], drafter_lens=[5], tree=True, seed_keys=key(5)),
        step(
            "VERIFY", 4, 4, draft_lens=[3], runtime_draft_len=3, accepted=[[2]], picked=[2], seed_keys=key(5)
        )
        | {"buffers": {"draft_tokens": [1, 3], "logits": [4, 50], "its_own": [9]}},
        step("DECODE", 6, 1, picked=[1], seed_keys=key(7), forwards=forward([1], state_lens=[6])),
    ]


def findings(tmp_path, steps, **header):
    return check_trace(write_trace(tmp_path / "run.jsonl", steps, **header)).findings


def changed(tmp_path, index, changes, **header):
    steps = sound_steps()[: index + 1]
    steps[index] = {name: value for name, value in (steps[index] | changes).items() if value is not None}
    return findings(tmp_path, steps, **HEADER | header)


def ran_with(**settings):
    return {"forwards": forward([1], ran={"rows": [1], "settings": [SETTINGS | settings]})}


def test_the_sound_trace_passes_every_check_but_lockstep(tmp_path):
    report = check_trace(write_trace(tmp_path / "run.jsonl", sound_steps(), **HEADER))
    assert report.ok
    assert list(report.not_checked) == [Rule.LOCKSTEP]


PRODUCTION_FAILURES = {
    "TensorRT-LLM: warm-up leaves the depth in runtime_draft_len": (
        VERIFY, {"runtime_draft_len": 1, "buffers": None}, "draft-len", "is 1, but the draft has 3 nodes"),
    "TensorRT-LLM: the same, seen from the buffer alone": (
        VERIFY, {"runtime_draft_len": 1, "rows": None, "draft_lens": None}, "buffer-shape",
        "draft_tokens is [1, 3], but is declared as [batch=1, runtime_draft_len=1]"),
    "TensorRT-LLM: the tree guard knows only the two-model mode": (
        DRAFT, {"tree": False}, "capability", "3 nodes, depth 1"),
    "SGLang: planned before padding": (
        DRAFT_EXTEND, {"forwards": forward([5, 1], planned={"rows": [5]})}, "plan-before-run",
        "planned rows [5], but ran [5, 1]"),
    "SGLang: planning skipped": (
        DRAFT_EXTEND, {"forwards": forward([5], planned=None)}, "plan-before-run", "no attention metadata"),
    "SGLang: one input type for draft and draft-extend": (
        DRAFT, {"plan_type": "DraftExtendInput"}, "phase-type", "is 'DraftExtendInput' (line 3)"),
    "FastDeploy: the seed counter advances by one": (
        DECODE, {"seed_keys": key(6)}, "seed-stream", "drew token 7 with the noise of token 6"),
    "FastDeploy: a prefill kernel in decode": (
        DECODE, {"forwards": forward([1], kernel="cutlass")}, "kernel-phase", "cutlass serves only EXTEND"),
    "TGI: window": (DECODE, ran_with(window=None), "plan-before-run", "planned window 4096, but ran None"),
    "a causal block": (DECODE, ran_with(causal=False), "plan-before-run", "causal True, but ran False"),
    "TGI: soft cap": (DECODE, ran_with(soft_cap=30.0), "plan-before-run", "soft_cap 50.0, but ran 30.0"),
    "TGI: scale": (DECODE, ran_with(scale=0.5), "plan-before-run", "scale 0.125, but ran 0.5"),
}  # fmt: skip
OTHER_FAILURES = {
    "no such row": (DRAFT_EXTEND, {"phase": "VERIFY", "rows": None}, "legal-transition", "not to VERIFY"),
    "no such phase": (EXTEND, {"phase": "WARM_UP"}, "legal-transition", "no such phase"),
    "rows without nodes": (VERIFY, {"rows": [5], "buffers": None}, "draft-len", "5 rows for 3 draft nodes"),
    "over budget": (DRAFT, {"rows": [2]}, "draft-len", "3 nodes, for a budget of 2"),
    "over the limit": (DRAFT, {"rows": [4], "draft_lens": [4]}, "draft-len", "max_total_draft_tokens is 3"),
    "past the context": (
        VERIFY, {"starts": [13], "seed_keys": [], "state_slots": None}, "draft-len", "needs 17 slots"),
    "too deep": (VERIFY, {"accepted": [[0, 1]], "picked": [3]}, "draft-len", "at most 1 deep"),
    "no such node": (VERIFY, {"accepted": [[3]]}, "draft-len", "accepted [3] of 3 nodes"),
    "a header's size": (VERIFY, {"buffers": {"logits": [4, 64]}}, "buffer-shape", "vocab_size=50"),
    "a lost dimension": (VERIFY, {"buffers": {"tree_mask": [1, 4]}}, "buffer-shape", "width=4, width=4"),
    "uncounted": (DRAFT_EXTEND, {"forwards": forward([5, 1], filler_rows=0)}, "padding", "6 rows for 5"),
    "stray filler": (DRAFT_EXTEND, {"forwards": forward([5], filler_pages=[0, 3])}, "padding", "pages [3]"),
    "a leak": (EXTEND, {"pages": {"free": 4, "held": 2, "cached": 1}}, "page-ledger", "pool of 8"),
    "a drafter behind": (DRAFT, {"drafter_lens": [4]}, "caught-up", "seen 4 of 5"),
    "a weight layout": (DECODE, {"forwards": forward([1], kernel="swapped")}, "kernel-phase", "up-gate"),
    "an unknown kernel": (DECODE, {"forwards": forward([1], kernel="new")}, "kernel-phase", "not among"),
    "a first draw": (EXTEND, {"seed_keys": key(0)}, "seed-stream", "token 4"),
    "a draft's draw": (DRAFT, {"seed_keys": key(6)}, "seed-stream", "token 5"),
    "a moving seed": (DECODE, {"seed_keys": key(7, seed=11)}, "seed-stream", "had seed 7, now 11"),
    "no bonus token": (VERIFY, {"picked": [1]}, "one-commit", "1 tokens for 1 accepted"),
    "a stale state": (DECODE, {"forwards": forward([1], state_lens=[5])}, "state-commit", "cover [5] tokens"),
    "a draft's state": (DRAFT, {"forwards": [{"state_lens": [6]}]}, "state-commit", "start at [5]"),
    "another's slot": (DECODE, {"requests": ["b"]}, "state-commit", "slot 1, which holds request a"),
    "a lost token": (
        DECODE, {"starts": [5], "seed_keys": [], "forwards": None, "state_slots": None}, "one-commit",
        "starts at 5, but"),
    "the engine's own": (DECODE, {"violation": {"rule": "its-own", "detail": "3 > 2"}}, "its-own", "3 > 2"),
}  # fmt: skip
CASES = PRODUCTION_FAILURES | OTHER_FAILURES


@pytest.mark.parametrize(("index", "changes", "rule", "numbers"), CASES.values(), ids=CASES)
def test_a_failure_is_named_with_its_line_and_numbers(tmp_path, index, changes, rule, numbers):
    if "phase" in changes:
        changes = changes | {"plan_type": None}
    (finding,) = changed(tmp_path, index, changes)
    assert (finding.rule, finding.line) == (rule, index + 2)
    assert numbers in str(finding)


def on_slots(phase, request, start, rows, slot, **fields):
    use = {"slot": slot} | {name: fields.pop(name) for name in ("load", "save") if name in fields}
    spans = {"requests": [request], "starts": [start], "rows": [rows], "state_slots": [use]}
    return {"phase": phase, **spans, **fields}


@pytest.mark.parametrize(
    ("hit", "details"), [(5, []), (4, ["request b starts at 4, but slot 9 has 5 tokens"])]
)
def test_slots_alone_show_a_state_that_was_saved_at_an_unaligned_chunk_end(tmp_path, hit, details):
    steps = [on_slots("EXTEND", "a", 0, 5, 1), on_slots("EXTEND", "a", 5, 2, 1, save=9)]
    steps.append(on_slots("EXTEND", "b", hit, 3, 2, load=9))
    assert [finding.detail for finding in findings(tmp_path, steps)] == details


@pytest.mark.parametrize(
    ("load", "details"), [(1, []), (2, ["request a starts at 7, but slot 2 has 4 tokens"])]
)
def test_slots_alone_show_a_plain_round_that_reads_the_state_from_before_a_verify(tmp_path, load, details):
    steps = [on_slots("EXTEND", "a", 0, 4, 1), {"phase": "DRAFT"}]
    steps += [
        on_slots("VERIFY", "a", 4, 4, 1, save=2, picked=[3]),
        on_slots("DECODE", "a", 7, 1, 1, load=load),
    ]
    assert [finding.detail for finding in findings(tmp_path, steps)] == details


def test_a_slot_that_a_failed_step_wrote_is_not_judged(tmp_path):
    steps = [on_slots("EXTEND", "a", 0, 4, 1), on_slots("EXTEND", "a", 4, 2, 1, error="lost")]
    assert not findings(tmp_path, [*steps, on_slots("EXTEND", "a", 4, 2, 1)])


def test_a_tree_needs_a_drafter_that_supports_it(tmp_path):
    assert [finding.rule for finding in changed(tmp_path, DRAFT, {}, supports_trees=False)] == ["capability"]


def test_a_phase_keeps_its_type(tmp_path):
    steps = [{"phase": "DECODE", "outcome_type": kind} for kind in ("Result", "OverlapResult")]
    assert [(finding.rule, finding.line) for finding in findings(tmp_path, steps)] == [("phase-type", 3)]


def test_any_one_field_may_be_missing(tmp_path):
    for field in {name for step in sound_steps() for name in step} - {"phase"}:
        steps = [{name: value for name, value in step.items() if name != field} for step in sound_steps()]
        assert not findings(tmp_path, steps, **HEADER), field
    for field in HEADER:
        header = {name: value for name, value in HEADER.items() if name != field}
        assert not findings(tmp_path, sound_steps(), **header), field


def test_phases_alone_check_only_transitions(tmp_path):
    report = check_trace(write_trace(tmp_path / "run.jsonl", [{"phase": s["phase"]} for s in sound_steps()]))
    assert report.ok
    assert report.checked == (Rule.LEGAL_TRANSITION,)
    assert {name.split()[0] for name in report.not_checked} == set(Rule) - {Rule.LEGAL_TRANSITION}
    assert "needs plan_type or outcome_type" in str(report)


def test_a_header_may_bring_its_own_machine(tmp_path):
    header = {"transitions": {"fill": ["send"], "send": []}, "buffers": {"send": {"kv": ["batch", "layers"]}}}
    send = {"phase": "send", "rows": [3], "sizes": {"layers": 2}, "buffers": {"kv": [1, 2]}}
    assert not findings(tmp_path, [{"phase": "fill"}, send], **header)
    steps = [send | {"buffers": {"kv": [1, 3]}}, {"phase": "fill"}]
    assert [f.rule for f in findings(tmp_path, steps, **header)] == ["buffer-shape", "legal-transition"]


def on_ranks(*ranks):
    longest = max(map(len, ranks))
    return [
        {"rank": r, "phase": own[n]} for n in range(longest) for r, own in enumerate(ranks) if n < len(own)
    ]


ROUND = ["EXTEND", "DRAFT", "VERIFY", "DRAFT_EXTEND"]


def test_sglang_an_idle_rank_leaves_the_sequence(tmp_path):
    (finding,) = findings(tmp_path, on_ranks([*ROUND, "DRAFT"], [*ROUND[:3], "IDLE", "IDLE"]))
    assert str(finding) == (
        "line 9: lockstep broken in IDLE on rank 1: ran IDLE as step 3, but rank 0 ran DRAFT_EXTEND (line 8)"
    )


def test_a_rank_that_stops_or_never_starts(tmp_path):
    (finding,) = findings(tmp_path, on_ranks(ROUND, ROUND[:3]))
    assert (finding.rule, finding.line, finding.detail) == (
        "lockstep",
        7,
        "rank 1 stopped after 3 of 4 steps",
    )
    assert not findings(tmp_path, on_ranks(ROUND, ROUND[:3]), overlap=True)
    assert findings(tmp_path, on_ranks(ROUND, ROUND[:2]), overlap=True)
    assert "rank 1 stopped after 0" in findings(tmp_path, on_ranks(ROUND), ranks=2)[0].detail


def sglang_steps(*forwards, rank=0):
    return [{"rank": rank, "phase": f"ForwardMode.{mode}", "model": model} for mode, model in forwards]


SGLANG_RUN = [
    ("EXTEND", "target"), ("EXTEND", "draft"), ("DECODE", "draft"), ("DECODE", "draft"),
    ("TARGET_VERIFY", "target"), ("DRAFT_EXTEND_V2", "draft"), ("TARGET_VERIFY", "target"),
    ("DRAFT_EXTEND", "draft"), ("MIXED", "target"), ("SPLIT_PREFILL", "target"), ("DLLM_EXTEND", "target"),
    ("PREBUILT", "target"), ("DECODE", "target"), ("IDLE", "target"),
]  # fmt: skip


def test_every_forward_mode_is_understood(tmp_path):
    assert not findings(tmp_path, sglang_steps(*SGLANG_RUN), engine="SGLang")
    skipped = sglang_steps(*SGLANG_RUN[:3], ("EXTEND", "target"))
    assert "DRAFT leads to VERIFY, DECODE, not" in findings(tmp_path, skipped, engine="sglang")[0].detail


def test_mixed_is_a_phase_of_its_own_where_the_header_defines_it(tmp_path):
    transitions = {"EXTEND": ["MIXED", "DECODE"], "MIXED": ["MIXED"], "DECODE": ["EXTEND"]}
    steps = [{"phase": phase} for phase in ("EXTEND", "MIXED", "ForwardMode.MIXED", "DECODE")]
    (finding,) = findings(tmp_path, steps, transitions=transitions)
    assert finding.detail == "MIXED leads to MIXED, not to DECODE"
    assert not findings(tmp_path, steps)


def test_an_idle_sglang_rank_must_join_every_forward(tmp_path):
    busy, idle = sglang_steps(*SGLANG_RUN), sglang_steps(*(("IDLE", m) for _, m in SGLANG_RUN), rank=1)
    assert not findings(tmp_path, busy + idle, engine="sglang")
    del idle[5]
    (finding,) = findings(tmp_path, busy + idle, engine="sglang")
    assert finding.rule == "lockstep"
    assert "ran the target model as step 5, but rank 0 ran the draft model" in finding.detail
