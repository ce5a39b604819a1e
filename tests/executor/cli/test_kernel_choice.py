import json

import pytest
from typer.testing import CliRunner

from executor.cli import app
from phases import InvalidInputError


def run(*arguments):
    return CliRunner().invoke(app, ["check", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def nvfp4(tmp_path):
    """Its configs, and no weights."""
    settings = {"model_type": "qwen3_moe", "num_hidden_layers": 2, "num_experts": 6, "num_experts_per_tok": 2}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    return tmp_path


@pytest.mark.parametrize(
    ("options", "extend", "decode"),
    [
        (["--backend", "CPU"], "cpu [Gate, Up]", "cpu [Gate, Up]"),
        (["--gpu", "10.0"], "cutlass-nvfp4 [Up, Gate]", "cutedsl-nvfp4-swapped [Up, Gate]"),
        (["--gpu", "8.0"], "grouped-mm-eager [Gate, Up], dequantised", "batched-mm [Gate, Up], dequantised"),
        (
            ["--gpu", "10.3", "--kernels", "cutlass-nvfp4"],
            "cutlass-nvfp4 [Up, Gate]",
            "cutlass-nvfp4 [Up, Gate]",
        ),
    ],
)
def test_it_prints_a_models_kernels(nvfp4, options, extend, decode):
    summary, _, *rows = run("--model", nvfp4, "--ranks", 3, *options).output.splitlines()
    assert summary.endswith("NVFP4 weights, 2 of 6 experts for each token, 2 on each of 3 ranks")
    assert [" ".join(row.split()) for row in rows] == [
        f"EXTEND {extend}",
        f"DECODE {decode}",
        f"VERIFY {decode}",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--ranks", 4], "6 experts do not divide among 4 ranks"),
        (["--gpu", "sm90"], "--gpu takes a compute capability such as 9.0"),
        (["--gpu", "7.5"], "no kernel is left for EXTEND"),
        (["--gpu", "9.0", "--backend", "cpu"], "--gpu is for the cuda back end"),
        (["--gpu", "10.0", "--kernels", "cutedsl-nvfp4"], "kernel-phase: no kernel is left for EXTEND"),
        (["--pages", 3], "--pages applies to the model checker, not to --model"),
    ],
)
def test_a_model_that_cannot_run_so_is_refused(nvfp4, options, message):
    with pytest.raises(InvalidInputError, match=message):
        run("--model", nvfp4, *options)


@pytest.mark.parametrize(
    ("settings", "gpu", "kernel", "size"),
    [
        # Llama's default sizes give 6.48 billion weights in the layers, and 0.26 billion around them.
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "9.0", "deepgemm-fp8 [Gate, Up]", "6.5"),
        (
            {"quant_method": "fp8", "weight_block_size": [128, 128]},
            "8.9",
            "cublas [Gate, Up], dequantised",
            "12.6",
        ),
        ({"quant_method": "awq", "group_size": 128}, "8.0", "tinygemm-int4 [Gate, Up]", "3.6"),
    ],
)
def test_it_says_whether_a_gpu_keeps_the_weights_quantised(tmp_path, settings, gpu, kernel, size):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "quantization_config": settings})
    )
    _, device, *rows = run("--model", tmp_path, "--gpu", gpu).output.splitlines()
    assert f"the weights take {size} GiB or more" in device
    assert {" ".join(row.split()[1:]) for row in rows} == {kernel}
