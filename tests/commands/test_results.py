"""`simeon run` and `sweep` show no result that is stale, or that no round trained."""

import os
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from simeon.federation.record import Record
from simeon.report.outcomes import read_rows
from simeon.tasks.loading import load_factory

SMALL = "rounds = 2\nclients.count = 4\ntraining.steps = 5\n"
FACTORIES = "data = { name = 'factory', path = 'mine.py:data' }\nmodel.factory = 'mine.py:network'\n"
SOURCES = {
    "mine.py": """
import importlib
import numpy as np
from torch import nn
from parts import layers

ARRAYS = dict(np.load("arrays.npz"))

def data():
    return ARRAYS["x"] + np.random.normal(size=ARRAYS["x"].shape) / 100, ARRAYS["y"]

def network():
    slope = importlib.import_module("hidden").SLOPE
    return nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU(slope), layers.Last())
""",
    "hidden.py": "SLOPE = 0.1",
    "parts/layers.py": """
from torch import nn

class Last(nn.Module):
    def forward(self, x):
        from .scale import SCALE
        return x * SCALE if self.training else x
""",
    "parts/scale.py": "SCALE = 1",
}
UNTRAINED = SMALL + "attackers.count = 2\n"
RUINOUS = "{ name = 'noise', sigma = 1e30 }"


def edit(name, old, new):
    """To the same size and time, as a quick edit leaves it."""
    before = Path(name).stat()
    Path(name).write_text(Path(name).read_text().replace(old, new))
    os.utime(name, ns=(before.st_atime_ns, before.st_mtime_ns))


def save_arrays(learnable):
    inputs = np.random.default_rng(1).normal(size=(400, 2))
    np.savez("arrays.npz", x=inputs, y=inputs[:, 0] > 0 if learnable else np.arange(400) % 2)


@pytest.fixture
def project(command):
    Path("parts").mkdir()
    for name, source in SOURCES.items():
        Path(name).write_text(source)
    save_arrays(learnable=True)
    return command


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda: save_arrays(learnable=False), "the data's checksum was"),
        (lambda: edit("parts/scale.py", "1", "2"), "model.factory's imports was"),
        (lambda: edit("hidden.py", "0.1", "0.25"), "the network's checksum was"),
    ],
)
def test_a_run_notices_a_change_behind_a_factory(project, change, cause):
    Path("e.toml").write_text(SMALL + FACTORIES)
    assert [project("run", "e.toml").code for _ in range(2)] == [0, 0]
    change()
    done = project("run", "e.toml")
    assert (done.code, done.out, cause in done.err) == (1, "", True)
    assert project("run", "e.toml", "-o", "new").code == 0
    assert (
        Path("new/simeon/model.safetensors").read_bytes()
        != Path("runs/e/simeon/model.safetensors").read_bytes()
    )


DROPOUT = """
import torch

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(torch.nn.functional.dropout(x.flatten(1), 0.1, self.training))
"""
WAYS_TO_LOAD = {
    "search path": "import sys\nsys.path.insert(0, 'lib')\nfrom mine import Net",
    "by name": "import importlib, sys\nsys.path.append('lib')\nNet = importlib.import_module('mine').Net",
    "by file": "import runpy\nNet = runpy.run_path('lib/mine.py')['Net']",
}


@pytest.mark.parametrize("way", WAYS_TO_LOAD)
def test_a_run_notices_a_change_in_any_module_that_was_loaded(command, way):
    Path("lib").mkdir()
    Path("lib/mine.py").write_text(DROPOUT)
    Path("net.py").write_text(WAYS_TO_LOAD[way] + "\ndef make(): return Net(64, 10)")
    Path("e.toml").write_text(SMALL + "model.factory = 'net.py:make'")
    assert [command("run", "e.toml").code for _ in range(2)] == [0, 0]
    edit("lib/mine.py", "0.1", "0.9")
    assert "the loaded modules' checksum was" in command("run", "e.toml").err
    assert command("run", "e.toml", "-o", "new").code == 0
    assert len({path.read_bytes() for path in Path().rglob("model.safetensors")}) == 2


def test_fine_tuned_models_go_when_the_run_goes_on(command):
    Path("e.toml").write_text(SMALL)
    command("run", "e.toml", "--set", "training.fine_tune=1")
    command("run", "e.toml")
    assert len(list(Path("runs/e/simeon/sites").iterdir())) == 4
    command("run", "e.toml", "--set", "rounds=3")
    assert not list(Path("runs/e/simeon/sites").iterdir())


def test_a_run_notices_other_pixels_in_a_file_of_the_same_size(command):
    for i in range(20):
        Path("images", "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2, 2), (i, i, i)).save(f"images/{'ab'[i % 2]}/{i}.bmp")
    Path("e.toml").write_text(SMALL + "data = { name = 'images', path = 'images' }")
    assert command("run", "e.toml").code == 0
    Image.new("RGB", (2, 2), "white").save("images/a/0.bmp")
    assert "the data's checksum was" in command("run", "e.toml").err


def test_a_sweep_runs_again_what_has_changed_and_only_that(project):
    Path("s.toml").write_text(SMALL + FACTORIES + "training.learning_rate = 1\nsweep.rules = ['mean']")

    def accuracy():
        assert project("sweep", "s.toml", "--jobs", "1").code == 0
        return read_rows(Path("runs/s"))[0].outcome.final

    first = accuracy()
    cells = set(Path("runs/s/cells").glob("*/*"))
    assert (accuracy(), set(Path("runs/s/cells").glob("*/*"))) == (first, cells)
    save_arrays(learnable=False)
    assert accuracy() < 0.7 < first


def test_factories_in_two_folders_each_get_their_own_module(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "helper.py").write_text(f"NAME = {name!r}")
        (tmp_path / name / "net.py").write_text("import helper\ndef make(): return helper.NAME")
    assert [load_factory(f"{tmp_path / name}/net.py:make")() for name in "aba"] == list("aba")


def test_a_run_in_which_no_round_trained_fails_and_has_no_result(command):
    Path("e.toml").write_text(UNTRAINED + f"rules = ['simeon', 'mean']\nattack = {RUINOUS}")
    for _ in range(2):
        done = command("run", "e.toml")
        assert (done.code, done.out) == (1, "")
        assert "no round trained under simeon" in done.err
        assert "needs at least 3" in done.err
    assert [path.parent.name for path in Path("runs/e").glob("*/model.safetensors")] == ["mean"]
    assert Record.read(Path("runs/e/simeon/record.jsonl")).measures == []
    assert command("report", "runs/e").code == 0


def test_a_sweep_fails_if_a_cell_never_trained_and_keeps_the_others(command):
    Path("s.toml").write_text(UNTRAINED + f"[sweep]\nrules = ['simeon', 'mean']\nattacks.ruin = {RUINOUS}")
    done = command("sweep", "s.toml", "--jobs", "1")
    assert (done.code, done.out) == (1, "")
    assert "attack 'ruin': no round trained under simeon" in done.err
    assert [row.rule for row in read_rows(Path("runs/s"))] == ["mean"]


@pytest.mark.parametrize(
    "settings",
    [
        "privacy.mode = 'masked'\nserver.optimizer = 'adam'",
        "privacy = { mode = 'masked', bits = 8 }",
        "privacy.mode = 'committee'",
        "privacy.mode = 'enclave'",
        "privacy.mode = 'homomorphic'",
    ],
)
def test_a_run_whose_sites_all_diverge_in_secret_fails(command, settings):
    Path("e.toml").write_text(SMALL + f"rules = ['mean']\ntraining.learning_rate = 1e30\n{settings}")
    done = command("run", "e.toml")
    assert (done.code, done.out) == (1, "")
    assert "no round trained under mean" in done.err
    assert "failed or diverged" in " ".join(done.err.split())
    assert not Path("runs/e/mean/model.safetensors").exists()
    assert Record.read(Path("runs/e/mean/record.jsonl")).measures == []


@pytest.mark.parametrize("rate", ["training", "server"])
def test_a_run_whose_steps_are_too_small_to_move_the_model_fails(command, rate):
    Path("e.toml").write_text(SMALL + f"{rate}.learning_rate = 1e-30")
    done = command("run", "e.toml")
    assert (done.code, "did not move" in " ".join(done.err.split())) == (1, True)


def test_a_sweep_whose_sites_all_diverge_in_secret_fails(command):
    settings = "training.learning_rate = 1e30\nprivacy.mode = 'masked'\nsweep.rules = ['mean']"
    Path("s.toml").write_text(SMALL + settings)
    done = command("sweep", "s.toml", "--jobs", "1")
    assert (done.code, "did not move" in " ".join(done.err.split())) == (1, True)


@pytest.mark.parametrize(("parts", "refused"), [([""], True), (["train", "test"], False)])
def test_a_run_that_held_out_other_images_is_reported_but_not_trained_on(command, parts, refused):
    for part, shade in product(parts, range(20)):
        folder = Path("images", part, "ab"[shade % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (2, 2), (shade, shade, shade)).save(folder / f"{shade}.bmp")
    Path("e.toml").write_text(SMALL + "data = { name = 'images', path = 'images' }")
    assert [command("run", "e.toml", "--set", f"rounds={rounds}").code for rounds in (1, 2)] == [0, 0]
    path = Path("runs/e/simeon/record.jsonl")
    record = Record.read(path)
    settings = record.header["experiment"]  # all that 0.1.0 had in an identity
    record.header["identity"] = {
        key: value for key, value in record.header["identity"].items() if key in settings
    }
    record.write(path)
    done = command("run", "e.toml", "--set", "rounds=3")
    assert (done.code, "held out other images" in " ".join(done.err.split())) == (int(refused), refused)
    assert (Record.read(path) == record) == refused
    assert command("report", "runs/e").code == 0


def test_a_run_does_not_go_on_from_a_record_with_a_gap(command):
    Path("e.toml").write_text(SMALL)
    assert command("run", "e.toml").code == 0
    path = Path("runs/e/simeon/record.jsonl")
    record = Record.read(path)
    second = record.rounds[1]
    record.rounds = [second, replace(second, number=3)]  # a kill left the third without its checkpoint
    record.write(path)
    done = command("run", "e.toml", "--set", "rounds=4")
    assert (done.code, "round 2 in place of 1" in " ".join(done.err.split())) == (1, True)
    assert Record.read(path) == record
