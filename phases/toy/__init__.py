"""An exact toy model follows the executor protocol, for tools and tests that must not load torch."""

from phases.toy.drafters import Aim, AssistantDrafter, BlockDrafter, HeadDrafter, ModelDrafter, ToyDrafter
from phases.toy.executor import Script, ToyExecutor
from phases.toy.faults import InjectedFaultError
from phases.toy.model import EOS, VOCAB_SIZE, ToyModel, decode
from phases.toy.oracle import Output, plain_output

__all__ = [
    "EOS", "VOCAB_SIZE", "Aim", "AssistantDrafter", "BlockDrafter", "HeadDrafter", "InjectedFaultError",
    "ModelDrafter", "Output", "Script", "ToyDrafter", "ToyExecutor", "ToyModel", "decode", "plain_output",
]  # fmt: skip
