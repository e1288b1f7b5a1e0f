"""Make the task, the data and the starting weights that an experiment names."""

import inspect
from pathlib import Path

from simeon.arrays.files import read_model
from simeon.errors import SettingError
from simeon.experiment.roster import Roster
from simeon.experiment.schema import Experiment
from simeon.experiment.workload import Workload
from simeon.federation.task import Task
from simeon.federation.task_runner import TaskRunner
from simeon.tasks.loading import load_object


def load_task(experiment: Experiment) -> Task:
    """Return the experiment's `task`, which names a task, a class of task, or a function that returns one.

    A class or a function is given the experiment's `options` as keyword arguments.
    """
    assert experiment.task is not None
    named = load_object(experiment.task)
    if isinstance(named, Task) and experiment.options:
        raise SettingError(f"{experiment.task} is a task already, so it can take no options")
    task = named
    if callable(named) and not isinstance(named, Task):
        try:
            inspect.signature(named).bind(**experiment.options)
        except TypeError as error:
            raise SettingError(f"the options do not fit {experiment.task}: {error}") from None
        task = named(**experiment.options)
    if not isinstance(task, Task):
        raise SettingError(f"{experiment.task} gives a {type(task).__name__}, not a simeon.Task")
    return task


def task_runner(experiment: Experiment, task: Task) -> TaskRunner:
    """Return a runner of the task, with the experiment's seed, starting weights and time limit."""
    start = None if experiment.start is None else read_model(Path(experiment.start))
    return TaskRunner(task, experiment.seed, start, experiment.timeout)


def open_data(task: Task, source: str) -> object:
    """Return what the task loads from a source. Raises a SettingError if it has no way to."""
    if type(task).load is Task.load:
        raise SettingError(f"{type(task).__name__} needs a method load(source), to open a site's data")
    try:
        return task.load(source)
    except Exception as error:
        error.add_note(f"That was while loading {source!r}.")
        raise


def own_workload(experiment: Experiment) -> Workload:
    """Return the experiment's own task, with the data of all its `sites`."""
    if not experiment.sites:
        raise SettingError(
            'a task needs sites, which say where the data is: sites = { north = "north.csv", … }'
        )
    roster = Roster(experiment.for_sites(len(experiment.sites)), list(experiment.sites))
    task = load_task(experiment)
    data = [open_data(task, source) for source in experiment.sites.values()]
    test = None if experiment.test is None else open_data(task, experiment.test)
    return Workload(task, roster, lambda index, _: data[index], test)
