"""Time `specphase generate` from its launch to its first output, in turns with `python -c "import torch"`.

python -m benchmarks.start_up [--runs N] [the options of generate]
"""

import argparse
import statistics
import subprocess
import sys
import time


def seconds_to_output(arguments: list[str]) -> float:
    """A command that prints nothing is timed to its end."""
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *arguments], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as run:
        assert run.stdout is not None
        run.stdout.read(1)
        seconds = time.perf_counter() - start
        run.stdout.read()
    if run.returncode:
        sys.exit(run.returncode)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5, help="An untimed run comes first, to fill the caches.")
    own, options = parser.parse_known_args()
    generate = ["-m", "executor.cli", "generate", "--max-tokens", "4", *options, "hi"]
    seconds_to_output(generate)
    ratios = []
    for _ in range(max(1, own.runs)):
        torch, first = seconds_to_output(["-c", "import torch"]), seconds_to_output(generate)
        ratios.append(first / torch)
        print(f"import torch {torch:.2f} s, first token {first:.2f} s")
    print(f"ratio {statistics.median(ratios):.2f} (from {min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
