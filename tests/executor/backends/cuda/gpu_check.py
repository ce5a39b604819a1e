"""Runs `make gpu-check` on the stand-ins, with small models. Its speeds mean nothing here."""

import contextlib
import os
import sys

import attrs
import torch

from benchmarks.gpu_check.command import main
from benchmarks.gpu_check.rig import Rig
from tests.executor.backends.cuda.stand_in import StandInGpu, install

VOCABULARIES = ("vocab_size", "vocab_size_per_layer_input", "draft_vocab_size")
WIDTHS = ("hidden_size", "intermediate_size", "moe_intermediate_size")
LIMITS = dict.fromkeys(VOCABULARIES + WIDTHS, 128) | {"num_attention_heads": 2, "num_key_value_heads": 2}
LIMITS |= {"num_experts": 2, "num_local_experts": 2, "num_experts_per_tok": 2, "top_k_experts": 2}


@attrs.define(slots=False)
class StandInRig(Rig):
    capability: tuple = (9, 0)

    module = "tests.executor.backends.cuda.gpu_check"
    vocab_size, max_batch, batch_sizes = 128, 2, (1, 2)
    prompt_tokens, timed_tokens, turns = 8, 4, 1
    profiled = torch.profiler.ProfilerActivity.CPU

    def gpu(self):
        install()
        return StandInGpu(capability=self.capability)

    def name(self):
        return "stand-ins for compute capability {}.{}".format(*self.capability)

    def count_gpus(self):
        return 2

    def refusing_hidden_waits(self):
        return contextlib.nullcontext()

    def sized(self, settings):
        # An EAGLE-3 head taps three layers of the 8B shape, so that keeps the least that it can.
        limits = LIMITS | {"num_hidden_layers": 2 if settings["num_hidden_layers"] == 16 else 7}
        return {key: min(value, limits[key]) if key in limits else value for key, value in settings.items()}

    def prompts(self, *lengths):
        return super().prompts(*(min(length, 40) for length in lengths))


if __name__ == "__main__":
    sys.exit(main(StandInRig(tuple(map(int, os.environ.get("CAPABILITY", "9.0").split("."))))))
