"""Run a sweep: plan its distinct runs, hand those that are missing to workers, and keep each as a file."""

import secrets
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Executor, as_completed
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from simeon import __version__
from simeon.arrays.kernels.threads import thread_count
from simeon.errors import RoundError, SettingError, SimeonError
from simeon.experiment.own_task import load_task, open_data, task_runner
from simeon.experiment.schema import Experiment
from simeon.extras import require
from simeon.federation.goal import Goal
from simeon.report.outcomes import ACCURACY, Row, read_rows, save_index, save_outcome
from simeon.report.pages import REPORT_FILE
from simeon.report.sweep import CSV_FILE
from simeon.simulation.fingerprint import fingerprint, forget_loaded
from simeon.simulation.grid import Cell
from simeon.simulation.workers import Job, JobResult, dask_workers, local_workers, run_job
from simeon.storage import occupied
from simeon.tasks.classifiers.settings import PARTITION_KEYS
from simeon.tasks.loading import watching_imports

_CELLS_FOLDER = Path("cells", __version__)  # another release may have another rule
_MAX_FAILURES_NAMED = 10
_MAX_TRACEBACKS = 3


@dataclass(frozen=True)
class _Run:
    """One distinct run: a cell that asks for it, and its job."""

    cell: Cell
    job: Job


def run_sweep(
    cells: Sequence[Cell],
    folder: Path,
    *,
    jobs: int | None = None,
    dask: str | None = None,
    on_progress: Callable[[int, int], None] = lambda *_: None,
    announce: Callable[[str], None] = lambda _: None,
) -> list[Row]:
    """Run the cells that the folder lacks, and their controls, and return them all.

    They run on `jobs` local processes, or at the Dask scheduler `dask`. `on_progress` is told how many runs
    are done and how many there are, and `announce` each line of the tracebacks that runs went on from.

    Raises:
        SimeonError: Before any run, if a task has no known main metric; or if a run is refused or fails.
        RoundError: If some runs have no result. The rest are finished and kept first.
    """
    runs, index = _plan(cells)
    failures = []
    with occupied(folder):
        (folder / _CELLS_FOLDER).mkdir(parents=True, exist_ok=True)
        for outdated in (REPORT_FILE, CSV_FILE):
            (folder / outdated).unlink(missing_ok=True)
        save_index(folder, index)
        missing = {folder / file: run for file, run in runs.items() if not (folder / file).exists()}
        finished = len(runs) - len(missing)
        on_progress(finished, len(runs))
        if missing:
            with _workers(missing.values(), jobs, dask) as workers:
                for failure in _make_runs(missing, workers, announce):
                    if failure is not None:
                        failures.append(failure)
                    finished += 1
                    on_progress(finished, len(runs))
    if failures:
        heading = f"{len(failures)} of {len(runs)} runs have no result; the others are kept in {folder}"
        raise RoundError("\n".join([heading, *sorted(failures)[:_MAX_FAILURES_NAMED]]))
    return read_rows(folder)


def _workers(runs: Collection[_Run], jobs: int | None, dask: str | None) -> AbstractContextManager[Executor]:
    if dask is not None:
        return dask_workers(dask)
    if jobs is None:
        jobs = 1 if any(_uses_gpu(run.job.experiment) for run in runs) else thread_count()
    return local_workers(min(jobs, len(runs)))


def _uses_gpu(experiment: Experiment) -> bool:
    """Return whether a built-in classifier trains on a GPU. Where a task of the user's trains is unknown."""
    if experiment.task is not None:
        return False
    device: str = require("simeon.tasks.classifiers.data", "lab").choose_device(experiment.training.device)
    return device == "cuda"


def _make_runs(
    runs: dict[Path, _Run], workers: Executor, announce: Callable[[str], None]
) -> Iterator[str | None]:
    """Save each run's outcome to its file. As each ends, yield None, or else why it has no result."""
    sweep_token = secrets.token_hex(8)
    files = {workers.submit(run_job, run.job, sweep_token): file for file, run in runs.items()}
    shown_tracebacks: set[str] = set()
    for future in as_completed(files):
        cell = runs[files[future]].cell
        place = f"{_place_of(cell)}, attack {cell.attack!r}"
        try:
            result: JobResult = future.result()
        except RoundError as error:
            yield f"{place}: {error}"
            continue
        except SimeonError as error:
            raise SimeonError(f"{_place_of(cell)}: {error}") from error
        for text in result.tracebacks:
            if text not in shown_tracebacks and len(shown_tracebacks) < _MAX_TRACEBACKS:
                shown_tracebacks.add(text)
                for line in [f"{place}, rule {cell.rule!r}: the task raised an error", *text.splitlines()]:
                    announce(line)
        if cell.control is None and result.outcome.final is None:
            yield (
                f"{_place_of(cell)}: even the control ends with no believable {result.outcome.metric}, "
                "so there is nothing to compare with. See first that `simeon run` trains the task"
            )
            continue
        save_outcome(files[future], result.outcome)
        yield None


def _place_of(cell: Cell) -> str:
    return f"scenario {cell.scenario!r}, seed {cell.experiment.seed}"


def _plan(cells: Sequence[Cell]) -> tuple[dict[str, _Run], list[dict[str, Any]]]:
    """Return each distinct run by the file for its outcome, and the entries of the sweep's index."""
    forget_loaded()
    inspections: dict[str, tuple[list[str], Goal]] = {}
    runs: dict[str, _Run] = {}

    def add_run(cell: Cell) -> str:
        sources = _sources_of(cell.experiment)
        if sources not in inspections:
            try:
                inspections[sources] = (
                    list(fingerprint(cell.experiment).values()),
                    _goal_of(cell.experiment),
                )
            except SimeonError as error:
                raise SimeonError(f"{_place_of(cell)}: {error}") from error
        checksums, goal = inspections[sources]
        file = (_CELLS_FOLDER / f"{'-'.join([cell.key, *checksums])}.json").as_posix()
        if file not in runs or cell.control is None:  # FedAvg under no attack may be its own control
            runs[file] = _Run(cell, Job(cell.experiment, goal, cell.key))
        return file

    index = []
    for cell in cells:
        assert cell.control is not None
        index.append(
            {
                "scenario": cell.scenario,
                "attack": cell.attack,
                "rule": cell.rule,
                "seed": cell.experiment.seed,
                "control": add_run(cell.control),
                "outcome": add_run(cell),
            }
        )
    forget_loaded()  # the workers load their own
    return runs, index


def _sources_of(experiment: Experiment) -> str:
    """Return all that decides an experiment's fingerprint and main metric, which are slow to find."""
    data = experiment.data.model_dump(exclude=set(PARTITION_KEYS))
    task = experiment.model_dump(include={"task", "options", "maximize", "minimize"})
    return repr([data, experiment.model, task])


def _goal_of(experiment: Experiment) -> Goal:
    """Return the main metric: as declared, or else as the first model's metrics suggest.

    It is settled before any run, since a ruined one may lack it and suggest another.
    Raises a SettingError if there is none.
    """
    if experiment.task is None:
        return Goal.declared(experiment.maximize, experiment.minimize) or ACCURACY
    if not experiment.sites:
        raise SettingError('a task needs sites, which say where the data is: sites = "FOLDER"')
    with watching_imports():
        task = load_task(experiment)
        declared = experiment.goal(task)
        if declared is not None:
            return declared
        runner = task_runner(experiment, task)
        data = open_data(task, experiment.test or next(iter(experiment.sites.values())))
        _, metrics = runner.evaluate({**runner.spec.shared, **runner.spec.local}, data)
    inferred = Goal.resolved(None, metrics)
    if inferred is not None:
        return inferred
    if not metrics:
        raise SettingError(
            "a sweep compares runs by a main metric, and the task measures nothing: "
            'give it a method evaluate(model, data) that returns, say, {"loss": 0.3}'
        )
    raise SettingError(
        f"a sweep compares runs by a main metric, and none is known among {', '.join(metrics):.200}: "
        'set maximize = "NAME" or minimize = "NAME", in the file or on the task'
    )
