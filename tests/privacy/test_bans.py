"""A ban reaches every mode: the site is never asked, has no effect, and is accused of nothing else."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from stage import Stage
from support import federation

import simeon
from simeon.privacy import Noise
from simeon.transport.payloads import stored_json

UPDATES = federation(0, n=7, dtype=np.float32)
UPDATES[3] *= -1e6
SETTINGS = {
    "clear": {},
    "masked": {"clip": 64.0},
    "committee": {"clip": 64.0},
    "homomorphic": {"clip": 64.0},
    "enclave": {},
}


@pytest.mark.parametrize("mode", SETTINGS)
def test_a_banned_site_is_never_asked_and_has_no_effect(mode):
    honest_mean = np.delete(UPDATES, 3, axis=0).mean(0)
    stage = Stage(UPDATES, mode, **SETTINGS[mode])
    result = stage.run(banned=["s3"])
    assert result.rejected == {"s3": "it is banned"}
    assert_allclose(result.value["w"], honest_mean, atol=1e-4)
    assert all(request.recipient != "s3" for request, _ in stage.log)

    unbanned = stage.run(2)
    assert not unbanned.rejected
    assert abs(unbanned.value["w"] - honest_mean).max() > 0.1


@pytest.mark.parametrize(
    ("mode", "recorded"), [("committee", {"s3": "its update did not reach the holders"}), ("enclave", {})]
)
def test_a_helper_records_no_more_than_that_a_banned_site_was_absent(mode, recorded):
    stage = Stage(UPDATES, mode, "simeon", **SETTINGS[mode])
    stage.run(banned=["s3"])
    for helper in stage.protocol.session.privacy.helpers:
        view = stored_json(stage.stores[helper], "view")
        assert view["rejected"] == recorded
        assert "s3" not in view["weights"] | view["reasons"]


def test_a_repeated_release_does_not_claim_that_a_later_ban_took_effect():
    stage = Stage(UPDATES, "committee", clip=64.0)
    first = stage.run()
    repeated = stage.run(banned=["s3"])
    assert_array_equal(repeated.value["w"], first.value["w"])
    assert repeated.rejected == {"s3": "after its update was counted, it is banned"}


def test_under_central_noise_a_ban_is_reported_and_nothing_else_is():
    stage = Stage(UPDATES, "clear", dp=Noise(level="central", epsilon=2.0))
    stage.silence(s5="train")
    assert stage.run(banned=["s3"]).rejected == {"s3": "it is banned"}


def test_bans_do_not_crowd_out_why_a_round_failed():
    stage = Stage(UPDATES, "masked")
    stage.silence(s6="keys")
    with pytest.raises(simeon.QuorumError, match="has 3; 's6': it did not reply; 's0': it is banned"):
        stage.run(banned=["s0", "s1", "s2"])
