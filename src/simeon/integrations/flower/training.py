"""A round's aggregate, also for the replies that FedAvg takes and an Aggregator alone does not."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from simeon.aggregation.aggregator import Aggregator, Result
from simeon.aggregation.rules.base import Rule, Tolerating
from simeon.aggregation.rules.chain import Chain
from simeon.arrays.checkpoints import without
from simeon.arrays.screening import Unusable, positive_number
from simeon.arrays.tensors import label
from simeon.errors import QuorumError
from simeon.integrations.flower.twins import find_twins
from simeon.types import Array

Arrays = dict[Any, Array]
"""A model's tensors, by name or by position."""
Replies = Mapping[Any, Arrays | Unusable]
_MAJORITY = 3  # the fewest nodes that have one


def aggregate_replies(
    aggregator: Aggregator, replies: Replies, base: Arrays | None, examples: Mapping[Any, Any], nodes: int
) -> Result:
    """The next model, or a QuorumError. `nodes` is the most that have been connected at once."""
    notes = []
    twins: dict[Any, Any] = {}
    sent = [reply for reply in replies.values() if not isinstance(reply, Unusable)]
    frozen = _frozen(sent, base or {})
    shortened = base is not None and _is_shortened_list(base, frozen)
    if shortened:
        notes.append("the nodes returned a shorter list of tensors, which is the model from now on")
        base = None
    elif base and frozen:
        twins = find_twins(base, frozen)
        if _is_second_model(twins, len(base) - len(frozen)):
            notes.append(
                f"{_listed(twins)} may be tied or a frozen copy, and left the model, as under FedAvg"
            )
            base = without(base, twins)
            frozen = without(frozen, twins)
            replies = {n: r if isinstance(r, Unusable) else without(r, twins) for n, r in replies.items()}
            twins = {}
        if twins:
            notes.append(f"{_listed(twins)} seemed tied to what the nodes returned, and followed it")
        stayed = len(frozen) - len(twins)
        if stayed:
            notes.append(f"{stayed:,} of the tensors stayed as they were, as most nodes did not return them")
        replies = {
            n: reply if isinstance(reply, Unusable) else reply | frozen for n, reply in replies.items()
        }

    # A larger federation never falls back, or whoever can silence nodes could turn the rule off.
    known = max(nodes, len(aggregator.known))
    if known < max(2, min(aggregator.rule.quorum, _MAJORITY)) and not _expects_more(aggregator.rule):
        result = _plain_average(replies, base, aggregator.sizes, examples)
        if aggregator.rule.quorum >= _MAJORITY:
            notes.append("fewer than three nodes have no majority, so this average is plain and not robust")
    elif shortened:
        # With no base these are not updates, so they must not enter the nodes' histories.
        result = aggregator.preview(replies, examples=examples)
    else:
        result = aggregator.aggregate(replies, base=base, examples=examples)
    if frozen and not shortened:
        tied = {name: result.value[source] for name, source in twins.items()}
        result = replace(result, value=result.value | frozen | tied)
    return replace(result, note="; ".join(notes)) if notes else result


def _frozen(sent: list[Arrays], base: Arrays) -> Arrays:
    """The base's tensors that most replies lack. Replies that lack them all are no models at all."""
    returned = Counter(name for reply in sent for name in reply)
    frozen = {name: array for name, array in base.items() if 2 * returned[name] < len(sent)}
    return frozen if len(frozen) < len(base) else {}


def _is_second_model(twins: Mapping[Any, Any], sent: int) -> bool:
    """Whether most of what is trained has a twin. That is as likely a teacher or a target network as a tie.

    To update the one and to keep the other would both be wrong, and to leave either out is safe.
    """
    return len(set(twins.values())) > max(1, sent / 2)


def _listed(names: Collection[Any]) -> str:
    more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
    return label(next(iter(names))) + more


def _is_shortened_list(base: Arrays, frozen: Arrays) -> bool:
    """Whether the tensors go by position and the last ones are missing. Then none says which it is."""
    positions = [str(position) for position in range(len(base))]
    if not frozen or set(map(str, base)) != set(positions):
        return False
    return set(map(str, frozen)) == set(positions[-len(frozen) :])


def _expects_more(rule: Rule) -> bool:
    """Whether the user asked for a tolerance of faulty nodes that one or two cannot give."""
    parts = [*rule.steps, rule.rule] if isinstance(rule, Chain) else [rule]
    return rule.quorum > _MAJORITY or any(isinstance(part, Tolerating) and part.f for part in parts)


def _plain_average(
    replies: Replies, base: Arrays | None, sizes: Mapping[Any, float], examples: Mapping[Any, Any]
) -> Result:
    """FedAvg's average of the valid replies, be there only one."""
    if sizes:
        examples = {node: sizes.get(node, min(sizes.values())) for node in replies}
    elif not any(map(positive_number, examples.values())):
        examples = dict.fromkeys(replies, 1)
    # An Aggregator needs two replies. Entering each twice changes no average, and keeps its screening.
    twice = {(node, copy): reply for node, reply in replies.items() for copy in range(2)}
    counts = {(node, copy): examples.get(node, 0) for node, copy in twice}
    try:
        result = Aggregator("mean").preview(twice, base=base, examples=counts)
    except QuorumError as error:
        rejected = _once(error.rejected)
        causes = "".join(f"; {node!r:.80} was left out: {why}" for node, why in rejected.items())
        raise QuorumError(f"no node sent a valid model{causes}", rejected) from None
    weights = {node: 2 * weight for node, weight in _once(result.weights or {}).items()}
    return replace(result, weights=weights, rejected=_once(result.rejected))


def _once(by_copy: Mapping[Any, Any]) -> dict[Any, Any]:
    return {node: value for (node, _), value in by_copy.items()}
