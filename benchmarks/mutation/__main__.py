"""Measure how many random changes to the scheduler, ledger, commit and planner the tools notice.

python -m benchmarks.mutation results.jsonl
"""

import functools
import json
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.mutation.judges import by_tools, by_unit_tests
from benchmarks.mutation.mutants import Mutant, sample


def main(
    results: Annotated[Path, typer.Argument(help="Verdicts are added to it, and a run resumes from it.")],
    mutants: Annotated[int, typer.Option(min=1)] = 200,
    seed: Annotated[int, typer.Option(help="Chooses the places.")] = 0,
    examples: Annotated[int, typer.Option(min=1, help="Fuzz cases for each mutant.")] = 100,
    survivors: Annotated[bool, typer.Option(help="Try again those that the tools missed.")] = False,
) -> None:
    chosen = sample(mutants, seed)
    lines = results.read_text().splitlines() if results.exists() else []
    verdicts = {(line["judge"], line["mutant"]): line["caught"] for line in map(json.loads, lines)}

    def record(judge: str, mutant: Mutant, caught: str | None) -> None:
        verdicts[judge, mutant.name] = caught
        with results.open("a") as file:
            print(json.dumps({"judge": judge, "mutant": mutant.name, "caught": caught}), file=file)

    if due := [mutant for mutant in chosen if ("tests", mutant.name) not in verdicts]:
        by_unit_tests(due, functools.partial(record, "tests"))
    settled = {
        name for (judge, name), caught in verdicts.items() if judge == "tools" and (caught or not survivors)
    }
    if due := [mutant for mutant in chosen if mutant.name not in settled]:
        by_tools(due, functools.partial(record, "tools"), examples)

    tools, tests = ({m.name for m in chosen if verdicts[judge, m.name]} for judge in ("tools", "tests"))
    for mutant in sorted(chosen, key=lambda mutant: (mutant.file, mutant.lines.start)):
        if mutant.name not in tools:
            print(f"survived{' (a unit test catches it)' * (mutant.name in tests)}: {mutant.name}")
    print(f"The fuzzer and the checker catch {len(tools)} of {len(chosen)} mutants,")
    print(f"and {len(tools & tests)} of the {len(tests)} that the unit tests catch.")


if __name__ == "__main__":
    typer.run(main)
