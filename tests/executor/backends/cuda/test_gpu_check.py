"""A few of the checks of `make gpu-check` run on the stand-ins. `gpu_check.py` beside this file runs all."""

import json
from unittest import mock

import pytest

from benchmarks.gpu_check import command, drafters, parts, quantized
from executor.backends.kernel_table import KERNELS
from executor.models.description import Precision
from tests.executor.backends.cuda.gpu_check import StandInRig

FAMILIES = ("qwen3_5", "qwen3_5_moe", "gemma4", "gemma4 with experts", "gpt_oss", "lfm2")


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow
def test_a_family_matches_the_reference_in_every_phase(name):
    figures = parts.PARTS["families"](StandInRig())[f"{name}, tree"]()
    assert figures["passed"], figures
    assert figures["accepted_of_drafted"][0][0] > 0


@pytest.mark.parametrize("name", ["MtpHead, chain", "dflash2, tree"])
@pytest.mark.slow
def test_a_head_drafts_inside_graphs_with_one_wait_a_round(name):
    figures = parts.PARTS["drafters"](StandInRig())[f"{name}, in graphs"]()
    assert figures["passed"], figures
    assert (figures["eager_without_prompts"], figures["waits"]) == ({}, figures["rounds"])


def test_no_drafter_format_or_kernel_lacks_a_case():
    assert sorted(drafters.CASES) == sorted(drafters.NAMES)
    descriptions = [model.description for model in quantized.stored_models(StandInRig())]
    assert {description.precision for description in descriptions} == set(Precision)
    for entry in (entry for entry in KERNELS if entry.backend == "cuda"):
        assert any(entry.unfit(own, "cuda", entry.gpus.first) is None for own in descriptions), entry


def test_a_killed_run_loses_nothing_and_can_be_resumed(monkeypatch, tmp_path):
    path, rig, ran = tmp_path / "report.json", StandInRig(), []

    def check(name, error=None):
        def run():
            ran.append(name)
            if error and ran.count(name) == 1:
                raise error
            return {}

        return run

    def verdicts():
        checks = json.loads(path.read_text())["checks"]
        return {name: figures["passed"] for part in checks.values() for name, figures in part.items()}

    second = {"b": check("b"), "c": check("c", KeyError), "d": check("d", KeyboardInterrupt), "e": check("e")}
    monkeypatch.setattr(command, "PARTS", {"first": lambda _: {"a": check("a")}, "second": lambda _: second})
    monkeypatch.setattr(command, "gc", mock.Mock())
    assert command.run_part(rig, "first", path)
    with pytest.raises(KeyboardInterrupt):
        command.run_part(rig, "second", path)
    assert verdicts() == {"a": True, "b": True, "c": False, "d": False, "e": False}
    assert command.run_part(rig, "second", path, resume=True)
    assert ("".join(ran), all(verdicts().values())) == ("abcdcde", True)
