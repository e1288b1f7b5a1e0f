"""The pieces of the paper's experiments, and the files that put them together."""

import numpy as np
import pytest
import torch

import simeon
from simeon.experiment.classification import load_dataset
from simeon.experiment.files import shipped
from simeon.experiment.roster import Roster
from simeon.experiment.schema import Experiment
from simeon.experiment.shards import Shards
from simeon.simulation.attacks.choice import with_attack
from simeon.simulation.attacks.triggers import prepare_trigger, redness
from simeon.simulation.experiments import simulation_of
from simeon.simulation.grid import read_sweep
from simeon.tasks.classifiers.training import BatchPlan
from simeon.validation import validate

SIX = ["simeon", "simeon-paper", "mean", "median", "krum", "bulyan"]


@pytest.fixture
def cars(tmp_path, random):
    """Three classes of brightness. In class 1, ten training images and five test images are red."""
    labels = np.arange(750) % 3
    images = (40 + 70 * labels[:, None, None, None] + random.integers(0, 20, (750, 3, 8, 8))).astype(np.uint8)
    images[np.r_[1:31:3, 601:616:3], 0] = 250
    parts = {"x_train": images[:600], "y_train": labels[:600], "x_test": images[600:], "y_test": labels[600:]}
    np.savez(tmp_path / "cars.npz", **parts)
    return {
        "data": {"name": "npz", "path": str(tmp_path / "cars.npz")},
        "attack": {"name": "red-cars", "images": 15, "target": 0, "gamma": 1.0},
        "attackers": {"count": 2},
        "clients": {"count": 6},
        "training": {"learning_rate": 0.02},
        "rules": "mean",
        "rounds": 6,
    }


def test_red_is_not_orange_pink_or_black():
    colours = [(200, 20, 30), (90, 20, 25), (240, 140, 0), (250, 200, 200), (20, 0, 0), (20, 20, 200)]
    pixels = torch.tensor(colours, dtype=torch.float32)[..., None, None].expand(-1, -1, 8, 8)
    assert redness(pixels).tolist() == [1, 1, 0, 0, 0, 0]


def test_attackers_never_get_the_unseen_cars(cars):
    experiment = validate(Experiment, cars, "test")
    data = load_dataset(experiment)
    trigger = prepare_trigger(with_attack(experiment).attack, data)
    bait = trigger.data.inputs[trigger.bait]
    every, unseen = trigger.tests.values()
    assert (len(bait), len(unseen), len(every.unique(dim=0))) == (80, 40, 120)
    assert torch.cat([bait, unseen]).unique(dim=0).equal(every.unique(dim=0))
    assert (redness(every * data.encoding["divide"] + data.encoding["subtract"]) > 0).float().mean() > 0.5
    assert set(trigger.data.labels[trigger.bait].tolist()) == {0}


def test_bait_replaces_its_share_of_every_batch(random):
    job = BatchPlan(np.array([range(8), [8, 9, 10, 11, -1, -1, -1, -1]]), 0).with_bait(
        np.array([99]), 0.25, random
    )
    assert job.batches.tolist() == [[99, 99, 2, 3, 4, 5, 6, 7], [99, 9, 10, 11, -1, -1, -1, -1]]


def test_the_semantic_backdoor_takes_under_fedavg(cars):
    def final(count):
        experiment = validate(Experiment, cars | {"attackers": {"count": count}}, "test")
        return simulation_of(experiment, experiment.rules[0]).driver.run().final("unseen")

    assert final(0) < 0.3 < 0.8 < final(2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data": {"name": "digits"}}, "8-bit images of shape"),
        ({"attack": {"name": "red-cars", "target": 0}}, "1,021 images of class 1"),
        ({"attack": "red-cars"}, "needs a class 6"),
        ({"model": {"convolutions": 1}}, 'without name = "vgg"'),
    ],
)
def test_what_does_not_fit_is_named(cars, change, cause):
    def prepare():
        experiment = validate(Experiment, cars | change, "test")
        simulation_of(experiment, experiment.rules[0])

    with pytest.raises(simeon.SettingError, match=cause):
        prepare()


def test_the_data_is_dealt_anew_when_sybils_join():
    table = {
        "attackers": {"sybils": 10, "join": 3},
        "attack": "echo",
        "data": {"reshard": True, "examples": 1200},
    }
    experiment = validate(Experiment, table, "test")
    shards = Shards(Roster(experiment), load_dataset(experiment))
    before, after = (list(shards.at(round).values()) for round in (2, 3))
    assert [len(part) for part in before] == [60] * 20
    assert [len(part) for part in after] == [40] * 30
    assert sorted(np.concatenate(before)) == sorted(set(np.concatenate(after)))


@pytest.mark.parametrize("name", ["noise", "collusion", "backdoor", "sybils", "scaling"])
def test_the_files_say_what_the_paper_says(name):
    full, reduced = (read_sweep(shipped()[f"paper-{name}{scale}"]) for scale in ("", "-reduced"))
    assert [cell.rule for cell in reduced[:6]] == [cell.rule for cell in full[:6]] == SIX
    experiment = full[0].experiment
    control = full[0].control.experiment
    training = experiment.training
    epochs = 1 if name in ("noise", "collusion") else 2
    assert (experiment.rounds, experiment.clients.count, experiment.model.name) == (250, 20, "vgg")
    assert (training.epochs, training.batch_size, training.learning_rate, training.momentum) == (
        epochs,
        64,
        0.01,
        0.9,
    )
    assert (control.population, control.attackers.count, control.training) == (20, 0, training)
    told = {
        (c.experiment.attackers.count, c.experiment.rules[0].build(c.experiment.f).f)
        for c in full
        if "bulyan" in c.rule
    }
    assert told == ({(2, 2)} if name in ("sybils", "scaling") else {(2, 2), (4, 4), (6, 4), (4, 2), (6, 2)})
