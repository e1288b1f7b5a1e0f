"""What may be combined, compression, and each mode in the simulator and the library."""

from pathlib import Path

import inversion
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from support import federation, need, state_dicts

import simeon
from simeon.experiment.classification import load_dataset
from simeon.experiment.schema import Experiment
from simeon.federation.record import Record
from simeon.privacy import Ledger, Noise, Privacy, compression, rehearse
from simeon.simulation.experiments import simulation_of
from simeon.tasks.classifiers.sources.public import FASHION_DEBIAN
from simeon.validation import validate

MODES = ["clear", "masked", "committee", "homomorphic", "enclave"]


def simulation(privacy, rules="mean", **changes):
    table = {"rounds": 4, "clients": {"count": 5}, "rules": rules, "privacy": privacy} | changes
    return simulation_of(experiment := validate(Experiment, table, "test"), experiment.rules[0])


def dp(level, **more):
    return {"level": level, "epsilon": 8.0} | more


@pytest.mark.parametrize(
    ("privacy", "rule", "remedy"),
    [
        ({"mode": "masked"}, "simeon", 'mode = "committee"'),
        ({"mode": "homomorphic"}, "simeon", 'mode = "committee"'),
        ({"mode": "masked"}, "median", 'mode = "enclave"'),
        *[
            ({"mode": "committee"}, rule, 'rule "simeon"')
            for rule in ("krum", "median", "nnm+trimmed-mean", "centered-clipping")
        ],
        ({"mode": "committee", "tolerate": 2}, "simeon", "holders = 5"),
        ({"mode": "masked", "colluders": 5}, "mean", "fewer colluders"),
        *[({"dp": dp("central")}, rule, '"record"') for rule in ("simeon", "krum", "median", "arc+mean")],
        ({"dp": dp("central"), "mode": "masked"}, "mean", '"distributed"'),
        *[
            ({"dp": dp("distributed"), "mode": mode}, "mean", 'mode = "masked"')
            for mode in ("clear", "committee", "homomorphic")
        ],
        ({"dp": dp("distributed"), "mode": "masked", "bits": 7}, "mean", r"bits = 1\d"),
        ({"dp": dp("record"), "share_metrics": True}, "mean", "share_metrics = false"),
        ({"mode": "committee", "bits": 8}, "simeon", "bits = 32"),
        ({"mode": "masked", "bits": 3}, "mean", "bits = 4"),
    ],
)
def test_an_unsound_choice_is_refused_before_round_1_with_the_nearest_sound_one(privacy, rule, remedy):
    with pytest.raises(simeon.SettingError, match=f"nearest sound choice is .*{remedy}"):
        simulation(privacy, rule)


@pytest.mark.parametrize(
    ("level", "mode", "words"),
    [
        ("record", "clear", "any one training record from the coordinator, the other parties and anyone"),
        ("label", "clear", "label of any one training record from the coordinator, the other parties"),
        ("local", "clear", "replaced by any other, from the coordinator, the other parties and anyone"),
        (
            "central",
            "clear",
            "added or removed, from the other sites and anyone who has the model. It gives no",
        ),
        ("distributed", "masked", "added or removed, from the coordinator, the other parties and anyone"),
    ],
)
def test_each_epsilon_names_what_it_protects_and_from_whom(level, mode, words):
    assert words in simulation({"mode": mode, "dp": dp(level)}).statement[-1]


@pytest.mark.parametrize("mode", ["masked", "homomorphic"])
def test_the_stated_share_of_a_large_site_is_what_a_least_cohort_releases(mode):
    sizes, step = dict(enumerate([960, 10, 20, 10, 500])), "train"
    silent = {4: step} if mode == "masked" else {2: step, 4: step}
    done = rehearse(np.eye(5), mode=mode, rule="mean", sizes=sizes, silent=silent)
    assert done.value[0] > 0.95
    assert any(f"one site can be {done.value[0]:.0%} of a release" in line for line in done.statement)


def test_batch_norm_is_named_and_group_norm_works():
    with pytest.raises(simeon.SettingError, match=r'BatchNorm.*model\.norm = "group"'):
        simulation({"dp": dp("record")}, model={"name": "vgg"})
    model = {"name": "vgg", "norm": "group", "convolutions": 1}
    run = simulation({"dp": dp("record")}, model=model, rounds=1, training={"steps": 1, "batch_size": 8})
    assert not run.driver.run().rounds[0].rejected


def test_private_data_cannot_set_the_encoding(tmp_path, random):
    for name, scale in (("private", 200), ("public", 100)):
        np.savez(
            tmp_path / name, x=random.integers(scale, size=(200, 4), dtype=np.uint8), y=np.arange(200) % 2
        )
    data = {"name": "npz", "path": str(tmp_path / "private.npz")}
    with pytest.raises(simeon.SettingError, match=r"data\.public"):
        simulation({"dp": dp("record")}, data=data)
    public = validate(Experiment, {"data": data | {"public": str(tmp_path / "public.npz")}}, "test")
    private = public.model_copy(update={"privacy": Privacy(dp=Noise(epsilon=8.0))})
    assert load_dataset(private).encoding["subtract"] < 60


@pytest.mark.parametrize("mode", MODES)
def test_dp_sgd_stacks_with_every_mode(mode):
    run = simulation(
        {"mode": mode, "dp": dp("record")}, training={"batch_size": 96, "learning_rate": 1.0, "epochs": 2}
    )
    record = run.driver.run()
    assert record.final("accuracy") > 0.5
    assert (
        "ε = 8 and δ = 1e-05 protects the content of any one training record" in record.header["privacy"][-1]
    )
    assert (
        7.8
        < Ledger(run.coordinator.protocol.session.privacy.dp, run.driver.host.stores["member-0"]).spent
        <= 8
    )


@pytest.mark.parametrize(
    "privacy",
    [
        {"dp": dp("label")},
        {"dp": dp("local"), "bits": 4},
        {"dp": dp("central")},
        {"dp": dp("distributed"), "mode": "masked", "bits": 16},
    ],
)
def test_the_other_levels_spend_their_budget_and_send_no_counts(privacy):
    run = simulation(
        privacy,
        data={"size_spread": 3.0, "examples": 100},
        model={"name": "vgg", "convolutions": 1},
        rounds=2,
    )
    sent = []
    exchange = run.driver.host.exchange
    run.driver.host.exchange = lambda messages: sent.extend(answers := exchange(messages)) or answers
    assert not any(entry.skipped or entry.rejected for entry in run.driver.run().rounds)
    assert not any(message.fields or message.tensors.get("1.num_batches_tracked", 0) for message in sent)
    assert run.coordinator.model["1.running_var"].min() >= 0
    assert (
        7.8
        < Ledger(run.coordinator.protocol.session.privacy.dp, run.driver.host.stores["member-0"]).spent
        <= 8
    )


def test_a_resumed_run_cannot_outspend_its_budget_and_reports_who_learns_what(command):
    Path("mine.toml").write_text(
        'rounds = 2\nclients.count = 5\nprivacy = { mode = "committee", dp.epsilon = 3 }'
    )
    done = command("run", "mine.toml", "-o", "run")
    for said in (done.err, Path("run/report.html").read_text(encoding="utf-8")):
        assert said.index("This is a simulation") < said.index("No party sees an update")
    assert "holders&#39; view" in said
    assert "whole privacy budget" in command("run", "mine.toml", "-o", "run", "--set", "rounds=3").err
    assert len(Record.read(Path("run/simeon/record.jsonl")).rounds) == 2


def test_a_simulated_site_stops_at_its_budget():
    driver = simulation({"dp": dp("local")}, rounds=2).driver
    assert [driver.step().skipped for _ in range(2)] == [None, None]
    assert "is spent" in driver.step().skipped


def test_under_attack_the_masked_mean_is_ruined_and_the_committee_is_not():
    attack = {
        "attackers": {"count": 3},
        "attack": {"name": "sign-flip", "scale": 4.0},
        "clients": {"count": 10},
        "rounds": 15,
    }
    masked, committee, clear = (
        simulation({"mode": mode}, rule, **attack).driver.run()
        for mode, rule in (("masked", "mean"), ("committee", "simeon"), ("clear", "simeon"))
    )
    assert masked.final("accuracy") < 0.3
    assert committee.final("accuracy") == pytest.approx(clear.final("accuracy"), abs=0.005)


@pytest.mark.parametrize("bits", range(2, 33))
def test_packing_keeps_the_low_bits(bits, random):
    numbers = random.integers(-(2 ** (bits - 1)), 2 ** (bits - 1), 101).astype(np.int32)
    assert_array_equal(
        compression.sign_extend(compression.unpack(compression.pack(numbers, bits), 101, bits), bits), numbers
    )


@pytest.mark.parametrize(
    ("mode", "rule", "bits"),
    [("clear", "simeon", 4), ("clear", "median", 7), ("masked", "mean", 7), ("enclave", "simeon", 6)],
)
def test_compression_sends_a_quarter_and_keeps_even_a_spiky_update(mode, rule, bits):
    updates = federation(0, d=50_021, dtype=np.float32)
    updates[:, 7] = 100
    found = rehearse(updates, mode=mode, rule=rule, bits=bits)
    exact = simeon.aggregate(updates, rule=rule).value
    assert found.sent[0] < updates[0].nbytes / 4
    assert np.linalg.norm(found.value - exact) < 0.15 * np.linalg.norm(exact)


def test_a_robust_rule_sees_through_compression():
    updates = federation(0, d=3000)
    updates[0] *= -5
    assert rehearse(updates, mode="clear", bits=3).weights[0] < 0.001


@pytest.mark.parametrize("mode", MODES)
def test_a_rehearsal_takes_what_aggregate_takes(mode):
    models = {c: {k: torch.tensor(a) for k, a in model.items()} for c, model in state_dicts(0).items()}
    base = models.pop("site-0")
    models["site-1"]["bias"][0], models["site-2"] = np.nan, {}
    rule = "mean" if mode in ("masked", "homomorphic") else "simeon"
    found, expected = rehearse(models, base=base, mode=mode), simeon.aggregate(models, base=base, rule=rule)
    torch.testing.assert_close(found.value, expected.value, atol=1e-4, rtol=0)
    assert found.rejected == expected.rejected
    assert found.cpu.keys() == found.sent.keys() >= {"coordinator", "site-3"}


def test_a_rehearsal_refuses_what_a_run_would():
    updates = [[1.0], [1.0], [1.0], [1.0], [50.0]]
    for options in (
        {"mode": "masked", "rule": "median"},
        {"clip": 0},
        {"clip": -1.0, "mode": "clear"},
        {"mode": "other"},
        {"dp": Noise(epsilon=1.0)},
    ):
        with pytest.raises(simeon.SettingError):
            rehearse(updates, **options)
    with pytest.raises(simeon.SimeonError, match="needs 3"):
        rehearse(updates[:2])
    assert_allclose(rehearse(updates).value, [1], atol=1e-5)


def test_the_second_demo_shows_all_three_runs(command):
    said = command("demo", "--private", "--set", "rounds=2").err
    assert "Under simeon in the clear:\nUpdates travel in the clear" in said
    page = Path("runs/demo-private/report.html").read_text(encoding="utf-8")
    assert all(words in page for words in ("can ruin the sum", "No party sees an update", "sees every one"))


def test_an_image_is_rebuilt_from_a_clear_update_and_from_no_other():
    need(FASHION_DEBIAN.is_dir(), "Debian's dataset-fashion-mnist")
    likeness = {name: score for name, (_, score) in inversion.attempts().items()}
    assert likeness.pop("clear update") > 0.99
    assert likeness.pop("masked sum of 20") < 0.95
    assert max(likeness.values()) < 0.3


def test_a_mean_with_a_plan_of_its_own_is_not_taken_for_the_plain_mean():
    class First(simeon.rules.Mean):
        def plan(self, cohort, memory):
            return simeon.rules.Weighted(np.eye(len(cohort))[0]), memory

    for options in ({"mode": "masked"}, {"mode": "clear", "dp": Noise(level="central", epsilon=1.0)}):
        with pytest.raises(simeon.SettingError, match="nearest sound choice"):
            rehearse(np.eye(4), rule=First(), **options)
