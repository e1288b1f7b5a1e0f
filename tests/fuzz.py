"""Feed any bytes to each parser of what other parties send. Only a SimeonError may come out.

The tests call these with seeded bytes. With atheris installed, this searches by coverage:

    python tests/fuzz.py TARGET -max_total_time=60
"""

import itertools
import os
import sys
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cache

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
if __name__ == "__main__":
    import atheris

with (
    atheris.instrument_imports(["simeon"], ["simeon.arrays.kernels", "simeon.privacy.committee.field"])
    if __name__ == "__main__"
    else nullcontext()
):
    import numpy as np
    from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
    from stage import Stage

    import simeon
    from simeon.arrays.npy import read_npy
    from simeon.integrations.flower.wire import unpack
    from simeon.privacy.committee.state import CommitteeState
    from simeon.privacy.enclave import platform, simulated
    from simeon.privacy.homomorphic import ciphertexts
    from simeon.transport.payloads import bytes_to_array

VALUES = None, True, -1, 0, 2**70, 1e-300, 1e300, float("nan"), "", "s0", [], ["s0"] * 4, [[]], {"a": 1}
KINDS = ["train", "keys", "release"]
MESSAGES_IN_A_ROUND = {"clear": 4, "masked": 20, "committee": 40, "homomorphic": 10, "enclave": 10}


def patch(whole, data):
    """Return the bytes after a list of edits: each is a place in two bytes, and the byte to put there."""
    content = bytearray(whole)
    for start in range(0, len(data) - 2, 3):
        place = int.from_bytes(data[start : start + 2], "little") % len(content)
        content[place] = data[start + 2]
    return bytes(content)


def mutate(message, data):
    """Return the message with one field, its round and kind, or one tensor changed as `data` says."""
    how, which, *rest = data
    tensors = dict(message.tensors)
    fields = dict(message.fields)
    if how % 8 == 0 and fields:
        fields[list(fields)[which % len(fields)]] = VALUES[sum(rest) % len(VALUES)]
    elif how % 8 == 1:
        kind = [*KINDS, message.kind][sum(rest) % 4]
        return replace(message, round=message.round + which % 2, kind=kind)
    elif tensors:
        name = list(tensors)[which % len(tensors)]
        array = np.atleast_1d(tensors.pop(name))
        if how % 8 == 2 or not array.size:
            forms = [None, array[:-1], array[None], array.astype(float), array[::-1], array * 0]
            form = forms[sum(rest) % len(forms)]
        else:
            form = bytes_to_array(patch(array.tobytes(), rest)).view(array.dtype).reshape(array.shape)
        if form is not None:
            tensors[name] = form
    return replace(message, fields=fields, tensors=tensors)


def round_target(mode, **privacy):
    """Return a target that changes one message of a round, on its way to a party or from it."""

    def target(data):
        data = data.ljust(8, b"\x01")
        stage = Stage(np.arange(24.0, dtype=np.float32).reshape(4, 6), mode, **privacy)
        chosen = data[0] % MESSAGES_IN_A_ROUND[mode]
        counter = itertools.count()

        def on_request(request):
            return mutate(request, data[2:]) if next(counter) == chosen else request

        def on_replies(_, replies):
            return [mutate(reply, data[2:]) for reply in replies] if next(counter) == chosen else replies

        if data[1] % 2:
            stage.on_replies = on_replies
        else:
            stage.on_request = on_request
        with np.errstate(all="ignore"):
            assert np.isfinite(stage.run().value["w"]).all()

    return target


@cache
def sound_ciphertext():
    """Return some keys, and the tensors of one ciphertext under them."""
    keys = ciphertexts.new_keys()
    return keys, ciphertexts.dump_ciphertexts(ciphertexts.encrypt(keys, np.arange(9, dtype=np.uint32)))


@cache
def sound_committee_state():
    """Return the bytes of a holder's state after one round."""
    stage = Stage(np.eye(3), "committee", "simeon")
    stage.run()
    return stage.stores["holder-1"]["state"].tobytes()


def ciphertext(data):
    """Load a ciphertext whose first bytes, which hold its header, are damaged."""
    keys, tensors = sound_ciphertext()
    content = tensors["ciphertexts"].tobytes()
    damaged = bytes_to_array(patch(content[:200], data) + content[200:])
    ciphertexts.load_ciphertexts(keys, {**tensors, "ciphertexts": damaged}, 1)


def wire(data):
    """Unpack a Flower message whose header and array are damaged."""
    text = patch(b'[["a", "b", 1, "train", {"x": [1.5, null]}]]', data[1:]).decode("latin-1")
    arrays = ArrayRecord(
        {"w": Array("bfloat16", (2,), "numpy.ndarray", patch(Array(np.ones(2, "V2")).data, data[:3]))}
    )
    unpack(RecordDict({"simeon": ConfigRecord({"messages": text}), "0": arrays}))


def evidence(data):
    """Verify evidence whose report or one certificate is damaged."""
    chip = simulated.SimulatedPlatform()
    sound = chip.attest(bytes(64))
    part = ("report", "vcek", "ask")[len(data) % 3]
    chip.verify(replace(sound, **{part: patch(getattr(sound, part), data)}), bytes(64))


TARGETS = {
    "npy": lambda data: read_npy("w", patch(Array(np.ones((2, 3))).data, data)),
    "wire": wire,
    "ciphertext": ciphertext,
    "evidence": evidence,
    "certificates": platform.certificates,
    "committee-state": lambda data: CommitteeState.load(patch(sound_committee_state(), data)),
    "clear": round_target("clear", bits=4),
    "masked": round_target("masked", bits=8),
    "committee": round_target("committee"),
    "homomorphic": round_target("homomorphic"),
    "enclave": round_target("enclave"),
}


def attempt(target, data):
    """Return whether the bytes were accepted."""
    with suppress(simeon.SimeonError):
        TARGETS[target](data)
        return True
    return False


if __name__ == "__main__":
    name = sys.argv.pop(1)
    atheris.Setup(sys.argv, lambda data: attempt(name, data))
    atheris.Fuzz()
