"""Call a user's task: within its time limit, with its results checked, and with its errors logged."""

import logging
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from simeon.errors import ModelError, SettingError, TaskError
from simeon.federation.abilities import BatchedTask
from simeon.federation.metrics import Report
from simeon.federation.model_spec import ModelSpec
from simeon.federation.task import Context, Task
from simeon.federation.timeouts import TaskTimeoutError, TimeLimit
from simeon.types import Array, Model, NamedArrays

_log = logging.getLogger(__name__)


class TaskRunner:
    """One task, for all the sites that a process plays.

    Attributes:
        spec: The task's tensors.
        timeout: The seconds that one call may take, if there is a limit.
        was_interrupted: Whether a call has been stopped at that limit.
    """

    def __init__(
        self, task: Task, seed: int, start: Model | None = None, timeout: float | None = None
    ) -> None:
        check_is_task(task)
        self.task = task
        self.spec = ModelSpec(task, seed, start)
        self.timeout = timeout
        self.was_interrupted = False
        self._logged_faults: set[object] = set()

    @property
    def trains_together(self) -> bool:
        """Whether `train_together` may be used."""
        return isinstance(self.task, BatchedTask) and not self.spec.local and self.timeout is None

    def train(self, model: NamedArrays, data: Any, context: Context) -> dict[str, Array]:
        """Return the trained tensors. Raises what the task raises, a TimeoutError, or a TaskError."""
        return self._checked(self._call(self.task.train, self.spec.to_task(model), data, context))

    def train_together(
        self, model: NamedArrays, jobs: Sequence[tuple[Any, Context]]
    ) -> Iterator[dict[str, Array]]:
        """Yield what `train` would return for each site's data and context."""
        assert isinstance(self.task, BatchedTask)
        for trained in self.task.train_together(model, jobs):
            yield self._checked(trained)

    def evaluate(self, model: NamedArrays, data: Any) -> Report:
        """Return the number of examples and the metrics. Raises as `train` does."""
        returned = self._call(self.task.evaluate, self.spec.to_task(model), data)
        if not isinstance(returned, Mapping):
            raise TaskError(f"evaluate must return a dict of numbers by name, not {returned!r:.80}")
        metrics = {str(name): _number(name, value) for name, value in returned.items()}
        examples = metrics.pop("examples") if "examples" in metrics else self.examples(data)
        return examples, metrics

    def examples(self, data: Any) -> int:
        """Return the size of a site's data, or 1 if the task does not tell."""
        size = self.task.size(data)
        return 1 if size is None else int(size)

    def log_failure(self, step: str, site: str, round: int, error: Exception) -> None:
        """Log that a step failed at a site, with the traceback unless the same one has been logged."""
        frames = traceback.walk_tb(error.__traceback__)
        fault = (type(error), *((frame.f_code, line) for frame, line in frames))
        shown = None if fault in self._logged_faults else error
        self._logged_faults.add(fault)
        _log.error("round %s: %s failed at %r: %s", round, step, site, described(error), exc_info=shown)

    def _call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            with TimeLimit(self.timeout):
                return method(*arguments)
        except TaskTimeoutError:
            self.was_interrupted = True
            raise
        except SystemExit as error:  # a script's way to fail, which must not end the site
            raise TaskError(f"the task called sys.exit({error.code!r})") from error

    def _checked(self, trained: Model) -> dict[str, Array]:
        if trained is None:
            raise TaskError("train returned None: it must return the trained model")
        try:
            return self.spec.from_task(trained)
        except ModelError as error:
            raise TaskError(f"train returned the wrong tensors: {error}") from None


def check_is_task(task: object) -> None:
    """Raise a SettingError unless it is an instance of a subclass of Task."""
    if not isinstance(task, Task):
        hint = "call the class, as in Mine()" if isinstance(task, type) else "subclass simeon.Task"
        raise SettingError(f"{task!r:.80} is not a task: {hint}")


def described(error: BaseException) -> str:
    """Return an error's kind and words, on one short line."""
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line:.300}"


def _number(name: object, value: Any) -> float:
    try:
        return float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError):
        raise TaskError(f"evaluate's {name!r:.80} must be one number, not {value!r:.80}") from None
