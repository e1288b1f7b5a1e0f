"""A network with masks, unusual buffers and extra state trains like any other."""

import pytest
import torch
from safetensors.torch import load_file

from simeon.federation.record import Record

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
