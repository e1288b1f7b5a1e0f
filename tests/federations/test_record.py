"""Reading a run's record, and drawing one that has gaps."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest

from simeon.errors import FileError
from simeon.federation.record import Record, Round
from simeon.report import figures
from simeon.report.outcomes import ACCURACY, Outcome
from simeon.report.run import write_run_report

ROUNDS = [Round(number, {"a": 0.25, "b": 0.75}, metrics={"accuracy": number / 10}) for number in range(1, 9)]


@pytest.fixture
def path(tmp_path):
    """Write a record of `ROUNDS`, and return its path."""
    path = tmp_path / "run/simeon/record.jsonl"
    path.parent.mkdir(parents=True)
    Record({"rule": "simeon"}, ROUNDS).write(path)
    return path


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: data[:20], "its header is cut short"),
        (lambda data: b"\n", "line 1 is not JSON"),
        (lambda data: data.partition(b"\n")[2], "is not a Simeon run record"),
        (lambda data: data.replace(b'"rule"', b'"rulf"'), "names no rule"),
        (lambda data: data[: len(data) // 2].ljust(len(data), b"\0"), "has been overwritten"),
        (lambda data: data[: len(data) // 2].ljust(len(data), b"\xff"), "has been overwritten"),
        (lambda data: data.replace(b'"number": 2,', b"\xff\xfe"), "line 3 is not JSON"),
        (lambda data: data + b"[" * 100_000 + b"\n", "line 10 is not JSON"),
        (lambda data: data + b"[1]\n", "line 10 is not a round"),
        (lambda data: data.replace(b'"number": 2, ', b""), "line 3 is not a round (number"),
        (lambda data: data.replace(b'"number": 2', b'"number": 2000000000'), "round number"),
        (lambda data: data.replace(b'"weights"', b'"wfights"'), "line 2 is not a round (wfights"),
        (lambda data: data.replace(b"0.25", b"null"), "line 2 is not a round (weights"),
    ],
)
def test_a_damaged_record_is_refused_with_the_cause(path, command, damage, cause):
    path.write_bytes(damage(path.read_bytes()))
    finished = command("report", "run")
    assert finished.code != 0
    assert cause in " ".join(finished.err.split())


def test_a_missing_record_is_refused(tmp_path):
    with pytest.raises(FileError, match="cannot read the run record"):
        Record.read(tmp_path / "record.jsonl")


def test_a_write_in_progress_is_passed_over(path):
    path.write_bytes(path.read_bytes()[:-30])
    assert Record.read(path).rounds == ROUNDS[:-1]


def test_whatever_is_written_is_read_back(path):
    entry = Round(
        1, rejected={"é\ud800": "\ud800\n\u2028\x7f"}, metrics={"loss": math.inf}, unbelieved={"a": "b"}
    )
    Record({"rule": "simeon"}, [entry]).write(path)
    assert Record.read(path).rounds == [entry]


def test_a_record_of_version_one_opens(path):
    path.write_bytes(
        path.read_bytes().replace(b'"version": 2', b'"version": 1').replace(b', "unbelieved": {}', b"")
    )
    assert Record.read(path).rounds == ROUNDS


def drawn(rounds):
    """By round, the colour value of the first client."""
    axes = figures.new(8, 3).subplots()
    figures.draw_weights(axes, Record({}, rounds))
    (image,) = axes.images
    left, right, *_ = image.get_extent()
    return dict(zip(np.arange(left + 0.5, right), image.get_array()[0].tolist(), strict=True))


@pytest.mark.parametrize("missed", [{4, 5}, {6, 7}, {1, 2, 5}])
def test_weights_are_drawn_at_their_own_rounds(missed):
    found = drawn([entry for entry in ROUNDS if entry.number not in missed])
    assert found == {number: None if number in missed else 0.5 for number in range(1, 9)}


def test_an_equal_share_is_drawn_alike_however_many_were_left_out():
    assert drawn([Round(1, {"a": 0.5, "b": 0.5}, {"c": "it did not reply"})]) == {1: 1}


def test_a_sweeps_curves_keep_their_rounds():
    rounds = [
        Round(1, metrics={"accuracy": 0.1}),
        Round(3, iterations=7, metrics={"accuracy": 0.3, "backdoor": 0.9}),
    ]
    outcome = Outcome.of(Record({}, rounds), ACCURACY)
    assert (outcome.rounds, outcome.curves) == ([1, 3], {"backdoor": [None, 0.9]})
    assert outcome.iterations == [None, None, 7]


def test_figures_from_an_earlier_round_say_so(tmp_path):
    reports = {"north": (10, {"accuracy": 0.5}), "south": (10, {"accuracy": 0.7})}
    first = replace(Round(1).assessed(reports), metrics={"loss": 2.5})
    second = Round(4).assessed(reports | {"south": (10, {"accuracy": math.nan})})
    page = write_run_report(tmp_path, [Record({"rule": "simeon"}, [first, second])]).read_text(
        encoding="utf-8"
    )
    assert re.findall(r"([\w.]+)(?:</b>)?<small>in round (\d)", page) == [("2.5", "1"), ("south", "1")]
    assert "is not finite" in page
