"""These fuzz targets run the real executor on a tiny random model, and hold it to transformers.

Name one as in `--target executor.testing.targets:Cpu`.
"""

import functools
import random
from abc import abstractmethod
from collections.abc import Sequence

import attrs
import torch

from executor.backends.base import Backend
from executor.backends.cpu import CpuBackend
from executor.backends.cuda import CudaBackend
from executor.backends.reference import ReferenceBackend
from executor.drafters.base import Drafter, Drafts
from executor.engine.assembly import assemble
from executor.engine.drafters import Draft
from executor.engine.pools import SAVES_OF_A_CHAT
from executor.models.checkpoint import Checkpoint
from executor.models.head import Head
from executor.testing.oracles import HeadOracle, ModelOracle
from executor.testing.ranking import Ranking
from phases import Config, DrafterCapabilities, DraftPlan, DynamicTree, Executor, Proposal, SamplingParams
from phases.fuzz import DrafterKind, DrafterSetup, Property, Setup, Target
from phases.fuzz.failures import BrokenError
from phases.host.shapes import lineage
from phases.toy import Aim, Output
from phases.toy.oracle import up_to_the_ending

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
_DELTA_NET = {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_WINDOW = {"model_type": "gemma3_text", "sliding_window": 3, "sliding_window_pattern": 2}
_RESUME_MARGIN = Config(max_context=2, pages=1).resume_margin  # The executor's pools allow for this one.
_HEAD = _SIZES | {"num_hidden_layers": 1, "eagle_aux_hidden_state_layer_ids": [0, 1]}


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
    oracle_tolerance = 0.1  # A logit may lie this far from the one that transformers computes in float32.

    def __init__(self, **settings: object) -> None:
        """`settings` are further keys of a `config.json`, such as another `model_type`."""
        self._target, self._stranger = (Checkpoint.random(_SIZES | settings, seed=seed) for seed in (0, 1))
        self._oracle = ModelOracle(self._target, _SIZES | settings, self.oracle_tolerance)
        self._strangers_oracle = ModelOracle(self._stranger, _SIZES | settings, self.oracle_tolerance)
        self._heads_oracle = HeadOracle(Head.random(_HEAD), _HEAD, self._oracle)

    @abstractmethod
    def backend(self, setup: Setup) -> Backend: ...

    def config(self, setup: Setup) -> Config:
        """The loop may use fewer slots and window pages than the executor has, but no more."""
        return attrs.evolve(
            super().config(setup),
            saved_states=min(setup.saved_states, SAVES_OF_A_CHAT * setup.max_batch),
            resume_margin=min(setup.resume_margin, _RESUME_MARGIN),
            window_requests=setup.window_requests and min(setup.window_requests, setup.max_batch),
        )

    def executor(self, setup: Setup, config: Config) -> Executor:
        description, max_batch = self._target.description, max(setup.batch_sizes, default=config.max_batch)
        if description.recurrences or any(description.kv_values_by_window):
            max_batch = max(
                max_batch, config.max_batch
            )  # Each request needs a slot, and room for its window.
        runner, _ = assemble(
            self._target,
            None if setup.drafter is None else self._draft(setup.drafter),
            self.backend(setup),
            {
                "shape": config.shape,
                "max_context": config.max_context,
                "max_batch": max_batch,
                "chunk_tokens": config.chunk_tokens,
                "prefix_cache": config.prefix_cache,
                "kv_tokens": config.kv_tokens,
                "page_size": config.page_size,
                "overlap": config.overlap,
                "draft_quantize": None,
            },
        )
        return runner

    def plain(self, setup: Setup, prompt: Sequence[int], params: SamplingParams) -> Output:
        """The executor's own run gives the exact bits, once transformers has vouched for each token."""
        own = super().plain(setup, prompt, params)
        tokens = [*prompt, *own.token_ids]
        records = [own.logprobs[index] if own.logprobs else None for index in range(len(own.token_ids))]
        ranking = Ranking(prompt, params, self.eos_token_ids, self.oracle_tolerance)
        rows = self._oracle.run(tokens[:-1])[0][len(prompt) - 1 :]
        for position, (logits, record) in enumerate(zip(rows, records, strict=False), len(prompt)):
            token, where = tokens[position], f"alone after {tokens[:position]}"
            if better := ranking.surely_better(token, logits.tolist(), tokens[:position]):
                raise BrokenError(
                    Property.SAME_TOKENS, f"{where} came {token}; transformers prefers {better}"
                )
            if record:
                logprobs = logits.log_softmax(0)
                given = [record.logprob, *(value for _, value in record.top)] * 2
                by_id = logprobs[[token, *(each for each, _ in record.top)]]
                by_rank = logprobs.topk(params.logprobs or 0).values
                expected = torch.cat([by_id, by_id[:1], by_rank])
                if (
                    len(given) != len(expected)
                    or torch.tensor(given).dist(expected, torch.inf) > 2 * ranking.tolerance
                ):
                    raise BrokenError(Property.SAME_LOGPROBS, f"{where} came {record}, not {by_id.tolist()}")
        picks = zip(own.token_ids, records, strict=True)
        return up_to_the_ending(picks, self.config(setup), len(prompt), params, self.decode)

    def wrong_draft(self, setup: Setup, plan: DraftPlan, proposal: Proposal) -> str | None:
        """A node must rank among its parent's candidates as high as the shape says."""
        drafts, shape = proposal.handle, plan.shape
        if setup.drafter is None or not isinstance(drafts, Drafts):
            return None
        model = self._oracle if setup.drafter.aim is Aim.PERFECT else self._strangers_oracle
        oracles: dict[str, ModelOracle | HeadOracle] = {"model": model, "eagle3": self._heads_oracle}
        for row, entry in enumerate(plan.entries):
            if (oracle := oracles.get(proposal.sources[entry.request])) is None:
                continue
            text, tokens = entry.tokens[:], torch.as_tensor(drafts.tokens)[row].tolist()
            chain = range(-1, entry.rows)
            parents = chain if drafts.parents is None else torch.as_tensor(drafts.parents)[row].tolist()
            ranking = Ranking(
                text[: entry.prompt_len], entry.params, self.eos_token_ids, self.oracle_tolerance
            )
            after = functools.cache(functools.partial(oracle.next_logits, text))
            for node in range(proposal.counts[entry.request]):
                above = tuple(tokens[each] for each in lineage(parents, parents[node]))
                if (logits := after(above)) is None:
                    continue
                better = ranking.surely_better(tokens[node], logits.tolist(), [*text, *above])
                # A dynamic tree keeps each parent's best children, in order.
                elder_siblings = list(parents[:node]).count(parents[node])
                if len(better) > (
                    elder_siblings if isinstance(shape, DynamicTree) else shape.paths[node][-1]
                ):
                    detail = f"drafts {tokens[node]} after {list(above)}, where transformers prefers {better}"
                    return f"request {entry.request} {detail}"
        return None

    def never_rejected(self, setup: Setup) -> bool:
        wish = setup.drafter
        copy = wish is not None and (wish.kind, wish.aim) == (DrafterKind.MODEL, Aim.PERFECT)
        return copy and not self.tolerance and setup.dynamic is None

    def _draft(self, wish: DrafterSetup) -> Draft:
        if wish.kind is DrafterKind.STATELESS:
            return _Hostile(wish) if wish.aim in (Aim.HOSTILE, Aim.NOISY) else "lookup"
        context = wish.max_context or self._target.description.max_context
        network: Checkpoint | Head
        if wish.kind is DrafterKind.HEAD:
            network = Head.random(_HEAD | {"max_position_embeddings": context})
        else:
            model = self._target if wish.aim is Aim.PERFECT else self._stranger
            network = attrs.evolve(model, description=attrs.evolve(model.description, max_context=context))
        return [network, "lookup", _Hostile(wish)] if wish.aim is Aim.HOSTILE else network


class Reference(TinyModel):
    tolerance = oracle_tolerance = 1e-3

    def backend(self, setup: Setup) -> Backend:
        return ReferenceBackend()


class Cpu(TinyModel):
    """The cpu back end must give identical bits."""

    def backend(self, setup: Setup) -> Backend:
        return CpuBackend(threads=1)


class CpuHybrid(Cpu):
    """A gated delta net comes before a layer of attention, in the target and in a model that drafts."""

    def __init__(self) -> None:
        super().__init__(**_DELTA_NET)


class CpuWindowed(Cpu):
    """A layer with a window of 3 comes before one with full attention."""

    def __init__(self) -> None:
        super().__init__(**_WINDOW)


class Cuda(TinyModel):
    tolerance = 0.1

    def backend(self, setup: Setup) -> Backend:
        return CudaBackend(graphs=bool(setup.batch_sizes))
