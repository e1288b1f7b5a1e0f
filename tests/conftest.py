import os

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["OMP_WAIT_POLICY"] = "passive"  # tests run side by side, and spinning threads would starve them

import sys
from dataclasses import dataclass

import numpy as np
import pytest

from simeon.cli import main


@pytest.fixture(autouse=True)
def own_user_data(tmp_path_factory, monkeypatch):
    """Real sites keep copies of their ledgers in the user's data folder."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("user-data")))


@pytest.fixture
def random():
    return np.random.default_rng(20)


@dataclass
class Finished:
    code: int
    out: str
    err: str


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Run `simeon ...` in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["simeon", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main()
        return Finished(end.value.code, *capsys.readouterr())

    return run
