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
    """`OMP_NUM_THREADS`, as NumPy and PyTorch obey it, or else the cores that we may use."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked):
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pool() -> concurrent.futures.Executor:
    return concurrent.futures.ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="simeon")


@cache
def _blas() -> tuple[Any, threading.Lock]:
    return ThreadpoolController().select(user_api="blas"), threading.Lock()


if hasattr(os, "register_at_fork"):  # neither threads nor the locks that they hold survive a fork
    os.register_at_fork(after_in_child=_pool.cache_clear)
    os.register_at_fork(after_in_child=_blas.cache_clear)


@contextmanager
def quiet_blas() -> Iterator[None]:
    """Keep BLAS on one thread. Its others would spin long after a small product, on the kernels' cores."""
    blas, lock = _blas()
    if not lock.acquire(blocking=False):  # the limit is the process's, so one caller at a time sets it
        yield
        return
    try:
        with blas.limit(limits=1):
            yield
    finally:
        lock.release()


def share(worker: Callable[[Iterator[int]], None], jobs: int) -> None:
    """Run `worker` here and on spare threads. All draw job numbers from one iterator."""
    numbers = iter(range(jobs))
    spare = min(thread_count(), jobs) - 1 if jobs > 1 else 0
    futures: list[concurrent.futures.Future[None]] = []
    # Once the main thread has ended, there are no spare threads to be had: the pool refuses work, or its
    # module fails to load, which a second caller meets as an ImportError.
    with suppress(RuntimeError, ImportError):
        futures.extend(_pool().submit(worker, numbers) for _ in range(spare))
    try:
        worker(numbers)
    finally:
        list(numbers)  # after Ctrl-C, leave the others nothing to start
        for future in futures:
            if not future.cancel():
                future.result()
