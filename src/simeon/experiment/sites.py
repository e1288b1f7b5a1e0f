"""The `sites` of an experiment file: each site's name, and the source of its data."""

import os
from pathlib import Path
from typing import Any

from simeon.limits import MAX_POPULATION


def anchored_sources(sources: Any, folder: Path) -> Any:
    """Return one source, or a list or table of them, with any that names a file in `folder` made absolute."""
    if isinstance(sources, dict):
        return {name: _anchored(source, folder) for name, source in sources.items()}
    if isinstance(sources, list):
        return [_anchored(source, folder) for source in sources]
    return _anchored(sources, folder)


def _anchored(source: Any, folder: Path) -> Any:
    if not isinstance(source, str) or not source:
        return source
    path = folder.absolute() / Path(source).expanduser()
    return str(path) if os.path.exists(path) else source  # noqa: PTH110, since a long query is no error here


def sites_table(sites: Any) -> Any:
    """Return sources by name, from a table, a list of sources, a folder of them, or a number of sites."""
    if type(sites) is int and 0 <= sites <= MAX_POPULATION:
        digits = max(2, len(str(sites - 1)))
        return {f"site-{number:0{digits}}": str(number) for number in range(sites)}
    if isinstance(sites, str):
        if not Path(sites).is_dir():
            raise ValueError(f"{sites} is not a folder with a file or a folder for each site")
        sites = [str(path) for path in sorted(Path(sites).iterdir()) if path.name[0] not in ".~_"]
    if isinstance(sites, list) and all(isinstance(source, str) for source in sites):
        table = {Path(source).stem: source for source in sites}
        if len(table) < len(sites):
            raise ValueError(
                "two sources have the same name, but for a suffix or a folder: give a table of names"
            )
        return table
    return sites
