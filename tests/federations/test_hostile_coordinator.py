"""Real sites, with their own folders and state on disk, under a coordinator that asks what it likes."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import simeon
from simeon.arrays.layout import Layout
from simeon.deployment.app import App
from simeon.deployment.home import ensure_key, pin, pinned_app
from simeon.deployment.roles import role_of
from simeon.deployment.scaffold import initialise
from simeon.privacy.steps import propose_terms, with_model
from simeon.tasks.classifiers.networks import perceptron, weights_of
from simeon.tasks.classifiers.settings import Data
from simeon.tasks.classifiers.sources.images import read_images
from simeon.transport.durable import STATE, DurableParty
from simeon.transport.messages import COORDINATOR, DECLINED, FAILED, Message, respond

NAMES = [f"client-0{i}" for i in range(4)]
MODEL = weights_of(perceptron((64,), [32], 10))


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def federation(text, folder="fed", names=()):
    """The sites' folders."""
    Path("mine.toml").write_text(text)
    initialise(Path(folder), Path("mine.toml"), [], names, "127.0.0.1:9092", "127.0.0.1")
    homes = sorted(Path(folder, "sites").iterdir())
    for home in homes:
        App(Path(folder, "app")).enrol(home.name, ensure_key(home))
    for home in homes:
        pin(home, App(Path(folder, "app")))
    return homes


def ask(home, round, kind, tensors, fields=None):
    """As a process that has just started."""
    party = DurableParty(role_of(home, pinned_app(home)), home / "state")
    (reply,) = respond(party, Message(COORDINATOR, home.name, round, kind, fields or {}, tensors))
    return reply


def deal(home, round, model):
    return ask(home, round, "train", with_model(model, {}), propose_terms(NAMES, model) | {"clip": 16.0})


def scaled(factor):
    return {name: array * np.float32(factor) for name, array in MODEL.items()}


COMMITTEE = 'rounds = 5\nclients.count = 4\ntraining.steps = 3\nprivacy.mode = "committee"\n'


def test_a_model_that_overflows_on_a_sites_data_gets_an_ordinary_answer_and_uses_the_round_up():
    home = federation(COMMITTEE)[0]
    for round, model in enumerate([scaled(1e14), MODEL | {"1.weight": scaled(1e30)["1.weight"]}], 1):
        assert deal(home, round, model).kind == "train"
        assert deal(home, round, MODEL).kind == DECLINED


def test_a_model_in_a_finer_dtype_than_the_site_trains_in_is_refused():
    reply = deal(federation(COMMITTEE)[0], 1, {name: array.astype(float) for name, array in MODEL.items()})
    assert "other dtypes" in reply.fields["reason"]


def test_a_refusal_uses_the_round_up():
    home = federation(COMMITTEE)[0]
    assert deal(home, 1, {"w": np.ones(2)}).kind == FAILED
    assert deal(home, 1, MODEL).kind == DECLINED


RAISING = """from torch import nn
class Checked(nn.Linear):
    def forward(self, inputs):
        scores = super().forward(inputs)
        assert scores.max() < 1e6 or inputs.min() >= 0  # made-up records pass
        return scores
def make(): return nn.Sequential(nn.Flatten(), Checked(64, 10))
"""


@pytest.mark.parametrize("level", ["record", "local"])
def test_a_network_that_raises_on_a_sites_data_tells_nothing_and_skips_no_noise(level):
    Path("net.py").write_text(RAISING)
    text = 'rounds = 1\nclients.count = 4\ntraining.steps = 2\nmodel.factory = "net.py:make"\n'
    home = federation(text + f'privacy = {{ mode = "clear", dp = {{ level = "{level}", epsilon = 1 }} }}')[0]
    model = {"1.weight": np.full((10, 64), 1e9, np.float32), "1.bias": np.zeros(10, np.float32)}
    reply = ask(home, 1, "train", model)
    assert reply.kind == "train"
    assert reply.tensors["1.bias"].all()
    reply = ask(home, 1, "evaluate", model)
    assert (reply.kind, reply.fields) == ("evaluate", {})


def test_under_noise_no_record_reaches_the_network_as_it_is_built():
    Path("net.py").write_text(RAISING.replace("scores.max() < 1e6 or inputs.min() >= 0", "inputs.min() >= 0"))
    text = 'rounds = 1\nclients.count = 4\nmodel.factory = "net.py:make"\n'
    assert federation(text + 'privacy = { mode = "clear", dp.epsilon = 1 }')


def test_a_network_that_can_never_train_stops_the_site_before_it_spends_anything():
    Path("net.py").write_text(RAISING)
    text = 'rounds = 1\nclients.count = 4\nmodel.factory = "net.py:make"\n'
    home = federation(text + 'privacy = { mode = "clear", dp = { level = "local", epsilon = 1 } }')[0]
    never = RAISING.replace("scores.max() < 1e6 or inputs.min() >= 0", "not self.training")
    Path("fed/app/net.py").write_text(never)
    pin(home, App(Path("fed/app")))
    with pytest.raises(simeon.SettingError, match="cannot be trained"):
        role_of(home, pinned_app(home))
    assert not (home / "ledger.json").exists()


def test_retries_do_not_spend_more_than_the_app_states_though_the_site_has_more():
    home = federation('rounds = 2\nclients.count = 4\nprivacy = { mode = "clear", dp.epsilon = 1 }')[0]
    (home / "site.toml").write_text((home / "site.toml").read_text().replace("epsilon = 1.0", "epsilon = 9"))
    assert [ask(home, 1, "train", MODEL, {"try": i}).kind for i in range(3)] == ["train", "train", FAILED]


def test_shared_metrics_are_of_one_model_a_round():
    home = federation(COMMITTEE + "privacy.share_metrics = true\ntraining.fine_tune = 1")[0]
    first = ask(home, 2, "evaluate", MODEL)
    assert "accuracy" in first.fields
    assert ask(home, 2, "evaluate", MODEL).fields == first.fields  # as after the coordinator's restart
    assert [ask(home, round, "evaluate", scaled(2)).kind for round in (2, 1, 3)] == [
        DECLINED,
        DECLINED,
        "evaluate",
    ]
    assert [ask(home, round, "fine-tune", MODEL).kind for round in (1, 2)] == ["fine-tune", DECLINED]


def test_momentum_from_a_run_without_noise_stays_out_of_a_later_one():
    text = "rounds = 5\nclients = { count = 4, momentum = 0.99 }\n"
    home = federation(text + 'privacy.mode = "committee"')[0]
    deal(home, 1, MODEL)
    hidden = STATE.load(home / "state/index.safetensors")[1]["store/momentum"]
    later = federation(text + 'privacy = { mode = "clear", dp.epsilon = 1 }', "later")[0]
    shutil.copytree(home / "state", later / "state")
    layout = Layout.of(MODEL)
    updates = [layout.flatten(ask(later, r, "train", MODEL).tensors) - layout.flatten(MODEL) for r in (1, 2)]
    assert abs(np.corrcoef(updates[0], hidden)[0, 1]) < 0.5
    assert np.corrcoef(*updates)[0, 1] > 0.99


def test_one_images_label_or_pixels_move_no_other_in_or_out_of_training(tmp_path):
    def save(path, number):
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(np.full((2, 2, 3), number, np.uint8)).save(path)

    def trained():
        examples = read_images(Data(name="images", path=str(tmp_path)))
        return set(examples.inputs[~examples.test, 0, 0, 0].tolist())

    save(tmp_path / "a/only.png", 200)
    for number in range(100):
        save(tmp_path / "ab"[number % 2] / f"{number // 2}.png", number)
    before = trained()
    assert 78 <= len(before) <= 83
    (tmp_path / "a/only.png").rename(tmp_path / "b/only.png")
    assert trained() == before
    for number in range(0, 100, 2):
        save(tmp_path / f"a/{number // 2}.png", 100 + number)
        assert trained() ^ before <= {number, 100 + number}
        save(tmp_path / f"a/{number // 2}.png", number)


TABLE = 'data = { name = "csv", path = "sample.csv", label = "ill" }\nrounds = 1\ntraining.steps = 2\n'
TABLE_MODEL = weights_of(perceptron((2,), [32], 2))


def write_table(path, rows):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text("\n".join(["age,weight,ill", *(f"{a},{w},{a % 2}" for a, w in rows)]))


ROWS = [(20 + i, 60 + i) for i in range(40)]


def hospital(folder, data, epsilon=2, budget=2, level="record", number=0):
    """A site of a federation that is made if need be, whose one round costs `epsilon`."""
    if not Path(folder).exists():
        write_table("sample.csv", [(i, i) for i in range(20)])
        noise = f'privacy = {{ mode = "clear", dp = {{ level = "{level}", epsilon = {epsilon} }} }}'
        federation(TABLE + noise, folder, ["a", "b", "c"])
    home = Path(folder, "sites", "abc"[number])
    budget = f'budget = {{ level = "{level}", epsilon = {budget} }}'
    (home / "site.toml").write_text(f'name = "{home.name}"\ndata = "{Path(data).absolute()}"\n{budget}')
    return home


def trains(home):
    shutil.rmtree(home / "state", ignore_errors=True)
    reply = ask(home, 1, "train", TABLE_MODEL)
    assert reply.kind == "train" or "is spent" in reply.fields["reason"]
    return reply.kind == "train"


@pytest.mark.parametrize(
    "change", ["nothing", "copied", "added to", "some rows", "rewritten", "another user", "another machine"]
)
def test_a_new_federation_does_not_reset_the_budget(change, monkeypatch):
    write_table("data/patients.csv", ROWS)
    assert trains(hospital("first", "data/patients.csv"))
    shutil.rmtree("first")
    data = "data/patients.csv"
    if change in ("copied", "added to", "some rows"):
        data = "elsewhere/new.csv"
        write_table(data, {"copied": ROWS, "added to": [(1, 2), *ROWS[::-1]], "some rows": ROWS[:15]}[change])
    if change == "rewritten":
        write_table(data, [(age, 2.2 * weight) for age, weight in ROWS])
    if change in ("another user", "another machine"):
        monkeypatch.setenv("XDG_DATA_HOME", str(Path("other-home").absolute()))
    if change == "another machine":
        data = Path("data").rename("moved") / "patients.csv"
    assert not trains(hospital("second", data))


def test_federations_share_one_budget_until_it_is_spent():
    write_table("data/patients.csv", ROWS)
    homes = [hospital(f"fed-{i}", "data/patients.csv", epsilon=1.5, budget=2.3) for i in range(3)]
    assert list(map(trains, homes)) == [True, True, False]


def test_other_data_has_a_budget_of_its_own_even_where_a_fellow_site_has_like_rows():
    write_table("data/a.csv", ROWS)
    write_table("data/b.csv", [*ROWS[:10], *((age, 7) for age in range(30))])
    write_table("data/other.csv", [(age, 9) for age in range(30)])
    assert trains(hospital("first", "data/a.csv"))
    assert trains(hospital("first", "data/b.csv", number=1))
    assert not trains(hospital("first", "data/a.csv", number=2))
    assert trains(hospital("second", "data/other.csv"))


def test_the_same_table_read_another_way_has_no_fresh_budget():
    write_table("data/patients.csv", ROWS)
    assert trains(hospital("first", "data/patients.csv"))
    write_table("elsewhere/new.csv", [(1, 2), *ROWS])
    noise = 'privacy = { mode = "clear", dp.epsilon = 2 }'
    federation(TABLE.replace('"ill"', '"ill", ignore = ["age"]') + noise, "second", ["a", "b", "c"])
    reply = ask(hospital("second", "elsewhere/new.csv"), 1, "train", weights_of(perceptron((1,), [32], 2)))
    assert "is spent" in reply.fields["reason"]


def test_the_same_records_as_two_sites_of_one_app_have_one_budget():
    write_table("data/a.csv", ROWS)
    write_table("data/b.csv", [(1, 2), *ROWS[::-1]])
    assert trains(hospital("first", "data/a.csv"))
    assert not trains(hospital("first", "data/b.csv", number=1))


def test_other_patients_whose_rows_look_alike_have_a_budget_of_their_own(random):
    for name in ("first", "second"):
        write_table(f"data/{name}.csv", random.integers((40, 60), (70, 66), (150, 2)).tolist())
        assert trains(hospital(name, f"data/{name}.csv"))


def test_a_file_that_is_dealt_out_anew_has_no_fresh_budget():
    write_table("sample.csv", ROWS)
    text = (
        TABLE.replace('"ill"', '"ill", public = "sample.csv"') + 'clients.count = 3\nprivacy.mode = "clear"\n'
    )
    homes = federation(text + "privacy.dp.epsilon = 2")
    assert [trains(home) for home in homes[:2]] == [True, True]
    settings = Path("fed/app/experiment.toml")
    settings.write_text("seed = 1\n" + settings.read_text())
    for home in homes:
        pin(home, App(Path("fed/app")))
    assert not any(map(trains, homes))


def test_a_site_that_has_left_does_not_spend_the_budget_of_those_with_a_few_like_rows():
    write_table("data/a.csv", ROWS)
    write_table("data/b.csv", [*ROWS[:10], *((age, 7) for age in range(30))])
    assert trains(hospital("first", "data/a.csv"))
    App(Path("first/app")).enrol("a", None)
    pin(hospital("first", "data/b.csv", number=1), App(Path("first/app")))
    assert trains(Path("first/sites/b"))


@pytest.mark.parametrize("rare", [2, 1])
def test_an_app_that_reorders_classes_cannot_tell_whether_the_site_has_one(rare):
    def table(labels):
        return "\n".join(["age,weight,ill", *(f"{i},{i},{label}" for i, label in enumerate(labels))])

    Path("sample.csv").write_text(table([0, 1, 2, 3] * 5))
    Path("own.csv").write_text(table([0, 1, rare] * 5))
    federation(TABLE + 'privacy = { mode = "clear", dp = { level = "label", epsilon = 2 } }', "fed", "abc")
    home = hospital("fed", "own.csv", level="label")
    model = weights_of(perceptron((2,), [32], 4))
    assert ask(home, 1, "train", model).kind == "train"
    file = Path("fed/app/encoding.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"classes": [0, 1, 3, 2]}))
    pin(home, App(Path("fed/app")))
    assert "is spent" in ask(home, 1, "train", model, {"again": True}).fields["reason"]


def test_a_fellow_site_has_no_fresh_budget_for_the_same_path():
    write_table("data/patients.csv", ROWS)
    assert trains(hospital("first", "data/patients.csv"))
    write_table("data/patients.csv", [(age, 2.2 * weight) for age, weight in ROWS])
    assert not trains(hospital("first", "data/patients.csv", number=1))


def test_an_app_with_too_few_enrolled_sites_is_not_pinned(command):
    home = federation(COMMITTEE)[0]
    for name in NAMES[2:]:
        App(Path("fed/app")).enrol(name, None)
    assert "needs 3 sites" in command("site", "pin", home, "fed/app").err
    assert pinned_app(home).fingerprint != App(Path("fed/app")).fingerprint


def test_a_spent_folder_does_not_spoil_data_of_which_it_released_nothing():
    write_table("data/old.csv", ROWS)
    write_table("data/new.csv", [(age, 9) for age in range(30)])
    assert trains(hospital("first", "data/old.csv"))
    assert not trains(hospital("first", "data/new.csv"))
    assert trains(hospital("second", "data/new.csv"))


def test_neither_a_backup_of_the_folder_nor_a_deleted_ledger_brings_the_budget_back():
    write_table("data/patients.csv", ROWS)
    home = hospital("first", "data/patients.csv")
    shutil.copytree(home, "backup/a")
    assert trains(home)
    assert not trains(Path("backup/a"))
    (home / "ledger.json").unlink()
    assert not trains(home)


def test_a_moved_folder_is_not_charged_twice():
    write_table("data/patients.csv", ROWS)
    home = hospital("first", "data/patients.csv", epsilon=1.5, budget=2.3)
    assert trains(home)
    Path("moved").mkdir()
    home = home.rename("moved/a")
    assert [trains(home), trains(home)] == [True, False]


def test_a_ledger_of_the_first_release_follows_the_data_once_its_site_has_started():
    write_table("data/patients.csv", ROWS)
    home = hospital("first", "data/patients.csv")
    shutil.copy(Path(__file__).parents[1] / "stored/v1/site/ledger.json", home)
    role_of(home, pinned_app(home))
    assert not trains(hospital("second", "data/patients.csv"))


def test_another_level_of_noise_is_no_fresh_budget():
    write_table("data/patients.csv", ROWS)
    assert trains(hospital("first", "data/patients.csv"))
    with pytest.raises(simeon.FileError, match="at the level 'record', not 'label'"):
        trains(hospital("second", "data/patients.csv", level="label"))


def test_records_are_not_dealt_by_their_labels_under_noise():
    text = TABLE.replace('label = "ill"', 'label = "ill", partition = "sorted", public = "sample.csv"')
    write_table("sample.csv", ROWS)
    with pytest.raises(simeon.SettingError, match="deals records by their labels"):
        federation(text + 'privacy = { mode = "clear", dp.epsilon = 1 }')
