"""After an update, an engine is as one that was loaded with the new weights."""

import asyncio
import functools
import threading
import weakref

import attrs
import pytest
import torch
from gguf import GGMLQuantizationType

from executor import AsyncEngine, Checkpoint, Engine, Head
from executor.backends.cpu import CpuBackend, formats
from executor.models.weights import Weight
from executor.sampling.sampler import Sampler
from phases import InvalidInputError, Phase
from tests.executor.backends.cuda.stand_in import stand_in_backend
from tests.executor.models.families import FAMILIES, SIZES, build
from tests.executor.models.gguf_files import write_gguf
from tests.executor.models.nvfp4_checkpoints import load, store, write_compressed_tensors
from tests.executor.models.quantized_checkpoints import write
from tests.executor.tiny import CONFIG, STRANGER, TARGET, drain
from tests.executor.training.changing import PARAMS, PROMPT, fresh_output, options, output, tensors_of, train

NORM, QUERIES = "model.norm.weight", "model.layers.0.self_attn.q_proj.weight"
# Between them, these have every operation, stacked experts, renamed tensors and modules that are never read.
VARIED = "qwen3_next", "gpt_oss", "gemma4-small", "granitemoe", "lfm2"


@pytest.mark.parametrize(
    ("family", "backend", "quantize"),
    [
        *((family, "cpu", None) for family in VARIED),
        *(("qwen2", "cpu", quantize) for quantize in CpuBackend.quantizations),
        ("qwen3_5", "reference", None),
        ("gpt_oss", "cuda", None),
    ],
)
@pytest.mark.slow
def test_it_equals_a_fresh_engine_on_the_saved_weights(tmp_path, family, backend, quantize):
    model = build(family)
    with Engine.from_model(model, **options(backend, quantize=quantize)) as engine:
        before = output(engine)
        train(model)
        assert output(engine, cache_salt="other") == before, "the engine has weights of its own"
        engine.update_weights(model.state_dict())
        assert engine.pool.cached == 0
        assert before != output(engine) == fresh_output(model, tmp_path, backend, quantize=quantize)
        assert (
            backend != "cuda"
            or engine.backend.replayed[Phase.DECODE] > 0 == engine.backend.eager[Phase.DECODE]
        )


@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_some_weights_may_change_alone_and_a_tied_head_stands_for_the_embedding(tmp_path, backend):
    model = build("qwen2")
    with Engine.from_model(model, **options(backend)) as engine:
        names = (
            "lm_head.weight",
            "model.layers.1.self_attn.k_proj.weight",
            "model.layers.0.self_attn.v_proj.bias",
        )
        engine.update_weights((name, model.get_parameter(name).neg_()) for name in names)
        assert output(engine) == fresh_output(model, tmp_path, backend)


def test_a_refusal_changes_nothing():
    good = tensors_of(STRANGER)
    faults = [
        ({"model.layers.2.mlp.up_proj.weight": good[QUERIES]}, "such as model.layers.2.mlp.up_proj.weight"),
        ({NORM: torch.ones(65)}, rf"{NORM} in the update is F32 \(65,\); the config needs floats \(64,\)"),
        ({NORM: torch.ones(64, dtype=torch.int64)}, "is I64"),
        ({NORM: torch.ones(64, device="meta")}, "meta device"),
        ({NORM: [1.0] * 64}, "names and tensors"),
    ]
    with Engine(TARGET, **options()) as engine:
        before, cached = output(engine), engine.pool.cached
        for fault, message in faults:
            with pytest.raises(InvalidInputError, match=message):
                engine.update_weights(good | fault)
        for tensors, more, message in (
            ([*good.items(), (NORM, torch.ones(64))], {}, "twice"),
            ({}, {}, "none of"),
            (torch.nn.Linear(1, 1), {}, "not Linear"),
            (good, {"drafter": True}, "no drafter"),
        ):
            with pytest.raises(InvalidInputError, match=message):
                engine.update_weights(tensors, **more)
        assert engine.pool.cached == cached > 0
        engine.submit(PROMPT, attrs.evolve(PARAMS, cache_salt="other"))
        engine.step()
        with pytest.raises(InvalidInputError, match="unfinished"):
            engine.update_weights(good)
        assert drain(engine)[-1].result.logprobs == before[1]


def test_a_tied_head_must_equal_the_embedding():
    tensors = (model := build("qwen2")).state_dict()
    with Engine.from_model(model, **options()) as engine, pytest.raises(InvalidInputError, match="ties them"):
        engine.update_weights(tensors | {"lm_head.weight": -tensors["lm_head.weight"]})


def test_an_engine_never_runs_on_half_an_update(monkeypatch):
    engine = Engine(TARGET, **options())
    monkeypatch.setattr(formats, "pack", lambda *_: [0] * 2**62)
    with pytest.raises(MemoryError):
        engine.update_weights(tensors_of(STRANGER))
    with pytest.raises(InvalidInputError, match="closed"):
        output(engine)


def test_no_tensor_is_kept_and_matrices_stay_where_they_are():
    model = build("qwen2")
    with Engine.from_model(model, **options()) as engine:
        place = functools.partial(engine.loop.executor.target.weights.matrix, Weight(QUERIES, (128, 128)))
        before, watched = place(), [weakref.ref(own.untyped_storage()) for own in model.parameters()]
        engine.update_weights(model.state_dict())
        del model
        assert not any(reference() is not None for reference in watched)
        assert place() == before


def flipped(tensors):
    """This changes the codes, the scales and the norms of a quantised checkpoint, and keeps them valid."""
    changed = {name: t.view(torch.uint8).flip(0).view(t.dtype) for name, t in tensors.items() if t.dim() == 2}
    return tensors | changed | {name: t * 2 for name, t in tensors.items() if "global_scale" in name}


@pytest.mark.parametrize(
    ("case", "gpu"), [("awq", None), ("awq", (8, 0)), ("nvfp4", None), ("nvfp4", (10, 0))], ids=str
)
@pytest.mark.slow
def test_a_quantised_checkpoint_takes_tensors_in_its_own_scheme(tmp_path, case, gpu):
    def opened():
        backend = stand_in_backend(capability=gpu) if gpu else "cpu"
        return Engine.from_pretrained(tmp_path, **options(backend))

    if case == "nvfp4":
        write_compressed_tensors(tmp_path, "qwen3_moe", num_hidden_layers=1, num_experts=2)
    else:
        write(case, tmp_path)
    tensors, description = flipped(load(tmp_path)), Checkpoint.open(tmp_path).description
    floats = {w.name: torch.ones(w.shape) for w in description.weights}
    with opened() as engine:
        before = output(engine)
        if gpu:
            one = {name: t for name, t in tensors.items() if ".up_proj." in name}
            for wrong, message in ((floats, "own scheme"), (one, "change together")):
                with pytest.raises(InvalidInputError, match=message):
                    engine.update_weights(wrong)
            assert output(engine, cache_salt="other") == before
        engine.update_weights(tensors)
        store(tmp_path, tensors)
        with opened() as fresh:
            assert before != output(engine) == output(fresh)


def test_a_gguf_file_takes_floats_under_transformers_names(tmp_path):
    write_gguf(path := tmp_path / "a.gguf", model := build("llama-biased"), GGMLQuantizationType.Q8_0)
    with Engine.from_pretrained(path, **options()) as engine:
        engine.update_weights(train(model).state_dict())
        assert output(engine) == fresh_output(model, tmp_path / "saved")
    write_gguf(path := tmp_path / "b.gguf", model := build("qwen3_5"))
    with Engine.from_pretrained(path, **options()) as engine, pytest.raises(InvalidInputError, match="order"):
        engine.update_weights(model.state_dict())


def drafters_logits(engine):
    """Output says nothing of a drafter, so this gives every logit that it drafts from."""
    seen, choose = [], Sampler.choose
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Sampler, "choose", lambda own, x, *a, **k: (seen.append(x.clone()), choose(own, x, *a, **k))[1]
        )
        output(engine)
    return torch.cat(seen)


WIDE = {"vocab_size": 8192}  # A quantised drafter then has a cheap head.
GEMMA = SIZES | FAMILIES["gemma4-experts"] | {"enable_moe_block": False}
DSPARK = {
    "architectures": ["Qwen3DSparkModel"], "model_type": "qwen3", "block_size": 3, "target_layer_ids": [1, 4],
    "mask_token_id": 60, "markov_rank": 8, "markov_head_type": "rnn", "enable_confidence_head": True,
}  # fmt: skip
ASSISTANT = {"model_type": "gemma4_assistant", "backbone_hidden_size": 128, "text_config": GEMMA}


@pytest.mark.parametrize(
    ("config", "draft", "backend"),
    [
        (SIZES | FAMILIES["qwen3_5"] | WIDE | {"mtp_num_hidden_layers": 1}, lambda: "mtp", "cpu"),
        (GEMMA, lambda: Head.random(ASSISTANT), "cpu"),
        (CONFIG, lambda: "self:0", "cpu"),
        (CONFIG, lambda: "self:0", "cuda"),
    ],
    ids=["borrowed matrices", "borrowed KV", "own layers", "own layers in graphs"],
)
def test_a_drafter_follows_the_target_that_it_borrows_from(config, draft, backend):
    old, new = Checkpoint.random(config), Checkpoint.random(config, seed=1)
    with (
        Engine(old, draft=draft(), **options(backend)) as engine,
        Engine(attrs.evolve(new, open_mtp=old.open_mtp), draft=draft(), **options(backend)) as fresh,
    ):
        before = drafters_logits(engine)
        engine.update_weights(tensors_of(new))
        assert (after := drafters_logits(engine)).equal(drafters_logits(fresh))
        assert not after[0].equal(before[0])


@pytest.mark.parametrize("kind", ["model", "head", "block"])
def test_a_drafter_is_updated_apart_from_its_target(kind):
    target, config = Checkpoint.random(CONFIG | WIDE | {"num_hidden_layers": 7}), CONFIG | WIDE
    if kind != "model":
        config |= {"num_hidden_layers": 1} | (DSPARK if kind == "block" else {})
        old, new = (Head.random(config, seed=seed) for seed in (1, 2))
    else:
        old, new = (Checkpoint.random(config, seed=seed) for seed in (1, 2))
    tensors = new.open_tensors() if kind != "model" else tensors_of(new)
    with Engine(target, draft=old, **options()) as engine, Engine(target, draft=new, **options()) as fresh:
        before = drafters_logits(engine)
        if kind == "head":
            with pytest.raises(InvalidInputError, match="d2t cannot change"):
                engine.update_weights(tensors | {"d2t": tensors["d2t"] + 1}, drafter=True)
        engine.update_weights(tensors, drafter=True)
        assert (after := drafters_logits(engine)).equal(drafters_logits(fresh))
        assert not after[0].equal(before[0])


def test_under_asyncio_earlier_requests_end_on_the_old_weights_and_later_ones_wait():
    with Engine(TARGET, **options()) as old, Engine(STRANGER, **options()) as new:
        expected = [output(old)[1], output(new)[1], []]
    may_go = threading.Event()
    held = attrs.evolve(PARAMS, logits_processors=[lambda _, __, logits: may_go.wait(60) and logits])

    async def result_of(stream):
        return [event.result async for _, event in stream][-1]

    async def run():
        engine = AsyncEngine(Engine(TARGET, **options(max_batch=4)))
        streams = [await engine.submit([(PROMPT, held)])]
        updates = [engine.update_weights(own) for own in (tensors_of(STRANGER), {}, tensors_of(TARGET))]
        good, bad, cancelled = map(asyncio.create_task, updates)
        await asyncio.sleep(0)
        cancelled.cancel()
        streams += [await engine.submit([(PROMPT, PARAMS)]) for _ in range(2)]
        streams[2].abort()
        may_go.set()
        await good
        with pytest.raises(InvalidInputError, match="none of"):
            await bad
        assert [(await result_of(stream)).logprobs for stream in streams] == expected

        may_go.clear()
        await engine.submit([(PROMPT, held)])
        late = asyncio.create_task(engine.update_weights(tensors_of(TARGET)))
        await asyncio.sleep(0)
        waiting, closing = await engine.submit([(PROMPT, PARAMS)]), asyncio.create_task(engine.close())
        await asyncio.sleep(0)
        may_go.set()
        await closing
        with pytest.raises(InvalidInputError, match="closed"):
            await late
        assert (await result_of(waiting)).finish_reason == "abort"

    asyncio.run(asyncio.wait_for(run(), 120))
