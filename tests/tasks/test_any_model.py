"""A network with masks, unusual buffers and extra state trains like any other."""

import pytest
import torch
from safetensors.torch import load_file

from simeon.experiment.classification import classifier_workload
from simeon.experiment.schema import Experiment
from simeon.federation.record import Record
from simeon.tasks.classifiers.frozen import frozen_tensors

NETWORK = """
import torch

class Network(torch.nn.Linear):
    def __init__(self):
        super().__init__(64, 12)
        self.register_buffer("mask", torch.tensor([0.0] * 10 + [-torch.inf] * 2))
        self.register_buffer("rotations", torch.tensor([1j, -1j]))

    def forward(self, inputs):
        return super().forward(inputs.flatten(1)) + self.mask

    def get_extra_state(self):
        return {"classes": 10}

    def set_extra_state(self, state):
        assert state == {"classes": 10}
"""
EXPERIMENT = """
rounds = 3
model.factory = "net.py:Network"
clients.count = 6
server.momentum = 0.5
rules = [{{ name = "mean", mode = "{mode}", label = "run" }}]
"""


@pytest.mark.parametrize("mode", ["clear", "masked"])
def test_a_masked_network_trains_and_keeps_its_buffers(command, tmp_path, mode):
    (tmp_path / "net.py").write_text(NETWORK)
    (tmp_path / "run.toml").write_text(EXPERIMENT.format(mode=mode))
    done = command("run", "run.toml", "-o", "out")
    assert done.code == 0, done.err
    model = load_file(tmp_path / "out/run/model.safetensors")
    assert model["mask"].tolist() == [0] * 10 + [-torch.inf] * 2
    assert model["rotations"].tolist() == [1j, -1j]
    assert Record.read(tmp_path / "out/run/record.jsonl").rounds[-1].metrics["accuracy"] > 0.7


PARTLY_FROZEN = """
import torch

class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = torch.nn.LayerNorm(64).requires_grad_(False)
        self.norm = torch.nn.BatchNorm1d(64)
        self.head = torch.nn.Linear(64, 10)
        self.register_buffer("constant", torch.tensor([0.5]))
        self.register_buffer("seen", torch.zeros(1))

    def forward(self, inputs):
        if self.training:
            self.seen.data += 1
        return self.head(self.norm(self.frozen(inputs.flatten(1)))) * self.constant
"""


@pytest.mark.parametrize(
    "blur",
    [
        "privacy.bits = 4",
        "privacy = { mode = 'masked', bits = 8 }",
        "privacy.dp = { level = 'central', epsilon = 3 }",
        "privacy.dp = { level = 'local', epsilon = 3 }",
        "clients.noise = 0.01\nserver.optimizer = 'adam'",
    ],
)
def test_noise_and_rounding_leave_alone_what_no_site_trains(command, tmp_path, blur):
    (tmp_path / "net.py").write_text(PARTLY_FROZEN)
    settings = "rounds = 2\nmodel.factory = 'net.py:Network'\nclients.count = 4\ntraining.steps = 3\n"
    (tmp_path / "run.toml").write_text(f"{settings}rules = ['mean']\n{blur}")
    done = command("run", "run.toml", "-o", "out")
    assert done.code == 0, done.err
    model = load_file(tmp_path / "out/mean/model.safetensors")
    kept = [model[name].unique().tolist() for name in ("frozen.weight", "frozen.bias", "constant")]
    assert kept == [[1], [0], [0.5]]
    assert all(model[name].any() for name in ("norm.running_mean", "norm.bias", "seen"))


class Writer(torch.nn.Linear):
    """It writes to what it does not train in several ways, none of which need show in a trial's values."""

    def __init__(self):
        super().__init__(3, 2)
        self.unreached = torch.nn.BatchNorm1d(3)
        self.average = torch.nn.Parameter(torch.ones(1), requires_grad=False)
        for name in ("constant", "peak", "replaced"):
            self.register_buffer(name, torch.tensor([9.0]))

    def forward(self, inputs):
        self.peak.clamp_(min=inputs.max())
        self.replaced = self.replaced.maximum(inputs.max())
        self.average.data *= 0.9
        return super().forward(inputs)


def test_only_what_training_never_writes_to_counts_as_frozen():
    network = Writer()
    network.bias.requires_grad_(False)
    assert frozen_tensors(network, (3,)) == {"bias", "constant"}
    assert network.average == 1


def test_a_parameter_that_thaws_for_training_is_not_frozen():
    class Thawing(torch.nn.Linear):
        def train(self, mode=True):
            self.bias.requires_grad_(mode)
            return super().train(mode)

    assert frozen_tensors(Thawing(3, 2).eval(), (3,)) == set()


@pytest.mark.parametrize(("bits", "constants"), [(32, {"constant"}), (8, set())])
def test_frozen_parameters_never_travel_and_constant_buffers_only_where_they_are_exact(
    tmp_path, bits, constants
):
    (tmp_path / "net.py").write_text(PARTLY_FROZEN)
    settings = {"model": {"factory": f"{tmp_path}/net.py:Network"}, "privacy": {"bits": bits}}
    task = classifier_workload(Experiment.model_validate(settings)).task
    model = task.initial(0)
    assert {name for name in model if not name.startswith(("norm.", "head."))} == {"seen"} | constants
    assert task.export(model).keys() == model.keys() | {"frozen.weight", "frozen.bias", "constant"}


def test_a_network_that_cannot_be_tried_has_all_its_buffers_federated():
    network = Writer()
    network.bias.requires_grad_(False)
    assert frozen_tensors(network, (5,)) & {"bias", "constant", "peak"} == {"bias"}
