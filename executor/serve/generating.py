"""Every route that generates takes these options, whichever API it belongs to."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field

from executor import Engine, SamplingParams
from executor.serve.bodies import Body, List
from executor.serve.replies import Reply

_API_DEFAULTS = {"max_tokens": None, "temperature": 1.0}
_SAME_NAMES = {
    "temperature", "top_p", "frequency_penalty", "presence_penalty", "top_k", "min_p", "min_tokens",
    "repetition_penalty", "stop_token_ids", "ignore_eos", "regex", "speculate",
}  # fmt: skip


class Generating(Body):
    # These are other engines' options. To ignore one would give a reply that was not asked for.
    unsupported: ClassVar[Mapping[str, Any]] = {
        **dict.fromkeys(
            ("guided_json", "guided_regex", "guided_choice", "guided_grammar", "grammar", "ebnf")
        ),
        **dict.fromkeys(("structured_outputs", "json_schema", "allowed_token_ids", "chat_template")),
        **dict.fromkeys(("prompt_logprobs", "truncate_prompt_tokens")),
        **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "continue_final_message"), False),
        **dict.fromkeys(("add_generation_prompt", "skip_special_tokens"), True),
        "bad_words": [],
    }

    model: str
    stream: bool = False
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: float | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    min_tokens: int | None = None
    repetition_penalty: float | None = None
    stop_token_ids: List[int] | None = None
    ignore_eos: bool | None = None
    regex: str | None = None
    speculate: bool | None = None
    # These cannot change the result.
    user: str = ""
    safety_identifier: str = ""
    cache_salt: str | None = None

    @property
    def end_user(self) -> Sequence[str]:
        """An application tells its own users apart by these."""
        return self.user, self.safety_identifier

    @property
    def choices(self) -> int:
        return 1

    @abstractmethod
    def prompts(self, engine: Engine) -> Sequence[Any]: ...

    @abstractmethod
    def options(self, engine: Engine) -> dict[str, Any]:
        """Return the keywords of `SamplingParams` that this API spells in its own way. None is unset."""

    @abstractmethod
    def reply(self, engine: Engine, prompts: Sequence[Any]) -> Reply: ...

    def params(self, engine: Engine, defaults: Mapping[str, Any], cache_salt: str) -> list[SamplingParams]:
        """Return each choice's options. They differ only in their seeds."""
        own = {name: getattr(self, name) for name in _SAME_NAMES} | self.options(engine)
        if self.top_p == 0:  # Only the likeliest token is left.
            own |= {"top_p": 1.0, "temperature": 0.0}
        given = {name: value for name, value in own.items() if value is not None}
        shared = {**_API_DEFAULTS, **defaults, **given}
        return SamplingParams(**shared, cache_salt=cache_salt, seed=self.seed, n=self.choices).choices()
