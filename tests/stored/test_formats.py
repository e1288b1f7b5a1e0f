"""Earlier versions migrate, later ones are refused, and damage is found."""

import json
from pathlib import Path

import numpy as np
import pytest

from simeon.aggregation.aggregator import STATE as AGGREGATOR_STATE
from simeon.aggregation.aggregator import Aggregator
from simeon.errors import FileError
from simeon.federation.recorder import CHECKPOINT
from simeon.storage import Format, from_unchecked, write_arrays
from simeon.transport.durable import STATE as PARTY_STATE

STORED = Path(__file__).parent
KINDS = {
    "aggregator.state": AGGREGATOR_STATE,
    "run/simeon/checkpoint.safetensors": CHECKPOINT,
    "site/holder/index.safetensors": PARTY_STATE,
}
DAMAGE = {
    "zeroed": lambda content: content[: len(content) // 2].ljust(len(content), b"\x00"),
    "erased": lambda content: content[: len(content) // 2].ljust(len(content), b"\xff"),
    "cut short": lambda content: content[:-1],
    "emptied": lambda content: b"",
}


def resave(name, folder):
    """Write a stored sample again at the present version, and return its path."""
    path = folder / "resaved"
    KINDS[name].save(path, *KINDS[name].load(STORED / "v1" / name))
    return path


def test_a_table_passes_through_each_later_migration():
    migrations = {
        1: lambda table: {"days": table["weeks"] * 7},
        2: lambda table: {"hours": table["days"] * 24},
    }
    stay = Format("stay", 3, migrations)
    for stored in ({"version": 1, "weeks": 2}, {"version": 2, "days": 14}, {"version": 3, "hours": 336}):
        assert stay.upgrade({"format": "stay"} | stored, "file") == stay.stamp({"hours": 336})
    with pytest.raises(FileError, match=r"stay file is damaged.*weeks"):
        stay.upgrade({"format": "stay", "version": 1}, "file")
    with pytest.raises(FileError, match=r"version 4 stay.*upgrade Simeon"):
        stay.upgrade({"format": "stay", "version": 4}, "file")


def test_arrays_are_checked_and_then_migrated(tmp_path):
    def to_hours(contents):
        header, arrays = contents
        return header, {"hours": arrays["days"] * 24}

    migrations = {1: from_unchecked(), 2: to_hours}
    Format("stay", 2, migrations).save(tmp_path / "file", {"ward": 3}, {"days": np.array([1, 2])})
    header, arrays = Format("stay", 3, migrations).load(tmp_path / "file")
    assert header == {"format": "stay", "version": 3, "ward": 3}
    assert {name: array.tolist() for name, array in arrays.items()} == {"hours": [24, 48]}


def test_the_checksum_accepts_any_array(tmp_path):
    grid = np.arange(6.0).reshape(2, 3)
    arrays = {"transposed": grid.T, "swapped": grid.astype(">f4"), "empty": grid[:0], "one": np.array(np.nan)}
    CHECKPOINT.save(tmp_path / "file", {"by number": {2: (1, 2), 10: float("inf")}}, arrays)
    np.testing.assert_equal(CHECKPOINT.load(tmp_path / "file")[1], arrays)


def test_honest_zeros_in_a_version_1_file_are_no_damage(tmp_path):
    arrays = {"model/0.weight": np.ones((9, 9)), "model/1.weight": np.zeros(9), "server/first": np.zeros(9)}
    write_arrays(tmp_path / "file", arrays, {"simeon": '{"format": "checkpoint", "version": 1}'})
    np.testing.assert_equal(CHECKPOINT.load(tmp_path / "file")[1], arrays)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", KINDS)
def test_a_damaged_file_is_refused_with_or_without_a_checksum(name, damage, tmp_path):
    for whole in (STORED / "v1" / name, resave(name, tmp_path)):
        (tmp_path / "file").write_bytes(DAMAGE[damage](whole.read_bytes()))
        with pytest.raises(FileError, match="damaged"):
            KINDS[name].load(tmp_path / "file")


@pytest.mark.parametrize("name", KINDS)
def test_a_flipped_bit_or_another_version_is_refused(name, tmp_path, random):
    path = resave(name, tmp_path)
    whole = path.read_bytes()
    stamp = b'version\\": %d' % KINDS[name].version
    altered = [whole.replace(stamp, stamp[:-1] + digit) for digit in (b"0", b"1", b"9")]
    for place in random.integers(len(whole), size=300):
        content = bytearray(whole)
        content[place] ^= 1 << int(random.integers(8))
        altered.append(content)
    for content in altered:
        path.write_bytes(content)
        with pytest.raises(FileError):
            KINDS[name].load(path)


def test_a_zeroed_version_1_state_of_centered_clipping_is_refused(tmp_path, random):
    aggregator = Aggregator("centered-clipping")
    aggregator.aggregate(random.normal(size=(5, 500)))
    header, arrays = aggregator.snapshot()
    stamped = AGGREGATOR_STATE.stamp(header) | {"version": 1}
    path = tmp_path / "state"
    write_arrays(path, arrays, {"simeon": json.dumps(stamped)})
    assert Aggregator.load(path).snapshot()[0] == header
    path.write_bytes(DAMAGE["zeroed"](path.read_bytes()))
    with pytest.raises(FileError, match="has been overwritten"):
        Aggregator.load(path)
