"""Each request has these options. Their meanings follow vLLM's parameters of the same names."""

import contextlib
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NoReturn, get_args

import attrs

from phases.errors import InvalidInputError
from phases.host.validation import real_number, shown, token_ids, whole_number

MAX_CHOICES = 16_384
MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_CHARS = 1024
MAX_TOKEN_IDS = 1024  # This limits `stop_token_ids` and `logit_bias`.
MAX_CONSTRAINT_CHARS = 32_768
MAX_PREDICTION_TOKENS = 65_536
MAX_SALT_CHARS = 1024
MAX_COUNT = 2**63 - 1  # A count must fit in a tensor.
WIDE_SCHEMA = 128  # With more properties in one object, a mask for each draft row would stall the batch.
GREEDY_BELOW = 1e-5  # Dividing by a smaller temperature would overflow.

# Processed logprobs are of the distribution that was drawn from, after penalties, temperature and filters.
LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]

# A processor maps the prompt's ids, the output's ids so far and the [vocab] logits to new logits.
LogitsProcessor = Callable[[Sequence[int], Sequence[int], Any], Any]


@attrs.frozen
class PureProcessor:
    """This wrapper declares that a processor depends on its arguments alone, so that its request may draft.

    It is then also called for draft tokens that are rejected, and more than once for a position.
    """

    function: LogitsProcessor = attrs.field()

    @function.validator
    def _is_callable(self, _: object, function: object) -> None:
        if not callable(function):
            raise InvalidInputError(f"PureProcessor takes a function, not {shown(function)}")

    def __call__(self, prompt: Sequence[int], output: Sequence[int], logits: Any) -> Any:
        return self.function(prompt, output, logits)


@attrs.frozen
class Grammar:
    """The engine makes this for the reply to a conversation. It stands in for `json_schema` and `regex`."""

    text: str  # This is a Lark expression, and the rules that it names.
    markers: frozenset[int] = frozenset()  # These tokens match only where the grammar names their ids.
    subject: str = "the grammar"  # A refusal says that this cannot be used.


class _Unset(float):
    """This type marks the default temperature.

    It survives `attrs.evolve`, so a filter that is added later still samples.
    """


class _FrozenBias(dict[int, float]):
    """Drafters see a request's options, and must not change them. A `MappingProxyType` cannot be pickled."""

    def _refuse(self, *arguments: object, **keywords: object) -> NoReturn:
        raise TypeError("logit_bias cannot be changed; make new options with attrs.evolve")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[type, tuple[dict[int, float]]]:
        return _FrozenBias, (dict(self),)


def _temperature(temperature: float | None) -> float:
    if temperature is None or isinstance(temperature, _Unset):
        return _Unset(0)
    return real_number("temperature", temperature, 0, 1e6)


def _seed(seed: int | None) -> int | None:
    number = -1 if seed is None else whole_number("seed", seed, -(2**63), 2**64 - 1)
    return None if number == -1 else number


def checked_logprobs_mode(mode: LogprobsMode | None) -> LogprobsMode | None:
    if mode not in (None, *get_args(LogprobsMode)):
        modes = " or ".join(map(repr, get_args(LogprobsMode)))
        raise InvalidInputError(f"logprobs_mode must be {modes}, not {shown(mode)}")
    return mode


def _stops(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    stops = [stop] if isinstance(stop, str) else [] if stop is None else stop
    if not isinstance(stops, list | tuple) or len(stops) > MAX_STOPS:
        raise InvalidInputError(f"stop must be a string or a list of at most {MAX_STOPS} strings")
    for text in stops:
        if not isinstance(text, str) or not 0 < len(text) <= MAX_STOP_CHARS:
            raise InvalidInputError(f"a stop string has 1 to {MAX_STOP_CHARS} characters, not {shown(text)}")
    return tuple(stops)


def _stop_ids(ids: Sequence[int] | None) -> tuple[int, ...]:
    ids = () if ids is None else ids
    if not isinstance(ids, list | tuple | set | frozenset) or len(ids) > MAX_TOKEN_IDS:
        raise InvalidInputError(f"stop_token_ids must be a list of at most {MAX_TOKEN_IDS} token ids")
    return tuple(token_ids("stop_token_ids", ids))


def _bias(bias: Mapping[int, float] | None) -> dict[int, float]:
    bias = {} if bias is None else bias
    if not isinstance(bias, Mapping) or len(bias) > MAX_TOKEN_IDS:
        raise InvalidInputError(f"logit_bias must map at most {MAX_TOKEN_IDS} token ids to numbers")
    values = (real_number("a logit bias", value, -100, 100) for value in bias.values())
    return _FrozenBias(zip(token_ids("logit_bias", bias), values, strict=True))


def _schema(schema: str | Mapping[str, Any] | type | None) -> str | None:
    """A Pydantic class is known by its method, so that this package need not import Pydantic."""
    try:
        if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        return schema if schema is None or isinstance(schema, str) else json.dumps(schema, allow_nan=False)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidInputError(f"json_schema is not JSON: {error}") from None


def _processors(processors: Sequence[LogitsProcessor] | None) -> tuple[LogitsProcessor, ...]:
    processors = () if processors is None else processors
    if not isinstance(processors, list | tuple) or not all(map(callable, processors)):
        raise InvalidInputError("logits_processors must be a list of functions")
    return tuple(processors)


def _prediction(ids: Sequence[int] | None, name: str = "prediction") -> tuple[int, ...]:
    ids = () if ids is None else ids
    if not isinstance(ids, list | tuple) or len(ids) > MAX_PREDICTION_TOKENS:
        raise InvalidInputError(f"{name} must be a list of at most {MAX_PREDICTION_TOKENS} token ids")
    return tuple(token_ids(name, ids))


def _lookup_ids(ids: Sequence[int] | None) -> tuple[int, ...]:
    return _prediction(ids, "lookup_ids")


@attrs.frozen(kw_only=True)
class SamplingParams:
    max_tokens: int | None = 256  # None runs to the end of the context.
    min_tokens: int = 0
    # Unless it is given, it is 1 with a filter (`top_k`, `top_p` or `min_p`) and otherwise 0.
    temperature: float = attrs.field(default=_Unset(0), converter=_temperature)
    top_k: int = 0  # 0 and -1 are off.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = attrs.field(default=None, converter=_seed)  # -1 means None.
    stop: tuple[str, ...] = attrs.field(default=(), converter=_stops)
    stop_token_ids: tuple[int, ...] = attrs.field(default=(), converter=_stop_ids)
    ignore_eos: bool = False
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = attrs.field(default=None, converter=_bias, hash=False)
    logprobs: int | None = None  # This many alternatives are reported beside the chosen token.
    speculate: bool = True
    json_schema: str | None = attrs.field(default=None, converter=_schema)
    regex: str | None = None
    logits_processors: tuple[LogitsProcessor, ...] = attrs.field(default=(), converter=_processors)
    # A `PredictionDrafter` drafts from these ids.
    prediction: tuple[int, ...] = attrs.field(default=(), converter=_prediction)
    cache_salt: str | None = None  # Only requests with equal salts share pages of the prefix cache.
    # The prompt's tokens are scored too, with this many alternatives. Such a prompt is always computed.
    prompt_logprobs: int | None = None
    # Lookup searches these ids as well as the request's own.
    lookup_ids: tuple[int, ...] = attrs.field(default=(), converter=_lookup_ids)
    grammar: Grammar | None = attrs.field(default=None, repr=False)
    n: int = 1  # The prompt gets this many completions. Each is a request of its own: see `choices`.
    # None is the engine's mode, which is raw unless it was built with another.
    logprobs_mode: LogprobsMode | None = attrs.field(default=None, converter=checked_logprobs_mode)

    def __attrs_post_init__(self) -> None:
        def keep(name: str, check: Callable[..., float], *bounds: float, **options: bool) -> None:
            """Store the plain number: a `Fraction`, say, would fail in the tensors of a whole batch."""
            object.__setattr__(self, name, check(name, getattr(self, name), *bounds, **options))

        if self.max_tokens is not None:
            keep("max_tokens", whole_number, 1, MAX_COUNT)
        keep("min_tokens", whole_number, 0, self.max_tokens or MAX_COUNT)
        keep("n", whole_number, 1, MAX_CHOICES)
        keep("top_k", whole_number, -1, MAX_COUNT)
        keep("top_p", real_number, 0, 1, above=True)
        keep("min_p", real_number, 0, 1)
        keep("repetition_penalty", real_number, 1e-6, 1e6)
        keep("frequency_penalty", real_number, -2, 2)
        keep("presence_penalty", real_number, -2, 2)
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is not None:
                keep(name, whole_number, 0, MAX_LOGPROBS)
        if isinstance(self.temperature, _Unset) and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0):
            object.__setattr__(self, "temperature", 1.0)
        for name in ("ignore_eos", "speculate"):
            if not isinstance(getattr(self, name), bool):
                raise InvalidInputError(f"{name} must be True or False, not {shown(getattr(self, name))}")
        for name, text in (("json_schema", self.json_schema), ("regex", self.regex)):
            if text is not None and not (isinstance(text, str) and len(text) <= MAX_CONSTRAINT_CHARS):
                raise InvalidInputError(f"{name} must be text of at most {MAX_CONSTRAINT_CHARS} characters")
        salt = self.cache_salt
        if salt is not None and not (isinstance(salt, str) and len(salt) <= MAX_SALT_CHARS):
            raise InvalidInputError(f"cache_salt must be text of at most {MAX_SALT_CHARS} characters")
        if not isinstance(self.grammar, Grammar | None):
            raise InvalidInputError("only the engine sets grammar: give json_schema or regex")
        if self.json_schema is not None and self.regex is not None:
            raise InvalidInputError("give json_schema or regex, not both")
        if self.is_constrained and (self.min_tokens or self.ignore_eos):
            raise InvalidInputError("a constraint decides where text ends: drop min_tokens and ignore_eos")

    def choices(self) -> list["SamplingParams"]:
        """Return the options of each of the `n` completions. Their seeds count up from `seed`."""
        if self.n == 1:
            return [self]
        if self.seed is None:
            return [attrs.evolve(self, n=1)] * self.n
        # Noise uses a seed's low 64 bits, and this way no choice of a negative seed lands on -1.
        return [attrs.evolve(self, n=1, seed=(self.seed + choice) % 2**64) for choice in range(self.n)]

    @property
    def is_constrained(self) -> bool:
        return self.json_schema is not None or self.regex is not None or self.grammar is not None

    @property
    def greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW

    @property
    def has_stateful_processor(self) -> bool:
        """Such a processor must see each token once, so its request gets no pick that may go unused."""
        return not all(isinstance(processor, PureProcessor) for processor in self.logits_processors)

    @functools.cached_property
    def may_speculate(self) -> bool:
        widths = [0]
        with contextlib.suppress(ValueError, RecursionError):  # The executor refuses a malformed schema.
            json.loads(self.json_schema or "{}", object_hook=lambda members: widths.append(len(members)))
        return self.speculate and not self.has_stateful_processor and max(widths) <= WIDE_SCHEMA
