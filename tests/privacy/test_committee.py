"""The rule on shares: its result, cheating sites, a cheating coordinator, and what each party sees."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from stage import Stage, changed, flipped
from support import federation

import simeon
from simeon.aggregation.rules.base import Weighted
from simeon.privacy import rehearse
from simeon.privacy.committee import bounds, field, holder, sharing, verdict
from simeon.privacy.committee.field import PRIME
from simeon.privacy.committee.holder import STEPS
from simeon.privacy.spreading import Spread
from simeon.transport.channel import Channel
from simeon.transport.durable import DurableParty
from simeon.transport.messages import respond
from simeon.transport.payloads import stored_json

UPDATES = federation(0, n=7)


def committee(updates=UPDATES, rule="simeon", **privacy):
    return Stage(updates, "committee", rule, **{"clip": 64.0} | privacy)


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def assert_clear_result(result, updates=UPDATES):
    assert error(result.value["w"], simeon.aggregate(updates).value) < 1e-5


def test_field_arithmetic_is_pythons(random, monkeypatch):
    monkeypatch.setattr(field, "_FLUSH", 2)
    rows = random.integers(PRIME, size=(3, 2 * field.BLOCK + 5), dtype=np.uint64)
    rows[0], rows[1, :3] = PRIME - 1, (0, 1, 2**31)
    exact, directions = rows.astype(object), field.Directions(bytes(32))
    assert_array_equal(field.multiply(rows[0], rows[1]), exact[0] * exact[1] % PRIME)
    assert_array_equal(field.total(rows), exact.sum(1) % PRIME)
    blocks = [np.ascontiguousarray(part) for part in np.split(rows, [field.BLOCK, 2 * field.BLOCK], 1)]
    signs = np.hstack([directions.next(block.shape[1]).astype(int) for block in blocks])
    products, again = field.Products(3), field.Directions(bytes(32))
    for block in blocks:
        products.add(block)
        products.project(again)
    gram, projections = products.result()
    assert_array_equal(gram, exact @ exact.T % PRIME)
    assert_array_equal(projections, exact @ signs.T.astype(object) % PRIME)
    assert np.bincount(signs.ravel() + 1) / signs.size == pytest.approx([0.25, 0.5, 0.25], abs=0.01)


@pytest.mark.parametrize(("n", "holders", "tolerate"), [(5, 4, 1), (20, 3, 1), (7, 5, 2)])
def test_the_result_is_the_clear_one_at_a_million_values_and_a_loose_clip(n, holders, tolerate, random):
    updates = random.standard_normal((n, 1_000_000 if n == 5 else 5000), np.float32)
    clip = 4 * float(np.median(np.linalg.norm(updates, axis=1)))
    found, clear = rehearse(updates, clip=clip, holders=holders, tolerate=tolerate), simeon.aggregate(updates)
    assert error(found.value, clear.value) < 1e-4
    assert found.weights is None
    assert found.hidden_weights == pytest.approx(clear.weights, abs=1e-4)
    assert n > 5 or found.sent[0] < 8.1 * updates.shape[1]


@pytest.mark.parametrize("rule", ["simeon", "mean", "multi-krum", "caf", "nnm+geometric-median"])
def test_rules_keep_their_memory_and_a_returning_holder_catches_up(rule):
    stage, clear = committee(rule=rule), simeon.Aggregator(rule, f=1)
    for number in range(1, 6):
        updates = federation(number, n=7) * np.array([-1] + [1] * 6)[:, None]
        stage.updates = dict(zip(stage.updates, updates, strict=True))
        stage.silence(
            **{2: {"holder_1": "begin"}, 3: {"holder_2": "release"}, 4: {"holder_3": "begin"}}.get(number, {})
        )
        assert error(stage.run(number).value["w"], clear.aggregate(updates).value) < 1e-5


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("lost", ["holder_1", "holder_4"])
def test_one_holder_may_be_lost_at_any_step(step, lost):
    (stage := committee()).silence(**{lost: step})
    assert_clear_result(result := stage.run())
    assert result.note.startswith("unchecked")


def test_two_may_not():
    assert committee().run().note is None
    (stage := committee()).silence(holder_1="proofs", holder_2="weigh")
    with pytest.raises(simeon.QuorumError, match="needs 3 holders"):
        stage.run()


@pytest.mark.parametrize("step", ["multiply", "bounds", "release"])
def test_an_inconsistent_opening_aborts_the_round(step, monkeypatch):
    stage, say, total = committee(), holder._Step._say, holder._Step._sum

    def lie(self, kind, public=None, sealed=b""):
        wrong = (self._identity.name, kind) == ("holder-2", step)
        return say(
            self, kind, public, flipped(np.frombuffer(sealed, np.uint8)).tobytes() if wrong else sealed
        )

    monkeypatch.setattr(holder._Step, "_say", lie)
    monkeypatch.setattr(
        holder._Step, "_sum", lambda self, w: total(self, w + (self._identity.name == "holder-2"))
    )
    with pytest.raises(simeon.QuorumError, match="inconsistent"):
        stage.run()


@pytest.mark.parametrize("guess", [0.25, 2500.0])
def test_a_clip_norm_that_is_a_hundred_times_off_costs_two_rounds_at_most(guess):
    stage = committee(rule="mean", clip=guess)
    errors = [error(stage.run(number).value["w"], UPDATES.mean(0)) for number in (1, 2, 3)]
    assert errors[2] < 1e-5 < errors[0]


def left_out(stage, reason):
    result = stage.run()
    assert list(result.rejected) == ["s6"]
    assert reason in result.rejected["s6"]
    assert_clear_result(result, UPDATES[:6])


def as_cheat(stage, monkeypatch, owner, name, cheat):
    """Replace a function while s6 takes its steps."""
    honest = stage.parties["s6"]

    def party(store, message):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, cheat)
            return honest(store, message)

    stage.parties["s6"] = party


@pytest.mark.parametrize("true_bits", [True, False])
def test_a_vector_that_wraps_round_the_field_is_caught(true_bits, monkeypatch):
    """Its squared norm is small modulo the prime.

    The cheat may prove with bits, or with values that add up.
    """
    stage, wrapped = committee(), np.zeros(300, np.int64)
    wrapped[0] = 2**31  # whose square is 2
    as_cheat(stage, monkeypatch, bounds, "encode", lambda *_: wrapped)

    def prove(_, seed):
        values = np.zeros((field.PROJECTIONS, 28), np.int64)
        values[:, 0] = field.Directions(seed).next(300) @ wrapped + 2**27
        return field.elements(values).reshape(-1)

    if not true_bits:
        as_cheat(stage, monkeypatch, bounds, "prove", prove)
    left_out(stage, "wraps round the field")


def test_an_update_over_the_norm_is_caught(monkeypatch):
    as_cheat(
        stage := committee(), monkeypatch, bounds, "encode", lambda *_: np.append(2**24, np.ones(299, int))
    )
    left_out(stage, "longer than the clip norm")


def test_inconsistent_seeds_are_caught(monkeypatch):
    stage, seal = committee(), sharing.seal
    victim = stage.identities["holder-3"].public.sealing
    as_cheat(
        stage,
        monkeypatch,
        sharing,
        "seal",
        lambda seeds, key, *a: seal(seeds[::-1] if key == victim else seeds, key, *a),
    )
    left_out(stage, "seeds")


@pytest.mark.parametrize("step", ["train", "prove"])
def test_a_silent_or_garbled_site_is_left_out(step):
    (stage := committee()).silence(s6=step)
    left_out(stage, "did not reply")
    (stage := committee()).spoil("s6", step, lambda m: changed(m, vector=flipped(m.tensors["vector"])))
    left_out(stage, "forged")


def cheated(change, reason):
    stage = committee()
    stage.down = change
    with pytest.raises(simeon.QuorumError, match=reason):
        stage.run()
    assert not stage.answered("release")


def only(message, keep):
    return replace(message, tensors={k: a for k, a in message.tensors.items() if keep(k)})


def test_the_coordinator_cannot_shrink_the_cohort(monkeypatch):
    require = Channel.require
    monkeypatch.setattr(Channel, "require", lambda *asked: asked[-1] == "sites" or require(*asked))
    few = ("holders", "sites/0", "sites/1", "sites/2")
    cheated(
        lambda m: only(m, lambda key: key.startswith(few)) if m.kind == "uploads" else m,
        "a sum needs 5 sites",
    )
    cheated(lambda m: replace(m, fields={**m.fields, "cohort": ["s0", "s1", "s2"]}), "7 were agreed")


def test_the_coordinator_cannot_round_the_others_to_zero():
    cheated(
        lambda m: (
            replace(m, fields={**m.fields, "clip": 1e12})
            if m.recipient in "s1 s2 s3 s4 s5 s6" and m.kind == "train"
            else m
        ),
        "needs 5 sites",
    )


def test_the_coordinator_cannot_forge_weights_or_split_the_holders():
    boxes = "holders/0/boxes"
    cheated(
        lambda m: changed(m, **{boxes: flipped(m.tensors[boxes], 50)}) if m.kind == "sign" else m, "forged"
    )
    cheated(lambda m: only(m, lambda key: key[8] in "01") if m.kind == "release" else m, "hear from 3")
    cheated(
        lambda m: only(m, lambda key: key[8] != "0") if m.kind == "sign" and m.recipient > "holder-2" else m,
        "needs 3",
    )


def test_a_leading_holder_cannot_choose_the_weights(monkeypatch):
    stage = committee()
    honest = stage.parties["holder-1"]

    def leader(store, message):
        with monkeypatch.context() as patch:
            patch.setattr(verdict, "spread", lambda *_: Spread(Weighted(np.eye(7)[0]), np.eye(7)[0], None))
            return honest(store, message)

    stage.parties["holder-1"] = leader
    with pytest.raises(simeon.QuorumError, match="not the rule's"):
        stage.run()


def test_asked_twice_a_restarted_holder_gives_the_same_sum_or_none(tmp_path):
    stage = committee(federation(0, n=7, d=150_000), clip=1024.0)

    def restarted(message):
        name = message.recipient
        return respond(DurableParty(stage.protocol.helper(stage.identities[name]), tmp_path / name), message)

    tell = stage.tell
    stage.tell = lambda message: restarted(message) if "holder" in message.recipient else tell(message)
    first = stage.run().value["w"]
    assert_array_equal(stage.run().value["w"], first)
    assert len(list((tmp_path / "holder-1").iterdir())) == 2  # the sum is kept, and no upload
    with pytest.raises(simeon.QuorumError, match="does each round once"):
        stage.run(cohort=list(stage.updates)[::-1])
    for step in STEPS[1:-1]:
        assert "out of order" in stage.tell(stage.asked(step)["holder-1"])[0].fields["reason"]


def uniform(values):
    return stats.kstest(np.ravel(values) / PRIME, "uniform").pvalue > 1e-9


def test_what_the_coordinator_and_one_holder_receive_is_noise_but_for_what_is_opened(monkeypatch):
    updates, opened, open_ = np.zeros((7, 3000)), [], sharing.Sharing.open
    monkeypatch.setattr(
        sharing.Sharing,
        "open",
        lambda self, shares, degree: opened.append(shares) or open_(self, shares, degree),
    )
    (stage := committee(updates)).run()
    own, me = sharing.Sharing(stage.protocol.session), stage.identities["holder-2"]
    context = stage.protocol.session.context(1, stage.asked("begin")["holder-1"].fields), "update", 64.0
    for site, dealt in stage.answered("train").items():
        _, seeds = own.accept(dealt, 3000, site, me, *context)
        rest = field.subtract(np.zeros(3000, np.uint64), dealt["vector"])
        for seed in seeds:
            rest = field.subtract(rest, field.expanded(seed.tobytes(), 3000))
        assert uniform(dealt["vector"])
        assert uniform(rest)  # with every seed that the holder has taken off
        with pytest.raises(simeon.ModelError, match="does not open"):
            sharing.unseal(dealt["boxes"][0], me.sealing, *context, site)
    # Holders open seven checks and norms, and the Gram matrix. The coordinator opens the sum.
    assert [len(shares["holder-1"]) for shares in opened] == [14] * 4 + [28] * 4 + [3000]
    assert uniform(np.concatenate([shares["holder-1"] for shares in (opened[0], opened[4], opened[8])]))
    public = {
        key for message, answers in stage.log if "holder" in message.recipient for key in answers[0].tensors
    }
    assert public == {"state", "digests", "coin", "boxes", "signature", "sum", "outcome"}
    assert stored_json(stage.answered("release")["holder-1"], "outcome").keys() == {
        "scale",
        "checked",
        "faults",
    }


def test_products_are_opened_under_fresh_zeros():
    own = sharing.Sharing(committee().protocol.session)
    zeros = own.zeros(2000)
    assert not own.open(zeros, 2).any()
    assert uniform(own.open({name: zeros[name] for name in own.names[:2]}, 1))


def test_a_value_that_one_site_touched_is_not_a_multiple_of_its_weight():
    updates = np.hstack([UPDATES, np.zeros((7, 3000))])
    updates[3, 300:] = np.random.default_rng(0).normal(size=3000) / 10
    (stage := committee(updates)).run()
    own = sharing.Sharing(stage.protocol.session)
    total = field.centred(
        own.open({name: sent["sum"] for name, sent in stage.answered("release").items()}, 1)
    )
    weight = verdict.Verdict.load(stage.stores["holder-1"]["state"].tobytes()).weights[3]
    assert abs(np.exp(2j * np.pi * (total[300:] % weight) / weight).mean()) < 0.1
    assert_allclose(total[300:] / weight, bounds.encode(updates[3], 64.0)[300:], atol=4)


def test_a_holder_streams():
    stage, peaks = committee(np.ones((20, 400_000), np.float32), clip=1024.0), []
    party = stage.parties["holder-1"]

    def measured(store, message):
        tracemalloc.start()
        answers = party(store, message)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        return answers

    committee().run()  # compiling takes memory too
    stage.parties["holder-1"] = measured
    stage.run()
    assert max(peaks) < 20 * 400_000 * 8 / 5
