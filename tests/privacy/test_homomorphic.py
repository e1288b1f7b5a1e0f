"""The encrypted sum against drop-outs, bad ciphertexts and a cheating coordinator."""

import numpy as np
import pytest
import tenseal
from numpy.testing import assert_allclose
from stage import Stage, flip_bit, with_tensors
from support import federation
from tenseal import sealapi

import simeon
from simeon.privacy.homomorphic import ciphertexts

UPDATES = federation(0, n=5, d=5000)


def homomorphic():
    """Return a stage of five sites, whose updates take two ciphertexts each."""
    return Stage(UPDATES, "homomorphic", clip=256.0)


def test_the_mean_survives_drop_outs_and_keys_are_fresh():
    stage = homomorphic()
    keys = set()
    for number in (1, 2):
        stage.silence(s1="train", s3="train")
        assert_allclose(stage.run(number).value["w"], UPDATES[::2].mean(0), atol=2e-5)
        key = stage.replies("key")["key-holder"]["key"]
        keys.add(key.tobytes())
        assert not ciphertexts.load_key(key).has_secret_key()
    assert len(keys) == 2
    assert "round/key" not in stage.stores["key-holder"]


def test_the_parameters_have_128_bit_security():
    limit = sealapi.CoeffModulus.MaxBitCount(4096, sealapi.SEC_LEVEL_TYPE.TC128)
    assert (
        ciphertexts.new_keys().seal_context().data.key_context_data().total_coeff_modulus_bit_count() <= limit
    )


def foreign(message):
    """Return the upload with ciphertexts under other parameters."""
    other = tenseal.context(tenseal.SCHEME_TYPE.BFV, 8192, 1032193, n_threads=1)
    return with_tensors(message, **ciphertexts.dump_ciphertexts([tenseal.bfv_vector(other, [1])] * 2))


def short(message):
    """Return the upload with ciphertexts of one value each."""
    return with_tensors(
        message, **ciphertexts.dump_ciphertexts([tenseal.bfv_vector(ciphertexts.new_keys(), [1])] * 2)
    )


@pytest.mark.parametrize(
    "change",
    [
        foreign,
        short,
        lambda m: with_tensors(m, ciphertexts=m.tensors["ciphertexts"][::-1]),
        lambda m: with_tensors(m, ciphertexts=m.tensors["ciphertexts"][:-9]),
        lambda m: with_tensors(m, lengths=m.tensors["lengths"][:1]),
        lambda m: with_tensors(m, signature=flip_bit(m.tensors["signature"])),
    ],
)
def test_a_bad_ciphertext_is_left_out_before_it_is_used(change):
    stage = homomorphic()
    stage.change_reply("s0", "train", change)
    result = stage.run()
    assert list(result.rejected) == ["s0"]
    assert_allclose(result.value["w"], UPDATES[1:].mean(0), atol=1e-5)


def test_sites_encrypt_only_to_the_key_holder_which_decrypts_once_for_a_quorum():
    stage = homomorphic()
    coordinators_key = ciphertexts.dump_key(ciphertexts.new_keys(), secret=False)
    stage.change_requests("train", lambda m: with_tensors(m, key=coordinators_key))
    with pytest.raises(simeon.QuorumError, match="'key-holder' is forged"):
        stage.run()
    stage.change_requests("decrypt", lambda m: with_tensors(m, sites=np.zeros(3, np.int32)))
    with pytest.raises(simeon.QuorumError, match="a sum needs 3 sites"):
        stage.run(2)
    stage.silence()
    stage.run(3)
    assert stage.deliver(stage.requests("decrypt")["key-holder"])[0].kind == "failed"


def test_the_estimate_is_near_the_real_size():
    stage = homomorphic()
    stage.run()
    size = 5 * stage.replies("train")["s0"]["ciphertexts"].nbytes
    assert f"receive {size / 1e6:.1f} MB" in stage.protocol.estimate(5000)[0]
