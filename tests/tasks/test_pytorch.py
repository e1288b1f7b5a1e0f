"""TorchTask trains as the user's own loop would, and keeps sites, rounds and runs apart."""

import copy
import random as python_random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset, random_split

import simeon
from simeon import Context, TorchTask


def table(seed=0, rows=24):
    inputs = torch.randn(rows, 3, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs @ torch.tensor([[1.0], [-2.0], [0.5]]))


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))


def linear():
    return nn.Linear(3, 1)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


def one_round(task, data, **context):
    return task.train(task.initial(0), data, Context(**context))


SITES = {"north": table(1), "south": table(2), "east": table(3)}


@pytest.mark.parametrize(
    "schedule",
    [
        lr_scheduler.CosineAnnealingLR,
        lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps),
        lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps),
    ],
)
def test_rounds_with_a_kept_optimiser_and_a_schedule_equal_one_long_loop(schedule):
    module = network()
    loader = DataLoader(table(), batch_size=8)
    task = TorchTask(module, mse_loss, torch.optim.AdamW, schedule=schedule, epochs=2, keep_optimizer=True)
    model = task.initial(0)
    state = {}
    for number in range(1, 5):
        context = Context(round=number, rounds=4, state=state)
        model = task.train(model, loader, context)
        state = {name: np.array(value.numpy()) for name, value in context.state.items()}

    optimizer = torch.optim.AdamW(module.parameters())
    scheduler = schedule(optimizer, 24)
    for _ in range(8):
        for inputs, targets in loader:
            optimizer.zero_grad()
            mse_loss(module(inputs), targets).backward()
            optimizer.step()
            scheduler.step()
    torch.testing.assert_close(model, dict(module.state_dict()), rtol=0, atol=0)


def test_a_site_that_missed_rounds_is_at_its_place_in_the_schedule():
    rates = []

    def watched(parameters):
        optimizer = sgd(parameters)
        optimizer.register_step_pre_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
        return optimizer

    halving = lambda optimizer, steps: lr_scheduler.ExponentialLR(optimizer, 0.5)  # noqa: E731
    task = TorchTask(linear, mse_loss, watched, schedule=halving, steps=2)
    model = task.initial(0)
    for number in (3, 4, 1):
        task.train(model, table(), Context(round=number, rounds=5))
    assert rates == [0.1 / 2**step for step in (4, 5, 6, 7, 0, 1)]


def test_steps_go_on_through_a_loader_that_does_not_shuffle():
    seen = []

    def forward(module, batch):
        seen.append(batch.tolist())
        return module.bias.sum()

    task = TorchTask(linear, forward=forward, steps=2)
    for number in (1, 2):
        one_round(task, DataLoader(range(5), batch_size=2), round=number)
    assert seen == [[0, 1], [2, 3], [4], [0, 1]]


def test_the_proximal_term_is_fedproxs():
    module = linear()
    start = copy.deepcopy(module)
    inputs, targets = table().tensors
    model = one_round(TorchTask(module, mse_loss, sgd, steps=3, proximal=2.0), table())
    optimizer = sgd(module.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        pull = (module.weight - start.weight).square().sum() + (module.bias - start.bias).square().sum()
        (mse_loss(module(inputs), targets) + pull).backward()
        optimizer.step()
    torch.testing.assert_close(model, dict(module.state_dict()))


def test_lbfgs_is_given_a_closure():
    model = one_round(TorchTask(linear, mse_loss, torch.optim.LBFGS), table())
    torch.testing.assert_close(model["weight"], torch.tensor([[1.0, -2.0, 0.5]]), atol=1e-3, rtol=0)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(3, 3).requires_grad_(False)
        self.encoder = nn.Linear(3, 3)
        self.decoder = nn.Linear(3, 3)
        self.decoder.weight = self.encoder.weight
        self.register_buffer("scale", torch.tensor(2.0))

    def forward(self, inputs):
        return self.decoder(self.encoder(self.frozen(inputs))).sum(1, keepdim=True) / self.scale


def test_only_trainable_tensors_travel_and_the_file_has_the_whole_state_dict(tmp_path):
    task = TorchTask(Tied, mse_loss, sgd)
    run = simeon.simulate(task, SITES, rounds=3, seed=7, folder=tmp_path)
    assert list(run.model) == ["encoder.weight", "encoder.bias", "decoder.bias"]
    module = Tied()
    module.load_state_dict(load_file(next(tmp_path.rglob("model.safetensors"))))
    torch.testing.assert_close(module.state_dict(), task.to_module(run.model).state_dict(), rtol=0, atol=0)
    inputs, targets = SITES["north"].tensors
    assert run.site_metrics["north"]["loss"] == pytest.approx(mse_loss(module(inputs), targets).item())
    again = simeon.simulate(task, SITES, rounds=1, seed=7, start=module.state_dict())
    assert again.metrics["loss"] < run.metrics["loss"]


def test_a_tied_tensor_is_local_under_either_name():
    run = simeon.simulate(TorchTask(Tied, mse_loss, local="decoder.*"), SITES, rounds=1)
    assert list(run.model) == ["encoder.bias"]


def test_fedbn_keeps_each_sites_own_statistics():
    shifted = TensorDataset(table().tensors[0] + 5, table().tensors[1])
    task = TorchTask(network, mse_loss, local=nn.BatchNorm1d, keep_optimizer=True)
    run = simeon.simulate(task, SITES | {"shifted": shifted}, rounds=3)
    assert list(run.model) == ["0.weight", "0.bias", "3.weight", "3.bias"]
    norms = {site: task.to_module(model)[1] for site, model in run.site_models.items()}
    assert norms["shifted"].running_mean.norm() > 3 * norms["north"].running_mean.norm()
    assert norms["north"].num_batches_tracked == 3
    with pytest.raises(simeon.SettingError, match="site_models"):
        task.to_module(run.model)


class Counting(nn.Linear):
    """It counts the records that it meets, in whatever `place` says."""

    def __init__(self, place):
        super().__init__(3, 1)
        self.place = place
        self.notes = {"batches": []}
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("cache", torch.zeros(()), persistent=False)
        self.frozen = nn.Parameter(torch.zeros(()), requires_grad=False)

    def forward(self, inputs):
        if self.place == "notes":
            self.notes["batches"].append(len(inputs))
        elif self.place == "rebound":
            self.seen = self.seen + len(inputs)
        else:
            getattr(self, self.place).data += len(inputs)
        return super().forward(inputs) + self.cache + sum(self.notes["batches"])


@pytest.mark.parametrize(("place", "name"), [("seen", "seen"), ("rebound", "seen"), ("frozen", "frozen")])
def test_a_tensor_that_training_writes_to_is_refused_until_it_is_local_or_shared(place, name):
    with pytest.raises(simeon.TaskError, match=rf"shared=\['{name}'\].*local=\['{name}'\]"):
        simeon.simulate(TorchTask(Counting(place), mse_loss), SITES, rounds=1)
    shared = simeon.simulate(TorchTask(Counting(place), mse_loss, shared=name), SITES, rounds=2, rule="mean")
    assert shared.model[name] == 48
    sites = SITES | {"small": table(rows=5)}
    local = simeon.simulate(TorchTask(Counting(place), mse_loss, local=name), sites, rounds=2)
    assert [model[name] for model in local.site_models.values()] == [48, 48, 48, 10]


@pytest.mark.parametrize("place", ["cache", "notes"])
def test_nothing_else_passes_from_one_site_to_the_next(place, caplog):
    task = TorchTask(Counting(place), mse_loss, sgd)
    model = task.initial(0)
    first = task.train(model, table(), Context())
    task.evaluate(model, table(1))
    torch.testing.assert_close(task.train(model, table(), Context()), first, rtol=0, atol=0)
    assert caplog.text.count("'cache' starts afresh") == (place == "cache")


@pytest.mark.parametrize("as_function", [False, True])
def test_a_run_leaves_the_users_module_and_generators_alone_and_can_be_repeated(as_function):
    module = nn.Sequential(network(), nn.Dropout(0.1)).eval()
    before = copy.deepcopy(module.state_dict())
    task = TorchTask((lambda: module) if as_function else module, mse_loss, sgd)
    states = torch.get_rng_state(), np.random.get_state()[1], python_random.getstate()
    first, second, other = (simeon.simulate(task, SITES, rounds=2, seed=seed).model for seed in (1, 1, 2))
    task.to_module(first)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not torch.equal(first["0.0.weight"], other["0.0.weight"])
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert not module.training
    assert torch.equal(torch.get_rng_state(), states[0])
    assert (np.random.get_state()[1] == states[1]).all()
    assert python_random.getstate() == states[2]


def test_metrics_see_all_held_out_outputs_or_one_batch_at_a_time():
    module = linear()
    training, held_out = random_split(table(rows=50), [29, 21], torch.Generator().manual_seed(0))
    task = TorchTask(
        module,
        nn.MSELoss(),
        metrics={"auc": lambda outputs, targets: roc_auc_score(targets > 0, outputs)},
        batch_metrics={"mae": nn.L1Loss(), "batch": lambda outputs, _: len(outputs)},
        batch_size=10,
    )
    inputs, targets = held_out[list(range(21))]
    outputs = module(inputs).detach()
    expected = {
        "auc": roc_auc_score(targets > 0, outputs),
        "mae": (outputs - targets).abs().mean().item(),
        "batch": 201 / 21,
        "loss": mse_loss(outputs, targets).item(),
        "examples": 21,
    }
    assert task.evaluate(task.initial(0), [training, held_out]) == pytest.approx(expected)
    assert task.size([training, held_out]) == 29
    assert task.size(DataLoader(table(), sampler=SubsetRandomSampler([1, 2]))) == 2


class Stream(IterableDataset):
    def __init__(self, rows=24):
        self.rows = rows

    def __iter__(self):
        return zip(*table(rows=self.rows).tensors, strict=True)


def test_a_stream_and_a_dict_batch_train_as_a_data_set_does():
    task = TorchTask(linear, mse_loss, sgd, steps=5, batch_size=8)
    expected = one_round(task, DataLoader(table(), batch_size=8))
    torch.testing.assert_close(one_round(task, Stream()), expected)
    dicts = [{"input": inputs, "labels": targets} for inputs, targets in Stream()]
    torch.testing.assert_close(one_round(task, DataLoader(dicts, batch_size=8)), expected)
    assert task.size(Stream()) is None


OTHER = linear()


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ({"optimizer": sgd(OTHER.parameters())}, "give a function: optimizer=lambda"),
        ({"optimizer": lambda _: sgd(OTHER.parameters())}, "another module's parameters"),
        ({"optimizer": torch.optim.LBFGS, "keep_optimizer": True}, "keep_optimizer=False"),
        ({"loss": nn.MSELoss}, r"loss=MSELoss\(\)"),
        ({"loss": nn.Bilinear(1, 1, 1)}, "a part of the module"),
        ({"loss": None}, "give TorchTask a loss"),
        ({"loss": lambda *_: 1.0}, "item"),
        ({"schedule": lambda optimizer: None}, "number of steps"),
        ({"schedule": lambda optimizer, _: lr_scheduler.ReduceLROnPlateau(optimizer)}, "from the step alone"),
        ({"schedule": lr_scheduler.CosineAnnealingLR, "data": Stream()}, "give steps="),
        ({"metrics": [mse_loss]}, "functions by name"),
        ({"metrics": {"loss": mse_loss}}, "another name"),
        ({"epochs": 1, "steps": 1}, "not both"),
        ({"local": "wieght"}, "did you mean 'weight'"),
        ({"local": nn.BatchNorm2d}, "no BatchNorm2d"),
        ({"module": linear().requires_grad_(False)}, "no parameter to train"),
        ({"module": lambda: nn.LazyLinear(1)}, "lazy"),
        ({"module": lambda: None}, "must return a torch.nn.Module"),
        ({"forward": lambda module, batch: module(batch[0])}, r"\(outputs, targets\)"),
        ({"data": table().tensors}, "TensorDataset"),
        ({"data": TensorDataset(torch.zeros(4, 3))}, "give forward="),
        ({"data": (table(), table(), table())}, "this has 3"),
        ({"data": (list(table()),) * 3}, "this has 3"),
        ({"data": table(rows=0)}, "some records"),
        ({"data": Stream(rows=0), "steps": 2}, "some records"),
        ({"data": DataLoader(table(), batch_size=32, drop_last=True)}, "drop_last=False"),
    ],
)
def test_a_usual_mistake_is_told_with_its_remedy_before_any_round(arguments, remedy):
    def start(data=SITES["north"], **settings):
        task = TorchTask(**{"module": linear, "loss": mse_loss} | settings)
        task.initial(0)
        task.check(data, None)

    with pytest.raises(simeon.SimeonError, match=remedy):
        start(**arguments)
