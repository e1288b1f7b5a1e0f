"""Find the user's own modules that a Python file imports, without running it."""

import ast
import sys
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from importlib.machinery import PathFinder
from pathlib import Path

from simeon.storage import stamp_of

_INSTALLED = {"site-packages", "dist-packages"}


def is_users(path: Path) -> bool:
    """Return whether a file or folder is outside the standard library, installed packages and Simeon."""
    real = path.resolve()
    libraries = Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1]
    return _INSTALLED.isdisjoint(real.parts) and not any(real.is_relative_to(p.resolve()) for p in libraries)


def imported_files(script: Path) -> dict[str, Path]:
    """Return, by module name, the source of all that the script imports, directly or not.

    The standard library, installed packages and Simeon are left out.
    """
    folders = [str(script.parent), *(entry for entry in sys.path if _INSTALLED.isdisjoint(Path(entry).parts))]
    found: dict[str, Path] = {}
    waiting = [(script, "")]
    while waiting:
        file, package = waiting.pop()
        for imported in _imports(file, package, stamp_of(file)):
            for name, source in _sources(imported, folders):
                if name not in found:
                    found[name] = source
                    waiting.append((source, name if source.stem == "__init__" else name.rpartition(".")[0]))
    return dict(sorted(found.items()))


@lru_cache(maxsize=1024)
def _imports(file: Path, package: str, stamp: tuple[int, ...]) -> list[str]:
    """Return the full names in a file's import statements, wherever they stand. Some may not be modules."""
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):  # running the file will say what is wrong
        return []
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = package.rsplit(".", node.level - 1)[0] if node.level else None
            names += [".".join(filter(None, [parent, node.module, alias.name])) for alias in node.names]
    return names


def _sources(name: str, folders: list[str]) -> Iterator[tuple[str, Path]]:
    """Yield the name and source of each package on the way to a module, and of the module."""
    parts = name.split(".")
    if parts[0] == "simeon" or parts[0] in sys.stdlib_module_names:
        return
    for depth, part in enumerate(parts, 1):
        spec = PathFinder.find_spec(part, folders)
        if spec is None:
            return
        if spec.origin and spec.origin.endswith(".py") and Path(spec.origin).is_file():
            yield ".".join(parts[:depth]), Path(spec.origin)
        folders = [str(Path(folder, part)) for folder in folders if Path(folder, part).is_dir()]
