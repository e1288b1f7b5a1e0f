"""The `simeon` command."""

import os
import sys
from typing import Annotated

import typer

import simeon
from simeon.cli import aggregate, federation, simulation
from simeon.cli.terminal import errors, plain
from simeon.errors import SimeonError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (
    simulation.demo,
    aggregate.aggregate,
    simulation.run,
    simulation.sweep,
    simulation.report,
    simulation.example,
):
    app.command()(command)
for step in (federation.init, federation.up, federation.enrol, federation.serve, federation.rollback):
    app.command(rich_help_panel="A real federation")(step)
app.add_typer(federation.site, name="site", rich_help_panel="A real federation")


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Federated learning that stays right when participants lie."""
    if version:
        print(simeon.__version__)
        raise typer.Exit


def main() -> None:
    """Run the command. An error that the user can act on is printed with no traceback, and exits with 1."""
    # PyTorch's idle threads would spin, and on a busy machine make a small model ten times slower.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    try:
        app()
    except SimeonError as error:
        cause = str(error)
    except MemoryError as error:
        cause = f"there is not enough memory: {str(error) or 'an allocation failed'}"
    for line in f"error: {cause}".split("\n"):
        errors.print(plain(line))
    sys.exit(1)
