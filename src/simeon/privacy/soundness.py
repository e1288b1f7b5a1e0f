"""The one place that decides which combinations are sound, and says who can then learn what."""

from simeon.aggregation.rules.averages import Mean
from simeon.aggregation.rules.base import Rule
from simeon.aggregation.rules.geometric import CenteredClipping
from simeon.aggregation.rules.names import title
from simeon.errors import SettingError
from simeon.limits import MAX_COMMITTEE_CLIENTS
from simeon.privacy.protocol import Session
from simeon.privacy.settings import WHOLE, Noise, Privacy
from simeon.privacy.spreading import LENGTH_RATIO, WEIGHT_RATIO

IN_THE_CLEAR = "Updates travel in the clear: the coordinator sees every one."
_OWNERS = {
    "clip": ("masked", "committee", "homomorphic"),
    "colluders": ("masked", "committee", "enclave"),
    "holders": ("committee",),
    "tolerate": ("committee",),
}
_DP_SGD = 'dp.level = "record", which goes with every rule and mode'


def check(privacy: Privacy, rule: Rule, cohort: int, weighted: bool = False) -> None:
    """Refuse what would make a guarantee false. `weighted` is whether sites count by declared sizes."""
    _check_mode(privacy, rule, cohort)
    _check_noise(privacy, rule, weighted)
    _check_compression(privacy, cohort)


def _refuse(reason: str, remedy: str) -> SettingError:
    return SettingError(f"{reason}. The nearest sound choice is {remedy}")


def _check_mode(privacy: Privacy, rule: Rule, cohort: int) -> None:
    mode, name = privacy.mode, title(rule)
    for key, modes in _OWNERS.items():
        if key in privacy.model_fields_set and mode not in modes:
            raise SettingError(f"privacy.{key} does nothing in the mode {mode!r}")
    if mode in ("masked", "homomorphic") and not isinstance(rule, Mean):
        other = "committee" if rule.spreads else "enclave"
        reason = f"in the mode {mode!r} nobody sees more than the sum, so {name} would become the plain mean"
        raise _refuse(
            reason, f'mode = "{other}", or the rule "mean" (the committee runs robust rules on shares)'
        )
    if mode == "committee":
        if not rule.spreads:
            reason = f"{name} needs more than the Gram matrix, or may release one site's update alone"
            raise _refuse(reason, 'the rule "simeon", or mode = "enclave"')
        if privacy.holders <= 2 * privacy.tolerate:
            reason = f"{privacy.holders} holders cannot multiply shares that hide from {privacy.tolerate}"
            raise _refuse(reason, f"holders = {2 * privacy.tolerate + 1}")
        if cohort > MAX_COMMITTEE_CLIENTS:
            raise SettingError(f"a committee takes at most {MAX_COMMITTEE_CLIENTS:,} sites in a round")
    if mode != "clear" and privacy.quorum(cohort) > cohort:
        reason = f"a hidden sum needs {privacy.quorum(cohort)} sites here, and a round has {cohort}"
        raise _refuse(reason, "more sites a round" + ", or fewer colluders" * bool(privacy.colluders))
    if mode == "masked" and privacy.honest(cohort) < 2 and privacy.level != "distributed":
        reason = (
            f"{privacy.colluding(cohort)} colluders of {cohort} sites could be left with one site's update"
        )
        raise _refuse(reason, "more sites a round, or fewer colluders")


def _check_noise(privacy: Privacy, rule: Rule, weighted: bool) -> None:
    level, mode = privacy.level, privacy.mode
    if level and privacy.share_metrics:
        raise _refuse("sites' metrics depend on their data, and have no noise", "share_metrics = false")
    if level == "label" and privacy.dp and "clip" in privacy.dp.model_fields_set:
        raise SettingError('privacy.dp.clip does nothing at the level "label"')
    if level not in ("central", "distributed"):
        return
    if not (isinstance(rule, Mean) or (level == "central" and rule == CenteredClipping())):
        reason = (
            f"{level} noise is sized for one site's share of a mean, "
            f"and under {title(rule)} one site can move the result much further"
        )
        raise _refuse(reason, f'{_DP_SGD}; or "central" with the rule "centered-clipping", unaltered')
    if level == "central" and mode != "clear":
        raise _refuse(
            "central noise is added by a coordinator that sees and clips each update",
            'dp.level = "distributed" with mode = "masked"',
        )
    if level == "distributed" and mode != "masked":
        reason = f"each site adds only a part of the noise, which the mode {mode!r} would show or weigh"
        raise _refuse(reason, f'mode = "masked", or {_DP_SGD}')
    if weighted:
        raise _refuse(f"{level} noise is sized for equal weights", "not to declare sizes")
    if privacy.clip is not None:
        raise SettingError(f"with {level} noise the bound on an update is privacy.dp.clip, not privacy.clip")


def _check_compression(privacy: Privacy, cohort: int) -> None:
    if privacy.bits == WHOLE:
        return
    if privacy.mode in ("committee", "homomorphic"):
        reason = f"the mode {privacy.mode!r} sends whole field elements, whatever they hold"
        raise _refuse(reason, f'bits = {WHOLE}, or mode = "masked"')
    if privacy.mode == "masked" and privacy.bits < (least := cohort.bit_length() + 1):
        raise _refuse(f"a sum of {cohort} sites could overflow {privacy.bits} bits", f"bits = {least}")


def statement(session: Session) -> list[str]:
    """Who can learn what, in plain words."""
    return [*_of_mode(session), _of_noise(session.privacy.dp, session.privacy.colluding(session.cohort))]


def _of_mode(session: Session) -> list[str]:
    privacy = session.privacy
    if privacy.mode == "clear":
        return [IN_THE_CLEAR]
    lines = _of_weighing(session) if privacy.weighs else _of_summing(session)
    lines.append(
        "That is of one round. The coordinator chooses each round's model and can compare rounds, "
        "and only differential privacy bounds what that shows."
    )
    if privacy.share_metrics:
        lines.append(
            "The coordinator also sees each site's number of test examples, and its test accuracy "
            "for one model a round, and before and after any fine-tuning."
        )
    return lines


def _while_few_collude(session: Session) -> str:
    """Sites are sent each release, so they need not side with the coordinator to subtract their updates."""
    colluders = session.privacy.colluding(session.cohort)
    if colluders == 0:
        return "While no site takes its own update out of the result"
    if colluders == 1:
        return "While at most 1 site takes its own update out of the result, or sides with the coordinator"
    return f"While at most {colluders} sites pool what they know, or side with the coordinator"


def _of_summing(session: Session) -> list[str]:
    """The modes in which nobody sees more than a sum."""
    privacy = session.privacy
    least = privacy.quorum(session.cohort)
    honest = privacy.honest(session.cohort)
    summed = f"the sum of at least {least} sites' updates, who took part"
    if privacy.level != "distributed":
        summed += ", how long their updates are on average, and how many were clipped"
    learnt = f"The coordinator learns {summed}."
    if privacy.mode == "homomorphic":
        learnt = (
            f"The coordinator and the key holder learn {summed}. That holds while both follow the "
            "protocol and do not collude."
        )
    lines = [
        learnt,
        f"{_while_few_collude(session)}, a sum has at least {honest} honest update{'s' * (honest > 1)}.",
        "Nobody checks the updates, so one site can ruin the sum unnamed, and a much longer update "
        "is poorly hidden by the rest.",
    ]
    if session.sizes:
        sizes = sorted(session.sizes.values())
        *others, largest = (
            sizes[:1] * (session.cohort - len(sizes)) + sizes
        )  # the unlisted count as the smallest
        share = largest / (largest + sum(others[: least - 1]))
        honest_share = largest / (largest + sum(others[: honest - 1]))
        comparable = 1 + sum(WEIGHT_RATIO * size >= largest for size in others[: honest - 1])
        lines.append(
            f"Sites count by their declared sizes, so one site can be {share:.0%} of a release and "
            f"{honest_share:.0%} of its honest part, in which only {comparable} may have comparable weight."
        )
    return lines


def _of_weighing(session: Session) -> list[str]:
    """The modes in which a helper runs the rule."""
    privacy = session.privacy
    least = privacy.quorum(session.cohort)
    honest = privacy.honest(session.cohort)
    share = WEIGHT_RATIO**2 / (WEIGHT_RATIO**2 + honest - 1)
    guarantee = (
        f"{_while_few_collude(session)}, at least {honest} honest updates have comparable weight in it, or "
        f"nothing is released: no site has over {WEIGHT_RATIO} times their weight, whatever its declared "
        f"size, so one site can be {share:.0%} of the honest squared weights."
    )
    if session.rule.spreads:
        guarantee += (
            f" Long updates are shortened, until none adds over {LENGTH_RATIO} times what each of "
            f"{honest} honest ones does."
        )
    else:
        guarantee += " Long updates are shortened. If the rule ranks coordinates, each has such weights."
    guarantee += " A site can read its own weight off the result, which says something of the others."
    if privacy.mode == "enclave":
        return [
            f"The coordinator learns the aggregate of at least {least} sites' updates, and who was left out.",
            guarantee,
            "The enclave sees every update. This trusts AMD and the measured image, "
            "and does not guard against side channels.",
        ]
    return [
        f"The coordinator learns one weighted sum of at least {least} sites' updates, who was left out, "
        "the largest weight, and the updates' median length to within a factor of two.",
        guarantee,
        f"The {privacy.holders} holders learn each update's length, the angles between updates, and the "
        f"weights. No party sees an update, while the holders follow the protocol and at most "
        f"{privacy.tolerate} of them pool what they know. A holder that cheats can change the result "
        "unnoticed, and one that sides with a site learns one projection of each update a round.",
    ]


def _of_noise(dp: Noise | None, colluders: int) -> str:
    if dp is None:
        return "There is no differential privacy: the trained model may reveal records, to anyone who has it."
    anyone = "from the coordinator, the other parties and anyone who has the model"
    whole = "all of any one site's data"
    protects = {
        "record": f"the content of any one training record {anyone}, against a blank in its place. "
        "How many records a site has is not hidden",
        "local": f"{whole}, replaced by any other, {anyone}",
        "central": f"{whole}, added or removed, from the other sites and anyone who has the model. "
        "It gives no protection from the coordinator, which is trusted to add the noise",
        "distributed": f"{whole}, added or removed, {anyone}, while at most {colluders} of the sites collude",
        "label": f"the label of any one training record {anyone}. The rest of the record is not protected",
    }[dp.level]
    delta = "" if dp.level == "label" else f" and δ = {dp.delta:g}"
    return f"Over the whole run, differential privacy with ε = {dp.epsilon:g}{delta} protects {protects}."
