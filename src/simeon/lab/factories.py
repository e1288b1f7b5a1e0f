"""The user's own code, named in an experiment as `file.py:function`."""

import importlib.util
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch

from simeon.errors import FileError, SettingError
from simeon.experiment.imports import imported_files
from simeon.storage import stamp_of


@dataclass
class _Loaded:
    """What loading factories has added to this process. They are from one folder at a time."""

    modules: dict[Path, ModuleType] = field(default_factory=dict)
    stamps: dict[Path, tuple[int, ...]] = field(default_factory=dict)
    """Of the factories' files, and of the modules that they import."""
    known_before: frozenset[str] = frozenset()
    added_folder: str | None = None

    def serves(self, script: Path) -> bool:
        """Whether nothing loaded has been edited since, or is another folder's module of the same name."""
        return all(file.parent == script.parent for file in self.modules) and all(
            file.exists() and stamp_of(file) == stamp for file, stamp in self.stamps.items()
        )

    def own_modules(self) -> list[str]:
        """The names of the user's modules and packages that were imported since."""
        if not self.modules:
            return []
        folders = {script.parent for script in self.modules}
        added = sys.modules.keys() - self.known_before
        packages = set()
        for name in added:
            # Through __dict__, since asking a lazy module for an attribute would load it.
            file = Path(getattr(sys.modules[name], "__dict__", {}).get("__file__") or "")
            if file in self.stamps or file.parent in folders:
                packages.add(name.partition(".")[0])
        return [name for name in added if name.partition(".")[0] in packages]


_loaded = _Loaded()


def unload_factories() -> None:
    """Have the factories and the user's modules run afresh when next used, since they may read files."""
    global _loaded
    for name in _loaded.own_modules():
        del sys.modules[name]
    if _loaded.added_folder in sys.path:
        sys.path.remove(_loaded.added_folder)
    importlib.invalidate_caches()
    _loaded = _Loaded()


def _module(script: Path) -> ModuleType:
    if not _loaded.serves(script):
        unload_factories()
    if script in _loaded.modules:
        return _loaded.modules[script]
    if not _loaded.modules:
        _loaded.known_before = frozenset(sys.modules)
    for file in [script, *imported_files(script).values()]:
        _loaded.stamps[file] = stamp_of(file)
        # Python trusts bytecode whose source has the same size, and the same time to the second.
        with suppress(OSError):
            Path(importlib.util.cache_from_source(str(file))).unlink()
    if str(script.parent) not in sys.path:
        _loaded.added_folder = str(script.parent)
        sys.path.append(_loaded.added_folder)  # so that it can import its neighbours, as a script can
    spec = importlib.util.spec_from_file_location(f"simeon_user_{script.stem}", script)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = _loaded.modules[script] = module
    try:
        spec.loader.exec_module(module)
    except BaseException:
        unload_factories()
        raise
    return module


def load_factory(reference: str) -> Callable[[], Any]:
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py"):
        raise SettingError(f"a factory is written file.py:function, not {Path(reference).name!r}")
    if not Path(file).is_file():
        raise FileError(f"cannot read {file}: no such file")
    function: Callable[[], Any] | None = getattr(_module(Path(file).absolute()), name, None)
    if not callable(function):
        raise SettingError(f"{file} has no function {name!r}")
    return function


@contextmanager
def seeded() -> Iterator[None]:
    """Seed Python's, NumPy's and torch's global generators, so that a factory yields the same each time."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng([]):
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
