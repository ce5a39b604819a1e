"""Runs of the production loop over the toy executor, and traces written by hand."""

import json
import random
from pathlib import Path

from phases import Chain, Config, Loop, SamplingParams, StaticTree
from phases.check.trace import TraceWriter
from phases.toy import EOS, Aim, HeadDrafter, ModelDrafter, Script, ToyDrafter, ToyExecutor, ToyModel

# The first release wrote this file. Never regenerate it.
VERSION_1 = Path(__file__).with_name("version-1.jsonl")
TREE = StaticTree([[0], [1], [0, 0]])
DRAFTERS = {"none": lambda *_, **__: None, "lookup": ToyDrafter, "model": ModelDrafter, "head": HeadDrafter}


def make_loop(drafter=None, *, rank=0, executor=ToyExecutor, table=None, hybrid=False, **settings):
    config = Config(**{"max_context": 40, "pages": 20, "page_size": 2, "shape": TREE, **settings})
    tables = [table] if table else []
    model = ToyModel(ends=False, recurrent=hybrid, windows=(3,) * hybrid)
    return Loop(executor(config, drafter, model, batch_sizes=(2, 4)), config, *tables, rank=rank)


def advance(loops):
    votes = [loop.vote() for loop in loops]
    return [event for loop in loops for event in loop.advance(votes)]


def drain(*loops):
    while any(loop.busy for loop in loops):
        advance(loops)


def stormy_run(seed, kind, overlap, watch, *, ranks=2, steps=120, mixed=False, hybrid=False):
    """Requests come, end, are aborted, fail and are preempted, at random. `watch(loop)` is called first."""
    rng = random.Random(seed)
    # Lookup reads tokens on the host, so it cannot overlap.
    drafter = DRAFTERS[kind](
        rng.choice([Aim.NOISY, Aim.HOSTILE]),
        supports_trees=rng.random() < 0.7,
        supports_overlap=kind != "lookup",
        recurrent=hybrid,
    )
    settings = {"pages": rng.choice([7, 20]), "chunk_tokens": 3, "shape": rng.choice([TREE, Chain(2)])}
    if hybrid:
        settings |= {"hybrid": True, "prefix_cache": True, "save_interval": 4, "resume_margin": 1}
    loops = [
        make_loop(
            drafter, rank=rank, overlap=overlap, mixed=mixed, max_batch=3, eos_token_ids={EOS}, **settings
        )
        for rank in range(ranks)
    ]
    for loop in loops:
        watch(loop)
    load = rng.choice([0.05, 0.2])
    for _ in range(steps):
        for loop in loops:
            if rng.random() < load:
                params = SamplingParams(
                    max_tokens=rng.randint(1, 9),
                    temperature=rng.choice([0, 0.8]),
                    seed=rng.randrange(99),
                    speculate=rng.random() < 0.7,
                )
                most = 2 if hybrid else 11  # With so few tokens, prompts meet in the cache.
                loop.submit([rng.randint(1, most) for _ in range(rng.randint(1, 7))], params)
            active = list(loop.scheduler.active)
            if active and rng.random() < 0.06:
                loop.abort(rng.choice(active))
            if active and rng.random() < 0.08:
                scripts = [Script(fault="launch"), Script(fault="wait"), Script(end={active[0]: 1})]
                loop.executor.script = rng.choice(scripts)
        advance(loops)
    drain(*loops)


def record(path, loop, *prompts, max_tokens=8, include_tokens=False):
    with path.open("w") as file:
        TraceWriter(file, include_tokens=include_tokens).attach(loop)
        for prompt in prompts:
            loop.submit(prompt, SamplingParams(max_tokens=max_tokens, temperature=0.8, seed=7))
        drain(loop)
    return path


def write_trace(path, steps, **header):
    with path.open("w") as file:
        file.write(json.dumps({"specphase_trace": 1, **header}) + "\n")
        file.writelines(json.dumps(step) + "\n" for step in steps)
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
