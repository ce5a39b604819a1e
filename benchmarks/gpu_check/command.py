"""`make gpu-check`: checks the `cuda` back end on a real GPU, times it, and writes one JSON report."""

import argparse
import gc
import importlib.metadata
import json
import subprocess
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu_check.parts import PARTS, TWO_GPUS, Check
from benchmarks.gpu_check.rig import Figures, Rig
from executor.ranks.place import Place
from phases import InvalidInputError
from phases.host.files import check_output, write_text

PART_SECONDS = 440  # A part is stopped after this time, and has half a minute more to go.
PACKAGES = ("torch", "flashinfer-python", "transformers")


class Report:
    """The file has the latest result of each check, from this run or an earlier one."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.contents: Figures = json.loads(path.read_text()) if path.is_file() else {}
        self.contents.setdefault("checks", {})

    def of(self, part: str) -> dict[str, Figures]:
        checks: dict[str, Figures] = self.contents["checks"].setdefault(part, {})
        return checks

    def aims(self) -> list[Figures]:
        checks = (figures for part in self.contents["checks"].values() for figures in part.values())
        return [figures["aim"] for figures in checks if "aim" in figures]

    def write(self) -> None:
        write_text(self._path, json.dumps(self.contents | {"aims": self.aims()}, indent=1))


def _attempt(check: Check) -> Figures:
    started = time.perf_counter()
    try:
        figures = check()
    except Exception:
        figures = {"passed": False, "error": traceback.format_exc(limit=-8)}
    gc.collect()
    return {"passed": True, **figures, "seconds": round(time.perf_counter() - started, 1)}


def run_part(rig: Rig, part: str, path: Path, only: str = "", *, resume: bool = False) -> bool:
    """Every check is listed as failed before any runs, so a killed run shows what it did not finish."""
    report, writes = Report(path), Place.from_environment().rank == 0
    results = report.of(part)
    done = {name for name, figures in results.items() if resume and figures["passed"]}
    checks = {name: check for name, check in PARTS[part](rig).items() if only in name and name not in done}
    results |= {name: {"passed": False, "error": "not finished"} for name in checks}
    versions = {name: importlib.metadata.version(name) for name in PACKAGES}
    report.contents |= {"device": rig.name(), "versions": versions}
    if writes:
        report.write()
    for name, check in checks.items():
        results[name] = figures = _attempt(check)
        verdict = "skip  " if "skipped" in figures else "ok    " if figures["passed"] else "FAILED"
        print(verdict, f"{part}: {name}", json.dumps(figures), flush=True)
        if writes:
            report.write()
    return all(results[name]["passed"] for name in checks)


def _run_apart(rig: Rig, part: str, options: Sequence[str]) -> bool:
    """A fault on the device spoils its process, and a hang would take the other parts' time."""
    command = [sys.executable]
    if part == TWO_GPUS and rig.count_gpus() > 1:
        command += [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--nproc-per-node=2",
            "--local-addr=127.0.0.1",
        ]
    process = subprocess.Popen([*command, "-m", rig.module, part, "--in-process", *options])
    try:
        return process.wait(PART_SECONDS) == 0
    except subprocess.TimeoutExpired:
        print(f"FAILED {part}: stopped after {PART_SECONDS} s; --resume goes on from there", flush=True)
        return False
    finally:
        process.terminate()  # This lets torchrun end its ranks.
        process.wait()


def main(rig: Rig) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all: {', '.join(PARTS)}")
    parser.add_argument("--report", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--only", default="", help="run only the checks whose names contain this")
    parser.add_argument("--resume", action="store_true", help="skip the checks that the report has as passed")
    parser.add_argument("--in-process", action="store_true", help="use this process, with no time limit")
    arguments = parser.parse_args()
    parts, path = arguments.parts or list(PARTS), arguments.report
    if unknown := [part for part in parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; these are: {', '.join(PARTS)}")
    try:
        check_output(path)
        Report(path)
        rig.backend()
    except InvalidInputError as error:
        parser.error(str(error))
    except json.JSONDecodeError:
        parser.error(f"{path} is not a report")

    if arguments.in_process:
        passed = [run_part(rig, part, path, arguments.only, resume=arguments.resume) for part in parts]
        return 0 if all(passed) else 1
    options = [f"--report={path}", f"--only={arguments.only}", *["--resume"] * arguments.resume]
    failed = [part for part in parts if not _run_apart(rig, part, options)]
    report = Report(path)
    for aim in report.aims():
        print("met   " if aim["met"] else "MISSED", "{name}: {measured}, wanted {wanted}".format(**aim))
    if not any(arguments.only in name for part in parts for name in report.of(part)):
        failed = parts
    print(f"Failed: {', '.join(failed)}" if failed else "No check failed.")
    return 1 if failed else 0
