"""The exceptions that Simeon raises when it refuses something."""

from collections.abc import Hashable, Iterable, Mapping
from difflib import get_close_matches


class SimeonError(Exception):
    """The base of every refusal. Its message names the cause."""


class SettingError(SimeonError, ValueError):
    """A setting cannot work, or an input is past a stated limit."""


class ModelError(SimeonError, ValueError):
    """Something that was given as a model is not a usable one."""


class InvalidMessage(SimeonError, ValueError):  # noqa: N818
    """A message from another party that is malformed, forged or out of turn."""


class FileError(SimeonError):
    """A file cannot be read or written."""


class RefusalError(SimeonError):
    """A party will not do what it was asked. Its words go to whoever asked, so they hold nothing private."""


class RepeatError(RefusalError):
    """The party has begun that round before, as happens when a coordinator resumes."""


class BudgetError(RefusalError):
    """A site's privacy budget cannot bear another release."""


class TaskError(SimeonError):
    """A task returned something that it may not."""


class RoundError(SimeonError):
    """Too few parties could take part in a round of a real federation."""


class QuorumError(SimeonError, ValueError):
    """There are too few valid replies for the rule.

    Attributes:
        rejected: Why each of the other replies was left out, by client.
    """

    def __init__(self, message: str, rejected: Mapping[Hashable, str] | None = None) -> None:
        super().__init__(message)
        self.rejected = dict(rejected or {})


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """Return the message for a name that is not among the `known` ones, with the likeliest correction.

    `what` is the kind of thing that it should have named, such as "rule".
    """
    known = list(known)
    close_matches = get_close_matches(str(name).lower(), known, n=1)
    if close_matches:
        hint = f"did you mean {close_matches[0]!r}?"
    elif known:
        hint = f"choose from {', '.join(known)}"
    else:
        hint = "it has none"
    return f"unknown {what} {name!r:.80}; {hint}"
