"""Run a sweep's cells on local processes or on a Dask cluster. Each finished cell is a file."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import threadpool_limits

import simeon
from simeon.errors import SimeonError
from simeon.experiment.schema import Experiment
from simeon.experiment.sweep import Cell
from simeon.extras import require
from simeon.kernels.threads import thread_count
from simeon.lab.data import device_of
from simeon.lab.simulation import Simulation
from simeon.report.outcomes import Outcome, Row, read_rows, save_outcome, save_rows
from simeon.storage import occupied

_alone = threading.Lock()


def run_cell(experiment: Experiment) -> Outcome:
    """On one thread, so that a cell gives the same result wherever it runs."""
    with _alone, threadpool_limits(1):  # torch's seed is the process's, so cells cannot share one
        torch.set_num_threads(1)
        gc.collect()  # the last cell's data may be large, and is held in a cycle
        return Outcome.of(Simulation(experiment, experiment.rules[0]).run())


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
    """Run the cells that the folder lacks, and their controls."""
    runs = {run.key: run for cell in cells for run in (cell.control, cell) if run is not None}
    place = folder / "cells" / simeon.__version__  # another release may have another rule
    with occupied(folder):
        place.mkdir(parents=True, exist_ok=True)
        save_rows(folder, [_row(cell, place.relative_to(folder)) for cell in cells])
        waiting = [run for key, run in runs.items() if not (place / f"{key}.json").exists()]
        on_progress(len(runs) - len(waiting), len(runs))
        if waiting:
            on_gpu = dask is None and any(device_of(run.experiment) == "cuda" for run in waiting)
            with _workers(min(jobs or (1 if on_gpu else thread_count()), len(waiting)), dask) as pool:
                futures = {pool.submit(run_cell, run.experiment): run for run in waiting}
                for done, future in enumerate(as_completed(futures), len(runs) - len(waiting) + 1):
                    run = futures[future]
                    if isinstance(error := future.exception(), SimeonError):
                        raise SimeonError(f"scenario {run.scenario!r}, seed {run.experiment.seed}: {error}")
                    save_outcome(place / f"{run.key}.json", future.result())
                    on_progress(done, len(runs))
    return read_rows(folder)


def _row(cell: Cell, place: Path) -> dict[str, Any]:
    assert cell.control is not None
    return {
        "scenario": cell.scenario,
        "attack": cell.attack,
        "rule": cell.rule,
        "seed": cell.experiment.seed,
        "outcome": (place / f"{cell.key}.json").as_posix(),
        "control": (place / f"{cell.control.key}.json").as_posix(),
    }
