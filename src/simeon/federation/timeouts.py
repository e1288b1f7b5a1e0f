"""Stop code that runs for too long."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from simeon.errors import SettingError

_REPEAT = 1.0  # seconds between interruptions, for code that catches one and carries on


class _Interruption(BaseException):
    """It is no Exception, so that a loop which retries on errors does not swallow it."""


def check_time_limit(seconds: float | None) -> None:
    """Raise a SettingError if a limit is asked for where signals cannot enforce it."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if seconds is not None and not (in_main_thread and hasattr(signal, "setitimer")):
        raise SettingError("a timeout works only in a process's main thread, and not on Windows")


@contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Raise a TimeoutError, whose traceback shows where the code was, if the block takes longer.

    It ends Python code, sleeps and waits for locks or sockets. A call into C is ended once it returns.
    """
    if seconds is None:
        yield
        return
    check_time_limit(seconds)

    def interrupt(*_: object) -> None:
        raise _Interruption

    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds, _REPEAT)
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except _Interruption as interruption:
        error = TimeoutError(f"the task was stopped after {seconds:.3g} s")
        raise error.with_traceback(interruption.__traceback__) from None
    finally:
        signal.signal(signal.SIGALRM, previous)
