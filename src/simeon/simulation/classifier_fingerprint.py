"""What a built-in classifier's data and network really are, where they come from the user's files."""

import hashlib
import inspect
from contextlib import suppress
from pathlib import Path
from types import FunctionType

import torch

from simeon.experiment.classification import forget_dataset, load_dataset
from simeon.experiment.identity import CODE, DATA, NETWORK
from simeon.experiment.schema import Experiment
from simeon.storage import checksum, digest_of
from simeon.tasks.classifiers.networks import build_network, weights_of
from simeon.tasks.loading import is_users_file, seeded, unload_factories, watching_imports

_PROBES = 2  # examples that the network is tried on


def classifier_fingerprint(experiment: Experiment) -> dict[str, str]:
    """Return checksums of the examples, the network and the modules that get loaded."""
    has_data = experiment.data.path is not None or experiment.data.public is not None
    if not has_data and experiment.model.factory is None:
        return {}
    has_code = experiment.data.name == "factory" or experiment.model.factory is not None
    if has_code:  # a module that is already loaded would go unseen
        forget_dataset()
        unload_factories()
    on_host = experiment.training.model_copy(update={"device": "cpu"})  # a cluster's client may have no GPU
    with watching_imports() as files:
        data = load_dataset(experiment.model_copy(update={"training": on_host}))
    checksums = {DATA: data.checksum} if has_data else {}
    if experiment.model.factory is not None:
        with watching_imports() as more_files, seeded(), torch.no_grad():
            network = build_network(experiment.model, data, seed=0).eval()
            size = float(network(data.inputs[:_PROBES].clone()).abs().sum())
            # Few digits, since the last ones differ between processors.
            traits = {"layers": _layers(network), "output": f"{size:.4g}"}
            checksums[NETWORK] = checksum(traits, weights_of(network))
            with suppress(Exception):  # it is run only for what it imports; training reports any fault
                network.train()(data.inputs[:_PROBES].clone())
        files |= more_files | _sources(network)
    if has_code:
        checksums[CODE] = checksum({"files": sorted(map(digest_of, files))}, {})
    return checksums


def _sources(network: torch.nn.Module) -> set[Path]:
    """Return the user's files that hold the layers' code, even if they were run without an import."""
    methods = [inspect.getattr_static(layer, "forward", None) for layer in network.modules()]
    files = {Path(method.__code__.co_filename) for method in methods if isinstance(method, FunctionType)}
    return set(filter(is_users_file, files))


def _layers(network: torch.nn.Module) -> str:
    """Return a digest of each layer's class and plain settings, such as a rate of dropout."""
    described = [
        (type(layer).__name__, [item for item in vars(layer).items() if isinstance(item[1], int | float)])
        for layer in network.modules()
    ]
    return hashlib.sha256(repr(described).encode()).hexdigest()
