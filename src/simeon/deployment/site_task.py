"""Load what a site trains: the pinned app's task, with the data that the site's own settings name."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from simeon.deployment.app import App
from simeon.deployment.drills import load_drill
from simeon.deployment.home import SITE_FILE, SiteConfig
from simeon.errors import SettingError
from simeon.experiment.own_task import load_task, open_data
from simeon.experiment.roster import Roster
from simeon.experiment.sites import anchored_sources
from simeon.extras import require
from simeon.federation.task import Task
from simeon.tasks.classifiers.settings import OWN_DATA
from simeon.tasks.imports import imported_files


@dataclass(frozen=True)
class SiteTask:
    """A task with one site's data.

    Attributes:
        data_at: Gives the site's data in a round. Only `data.reshard` makes it differ.
        source: The data's file or folder, or else the text that names it. None for a public data set.
        deal: A digest of how the source was dealt out to the sites, or "" if this site took all of it.
    """

    roster: Roster
    task: Task
    data_at: Callable[[int], Any]
    source: Path | str | None
    deal: str = ""


def load_site_task(home: Path, app: App, config: SiteConfig) -> SiteTask:
    """Run the app's code, and open the site's data. In a drill, an attacker's task is wrapped."""
    roster = app.roster()
    experiment = roster.experiment
    shares_public_data = config.share and experiment.task is None and experiment.data.name not in OWN_DATA
    if not config.data and not shares_public_data:
        raise SettingError(f"{home / SITE_FILE}: set data to the path of this site's examples")
    drill = load_drill(app, roster)
    if experiment.task is None:
        site_task = _built_in_task(home, app, config)
    else:
        site_task = _own_task(home, app, roster, config)
    if drill is None:
        return site_task
    return replace(site_task, task=drill.wrap(site_task.task, roster.names.index(config.name)))


def _own_task(home: Path, app: App, roster: Roster, config: SiteConfig) -> SiteTask:
    if config.share:
        raise SettingError(f"{home / SITE_FILE}: share is for the built-in classifiers, not for a task")
    task = load_task(roster.experiment)
    _check_imports(app, str(roster.experiment.task))
    source: str = anchored_sources(config.data, home)
    data = open_data(task, source)
    is_path = os.path.exists(source)  # noqa: PTH110, since a long query is no error here
    return SiteTask(roster, task, lambda _: data, Path(source) if is_path else source)


def _check_imports(app: App, task: str) -> None:
    """Raise a SettingError if a module of this host would run in place of a different one of the app's."""
    for file in imported_files(Path(task.rpartition(":")[0])).values():
        if not file.is_relative_to(app.folder):
            continue
        name = file.relative_to(app.folder)
        for namesake in (Path(folder, name) for folder in sys.path):
            if namesake.is_file() and namesake.read_bytes() != file.read_bytes():
                raise SettingError(f"{namesake.absolute()} would be imported in place of the app's {name}")


def _built_in_task(home: Path, app: App, config: SiteConfig) -> SiteTask:
    path = str(home.absolute() / Path(config.data).expanduser()) if config.data else None
    roster = app.roster(path)
    classification = require("simeon.experiment.classification", "lab")
    task, data_at, deal = classification.site_classifier(roster, config.name, app.encoding, config.share)
    kind = roster.experiment.data.name
    if path is None or kind not in OWN_DATA:
        return SiteTask(roster, task, data_at, None)
    file = path.rpartition(":")[0] if kind == "factory" else path
    return SiteTask(roster, task, data_at, Path(file), deal)
