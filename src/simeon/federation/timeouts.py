"""Stop code that runs for too long."""

import signal
import threading
import time
import traceback
from types import FrameType, TracebackType

from simeon.errors import SettingError

_REPEAT = 0.25  # seconds until the next try, if the code could not be interrupted or carried on
_CLEAN_UP = 5.0  # seconds past the limit for which a context manager may go on setting up or cleaning up


class TaskTimeoutError(TimeoutError):
    """Code was stopped at its time limit, and may have left its objects half changed."""


class _Interruption(BaseException):
    """It is no Exception, so that a loop which retries on errors does not swallow it."""


def check_time_limit(seconds: float | None) -> None:
    """Raise a SettingError if a limit is asked for where signals cannot enforce it."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    if seconds is not None and not (in_main_thread and hasattr(signal, "setitimer")):
        raise SettingError("a timeout works only in a process's main thread, and not on Windows")


class TimeLimit:
    """A block that raises a TaskTimeoutError, whose traceback shows where the code was, if it takes too long.

    It ends Python code, sleeps and waits for locks or sockets. A call into C is ended once it returns. The
    entry and exit of a `@contextmanager` are given time to finish, since they put shared objects in order.
    """

    def __init__(self, seconds: float | None) -> None:
        check_time_limit(seconds)
        self._seconds = seconds

    def __enter__(self) -> None:
        if self._seconds is not None:
            self._clean_up_until = time.monotonic() + self._seconds + _CLEAN_UP
            self._previous_handler = signal.signal(signal.SIGALRM, self._interrupt)
            signal.setitimer(signal.ITIMER_REAL, self._seconds, _REPEAT)

    def __exit__(self, kind: object, error: BaseException | None, frames: TracebackType | None) -> None:
        if self._seconds is None:
            return
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, self._previous_handler)
        if isinstance(error, _Interruption):
            timeout = TaskTimeoutError(f"the task was stopped after {self._seconds:.3g} s")
            raise timeout.with_traceback(frames) from None

    def _interrupt(self, _: int, frame: FrameType | None) -> None:
        running = [caller.f_code for caller, _ in traceback.walk_stack(frame)]
        if _OWN_CODE.intersection(running):
            return
        in_manager = any(
            code.co_qualname in ("_GeneratorContextManager.__enter__", "_GeneratorContextManager.__exit__")
            for code in running
        )
        if not in_manager or time.monotonic() > self._clean_up_until:
            raise _Interruption


_OWN_CODE = {TimeLimit.__enter__.__code__, TimeLimit.__exit__.__code__, TimeLimit._interrupt.__code__}
