"""Both strategies beside Flower's FedAvg: their metrics, and the federations that they train."""

import copy
import logging
import math
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import Code, EvaluateRes, FitRes, Status, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import Server, SimpleClientManager
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.serverapp.strategy import FedAvg
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords
from memory_grid import MemoryGrid
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

import simeon
from simeon.flower import LegacyRobustStrategy, RobustStrategy
from simeon.integrations.flower.records import read_arrays, write_arrays

START = {"frozen": np.linspace(0, 1, 30, dtype=np.float32), "head": np.zeros(40, np.float32)}
FIRST = 11  # node id
LAST = "15"  # of five


def site(count=100, train=None, **metrics):
    """`train` takes the round's number and the honestly trained model, and gives what is sent."""
    return SimpleNamespace(count=count, metrics=metrics, train=train or (lambda number, model: model))


def train_honestly(node, number, model):
    """Return the model after a node's honest round: each weight grows by about one."""
    noise = np.random.default_rng([node, number]).normal(size=40) / 4
    return {name: (array + 1 + noise[: len(array)]).astype(array.dtype) for name, array in model.items()}


def by_messages(sites, robust=True, function=None, rounds=1, **options):
    """Run the message API. `function` is written for the older one, and takes counts and metrics."""

    def respond(message):
        node = message.metadata.dst_node_id
        sender = sites[node - FIRST]
        content = RecordDict({"stats": MetricRecord({"num-examples": sender.count, **sender.metrics})})
        if message.metadata.message_type == "train":
            number = message.content["config"]["server-round"]
            model = sender.train(number, train_honestly(node, number, read_arrays(message.content["arrays"])))
            if model is None:
                return None
            content["arrays"] = write_arrays(model)
        return Message(content, reply_to=message)

    def combine(replies, key):
        return MetricRecord(function([(reply["stats"][key], reply["stats"]) for reply in replies]))

    if function:
        options |= {"train_metrics_aggr_fn": combine, "evaluate_metrics_aggr_fn": combine}
    least = dict.fromkeys(["min_train_nodes", "min_evaluate_nodes", "min_available_nodes"], 1)
    strategy = (RobustStrategy if robust else FedAvg)(**least, **options)
    grid = MemoryGrid(dict.fromkeys(range(FIRST, FIRST + len(sites)), respond))
    result = strategy.start(grid, write_arrays(START), rounds)
    return SimpleNamespace(
        strategy=strategy,
        model=list(read_arrays(result.arrays).values()),
        train=dict(result.train_metrics_clientapp.get(rounds, {})),
        evaluate=dict(result.evaluate_metrics_clientapp.get(rounds, {})),
    )


def by_proxies(sites, robust=True, function=None, rounds=1, **options):
    """Run the older interface."""

    def proxy(node, sender):
        def fit(instructions, **_):
            number = instructions.config["round"]
            arrays = parameters_to_ndarrays(instructions.parameters)
            model = dict(zip(list(START)[-len(arrays) :], arrays, strict=True))
            sent = list(sender.train(number, train_honestly(node, number, model)).values())
            return FitRes(
                Status(Code.OK, ""), ndarrays_to_parameters(sent), sender.count, dict(sender.metrics)
            )

        def evaluate(*_, **__):
            return EvaluateRes(
                Status(Code.OK, ""), sender.metrics.get("loss", 1.0), sender.count, dict(sender.metrics)
            )

        return SimpleNamespace(cid=str(node), fit=fit, evaluate=evaluate)

    strategy = (LegacyRobustStrategy if robust else LegacyFedAvg)(
        initial_parameters=ndarrays_to_parameters(list(START.values())),
        on_fit_config_fn=lambda number: {"round": number},
        fit_metrics_aggregation_fn=function,
        evaluate_metrics_aggregation_fn=function,
        **dict.fromkeys(["min_fit_clients", "min_evaluate_clients", "min_available_clients"], 1) | options,
    )
    manager = SimpleClientManager()
    for node, sender in enumerate(sites, FIRST):
        manager.register(proxy(node, sender))
    server = Server(client_manager=manager, strategy=strategy)
    history, _ = server.fit(rounds, None)
    evaluate = {name: values[-1][1] for name, values in history.metrics_distributed.items()}
    if history.losses_distributed:
        evaluate["loss"] = history.losses_distributed[-1][1]
    return SimpleNamespace(
        strategy=strategy,
        model=parameters_to_ndarrays(server.parameters),
        train={name: values[-1][1] for name, values in history.metrics_distributed_fit.items()},
        evaluate=evaluate,
    )


@pytest.fixture(params=[by_messages, by_proxies])
def run(request):
    """Run a federation under each of Flower's two interfaces."""
    return request.param


@pytest.fixture
def warnings(caplog):
    """Capture the warnings in Flower's log."""
    caplog.set_level(logging.WARNING, "flwr")
    return caplog


def summary(reports):
    """Aggregate metrics as a user might, with more than a mean."""
    total = sum(count for count, _ in reports)
    return {
        "total": total,
        "sum": sum(metrics["x"] for _, metrics in reports),
        "least": min(metrics["x"] for _, metrics in reports),
        "mean": sum(count * metrics["x"] for count, metrics in reports) / total,
    }


def assert_has_fedavgs_metrics(ours, theirs):
    """Assert that our run has each of the figures of FedAvg's run."""
    assert theirs.evaluate
    for actual, expected in ((ours.train, theirs.train), (ours.evaluate, theirs.evaluate)):
        for name, value in expected.items():
            assert actual[name] == pytest.approx(value, rel=1e-12)


@pytest.mark.parametrize(
    ("counts", "values"),
    [
        ([100] * 5, [0, 0, 0, 12, 30]),
        ([100_000] * 4, [0, 1, 0, 60_000]),
        ([500] * 4, [0.0, 0.0, 0.0, 4e6]),
        ([100, 100, 100, 100, 2000], [0.91, 0.90, 0.92, 0.91, 0.70]),
        ([3, 5, 8, 900_000], [2.5, 3.1, 7.0, 1.8e6]),
        ([50, 50, 50, 0], [0.3, 0.2, 0.4, 0.0]),
        ([50] * 4, [1e-7, 2e-7, 1e-7, 35.0]),
        ([50] * 3, [2e18, 3e18, -1e18]),
        ([50, 80, 60, 2_000_000], [1.0, 1.0, 1.0, 0.2]),
        ([10, 30], [0.2, 0.9]),
        ([10], [0.2]),
    ],
)
@pytest.mark.parametrize("function", [None, summary])
def test_honest_sites_get_fedavgs_metrics_however_unusual(run, counts, values, function):
    sites = [site(count, x=value, loss=value) for count, value in zip(counts, values, strict=True)]
    ours = run(sites, function=function)
    assert_has_fedavgs_metrics(ours, run(sites, robust=False, function=function))
    assert not ours.strategy.record.rounds[0].unbelieved


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("delta_acc", [0.02, 0.01, 0.03, -0.02, -0.05]),
        ("gain_in_acc", [0.5, 0.5, 0.5, -0.6]),
        ("extra_acc", [0.02, 0.01, 0.03, -0.02, -0.05]),
        ("accuracy", [0.4, 0.8, 0.6, 1.3, 2.1]),
        ("loss_ce_dice", [0.6, 0.7, 0.8, 1.2, 1.4]),
        ("perplexity", [12.0, 15.0, 11.0, 14.0, 2e5]),
        ("val_ppl", [12.0, 15.0, 11.0, 14.0, 4e9]),
        ("mse", [0.4, 0.5, 0.3, 0.6, 2.5e4]),
        ("mape", [0.1, 0.2, 0.1, 0.3, 3e12]),
        ("gpu_bytes", [0, 0, 0, 8 * 10**9, 16 * 10**9]),
        ("gpu_memory", [0, 0, 0, 8 * 10**9, 16 * 10**9]),
    ],
)
def test_honest_metrics_that_resemble_lies_are_fedavgs(run, name, values):
    sites = [site(**{name: value}) for value in values]
    ours = run(sites)
    assert_has_fedavgs_metrics(ours, run(sites, robust=False))
    assert not ours.strategy.record.rounds[0].unbelieved


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("accuracy", [0.1, 0.5, 0.95, 50]),
        ("accuracy", [0.1, 0.5, 0.95, -1]),
        ("accuracy", [0.91, 0.9, 0.92, 1.5]),
        ("delta_acc", [0.1, 0.5, 0.9, 1e9]),
        ("perplexity", [12.0, 15.0, 11.0, 1e30]),
        ("cases", [0, 0, 0, 10**12]),
    ],
)
def test_a_lie_is_found_among_widely_spread_values(name, values):
    ours = by_messages([site(**{name: value}) for value in values])
    assert list(ours.strategy.record.rounds[0].unbelieved) == ["14"]
    assert (ours.evaluate[f"lowest {name}"], ours.evaluate[f"highest {name}"]) == (
        min(values[:3]),
        max(values[:3]),
    )


@pytest.mark.parametrize(("count", "auc"), [(900, math.nan), (900, -1.0), (10**12, 0.9)])
def test_a_reply_that_is_left_out_still_shows_the_worst_site(run, count, auc, tmp_path):
    sites = [site(auc=0.9, loss=0.2, x=0.95)] * 4 + [site(count, auc=auc, loss=2.0, x=0.4)]
    ours = run(sites, function=summary)
    for figures in (ours.train, ours.evaluate):
        assert (figures["total"], figures["least"], figures["median x"]) == (400, 0.95, 0.95)
        assert (figures["highest loss"], figures["lowest x"], figures["lowest auc"]) == (2, 0.4, 0.9)
    (entry,) = ours.strategy.record.rounds
    assert (entry.metrics["loss"], list(entry.unbelieved)) == (pytest.approx(0.2), [LAST])
    assert f"0.4<small>{LAST}</small>" in ours.strategy.write_report(tmp_path).read_text(encoding="utf-8")


def test_the_median_and_the_worst_site_go_beside_the_average(run, tmp_path):
    sites = [site(100, auc=auc) for auc in (0.91, 0.90, 0.92, 0.91)] + [site(2000, auc=0.70)]
    ours = run(sites, function=lambda reports: {"lowest auc": -1.0})
    for figures in (ours.train, ours.evaluate):
        assert [figures[f"{kind} auc"] for kind in ("median", "lowest", "highest")] == [0.91, -1.0, 0.92]
    (entry,) = ours.strategy.record.rounds
    assert entry.metrics["auc"] == pytest.approx(0.735)
    assert (entry.metrics["lowest auc"], entry.sites[LAST]["auc"]) == (0.70, 0.70)
    assert f"0.7<small>{LAST}</small>" in ours.strategy.write_report(tmp_path).read_text(encoding="utf-8")


def test_a_function_gets_the_replies_as_they_were_sent():
    sent = []
    seen = []

    def respond(message):
        node = message.metadata.dst_node_id
        records = {
            "weights": write_arrays(train_honestly(node, 1, START)),
            "stats": MetricRecord({"num-examples": node**3, "scores": [0.5] * min(node, 4)}),
            "times": MetricRecord({"seconds": node}),
            "info": ConfigRecord({"site": f"hospital {node}"}),
        }
        sent.append(RecordDict(records))
        return Message(sent[-1], reply_to=message)

    def look(replies, key):
        seen.extend(replies)
        return MetricRecord({"examples": sum(reply["stats"][key] for reply in replies)})

    strategy = RobustStrategy(train_metrics_aggr_fn=look, evaluate_metrics_aggr_fn=look)
    result = strategy.start(MemoryGrid(dict.fromkeys([2, 3, 4, 50], respond)), write_arrays(START), 1)
    assert sorted(map(id, seen)) == sorted(map(id, sent))
    assert result.train_metrics_clientapp[1]["examples"] == 8 + 27 + 64 + 125_000


def test_the_older_interface_adds_nothing_to_a_reply_and_takes_nothing():
    seen = []
    sites = [site(5, loss=1.0, auc=0.5), site(6, auc="undefined"), site(7, auc=0.6), site(800, name="x")]
    by_proxies(sites, function=lambda reports: seen.append(sorted(reports)) or {})
    assert seen == [[(sender.count, sender.metrics) for sender in sites]] * 2


def test_lists_are_averaged_as_by_fedavg():
    sites = [site(10**power, recall=[power / 4, 1.0], cases=[0, power]) for power in range(4)]
    assert_has_fedavgs_metrics(by_messages(sites), by_messages(sites, robust=False))


HONEST = [site(90 + n, x=0.3 + n / 10, val_acc=0.7 + n / 100, loss=2.0 - n / 10) for n in range(4)]


@pytest.mark.parametrize(
    ("count", "lie", "reason"),
    [
        (90, {"x": math.nan}, "its 'x' is not finite"),
        (90, {"loss": -math.inf}, "is not finite"),
        (90, {"x": 1e300}, "is not finite"),
        (90, {"x": 1e6}, "reaches 1e+06"),
        (90, {"loss": -(10**9)}, "reaches 1e+09"),
        (90, {"val_acc": 7.0}, "between 0 and 1"),
        (90, {"x": [0.5]}, "is a list"),
        (10**9, {}, "10,000 times the median"),
        (2**64 - 1, {}, "10,000 times the median"),
        (-5, {}, "example count"),
        (math.nan, {}, "example count"),
        ([1, 2], {}, "example count"),
    ],
)
@pytest.mark.parametrize("function", [None, summary])
def test_an_unbelievable_reply_is_left_out_and_named(run, count, lie, reason, function, warnings):
    ours = run([*HONEST, site(count, **HONEST[0].metrics | lie)], function=function)
    assert_has_fedavgs_metrics(ours, run(HONEST, robust=False, function=function))
    (entry,) = ours.strategy.record.rounds
    assert list(entry.unbelieved) == [LAST]
    assert reason in entry.unbelieved[LAST]
    assert f"Node {LAST} was left out of the metrics" in warnings.text
    assert entry.weights[LAST] > 0


def test_a_believable_lie_moves_the_average_but_not_the_median(run):
    ours = run([*HONEST, site(500_000, x=0.0, val_acc=1.0, loss=0.0)])
    assert ours.evaluate["loss"] < 0.01
    assert (ours.evaluate["median loss"], ours.evaluate["median val_acc"]) == pytest.approx((1.8, 0.72))


def test_a_reply_that_breaks_the_function_is_left_out_but_its_own_errors_are_raised(run, warnings):
    ours = run([*HONEST, site(val_acc=0.7, loss=2.0)], function=summary)
    assert ours.train["total"] == ours.evaluate["total"] == sum(sender.count for sender in HONEST)
    assert f"Node {LAST} was left out of your metrics function" in warnings.text
    with pytest.raises(KeyError, match="misspelt"):
        run(HONEST, function=lambda reports: reports[0][1]["misspelt"])


@pytest.mark.parametrize(
    "options", [{}, {"evaluate_metrics_aggr_fn": lambda *a: aggregate_metricrecords(*a)}]
)
def test_a_missing_metric_is_not_taken_for_zero(options, warnings):
    ours = by_messages([site(auc=0.8, loss=1.0)] * 4 + [site(loss=1.0, extra=3)], **options)
    assert ours.evaluate["auc"] == pytest.approx(0.8)
    assert "extra" not in ours.evaluate
    assert f"Node {LAST} was left out of" in warnings.text


def test_a_metric_that_is_undefined_everywhere_spoils_no_other(run, warnings):
    ours = run([site(loss=2.0, epsilon=math.inf)] * 3)
    assert ours.evaluate["loss"] == pytest.approx(2)
    assert all(map(math.isfinite, ours.evaluate.values()))
    assert "no average of 'epsilon'" in warnings.text


def test_a_banned_node_has_no_say_in_the_metrics(run):
    aggregator = simeon.Aggregator()
    aggregator.ban(int(LAST) if run is by_messages else LAST)
    ours = run([*HONEST, site(x=0.0, val_acc=0.0, loss=9.0)], rule=aggregator)
    assert_has_fedavgs_metrics(ours, run(HONEST, robust=False))


@pytest.mark.parametrize("counts", [[10], [10, 30]])
@pytest.mark.parametrize("rule", ["simeon", "median", "mean"])
def test_one_or_two_nodes_train_as_under_fedavg_and_are_told_so(run, counts, rule, warnings):
    sites = [site(count) for count in counts]
    ours = run(sites, rounds=2, rule=rule)
    for actual, expected in zip(ours.model, run(sites, robust=False, rounds=2).model, strict=True):
        assert_allclose(actual, expected, rtol=1e-5)
    entry = ours.strategy.record.rounds[-1]
    assert list(entry.weights.values()) == pytest.approx(np.divide(counts, sum(counts)))
    assert ("not robust" in (entry.note or "")) == ("not robust" in warnings.text) == (rule != "mean")


def poison(number, model):
    """Return a model of NaNs."""
    return {name: array * math.nan for name, array in model.items()}


def test_two_nodes_are_still_screened(run):
    ours = run([site(), site(train=poison)])
    assert_allclose(ours.model[1], run([site()], robust=False).model[1], rtol=1e-6)
    assert "NaN" in ours.strategy.record.rounds[0].rejected["12"]


@pytest.mark.parametrize(
    ("sites", "options", "cause"),
    [
        ([site(train=poison)] * 4, {}, "holds NaN"),
        ([site(train=poison)], {}, "no node sent a valid model.*holds NaN"),
        ([site(train=lambda *_: None)] * 3, {}, "did not reply"),
        ([site(train=lambda *_: {})] * 3, {}, "was left out"),
        ([site(train=lambda _, model: {name: a[:5] for name, a in model.items()})] * 3, {}, "shape"),
        ([site()] * 2 + [site(train=lambda *_: None)] * 3, {}, "needs at least 3"),
        ([site()] * 2, {"rule": "trimmed-mean", "f": 1}, "needs at least 3"),
        ([site()] * 4, {"rule": "krum", "f": 1}, "needs at least 5"),
    ],
)
def test_a_run_in_which_no_round_trained_raises_with_the_cause(run, sites, options, cause):
    with pytest.raises(simeon.QuorumError, match=f"no round trained.*{cause}"):
        run(sites, rounds=2, **options)


def test_the_older_interface_raises_if_it_never_had_a_sample():
    with pytest.raises(simeon.QuorumError, match="no sample could be drawn from the 4 connected"):
        by_proxies(HONEST, rounds=2, min_fit_clients=9)


@pytest.mark.parametrize("lost", [1, 2])
def test_a_run_goes_on_past_a_skipped_round(run, lost):
    ours = run([site(train=lambda number, model: None if number == lost else model)] * 3, rounds=2)
    assert ours.model[1].mean() == pytest.approx(1, abs=0.1)
    assert [entry.number for entry in ours.strategy.record.rounds if entry.skipped] == [lost]


def test_a_run_that_only_evaluates_is_no_failure():
    assert by_messages(HONEST, fraction_train=0.0).evaluate["lowest loss"] == 1.7


def head_only(scale=1):
    """Return a site that sends only its trainable tensor, times `scale`."""
    return site(train=lambda _, model: {"head": scale * model["head"]})


@pytest.mark.parametrize(("count", "rule"), [(2, "simeon"), (5, "mean")])
def test_trainable_tensors_alone_train_as_under_fedavg(run, count, rule):
    ours = run([head_only()] * count, rounds=3, rule=rule)
    assert_allclose(ours.model[-1], run([head_only()] * count, robust=False, rounds=3).model[-1], rtol=1e-5)


def test_trainable_tensors_alone_are_aggregated_robustly(run):
    ours = run([head_only()] * 6 + [head_only(-20)], rounds=3)
    assert ours.model[-1].mean() == pytest.approx(3, abs=0.15)


def test_a_minority_cannot_change_the_tensors_that_stay():
    ours = by_messages([head_only()] * 4 + [site()], rounds=2)
    assert_array_equal(ours.model[0], START["frozen"])
    assert "1 of the tensors stayed" in ours.strategy.record.rounds[0].note


def tied_head():
    """Return a tied head with an untied bias frozen at zero, beside one that is trained from zero."""
    network = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9), nn.BatchNorm1d(9))
    network[1].weight = network[0].weight
    nn.init.zeros_(network[1].bias).requires_grad_(False)
    return network


def tied_head_and_bias():
    """Return a language model whose decoder shares its weight and its bias."""
    head = nn.ModuleDict({"decoder": nn.Linear(4, 9)})
    network = nn.ModuleDict({"words": nn.Embedding(9, 4), "norm": nn.LayerNorm(4), "head": head})
    head.decoder.weight = network.words.weight
    head.bias = nn.init.zeros_(head.decoder.bias)
    return network


def shared_block():
    """Return a network that applies one block twice."""
    block = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    return nn.Sequential(nn.Linear(4, 4), block, block, nn.LayerNorm(4))


def halves_that_share_their_embedding():
    """Return a trained half and a frozen half with one embedding."""
    words = nn.Embedding(9, 4)
    halves = [nn.Sequential(words, nn.Linear(4, 4), nn.LayerNorm(4)) for _ in range(2)]
    halves[1][1:].requires_grad_(False)
    return nn.Sequential(*halves)


def cloned_layers():
    """Return a frozen layer below a trained one that starts equal to it."""
    layer = nn.Linear(4, 4)
    return nn.Sequential(copy.deepcopy(layer).requires_grad_(False), layer)


def student_and_teacher():
    """Return a trained layer beside a frozen copy."""
    student = nn.Linear(4, 4)
    return nn.ModuleDict({"student": student, "teacher": copy.deepcopy(student).requires_grad_(False)})


def shared_throughout():
    """Return a network that is one layer applied twice."""
    return nn.Sequential(*[nn.Linear(4, 4)] * 2)


@pytest.mark.parametrize(
    ("make", "whole"),
    [
        (tied_head, True),
        (tied_head_and_bias, True),
        (shared_block, True),
        (halves_that_share_their_embedding, True),
        (cloned_layers, True),
        (student_and_teacher, False),
        (shared_throughout, False),
    ],
)
def test_nodes_that_return_their_parameters_train_tied_ones_and_no_others(make, whole):
    torch.manual_seed(0)
    start = make()

    def load(arrays):
        network = copy.deepcopy(start)
        network.load_state_dict(arrays.to_torch_state_dict(), strict=whole)
        return network

    def respond(message):
        parameters = load(message.content["arrays"]).named_parameters()
        sent = {name: tensor.detach() + 0.1 for name, tensor in parameters if tensor.requires_grad}
        return Message(RecordDict({"arrays": ArrayRecord(sent)}), reply_to=message)

    grid = MemoryGrid(dict.fromkeys([2, 3, 4], respond))
    result = RobustStrategy(fraction_evaluate=0).start(grid, ArrayRecord(start.state_dict()), 3)
    actual = load(result.arrays).state_dict()
    for name, before in start.state_dict(keep_vars=True).items():
        assert_allclose(actual[name], before.detach() + 0.3 * before.requires_grad, atol=1e-5, err_msg=name)


def answer_with_ones(message):
    """Reply with a model of three ones."""
    return Message(RecordDict({"arrays": ArrayRecord([np.ones(3)])}), reply_to=message)


def test_nodes_that_connect_during_the_wait_are_sampled():
    grid = MemoryGrid(dict.fromkeys(range(2, 8), answer_with_ones))
    looks = iter([[]])
    grid.get_node_ids = lambda: next(looks, list(grid.nodes))
    strategy = RobustStrategy()
    strategy.start(grid, ArrayRecord([np.zeros(3)]), 1)
    assert len(strategy.record.rounds[0].weights) == 6


def test_a_second_start_counts_on_and_never_falls_back_to_a_plain_average():
    strategy = RobustStrategy(rule="median")
    strategy.start(MemoryGrid(dict.fromkeys([2, 3, 4], answer_with_ones)), ArrayRecord([np.zeros(3)]), 1)
    with pytest.raises(simeon.QuorumError, match="needs at least 3"):
        strategy.start(MemoryGrid(dict.fromkeys([2, 3], answer_with_ones)), ArrayRecord([np.zeros(3)]), 1)
    assert [(entry.number, bool(entry.skipped)) for entry in strategy.record.rounds] == [
        (1, False),
        (2, True),
    ]


def test_an_earlier_runs_damaged_record_does_not_cost_the_model(tmp_path, warnings):
    Path(tmp_path, "old").mkdir()
    Path(tmp_path, "old/record.jsonl").touch()
    assert by_messages(HONEST, output=tmp_path).model[1].mean() == pytest.approx(1, abs=0.1)
    assert "it is empty" in warnings.text
