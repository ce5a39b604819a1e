"""This module is `specphase serve`."""

import asyncio
import os
import signal
import socket
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from executor.cli import engine_options as options
from executor.ranks.place import DEFAULT_TIMEOUT, Place
from phases import InvalidInputError
from phases.cli.backend_options import BackendOption, KernelsOption, kernel_names
from phases.cli.shape_option import ShapeOption, parse_shape
from phases.host.validation import whole_number

if TYPE_CHECKING:
    from executor.engine.engine import Engine


def serve(
    model: options.ModelOption = options.DEFAULT_MODEL,
    draft: options.DraftOption = options.DEFAULT_DRAFT,
    shape: ShapeOption = "auto",
    backend: BackendOption = "auto",
    quantize: options.QuantizeOption = "none",
    draft_quantize: options.DraftQuantizeOption = "auto",
    revision: options.RevisionOption = None,
    cache_dir: options.CacheDirOption = None,
    tokenizer: options.TokenizerOption = None,
    threads: options.ThreadsOption = None,
    kernels: KernelsOption = None,
    rank_timeout: options.RankTimeoutOption = DEFAULT_TIMEOUT,
    tensor_parallel: options.TensorParallelOption = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(help="0 takes any free port. Data-parallel ranks add their numbers.")
    ] = 8000,
    api_key: Annotated[str | None, typer.Option(help="Require this key. Or set SPECPHASE_API_KEY.")] = None,
    allow_unauthenticated: Annotated[
        bool, typer.Option("--allow-unauthenticated", help="With no key, serve beyond loopback too.")
    ] = False,
    max_batch: Annotated[int | None, typer.Option(help="Requests that run at once.")] = None,
    max_requests: Annotated[int, typer.Option(help="Running and waiting; more get a 429.")] = 256,
    max_context: Annotated[int | None, typer.Option(help="The most tokens of a request.")] = None,
    kv_tokens: Annotated[int | None, typer.Option(help="The size of the KV pool.")] = None,
    prefix_cache: Annotated[bool, typer.Option(help="Reuse KV when a caller's requests begin alike.")] = True,
    share_prefix_cache: Annotated[
        bool, typer.Option("--share-prefix-cache", help="Share it between callers who trust each other.")
    ] = False,
    drain_seconds: Annotated[int, typer.Option(help="How long SIGTERM waits for requests.")] = 300,
    served_model_name: Annotated[
        str | None, typer.Option(help="The name that clients ask for.", show_default="--model")
    ] = None,
    cors_origin: Annotated[
        list[str] | None, typer.Option(help="Let web pages from this origin call the server. It may repeat.")
    ] = None,
    generation_config: Annotated[
        bool, typer.Option(help="Take the sampling defaults from the checkpoint, and not from OpenAI's API.")
    ] = True,
) -> None:
    """Serve OpenAI's and Anthropic's APIs."""
    draft_shape = parse_shape(shape)
    whole_number("--max-requests", max_requests, 1)
    whole_number("--drain-seconds", drain_seconds, 0)
    name = model if served_model_name is None else served_model_name
    if served_model_name is not None and not name.strip():
        raise InvalidInputError("--served-model-name is empty")
    place = Place.from_environment()
    is_divided = tensor_parallel not in (None, 1)  # Only rank 0 then has a port.
    port = whole_number("--port", port, 0, 65536 - (1 if is_divided else place.ranks)) and port + place.rank
    try:
        import uvicorn

        from executor.serve import create_app
        from executor.serve.access import checked_key, checked_origins, is_loopback
        from executor.serve.loading import answering_while_loading
    except ModuleNotFoundError as error:
        raise InvalidInputError(
            f"serve needs {error.name}: install the extra, `pip install '.[serve]'`"
        ) from None
    # Typer would take an empty variable for one that is not set.
    api_key = checked_key(os.environ.get("SPECPHASE_API_KEY") if api_key is None else api_key)
    origins = checked_origins(cors_origin or (), api_key)
    if not (api_key or allow_unauthenticated or is_loopback(host)):
        raise InvalidInputError(
            f"--host {host!r} may be reached from other machines, and there is no API key: "
            "give --api-key or SPECPHASE_API_KEY, or else --allow-unauthenticated"
        )

    def open_engine() -> "Engine":
        from executor import PredictionDrafter

        return options.open_engine(
            model,
            draft,
            backend,
            more_drafters=[PredictionDrafter()],
            source=options.Source(revision, cache_dir, tokenizer),
            threads=threads,
            shape=draft_shape,
            quantize=options.keyword(quantize),
            draft_quantize=options.keyword(draft_quantize),
            kernels=kernel_names(kernels),
            rank_timeout=rank_timeout,
            tensor_parallel=tensor_parallel,
            max_batch=max_batch,
            max_context=max_context,
            kv_tokens=kv_tokens,
            prefix_cache=prefix_cache,
        )[0]

    if is_divided and place.rank:
        _follow(open_engine())
        return
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InvalidInputError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    from executor import AsyncEngine

    with answering_while_loading(listener):
        engine = open_engine()
        stepping = AsyncEngine(engine, max_requests=max_requests)
        app = create_app(
            stepping,
            name,
            api_key,
            allow_unauthenticated=allow_unauthenticated,
            share_prefix_cache=share_prefix_cache,
            cors_origins=origins,
            generation_config=generation_config,
        )
    # Once it has drained, uvicorn raises the signal again.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    address = f"[{host}]" if ":" in host else host
    rank = f" as rank {place.rank} of {place.ranks}" * (place.ranks > 1)
    url = f"http://{address}:{listener.getsockname()[1]}/v1"
    # One write keeps the ranks' lines apart.
    print(f"Serving {name} on {engine.backend.name}{rank} at {url}\n", end="", flush=True)

    class Server(uvicorn.Server):
        async def on_tick(self, counter: int) -> bool:
            """Tells whether to exit. After losing a rank it cannot serve, and a supervisor should know."""
            return await super().on_tick(counter) or stepping.lost_rank is not None

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            """Uvicorn does not wait for the requests that it cancels, which still have an error to send."""
            await super().shutdown(sockets)
            if self.server_state.tasks:
                await asyncio.wait(self.server_state.tasks, timeout=1)

    Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=drain_seconds)).run([listener])
    if stepping.lost_rank:
        raise stepping.lost_rank


def _follow(engine: "Engine") -> None:
    """Torchrun signals every rank, but rank 0 needs the others until it has drained its port."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    with engine:
        engine.follow()
