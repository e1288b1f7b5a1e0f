"""What TorchTask makes of single records: their class weights under DP-SGD, and their hashes."""

import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

import simeon
from simeon.privacy import Noise


@pytest.mark.parametrize("make", [lambda: nn.Linear(1, 2), lambda: nn.Sequential(nn.Linear(1, 2))])
def test_class_weights_count_under_dp_sgd(make):
    data = TensorDataset(torch.zeros(200, 1), (torch.arange(200) < 20).long())  # a tenth are positive
    task = simeon.TorchTask(
        make,
        nn.CrossEntropyLoss(torch.tensor([0.1, 0.9])),
        lambda parameters: torch.optim.SGD(parameters, 4.0),
        batch_size=200,
        steps=20,
    )
    run = simeon.simulate(task, [data] * 3, rounds=1, rule="mean", dp=Noise(epsilon=50.0, clip=1.5))
    chance = task.to_module(run.model)(torch.zeros(1, 1)).softmax(1)[0, 1].item()
    assert chance == pytest.approx(0.5, abs=0.1)


def test_records_are_known_again_in_another_order_and_under_augmentation():
    class Jittered(TensorDataset):
        def __getitem__(self, row):
            inputs, target = super().__getitem__(row)
            return inputs + torch.rand(3), target

    data = Jittered(torch.arange(30.0).view(10, 3), torch.zeros(10))
    task = simeon.TorchTask(nn.Linear(3, 1), nn.MSELoss())
    hashes = task.record_hashes(data)["items"]
    assert len(set(hashes)) == 10
    assert task.record_hashes(Subset(data, [7, 2]))["items"].tolist() == hashes[[7, 2]].tolist()
