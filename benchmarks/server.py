"""The benchmarks start `specphase serve` on a free loopback port."""

import contextlib
import subprocess
import sys
import urllib.request
from collections.abc import Iterator

import attrs
from prometheus_client.parser import text_string_to_metric_families


@attrs.frozen
class Server:
    process: subprocess.Popen[str]
    url: str  # It ends in /v1.
    api_key: str | None

    def get(self, path: str) -> str:
        request = urllib.request.Request(self.url.removesuffix("/v1") + path)
        request.add_header("Authorization", f"Bearer {self.api_key}")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
            return str(reply.read().decode())

    def metrics(self) -> dict[str, float]:
        """The keys are names with their labels, such as `specphase_kv_pages held`."""
        samples = (
            s for family in text_string_to_metric_families(self.get("/metrics")) for s in family.samples
        )
        return {" ".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}


@contextlib.contextmanager
def serving(*options: str, api_key: str | None = "secret") -> Iterator[Server]:
    key = [] if api_key is None else ["--api-key", api_key]
    command = [sys.executable, "-m", "executor.cli", "serve", "--port", "0", *key, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout is not None
            if not (line := process.stdout.readline()):
                raise RuntimeError("the server did not start")
            yield Server(process, line.split()[-1], api_key)
        finally:
            process.kill()
