"""The built-in classifier as a task."""

import numpy as np
import pytest

from simeon.attacks import Backdoor, LabelFlip, SignFlip
from simeon.errors import SettingError
from simeon.experiment.classification import (
    classifier_for,
    classifier_workload,
    load_dataset,
    public_test_arrays,
    public_test_data,
    site_classifier,
)
from simeon.experiment.roster import Roster
from simeon.experiment.schema import Experiment
from simeon.federation.task import Context, Task
from simeon.privacy.settings import Noise
from simeon.simulation.attacks.choice import with_attack
from simeon.simulation.attacks.poisoning import poisoned, poisoned_task


def experiment(**settings):
    return Experiment.model_validate({"rules": "mean", "clients": {"count": 4}} | settings)


def jobs_of(workload):
    return [
        (workload.data_of(index, 1), Context(name, random=np.random.default_rng(index)))
        for index, name in enumerate(workload.roster.names)
    ]


def test_only_the_attackers_train_on_poison_whether_together_or_alone():
    settings = experiment(attack="label-flip", attackers={"count": 1}, training={"epochs": 3})
    workload = poisoned(classifier_workload(settings), with_attack(settings).attack)
    task = workload.task
    model = task.initial(0)
    together = list(task.train_together(model, jobs_of(workload)))
    for trained, (data, context) in zip(together, jobs_of(workload), strict=True):
        for name, array in task.train(model, data, context).items():
            np.testing.assert_allclose(array, trained[name], atol=1e-6)
    accuracies = [task.evaluate(trained, workload.test)["accuracy"] for trained in together]
    assert min(accuracies[:3]) > 0.7
    assert accuracies[3] < 0.1


def test_a_backdoor_is_measured():
    settings = experiment(attack={"name": "backdoor", "size": 2}, attackers={"count": 1})
    workload = poisoned(classifier_workload(settings), with_attack(settings).attack)
    honest, *_, attacker = workload.task.train_together(workload.task.initial(0), jobs_of(workload))
    assert workload.task.evaluate(honest, workload.test)["backdoor"] < 0.3
    assert workload.task.evaluate(attacker, workload.test)["backdoor"] > 0.9
    with pytest.raises(SettingError, match="needs a class 10"):
        poisoned(classifier_workload(settings), Backdoor(target=10))


def test_an_attack_on_data_is_refused_for_another_task():
    class Constant(Task):
        def initial(self, seed):
            return np.zeros(1)

        def train(self, model, data, context):
            return model

    task = Constant()
    roster = Roster(experiment())
    assert poisoned_task(task, SignFlip(), roster) is task
    with pytest.raises(SettingError, match=r"built-in classifiers.*noise, collusion, sign-flip, echo"):
        poisoned_task(task, LabelFlip(), roster)


def test_real_parties_have_the_simulations_model_and_rows():
    settings = experiment(privacy={"mode": "masked"})
    workload = classifier_workload(settings)
    encoding = load_dataset(settings).encoding
    model = workload.task.initial(0)
    coordinator = classifier_for(settings, encoding)
    public = public_test_data(public_test_arrays(settings), encoding)
    assert coordinator.evaluate(model, public) == workload.task.evaluate(model, workload.test)
    site, data_at, deal = site_classifier(workload.roster, "client-02", encoding, share=True)
    data = data_at(1)
    site.check(data, None)
    assert deal == ""
    assert np.array_equal(data.rows, workload.data_of(2, 1).rows)
    assert site.evaluate(model, data)["examples"] == 90
    for task in (coordinator, site):
        assert all(np.array_equal(array, model[name]) for name, array in task.initial(0).items())


def test_noisy_labels_are_trained_on_and_leave_the_shared_data_alone():
    workload = classifier_workload(experiment(training={"epochs": 3}))
    task = workload.task
    jobs = jobs_of(workload)
    data, context = jobs[1]
    truth = task.labels(data).values
    jobs[1] = task.with_labels(data, (truth + 1) % 10), context
    trained = task.train_together(task.initial(0), jobs)
    learnt = [task.evaluate(model, workload.test)["accuracy"] > 0.5 for model in trained]
    assert learnt == [True, False, True, True]
    assert np.array_equal(task.labels(data).values, truth)


WARY = """
import torch

class Network(torch.nn.Linear):
    def __init__(self):
        super().__init__(64, 10)

    def forward(self, inputs):
        assert not (self.training and inputs.any()), "it saw a record"
        return super().forward(inputs.flatten(1))
"""


def test_the_check_takes_a_step_and_under_noise_on_no_record(tmp_path):
    (tmp_path / "net.py").write_text(WARY)
    noise = Noise(level="local", epsilon=3.0)
    workload = classifier_workload(
        experiment(model={"factory": f"{tmp_path}/net.py:Network"}, privacy={"dp": noise})
    )
    workload.task.check(workload.data_of(0, 1), noise)
    with pytest.raises(SettingError, match=r"cannot be trained.*it saw a record"):
        workload.task.check(workload.data_of(0, 1), None)
