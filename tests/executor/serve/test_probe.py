"""The probe finds nothing on our own server. SPECPHASE_PROBE_REQUESTS=2000 makes the run a long one."""

import contextlib
import os
import re
import socket
import threading

import httpx2
import pytest
import uvicorn

from benchmarks.tiny_model import write_tiny_model
from executor import AsyncEngine, Engine
from executor.backends.cpu import CpuBackend
from executor.serve import create_app
from phases.probe import probe
from tests.executor.tiny import TREE

REQUESTS = int(os.environ.get("SPECPHASE_PROBE_REQUESTS", "150"))


@contextlib.contextmanager
def serving(directory, **options):
    engine = Engine.from_pretrained(str(directory), backend=CpuBackend(threads=1), kv_tokens=4096, **options)
    server = uvicorn.Server(uvicorn.Config(create_app(AsyncEngine(engine), "tiny"), log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            server.should_exit = True
            thread.join()


@pytest.mark.slow
def test_our_server_is_sound_with_no_tolerance(tmp_path):
    model = write_tiny_model(tmp_path)
    # The drafter is the target in int4, so some of its drafts are accepted and some are not.
    with serving(model, draft=str(model), draft_quantize="int4", shape=TREE) as url, serving(model) as plain:
        report = probe(url, plain, requests=REQUESTS, tolerance=0)
        metrics = httpx2.get(url.replace("/v1", "/metrics"), trust_env=False).text
    drafted, accepted = (
        float(re.search(f"^specphase_{name}_tokens_total (.*)", metrics, re.MULTILINE)[1])
        for name in ("drafted", "accepted")
    )
    print(report, f"{accepted:.0f} of {drafted:.0f} drafted tokens were accepted", sep="\n")
    assert report.ok, str(report)
    assert [name for name, tally in report.checks.items() if not tally.passed] == []
    assert 0 < accepted < drafted
