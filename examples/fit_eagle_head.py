"""Fit a small EAGLE-3 head on a model's own text, and check the engine's acceptance against its accuracy.

    python examples/fit_eagle_head.py my-head

The head here is plain torch, and its features come from transformers. Neither shares code with the engine,
so a wrong tap, shift or position in the engine would show as fewer accepted tokens than predicted.
"""

import json
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModel, LlamaConfig
from transformers.models.llama import modeling_llama as llama

from executor import Engine, SamplingParams
from phases import Chain

LENGTH = 64  # Tokens in each text, with its prompt.
DRAFT_VOCAB_SIZE = 2048
TRAINED_DEPTH, CHECKED_DEPTH = 2, 3
OPENINGS = (
    "The history of {} begins",
    "Here is a short introduction to {}.",
    "Why do people care about {}?",
    "A teacher explained {} to the class:",
    "Three facts about {}:",
    "The main problem with {} is",
    "Once upon a time, a girl who loved {}",
    "To get started with {}, you",
)
TOPICS = (
    "music, farming, chess, medicine, rivers, painting, trains, cooking, astronomy, football, poetry, "
    "computers, forests, money, sailing, chemistry, dancing, bridges, weather, languages, birds, sleep, "
    "photography, mountains, law, robots, coffee, theatre, electricity, horses, maps, geometry, cities, "
    "swimming, books, insects, trade, films, oceans, writing, running, physics, dogs, schools, cars, "
    "bread, deserts, history"
)
HELD_OUT_TOPICS = "gardening, volcanoes, tennis"


class Head(nn.Module):
    """Its state dict is a checkpoint in the original EAGLE-3 layout, less the embedding, which it borrows."""

    d2t: Tensor

    def __init__(self, config: Any) -> None:
        super().__init__()
        hidden, self.config = config.hidden_size, config
        self.fc = nn.Linear(3 * hidden, hidden, bias=False)
        self.midlayer: Any = llama.LlamaDecoderLayer(config, 0)
        self.midlayer.hidden_norm = llama.LlamaRMSNorm(hidden, config.rms_norm_eps)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * hidden, outputs, bias=False))
        self.norm = llama.LlamaRMSNorm(hidden, config.rms_norm_eps)
        self.lm_head = nn.Linear(hidden, DRAFT_VOCAB_SIZE, bias=False)
        self.rotary = llama.LlamaRotaryEmbedding(config)
        self.register_buffer("d2t", torch.zeros(DRAFT_VOCAB_SIZE, dtype=torch.int64))

    @property
    def token_ids(self) -> Tensor:
        return self.d2t + torch.arange(DRAFT_VOCAB_SIZE)

    def forward(self, features: Tensor, embeddings: Tensor, depth: int) -> Tensor:
        """Teacher-forced [depth, texts, LENGTH, draft vocab]: step s of row i guesses token i + s + 2."""
        layer, attention, state = self.midlayer, self.midlayer.self_attn, self.fc(features)
        mask = torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()
        keys, values, logits = [], [], []
        for step in range(depth):
            x = torch.cat(
                [layer.input_layernorm(embeddings.roll(-1 - step, 1)), layer.hidden_norm(state)], -1
            )
            query, key, value = (
                project(x).unflatten(-1, (-1, self.config.head_dim)).transpose(1, 2)
                for project in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            turns = self.rotary(x, torch.arange(step, step + LENGTH)[None])
            query, key = llama.apply_rotary_pos_emb(query, key, *turns)
            keys.append(key)
            values.append(value)
            attended = nn.functional.scaled_dot_product_attention(
                query, torch.cat(keys, 2), torch.cat(values, 2), mask, enable_gqa=True
            )
            state = state + attention.o_proj(attended.transpose(1, 2).flatten(2))
            state = state + layer.mlp(layer.post_attention_layernorm(state))
            logits.append(self.lm_head(self.norm(state)))
            # A later step sees the text, and its own row of each step since.
            mask = torch.cat([mask, torch.eye(LENGTH, dtype=torch.bool)], 1)
        return torch.stack(logits)


def prompts_on(topics: str, engine: Engine) -> list[list[int]]:
    assert engine.tokenizer is not None
    texts = (opening.format(topic) for topic in topics.split(", ") for opening in OPENINGS)
    return [engine.tokenizer.encode(text) for text in texts]


def complete(engine: Engine, prompts: list[list[int]]) -> tuple[Tensor, int]:
    """Greedy texts [prompts, LENGTH], and how many draft tokens were accepted on the way."""
    params = [SamplingParams(max_tokens=LENGTH - len(p), temperature=0, ignore_eos=True) for p in prompts]
    results = engine.generate(prompts, params)
    texts = [[*prompt, *result.token_ids] for prompt, result in zip(prompts, results, strict=True)]
    return torch.tensor(texts), sum(result.stats.accepted for result in results)


@torch.no_grad()
def features_of(target: Any, texts: Tensor) -> Tensor:
    """What enters three of the target's layers."""
    layers = target.config.num_hidden_layers
    batches = (target(batch, output_hidden_states=True).hidden_states for batch in texts.split(16))
    return torch.cat(
        [torch.cat([entering[n] for n in (2, layers // 2, layers - 3)], -1) for entering in batches]
    )


def fit(head: Head, target: Any, texts: Tensor, epochs: int) -> None:
    features, table = features_of(target, texts), target.embed_tokens.weight.detach()
    ids = texts.flatten().bincount(minlength=len(table)).topk(DRAFT_VOCAB_SIZE).indices.sort().values
    head.d2t.copy_(ids - torch.arange(DRAFT_VOCAB_SIZE))
    head.lm_head.weight.data.copy_(table[ids] / 4)
    draft_ids = torch.full((len(table),), -1).index_put_((ids,), torch.arange(DRAFT_VOCAB_SIZE))
    labels = torch.stack([draft_ids[texts].roll(-2 - step, 1) for step in range(TRAINED_DEPTH)])
    labels[:, :, -1 - TRAINED_DEPTH :] = -1  # These rolled round.

    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, epochs * -(-len(texts) // 8))
    for epoch in range(epochs):
        for batch in torch.randperm(len(texts)).split(8):
            logits = head(features[batch], table[texts[batch]], TRAINED_DEPTH)
            loss = nn.functional.cross_entropy(
                logits.flatten(0, 2), labels[:, batch].flatten(), ignore_index=-1
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        print(f"epoch {epoch + 1}: loss {loss.item():.2f}", flush=True)


def predicted_acceptance(right: Tensor, prompts: list[list[int]], depth: int) -> int:
    """Plays the rounds of a chain. `right[s, text, i]` says whether step s of row i guessed its token."""
    accepted = 0
    for runs, prompt in zip(right[:depth].cumprod(0).sum(0).tolist(), prompts, strict=True):
        known = len(prompt) + 1
        while known < LENGTH:
            run = min(runs[known - 2], LENGTH - known - 1)
            accepted, known = accepted + run, known + run + 1
    return accepted


@torch.no_grad()
def right_guesses(head: Head, target: Any, texts: Tensor) -> Tensor:
    """[CHECKED_DEPTH, texts, LENGTH] bool, under teacher forcing."""
    logits = head(features_of(target, texts), target.embed_tokens(texts), CHECKED_DEPTH)
    actual = torch.stack([texts.roll(-2 - step, 1) for step in range(CHECKED_DEPTH)])
    return head.token_ids[logits.argmax(-1)] == actual


def head_settings(target: Any) -> dict[str, Any]:
    shared = ("vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads")
    own = {"num_hidden_layers": 1, "intermediate_size": 768, "draft_vocab_size": DRAFT_VOCAB_SIZE}
    return {"model_type": "llama", **own, **{name: getattr(target.config, name) for name in shared}}


def save(head: Head, settings: dict[str, Any], directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "config.json").write_text(json.dumps(settings, indent=2))
    save_file(head.state_dict(), directory / "model.safetensors")


def main(
    directory: Annotated[
        Path, typer.Argument(help="Where the head goes. One that is there is only checked.")
    ],
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    epochs: Annotated[int, typer.Option(min=1)] = 4,
) -> None:
    torch.manual_seed(0)
    target = AutoModel.from_pretrained(model, dtype=torch.float32)
    settings = head_settings(target)
    head, weights = Head(LlamaConfig.from_dict(dict(settings))), directory / "model.safetensors"
    with Engine.from_pretrained(model) as engine:
        if not weights.exists():
            fit(head, target, complete(engine, prompts_on(TOPICS, engine))[0], epochs)
            save(head, settings, directory)
        prompts = prompts_on(HELD_OUT_TOPICS, engine)
        texts, _ = complete(engine, prompts)

    head.load_state_dict(load_file(weights))
    right = right_guesses(head, target, texts)
    output = right[0, :, max(map(len, prompts)) : -2]
    print(f"teacher-forced accuracy of the first guess, on held-out topics: {output.float().mean():.3f}")
    for depth in (1, CHECKED_DEPTH):
        with Engine.from_pretrained(
            model, draft=directory, shape=Chain(depth), draft_quantize=None
        ) as engine:
            drafted_texts, accepted = complete(engine, prompts)
        predicted = predicted_acceptance(right, prompts, depth)
        same = "the same text" if torch.equal(drafted_texts, texts) else "another text"
        print(f"chain of {depth}: {predicted} accepted tokens predicted, {accepted} in the engine, {same}")


if __name__ == "__main__":
    typer.run(main)
