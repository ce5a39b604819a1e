"""These options say how tokens are picked, and the commands that generate share them."""

from typing import Annotated, Any

import typer

from phases import SamplingParams
from phases.cli.flags import naming_flags


def _option(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Sampling")


Temperature = Annotated[float | None, _option("0 is greedy.")]
TopP = Annotated[float | None, _option("Keep the likeliest tokens, up to this much probability.")]
TopK = Annotated[int | None, _option("Keep this many of the likeliest tokens.")]
MinP = Annotated[float | None, _option("Keep tokens with at least this share of the best one's probability.")]
RepetitionPenalty = Annotated[float | None, _option("Above 1, any earlier token is less likely.")]
FrequencyPenalty = Annotated[float | None, _option("Each time that a token is written lowers it by this.")]
PresencePenalty = Annotated[float | None, _option("A token that has been written is lowered by this.")]
Seed = Annotated[int | None, _option("Makes sampling repeatable.")]
Stop = Annotated[list[str] | None, _option("End the answer before this text. It can be given several times.")]
MaxTokens = Annotated[int | None, _option("The most new tokens of an answer. By default it runs to its end.")]
MinTokens = Annotated[int | None, _option("No answer ends before this many tokens.")]
IgnoreEos = Annotated[
    bool, typer.Option("--ignore-eos", help="Run past the end.", rich_help_panel="Sampling")
]
JsonSchema = Annotated[str | None, _option("The answer follows this JSON schema, which is given as text.")]
Regex = Annotated[str | None, _option("The answer matches this regular expression.")]
Logprobs = Annotated[int | None, _option("--json then gives logprobs, with this many alternatives.")]
System = Annotated[str | None, typer.Option(help="A system message to put first.")]


def sampling_flags(
    max_tokens: int | None, temperature: float | None, seed: int | None, **others: Any
) -> dict[str, Any]:
    """Check the flags, and leave out those that were not given: a filter, say, then sets the temperature."""
    given = {"temperature": temperature, **others}
    flags: dict[str, Any] = {"max_tokens": max_tokens, "seed": seed}
    flags |= {name: value for name, value in given.items() if value is not None}
    with naming_flags({*flags, *given}):
        SamplingParams(**flags)
    return flags
