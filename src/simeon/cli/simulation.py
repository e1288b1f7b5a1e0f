"""The commands that simulate and report. Their heavy libraries load only once the input is checked."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from simeon.cli.terminal import announce, output, plain, progress
from simeon.errors import SettingError, unknown
from simeon.extras import require

if TYPE_CHECKING:
    from simeon.federation.record import Round

Folder = Annotated[
    Path | None, typer.Option("--output", "-o", help="The folder for results.", show_default="runs/NAME")
]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", help="Change a setting of the file, as in clients.count=10.")
]


def demo(
    private: Annotated[bool, typer.Option("--private", help="Compare the privacy modes instead.")] = False,
    folder: Folder = None,
    overrides: Overrides = None,
) -> None:
    """Train with 6 of 20 clients attacking, under FedAvg and under Simeon."""
    from simeon.experiment.files import shipped

    name = "demo-private" if private else "demo"
    run(shipped()[name], folder, overrides)
    output.print(f"To change it: simeon example {name} > mine.toml, edit that, then simeon run mine.toml")


def example(name: Annotated[str | None, typer.Argument(help="Leave out to list them.")] = None) -> None:
    """Print an experiment or sweep file that comes with Simeon."""
    from simeon.experiment.files import shipped

    if name is None:
        print(*shipped(), sep="\n")
    elif name in shipped():
        print(shipped()[name].read_text(encoding="utf-8"), end="")
    else:
        raise SettingError(unknown("example", name, shipped()))


def run(
    file: Annotated[Path, typer.Argument(help="A TOML experiment, or an example's name.")],
    folder: Folder = None,
    overrides: Overrides = None,
) -> None:
    """Run an experiment. Run it again to go on from where it stopped."""
    from simeon.experiment.files import locate, read_experiment

    experiment = read_experiment(locate(file), overrides or [])
    folder = folder or Path("runs", file.stem)
    require("simeon.report.run", "lab" if experiment.task is None else "report")
    from simeon.cli.results import ProgressNotes, summarise
    from simeon.simulation.experiments import run_simulation

    notes = ProgressNotes(folder)
    with progress() as bars:
        rule_bars = {}
        for rule in experiment.rules:
            rule_bars[rule.shown] = bars.add_task(plain(rule.shown), total=experiment.rounds, note="")

        def advance(rule: str, entry: "Round") -> None:
            bars.update(rule_bars[rule], completed=entry.number, note=notes.after(rule, entry))

        records = run_simulation(experiment, folder, advance, announce)
    summarise(folder, records)


def sweep(
    file: Annotated[Path, typer.Argument(help="A TOML sweep, or an example's name.")],
    folder: Folder = None,
    overrides: Overrides = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Local processes.", show_default="one a core")
    ] = None,
    dask: Annotated[
        str | None, typer.Option(help="A Dask scheduler's address, to run there instead.")
    ] = None,
) -> None:
    """Run a grid of rules × attacks × scenarios × seeds. Finished cells are skipped."""
    from simeon.experiment.files import locate
    from simeon.simulation.grid import read_sweep

    cells = read_sweep(locate(file), overrides or [])
    folder = folder or Path("runs", file.stem)
    has_classifiers = any(cell.experiment.task is None for cell in cells)
    require("simeon.simulation.sweeps", "lab" if has_classifiers else "report")
    from simeon.cli.results import summarise_sweep
    from simeon.simulation.sweeps import run_sweep

    with progress() as bars:
        bar = bars.add_task("runs", total=None, note="")
        rows = run_sweep(
            cells,
            folder,
            jobs=jobs,
            dask=dask,
            on_progress=lambda done, total: bars.update(bar, completed=done, total=total),
            announce=announce,
        )
    summarise_sweep(rows)
    report(folder)


def report(
    folder: Annotated[Path, typer.Argument(help="The folder of a run, a sweep or a federation.")],
) -> None:
    """Write the report of a run or a sweep, finished or not."""
    require("simeon.report.run", "report")
    from simeon.report.outcomes import INDEX_FILE, read_rows
    from simeon.report.run import read_records, write_run_report
    from simeon.report.sweep import write_sweep_report

    if (folder / INDEX_FILE).exists():
        page = write_sweep_report(folder, read_rows(folder))
    else:
        if (folder / "operator").is_dir():  # a real federation's
            folder = folder / "run"
        page = write_run_report(folder, read_records(folder))
    output.print(plain(f"Report: {page}"))
