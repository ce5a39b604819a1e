"""A batch job that is killed at random moments must end with the results of one that ran through.

python -m benchmarks.killed_job [--prompts 2000] [--kills 10] [--seed N]

Each run is the real command, forked from this process so that torch is imported once.
"""

import argparse
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.tiny_model import write_tiny_model
from executor import Engine  # noqa: F401  The runs inherit this import.
from executor.cli import main as specphase

_KINDS: list[dict[str, Any]] = [{}, {"temperature": 1}, {"top_p": 0.9, "seed": 7}, {"temperature": 1, "n": 2}]


def write_prompts(path: Path, count: int, draws: random.Random) -> None:
    """They are greedy, seeded and unseeded, and end out of order."""
    with path.open("w", encoding="utf-8") as file:
        for number in range(count):
            line = {
                "id": number,
                "prompt": f"Say {draws.randrange(count)}.",
                "max_tokens": draws.randint(1, 12),
            }
            print(json.dumps(line | draws.choice(_KINDS) | {"logprobs": 0}), file=file)


def results(output: Path) -> list[dict[str, Any]]:
    """Only the statistics may differ from run to run."""
    records = [json.loads(line) | {"stats": None} for line in output.read_bytes().splitlines()]
    return sorted(records, key=lambda record: (record["index"], record["choice"]))


def forked(work: Callable[[], object]) -> Any:
    def run() -> None:
        torch.set_num_threads(1)  # A fork has none of its parent's threads, and would wait for them.
        work()

    process = multiprocessing.get_context("fork").Process(target=run, daemon=True)
    process.start()
    return process


def start_job(model: Path, output: Path, max_batch: int) -> Any:
    def run() -> None:
        sys.argv = [
            "specphase", "generate", f"--model={model}", f"--prompts={output.with_name('prompts.jsonl')}",
            f"--output={output}", "--backend=cpu", "--threads=1", "--draft=lookup",
            f"--max-batch={max_batch}",
        ]  # fmt: skip
        specphase()

    return forked(run)


def check(model: Path, folder: Path, prompts: int, kills: int, draws: random.Random) -> str:
    write_prompts(folder / "prompts.jsonl", prompts, draws)
    through, killed = folder / "through.jsonl", folder / "killed.jsonl"
    (job := start_job(model, through, 32)).join()
    assert job.exitcode == 0, "the job that ran through failed"
    killed.touch()
    kept, counts = b"", []
    for share in sorted(draws.uniform(0, 0.8) for _ in range(kills)):
        job = start_job(model, killed, draws.randint(2, 16))
        size = max(share * through.stat().st_size, killed.stat().st_size + 1)
        while killed.stat().st_size < size and job.is_alive():
            time.sleep(0.001)
        time.sleep(draws.uniform(0, 0.002))
        os.kill(job.pid, signal.SIGKILL)
        job.join()
        assert job.exitcode == -signal.SIGKILL, "a run ended before it was killed"
        now = killed.read_bytes()
        assert now.startswith(kept), "an earlier result was changed"
        if draws.random() < 0.5:  # A kill seldom lands inside a write, so this stands in for that.
            killed.write_bytes(now := now[: -draws.randint(2, 300)])
        kept = now[: now.rfind(b"\n") + 1]
        counts.append(kept.count(b"\n"))
    (job := start_job(model, killed, 32)).join()
    assert job.exitcode == 0, "the last run failed"
    assert killed.read_bytes().startswith(kept), "an earlier result was changed"
    expected = results(through)
    assert {record["index"] for record in expected} == set(range(prompts)), "a prompt has no result"
    assert results(killed) == expected, "the results differ"
    return f"{len(expected)} results of {prompts} prompts are the same after kills at {counts} results"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=2000)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    arguments = parser.parse_args()
    print(f"seed {arguments.seed}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_model(Path(folder, "model"))
        print(check(model, Path(folder), arguments.prompts, arguments.kills, random.Random(arguments.seed)))


if __name__ == "__main__":
    main()
