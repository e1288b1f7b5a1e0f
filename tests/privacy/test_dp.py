"""Accounting, noise, the ledger, and audits with canaries.

Noise here is never seeded, so each statistical test fails by chance less than once in 10^8 runs.
"""

import json
import signal
import subprocess
import sys

import dp_accounting
import numpy as np
import pytest
import torch
from opacus.accountants import PRVAccountant
from scipy import stats
from stage import Stage
from torch import nn

import simeon
from simeon.privacy import Budget, Ledger, Noise, PrivateSGD, randomise_labels, rehearse
from simeon.privacy.dp import clipping, records, sgd, updates
from simeon.privacy.dp.accounting import Event, calibrate, epsilon
from simeon.privacy.dp.datasets import TensorRecords
from simeon.privacy.dp.randomness import skellam


def independent(events, delta):
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    for event in events:
        gaussian = dp_accounting.GaussianDpEvent(event.noise)
        accountant.compose(
            dp_accounting.PoissonSampledDpEvent(event.rate, gaussian) if event.rate < 1 else gaussian,
            event.count,
        )
    return accountant.get_epsilon(delta)


@pytest.mark.parametrize(
    "events",
    [
        [Event("gaussian", 1.1, 0.01, 10_000)],
        [Event("gaussian", 20.0, 1.0, 40)],
        [Event("gaussian", 0.9, 0.1, 50), Event("gaussian", 3.0, 0.5, 20)],
    ],
)
def test_epsilon_agrees_with_dp_accounting(events):
    assert 0.997 < epsilon(tuple(events), 1e-5) / independent(events, 1e-5) < 1.02


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "events",
    [
        [Event("gaussian", 20.0, 1.0, 40)],
        # The least loss lies just past a point at which the accountant's library splits its integrals.
        [Event("gaussian", 0.5, 0.125, 30), Event("gaussian", 0.4, 0.25, 8)],
    ],
)
def test_epsilon_is_just_above_opacus_estimate(events):
    spent = epsilon(tuple(events), 1e-5)
    accountant = PRVAccountant()
    accountant.history = [(event.noise, event.rate, event.count) for event in events]
    error = 0.002 * spent
    assert 1 < spent / (accountant.get_epsilon(1e-5, eps_error=error) - error) < 1.005


@pytest.mark.parametrize(
    ("budget", "rate", "count", "noise"),
    [(3.0, 0.1, 300, 2.592994235770406), (50.0, 1.0, 1, 0.1504609248645723)],
)
def test_a_run_that_the_first_release_calibrated_can_finish(budget, rate, count, noise):
    assert calibrate("gaussian", budget, 1e-5, rate, count) == pytest.approx(noise, rel=1e-6)
    ledger = Ledger(Budget(epsilon=budget), {})
    ledger.charge(Event("gaussian", noise, rate, count))
    assert 0.99 * budget < ledger.spent <= budget


def test_accounting_and_client_level_noise_leave_torch_unimported():
    code = """
import sys
import numpy as np
from simeon.privacy import Ledger, Noise
from simeon.privacy.dp import updates
from simeon.privacy.dp.accounting import calibrate

noise = Noise(level="local", epsilon=2.0)
Ledger(noise, {}).charge(updates.release(noise, 3))
updates.bounded(np.ones(4), noise, 3)
calibrate("skellam", 2.0, 1e-5, 1.0, 3)
print([name for name in ("torch", "opacus") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize(("budget", "rate", "count"), [(0.3, 0.05, 200), (3.0, 0.1, 300), (50.0, 1.0, 1)])
def test_calibrated_noise_spends_nearly_all_of_the_budget_and_no_more(budget, rate, count):
    event = Event("gaussian", calibrate("gaussian", budget, 1e-5, rate, count), rate, count)
    assert 0.96 * budget < independent([event], 1e-5) <= budget


def test_skellam_noise_costs_no_more_than_is_charged():
    """Exactly, for one value with sensitivity 2, from the two distributions."""
    sigma, values = calibrate("skellam", 2.0, 1e-5, 1.0, 1), np.arange(-200, 200)
    p, q = (stats.skellam.pmf(values - shift, *[(4 * sigma**2 + 3) / 2] * 2) for shift in (0, 2))
    assert 1e-8 < np.maximum(p - np.exp(2.0) * q, 0).sum() <= 1e-5
    counts = np.bincount(skellam(4.0, 200_000).clip(-6, 6) + 6)
    expected = np.diff(stats.skellam.cdf([-np.inf, *range(-6, 6), np.inf], 2, 2))
    assert stats.chisquare(counts, expected * counts.sum()).pvalue > 1e-9


def assert_normal(samples, sigma):
    samples = np.ravel(samples) / sigma
    assert stats.kstest(samples, "norm").pvalue > 1e-10
    assert 1e-10 < stats.chi2.cdf(samples @ samples, len(samples)) < 1 - 1e-10


@pytest.mark.parametrize("level", ["local", "central", "distributed"])
def test_client_level_noise_reaches_every_tensor(level):
    model = {"w": np.zeros((50, 40), np.float32), "scalar": np.zeros((), np.float32), "steps": np.array(3)}
    noise, mode = Noise(level=level, epsilon=2.0, clip=0.5), "masked" if level == "distributed" else "clear"
    values = [rehearse([model] * 5, base=model, mode=mode, rule="mean", dp=noise).value for _ in range(100)]
    # Of five sites, four must survive and one may collude, so each adds a third of the variance.
    factor = {"local": 2 * 5**0.5, "central": 1, "distributed": (5 / 3) ** 0.5}[level]
    sigma = updates.multiplier(noise, 1) * 0.5 * factor / 5
    assert_normal([value["w"] for value in values[:10]], sigma)
    assert_normal([value["scalar"] for value in values], sigma)
    assert len({value["w"].tobytes() for value in values}) == 100


class Network(nn.Module):
    def __init__(self, width=1):
        super().__init__()
        self.linear, self.spare = nn.Linear(width, 2, bias=False), nn.Linear(1, 1)
        nn.init.zeros_(self.linear.weight)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, inputs):
        self.seen += inputs.sum().detach()
        return self.linear(inputs)


def trained(inputs, noise, **options):
    network = Network(inputs.shape[1])
    trainer = PrivateSGD(
        noise, Ledger(noise, {}), **{"rounds": 1, "batch_size": len(inputs), "learning_rate": 1.0} | options
    )
    trainer.train(network, inputs, torch.zeros(len(inputs), dtype=torch.long))
    return network, trainer.release(len(inputs))


def test_dp_sgd_noises_every_parameter_and_moves_no_buffer():
    torch.manual_seed(0)
    network, event = trained(torch.zeros(8, 4000) + 1e-9, Noise(epsilon=2.0, clip=3.0), batch_size=2)
    assert (event.rate, event.count) == (0.25, 4)
    assert_normal(network.linear.weight.detach(), event.noise * 3.0 * 4**0.5 / 2)
    assert network.seen == 0
    torch.manual_seed(0)
    assert network.spare.bias != Network(4000).spare.bias


@pytest.mark.parametrize("first", [nn.Flatten, nn.Identity])  # ghost clipping, and each gradient formed
def test_each_records_gradient_is_clipped_and_nan_counts_as_zero(first, monkeypatch):
    monkeypatch.setattr(clipping, "_GRADIENT_VALUES", 100)
    torch.manual_seed(0)
    network = nn.Sequential(first(), nn.Linear(3, 4), nn.ReLU(inplace=True), nn.Linear(4, 2))
    inputs, labels = torch.randn(9, 3) * torch.logspace(-1, 2, 9)[:, None], torch.arange(9) % 2
    inputs[4, 0], expected = np.inf, 0
    for row in (0, 1, 2, 3, 5, 6, 7, 8):
        loss = nn.functional.cross_entropy(network(inputs[row, None]), labels[row, None])
        gradient = torch.cat([part.ravel() for part in torch.autograd.grad(loss, list(network.parameters()))])
        expected += gradient / max(gradient.norm() / 1.5, 1)
    clipper = clipping.Clipper(sgd.CrossEntropy(network), TensorRecords(inputs, labels), 1.5)
    assert clipper.method == ("ghost" if first is nn.Flatten else "vmap")
    totals = [torch.zeros_like(parameter) for parameter in clipper.parameters]
    clipper.add(range(9), totals)
    torch.testing.assert_close(torch.cat([total.ravel() for total in totals]), expected, atol=1e-4, rtol=0)


def round_privacy(epsilon=2.0):
    noise = Noise(epsilon=epsilon, clip=3.0)
    ledger = Ledger(noise, {})
    return records.RecordPrivacy(noise, ledger, rounds=1), ledger


def test_a_tasks_own_gradients_are_sampled_one_by_one_and_noised_even_in_an_empty_batch():
    calls = []

    def per_record(rows):
        calls.append(len(rows))
        return np.zeros((len(rows), 20), np.float32)

    dp, ledger = round_privacy()
    gradients = list(dp.gradients(per_record, records=100, batch_size=1, steps=400))
    assert {(gradient.shape, gradient.dtype.name) for gradient in gradients} == {((20,), "float32")}
    assert_normal(gradients, dp.plan(100, 1, 400).noise * 3.0)
    assert calls[0] == 0
    assert set(calls[1:]) == {1}
    assert stats.binomtest(len(calls) - 1, 100 * 400, 0.01).pvalue > 1e-10
    assert 1.9 < ledger.spent <= 2


def test_a_loop_that_is_left_early_has_paid_for_all_its_steps_and_gets_no_second_series():
    dp, ledger = round_privacy()
    settings = {"records": 8, "batch_size": 8, "steps": 4, "like": {"w": torch.zeros(2)}}
    gradients = dp.gradients(lambda rows: {"w": torch.ones(1, 2)}, **settings)
    assert not dp.charged
    assert next(gradients)["w"].dtype == torch.float32
    assert 1.9 < ledger.spent <= 2
    with pytest.raises(simeon.SettingError, match="this is a second"):
        next(dp.gradients(np.ones, **settings))


@pytest.mark.parametrize(
    ("per_record", "remedy"),
    [(lambda rows: np.ones(3), "not their sum"), (lambda rows: np.ones((1, 3)) * rows[0], "like=model")],
)
def test_gradients_whose_shapes_are_unknown_are_refused_at_no_cost(per_record, remedy):
    dp, ledger = round_privacy()
    with pytest.raises(simeon.SettingError, match=remedy):
        next(dp.gradients(per_record, records=8, batch_size=8, steps=4))
    assert ledger.spent == 0


def test_a_numpy_task_learns_through_its_context():
    class Regression(simeon.Task):
        def initial(self, seed):
            return np.zeros(2)

        def train(self, weights, data, context):
            def per_record(rows):
                return data[rows] * (data[rows] @ (weights - [1, -2]))[:, None]

            for gradient in context.dp.gradients(per_record, records=len(data), batch_size=100, steps=10):
                weights -= 0.3 * gradient
            return weights

    sites = list(np.random.default_rng(0).normal(size=(3, 400, 2)))
    run = simeon.simulate(Regression(), sites, rounds=3, rule="mean", dp=Noise(epsilon=8.0))
    np.testing.assert_allclose(run.model, [1, -2], atol=0.1)


def test_networks_that_mix_records_are_named():
    class Mixing(Network):
        def forward(self, inputs):
            return self.linear(inputs - inputs.mean(0)) + inputs.mean()

    with pytest.raises(simeon.SettingError, match=r"BatchNorm.*layers 1.*GroupNorm"):
        sgd.check_network(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2, affine=False)), (2,))
    with pytest.raises(simeon.SettingError, match="depends on the others"):
        sgd.check_network(Mixing(), (1,))


def audited(without, canary, delta=1e-5):
    """A lower bound on ε from a test at the midpoint, by Clopper and Pearson's intervals."""
    threshold, n = (np.mean(without) + np.mean(canary)) / 2, len(canary)
    errors = (np.array(without) > threshold).sum(), (np.array(canary) <= threshold).sum()
    alarm, miss = (stats.beta.ppf(1 - 1e-6, count + 1, n - count) for count in errors)
    return np.log(max(1 - delta - miss, 1e-9) / alarm)


def audit_dp_sgd(noise):
    def weight(value):
        return trained(torch.tensor([[value], [0.0]]), noise)[0].linear.weight[0, 0].item()

    return audited(*([weight(value) for _ in range(150)] for value in (0.0, 1000.0)))


def audit_clients(noise):
    def released(value):
        sent = np.array([[value], [0], [0], [0]], float)
        mode = "masked" if noise.level == "distributed" else "clear"
        return rehearse(sent, mode=mode, rule="mean", dp=noise).value[0]

    return audited(
        *([released(value) for _ in range(150)] for value in (-1000.0 * (noise.level == "local"), 1000.0))
    )


@pytest.mark.parametrize("level", ["record", "local", "central", "distributed"])
def test_an_audit_finds_no_more_than_is_claimed_and_catches_too_little_noise(level, monkeypatch):
    audit, noise = audit_dp_sgd if level == "record" else audit_clients, Noise(level=level, epsilon=1.0)
    assert audit(noise) < 1
    for module in (records, updates):
        monkeypatch.setattr(module, "calibrate", lambda *arguments: calibrate(*arguments) / 100)
    monkeypatch.setattr(Ledger, "charge", lambda *_: None)
    assert audit(noise) > 1


def test_the_audit_catches_a_missing_clip(monkeypatch):
    monkeypatch.setattr(updates, "_clip", lambda update, _: update.astype(float))
    assert audit_clients(Noise(level="central", epsilon=1.0)) > 1


def test_one_site_moves_centred_clipping_by_its_share_at_most(monkeypatch):
    monkeypatch.setattr(updates, "multiplier", lambda *_: 0.0)
    stage = Stage(
        np.array([[3.0], [3.0], [3.0], [1e9]]),
        "clear",
        "centered-clipping",
        dp=Noise(level="central", epsilon=1.0),
    )
    assert [stage.run(n).value["w"][0] for n in (1, 2, 3, 4)] == [1, 2, 3, 3.25]
    stage.silence(s3="train")
    assert (stage.run(5).rejected, stage.run(6).weights) == ({}, None)


def test_labels_are_kept_with_the_stated_odds():
    ledger = Ledger(Budget(level="label", epsilon=1.5), {})
    counts = np.bincount(randomise_labels(np.full(100_000, 2), 4, 1.0, ledger))
    assert stats.chisquare(counts, np.array([1, 1, np.e, 1]) / (3 + np.e) * 100_000).pvalue > 1e-9
    with pytest.raises(simeon.SimeonError, match="is spent"):
        randomise_labels(np.zeros(3, int), 4, 1.0, ledger)
    assert ledger.spent == 1


def test_the_ledger_survives_a_kill_and_stops_at_the_budget(tmp_path):
    budget = Budget(epsilon=2.0)
    event = Event("gaussian", calibrate("gaussian", 2.0, 1e-5, 1.0, 3))
    path = tmp_path / "ledger.json"
    code = (
        "import os; from simeon.privacy import Budget, Ledger; from "
        "simeon.privacy.dp.accounting import Event\n"
        f"Ledger(Budget(epsilon=2.0), {str(path)!r}).charge({event!r}); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    for _ in range(2):
        Ledger(budget, path).charge(event, planned=3)
    before = path.read_bytes()
    with pytest.raises(simeon.SimeonError, match="is spent"):
        Ledger(budget, path).charge(event, planned=3)
    assert path.read_bytes() == before
    with pytest.raises(simeon.FileError, match="not 'local'"):
        Ledger(Budget(level="local", epsilon=9.0), path)
    for damaged in (
        before[:-5],
        json.dumps(json.loads(before) | {"events": [["gaussian", 1.0, 1.0, -4]]}).encode(),
    ):
        path.write_bytes(damaged)
        with pytest.raises(simeon.FileError, match="damaged"):
            Ledger(budget, path)
