"""An experiment's folder: one resumable run for each rule."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from simeon.arrays.files import write_model
from simeon.errors import RoundError, SettingError
from simeon.experiment.identity import CODE, DATA, NETWORK, check_same_split, identity, split_of
from simeon.experiment.schema import Experiment, RuleChoice
from simeon.federation.record import Record, Round, subfolder
from simeon.federation.recorder import RECORD_FILE, RoundRecorder
from simeon.lab.run import Run
from simeon.lab.simulation import Simulation
from simeon.simulation.fingerprint import fingerprint, forget_loaded
from simeon.storage import occupied, write_text
from simeon.tasks.classifiers.settings import ENCODING

MODEL_FILE = "model.safetensors"
_TUNED_FOLDER = "sites"


def has_trained(record: Record) -> bool:
    return any(entry.skipped is None for entry in record.rounds)


def why_untrained(record: Record) -> str:
    return (
        f"no round trained under {record.header['rule']}, so there is no model: "
        f"all {len(record.rounds)} were skipped, the first because {record.rounds[0].skipped}"
    )


def _identity(experiment: Experiment, simulated: bool) -> dict[str, Any]:
    if not simulated:  # a real coordinator has no data, and the sites have pinned its model
        return identity(experiment)
    forget_loaded()
    return {**identity(experiment), **fingerprint(experiment)}


def _differences(old: Any, new: Any, place: str = "") -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict):  # a key that only one has is a later release's
        return [
            d for key in old.keys() & new.keys() for d in _differences(old[key], new[key], f"{place}.{key}")
        ]
    return [] if old == new else [f"{place[1:]} was {json.dumps(old)}"]


def run_experiment(
    experiment: Experiment,
    folder: Path,
    on_round: Callable[[str, Round], None] = lambda *_: None,
    start: Callable[[Experiment, RuleChoice], Run] = Simulation,
    keep: int = 0,
    announce: Callable[[str], None] = lambda _: None,
) -> list[Record]:
    """Train under each rule in turn, going on from whatever the folder holds of the same experiment.

    The latest `keep` rounds can be rolled back to. `announce` is told who can learn what.
    If no round trains under some rule, the other rules are finished, and a RoundError says why.
    """
    if len({subfolder(rule.shown).lower() for rule in experiment.rules}) < len(experiment.rules):
        raise SettingError("two rules' labels differ only in case or punctuation, and would share a folder")
    whole = _identity(experiment, simulated=start is Simulation)
    whole |= split_of(experiment.data)
    del whole["training"]["fine_tune"]  # it comes after the rounds, and so may change
    identities = {
        rule.shown: whole | {"rules": own, "rounds": None}
        for rule, own in zip(experiment.rules, whole["rules"], strict=True)
    }
    several = len({experiment.under(rule).privacy.mode for rule in experiment.rules}) > 1
    with occupied(folder):
        for path in folder.glob(f"*/{RECORD_FILE}"):
            _check_resumable(Record.read(path), identities, experiment.rounds, folder)
        records, said = [], list[str]()
        for rule in experiment.rules:
            run, place = start(experiment, rule), folder / subfolder(rule.shown)
            journal = RoundRecorder(place, run.header | {"identity": identities[rule.shown]}, keep)
            if run.header["privacy"] != said:
                heading, said = [f"Under {rule.shown}:"] * bool(several or said), run.header["privacy"]
                for line in heading + said + run.estimate:
                    announce(line)
            run.restore(journal.resume(run.coordinator))
            _train(run, journal, place, on_round)
            records.append(journal.record)
    causes = [why_untrained(record) for record in records if not has_trained(record)]
    if causes:
        others = [f"The other rules' results are in {folder}"] if len(causes) < len(records) else []
        raise RoundError("\n".join(causes + others))
    return records


def _train(run: Run, journal: RoundRecorder, place: Path, on_round: Callable[[str, Round], None]) -> None:
    """Play the rounds that remain. A model that no round has trained is neither scored nor written."""
    rule = run.header["rule"]
    for entry in journal.record.rounds:
        on_round(rule, entry)
    try:
        for entry in run.rounds(untrained=not has_trained(journal.record)):
            for outdated in (place / _TUNED_FOLDER).glob("[0-9]*-*.safetensors"):
                outdated.unlink()  # it was fine-tuned from an earlier round's model
            journal.commit(entry, run.coordinator, run.snapshot())
            on_round(rule, entry)
    except RoundError:  # a spent budget, say, ends a run for good; and a lost round changed no weight
        if has_trained(journal.record):
            write_model(place / MODEL_FILE, run.coordinator.model)
        raise
    if has_trained(journal.record):
        _finish(run, journal, place)


def _finish(run: Run, journal: RoundRecorder, place: Path) -> None:
    write_model(place / MODEL_FILE, run.coordinator.model)
    write_text(place / "encoding.json", json.dumps(ENCODING.stamp(run.encoding), indent=1))
    scores = {}
    for number, (site, model, score) in enumerate(run.fine_tune()):
        scores[site] = score
        if model is not None:
            (place / _TUNED_FOLDER).mkdir(exist_ok=True)
            write_model(place / _TUNED_FOLDER / f"{number}-{subfolder(site)}.safetensors", dict(model))
    if scores:
        journal.annotate(sites=scores)


def _check_resumable(record: Record, identities: dict[str, Any], rounds: int, folder: Path) -> None:
    stored, any_rule = record.header["identity"], next(iter(identities.values()))
    changes = _differences(
        stored, identities.get(record.header["rule"], any_rule | {"rules": stored["rules"]})
    )
    if len(record.rounds) > rounds:
        changes.append(f"it has {len(record.rounds)} rounds")
    if changes and record.rounds:
        drawn = all(change.startswith((CODE, DATA, NETWORK)) for change in changes)
        hint = ". What it is made from has changed, or a factory draws unseeded random numbers" * drawn
        raise SettingError(
            f"{folder} holds a run of a different experiment ({'; '.join(sorted(changes))}): "
            f"choose another folder with -o, or delete that one{hint}"
        )
    if record.rounds:
        check_same_split(stored, any_rule, folder)
