"""MTP heads against transformers' `MtpModel`. A wrong head leaves the text right, so these compare logits."""

import json
import logging
import shutil

import attrs
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import save_file

from executor import Checkpoint, Engine, SamplingParams
from executor.engine.pretrained import open_pretrained
from executor.models.description import Description
from executor.models.head import MtpHead
from executor.models.heads import mtp
from executor.runner.runner import Runner
from phases import Chain, DynamicTree, InvalidInputError
from tests.executor.drafters.guesses import (
    TOLERANCES,
    assert_same_bits_however_it_runs,
    drafted_errors,
    errors,
    guesses_of,
)
from tests.executor.heads import HOT
from tests.executor.models import mtp_checkpoints as saved
from tests.executor.models.families import FAMILIES, SIZES
from tests.executor.models.nvfp4_checkpoints import load, store
from tests.executor.models.quantized_checkpoints import write_fp8
from tests.executor.models.test_checkpoints import edit
from tests.executor.tiny import BACKENDS, TARGET, TREE, tiny_engine, tokens


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return saved.save_with_head(tmp_path_factory.mktemp("mtp"), "qwen3_5", tie_word_embeddings=False)


@pytest.fixture(scope="module")
def oracle(directory):
    return saved.oracle_of(*saved.read_by_transformers(directory))


def one_request(backend, model, oracle, **options):
    engine = tiny_engine(
        backend, Checkpoint.open(model), draft="mtp", max_batch=1, **{"shape": Chain(3)} | options
    )
    guesses, (result,), _ = guesses_of(
        engine, [[5, 9, 2, 7]], SamplingParams(max_tokens=8, temperature=3, seed=3)
    )
    assert result.stats.drafted
    return errors(guesses, oracle)


@pytest.mark.parametrize(
    ("backend", "shape", "overlap"),
    [("reference", DynamicTree(3, 2, 6), False), ("cpu", TREE, False), ("cuda", Chain(3), True)],
)
@pytest.mark.slow
def test_every_guess_is_the_oracles(directory, oracle, backend, shape, overlap):
    options = {"shape": shape, "overlap": overlap}
    assert (
        drafted_errors(backend, Checkpoint.open(directory), "mtp", oracle, **options)[-1]
        < TOLERANCES[backend]
    )


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_next"])
def test_a_head_with_experts_is_the_oracles(tmp_path, family):
    oracle = saved.oracle_of(*saved.read_by_transformers(saved.save_with_head(tmp_path, family)))
    edit(tmp_path / "config.json", mtp_num_hidden_layers=None)  # Qwen3-Next's config does not say.
    assert one_request("reference", tmp_path, oracle)[-1] < TOLERANCES["reference"]


@pytest.mark.parametrize(("family", "backend"), [("qwen3_5", "cpu"), ("qwen3_5_moe", "reference")])
def test_a_head_in_a_gguf_file_is_the_oracles(tmp_path, family, backend):
    oracle = saved.oracle_of(*saved.write_gguf_with_head(path := tmp_path / "model.gguf", family, Type.Q8_0))
    assert one_request(backend, path, oracle)[-1] < 2 * TOLERANCES[backend]


@pytest.mark.slow
def test_a_quantised_head_is_the_oracles(tmp_path):
    """As in Qwen's own FP8 files, `fc` is left as floats."""
    decoded = write_fp8(
        quantised := tmp_path / "fp8", "qwen3_5_moe", shared_expert_intermediate_size=256, **saved.WITH_HEAD
    )
    store(floats := shutil.copytree(quantised, tmp_path / "floats"), decoded)
    config = json.loads((floats / "config.json").read_text())
    (floats / "config.json").write_text(
        json.dumps({k: config[k] for k in config.keys() - {"quantization_config"}})
    )
    oracle = saved.oracle_of(*saved.read_by_transformers(saved.make_last_layer_a_head(floats)))
    assert load(saved.make_last_layer_a_head(quantised))["mtp.layers.0.self_attn.q_proj.weight"].itemsize == 1
    for backend in ("cpu", "cuda"):
        assert one_request(backend, quantised, oracle)[-1] < 2 * TOLERANCES[backend]


def test_no_guess_depends_on_how_the_request_runs(directory):
    assert_same_bits_however_it_runs(Checkpoint.open(directory), "mtp", TREE)


SWAP = "op.Save(1), op.Restore(1, (range(hidden, 2 * hidden), range(hidden))), op.Linear("
MISTAKES = {
    "the unnormed state is fed back": (mtp.describe, "op.Tap(),", "op.Tap(op.RESIDUAL),"),
    "the target's state is unnormed": (Description.tapped_at_the_end, "Tap()", "Tap(RESIDUAL)"),
    "the halves are swapped": (mtp.describe, "op.Linear(", SWAP),
    "the layer is off by one": (MtpHead.pair_with, "tapped_at_the_end()", "tapped([1])"),
    "features of rejected tokens are kept": (Runner._compact, "if features is not None:", "if False:"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_planted_mistake_shows(directory, oracle, plant, mistake):
    plant(*MISTAKES[mistake])
    engine = tiny_engine("cpu", Checkpoint.open(directory), draft="mtp", shape=TREE)
    assert errors(guesses_of(engine, [[9, 8] * 6], HOT)[0], oracle)[-1] > 2 * TOLERANCES["cpu"]


@pytest.mark.slow
def test_a_fitted_head_reaches_the_oracles_accepted_length(directory, tmp_path):
    target, head = saved.read_by_transformers(directory)
    generator = torch.Generator().manual_seed(0)
    prompts, params = (
        torch.randint(61, (28, 3), generator=generator),
        SamplingParams(max_tokens=17, temperature=0),
    )
    texts = torch.cat(
        [
            prompts,
            torch.tensor(
                tokens(
                    tiny_engine("cpu", Checkpoint.open(directory), max_batch=28).generate(
                        prompts.tolist(), params
                    )
                )
            ),
        ],
        1,
    )
    states = target.requires_grad_(False).model(texts[4:, :-2], use_cache=False).last_hidden_state
    optimizer = torch.optim.Adam(head.layers.parameters(), 5e-3)
    for _ in range(20):
        after = saved.step(head, states, texts[4:, 1:-1])
        again = saved.step(head, after[:, :-1], texts[4:, 2:-1])
        logits, labels = (
            head.shared_head(torch.cat([after, again], 1)),
            torch.cat([texts[4:, 2:], texts[4:, 3:]], 1),
        )
        torch.nn.functional.cross_entropy(logits.mT, labels).backward()
        optimizer.step()
        optimizer.zero_grad()
    names = {f"{theirs}.weight": f"{name}.weight" for name, (theirs, _) in saved.NAMES.items()}
    fitted = {
        f"mtp.{names.get(n, n.replace('mtp_block', 'layers.0'))}": t
        for n, t in head.layers[0].state_dict().items()
    }
    store(shutil.copytree(directory, tmp_path / "fitted"), load(directory) | fitted)

    oracle, rounds, accepted = saved.oracle_of(target, head.requires_grad_(False)), 0, 0
    for text in map(tuple, texts[:8].tolist()):
        length = 4
        while length < len(text) - 1:
            depth = 0
            while depth < min(3, len(text) - length - 1):
                if oracle(text[:length], text[length : length + depth]).argmax() != text[length + depth]:
                    break
                depth += 1
            rounds, accepted, length = rounds + 1, accepted + depth, length + depth + 1
    engine = tiny_engine("reference", Checkpoint.open(tmp_path / "fitted"), draft="mtp", shape=Chain(3))
    stats = [result.stats for result in engine.generate(prompts[:8].tolist(), params)]
    ours = 1 + sum(each.accepted for each in stats) / sum(each.drafts for each in stats)
    assert ours == pytest.approx(1 + accepted / rounds, rel=0.02)
    assert 1.5 < ours < 3.5


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_embedding_and_the_output_head_are_held_once(backend):
    """With this many tokens, `cpu` adds its cheap head, which takes little more than 2 bits a weight."""
    config = SIZES | FAMILIES["qwen3_5"] | {"vocab_size": 8192, "tie_word_embeddings": False}
    opened = BACKENDS[backend]()
    target, head = MtpHead().pair_with(Checkpoint.random(config | {"mtp_num_hidden_layers": 1}))
    table_bytes, ends = 2 * 8192 * 128, (target.description.embedding, target.description.output_head)
    assert opened.weight_bytes(head.description, None) < table_bytes / 2
    first = opened.load(target.description, target.open_weights())
    description = attrs.evolve(head.description, only_drafts=True)
    second = opened.load(description, head.open_weights(), opened.draft_quantization, target=first)
    if backend == "cpu":
        assert (
            table_bytes / 8 < second.weight_bytes - opened.weight_bytes(description, "int8") < table_bytes / 4
        )
    elif backend == "cuda":
        assert all(second.layers._fused[weight,] is first.layers._fused[weight,] for weight in ends)
    else:
        assert all(second._weights[weight] is first._weights[weight] for weight in ends)


def test_auto_finds_a_head_in_a_shard_and_needs_no_other_shard_for_that(directory, tmp_path, caplog):
    caplog.set_level(logging.INFO, "specphase")
    shutil.copy(directory / "config.json", tmp_path)
    tensors = {f"model.{name}" if "mtp" in name else name: t for name, t in load(directory).items()}
    shards = {name: f"{'mtp' in name}.safetensors" for name in tensors}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    save_file({name: t for name, t in tensors.items() if "mtp" in name}, tmp_path / "True.safetensors")
    assert (
        open_pretrained(tmp_path, "auto")[1]
        == open_pretrained(tmp_path, ["auto"])[1]
        == ["lookup", MtpHead()]
    )
    assert "drafting with lookup and mtp" in caplog.text
    assert open_pretrained(tmp_path, ["auto", "mtp"])[1] == ["lookup", "mtp"]

    save_file({name: t for name, t in tensors.items() if "mtp" not in name}, tmp_path / "False.safetensors")
    (result,) = Engine.from_pretrained(tmp_path, draft="auto", shape=Chain(2)).generate([[5, 6]], HOT)
    assert "mtp" in result.stats.by_drafter


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"mtp_num_hidden_layers": 0}, {}, "saved without its MTP head"),
        ({"mtp_num_hidden_layers": 2}, {}, "has 2 layers"),
        ({}, {"mtp.fc.weight": None}, r"lacks 1 tensor\(s\), such as mtp\.fc\.weight"),
        ({}, {"mtp.fc.weight": torch.zeros(128, 128)}, r"mtp\.fc\.weight.*\(128, 256\)"),
        ({}, {"mtp.embed_tokens.weight": torch.zeros(61, 128)}, "embed_tokens.*no use"),
    ],
)
def test_a_head_that_cannot_draft_is_refused_by_name_and_passed_over_by_auto(
    directory, tmp_path, settings, tensors, message
):
    spoiled = shutil.copytree(directory, tmp_path / "spoiled")
    edit(spoiled / "config.json", **settings)
    store(spoiled, {name: t for name, t in (load(spoiled) | tensors).items() if t is not None})
    with pytest.raises(InvalidInputError, match=message):
        Engine.from_pretrained(spoiled, draft="mtp")
    assert open_pretrained(spoiled, "auto")[1] == ["lookup"]


def test_a_model_of_another_family_has_no_head():
    with pytest.raises(InvalidInputError, match="has no MTP head"):
        tiny_engine("cpu", TARGET, draft="mtp")
