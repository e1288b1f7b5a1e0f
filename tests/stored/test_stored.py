"""Files that a release wrote must open in every later one. Never regenerate a version's folder."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import simeon
from simeon.federation.record import Record

VERSIONS = pytest.mark.parametrize(
    "stored", sorted(Path(__file__).parent.glob("v*")), ids=lambda path: path.name
)


@VERSIONS
def test_aggregator_state(stored, random):
    aggregator = simeon.Aggregator.load(stored / "aggregator.state")
    result = aggregator.aggregate(
        {client: 1 + random.normal(size=50) / 2 for client in [*"abcdef", "liar", 7]}
    )
    assert result.rejected == {7: "it is banned"}
    assert list(result.reasons) == ["liar"]
    np.testing.assert_allclose(result.weights["a"], 2 * result.weights["b"], rtol=0.2)


@VERSIONS
def test_a_run_goes_on(stored, command):
    shutil.copytree(stored / "run", "run")
    assert command("run", stored / "run.toml", "-o", "run", "--set", "rounds=3").code == 0
    before, after = (Record.read(folder / "run/simeon/record.jsonl").rounds for folder in (stored, Path()))
    assert (after[:2], len(after)) == (before, 3)


@VERSIONS
def test_a_sweep_is_reported(stored, command):
    shutil.copytree(stored / "sweep", "sweep")
    assert command("report", "sweep").code == 0
    for cell in Path("sweep").glob("cells/*/*.json"):
        accuracy = json.loads(cell.read_text())["content"]["accuracy"][-1]
        assert f"{round(accuracy, 4)}," in Path("sweep/results.csv").read_text(encoding="utf-8")
