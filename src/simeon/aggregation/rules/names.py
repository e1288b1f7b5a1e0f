"""Rules by name, and as plain data for files."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from simeon.aggregation.rules.averages import Mean, Median, TrimmedMean
from simeon.aggregation.rules.base import Rule, Tolerating, check_count
from simeon.aggregation.rules.caf import CAF
from simeon.aggregation.rules.chain import ARC, NNM, Chain, PreStep
from simeon.aggregation.rules.default import Simeon
from simeon.aggregation.rules.geometric import CenteredClipping, GeometricMedian
from simeon.aggregation.rules.krum import Bulyan, Krum, MultiKrum
from simeon.aggregation.rules.paper import SimeonPaper
from simeon.errors import SettingError, unknown

RULES: dict[str, type[Any]] = {
    rule.name: rule
    for rule in (
        Simeon, SimeonPaper, Mean, Median, TrimmedMean, Krum, MultiKrum, Bulyan,
        GeometricMedian, CenteredClipping, CAF,
    )
}  # fmt: skip
STEPS: dict[str, type[Any]] = {step.name: step for step in (ARC, NNM)}


def _part(
    kinds: Mapping[str, type[Any]], what: str, name: str, f: int | None, settings: Mapping[str, Any]
) -> Any:
    if name not in kinds:
        raise SettingError(unknown(what, name, kinds))
    known = [field.name for field in dataclasses.fields(kinds[name])]
    for key in settings:
        if key not in known:
            raise SettingError(unknown(f"setting of {name}", key, known))
    if issubclass(kinds[name], Tolerating) and "f" not in settings:
        if f is None:
            raise SettingError(f"{name} needs f, the most clients that may be faulty")
        settings = {"f": f, **settings}
    return kinds[name](**settings)


def resolve(rule: str | Rule, f: int | None = None, settings: Mapping[str, Any] | None = None) -> Rule:
    """The rule for a name such as "krum" or "arc+nnm+trimmed-mean". Rules that need no `f` ignore it."""
    if isinstance(rule, Rule):
        if f is not None:
            raise SettingError("f goes with a rule's name; a rule object carries its own")
        return rule
    if not isinstance(rule, str):
        raise SettingError(f"rule must be a name or a Rule object, such as Krum(f=2), not {rule!r}")
    if f is not None:
        check_count("f", f, 0)
    *steps, name = (part.strip() for part in rule.split("+"))
    last: Rule = _part(RULES, "rule", name, f, settings or {})
    return Chain(*(_part(STEPS, "pre-step", step, f, {}) for step in steps), last) if steps else last


def _parts(rule: Rule) -> list[Rule | PreStep]:
    return [*rule.steps, *_parts(rule.rule)] if isinstance(rule, Chain) else [rule]


def title(rule: Rule) -> str:
    """The rule as a message names it, such as "krum with f=2"."""
    parts = _parts(rule)
    faults = [part.f for part in parts if isinstance(part, Tolerating)]
    return "+".join(part.name for part in parts) + (f" with f={max(faults)}" if faults else "")


def describe(rule: Rule) -> list[dict[str, Any]]:
    """The rule as JSON data. Of a user's own rule, only the name is kept."""
    built_in = {*RULES.values(), *STEPS.values()}
    parts: list[Any] = _parts(rule)
    found = [
        {"name": p.name, "settings": dataclasses.asdict(p) if type(p) in built_in else None} for p in parts
    ]
    stored: list[dict[str, Any]] = json.loads(json.dumps(found, default=lambda number: number.item()))
    return stored


def rebuild(description: list[dict[str, Any]]) -> Rule:
    if description[-1]["settings"] is None:
        raise SettingError(f"the rule {description[-1]['name']!r} is not built in, so pass it as `rule`")
    parts = [_part(RULES | STEPS, "rule", part["name"], None, part["settings"]) for part in description]
    rule: Rule = Chain(*parts) if len(parts) > 1 else parts[0]
    return rule
