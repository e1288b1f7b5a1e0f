"""Write a new federation's folder."""

import json
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path
from typing import Any

import tomli_w

from simeon.deployment import keys
from simeon.deployment.app import (
    ADDRESS,
    AUTHORITY,
    EXPERIMENT_FILE,
    PARTIES_OWN_KEYS,
    Enrolment,
    PartyEntry,
    check_deployable,
)
from simeon.deployment.drills import DRILL_FILE, DRILL_TEMPLATE
from simeon.deployment.home import SITE_FILE
from simeon.deployment.operator_config import OPERATOR_FILE, PUBLIC_TEST, PUBLIC_TEST_FILE
from simeon.deployment.trial import prepare_coordinator, try_site
from simeon.errors import FileError, SettingError
from simeon.experiment.files import merged, parse_overrides, read_experiment, read_table
from simeon.experiment.own_task import own_workload
from simeon.experiment.roster import Roster
from simeon.experiment.schema import Experiment
from simeon.extras import require
from simeon.federation.record import subfolder
from simeon.storage import write_secret, write_text
from simeon.tasks.classifiers.settings import ENCODING, ENCODING_FILE, table_files
from simeon.tasks.imports import imported_files

_HIGHEST_PORT = 65_535
_OWNER_ONLY = 0o700
_CLASSIFICATION = "simeon.experiment.classification"


@dataclass(frozen=True)
class _Plan:
    """A federation's sites. It `has_data` if the experiment's is theirs, and not just a sample."""

    roster: Roster
    has_data: bool
    sizes: Mapping[str, float] = field(default_factory=dict)


def initialise(
    folder: Path, file: Path, overrides: Sequence[str], names: Sequence[str], address: str, listen: str
) -> None:
    """Write the app, the operator's folder and each party's, for the experiment in `file`.

    With `names`, those are the sites, and each says for itself where its data is. Without, the sites are the
    experiment's, and the task is tried on the first one's data. Raises a SimeonError, and leaves nothing, if
    the federation could not work.
    """
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileError(f"{folder} exists already, and may hold keys: choose a new folder")
    if not re.match(ADDRESS, address) or int(address.rpartition(":")[2]) > _HIGHEST_PORT:
        raise SettingError(f"an address is written HOST:PORT, not {address!r}")
    table = merged(read_table(file), parse_overrides(overrides))
    if names and "sites" in table:
        overrides = [*overrides, "sites=[]"]  # the names take their place
    experiment = read_experiment(file, overrides)
    check_deployable(experiment, file)
    plan = _plan_with_names(experiment, names) if names else _plan_with_data(experiment)
    if len({subfolder(name).lower() for name in plan.roster.names}) < len(plan.roster.names):
        raise SettingError("two sites' names differ only in case or punctuation, and would share a folder")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:  # all of it appears, or none
            draft = Path(scratch, "federation").absolute()
            _write_federation(draft, table, plan, address, listen)
            _try_out(draft, plan)
            draft.replace(folder)
    except OSError as error:
        raise FileError(f"cannot write {folder}: {error.strerror}") from error


def _plan_with_names(experiment: Experiment, names: Sequence[str]) -> _Plan:
    if experiment.clients.declare_sizes:
        raise SettingError("with --site, set clients.declare_sizes and each size in the app afterwards")
    sample = experiment.data.model_copy(update={"public": experiment.data.public or experiment.data.path})
    experiment = experiment.model_copy(update={"data": sample})
    return _Plan(Roster(experiment.for_sites(len(names)), names), has_data=False)


def _plan_with_data(experiment: Experiment) -> _Plan:
    if experiment.task is None:
        workload = require(_CLASSIFICATION, "lab").classifier_workload(experiment)
    elif not experiment.sites:
        raise SettingError("a task needs sites: name each with --site, or give the experiment `sites`")
    elif experiment.clients.declare_sizes:  # only for that need every site's data be opened
        workload = own_workload(experiment)
    else:
        roster = Roster(experiment.for_sites(len(experiment.sites)), list(experiment.sites))
        return _Plan(roster, has_data=True)
    return _Plan(workload.roster, has_data=True, sizes=workload.declared_sizes())


def _write_federation(folder: Path, table: dict[str, Any], plan: _Plan, address: str, listen: str) -> None:
    experiment = plan.roster.experiment
    names = plan.roster.names
    helpers = experiment.privacy.helpers
    _write_app(folder / "app", table, experiment)
    Enrolment(
        address=address,
        sites={name: PartyEntry(size=plan.sizes.get(name)) for name in names},
        helpers=dict.fromkeys(helpers, PartyEntry()),
    ).write(folder / "app")
    authority, certificate, server_key = keys.make_certificates(address.rpartition(":")[0].strip("[]"))
    write_text(folder / "app" / AUTHORITY, authority.decode())
    _write_operator(folder / "operator", experiment, listen)
    write_text(folder / "operator/server.crt", certificate.decode())
    write_secret(folder / "operator/server.key", server_key)
    for name in names:
        _write_party(folder, name, _template(SITE_FILE, settings=_toml(_site_settings(name, plan))))
    for name in helpers:
        _write_party(folder, name, tomli_w.dumps({"name": name}))
    write_text(folder / "README.md", _template("README.md", address=address, folder=subfolder(names[0])))


def _write_app(folder: Path, table: dict[str, Any], experiment: Experiment) -> None:
    """Write the experiment and its code. Each party says for itself where its data is."""
    folder.mkdir(parents=True)
    table = {key: value for key, value in table.items() if key not in PARTIES_OWN_KEYS}
    table = merged(table, {"clients": {"count": experiment.clients.count}})
    for key in ("path", "public"):
        table.get("data", {}).pop(key, None)
    if experiment.attack is not None:
        _copy_code(DRILL_TEMPLATE, folder / DRILL_FILE)
    if experiment.model.factory is not None:
        table["model"]["factory"] = _copy_script(experiment.model.factory, folder)
        table["model"]["send_frozen"] = experiment.model.send_frozen  # an app that lacks it is of 0.1.0
    if experiment.task is not None:
        table["task"] = _copy_script(experiment.task, folder)
        _copy_imports(experiment.task, folder)
    else:
        encoding = require(_CLASSIFICATION, "lab").load_dataset(experiment).encoding
        write_text(folder / ENCODING_FILE, json.dumps(ENCODING.stamp(encoding), indent=1))
    write_text(folder / EXPERIMENT_FILE, tomli_w.dumps(table))
    write_text(folder / "pyproject.toml", _template("app.toml"))


def _copy_script(reference: str, folder: Path) -> str:
    """Copy the file of a `file.py:name` into the app, and return the reference as the app has it."""
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py"):
        raise SettingError(f"code is named as file.py:name, not {Path(reference).name!r}")
    _copy_code(Path(file), folder / Path(file).name)
    return f"{Path(file).name}:{name}"


def _copy_imports(reference: str, folder: Path) -> None:
    """Copy the user's modules that a `file.py:name` imports, to where the app's copy finds them."""
    for module, source in imported_files(Path(reference.rpartition(":")[0])).items():
        place = folder.joinpath(*module.split("."))
        _copy_code(source, place / source.name if source.stem == "__init__" else place.with_suffix(".py"))


def _copy_code(source: Path, target: Path) -> None:
    if not source.is_file():
        raise FileError(f"cannot read {source}: no such file")
    if target.exists() and target.read_bytes() != source.read_bytes():
        raise SettingError(f"the app has another {target.name} already: rename {source}")
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def _write_operator(folder: Path, experiment: Experiment, listen: str) -> None:
    folder.mkdir(mode=_OWNER_ONLY)
    test = '# test = "public.csv"' if experiment.test is None else _toml({"test": experiment.test})
    write_text(folder / OPERATOR_FILE, _template(OPERATOR_FILE, listen=_toml({"listen": listen}), test=test))
    if experiment.task is None:
        arrays = require(_CLASSIFICATION, "lab").public_test_arrays(experiment)
        if arrays is not None:
            PUBLIC_TEST.save(folder / PUBLIC_TEST_FILE, {}, arrays)


def _write_party(federation: Path, name: str, settings: str) -> None:
    home = federation / "sites" / subfolder(name)
    home.mkdir(mode=_OWNER_ONLY, parents=True)
    write_text(home / SITE_FILE, settings)


def _site_settings(name: str, plan: _Plan) -> dict[str, Any]:
    experiment = plan.roster.experiment
    data = experiment.data
    settings: dict[str, Any] = {"name": name}
    if experiment.task is not None:
        settings["data"] = experiment.sites.get(name, "")
    elif not plan.has_data:
        settings |= {"data": "", "share": False}
    elif data.path is None:
        settings["share"] = True
    elif data.name == "csv" and not data.site and Path(data.path).is_dir():
        (file,) = (file for file in table_files(Path(data.path)) if file.stem == name)
        settings |= {"data": str(file), "share": False}
    else:
        settings |= {"data": data.path, "share": True}
    if experiment.privacy.dp is not None:
        settings["budget"] = experiment.privacy.dp.model_dump(exclude={"clip"})
    return settings


def _try_out(folder: Path, plan: _Plan) -> None:
    """Run the app's own copy of the code, which is all that a site will have."""
    prepare_coordinator(folder, plan.roster.experiment.start)
    if plan.has_data:
        first_site = plan.roster.names[plan.roster.honest()[0]]
        try_site(folder / "app", folder / "sites" / subfolder(first_site))
    for cache in list(folder.rglob("__pycache__")):
        shutil.rmtree(cache)


def _template(name: str, **values: str) -> str:
    return (resources.files("simeon.deployment") / "templates" / name).read_text("utf-8").format(**values)


def _toml(table: dict[str, Any]) -> str:
    return tomli_w.dumps(table).strip()
