"""`specphase serve`."""

import signal
import socket
import sys
from typing import Annotated

import typer

from executor.cli import engine_options as options
from executor.ranks.place import DEFAULT_TIMEOUT, Place
from phases import InvalidInputError
from phases.cli.backend_options import BackendOption, KernelsOption, kernel_names
from phases.cli.shape_option import ShapeOption, parse_shape
from phases.host.validation import whole_number


def serve(
    model: options.ModelOption = options.DEFAULT_MODEL,
    draft: options.DraftOption = options.DEFAULT_DRAFT,
    shape: ShapeOption = "auto",
    backend: BackendOption = "auto",
    quantize: options.QuantizeOption = "none",
    draft_quantize: options.DraftQuantizeOption = "auto",
    kernels: KernelsOption = None,
    rank_timeout: options.RankTimeoutOption = DEFAULT_TIMEOUT,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any free port. Each rank adds its number.")] = 8000,
    api_key: Annotated[str | None, typer.Option(envvar="SPECPHASE_API_KEY", help="Require this key.")] = None,
    max_batch: Annotated[int | None, typer.Option(help="Requests that run at once.")] = None,
    max_requests: Annotated[int, typer.Option(help="Running and waiting; more get a 429.")] = 256,
    max_context: Annotated[int | None, typer.Option(help="The most tokens of a request.")] = None,
    kv_tokens: Annotated[int | None, typer.Option(help="The size of the KV pool.")] = None,
    prefix_cache: Annotated[bool, typer.Option(help="Share KV between requests that begin alike.")] = True,
    drain_seconds: Annotated[int, typer.Option(help="How long SIGTERM waits for requests.")] = 300,
) -> None:
    """Serve OpenAI's API."""
    draft_shape = parse_shape(shape)
    whole_number("--max-requests", max_requests, 1)
    whole_number("--drain-seconds", drain_seconds, 0)
    if api_key == "":
        raise InvalidInputError("the API key is empty")
    place = Place.from_environment()
    port = whole_number("--port", port, 0, 65536 - place.ranks) and port + place.rank
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InvalidInputError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    try:
        import uvicorn

        from executor.serve import create_app
    except ModuleNotFoundError as error:
        raise InvalidInputError(
            f"serve needs {error.name}: install the extra, `pip install '.[serve]'`"
        ) from None
    from executor import AsyncEngine, PredictionDrafter

    engine, _ = options.open_engine(
        model,
        draft,
        backend,
        more_drafters=[PredictionDrafter()],
        shape=draft_shape,
        quantize=options.keyword(quantize),
        draft_quantize=options.keyword(draft_quantize),
        kernels=kernel_names(kernels),
        rank_timeout=rank_timeout,
        max_batch=max_batch,
        max_context=max_context,
        kv_tokens=kv_tokens,
        prefix_cache=prefix_cache,
    )
    stepping = AsyncEngine(engine, max_requests=max_requests)
    app = create_app(stepping, model, api_key)
    # Once it has drained, uvicorn raises the signal again.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    address = f"[{host}]" if ":" in host else host
    rank = f" as rank {place.rank} of {place.ranks}" * (place.ranks > 1)
    url = f"http://{address}:{listener.getsockname()[1]}/v1"
    print(f"Serving {model} on {engine.backend.name}{rank} at {url}\n", end="", flush=True)  # As one write.

    class Server(uvicorn.Server):
        async def on_tick(self, counter: int) -> bool:
            """Whether to exit. Without a rank it can never serve again, and a supervisor should know."""
            return await super().on_tick(counter) or stepping.lost_rank is not None

    Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=drain_seconds)).run([listener])
    if stepping.lost_rank:
        raise stepping.lost_rank
