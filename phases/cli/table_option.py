"""`--table` and `--target` name an object as `module:name`."""

import importlib
import sys
from pathlib import Path
from typing import Annotated

import typer

from phases.errors import InvalidInputError
from phases.machine.rows import Table
from phases.table import TABLE

TableOption = Annotated[
    str | None, typer.Option(metavar="MODULE:NAME", help="Your own phase table, in place of the shipped one.")
]


def load_object(spec: str) -> object:
    """Import `module:name`. As with `python -m`, modules in the current directory come first."""
    module_name, _, name = spec.strip().partition(":")
    if not all(part.isidentifier() for part in (*module_name.split("."), name)):
        raise InvalidInputError(f"expected module:name, such as my_engine.tables:TABLE, not {spec!r:.80}")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, here)
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise InvalidInputError(f"cannot import {module_name}: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        raise InvalidInputError(f"{module_name} has nothing named {name}")
    return getattr(module, name)


def load_table(spec: str | None) -> Table:
    """Return the table that `spec` names, or the shipped one for None."""
    table = TABLE if spec is None else load_object(spec)
    if not isinstance(table, Table):
        raise InvalidInputError(f"{spec} is a {type(table).__name__}, not a phases.Table")
    return table


def source_of(spec: str | None) -> Path | None:
    """Return the file that a table was loaded from."""
    name = spec and getattr(sys.modules.get(spec.strip().partition(":")[0]), "__file__", None)
    return Path(name) if name else None
