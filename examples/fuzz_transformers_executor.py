"""A fuzz target for an executor that is only greedy, on a tiny random Llama.

specphase fuzz --target examples.fuzz_transformers_executor:GreedyTarget
"""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from examples.transformers_executor import TransformersExecutor
from phases import Config, Executor
from phases.fuzz import Setup, Target, strategies


class GreedyTarget(Target):
    vocab_size = 16
    eos_token_ids = frozenset({0})
    without = strategies.EXECUTOR_OPTIONS  # It takes the argmax of the raw logits, and gives no logprobs.

    def __init__(self) -> None:
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = LlamaConfig.from_dict({"vocab_size": self.vocab_size, "initializer_range": 0.5, **sizes})
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.model = LlamaForCausalLM(config).double().eval()  # Doubles leave no near-ties to allow for.

    def executor(self, setup: Setup, config: Config) -> Executor:
        return TransformersExecutor(self.model)
