"""These fuzz targets run the real executor on a tiny random model.

Name one as in `--target executor.testing.targets:Cpu`.
"""

import random
from abc import abstractmethod

import attrs

from executor.backends.base import Backend
from executor.backends.cpu import CpuBackend
from executor.backends.cuda import CudaBackend
from executor.backends.reference import ReferenceBackend
from executor.drafters.base import Drafter, Drafts
from executor.engine.assembly import assemble
from executor.engine.drafters import Draft
from executor.models.checkpoint import Checkpoint
from phases import Config, DrafterCapabilities, DraftPlan, Executor
from phases.fuzz import DrafterKind, DrafterSetup, Setup, Target
from phases.toy import Aim

_SIZES = {
    "vocab_size": 24,
    "hidden_size": 32,
    "head_dim": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "eos_token_id": 0,
}


class _Hostile(Drafter):
    """This drafter's random trees may have twins, dead branches, too much depth, too many nodes or none."""

    def __init__(self, wish: DrafterSetup) -> None:
        self.capabilities = DrafterCapabilities(
            supports_trees=wish.supports_trees, max_context=wish.max_context
        )

    def propose(self, plan: DraftPlan) -> Drafts:
        tokens, parents = [], []
        for entry in plan.entries:
            generator = random.Random(str(entry.tokens[:]))
            nodes = range(generator.randrange(entry.rows + 2))
            tokens.append([generator.choice(entry.tokens[-3:]) for _ in nodes])
            parents.append([generator.randrange(-1, node) for node in nodes])
        return Drafts(tokens, parents if self.capabilities.supports_trees else None)


class TinyModel(Target):
    vocab_size = _SIZES["vocab_size"]
    eos_token_ids = frozenset({0})

    def __init__(self, **settings: object) -> None:
        """`settings` are further keys of a `config.json`, such as another `model_type`."""
        self._target, self._stranger = (Checkpoint.random(_SIZES | settings, seed=seed) for seed in (0, 1))

    @abstractmethod
    def backend(self, setup: Setup) -> Backend: ...

    def executor(self, setup: Setup, config: Config) -> Executor:
        runner, _ = assemble(
            self._target,
            None if setup.drafter is None else self._draft(setup.drafter),
            self.backend(setup),
            {
                "shape": config.shape,
                "max_context": config.max_context,
                "max_batch": max(setup.batch_sizes, default=config.max_batch),
                "kv_tokens": config.kv_tokens,
                "page_size": config.page_size,
                "overlap": config.overlap,
                "draft_quantize": None,
            },
        )
        return runner

    def never_rejected(self, setup: Setup) -> bool:
        wish = setup.drafter
        copy = wish is not None and (wish.kind, wish.aim) == (DrafterKind.MODEL, Aim.PERFECT)
        return copy and not self.tolerance and setup.dynamic is None

    def _draft(self, wish: DrafterSetup) -> Draft:
        if wish.kind is DrafterKind.STATELESS:
            return _Hostile(wish) if wish.aim in (Aim.HOSTILE, Aim.NOISY) else "lookup"
        model = self._target if wish.aim is Aim.PERFECT else self._stranger
        description = attrs.evolve(
            model.description, max_context=wish.max_context or model.description.max_context
        )
        model = attrs.evolve(model, description=description)
        return model if wish.kind is DrafterKind.MODEL else [model, "lookup", _Hostile(wish)]


class Reference(TinyModel):
    tolerance = 1e-3

    def backend(self, setup: Setup) -> Backend:
        return ReferenceBackend()


class Cpu(TinyModel):
    """The cpu back end must give identical bits."""

    def backend(self, setup: Setup) -> Backend:
        return CpuBackend(threads=1)


class Cuda(TinyModel):
    tolerance = 0.1

    def backend(self, setup: Setup) -> Backend:
        return CudaBackend(graphs=bool(setup.batch_sizes))
