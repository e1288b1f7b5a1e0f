"""What `identity` cannot see of an experiment: code can read anything, so only running it tells."""

import sys

from simeon.experiment.identity import CODE, forget_digests
from simeon.experiment.schema import Experiment
from simeon.extras import require
from simeon.storage import checksum, digest_of
from simeon.tasks.loading import load_object, unload_factories, watching_imports


def forget_loaded() -> None:
    """Drop all that this process has cached of the user's files."""
    forget_digests()
    unload_factories()
    classification = sys.modules.get("simeon.experiment.classification")  # importing it would import torch
    if classification is not None:
        classification.forget_dataset()


def fingerprint(experiment: Experiment) -> dict[str, str]:
    """Return checksums of the modules that get loaded, and of a built-in classifier's data and network."""
    if experiment.task is None:
        module = require("simeon.simulation.classifier_fingerprint", "lab")
        checksums: dict[str, str] = module.classifier_fingerprint(experiment)
        return checksums
    unload_factories()  # a module that is already loaded would go unseen
    with watching_imports() as files:
        load_object(experiment.task)
    return {CODE: checksum({"files": sorted(map(digest_of, files))}, {})}
