"""Run a sweep's cells on local processes or on a Dask cluster. Each finished cell is a file."""

import gc
import multiprocessing
import os
import secrets
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import threadpool_limits

from simeon import __version__
from simeon.arrays.kernels.threads import thread_count
from simeon.errors import FileError, RoundError, SimeonError
from simeon.experiment.schema import Experiment
from simeon.experiment.sweep import Cell, key_of
from simeon.extras import require
from simeon.report.outcomes import Outcome, Row, read_rows, save_outcome, save_rows
from simeon.report.pages import REPORT_FILE
from simeon.report.sweep import CSV_FILE
from simeon.simulation.experiments import simulation_of
from simeon.simulation.fingerprint import fingerprint, forget_loaded
from simeon.storage import occupied
from simeon.tasks.classifiers.data import choose_device
from simeon.tasks.classifiers.settings import PARTITION_KEYS
from simeon.tasks.loading import watching_imports

_MAX_NAMED = 10
_alone = threading.Lock()


def run_cell(experiment: Experiment, key: str, sweep: str) -> Outcome:
    """On one thread, so that a cell gives the same result wherever it runs.

    `key` is the cell's as the sweep found it, and `sweep` is a token that no other sweep has.
    """
    with _alone, threadpool_limits(1):  # torch's seed is the process's, so cells cannot share one
        torch.set_num_threads(1)
        _join(sweep)
        if key_of(experiment) != key:
            raise FileError("its model or data files changed during the sweep, or differ on a worker")
        gc.collect()  # the last cell's data may be large, and is held in a cycle
        with watching_imports():  # so that the next sweep loads them afresh
            record = simulation_of(experiment, experiment.rules[0]).driver.run()
    return Outcome.of(record)


@lru_cache(maxsize=1)
def _join(sweep: str) -> None:
    """Once a sweep, since a cluster's workers outlive it."""
    forget_loaded()


def _start_worker() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # on Ctrl-C, just stop
    parent = multiprocessing.parent_process()
    assert parent is not None

    def leave() -> None:  # a killed sweep must not leave its workers behind
        parent.join()
        os._exit(1)

    threading.Thread(target=leave, daemon=True).start()


@contextmanager
def _workers(jobs: int, dask: str | None) -> Iterator[Executor]:
    if dask is None:
        pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _start_worker)
        try:
            yield pool
        except BrokenProcessPool as error:
            raise SimeonError("a worker died, perhaps for lack of memory: try fewer --jobs") from error
        finally:
            pool.shutdown(cancel_futures=True)
        return
    distributed = require("distributed", "dask")
    try:
        client = distributed.Client(dask, timeout=10)
    except (OSError, ValueError) as error:
        raise SimeonError(f"cannot reach a Dask scheduler at {dask}: {error}") from error
    with client:
        yield client.get_executor(pure=False)


def run_sweep(
    cells: Sequence[Cell],
    folder: Path,
    *,
    jobs: int | None = None,
    dask: str | None = None,
    on_progress: Callable[[int, int], None] = lambda *_: None,
) -> list[Row]:
    """Run the cells that the folder lacks, and their controls.

    If no round trains in some of them, the rest are finished and kept, and a RoundError names those.
    """
    place = Path("cells", __version__)  # another release may have another rule
    runs, rows = _plan(cells, place)
    with occupied(folder):
        (folder / place).mkdir(parents=True, exist_ok=True)
        for outdated in (REPORT_FILE, CSV_FILE):
            (folder / outdated).unlink(missing_ok=True)
        save_rows(folder, rows)
        waiting = {folder / file: run for file, run in runs.items() if not (folder / file).exists()}
        finished = len(runs) - len(waiting)
        on_progress(finished, len(runs))
        untrained = []
        if waiting:
            on_gpu = dask is None and any(
                choose_device(run.experiment.training.device) == "cuda" for run in waiting.values()
            )
            with _workers(min(jobs or (1 if on_gpu else thread_count()), len(waiting)), dask) as pool:
                token = secrets.token_hex(8)
                files = {
                    pool.submit(run_cell, run.experiment, run.key, token): f for f, run in waiting.items()
                }
                for done, future in enumerate(as_completed(files), finished + 1):
                    run = waiting[files[future]]
                    try:
                        save_outcome(files[future], future.result())
                    except RoundError as error:
                        untrained.append(f"{_named(run)}, attack {run.attack!r}: {error}")
                    except SimeonError as error:
                        raise SimeonError(f"{_named(run)}: {error}") from error
                    on_progress(done, len(runs))
    if untrained:
        heading = f"{len(untrained)} of {len(runs)} runs have no result; the others are kept in {folder}"
        raise RoundError("\n".join([heading, *sorted(untrained)[:_MAX_NAMED]]))
    return read_rows(folder)


def _named(run: Cell) -> str:
    return f"scenario {run.scenario!r}, seed {run.experiment.seed}"


def _plan(cells: Sequence[Cell], place: Path) -> tuple[dict[str, Cell], list[dict[str, Any]]]:
    """Each distinct run by the file for its outcome, and the rows of the sweep's index."""
    forget_loaded()
    fingerprints: dict[str, list[str]] = {}
    runs: dict[str, Cell] = {}

    def file_of(run: Cell) -> str:
        sources = repr([run.experiment.data.model_dump(exclude=set(PARTITION_KEYS)), run.experiment.model])
        if sources not in fingerprints:
            try:
                fingerprints[sources] = list(fingerprint(run.experiment).values())
            except SimeonError as error:
                raise SimeonError(f"{_named(run)}: {error}") from error
        file = (place / f"{'-'.join([run.key, *fingerprints[sources]])}.json").as_posix()
        runs[file] = run
        return file

    rows = []
    for cell in cells:
        assert cell.control is not None
        names = {"scenario": cell.scenario, "attack": cell.attack, "rule": cell.rule}
        rows.append(
            names | {"seed": cell.experiment.seed, "control": file_of(cell.control), "outcome": file_of(cell)}
        )
    forget_loaded()  # the workers load their own
    return runs, rows
