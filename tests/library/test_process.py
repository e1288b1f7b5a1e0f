"""Imports, threads, forks, memory and the kernel cache."""

import os
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import federation, python

import simeon


def test_import_loads_nothing_heavy():
    code = "import sys, simeon; print({'torch', 'flwr', 'numba', 'pydantic', 'ml_dtypes'} & set(sys.modules))"
    assert python(code) == "set()"


@pytest.mark.parametrize("rule", ["simeon", "median"])
def test_results_do_not_depend_on_threads_or_on_other_callers(rule, monkeypatch):
    inputs = [federation(seed, 8, 400_000, np.float32) for seed in range(3)]
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    alone = [simeon.aggregate(updates, rule=rule).value for updates in inputs]
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda updates: simeon.aggregate(updates, rule=rule).value, inputs * 6))
    assert all((a == b).all() for a, b in zip(alone * 6, together, strict=True))


def test_threads_can_make_the_first_call_together_even_after_the_main_one_has_ended():
    code = """
import os, threading, time, numpy as np, simeon
register = threading._register_atexit  # fails in the pool's import; the delay lets the other threads meet it
threading._register_atexit = lambda *args: (time.sleep(0.3), register(*args))
def work():
    threading.main_thread().join()
    os.write(1, b"%d " % simeon.aggregate(np.ones((8, 500_000), np.float32)).value.sum())
for _ in range(4):
    threading.Thread(target=work).start()
"""
    assert python(code).split() == ["500000"] * 4


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_can_aggregate():
    code = """
import multiprocessing, numpy as np, simeon
def total(_):
    return float(simeon.aggregate(np.ones((8, 1_000_000), np.float32)).value.sum())
first = total(0)
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(first, *pool.map(total, range(2)))
"""
    assert python(code) == "1000000.0 1000000.0 1000000.0"


@pytest.mark.parametrize(
    "rule", ["simeon", "mean", "median", "bulyan", "centered-clipping", "arc+nnm+trimmed-mean"]
)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_extra_memory_is_the_output_and_a_tenth_of_the_input(rule, dtype):
    updates = list(federation(0, 20, 500_000, dtype))
    simeon.aggregate(updates, rule=rule, f=2)
    tracemalloc.start()
    simeon.aggregate(updates, rule=rule, f=2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < updates[0].nbytes * (1 + 0.1 * len(updates))


def test_kernels_are_cached_where_the_install_folder_cannot_be_written(tmp_path):
    package = tmp_path / "site" / "simeon"
    shutil.copytree(Path(simeon.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "arrays" / "kernels" / "__pycache__").touch()  # stops even root from making the folder
    code = """
import simeon
simeon.aggregate([1.0, 2.0], rule="mean")
print(simeon.__file__, sum(simeon.arrays.kernels.loops.weighted_sum.stats.cache_hits.values()))
"""
    environment = os.environ | {"PYTHONPATH": str(package.parent), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    printed = [python(code, env=environment) for _ in range(2)]
    assert printed == [f"{package / '__init__.py'} {hits}" for hits in (0, 1)]
