"""Write a new federation's folder."""

import json
import re
import shutil
import tempfile
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w

from simeon.deployment import app, keys
from simeon.deployment.app import App, Member, Members, check_deployable
from simeon.deployment.remote import PUBLIC_TEST, PUBLIC_TEST_FILE
from simeon.errors import FileError, SettingError
from simeon.experiment.classification import load_dataset
from simeon.experiment.files import merged, parse_overrides, read_experiment, read_table
from simeon.experiment.roster import Roster
from simeon.experiment.schema import Experiment
from simeon.federation.record import subfolder
from simeon.lab.simulation import Simulation
from simeon.storage import write_secret, write_text
from simeon.tasks.classifiers.encoding import encode
from simeon.tasks.classifiers.settings import ENCODING, OWN_DATA, table_files
from simeon.tasks.classifiers.sources import SOURCES

_MAX_TESTED = 10_000


def _template(name: str, **values: str) -> str:
    return (resources.files("simeon.deployment") / "templates" / name).read_text("utf-8").format(**values)


def initialise(
    folder: Path, file: Path, overrides: Sequence[str], names: Sequence[str], address: str, listen: str
) -> None:
    """With `names`, the experiment's data is only a sample of what those sites hold."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileError(f"{folder} exists already, and may hold keys: choose a new folder")
    if not re.match(app.ADDRESS, address) or int(address.rpartition(":")[2]) > 65_535:
        raise SettingError(f"an address is written HOST:PORT, not {address!r}")
    experiment = read_experiment(file, overrides)
    check_deployable(experiment, file)
    if names:
        if experiment.clients.declare_sizes:
            raise SettingError("with --site, set clients.declare_sizes and each size in the app afterwards")
        sample = experiment.data.model_copy(update={"public": experiment.data.public or experiment.data.path})
        experiment = experiment.model_copy(update={"data": sample})
        roster, sizes = Roster(experiment.for_sites(len(names)), names), {}
    else:
        simulation = Simulation(experiment, experiment.rules[0])
        roster, sizes = simulation.roster, simulation.population.sizes
    if len({subfolder(name).lower() for name in roster.names}) < len(roster.names):
        raise SettingError("two sites' names differ only in case or punctuation, and would share a folder")
    declared = sizes if experiment.clients.declare_sizes else {}
    sites = {name: Member(size=declared.get(name)) for name in roster.names}
    helpers = experiment.privacy.helpers
    members = Members(address=address, sites=sites, helpers=dict.fromkeys(helpers, Member()))
    table = merged(read_table(file), parse_overrides(overrides))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:  # all of it appears, or none
            (new := Path(scratch, "federation")).mkdir()
            _write_app(new / "app", table, roster.experiment, members)
            _write_operator(new, address, listen)
            _write_public_test(new / "operator", experiment)
            for name in roster.names:
                _write_site(new / "sites" / subfolder(name), name, experiment, sample=bool(names))
            for name in helpers:
                (new / "sites" / name).mkdir(mode=0o700)
                write_text(new / "sites" / name / "site.toml", tomli_w.dumps({"name": name}))
            first = roster.names[0]
            write_text(new / "README.md", _template("README.md", address=address, folder=subfolder(first)))
            App(new / "app").roster()
            new.replace(folder)
    except OSError as error:
        raise FileError(f"cannot write {folder}: {error.strerror}") from error


def _write_app(folder: Path, table: dict[str, Any], experiment: Experiment, members: Members) -> None:
    folder.mkdir()
    table = merged(table, {"clients": {"count": experiment.clients.count}})
    for key in ("path", "public"):  # each site says where its own data is
        table.get("data", {}).pop(key, None)
    if factory := experiment.model.factory:
        file, _, function = factory.rpartition(":")
        shutil.copyfile(file, folder / Path(file).name)
        table["model"]["factory"] = f"{Path(file).name}:{function}"
    write_text(folder / app.EXPERIMENT, tomli_w.dumps(table))
    write_text(
        folder / app.ENCODING_FILE, json.dumps(ENCODING.stamp(load_dataset(experiment).encoding), indent=1)
    )
    write_text(folder / "pyproject.toml", _template("app.toml"))
    members.write(folder)


def _write_operator(folder: Path, address: str, listen: str) -> None:
    (own := folder / "operator").mkdir(mode=0o700)
    authority, certificate, key = keys.make_certificates(address.rpartition(":")[0].strip("[]"))
    write_text(folder / "app" / app.AUTHORITY, authority.decode())
    write_text(own / "server.crt", certificate.decode())
    write_secret(own / "server.key", key)
    write_text(
        own / "operator.toml", _template("operator.toml", listen=tomli_w.dumps({"listen": listen}).strip())
    )


def _write_public_test(folder: Path, experiment: Experiment) -> None:
    """Where sites keep their metrics to themselves, the coordinator can test only on public examples."""
    data, encoding = experiment.data, load_dataset(experiment).encoding
    if experiment.privacy.tells_metrics or (data.name in OWN_DATA and not data.public):
        return
    examples = SOURCES[data.name](data.model_copy(update={"path": data.public or data.path}))
    inputs, labels = encode(examples, encoding, data.public)
    chosen = np.flatnonzero(examples.test | bool(data.public))[:_MAX_TESTED]
    PUBLIC_TEST.save(folder / PUBLIC_TEST_FILE, {}, {"inputs": inputs[chosen], "labels": labels[chosen]})


def _write_site(folder: Path, name: str, experiment: Experiment, sample: bool) -> None:
    data, table = experiment.data, dict[str, Any](name=name)
    if sample:
        table |= {"data": "", "share": False}
    elif data.name == "csv" and not data.site and Path(data.path or "").is_dir():
        (file,) = (file for file in table_files(Path(data.path or "")) if file.stem == name)
        table |= {"data": str(file), "share": False}
    else:
        table |= ({"data": data.path} if data.path else {}) | {"share": True}
    if noise := experiment.privacy.dp:
        table["budget"] = noise.model_dump(exclude={"clip"})
    folder.mkdir(mode=0o700, parents=True)
    write_text(folder / "site.toml", _template("site.toml", settings=tomli_w.dumps(table).strip()))
