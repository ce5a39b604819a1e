"""Each family, from a checkpoint that transformers saved, on every back end."""

import functools

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig

from executor import Checkpoint, SamplingParams
from executor.backends.cpu import CpuBackend, instruction_sets
from executor.backends.reference import ReferenceBackend
from executor.models.families import FAMILIES as SUPPORTED
from executor.models.families import decoder_of
from phases import AttentionSettings, Chain, DynamicTree, InvalidInputError, Phase
from tests.executor.backends.cuda.stand_in import stand_in_backend
from tests.executor.models.families import FAMILIES, IDS, SIZES, build, row_errors, their_logits
from tests.executor.models.logits import logits_of
from tests.executor.test_conformance import GREEDY, SAMPLED, SecondBranch, assert_same_output
from tests.executor.tiny import PROMPTS, STRANGER, TREE, tiny_engine, tokens

every_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(family):
        model, directory = build(family), tmp_path_factory.mktemp(family)
        model.save_pretrained(directory)
        return Checkpoint.open(directory), their_logits(model)

    return save


def test_no_family_is_left_out():
    assert {own["model_type"].removesuffix("_text") for own in FAMILIES.values()} == SUPPORTED.keys()


@pytest.mark.parametrize(
    ("family", "window"),
    [(name, None) for name in SUPPORTED]
    + [(name, 9) for name, family in SUPPORTED.items() if "sliding_window" in family.defaults],
)
def test_keys_that_are_left_out_have_transformers_values(family, window):
    given = {"use_sliding_window": True, "sliding_window": window} if window else {}
    family += "_text" * (f"{family}_text" in CONFIG_MAPPING)
    if (bare := decoder_of({"model_type": family})).experts:  # All layers' experts take seconds to list.
        assert bare.config.num_hidden_layers == AutoConfig.for_model(family).num_hidden_layers
        given["num_hidden_layers"] = 4
    completed = AutoConfig.for_model(family, **given).to_dict()
    ours, theirs = (
        decoder_of(config).whole_model() for config in ({"model_type": family, **given}, completed)
    )
    assert ours == theirs


@every_family
def test_logits_match_transformers_past_the_window(saved, family):
    checkpoint, expected = saved(family)
    assert (logits_of(ReferenceBackend(), checkpoint, IDS) - expected).abs().max() < 1e-3


@every_family
@pytest.mark.parametrize("backend", ["cuda", *instruction_sets()])
def test_the_fast_back_ends_round_but_agree(saved, family, backend):
    checkpoint, expected = saved(family)
    backend = stand_in_backend() if backend == "cuda" else CpuBackend(threads=2, isa=backend)
    errors = row_errors(logits_of(backend, checkpoint, IDS), expected)
    # At a near-tie, rounding sends a row to another expert, which changes it wholly.
    description = checkpoint.description
    assert (errors.median() if description.mixtures else errors.max()) < 0.02 * description.layers


@every_family
@pytest.mark.slow
def test_speculation_on_cpu_changes_no_bit(saved, family):
    (target, _), params = saved(family), [SAMPLED, GREEDY, SAMPLED]
    plain = tiny_engine("cpu", target, max_batch=1, prefix_cache=False).generate(PROMPTS, params)
    for options in (
        {"draft": target, "draft_quantize": "int4", "shape": DynamicTree(6, 3, 12), "kv_tokens": 48},
        {"draft": SecondBranch(plain), "shape": TREE, "chunk_tokens": 3},
        {"draft": target, "shape": Chain(7), "overlap": True},
    ):
        engine = tiny_engine(CpuBackend(threads=2), target, **options)
        assert_same_output("cpu", results := engine.generate(PROMPTS, params), plain)
        assert sum(result.stats.accepted for result in results) > 10
    assert_same_output("cpu", again := engine.generate(PROMPTS[-1:], params[-1]), plain[-1:])
    assert again[0].stats.cached_tokens > 0


@pytest.mark.parametrize("backend", ["reference", "cuda"])
@pytest.mark.parametrize("family", ["mistral", "gemma2"])
@pytest.mark.slow
def test_a_tree_nodes_window_follows_its_position(saved, family, backend):
    """The accepted path runs through rows 2, 5 and 6, at depths 1, 2 and 3."""
    target, _ = saved(family)
    plain = tiny_engine(backend, target, max_batch=1).generate(PROMPTS, GREEDY)
    results = tiny_engine(backend, target, draft=SecondBranch(plain), shape=TREE).generate(PROMPTS, GREEDY)
    assert_same_output(backend, results, plain)
    assert max(result.stats.accepted for result in results) >= 9


def test_every_forward_runs_with_the_configs_window_cap_and_scale(saved):
    engine, steps = tiny_engine("cpu", saved("gemma2")[0], draft=STRANGER), []
    engine.observe(steps.append)
    tokens(engine.generate(PROMPTS, SamplingParams(max_tokens=4)))
    targets = [step for step in steps if step.row.target in (Phase.EXTEND, Phase.DECODE, Phase.VERIFY)]
    scale = torch.tensor(20**-0.5).item()  # The kernels take it in float32.
    assert {step.outcome.report.forwards[0].ran.settings for step in targets} == {
        (AttentionSettings(scale, 5, 2.0), AttentionSettings(scale, None, 2.0))
    }


def test_experts_may_be_stored_stacked(tmp_path):
    model = build("qwen3_moe")
    model.save_pretrained(tmp_path, save_original_format=False)
    assert b"experts.gate_up_proj" in (tmp_path / "model.safetensors").read_bytes()
    logits = logits_of(ReferenceBackend(), Checkpoint.open(tmp_path), IDS)
    assert (logits - their_logits(model)).abs().max() < 1e-3


def test_cpu_reads_only_the_experts_that_are_routed_to(tmp_path):
    """With equal scores the lowest experts win, and the others are poisoned."""
    model = build("granitemoe")
    for layer in model.model.layers:
        layer.block_sparse_moe.router.weight.zero_()
    model.save_pretrained(tmp_path / "clean")
    for layer in model.model.layers:
        layer.block_sparse_moe.experts.gate_up_proj[3:] = torch.nan
    model.save_pretrained(tmp_path / "poisoned")
    clean, poisoned = (
        logits_of(CpuBackend(), Checkpoint.open(tmp_path / n), IDS) for n in ("clean", "poisoned")
    )
    assert torch.equal(clean, poisoned)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen2", {"model_type": "qwen2_moe"}, "architecture 'qwen2_moe' is not supported; these are: llama"),
        ("qwen2", {"model_type": ["qwen2"]}, "is not supported"),
        ("qwen2", {"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ("qwen3", {"layer_types": ["full_attention", "chunked_attention"]}, "layer_types"),
        ("qwen3", {"attention_bias": "false"}, "attention_bias must be true or false"),
        ("qwen3", {"rms_norm_eps": "1e-6"}, "rms_norm_eps"),
        ("qwen3", {"rope_parameters": {"rope_type": "linear"}}, "factor"),
        ("qwen3", {"rope_parameters": 3}, "rope_parameters"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("qwen3_moe", {"mlp_only_layers": 1}, "mlp_only_layers"),
        ("mistral", {"sliding_window": 0}, "sliding_window"),
        ("gemma2", {"hidden_activation": "gelu"}, "hidden_activation='gelu'"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma2", {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar"),
        ("granitemoe", {"num_experts_per_tok": 7}, "num_experts_per_tok .* from 1 to 6"),
        ("granitemoe", {"logits_scaling": 0}, "logits_scaling"),
        ("granitemoe", {"num_local_experts": 10**9}, "num_local_experts"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ("qwen3", {"partial_rotary_factor": 0.3}, "must turn an even number of dimensions, not 19"),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": "4"}}, "rope settings are not valid"),
        ("qwen3", {"rope_parameters": {"rope_type": "linear", "factor": 0}}, "not finite"),
        ("qwen3_5", {"text_config": 3}, "text_config must be a JSON object"),
        ("qwen3_5", {"linear_num_key_heads": 3}, "must divide linear_num_value_heads"),
        ("qwen3_5", {"num_attention_heads": 10**12}, "num_attention_heads"),
        ("qwen3_next", {"linear_num_value_heads": 10**12}, "linear_num_value_heads"),
        ("gemma3", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "must hold the settings of"),
        ("gemma4-small", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4-small", {"num_kv_shared_layers": 3}, "no layer that writes the KV of full_attention"),
        ("gemma4-small", {"vocab_size_per_layer_input": 60}, "vocab_size_per_layer_input"),
        ("gemma4-small", {"per_layer_config": {"01": {"skip": ["mlp"]}}}, "per_layer_config with 'skip'"),
        ("gemma4-experts", {"top_k_experts": None}, "top_k_experts"),
        ("gpt_oss", {"swiglu_limit": None}, "swiglu_limit"),
        ("lfm2", {"block_ff_dim": "wide"}, "intermediate_size"),
    ],
)
def test_a_config_that_cannot_run_is_named(family, changes, message):
    with pytest.raises(InvalidInputError, match=message):
        Checkpoint.random(SIZES | FAMILIES[family] | changes)
