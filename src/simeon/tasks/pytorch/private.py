"""What DP-SGD needs of a user's loader, module, loss and optimiser."""

from collections.abc import Callable

import torch
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler

from simeon.errors import SettingError
from simeon.privacy.dp.datasets import DatasetRecords
from simeon.privacy.dp.mixing import check_layers, check_objective
from simeon.privacy.dp.objective import Objective
from simeon.privacy.dp.records import RecordPrivacy, steps_per_epoch
from simeon.privacy.dp.sgd import take_private_steps
from simeon.tasks.pytorch.data import Loader
from simeon.tasks.pytorch.optimization import needs_closure


class PrivateTraining:
    """DP-SGD on a loader's records. It samples them itself, and takes only the loader's batch size."""

    def __init__(self, loader: Loader, device: torch.device) -> None:
        """Raises a SettingError if the loader does anything but go through all of its data set."""
        self._batch_size = _checked_batch_size(loader)
        self._records = DatasetRecords(loader, device)

    @property
    def steps_per_epoch(self) -> int:
        """How many steps take each record once on average."""
        return steps_per_epoch(len(self._records), self._batch_size)

    def check(self, objective: Objective, optimizer: Optimizer, try_records: bool) -> None:
        """Raise a SettingError if DP-SGD cannot train this. It may change the objective and the optimiser.

        With `try_records` it runs real records, so the objective must hold the site's own first weights.
        """
        name = type(optimizer).__name__
        if needs_closure(optimizer):
            raise SettingError(
                f"{name} computes the loss again within a step, without noise, which DP-SGD cannot allow. "
                "Choose an optimiser that needs only gradients, such as Adam"
            )
        check_layers(
            objective.network,
            remedy="use nn.GroupNorm, or freeze those layers with .requires_grad_(False).eval()",
        )
        if try_records:
            check_objective(objective, self._records)
        for parameter in objective.parameters():
            if parameter.requires_grad:
                parameter.grad = torch.ones_like(parameter)
        try:
            optimizer.step()
        except Exception as error:
            raise SettingError(
                f"{name} cannot step on DP-SGD's dense gradients: it raised {error!r}"
            ) from error

    def train(self, dp: RecordPrivacy, objective: Objective, step: Callable[[], object], steps: int) -> None:
        """Charge the ledger, and call `step` with each private gradient in place."""
        take_private_steps(dp, objective, self._records, step, batch_size=self._batch_size, steps=steps)


def _checked_batch_size(loader: Loader) -> int:
    reason = "DP-SGD samples the records itself, each with the same chance"
    if isinstance(loader.dataset, IterableDataset):
        raise SettingError(f"{reason}, which an IterableDataset does not allow: give a Dataset with a length")
    if loader.batch_size is None or type(loader).__iter__ is not DataLoader.__iter__:
        raise SettingError(f"{reason}, so it cannot use a loader's own batches: give it a plain batch_size")
    if not _takes_each_record_once(loader):
        raise SettingError(
            f"{reason}, so it cannot follow this {type(loader.sampler).__name__}. To train on a part of the "
            "data, use torch.utils.data.Subset; to weigh records, weigh their losses"
        )
    return loader.batch_size


def _takes_each_record_once(loader: Loader) -> bool:
    sampler = loader.sampler
    if type(sampler) is SequentialSampler or (type(sampler) is RandomSampler and not sampler.replacement):
        return len(sampler) == len(sampler.data_source) == len(loader.dataset)  # type: ignore[arg-type]
    return False
