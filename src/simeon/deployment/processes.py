"""Start other programs, and make sure that they end with this one."""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from simeon.errors import SimeonError

T = TypeVar("T")
LOOPBACK = "127.0.0.1"
SIMEON = sys.executable, "-P", "-m", "simeon"  # -P, or the working folder's modules would hide an app's
_OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "FLWR_LOG_LEVEL": "WARNING",
    "UV_OFFLINE": "1",
}
_START_SECONDS = 120  # that a program may take to come up
_STOP_SECONDS = 10  # that it may take to end, before it is killed
_POLL_SECONDS = 0.1
_TAIL_BYTES = 4096
_TAIL_LINES = 4


def keep_local(flower_home: Path) -> None:
    """For this process and its children, turn off telemetry, installs, and any web proxy for loopback."""
    already_direct = os.environ.get("no_proxy", os.environ.get("NO_PROXY"))
    direct = f"{LOOPBACK},{already_direct}" if already_direct else LOOPBACK
    os.environ.update(_OFFLINE, FLWR_HOME=str(flower_home.absolute()), NO_PROXY=direct, no_proxy=direct)


def free_port() -> int:
    """Return a port of loopback on which nothing listens now."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        return int(probe.getsockname()[1])


@dataclass(frozen=True)
class Child:
    """A program that this one started, and the file that has its output."""

    process: subprocess.Popen[bytes]
    log: Path

    @property
    def alive(self) -> bool:
        """Whether it is still running."""
        return self.process.poll() is None

    def log_tail(self) -> str:
        """Return the last few lines of its output, as one."""
        with self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - _TAIL_BYTES))
            text = file.read().decode(errors="replace")
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        return " ".join(lines[-_TAIL_LINES:])

    def wait_until(self, ready: Callable[[], T | None]) -> T:
        """Return the first true value of `ready`. Raises a SimeonError if the program ends, or is slow."""
        deadline = time.monotonic() + _START_SECONDS
        while True:
            result = ready()
            if result:
                return result
            if not self.alive or time.monotonic() > deadline:
                raise SimeonError(f"{self.log.stem} did not start: {self.log_tail()} (from {self.log})")
            time.sleep(_POLL_SECONDS)


@contextmanager
def started(log: Path, program: str, *arguments: object) -> Iterator[Child]:
    """Run a program for the length of the block, with its output added to `log`."""
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", ""), "/usr/sbin"])
    executable = shutil.which(program, path=search_path)
    if executable is None:
        raise SimeonError(f"this needs {program}, which is not installed or not on the PATH")
    command = [executable, *map(str, arguments)]
    setpriv = shutil.which("setpriv")
    if setpriv is not None:  # on Linux the kernel then ends the child, even if we are killed outright
        command = [setpriv, "--pdeathsig", "TERM", *command]
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as file:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                env=os.environ | {"PATH": search_path},
                start_new_session=True,  # Ctrl-C is for us, and we stop them in order
            )
    except OSError as error:
        raise SimeonError(f"cannot start {program}: {error}") from error
    try:
        yield Child(process, log)
    finally:
        process.terminate()
        try:
            process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
