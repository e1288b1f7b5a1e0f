"""One round over model files, in which the output and the state change together, and only once."""

import copy
import gc
import importlib
import os
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from simeon.aggregation.aggregator import STATE, Aggregator
from simeon.aggregation.rules.names import resolve, title
from simeon.arrays.checkpoints import (
    check_nothing_ignored,
    left_behind,
    next_file,
    overruled,
    unsent,
    without,
)
from simeon.arrays.files import ModelFile, codec, read_file, read_replies
from simeon.arrays.screening import Unusable
from simeon.cli.history import RECEIPT, History, Receipt, digest, weights_digest
from simeon.errors import FileError, ModelError, SettingError, SimeonError, unknown
from simeon.storage import beside, locked, recover, replacing, stamp_of

Report = dict[str, Any]
"""What `--json` prints of a round."""
Replies = Mapping[str, ModelFile | Unusable]


class _AppliedError(SettingError):
    """The round has been done, and its base is gone."""


@dataclass(frozen=True)
class Changes:
    """What the operator asks of the aggregator before the round."""

    sizes: Mapping[str, float]
    ban: Collection[str]
    forget: Collection[str]

    def applied_to(self, aggregator: Aggregator) -> Aggregator:
        changed = copy.copy(aggregator)
        changed.sizes = {**changed.sizes, **self.sizes}
        for name in self.forget:
            changed.forget(name)
        for name in self.ban:
            changed.ban(name)
        return changed


@dataclass(frozen=True)
class FileRound:
    """The arguments of `simeon aggregate`."""

    sites: dict[str, Path]
    base: Path | None
    out: Path
    state: Path | None
    rule: str | None
    f: int | None
    changes: Changes

    @property
    def _replaces_base(self) -> bool:
        return self.base is not None and os.path.realpath(self.base) == os.path.realpath(self.out)

    @property
    def _history_file(self) -> Path | None:
        """None if doing the round again could do no harm: it has no memory, and leaves its base alone."""
        return self.state or (beside(self.out, "rounds") if self._replaces_base else None)

    def run(self) -> Report:
        """Do the round, after any other command that is writing the same output or state."""
        with ExitStack() as locks:
            # Every command takes its locks in one order, so that no two wait for each other.
            for path in sorted(filter(None, [self.out, self.state]), key=os.path.realpath):
                locks.enter_context(locked(path))
            return self._run()

    def _run(self) -> Report:
        history = self._read_history()
        try:
            return self._play(history)
        except _AppliedError:
            raise
        except SimeonError as error:
            if self.state and self.changes.ban:
                error.args = (f"{error}. {self._keep_bans(history, error)}",)
            raise

    def _play(self, history: History) -> Report:
        stamps = {path: stamp_of(path) for path in filter(None, [*self.sites.values(), self.base])}
        importlib.import_module(
            "simeon.arrays.kernels.cpu"
        )  # before the files can leave it no memory to load in
        base = self._base_digest()
        replies = self._read_replies(history)
        files = self._digests(replies)
        repeat = history.repeats_last(list(files.values()))
        start = self._aggregator(history.before if repeat else history.after, repeat)
        request = digest([files, list(self.sites), start.snapshot()[0]])
        if repeat and history.led_to(base):
            return self._already_applied(history, request)
        if not repeat:
            # A receipt is not about a base that was put back or replaced.
            history = history.closed() if self.state or history.led_to(base) else History()
        earlier = set(history.earlier)
        stale = {site for site, file in files.items() if file in earlier}

        aggregator = copy.copy(start)
        with replacing(self.out, along_with=self._history_file) as scratch:
            report, output = self._write_output(scratch, aggregator, replies, stale)
            if self._replaces_base:
                gc.collect()  # Windows cannot replace a file that is still mapped
            _check_unchanged(stamps)
            if self._history_file:
                receipt = Receipt(files=files, request=request, base=base, output=output, report=report)
                history = replace(history, last=receipt)
                if self.state:
                    history = replace(history, before=start, after=aggregator)
                history.write(self._history_file)
        return report | {"repeat": repeat}

    def _keep_bans(self, history: History, error: SimeonError) -> str:
        """Save the bans of a round that was refused, where that is safe, and say whether it was."""
        assert self.state is not None
        # A new state would bind later rounds to a rule that may be the very cause of the refusal.
        if history.after is None or isinstance(error, FileError):
            return "The ban was not saved: give it again"
        if not history.after.known.union(self.sites).issuperset(self.changes.ban):
            return "The ban was not saved, since it names an unknown site"
        bans = Changes({}, self.changes.ban, ())
        replace(history, after=bans.applied_to(history.after)).write(self.state)
        return f"Only the ban was saved, in {self.state}; --forget lifts it"

    def _read_replies(self, history: History) -> Replies:
        """A banned site's file is not read, so that it has a say in nothing."""
        banned = self.changes.applied_to(history.after or Aggregator()).banned
        replies = read_replies({site: path for site, path in self.sites.items() if site not in banned})
        return {site: replies.get(site, Unusable("it is banned")) for site in self.sites}

    def _digests(self, replies: Replies) -> dict[str, str]:
        readable = _readable(replies) if self._history_file else {}
        return {site: weights_digest(file.weights) for site, file in readable.items()}

    def _read_history(self) -> History:
        if self._history_file is None:
            return History()
        recover(self._history_file)
        if self.state and self.state.exists() and self.rule is None and self.f is not None:
            raise SettingError(f"{self.state} has its own rule and f; give --rule too, or leave out -f")
        rule = resolve(self.rule, self.f) if self.rule else None
        return History.read(self._history_file, STATE if self.state else RECEIPT, rule)

    def _aggregator(self, stored: Aggregator | None, repeat: bool) -> Aggregator:
        """With the operator's changes."""
        aggregator = stored or Aggregator(self.rule or "simeon", f=self.f)
        forgotten = () if repeat else self.changes.forget  # the first run of a round has forgotten them
        for name in [*self.changes.sizes, *self.changes.ban, *forgotten]:
            if name not in self.sites and name not in aggregator.known:
                raise SettingError(unknown("site", name, self.sites))
        return self.changes.applied_to(aggregator)

    def _read_base(self) -> ModelFile | None:
        try:
            return read_file(self.base) if self.base else None
        except ModelError as error:
            raise ModelError(f"the base model {self.base} is unusable: {error}") from None

    def _base_digest(self) -> str | None:
        base = self._read_base() if self._history_file else None
        return weights_digest(base.weights) if base else None

    def _already_applied(self, history: History, request: str) -> Report:
        """The base is this very round's result, so there is nothing to do the round again from."""
        last = history.last
        assert last is not None
        if request == last.request and self._replaces_base:
            return last.report | {"repeat": True}
        outcome = "nothing was written"
        if self.state and history.after and request != last.request:
            replace(history, after=self.changes.applied_to(history.after)).write(self.state)
            outcome = f"it is unchanged, and {self.state} keeps any ban or size for later rounds"
        raise _AppliedError(
            f"most of these files were already aggregated, and {self.base} is the result; {outcome}. "
            "To do that round differently, give the base that the sites started from"
        )

    def _write_output(
        self, scratch: Path, aggregator: Aggregator, replies: Replies, stale: Collection[str]
    ) -> tuple[Report, str | None]:
        """Aggregate into the scratch file. Returns the report, and the new weights' digest if it is needed.

        Neither refers to the mapped base, so that is released on return. `stale` are the sites whose
        files an earlier round had.
        """
        base = self._read_base()
        readable = _readable(replies)
        fixed = unsent(base, [file.weights for file in readable.values()]) if base else set()
        models = dict(replies) | {site: without(file.weights, fixed) for site, file in readable.items()}
        combine = aggregator.aggregate if self.state else aggregator.preview
        result = combine(models, base=without(base.weights, fixed) if base else None)

        counted = {site: file for site, file in readable.items() if site not in result.rejected}
        used = list(counted.values())
        if sum(site in stale for site in counted) > len(counted) / 2:
            raise SettingError("most of these files were already aggregated in an earlier round")
        check_nothing_ignored(base, used)
        for site, file in counted.items():
            remarks = [
                result.reasons.get(site),
                "its file is one that an earlier round had" if site in stale else None,
                overruled(base.weights, fixed, file.weights) if base else None,
            ]
            if any(remarks):
                result.reasons[site] = "; ".join(filter(None, remarks))

        written = next_file(
            result.value, codec(self.out), base, codec(self.base) if self.base else None, used
        )
        codec(self.out).write(scratch, written)
        lost = left_behind(written, [base] if base else used)
        kept = [name for name in base.others if name not in lost] + sorted(fixed) if base else []
        report = {"rule": title(aggregator.rule), "kept": kept, "not_kept": lost} | {
            key: getattr(result, key) for key in ("weights", "rejected", "reasons", "alarm", "iterations")
        }
        weights = (base.weights if base else {}) | result.value
        return report, weights_digest(weights) if self._history_file else None


def _readable(replies: Replies) -> dict[str, ModelFile]:
    return {site: file for site, file in replies.items() if isinstance(file, ModelFile)}


def _check_unchanged(stamps: Mapping[Path, tuple[int, ...]]) -> None:
    """The files are mapped and read twice: one that changed could have shown the rule other values."""
    for path, stamp in stamps.items():
        if stamp_of(path) != stamp:
            raise FileError(f"{path} changed while it was being read; nothing was written")
