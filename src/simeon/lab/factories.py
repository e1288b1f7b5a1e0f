"""The user's own code, named in an experiment as `file.py:function`."""

import importlib.util
import sys
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any

from simeon.errors import FileError, SettingError


@lru_cache(maxsize=8)
def _module(path: Path, modified: int) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"simeon_user_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its neighbours, as a script can
    spec.loader.exec_module(module)
    return module


def load_factory(reference: str) -> Callable[[], Any]:
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py"):
        raise SettingError(f"a factory is written file.py:function, not {Path(reference).name!r}")
    if not Path(file).is_file():
        raise FileError(f"cannot read {file}: no such file")
    function: Callable[[], Any] | None = getattr(
        _module(Path(file), Path(file).stat().st_mtime_ns), name, None
    )
    if not callable(function):
        raise SettingError(f"{file} has no function {name!r}")
    return function
