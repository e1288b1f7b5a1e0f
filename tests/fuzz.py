"""Feed any bytes to each parser of what other parties send. Only a SimeonError may come out.

The tests call these with seeded bytes. With atheris installed, this searches by coverage:

    python tests/fuzz.py TARGET -max_total_time=60
"""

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
    from simeon.privacy import homomorphic
    from simeon.privacy.committee.verdict import Verdict
    from simeon.privacy.enclave import platform, simulated
    from simeon.transport.payloads import bytes_to_array

VALUES = None, True, -1, 0, 2**70, 1e-300, 1e300, float("nan"), "", "s0", [], ["s0"] * 4, [[]], {"a": 1}


def patched(whole, data):
    """`data` is a list of edits: a place in two bytes, and the byte to put there."""
    content = bytearray(whole)
    for start in range(0, len(data) - 2, 3):
        content[int.from_bytes(data[start : start + 2], "little") % len(content)] = data[start + 2]
    return bytes(content)


def mutated(message, data):
    how, which, *rest = data
    tensors, fields = dict(message.tensors), dict(message.fields)
    if how % 8 == 0 and fields:
        fields[list(fields)[which % len(fields)]] = VALUES[sum(rest) % len(VALUES)]
    elif how % 8 == 1:
        return replace(
            message,
            round=message.round + which % 2,
            kind=["train", "keys", "release", message.kind][sum(rest) % 4],
        )
    elif tensors:
        array = np.atleast_1d(tensors.pop(name := list(tensors)[which % len(tensors)]))
        raw = array.tobytes()
        forms = [None, array[:-1], array[None], array.astype(float), array[::-1], array * 0]
        form = (
            forms[sum(rest) % 6]
            if how % 8 == 2 or not raw
            else bytes_to_array(patched(raw, rest)).view(array.dtype).reshape(array.shape)
        )
        tensors |= {} if form is None else {name: form}
    return replace(message, fields=fields, tensors=tensors)


def protocol(mode, **privacy):
    """One message of a round is changed, on its way to a party or from it."""

    def target(data):
        data = data.ljust(8, b"\x01")
        stage = Stage(np.arange(24.0, dtype=np.float32).reshape(4, 6), mode, **privacy)
        counts, (chosen, upwards) = [0, 0], data[:2]

        def due(way):
            counts[way] += 1
            return way == upwards % 2 and counts[way] == 1 + chosen % {
                "clear": 4,
                "masked": 20,
                "committee": 40,
            }.get(mode, 10)

        stage.down = lambda message: mutated(message, data[2:]) if due(0) else message
        stage.up = lambda _, answers: [mutated(a, data[2:]) for a in answers] if due(1) else answers
        with np.errstate(all="ignore"):
            assert np.isfinite(stage.run().value["w"]).all()

    return target


@cache
def samples():
    keys = homomorphic._new_keys()
    stage = Stage(np.eye(3), "committee", "simeon")
    stage.run()
    return (
        keys,
        homomorphic._encrypted(keys, np.arange(9, dtype=np.uint32)),
        stage.stores["holder-1"]["state"].tobytes(),
    )


def ciphertext(data):
    keys, sent, _ = samples()
    head = patched(sent["ciphertexts"][:200].tobytes(), data)
    homomorphic.checked(
        keys, {**sent, "ciphertexts": bytes_to_array(head + sent["ciphertexts"][200:].tobytes())}, 1
    )


def wire(data):
    text = patched(b'[["a", "b", 1, "train", {"x": [1.5, null]}]]', data[1:]).decode("latin-1")
    arrays = ArrayRecord(
        {"w": Array("bfloat16", (2,), "numpy.ndarray", patched(Array(np.ones(2, "V2")).data, data[:3]))}
    )
    unpack(RecordDict({"simeon": ConfigRecord({"messages": text}), "0": arrays}))


def evidence(data):
    sound = (chip := simulated.SimulatedPlatform()).attest(bytes(64))
    part = ("report", "vcek", "ask")[len(data) % 3]
    chip.verify(replace(sound, **{part: patched(getattr(sound, part), data)}), bytes(64))


TARGETS = {
    "npy": lambda data: read_npy("w", patched(Array(np.ones((2, 3))).data, data)),
    "wire": wire,
    "ciphertext": ciphertext,
    "evidence": evidence,
    "certificates": platform.certificates,
    "verdict": lambda data: Verdict.load(patched(samples()[2], data)),
    "clear": protocol("clear", bits=4),
    "masked": protocol("masked", bits=8),
    "committee": protocol("committee"),
    "homomorphic": protocol("homomorphic"),
    "enclave": protocol("enclave"),
}


def attempt(target, data):
    """Whether the bytes were accepted."""
    with suppress(simeon.SimeonError):
        TARGETS[target](data)
        return True
    return False


if __name__ == "__main__":
    name = sys.argv.pop(1)
    atheris.Setup(sys.argv, lambda data: attempt(name, data))
    atheris.Fuzz()
