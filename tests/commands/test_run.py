"""`simeon demo`, `run` and `report`."""

import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from simeon.experiment.files import read_experiment, shipped
from simeon.federation import recorder
from simeon.federation.record import Record
from simeon.storage import occupied

SMALL = """
rounds = 6
rules = ["simeon", "centered-clipping"]
training.steps = 2
server.optimizer = "yogi"
clients = { count = 8, momentum = 0.5, dropout = 0.1 }
attackers.count = 2
attack = { name = "search", probes = 9 }
"""
NETWORK = """
from torch import nn

def network():
    features = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout()
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(144, 10))
"""


def results(folder):
    names = ("record.jsonl", "model.safetensors")
    found = {
        path.relative_to(folder): path.read_bytes() for path in Path(folder).glob("*/*") if path.name in names
    }
    assert found
    return found


def test_the_demo_shows_the_attack_and_the_defence(command):
    done = command("demo")
    fedavg, ours = (Record.read(Path("runs/demo", rule, "record.jsonl")) for rule in ("mean", "simeon"))
    assert ours.final("accuracy") > 0.9 > 0.5 > fedavg.final("accuracy")
    assert ours.attackers_share() < 0.03
    assert f"{ours.final('accuracy'):.1%}" in done.out
    page = Path("runs/demo/report.html").read_text()
    assert re.findall(r'(?:src|href)="(\w+):', page) == ["data"] * 3
    assert Path("runs/demo/simeon/model.safetensors").exists()


def test_the_demo_is_an_ordinary_file_however_it_is_saved(command):
    text = command("example", "demo").out
    Path("mine.toml").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    for arguments in (("demo",), ("run", "mine.toml"), ("demo", "-o", "other", "--set", "seed=1")):
        assert command(*arguments, "--set", "rounds=3").code == 0
    assert results("runs/mine") == results("runs/demo") != results("other")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("round = 3", "round: unknown key 'round'; did you mean 'rounds'?"),
        ("[training]\nlearning-rate = 0.1", "training.learning-rate: unknown key"),
        ("[attack]\nname = 'noise'\nsigam = 1", "did you mean 'sigma'?"),
        ("attack = 'signflip'", "did you mean 'sign-flip'?"),
        ("[attack]\nsigma = 1", "needs the key 'name'"),
        ("attack = 'echo'", "no attackers.count"),
        ("attackers.count = 2", "no [attack]"),
        ("rounds = '3'", "rounds: it should be a valid integer, not '3'"),
        ("training.learning_rate = nan", "finite"),
        ("data = 'digits'", "data: it should be a table"),
        ("rules = ['crum']", "did you mean 'krum'?"),
        ("rules = [{ name = 'centered-clipping', radius = -1 }]", "radius must be a number above zero"),
        ("rules = [{ name = 'simeon-paper', eps = 1 }]", "did you mean 'epsilon'?"),
        ("rules = 'bulyan'\nattackers.count = 6\nattack = 'echo'", "bulyan with f=6 needs 27 clients"),
        ("clients.count = 2000", "cannot give data to 2,000 clients"),
        ("clients.count = 1000000000", "less than or equal to 100000"),
        ("model.factory = 'nowhere.py:make'", "nowhere.py"),
        ("rounds = 3\nrounds = 4\n", "line 2"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("#" * 2**21, "larger than the limit"),
        ("", "sets nothing"),
        ("data.alpha = 0.1", 'does nothing without partition = "dirichlet"'),
        ("training = { steps = 1, epochs = 1 }", "not both"),
        ("extends = 'bad.toml'", "at most 8 deep"),
        ("extends = 'gauntlet'", "give it to `simeon sweep`"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_experiment_is_refused_with_the_cause(command, text, message):
    Path("bad.toml").write_text(text)
    done = command("run", "bad.toml")
    assert done.code == 1
    assert message in done.err


@pytest.mark.parametrize("cut", [1, 4, 9])
def test_a_run_cut_between_record_and_checkpoint_resumes_to_the_same_bytes(command, monkeypatch, cut):
    Path("net.py").write_text(NETWORK)
    Path("small.toml").write_text(SMALL + "model.factory = 'net.py:network'")
    assert command("run", "small.toml", "-o", "whole").code == 0
    save, calls = recorder.CHECKPOINT.save, iter(range(1, 99))

    def interrupt(*arguments):
        if next(calls) == cut:
            raise KeyboardInterrupt
        save(*arguments)

    monkeypatch.setattr(recorder.CHECKPOINT, "save", interrupt)
    assert command("run", "small.toml", "-o", "broken").code != 0
    with Path("broken/simeon/record.jsonl").open("a") as file:
        file.write('{"number": ')
    assert command("report", "broken").code == 0
    assert command("run", "small.toml", "-o", "broken").code == 0
    assert results("broken") == results("whole")
    assert next(calls) == 12 + 2  # one round was played twice


def test_a_killed_run_resumes_to_the_same_bytes(command):
    Path("small.toml").write_text(SMALL.replace("rounds = 6", "rounds = 50"))
    record = Path("killed/simeon/record.jsonl")
    with subprocess.Popen([sys.executable, "-m", "simeon", "run", "small.toml", "-o", "killed"]) as process:
        while process.poll() is None and not (record.exists() and record.read_text().count("\n") > 5):
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    for folder in ("killed", "whole"):
        assert command("run", "small.toml", "-o", folder).code == 0
    assert results("killed") == results("whole")


def test_a_run_can_grow_but_not_change(command):
    Path("small.toml").write_text(SMALL)
    command("run", "small.toml", "-o", "whole")
    command("run", "small.toml", "--set", "rounds=2", "--set", "rules=['simeon']")
    command("run", "small.toml")
    assert results("runs/small") == results("whole")
    for change, message in (("training.steps=3", "training.steps was 2"), ("rounds=2", "it has 6 rounds")):
        assert message in command("run", "small.toml", "--set", change).err
    with occupied(Path("runs/small")):
        assert "another process" in command("run", "small.toml").err
    assert results("runs/small") == results("whole")


def test_a_label_stays_text(command):
    Path("odd.toml").write_text("rounds = 1\nrules = [{ name = 'mean', label = '../<script>$\\x$[/b]' }]")
    assert "<script>$\\x$[/b]" in command("run", "odd.toml").out
    assert "<script>" not in Path("runs/odd/report.html").read_text()
    assert [path.name for path in Path("runs").iterdir()] == ["odd"]


def test_a_change_drops_the_settings_that_it_makes_meaningless():
    experiment = read_experiment(shipped()["demo"], ["attack.name=noise", "training.epochs=2"])
    assert (experiment.attack, experiment.training.steps) == ({"name": "noise"}, None)


def test_the_report_opens_with_who_was_distrusted(command):
    assert command("demo", "--set", "rounds=4").code == 0
    page = Path("runs/demo/report.html").read_text(encoding="utf-8")
    top = page.partition("Who was distrusted")[2].partition("Who can learn what")[0]
    assert set(re.findall(r"client-(\d+)", top)) == set(map(str, range(14, 20)))
