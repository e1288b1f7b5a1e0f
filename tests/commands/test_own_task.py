"""A user's own task, from an experiment file."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import regression
from safetensors.numpy import load_file, save_file
from support import assert_same_model

import simeon

FROM_FILES = """
import numpy as np
from regression_task import Regression

class Mine(Regression):
    def load(self, source):
        table = np.loadtxt(source)
        return table[:, 1:], table[:, 0]
"""


@pytest.fixture
def project(command):
    """A task and its data, in a folder other than the current one."""
    Path("project/data").mkdir(parents=True)
    shutil.copy(regression.__file__, "project/regression_task.py")
    Path("project/mine.py").write_text(FROM_FILES)
    for name, (inputs, targets) in regression.sites(4).items():
        np.savetxt(f"project/data/{name}.txt", np.column_stack([targets, inputs]))
    Path("project/data/.DS_Store").write_text("")

    def run(settings, *options):
        Path("project/mine.toml").write_text(f'task = "mine.py:Mine"\nrounds = 3\n{settings}')
        return command("run", "project/mine.toml", *options)

    return run


@pytest.mark.parametrize(
    "sites",
    [
        '"data"',
        '["data/a.txt", "data/b.txt", "data/c.txt", "data/d.txt"]',
        '{ a = "data/a.txt", b = "data/b.txt", c = "data/c.txt", d = "data/d.txt" }',
    ],
)
def test_a_file_gives_what_simulate_gives(project, sites):
    done = project(f"sites = {sites}\noptions.rate = 0.1")
    assert done.code == 0, done.err
    expected = simeon.simulate(regression.Regression(rate=0.1), regression.sites(4), rounds=3)
    for name, model in (("model", expected.model), ("best", expected.best_model)):
        found = load_file(f"runs/mine/simeon/{name}.safetensors")
        np.testing.assert_allclose(found["weight"], model["weight"], rtol=1e-9)
    assert "mse" in Path("runs/mine/report.html").read_text(encoding="utf-8")


def test_a_number_of_sites_a_test_set_and_a_start(project):
    save_file({"weight": regression.TRUTH, "bias": np.zeros(1)}, "project/start.safetensors")
    settings = 'sites = 4\ntest = "9"\nstart = "start.safetensors"\nprivacy.mode = "committee"'
    done = project(
        settings, "--set", "task=project/regression_task.py:Regression", "--set", "options.rate=0.001"
    )
    assert done.code == 0, done.err
    np.testing.assert_allclose(
        load_file("runs/mine/simeon/model.safetensors")["weight"], regression.TRUTH, atol=0.01
    )


def test_a_run_goes_on_only_with_the_same_code_data_and_options(project):
    assert project('sites = "data"').code == 0
    assert project('sites = "data"', "--set", "rounds=5").code == 0
    assert project('sites = "data"', "--set", "rounds=5", "-o", "whole").code == 0
    assert_same_model(*(load_file(f"{run}/simeon/model.safetensors") for run in ("runs/mine", "whole")))
    assert "options was" in project('sites = "data"\noptions.rate = 0.1', "--set", "rounds=5").err
    for file, cause in (("data/b.txt", "sites was"), ("regression_task.py", "imports was")):
        with Path("project", file).open("a") as edited:
            edited.write("# changed\n")
        assert cause in " ".join(project('sites = "data"', "--set", "rounds=5").err.split())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("", "a task needs sites"),
        ('sites = "dta"', "not a folder"),
        ('sites = "data"\nclients.count = 9', "has 4 sites"),
        ('sites = "data"\ntraining.epochs = 3', "built-in classifiers"),
    ],
)
def test_mistakes_are_named(project, settings, cause):
    done = project(settings)
    assert done.code
    assert cause in " ".join(done.err.split())
