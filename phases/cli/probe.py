"""`specphase probe` fuzzes a running server through OpenAI's API."""

import json
import sys
from typing import Annotated

import typer

from phases.cli.flags import naming_flags
from phases.errors import InvalidInputError
from phases.probe.settings import Settings

_DEFAULT = Settings()


def probe(
    context: typer.Context,
    url: Annotated[str, typer.Option(metavar="BASE", help="Your server, as in http://127.0.0.1:8000/v1.")],
    against: Annotated[
        str | None, typer.Option(metavar="BASE", help="The same model, served without speculation.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="The model's name.", show_default="the server's first")
    ] = None,
    requests: Annotated[int, typer.Option(help="The most to send, to both in all.")] = _DEFAULT.requests,
    seconds: Annotated[float | None, typer.Option(help="Stop after this long, if sooner.")] = None,
    seed: Annotated[int, typer.Option(help="Chooses the requests.")] = _DEFAULT.seed,
    concurrency: Annotated[int, typer.Option(help="The most requests at once.")] = _DEFAULT.concurrency,
    tolerance: Annotated[
        float, typer.Option(help="Logprobs this close are a near-tie. 0 allows no difference.")
    ] = _DEFAULT.tolerance,
    max_context: Annotated[
        int | None, typer.Option(help="The server's context, in tokens.", show_default="from /v1/models")
    ] = None,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for one reply.")] = _DEFAULT.timeout,
    only: Annotated[list[str] | None, typer.Option(metavar="CHECK", help="Run this one. Repeatable.")] = None,
    skip: Annotated[list[str] | None, typer.Option(metavar="CHECK", help="Leave out. Repeatable.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Fuzz your own OpenAI-compatible server. A key is read from SPECPHASE_API_KEY."""
    from rich.console import Console

    from phases.probe.search import probe as run

    with naming_flags(context.params), Console(stderr=True).status("Probing") as status:
        report = run(
            url,
            against,
            progress=lambda sent: status.update(f"{sent:,} of {requests:,} requests"),
            model=model,
            requests=requests,
            seconds=seconds,
            seed=seed,
            concurrency=concurrency,
            tolerance=tolerance,
            max_context=max_context,
            timeout=timeout,
            only=only or (),
            skip=skip or (),
        )
    print(json.dumps(report.to_json(), indent=2) if as_json else report)
    sys.stdout.flush()
    if report.findings:
        raise typer.Exit(1)
    if report.incomplete:
        raise InvalidInputError(report.incomplete)
