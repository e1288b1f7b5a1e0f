"""Every refusal that Simeon makes."""

from collections.abc import Hashable, Iterable, Mapping
from difflib import get_close_matches


class SimeonError(Exception):
    """The base of every refusal. Its message names the cause."""


class SettingError(SimeonError, ValueError):
    """A setting that cannot work, or an input past a stated limit."""


class ModelError(SimeonError, ValueError):
    """Something that is not a usable model."""


class FileError(SimeonError):
    """A file that cannot be read or written."""


class RefusalError(SimeonError):
    """A party will not do what it was asked. Its words go to whoever asked, so they hold nothing private."""


class RepeatError(RefusalError):
    """The party has begun that round before, as happens when a coordinator resumes."""


class BudgetError(RefusalError):
    """A site's privacy budget cannot bear another release."""


class TaskError(SimeonError):
    """A task returned something that it may not."""


class RoundError(SimeonError):
    """A real federation's round that too few parties could take part in."""


class QuorumError(SimeonError, ValueError):
    """Too few valid replies for the rule. `rejected` says why the others were left out."""

    def __init__(self, message: str, rejected: Mapping[Hashable, str] | None = None) -> None:
        super().__init__(message)
        self.rejected = dict(rejected or {})


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    """The message for a name that is probably misspelt."""
    known = list(known)
    close = get_close_matches(str(name).lower(), known, n=1)
    hint = (
        f"did you mean {close[0]!r}?"
        if close
        else f"choose from {', '.join(known)}"
        if known
        else "it has none"
    )
    return f"unknown {what} {name!r:.80}; {hint}"
