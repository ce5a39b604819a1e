"""A GGUF file does not hold the rule that cuts text into words. It names one of llama.cpp's."""

import attrs
from tokenizers import Regex, pre_tokenizers

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"


@attrs.frozen
class PreTokenizer:
    pattern: str | None = None  # Without one, words are GPT-2's.
    single_digits: bool = False  # Digits are cut out before the words are.
    ignores_merges: bool = False  # A word that is in the vocabulary is one token.
    adds_bos: bool = False  # This holds where the file does not say.

    def build(self) -> pre_tokenizers.PreTokenizer:
        patterns = [r"\p{N}"] * self.single_digits + ([self.pattern] if self.pattern else [])
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=self.pattern is None)
        return pre_tokenizers.Sequence([*splits, to_bytes])


def _words(digits: int) -> str:
    return rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,{digits}}}|{_SYMBOLS}[\r\n]*|{_SPACES}"


def _cased_words(digits: int, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"


# This is Qwen2's rule, with combining marks as letters.
_QWEN35 = rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"

PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer(),
    **dict.fromkeys(("smollm", "refact", "starcoder"), PreTokenizer(single_digits=True)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), PreTokenizer(_words(1))),
    **dict.fromkeys(("smaug-bpe", "dbrx"), PreTokenizer(_words(3))),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"),
        PreTokenizer(_words(3), ignores_merges=True, adds_bos=True),
    ),
    "qwen35": PreTokenizer(_QWEN35),
    "gpt-4o": PreTokenizer(_cased_words(3, f"{_CONTRACTION}?")),
    "tekken": PreTokenizer(_cased_words(1), ignores_merges=True, adds_bos=True),
}
