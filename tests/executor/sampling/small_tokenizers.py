"""Tokenizers of each common kind, built with the `tokenizers` library, and tiny engines that use them."""

import functools
import json

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from executor import Checkpoint, SamplingParams
from phases import PureProcessor
from tests.executor.tiny import CONFIG, tiny_engine, tokens

SPECIAL = ["<unk>", "<s>", "</s>", "<|im_end|>", "[INST]"]
BOS, EOS = 1, 2
VISIBLE = ["<think>", "</think>", "two words", "日本"]
CORPUS = ['ok  done, the thing is done {"name": "legs"} é € \ufffd\n'] * 3


def _trained(pre_tokenizer, corpus, **options):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, show_progress=False, **options)
    tokenizer.train_from_iterator(corpus, trainer)
    return tokenizer


def _byte_level():
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    # Few merges leave tokens that begin or end inside a character.
    corpus = CORPUS + ["🎉🎊 語話"] * 9
    splitter = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = _trained(splitter, corpus, initial_alphabet=alphabet, vocab_size=300)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _metaspace():
    tokenizer = _trained(pre_tokenizers.Metaspace(split=False), CORPUS, max_token_length=5)
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


def _byte_fallback():
    """As in Llama 2 and Mistral."""
    model = json.loads(_metaspace().to_str())["model"]
    vocab = model["vocab"] | {f"<0x{byte:02X}>": len(model["vocab"]) + byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocab, list(map(tuple, model["merges"])), byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


KINDS = {"byte-level": _byte_level, "byte-fallback": _byte_fallback, "metaspace": _metaspace}


@functools.cache
def small_tokenizer(kind, *more):
    backend = KINDS[kind]()
    backend.add_tokens([AddedToken(text, normalized=False) for text in [*VISIBLE, *more]])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def model_for(tokenizer, more_rows=0, **config):
    sizes = {"vocab_size": len(tokenizer) + more_rows, "max_position_embeddings": 256}
    return Checkpoint.random(CONFIG | sizes | {"eos_token_id": EOS} | config)


def engine_for(tokenizer, more_rows=0, **options):
    return tiny_engine(**{"target": model_for(tokenizer, more_rows), "tokenizer": tokenizer} | options)


def steered(ids, **options):
    """Options under which a model writes `ids`, as far as a constraint lets it."""

    def steer(prompt, output, logits):
        logits[ids[min(len(output), len(ids) - 1)]] += 1000
        return logits

    return SamplingParams(**{"max_tokens": len(ids), "logits_processors": [PureProcessor(steer)]} | options)


def written(engine, prompt, params):
    (result,) = engine.generate([prompt], params)
    tokens([result])
    return result
