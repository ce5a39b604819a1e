"""Small tokenizers of each kind, trained by the `tokenizers` library, and checkpoints that hold them."""

import functools
import json

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

from executor.models.files import ModelFiles
from executor.models.tokenizer_files import load_tokenizer
from tests.executor.models.test_checkpoints import save

SPECIAL = ["<unk>", "<s>", "<|im_start|>", "<|im_end|>", "[INST]"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
KINDS = ("byte-level", "metaspace", "prepend")
_TEXT = ["the user and the assistant count 12345 of 2024  things,\n\n  <|im and _end|> or <| |> " + "x" * 300]


@functools.cache
def tokenizer_json(kind):
    """The kinds are those of SmolLM2, Mistral and Llama 2."""
    tokenizer, alphabet = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True)), []
    if kind == "byte-level":
        alphabet = pre.ByteLevel.alphabet()
        steps = [pre.Digits(individual_digits=True), pre.ByteLevel(add_prefix_space=False)]
        tokenizer.pre_tokenizer, tokenizer.decoder = pre.Sequence(steps), decoders.ByteLevel()
    elif kind == "metaspace":
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme="first", split=False)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    fallback = [] if alphabet else [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(
        vocab_size=330, special_tokens=SPECIAL + fallback, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_TEXT * 2, trainer)
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    if fallback:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    settings = json.loads(tokenizer.to_str())
    settings["added_tokens"] = [
        token for token in settings["added_tokens"] if token["content"] not in fallback
    ]
    return json.dumps(settings)


def save_tokenizer(directory, kind="byte-level", change=None, **config):
    """Return the library's own reading of the saved file."""
    settings = json.loads(tokenizer_json(kind))
    if change:
        change(settings)
    (directory / "tokenizer.json").write_text(json.dumps(settings))
    config = {"eos_token": "<|im_end|>", "unk_token": "<unk>", "chat_template": CHATML} | config
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer.from_file(str(directory / "tokenizer.json"))


def load(directory):
    return load_tokenizer(ModelFiles.open(directory), "llama")


def save_with_tokenizer(directory, kind="byte-level", **settings):
    save(directory, **{"vocab_size": 340} | settings)
    save_tokenizer(directory, kind)
    return directory
