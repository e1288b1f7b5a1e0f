"""Run kernels on several threads.

Numba's own threading layers each fail either after a fork or under concurrent callers. The
kernels release the GIL instead, and run on an ordinary pool.
"""

import concurrent.futures
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController


def thread_count() -> int:
    """Return `OMP_NUM_THREADS`, as NumPy and PyTorch obey it, or else the number of cores that we may use."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdecimal() and int(requested):
        return int(requested)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@cache
def _pool() -> concurrent.futures.Executor:
    return concurrent.futures.ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="simeon")


@cache
def _blas_and_lock() -> tuple[Any, threading.Lock]:
    """Return the controller of BLAS's threads, and the lock that whoever limits them must hold."""
    return ThreadpoolController().select(user_api="blas"), threading.Lock()


if hasattr(os, "register_at_fork"):  # neither threads nor the locks that they hold survive a fork
    os.register_at_fork(after_in_child=_pool.cache_clear)
    os.register_at_fork(after_in_child=_blas_and_lock.cache_clear)


@contextmanager
def quiet_blas() -> Iterator[None]:
    """Keep BLAS on one thread. Its others would spin long after a small product, on the kernels' cores."""
    blas, lock = _blas_and_lock()
    if not lock.acquire(blocking=False):  # the limit is the process's, so one caller at a time sets it
        yield
        return
    try:
        with blas.limit(limits=1):
            yield
    finally:
        lock.release()


def run_jobs(worker: Callable[[Iterator[int]], None], job_count: int) -> None:
    """Run `worker` on this thread and on spare ones, and return when all the jobs are done.

    Every worker is given the same iterator, from which it draws the numbers of its jobs.
    """
    pending_jobs = iter(range(job_count))
    spare_threads = min(thread_count(), job_count) - 1 if job_count > 1 else 0
    futures: list[concurrent.futures.Future[None]] = []
    # Once the main thread has ended, there are no spare threads to be had: the pool refuses work, or its
    # module fails to load, which a second caller meets as an ImportError.
    with suppress(RuntimeError, ImportError):
        for _ in range(spare_threads):
            futures.append(_pool().submit(worker, pending_jobs))
    try:
        worker(pending_jobs)
    finally:
        list(pending_jobs)  # after Ctrl-C, leave the others nothing to start
        for future in futures:
            if not future.cancel():
                future.result()
