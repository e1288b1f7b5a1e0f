"""Load the user's own code, a task or a factory, which an experiment names as `file.py:name`."""

import importlib.util
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from simeon.errors import FileError, SettingError
from simeon.storage import stamp_of
from simeon.tasks.imports import imported_files, is_users


@dataclass
class _Loaded:
    """What loading factories has added to this process. They are from one folder at a time."""

    modules: dict[Path, ModuleType] = field(default_factory=dict)
    stamps: dict[Path, tuple[int, ...]] = field(default_factory=dict)
    """Of the factories' files, and of the modules that they import."""
    known_before: frozenset[str] = frozenset()
    added_folders: list[str] = field(default_factory=list)
    """To `sys.path`, by us or by the user's code."""

    def serves(self, script: Path) -> bool:
        """Return whether all that is loaded is from the script's folder, and has not been edited since."""
        return all(file.parent == script.parent for file in self.modules) and all(
            file.exists() and stamp_of(file) == stamp for file, stamp in self.stamps.items()
        )

    def own_modules(self) -> list[str]:
        """Return the names of the user's modules and packages that were imported since."""
        if not self.modules:
            return []
        folders = {script.parent for script in self.modules}
        added = sys.modules.keys() - self.known_before
        packages = set()
        for name in added:
            file = _file_of(sys.modules[name])
            if file in self.stamps or file.parent in folders:
                packages.add(name.partition(".")[0])
        return [name for name in added if name.partition(".")[0] in packages]


_loaded = _Loaded()


def _file_of(module: object) -> Path:
    # Through __dict__, since asking a lazy module for an attribute would load it.
    return Path(getattr(module, "__dict__", {}).get("__file__") or "")


@contextmanager
def watching_imports() -> Iterator[set[Path]]:
    """Yield a set that, after the block, has the files of the user's modules that were loaded in it.

    They are unloaded with the factories, whichever way they were found.
    """
    files: set[Path] = set()
    modules = dict(sys.modules)
    folders = set(sys.path)
    try:
        yield files
    finally:
        for name, module in list(sys.modules.items()):
            if modules.get(name) is not module and _is_users_module(name, module):
                # A module that was loaded from its path is known only to the one that holds it.
                held = [value for value in vars(module).values() if type(value) is ModuleType]
                unlisted = [other for other in held if sys.modules.get(other.__name__) is not other]
                files.update(file for file in map(_file_of, [module, *unlisted]) if is_users_file(file))
        for file in files - _loaded.stamps.keys():
            _watch(file)
        _loaded.added_folders += [new for new in sys.path if new not in folders and is_users(Path(new))]


def is_users_file(file: Path) -> bool:
    """Return whether the file exists, and is neither a library's nor Simeon's."""
    return file.is_file() and is_users(file)


def _is_users_module(name: str, module: object) -> bool:
    """Return whether it is the user's: not `__main__` under another name, nor code that a library wrote."""
    if name.startswith(("__", "_remote_module")) or not is_users_file(_file_of(module)):
        return False
    package = _file_of(sys.modules.get(name.partition(".")[0]))
    return not package.is_file() or is_users(package)


def _watch(file: Path) -> None:
    _loaded.stamps[file] = stamp_of(file)
    # Python trusts bytecode whose source has the same size, and the same time to the second.
    with suppress(OSError):
        Path(importlib.util.cache_from_source(str(file))).unlink()


def unload_factories() -> None:
    """Have the factories and the user's modules run afresh when next used, since they may read files."""
    global _loaded
    for name in _loaded.own_modules():
        del sys.modules[name]
    sys.path[:] = [folder for folder in sys.path if folder not in _loaded.added_folders]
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
        _watch(file)
    if str(script.parent) not in sys.path:
        _loaded.added_folders.append(str(script.parent))
        sys.path.append(str(script.parent))  # so that it can import its neighbours, as a script can
    spec = importlib.util.spec_from_file_location(f"simeon_user_{script.stem}", script)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    _loaded.modules[script] = module
    try:
        with watching_imports():
            spec.loader.exec_module(module)
    except BaseException:
        unload_factories()
        raise
    return module


def load_object(reference: str) -> Any:
    """Run the file of a `file.py:name`, unless it has been run, and return what it calls by that name."""
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py"):
        raise SettingError(f"code is named as file.py:name, not {Path(reference).name!r}")
    if not Path(file).is_file():
        raise FileError(f"cannot read {file}: no such file")
    module = _module(Path(file).absolute())
    if not hasattr(module, name):
        raise SettingError(f"{file} has no function or task {name!r}")
    return getattr(module, name)


def load_factory(reference: str) -> Callable[[], Any]:
    """Return the function that a `file.py:function` names."""
    function: Callable[[], Any] = load_object(reference)
    if not callable(function):
        raise SettingError(f"{reference} is not a function")
    return function


@contextmanager
def seeded() -> Iterator[None]:
    """Seed Python's, NumPy's and torch's global generators, so that a factory yields the same each time."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch = sys.modules.get("torch")  # a task that has not imported it must not have it loaded
    with nullcontext() if torch is None else torch.random.fork_rng([]):
        random.seed(0)
        np.random.seed(0)
        if torch is not None:
            torch.default_generator.manual_seed(0)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
