"""`bench` also reads the question files of Spec-Bench and MT-bench, whose lines may have several turns."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from executor.cli.prompts_file import PromptLine, located, prompt_line, read_prompts
from phases import InvalidInputError, Result

if TYPE_CHECKING:
    from executor.engine.engine import Engine

_SYNONYMS = {"question_id": "id", "category": "task"}


@attrs.frozen(kw_only=True)
class Question(PromptLine):
    later_turns: Sequence[str] = ()

    def prompt(self, *, raw: bool) -> str | list[Any]:
        if raw and self.later_turns:
            raise InvalidInputError("several turns need the chat template, which --raw leaves out")
        return super().prompt(raw=raw)


def read_questions(path: Path) -> list[PromptLine]:
    return read_prompts(path, _question)


def chosen(lines: Iterable[PromptLine], limit: int | None, per_task: int | None) -> list[PromptLine]:
    kept, seen = [], collections.Counter[str]()
    for line in lines:
        seen[line.task] += 1
        if per_task is None or seen[line.task] <= per_task:
            kept.append(line)
    return kept[:limit]


def with_later_turns(
    engine: "Engine", lines: Sequence[PromptLine], flags: Mapping[str, Any], *, raw: bool
) -> list[PromptLine]:
    """Give each turn a line of its own, in token ids. The engine's answers lead from one turn to the next."""

    def ids_of(line: PromptLine, prompt: Any) -> PromptLine:
        params = line.params(flags)
        with located(line.where):
            return attrs.evolve(line, content=engine.check(prompt, params), system=None)

    chats: list[Any] = [line.prompt(raw=raw) for line in lines]
    turns = [[ids_of(line, chat)] for line, chat in zip(lines, chats, strict=True)]
    while going_on := [n for n, line in enumerate(lines) if len(turns[n]) <= len(_later_turns(line))]:
        for n, result in zip(going_on, answers(engine, [turns[n][-1] for n in going_on], flags), strict=True):
            line, asked = lines[n], len(turns[n])
            chats[n] += [
                {"role": "assistant", "content": result.text},
                {"role": "user", "content": _later_turns(line)[asked - 1]},
            ]
            turns[n].append(ids_of(attrs.evolve(line, where=f"{line.where}, turn {asked + 1}"), chats[n]))
    return [turn for own in turns for turn in own]


def answers(engine: "Engine", lines: Sequence[PromptLine], flags: Mapping[str, Any]) -> list[Result]:
    """These are not timed, so they run as one batch."""
    from executor.bench.timing import timed_run

    if several := next((line for line in lines if line.params(flags).n > 1), None):
        raise InvalidInputError(
            f"{several.where}: a recording or a next turn takes one answer, so n must be 1"
        )
    prompts, params = zip(*((line.content, line.params(flags)) for line in lines), strict=True)
    return list(timed_run(engine, prompts, params).results)


def _later_turns(line: PromptLine) -> Sequence[str]:
    return line.later_turns if isinstance(line, Question) else ()


def _question(fields: dict[str, Any], where: str) -> PromptLine:
    if "turns" not in fields:
        return prompt_line(fields, where)
    turns = fields.pop("turns")
    fields.pop("reference", None)  # This is an answer for a judge.
    with located(where):
        if not (isinstance(turns, list) and turns and all(isinstance(turn, str) for turn in turns)):
            raise InvalidInputError(f'expected a list of one text or more as "turns", not {turns!r:.40}')
        for theirs, ours in {"turns": "prompt", **_SYNONYMS}.items():
            if ours in fields and (theirs in fields or theirs == "turns"):
                raise InvalidInputError(f'give "{theirs}" or "{ours}", not both')
    line = prompt_line(
        {_SYNONYMS.get(name, name): own for name, own in fields.items()} | {"prompt": turns[0]}, where
    )
    return Question(**attrs.asdict(line, recurse=False), later_turns=turns[1:])
