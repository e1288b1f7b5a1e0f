"""The commands that simulate and report. Their heavy libraries load only once the input is checked."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from simeon.cli.terminal import announce, errors, output, plain, print_table, progress
from simeon.errors import SettingError, unknown
from simeon.extras import require

if TYPE_CHECKING:
    from simeon.federation.record import Record, Round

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

    run(shipped()[name := "demo-private" if private else "demo"], folder, overrides)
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

    experiment, folder = read_experiment(locate(file), overrides or []), folder or Path("runs", file.stem)
    from simeon.simulation.experiments import run_simulation

    with progress() as bars:
        tasks = {
            r.shown: bars.add_task(plain(r.shown), total=experiment.rounds, note="") for r in experiment.rules
        }

        def advance(rule: str, entry: "Round") -> None:
            bars.update(tasks[rule], completed=entry.number)
            if "accuracy" in entry.metrics:
                bars.update(tasks[rule], note=f"accuracy {entry.metrics['accuracy']:.1%}")

        records = run_simulation(experiment, folder, advance, announce)
    summarise(folder, records)


def summarise(folder: Path, records: list["Record"]) -> None:
    from simeon.experiment.runs import MODEL_FILE
    from simeon.federation.record import subfolder
    from simeon.report.pages import percent
    from simeon.report.run import write_run_report

    metrics = records[0].measures
    rows = [
        [
            "mean (FedAvg)" if (rule := record.header["rule"]) == "mean" else rule,
            *(percent(record.final(metric)) for metric in metrics),
            percent(record.attackers_share()),
            str(folder / subfolder(rule) / MODEL_FILE),
        ]
        for record in records
    ]
    print_table(["rule", *metrics, "attackers' weight", "model"], rows, left=(0, len(metrics) + 2))
    for record in records:
        if skipped := [entry.skipped for entry in record.rounds if entry.skipped]:
            errors.print(plain(f"{record.header['rule']} skipped {len(skipped)} rounds: {skipped[0]}"))
    output.print(plain(f"Report: {write_run_report(folder, records)}"))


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
    from simeon.experiment.sweep import read_sweep

    cells, folder = read_sweep(locate(file), overrides or []), folder or Path("runs", file.stem)
    require("simeon.lab.sweeps", "lab")
    from simeon.lab.sweeps import run_sweep
    from simeon.report.outcomes import averaged, worst

    with progress() as bars:
        task = bars.add_task("runs", total=None, note="")
        rows = run_sweep(
            cells,
            folder,
            jobs=jobs,
            dask=dask,
            on_progress=lambda done, total: bars.update(task, completed=done, total=total),
        )
    rules = list(dict.fromkeys(row.rule for row in rows))
    for measure, heading in (
        ("loss", "worst loss, in points"),
        ("backdoor_gain", "worst backdoor gain, in points"),
    ):
        if table := worst(averaged(rows, measure)):
            lines = [
                [name, *(f"{found[r][1]:.1f}" if r in found else "–" for r in rules)]
                for name, found in table.items()
            ]
            print_table([heading, *rules], lines)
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
        folder = folder / "run" if (folder / "operator").is_dir() else folder
        page = write_run_report(folder, read_records(folder))
    output.print(plain(f"Report: {page}"))
