"""Target and drafter both pick through this one sampler, in every phase."""

from collections.abc import Mapping, Sequence

import attrs
import torch
from torch import Tensor

from executor.backends.base import Backend
from executor.backends.gumbel import Draws, drawn_from, noise
from executor.backends.picks import DrawSettings, Picks
from executor.sampling.constraints import Constraints
from executor.sampling.hooks import apply_hooks
from executor.sampling.processors import Histories, process
from executor.sampling.rows import Rows, Uncommitted
from phases.contract.noise import noise_key
from phases.contract.reports import SeedKey
from phases.plans import Entry

RIVALS = 8  # A draft's chances are shared out among this many candidates.
LEAST_LOG_CHANCE = -50


@attrs.frozen(eq=False)
class Samples:
    """Samples hold the target's picks, and what was really used to draw them."""

    tokens: Tensor  # [rows]
    noise_keys: Tensor | None  # It is [rows], or None if every request is greedy.
    seed_keys: tuple[SeedKey, ...]
    failures: Mapping[int, str]  # It says, by row, why a processor or a constraint left nothing to choose.
    logits: Tensor  # [rows, vocab]. Logprobs come from these. Each request's are raw or processed.


@attrs.frozen
class Sampler:
    backend: Backend
    vocab_size: int
    eos_token_ids: frozenset[int]
    constraints: Constraints
    histories: Histories = attrs.field(factory=Histories)

    def sample(
        self, logits: Tensor, entries: Sequence[Entry], counts: Sequence[int], uncommitted: Uncommitted | None
    ) -> Samples:
        """Pick the target's token for each row. The logits have `counts[i]` rows of entry i."""
        rows, failures = Rows(self.backend, entries, counts, uncommitted), dict[int, str]()
        edited = self._edited(logits, rows, failures)
        if picks := self._fused(edited, rows, 1):
            tokens, keys = picks.tokens[:, 0], picks.keys
        else:
            draws = self._draws(rows)
            tokens, keys = self.backend.choose(edited, draws, 1)[:, 0], None if draws is None else draws.keys
        modes = [entry.params.logprobs is not None and entry.params.logprobs_mode for entry in entries]
        if any(wanted := [mode == "processed_logprobs" for mode in modes]):
            draws = self._draws(rows)
            processed = edited if draws is None else drawn_from(edited, draws, tokens)
            logits = processed.where(rows.spread(wanted, torch.bool)[:, None], logits)
        seed_keys = tuple(
            SeedKey(entry.request, entry.seed, self._position(entry) + entry.tokens_in_flight)
            for entry in entries
            if not entry.params.greedy
        )
        return Samples(tokens, keys, seed_keys, failures, logits)

    def choose(
        self,
        logits: Tensor,
        entries: Sequence[Entry],
        counts: Sequence[int],
        uncommitted: Uncommitted | None = None,
        candidates: int = 1,
    ) -> Tensor:
        """Give a drafter [rows, candidates] token ids, best first, drawn as the target would draw them."""
        rows = Rows(self.backend, entries, counts, uncommitted)
        logits = self._edited(logits, rows)
        if picks := self._fused(logits, rows, candidates):
            return picks.tokens
        return self.backend.choose(logits, self._draws(rows), candidates)

    def rank(
        self,
        logits: Tensor,
        entries: Sequence[Entry],
        counts: Sequence[int],
        uncommitted: Uncommitted | None,
        candidates: int,
    ) -> tuple[Tensor, Tensor]:
        """Do as `choose` does, and add the log of each candidate's chance of being the target's pick.

        The target adds the same noise, so that chance depends on the margins after noise, in units of logits.
        """
        rows = Rows(self.backend, entries, counts, uncommitted)
        logits, count = self._edited(logits, rows), min(max(candidates, RIVALS), self.vocab_size)
        if picks := self._fused(logits, rows, count):
            tokens, scores = picks.tokens, picks.scores
        else:
            draws = self._draws(rows)
            tokens = self.backend.choose(logits, draws, count)
            scores = logits.gather(1, tokens)
            if draws is not None:
                scores = (scores + draws.temperature[:, None] * noise(draws.keys, tokens)).cummin(1).values
        log_chances = scores.log_softmax(1)[:, :candidates].nan_to_num(LEAST_LOG_CHANCE)
        return tokens[:, :candidates], log_chances.clamp_(min=LEAST_LOG_CHANCE)

    def release(self, request: int) -> None:
        self.constraints.release(request)
        self.histories.release(request)

    def _edited(self, logits: Tensor, rows: Rows, failures: dict[int, str] | None = None) -> Tensor:
        logits = process(logits, rows, self.eos_token_ids, self.histories)
        return apply_hooks(logits, rows, self.constraints, {} if failures is None else failures)

    def _position(self, entry: Entry) -> int:
        """Noise follows the position of the token that is drawn, so no counter can drift from it."""
        return len(entry.tokens)

    def _top_k(self, entry: Entry) -> int:
        return entry.params.top_k if 0 < entry.params.top_k < self.vocab_size else self.vocab_size

    def _fused(self, logits: Tensor, rows: Rows, count: int) -> Picks | None:
        """Picks in the back end's fused kernels, if it has any that take this many candidates."""
        if (fused := self.backend.fused_sampler) is None or count > fused.max_count:
            return None
        if all(entry.params.greedy for entry in rows.entries):
            return fused.pick(logits, count)
        visible = None if rows.uncommitted is None else rows.uncommitted.visible
        return fused.pick(logits, count, list(map(self._settings, rows.entries)), rows.counts, visible)

    def _settings(self, entry: Entry) -> DrawSettings:
        params, position = entry.params, self._position(entry)
        temperature = 0.0 if params.greedy else params.temperature
        return DrawSettings(entry.seed, position, self._top_k(entry), temperature, params.min_p, params.top_p)

    def _draws(self, rows: Rows) -> Draws | None:
        params = [entry.params for entry in rows.entries]
        if all(p.greedy for p in params):
            return None
        # A row's depth is known only on the device, so each request gets a key for every depth.
        depths = range(1 + (0 if rows.uncommitted is None else rows.uncommitted.visible.shape[1]))
        keys = [[noise_key(e.seed, self._position(e) + depth) for depth in depths] for e in rows.entries]

        def option(values: Sequence[float], off: float, dtype: torch.dtype = torch.float32) -> Tensor | None:
            return None if all(value == off for value in values) else rows.spread(values, dtype)

        top_k = list(map(self._top_k, rows.entries))
        return Draws(
            keys=self.backend.upload(keys)[rows.owners, rows.depths],
            temperature=rows.spread([0.0 if p.greedy else p.temperature for p in params]),
            min_p=option([p.min_p for p in params], 0),
            top_k=option(top_k, self.vocab_size, torch.int64),
            top_p=option([p.top_p for p in params], 1),
        )
