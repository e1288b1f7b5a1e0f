"""A user's own task in a real federation, with Flower's nodes played in memory."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from federation_folder import (
    edit,
    enrol_and_pin,
    grid,
    homes,
    pin_again,
    stop_after,
    train,
    trust_the_simulated_enclave,
)
from flwr.app import Message as FlowerMessage
from numpy.testing import assert_allclose
from support import assert_same_model

import simeon
from simeon.arrays.files import read_model, write_model
from simeon.deployment.app import App
from simeon.deployment.site import Site
from simeon.federation.record import Record
from simeon.integrations.flower.grid import GRACE_SECONDS
from simeon.integrations.flower.wire import pack, unpack
from simeon.privacy import Budget, Ledger
from simeon.privacy.enclave import simulated
from simeon.transport.messages import COORDINATOR, FAILED, Message

TASK = """
import os, time
import numpy as np
import simeon
from maths.steps import gradient

open(os.environ.get("TASK_HAS_RUN", os.devnull), "w").close()

class Line(simeon.Task):
    def __init__(self, rate=0.3, local=(), fault="", hashes=False):
        self.rate, self.local, self.fault, self.hashes = rate, local, fault, hashes

    def initial(self, seed):
        return {"slope": np.zeros(3), "offset": np.zeros(1)}

    def load(self, source):
        return np.random.default_rng(int(source)).normal(size=(9, 4)) if source.isdigit() else np.load(source)

    def size(self, data):
        return len(data)

    def train(self, model, data, context):
        if self.fault == f"{context.site} {context.round}":
            raise ValueError("patient 17 is 140 years old")
        if self.fault == "slow" and context.round > 1:
            time.sleep(30)
        for _ in range(3):
            for name, step in gradient(model, data).items():
                model[name] -= self.rate * step
        return model

    def evaluate(self, model, data):
        return {"mse": np.mean((data[:, :3] @ model["slope"] + model["offset"] - data[:, 3]) ** 2)}

    def record_hashes(self, data):
        return {"rows": data[:, 0].copy().view(np.uint64)} if self.hashes else {}
"""
STEPS = """
def gradient(model, data):
    errors = data[:, :3] @ model["slope"] + model["offset"] - data[:, 3]
    return {"slope": errors @ data[:, :3] / len(data), "offset": errors.mean(keepdims=True)}
"""
NAMES = ["east", "north", "south", "west"]
SLOPE = np.array([1.0, -2.0, 0.5])
FIRST = {"slope": np.zeros(3), "offset": np.zeros(1)}
LOCAL_NOISE = 'rules = "mean"\nprivacy.dp = { level = "local", epsilon = 4 }\n'


@pytest.fixture
def init(command, random):
    """Write the task, with a package of its own, and four sites' data whose offsets are 0, 1, 2 and 3."""
    Path("line.py").write_text(TASK)
    Path("maths").mkdir()
    Path("maths/__init__.py").touch()
    Path("maths/steps.py").write_text(STEPS)
    Path("maths/unused.py").touch()
    Path("data").mkdir()
    for offset, file in enumerate([*(f"data/{name}.npy" for name in NAMES), "public.npy"]):
        inputs = random.normal(size=(50 + 10 * offset, 3))
        np.save(file, np.column_stack([inputs, inputs @ SLOPE + offset % 4]))

    def run(text="", *options, mode="clear"):
        base = f'task = "line.py:Line"\nsites = "data"\nrounds = 4\nprivacy.mode = "{mode}"\n'
        Path("mine.toml").write_text(base + text)
        return command("init", "fed", "mine.toml", *options)

    return run


@pytest.fixture
def federate(init, command):
    def run(*arguments, **options):
        done = init(*arguments, **options)
        assert done.code == 0, done.err
        enrol_and_pin(command)

    return run


def model(folder="fed/run/*", name="model"):
    (file,) = Path().glob(f"{folder}/{name}.safetensors")
    return dict(read_model(file))


@pytest.mark.parametrize("mode", ["clear", "masked", "committee", "homomorphic", "enclave"])
def test_every_mode_gives_the_simulators_model_in_a_drill(mode, federate, command, monkeypatch):
    rule = "mean" if mode in ("masked", "homomorphic") else "simeon"
    drill = 'attackers.sites = ["north"]\nattack = { name = "sign-flip", scale = 0.5 }\n'
    federate(f'rules = "{rule}"\ntest = "public.npy"\noptions.rate = 0.2\n{drill}', mode=mode)
    trust_the_simulated_enclave()
    monkeypatch.setattr("simeon.deployment.roles.Platform", simulated.SimulatedPlatform)
    record = train()
    assert command("run", "mine.toml", "-o", "simulated").code == 0
    for name, array in model("simulated/*").items():
        assert_allclose(model()[name], array, atol=1e-9 if mode == "clear" else 0.02)
    assert_same_model(model("fed/sites/west"), model())
    expected = Record.read(Path("simulated", rule, "record.jsonl")).final("mse")
    assert record.final("public mse") == pytest.approx(expected, rel=0.02)
    assert ("mse" in record.measures, record.rounds[-1].attackers) == (mode == "clear", ["north"])
    assert command("report", "fed").code == 0


def test_the_app_has_all_the_code_and_no_sites_path_and_pinning_runs_none(federate, command, monkeypatch):
    federate('test = "public.npy"')
    app = App(Path("fed/app"))
    code = [name for name in app.files if name.endswith(".py")]
    assert code == ["line.py", "maths/__init__.py", "maths/steps.py"]
    assert len([path for path in Path("fed/app").rglob("*") if path.is_file()]) == len(app.files)
    assert not any(
        str(Path.cwd()).encode() in content or b".npy" in content for content in app.files.values()
    )
    assert str(Path("data/east.npy").absolute()) in Path("fed/sites/east/site.toml").read_text()
    edit("fed/app/maths/steps.py", "errors.mean", "errors.sum")
    assert App(Path("fed/app")).fingerprint != app.fingerprint
    monkeypatch.setenv("TASK_HAS_RUN", "ran")
    assert (
        "code: line.py, maths/__init__.py, maths/steps.py."
        in command("site", "pin", homes()[0], "fed/app").err
    )
    assert not Path("ran").exists()


def test_a_site_does_not_run_a_module_of_its_host_in_place_of_the_pinned_one(federate, monkeypatch):
    federate()
    edit("maths/steps.py", "errors.mean", "errors.sum")
    monkeypatch.setattr(sys, "path", [str(Path.cwd()), *sys.path])
    with pytest.raises(simeon.SettingError, match=r"in place of the app's maths/steps\.py"):
        Site(homes()[0])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("line.py:Line", "../../../line.py:Line", "task must name a file in the app's own folder"),
        ("rounds = 4", 'rounds = 4\nstart = "weights.npz"', "an app cannot set start"),
        ("rounds = 4", "rounds = 4\nsites = 4", "an app cannot set sites"),
    ],
)
def test_an_app_cannot_name_a_sites_files(old, new, cause, federate, command):
    federate()
    edit("fed/app/experiment.toml", old, new)
    assert cause in command("site", "pin", homes()[0], "fed/app").err


@pytest.mark.parametrize(
    ("text", "mode", "cause"),
    [
        ("privacy.dp.epsilon = 3", "clear", "the ledger saw none of this task's steps"),
        ('privacy.dp = { level = "label", epsilon = 3 }', "clear", "label privacy needs the labels"),
        ('options.fault = "east 1"', "clear", "training failed on the data of 'east': ValueError: patient"),
        ("patience = 2", "committee", "patience needs metrics"),
        ('test = "public.npy"\noptions.local = ["offset"]', "clear", "has none to test"),
        ('start = "start.npz"\noptions.local = ["offset"]', "clear", "would change 'offset', which is local"),
        ('attackers.count = 1\nattack = "label-flip"', "clear", "it is for the built-in classifiers"),
        ('attackers.count = 1\nattack = "alie"', "committee", "needs the honest updates"),
        ('attackers.count = 1\nattack = "sing-flip"', "clear", "did you mean 'sign-flip'"),
    ],
)
def test_init_refuses_a_task_that_cannot_work_and_leaves_nothing(text, mode, cause, init):
    write_model(Path("start.npz"), {"slope": SLOPE, "offset": np.ones(1)})
    assert cause in init(text, mode=mode).err
    assert [path.name for path in Path().iterdir() if path.is_dir() and path.name[0] in "ft"] == []


def test_init_opens_only_the_data_that_it_needs(init, command):
    for name in NAMES[1:]:
        Path(f"data/{name}.npy").write_text("not here")
    assert init().code == 0
    shutil.rmtree("fed")
    shutil.rmtree("data")
    assert "name each with --site" in init("", "--set", 'sites=["/no/a.npy", "/no/b.npy", "/no/c.npy"]').err
    assert init("", *(f"--site={name}" for name in "abc")).code == 0
    enrol_and_pin(command)
    assert "set data to the path" in command("site", "run", homes()[0]).err
    np.save(homes()[0] / "own.npy", np.ones((7, 4)))
    for home, source in zip(homes(), ["own.npy", "1", "2"], strict=True):
        edit(home / "site.toml", 'data = ""', f'data = "{source}"')
    assert list(train().rounds[-1].sites) == ["a", "b", "c"]


def test_a_run_starts_from_the_operators_weights_and_stops_early_at_the_best_model(federate):
    write_model(Path("start.npz"), {"slope": SLOPE, "offset": np.zeros(1)})
    federate('start = "start.npz"\ntest = "public.npy"\npatience = 2\noptions.rate = 0.01', mode="committee")
    Path("start.npz").unlink()
    record = train()
    assert (len(record.rounds), record.best.number) == (
        3,
        1,
    )  # the public data's offset is 0, the sites' more
    assert_allclose(model(name="best")["slope"], SLOPE, atol=0.02)
    assert 0 < model(name="best")["offset"] < model()["offset"] / 2


def test_each_site_keeps_its_local_tensors_in_its_last_and_best_models(federate):
    federate('options.local = ["offset"]')
    train()
    assert list(model()) == ["slope"]
    for offset, home in enumerate(homes()):
        for name in ("model", "best"):
            assert_allclose(model(home, name)["offset"], offset, atol=0.15)
            assert_allclose(model(home, name)["slope"], model(name=name)["slope"])


@pytest.mark.parametrize(
    ("file", "old", "new", "is_kept"),
    [
        ("experiment.toml", "rounds = 4", "rounds = 5", True),
        ("experiment.toml", "[privacy]", "[privacy]\nshare_metrics = true", False),
        ("experiment.toml", "[options]", "[options]\nrate = 0.31", False),
        ("maths/steps.py", "def ", "# other code\ndef ", False),
    ],
)
def test_a_hidden_sites_local_tensors_outlast_more_rounds_but_no_other_code_or_privacy(
    file, old, new, is_kept, federate
):
    federate('rules = "mean"\noptions.local = ["offset"]', mode="masked")
    train()
    edit(Path("fed/app", file), old, new)
    pin_again()
    Site(homes()[3])._party(Message(COORDINATOR, "west", 1, "keep-last", tensors={"slope": SLOPE}))
    assert_allclose(model("fed/sites/west")["offset"], 3 if is_kept else 0, atol=0.2)


def test_the_operator_bans_a_site_with_no_new_pinning(federate):
    federate()
    with pytest.raises(KeyboardInterrupt):
        train(on_round=stop_after(1))
    edit("fed/operator/operator.toml", "banned = []", 'banned = ["wets"]')
    with pytest.raises(simeon.SettingError, match="did you mean 'west'"):
        train()
    edit("fed/operator/operator.toml", '"wets"', '"west", "east"')
    with pytest.raises(simeon.SimeonError, match="needs 3 sites: 4 enrolled, 2 banned, 2 online"):
        train()
    edit("fed/operator/operator.toml", ', "east"', "")
    first, *later = train().rounds
    assert (first.rejected, list(first.sites)) == ({}, NAMES)
    assert [(entry.rejected, list(entry.sites)) for entry in later] == [
        ({"west": "it is banned"}, NAMES[:3])
    ] * 3
    assert not Path("fed/sites/west/model.safetensors").exists()


def test_an_apps_ban_reaches_a_hidden_sum(federate):
    federate('rules = "mean"\nclients.banned = ["west"]', mode="masked")
    assert [entry.rejected for entry in train().rounds] == [{"west": "it is banned"}] * 4
    assert_allclose(model()["offset"], 1, atol=0.15)


@pytest.mark.parametrize("mode", ["clear", "masked"])
def test_a_task_that_raises_costs_its_site_a_round_and_its_words_stay_there(mode, federate, caplog):
    federate('rules = "mean"\noptions.fault = "west 2"', mode=mode)
    rejected = [list(entry.rejected) for entry in train().rounds]
    assert rejected == [[], ["west"] if mode == "clear" else [], [], []]
    assert 'raise ValueError("patient 17' in caplog.text
    assert "patient" not in Path("fed/run/mean/record.jsonl").read_text()


def ask_within(seconds, site, message):
    envelope = FlowerMessage(pack([message], site.app.fingerprint), 5, "query", ttl=seconds + GRACE_SECONDS)
    (reply,) = unpack(site.respond_in_time(envelope).content)
    return reply


def test_a_short_deadline_cannot_make_a_site_send_zeros_but_the_apps_timeout_does(federate):
    """Else the coordinator could leave one site as the only one in a sum whose update is not zero."""
    federate(LOCAL_NOISE + 'timeout = 0.3\noptions.fault = "slow"')
    grid()  # which tells Flower whose messages these are
    site = Site(homes()[0])
    start = time.monotonic()
    reply = ask_within(0.2, site, Message(COORDINATOR, "east", 2, "train", tensors=FIRST))
    assert (reply.kind, reply.fields) == (
        FAILED,
        {"reason": "it refused: it could not train before the deadline"},
    )
    assert ask_within(60, site, Message(COORDINATOR, "east", 3, "train", tensors=FIRST)).kind == "train"
    assert time.monotonic() - start < 20
    for seconds in (1e300, float("nan")):  # on which a timer would fail, as if the task had
        assert 0 < site._role.set_deadline(seconds) <= 0.3


@pytest.mark.parametrize(
    ("level", "mode"), [("local", "committee"), ("central", "clear"), ("distributed", "masked")]
)
def test_client_level_noise_is_charged_to_each_site(level, mode, federate):
    federate(f'rules = "mean"\nprivacy.dp = {{ level = "{level}", epsilon = 4 }}', mode=mode)
    assert not any(entry.skipped or entry.rejected or entry.metrics for entry in train().rounds)
    assert 3.9 < Ledger(Budget(level=level, epsilon=4), homes()[0] / "ledger.json").spent <= 4


REGRESSION = """
import numpy as np, simeon, torch

def load(source):
    table = torch.tensor(np.load(source)).float()
    return torch.utils.data.TensorDataset(table[:, :3], table[:, 3:])

task = simeon.TorchTask(
    lambda: torch.nn.Linear(3, 1),
    torch.nn.functional.mse_loss,
    lambda parameters: torch.optim.Adam(parameters, lr=0.1),
    steps=8,
    local=["bias"],
    load=load,
)
"""


def test_a_torch_task_takes_private_steps_under_the_committee_and_keeps_a_local_tensor(federate):
    Path("regression.py").write_text(REGRESSION)
    federate("privacy.dp.epsilon = 20", "--set", "task=regression.py:task", mode="committee")
    assert not any(entry.skipped or entry.rejected for entry in train().rounds)
    assert_allclose(model()["weight"][0], SLOPE, atol=0.4)
    assert model(homes()[-1])["bias"] > model(homes()[0])["bias"] + 1
    assert 19.5 < Ledger(Budget(epsilon=20), homes()[0] / "ledger.json").spent <= 20


def is_spent(home):
    reply = ask_within(60, Site(home), Message(COORDINATOR, home.name, 1, "train", tensors=FIRST))
    return "is spent" in reply.fields.get("reason", "")


@pytest.mark.parametrize("hashes", ["true", "false"])
def test_the_ledger_follows_a_tasks_data(hashes, federate, command):
    federate(f"{LOCAL_NOISE}options.hashes = {hashes}")
    edit("fed/sites/south/site.toml", str(Path("data/south.npy").absolute()), "12")
    train()
    shutil.rmtree("fed")
    Path("elsewhere").mkdir()
    shutil.copy("data/east.npy", "elsewhere/copied.npy")
    np.save("elsewhere/rows.npy", np.load("data/north.npy")[:40])
    sites = 'sites=["elsewhere/copied.npy", "elsewhere/rows.npy", "12", "13", "public.npy"]'
    federate(f"{LOCAL_NOISE}options.hashes = {hashes}", "--set", sites)
    spent = [home.name for home in homes() if is_spent(home)]
    assert spent == (["12", "copied", "rows"] if hashes == "true" else ["12", "copied"])


WITHOUT_LAB = """
import sys
from pathlib import Path
from simeon.deployment.scaffold import initialise
from simeon.deployment.site import Site
import federation_folder

Site(Path("fed/sites/holder-1"))
assert not Path("ran").exists()
initialise(Path("other"), Path("mine.toml"), [], [], "127.0.0.1:9092", "127.0.0.1")
assert Path("ran").exists()
record = federation_folder.train()
assert not {"simeon.simulation", "simeon.attacks"} & sys.modules.keys()
from simeon.cli import federation, results
results.summarise(Path("fed/run"), [record])
assert not {"torch", "sklearn"} & sys.modules.keys()
"""


def test_a_holder_loads_no_task_and_a_numpy_task_needs_no_torch_and_no_simulator(federate):
    federate(LOCAL_NOISE, "--set", "rounds=1", mode="committee")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TASK_HAS_RUN": "ran"}
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_LAB], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_a_site_loads_its_task_anew_once_it_was_interrupted(federate, monkeypatch):
    federate("options.fault = 'slow'\ntimeout = 0.05")
    site = Site(Path("fed/sites/east"))
    monkeypatch.setenv("TASK_HAS_RUN", "loaded")
    site._recover()
    assert not Path("loaded").exists()
    with pytest.raises(simeon.SimeonError, match="its task failed"):
        site._party(Message(COORDINATOR, "east", 2, "train", {}, FIRST))
    site._recover()
    assert Path("loaded").exists()


def test_a_party_with_other_frozen_weights_does_not_start(init, command, monkeypatch):
    with Path("line.py").open("a") as file:
        file.write("""
    def frozen(self):
        seed = os.environ["BACKBONE"]
        return {"backbone": np.random.default_rng(int(seed) if seed else None).normal(size=100)}
""")
    monkeypatch.setenv("BACKBONE", "")
    assert "'backbone' is not the one" in " ".join(init().err.split())
    monkeypatch.setenv("BACKBONE", "1")
    assert init().code == 0
    enrol_and_pin(command)
    Site(Path("fed/sites/east"))
    monkeypatch.setenv("BACKBONE", "2")
    with pytest.raises(simeon.SettingError, match="'backbone' is not the one"):
        Site(Path("fed/sites/east"))


def test_a_reply_that_was_stored_under_one_app_is_not_sent_under_the_next(federate):
    federate(LOCAL_NOISE)
    request = Message(COORDINATOR, "east", 1, "train", {}, FIRST)

    def reply():
        (answer,) = Site(Path("fed/sites/east"))._party(request)
        return answer.tensors["slope"].tolist()

    first = reply()
    assert reply() == first
    edit("fed/app/experiment.toml", "epsilon = 4", "epsilon = 0.5")
    pin_again()
    assert reply() != first
