"""Shamir's scheme, and the masked sum against drop-outs, cheating sites and a cheating coordinator."""

from collections import Counter
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from stage import Stage, flip_bit, with_tensors
from support import federation

import simeon
from simeon.privacy import Privacy, rehearse, shamir
from simeon.privacy.identity import Identity
from simeon.privacy.masked.graph import Graph

STEPS = ["keys", "shares", "train", "confirm", "unmask"]
UPDATES = federation(0, n=9)  # six are a quorum


def masked(**privacy):
    """Return a stage of nine sites, with a clip norm that suits the updates."""
    return Stage(UPDATES, "masked", clip=64.0, **privacy)


def refusals(stage, kind):
    """Return the reason of each site that refused that step."""
    return {
        m.recipient: a[0].fields["reason"] for m, a in stage.log if m.kind == kind and a[0].kind == "failed"
    }


def test_the_blog_posts_example():
    shares = {x: shamir.evaluate([10, 5, 2], x) for x in (-3, 1, 4)}
    assert shares == {-3: 13, 1: 17, 4: 62}
    assert shamir.combine(shares) == 10


def test_any_threshold_of_shares_gives_the_secret_and_fewer_give_nothing():
    shares = shamir.split(shamir.PRIME - 1, 3, range(1, 6))
    assert {shamir.combine({x: shares[x] for x in chosen}) for chosen in combinations(shares, 3)} == {
        shamir.PRIME - 1
    }
    for secret in (0, 4):
        seen = Counter(tuple(shamir.split(secret, 3, [1, 2, 3], 5).values())[:2] for _ in range(2500))
        assert len(seen) == 25
        assert stats.chisquare(list(seen.values())).pvalue > 1e-9


@pytest.mark.parametrize(
    "arguments", [(7, 2, [1, 2]), (1, 2, [1, 7]), (1, 2, [1, 8]), (1, 3, [1, 2]), (1, 0, [1])]
)
def test_unsound_sharings_are_refused(arguments):
    with pytest.raises(simeon.SettingError):
        shamir.split(*arguments, prime=7)


def test_the_sum_is_exact_for_any_drop_outs_within_the_threshold(random):
    step = 2.0 ** -np.floor(np.log2((2**31 - 1) // 9 / 64))
    for _ in range(40):
        gone = {f"s{i}": random.choice(STEPS) for i in random.choice(9, random.integers(4), replace=False)}
        stage = masked()
        stage.silence(**gone)
        result = stage.run()
        counted = [u for name, u in stage.updates.items() if gone.get(name) not in STEPS[:3]]
        assert_allclose(
            result.value["w"], np.mean(np.rint(np.array(counted) / step), 0) * step, rtol=0, atol=1e-12
        )
        assert result.rejected.keys() == gone.keys()


@pytest.mark.parametrize("step", STEPS)
def test_past_the_threshold_the_round_is_abandoned_and_too_few_shares_are_out(step):
    stage = masked()
    stage.silence(**{f"s{i}": step for i in range(4)})
    with pytest.raises(simeon.QuorumError, match="needs 6"):
        stage.run()
    assert len(stage.replies("unmask")) == (5 if step == "unmask" else 0)


@pytest.mark.parametrize("mode", ["masked", "homomorphic"])
def test_round_numbers_come_back_exactly_and_the_bound_has_headroom(mode):
    assert (
        rehearse(np.full((5, 100), 5.0), mode=mode, sizes=dict.fromkeys(range(5), 6000)).value.tolist()
        == [5] * 100
    )
    assert not rehearse(np.zeros((5, 100)), mode=mode).value.any()
    for sign in (1, -1):
        assert_allclose(rehearse(np.full((8, 1), sign * 4.0), mode=mode, clip=4.0).value, [sign * 4])
    assert_allclose(
        rehearse([[1.0], [1.0], [4.0]], mode=mode, sizes={0: 1, 1: 1, 2: 2}).value, [2.5], atol=1e-6
    )


def test_clipping_is_never_silent_and_the_norm_adapts():
    stage = Stage(UPDATES, "masked", clip=0.2)
    assert "9 of the updates were longer than 0.2" in stage.run().note
    second = stage.run(2)
    assert second.note is None
    assert_allclose(second.value["w"], UPDATES.mean(0), atol=1e-4)


def test_an_upload_looks_like_noise():
    stage = Stage(np.zeros((4, 20_000)), "masked")
    stage.run()
    for upload in stage.replies("train").values():
        assert stats.chisquare(np.bincount(upload["update"], minlength=256)).pvalue > 1e-9


@pytest.mark.parametrize(
    ("step", "change", "reason"),
    [
        *[(step, lambda m: replace(m, tensors={}), "malformed") for step in STEPS],
        *[(step, lambda m: replace(m, round=0), "replayed") for step in STEPS],
        *[(step, lambda m: replace(m, kind="other"), "out of order") for step in STEPS],
        *[
            (s, lambda m: with_tensors(m, signature=flip_bit(m.tensors["signature"])), "forged")
            for s in ("keys", "train", "confirm")
        ],
        ("train", lambda m: with_tensors(m, update=m.tensors["update"][:-4]), "wrong type or size"),
        (
            "shares",
            lambda m: with_tensors(m, boxes=flip_bit(m.tensors["boxes"])),
            "'s0' says that it dealt a bad share",
        ),
        (
            "unmask",
            lambda m: with_tensors(m, shares=flip_bit(m.tensors["shares"])),
            "not the one that it was dealt",
        ),
    ],
)
def test_a_bad_message_is_refused_and_its_sender_named(step, change, reason):
    stage = masked()
    stage.change_reply("s4", step, change)
    result = stage.run()
    assert list(result.rejected) == ["s4"]
    assert reason in result.rejected["s4"]
    counted = step in STEPS[3:] or "bad share" in reason
    assert_allclose(result.value["w"], (UPDATES if counted else np.delete(UPDATES, 4, 0)).mean(0), atol=1e-6)


def test_last_rounds_keys_are_refused():
    stage = masked()
    stage.run()
    old = stage.replies("keys")["s2"]
    stage.change_reply("s2", "keys", lambda m: replace(m, tensors=old))
    assert "another round" in stage.run(2).rejected["s2"]


def run_with_cheat(kind, change):
    """Change that step's requests, assert that no share is revealed, and return the stage."""
    stage = masked()
    stage.change_requests(kind, change)
    with pytest.raises(simeon.QuorumError):
        stage.run()
    assert not stage.replies("unmask")
    return stage


def with_fields(**fields):
    """Return a function that replaces those fields of a message."""
    return lambda message: replace(message, fields={**message.fields, **fields})


@pytest.mark.parametrize(
    ("kind", "change", "reason"),
    [
        ("keys", with_fields(threshold=2), "threshold is not the 6"),
        ("keys", with_fields(cohort=["s0", "s1", "s2"]), "9 were agreed"),
        ("keys", with_fields(cohort=[f"s{i}" for i in range(1, 10)]), "roster"),
        ("shares", lambda m: with_tensors(m, advert=flip_bit(m.tensors["advert"], 32)), "forged"),
        (
            "train",
            lambda m: with_tensors(m, **{"model/w": m.tensors["model/w"] + 1}),
            "not the one that the round's terms name",
        ),
        ("train", lambda m: with_tensors(m, sites=np.arange(9) == int(m.recipient[1])), "too few sites"),
        ("unmask", lambda m: with_tensors(m, signers=m.tensors["signers"] * 0), "too few of the survivors"),
    ],
)
def test_sites_refuse_a_cheating_coordinator(kind, change, reason):
    reasons = refusals(run_with_cheat(kind, change), kind)
    assert len(reasons) == 9
    assert all(reason in why for why in reasons.values())


def test_a_swapped_key_is_refused_though_it_is_signed():
    def swap(message):
        advert = flip_bit(message.tensors["advert"])
        context = masked().protocol.session.context(1, terms, 64.0)
        signatures = message.tensors["signature"].copy()
        signatures[0] = Identity("s0", b"the coordinator's").sign({"advert": advert[0]}, context, "keys")[
            "signature"
        ]
        return with_tensors(message, advert=advert, signature=signatures)

    probe = masked()
    probe.run()
    terms = probe.requests("keys")["s0"].fields
    assert all("'s0' is forged" in why for why in refusals(run_with_cheat("shares", swap), "shares").values())


def without(message, site):
    """Return the request as it would be if that site had dropped out."""
    keep = np.arange(9) != site
    return with_tensors(
        message, **{k: keep if k == "sites" else a[keep] for k, a in message.tensors.items() if "/" not in k}
    )


def test_different_lists_of_survivors_get_no_share():
    """The coordinator tells four sites that s8 is gone, and keeps every signature that it gets."""
    stage = run_with_cheat("confirm", lambda m: without(m, 8) if m.recipient < "s4" else m)
    signatures = [answer["signature"] for answer in stage.replies("confirm").values()]
    proof = {"signers": np.arange(6, dtype=np.int32), "signature": np.array(signatures[:6])}
    for message in stage.requests("confirm").values():
        assert (
            "another round or view"
            in stage.deliver(replace(message, kind="unmask", tensors=proof))[0].fields["reason"]
        )


def test_a_site_that_was_stripped_of_its_neighbours_keeps_its_own_mask():
    stage = masked()
    stage.on_request = lambda m: without(m, 8) if (m.kind, m.recipient) == ("train", "s0") else m
    result = stage.run()
    assert "another round or view" in result.rejected["s0"]
    assert_allclose(result.value["w"], UPDATES[1:].mean(0), atol=1e-6)


def test_no_site_gives_both_secrets_or_does_a_round_again():
    stage = masked()
    stage.run()
    confirm, unmask, keys = (stage.requests(kind)["s0"] for kind in ("confirm", "unmask", "keys"))
    for again in (without(confirm, 8), unmask):
        assert "out of order, or repeated" in stage.deliver(again)[0].fields["reason"]
    assert stage.deliver(keys)[0].kind == "declined"
    assert not [key for key in stage.stores["s0"] if key.startswith("round/") and key != "round/due"]


def test_a_large_cohort_masks_with_neighbours_only(random):
    updates = random.normal(size=(150, 40))
    gone = {i: STEPS[i % 5] for i in range(0, 150, 7)}
    result = rehearse(updates, mode="masked", silent=gone)
    assert_allclose(result.value, np.delete(updates, [i for i in gone if i % 5 < 3], 0).mean(0), atol=1e-5)
    graph = Graph.of(Privacy(mode="masked"), 500, b"round")
    assert len(graph.neighbourhood(0, range(500))) < 200
    assert graph.is_safe(set(random.choice(500, 400, replace=False)))
    assert not graph.is_safe(set(range(500)) - set(graph.ring[: graph.reach - graph.needed + 1]))
    assert_array_equal(sorted(graph.ring), range(500))
