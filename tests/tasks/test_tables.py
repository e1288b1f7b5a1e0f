"""CSV files as people save them."""

import json
from pathlib import Path

import numpy as np
import pytest

import simeon
from simeon.federation.record import Record
from simeon.tasks.classifiers.labels import check_classes
from simeon.tasks.classifiers.settings import Data
from simeon.tasks.classifiers.sources.examples import Examples
from simeon.tasks.classifiers.sources.tables import read_tables

CLEAN = "age,dose,ward,outcome\n" + "".join(
    f"{30 + i},{i / 4},{'AB'[i % 3 > 0]},{'well' if i % 2 else 'ill'}\n" for i in range(20)
)


def read(tmp_path, second):
    (tmp_path / "a.csv").write_text(CLEAN)
    (tmp_path / "b.csv").write_bytes(second if isinstance(second, bytes) else second.encode())
    found = read_tables(
        Data(name="csv", path=str(tmp_path), label="Outcome", categories=["ward"], ignore=["id"])
    )
    return found.columns, *(part.tolist() for part in (found.inputs, found.labels, found.test, found.sites))


def each_row(change):
    return "".join(",".join(change(line.split(","))) + "\n" for line in CLEAN.splitlines())


def test_a_clean_file(tmp_path):
    columns, inputs, labels, test, sites = read(tmp_path, CLEAN)
    assert columns == ("age", "dose", "ward=a", "ward=b")
    assert (inputs[21], labels[21], sites[21]) == ([31, 0.25, 0, 1], "well", "b")
    assert sum(test[:20]) == sum(test[20:]) == 4


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.upper().replace(",", " , "),
        CLEAN.replace("well", "ｗｅｌｌ.", 1),
        each_row(reversed),
        each_row(lambda cells: [f'"{cell}"' for cell in cells]),
        each_row(lambda cells: ["id", *cells]),
    ],
)
def test_a_file_as_it_is_really_saved_gives_the_same(tmp_path, saved):
    assert read(tmp_path, saved) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (CLEAN.replace("31,", ","), "b.csv, line 3, column 'age': '' is a missing value"),
        (CLEAN.replace("31,", "inf,"), "'inf' is not a number"),
        (CLEAN.replace("31,", "31 years,"), "list it in data.categories or data.ignore"),
        (CLEAN.replace("31,", '"1,031",'), "'1,031' is ambiguous"),
        (CLEAN.replace("0.25", '"0,25"'), "is ambiguous"),
        (CLEAN.replace("0.25", "0,25"), "line 3: it has 5 cells, but line 1 names 4"),
        (CLEAN.replace("well", "N/A", 1), "column 'outcome': 'N/A' is a missing value"),
        (CLEAN.replace("outcome", "outcomes"), "did you mean 'outcomes'"),
        (CLEAN.replace("dose", "age"), "two columns are called 'age'"),
        (CLEAN.replace("dose", ""), "column 2 has no name"),
        ("Export of March\n" + CLEAN, "line 1 names 1 columns"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("", "needs a row of column names"),
    ],
)
def test_a_file_in_doubt_is_refused_with_the_cause(tmp_path, saved, message):
    with pytest.raises(simeon.FileError) as refusal:
        read(tmp_path, saved)
    assert message in str(refusal.value)


def test_a_federation_of_hospitals_in_one_table(command, random):
    hospitals = ["north", "south", "east", "<b>west", "zeta"] * 200
    values = random.normal(size=(1000, 2))
    rows = [f"{h};{1e9 + a};{b / 1e6};{int(a > b)}\n" for h, (a, b) in zip(hospitals, values, strict=True)]
    Path("all.csv").write_text("hospital;a;b;ill\n" + "".join(rows))
    Path("h.toml").write_text(
        "rounds = 10\ndata = { name = 'csv', path = 'all.csv', label = 'ill', site = 'hospital' }\n"
        "attackers.count = 1\nattack = 'label-flip'\ntraining.fine_tune = 1"
    )
    assert command("run", "h.toml").code == 0
    record = Record.read(Path("runs/h/simeon/record.jsonl"))
    assert record.final("accuracy") > 0.95
    assert record.rounds[-1].attackers == list(record.rounds[-1].reasons) == ["zeta"]
    assert all(scores["tuned"] > 0.9 for scores in record.header["sites"].values())
    assert len(list(Path("runs/h/simeon/sites").iterdir())) == 4
    assert "&lt;b&gt;west" in Path("runs/h/report.html").read_text()
    encoding = json.loads(Path("runs/h/simeon/encoding.json").read_text())
    np.testing.assert_allclose(encoding["divide"], [1, 1e-6], rtol=0.1)
    assert "has 5 sites" in command("run", "h.toml", "-o", "other", "--set", "clients.count=4").err


def labelled(labels, feature):
    rows = [f"{value};{label}\n" for value, label in zip(feature, labels, strict=True)]
    Path("t.csv").write_text("weight;outcome\n" + "".join(rows))
    Path("t.toml").write_text(
        "rounds = 1\nclients.count = 4\ndata = { name = 'csv', path = 't.csv', label = 'outcome' }"
    )


@pytest.mark.parametrize("rows", [600, 8000])
@pytest.mark.parametrize(
    "written",
    [
        lambda dose: f"{dose / 10:.1f}",
        lambda dose: f"{dose / 10:.1f}".replace(".", ","),
        round,
        "{:.4f}".format,
    ],
)
def test_a_label_that_is_a_dose_is_refused(command, random, rows, written):
    weight = random.normal(80, 15, rows)
    labelled(map(written, 5 * weight + random.normal(0, 20, rows)), weight)
    done = command("run", "t.toml")
    assert (done.code, "looks like a continuous measurement" in done.err) == (1, True)


@pytest.mark.parametrize(
    "label",
    [
        lambda x, random: np.clip(30 + 12 * random.normal(size=len(x)), 0, 59).round(),
        lambda x, random: (60 * x).astype(int),
        lambda x, random: (60 * x + random.normal(0, 10, len(x))).clip(0, 59).round(),
        lambda x, random: np.where(x < 0.8, 10 * random.integers(10, 20, len(x)), 300 * x - 140).round(),
    ],
    ids=["bell from 0", "rounded feature", "noisy feature", "mostly read to the nearest ten"],
)
def test_a_measurement_in_whole_numbers_is_refused(command, random, label):
    feature = random.random(3000)
    labelled(label(feature, random).astype(int), feature)
    assert "looks like a continuous measurement" in command("run", "t.toml").err


@pytest.mark.parametrize("classes", [21, 60, 300])
@pytest.mark.parametrize("sizes", ["equal", "in order of size", "in any order"])
def test_numbered_classes_are_not_taken_for_a_measurement(random, classes, sizes):
    counts = np.full(classes, 10) if sizes == "equal" else 5 + 300 // np.arange(1, classes + 1)
    labels = np.repeat(np.arange(classes), random.permutation(counts) if sizes == "in any order" else counts)
    centres = random.normal(size=(classes, 500)) + random.normal(size=(classes, 500))[np.arange(classes) // 5]
    inputs = np.c_[centres[labels] + random.normal(size=(len(labels), 500)), labels, labels // 5]
    assert check_classes(Examples(inputs, labels, labels < 0), "t.npz") is None


@pytest.mark.parametrize(
    "names",
    [
        range(378),
        range(1001, 1101),
        [f"drug {i}" for i in range(100)],
        [i**2 / 7 for i in range(60)],
        [0.5, 1, 1.5],
    ],
    ids=["numbered", "coded", "named", "codes with fractions", "three doses"],
)
def test_real_classes_may_be_many(command, random, names):
    members = np.repeat(np.arange(len(names)), 8)
    labelled([names[i] for i in members], random.permutation(len(names))[members])
    assert command("run", "t.toml").code == 0
    assert len(json.loads(Path("runs/t/simeon/encoding.json").read_text())["classes"]) == len(names)
