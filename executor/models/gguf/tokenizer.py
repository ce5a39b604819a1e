"""This module builds the tokenizer that a GGUF file describes, so that text has llama.cpp's ids.

Transformers' own conversion lacks some rules, such as SmolLM's for digits, and ignores a rule that it does
not know.
"""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers
from transformers import TokenizersBackend
from transformers.tokenization_utils_base import generate_merges

from executor.models.gguf.container import GgufFile
from executor.models.gguf.pre_tokenizers import PRE_TOKENIZERS
from executor.models.gguf.weights import EMBEDDING
from phases.errors import InvalidInputError
from phases.host.validation import whole_number

_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_ADDED = (*_SPECIAL, TokenType.USER_DEFINED)
# A file names one EOS, where a checkpoint may list several. llama.cpp knows the others by their spelling,
# and makes them special whatever type the file gives them.
_HARMONY_ENDINGS = frozenset(("<|return|>", "<|call|>"))
_ENDINGS = _HARMONY_ENDINGS | {
    "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>",
    "<eos>", "<turn|>", "<|tool_response>",
}  # fmt: skip
_MODELS = ("gpt2", "llama", "gemma4")


class GgufVocabulary:
    """A file without a tokenizer has no tokens."""

    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self._tokens: list[str] = self._list("tokens", str, default=[])
        self._vocab_size = size = file.tensors[EMBEDDING].shape[0] if file.tensors else len(self._tokens)
        if self._tokens and len(self._tokens) != size:
            raise InvalidInputError(f"{file.name} has {len(self._tokens)} tokens, but embeds {size}")
        typed = zip(self._tokens, self._for_each_token("token_type", int, TokenType.NORMAL), strict=True)
        self._types: list[int] = [TokenType.CONTROL if token in _ENDINGS else kind for token, kind in typed]

    def eos_token_ids(self) -> frozenset[int]:
        named = (self._token_id(name) for name in ("eos", "eot", "eom"))
        spelled = {token: index for index, token in enumerate(self._tokens) if token in _ENDINGS}
        endings = frozenset(index for index in (*named, *spelled.values()) if index is not None)
        # In gpt-oss's format, <|end|> closes one message of a reply, such as its reasoning.
        return endings - {spelled.get("<|end|>")} if spelled.keys() >= _HARMONY_ENDINGS else endings

    def tokenizer(self) -> TokenizersBackend | None:
        if not self._tokens:
            return None
        if (model := self._get("model")) not in _MODELS:
            raise InvalidInputError(
                f"{self._file.name} has the tokenizer {model!r:.40}, which is not supported; "
                f"these are: {', '.join(_MODELS)}"
            )
        if len(set(self._tokens)) < len(self._tokens):
            raise InvalidInputError(f"{self._file.name} lists a token twice")
        tokenizer = (
            self._byte_level() if model == "gpt2" else self._sentencepiece(has_merges=model == "gemma4")
        )
        tokenizer.name_or_path = self._file.name
        return tokenizer

    def _byte_level(self) -> TokenizersBackend:
        if not isinstance(name := self._get("pre"), str) or name not in PRE_TOKENIZERS:
            raise InvalidInputError(
                f"{self._file.name} has the pre-tokenizer {name!r:.40}, which is not supported; "
                f"these are: {', '.join(PRE_TOKENIZERS)}"
            )
        # The converter pads the vocabulary to the embedding's size. Added tokens at the end are plain text,
        # so they stay out of the model, whose tokens are spelled in the byte alphabet.
        count = len(self._tokens)
        for dropped in ((TokenType.UNUSED,), _ADDED):
            while count and self._types[count - 1] in dropped:
                count -= 1
        rule = PRE_TOKENIZERS[name]
        tokenizer = self._build(
            count, self._merges(), adds_bos=rule.adds_bos, ignore_merges=rule.ignores_merges
        )
        backend = tokenizer.backend_tokenizer
        backend.pre_tokenizer, backend.decoder = rule.build(), decoders.ByteLevel()
        return tokenizer

    def _merges(self) -> list[Any]:
        return [tuple(merge.split(" ", 1)) for merge in self._list("merges", str)]

    def _merges_by_score(self) -> list[Any]:
        """SentencePiece joins the pair that makes the token with the best score. Merges can say the same."""
        scores = self._for_each_token("scores", float, 0.0)
        pieces = {self._tokens[i]: i for i, kind in enumerate(self._types) if kind not in _SPECIAL}
        ranks: Any = {token: (scores[index], -index) for token, index in pieces.items()}
        return list(generate_merges(pieces, ranks))

    def _sentencepiece(self, *, has_merges: bool) -> TokenizersBackend:
        merges = self._merges() if has_merges else self._merges_by_score()
        tokenizer = self._build(len(self._tokens), merges, adds_bos=True, byte_fallback=True)
        backend, has_prefix = tokenizer.backend_tokenizer, bool(self._get("add_space_prefix", not has_merges))
        backend.model.unk_token = tokenizer.unk_token
        steps: list[Any] = [normalizers.Prepend("▁")] * has_prefix
        backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * has_prefix)
        return tokenizer

    def _build(self, count: int, merges: list[Any], *, adds_bos: bool, **options: Any) -> TokenizersBackend:
        """The model gets the first `count` tokens."""
        if not isinstance(template := self._file.metadata.get("tokenizer.chat_template", ""), str):
            raise InvalidInputError(f"tokenizer.chat_template in {self._file.name} must be text")
        # It starts empty, because the constructor makes a deep copy of whatever it is given.
        tokenizer = TokenizersBackend(
            tokenizer_object=Tokenizer(models.BPE()), chat_template=template.removeprefix("\ufeff") or None
        )
        backend, ids = tokenizer.backend_tokenizer, dict(zip(self._tokens, range(count), strict=False))
        try:
            backend.model = models.BPE(ids, merges, **options)
        except Exception as error:  # The Rust library raises bare Exceptions.
            raise InvalidInputError(
                f"the tokenizer of {self._file.name} did not load: {error!s:.200}"
            ) from error

        added = {index: kind in _SPECIAL for index, kind in enumerate(self._types) if kind in _ADDED}
        backend.add_tokens(
            [AddedToken(self._tokens[i], special=special, normalized=False) for i, special in added.items()]
        )
        for index in added:
            if backend.token_to_id(token := self._tokens[index]) != index:
                raise InvalidInputError(f"token {index} of {self._file.name} cannot be {token!r:.40}")
        for role, key in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")):
            if (named := self._token_id(key)) is not None and backend.id_to_token(named) is not None:
                setattr(tokenizer, f"{role}_token", self._tokens[named])
        for role, default in (("bos_token", adds_bos), ("eos_token", False)):
            is_added = getattr(tokenizer, role) and self._get(f"add_{role}", default)
            setattr(tokenizer, f"add_{role}", bool(is_added))
        return tokenizer

    def _get(self, key: str, default: Any = None) -> Any:
        return self._file.metadata.get(f"tokenizer.ggml.{key}", default)

    def _token_id(self, role: str) -> int | None:
        if (index := self._get(key := f"{role}_token_id")) is None:
            return None
        return whole_number(f"{key} in {self._file.name}", index, 0, self._vocab_size - 1)

    def _list(self, key: str, kind: type, default: list[Any] | None = None) -> list[Any]:
        values = self._get(key, default)  # An array's entries all have one type.
        if not isinstance(values, list) or (values and not isinstance(values[0], kind)):
            raise InvalidInputError(
                f"tokenizer.ggml.{key} in {self._file.name} must be a list of {kind.__name__}"
            )
        return values

    def _for_each_token(self, key: str, kind: type, default: object) -> list[Any]:
        if len(values := self._list(key, kind, [default] * len(self._tokens))) != len(self._tokens):
            raise InvalidInputError(
                f"tokenizer.ggml.{key} in {self._file.name} needs an entry for each token"
            )
        return values
