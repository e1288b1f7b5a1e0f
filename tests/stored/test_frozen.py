"""Version 0.1.0 federated frozen weights too, so its checkpoints have the only true ones."""

import json
from pathlib import Path

from numpy.testing import assert_array_equal
from safetensors.numpy import load_file

NETWORK = """
import numpy as np, torch
def make():
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 16), torch.nn.Linear(16, 10))
    network[1].requires_grad_(False).weight.copy_(torch.tensor(np.random.default_rng().normal(size=(16, 64))))
    return network
"""
SETTINGS = 'model.factory = "net.py:make"\nclients.count = 3\ntraining.steps = 2\nprivacy.bits = 8\n'


def test_a_run_that_sent_its_frozen_weights_goes_on_with_them(command):
    Path("net.py").write_text(NETWORK)
    Path("mine.toml").write_text(SETTINGS)
    assert command("run", "mine.toml", "--set", "rounds=1", "--set", "model.send_frozen=true").code == 0
    record = Path("runs/mine/simeon/record.jsonl")
    first, *rounds = record.read_text().splitlines(keepends=True)
    header = json.loads(first)
    del header["experiment"]["model"]["send_frozen"], header["identity"]["model"]["send_frozen"]
    del header["identity"]["the network's checksum"]  # as 0.1.0 wrote it
    record.write_text("".join([json.dumps(header), "\n", *rounds]))
    before = load_file("runs/mine/simeon/model.safetensors")
    assert "send_frozen was true" in command("run", "mine.toml", "--set", "model.send_frozen=false").err
    assert command("run", "mine.toml", "--set", "rounds=2").code == 0
    after = load_file("runs/mine/simeon/model.safetensors")
    assert_array_equal(after["1.weight"], before["1.weight"])
    assert (after["2.weight"] != before["2.weight"]).any()
