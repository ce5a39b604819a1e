"""`--table` and `--target` name an object as `module:name`. `--table` also takes a machine file."""

import filecmp
import importlib
import importlib.util
import sys
from pathlib import Path
from typing import Annotated

import typer

from phases.check.conversion import runnable
from phases.errors import InvalidInputError
from phases.machine.reader import read_machine
from phases.machine.rows import Table
from phases.machine.spec import MachineSpec
from phases.table import TABLE

TableOption = Annotated[
    str | None,
    typer.Option(metavar="FILE.toml|MODULE:NAME", help="Your own machine, in place of the shipped one."),
]


def load_object(spec: str) -> object:
    """Import `module:name`. As with `python -m`, modules in the current directory come first."""
    module_name, _, name = spec.strip().partition(":")
    if not all(part.isidentifier() for part in (*module_name.split("."), name)):
        raise InvalidInputError(f"expected module:name, such as my_engine.tables:TABLE, not {spec!r:.80}")
    if sys.path[:1] != [here := str(Path.cwd())]:
        sys.path.insert(0, here)
    _refuse_other_copy(module_name)
    _refuse_other_copy("phases.table")  # Any table or target is built on this package.
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise InvalidInputError(f"cannot import {module_name}: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        raise InvalidInputError(f"{module_name} has nothing named {name}")
    return getattr(module, name)


def _refuse_other_copy(module_name: str) -> None:
    """A package that is imported already, or that is built in, wins over the one in the current directory."""
    local, top = Path(*module_name.split(".")), module_name.partition(".")[0]
    if not (local.with_suffix(".py").is_file() or (local / "__init__.py").is_file()):
        return
    used = (
        getattr(sys.modules[top], "__spec__", None) if top in sys.modules else importlib.util.find_spec(top)
    )
    roots = [Path(folder).parent for folder in used.submodule_search_locations or ()] if used else []
    if used and used.origin and used.has_location and not roots:
        roots = [Path(used.origin).parent]
    if roots and roots[0].resolve() == Path.cwd().resolve():
        return
    for source in sorted(Path(top).rglob("*.py")) or [Path(f"{top}.py")]:
        twins = [root / source for root in roots if (root / source).is_file()]
        if not (twins and filecmp.cmp(source, twins[0], shallow=False)):
            raise InvalidInputError(
                f"{source} in this directory would not be used: Python takes {top} from "
                f"{roots[0] if roots else 'itself'}, which differs. Install this copy, put it first with "
                "PYTHONPATH, or give the module another name"
            )


def is_machine_file(name: str | Path) -> bool:
    return str(name).strip().lower().endswith(".toml")


def load_machine(spec: str | None) -> Table | MachineSpec:
    """Return the machine that `spec` names, which may be any engine's, or the shipped table for None."""
    if spec is None:
        return TABLE
    if is_machine_file(spec):
        return read_machine(spec.strip())
    if ":" not in spec:
        raise InvalidInputError(f"expected module:name or a file named .toml, not {spec!r:.80}")
    if not isinstance(table := load_object(spec), Table):
        raise InvalidInputError(f"{spec} is a {type(table).__name__}, not a phases.Table")
    return table


def load_table(spec: str | None) -> Table:
    """Return a table for specphase's own loop to run."""
    return runnable(load_machine(spec))


def source_of(spec: str | None) -> Path | None:
    """Return the file that a machine was loaded from."""
    if spec and is_machine_file(spec):
        return Path(spec.strip())
    name = spec and getattr(sys.modules.get(spec.strip().partition(":")[0]), "__file__", None)
    return Path(name) if name else None
