"""Local training, in whichever way is fastest for the network and the device."""

from simeon.tasks.classifiers.data import Dataset
from simeon.tasks.classifiers.networks import Runner
from simeon.tasks.classifiers.settings import Training
from simeon.tasks.classifiers.training.base import Trainer
from simeon.tasks.classifiers.training.jobs import Job
from simeon.tasks.classifiers.training.perceptron import PerceptronTrainer, perceptron_layers
from simeon.tasks.classifiers.training.separate import SeparateTrainer
from simeon.tasks.classifiers.training.stacked import StackedTrainer

__all__ = ["Job", "Trainer", "choose_trainer"]


def choose_trainer(runner: Runner, data: Dataset, settings: Training) -> Trainer:
    if not data.inputs.is_cpu:
        if (stacked := StackedTrainer(runner, data, settings)).works():
            return stacked
    elif perceptron_layers(runner.network) and not runner.bfloat16:
        return PerceptronTrainer(runner, data, settings)
    return SeparateTrainer(runner, data, settings)
