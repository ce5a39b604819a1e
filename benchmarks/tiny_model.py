"""A random chat model whose tokens are bytes needs no download, and takes little time for a token."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CONTEXT = 384
START, END = "<|im_start|>", "<|im_end|>"
MISSING = "~"  # No token spells this, so a constraint that needs it fails.
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tiny_model(directory: Path) -> Path:
    alphabet = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - {MISSING})
    core = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens([START, END])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END, chat_template=_TEMPLATE)
    tokenizer.save_pretrained(directory)
    config = AutoConfig.for_model(
        "llama",
        vocab_size=core.get_vocab_size(),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=1,
        max_position_embeddings=CONTEXT,
        initializer_range=0.2,  # With the usual small weights, every prompt would get the same answer.
        bos_token_id=None,
        eos_token_id=core.token_to_id(END),
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
    return directory
