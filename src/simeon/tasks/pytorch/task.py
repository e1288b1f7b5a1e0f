"""`simeon.TorchTask`: a task made of a PyTorch module, its loss and its optimiser."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from simeon.aggregation.rules.base import check_count, check_positive
from simeon.arrays.tensors import to_torch
from simeon.errors import SettingError
from simeon.extras import require
from simeon.federation.task import Context, Task
from simeon.privacy.dp.batches import to_device
from simeon.privacy.dp.snapshot import Snapshot, seeded_generators
from simeon.privacy.settings import Noise
from simeon.tasks.pytorch import evaluation, optimization
from simeon.tasks.pytorch.data import (
    Loader,
    SiteData,
    batch_count,
    record_count,
    record_hashes,
    round_batches,
)
from simeon.tasks.pytorch.objective import Forward, Loss, UserObjective, check_loss
from simeon.tasks.pytorch.tensors import ModelTensors, Selectors, copy_module, make_module, named_tensors
from simeon.types import Array, Model

if TYPE_CHECKING:
    from simeon.tasks.pytorch.private import PrivateTraining

_log = logging.getLogger(__name__)


class TorchTask(Task):
    """A task that trains a PyTorch module, with DP-SGD under record-level privacy.

    A site's data is a DataLoader or a Dataset, or a pair of them for training and for evaluation. The model
    is a dict of the trainable parameters and the running statistics. Frozen weights never travel.

    Args:
        module: The module, which is copied, or a function that makes it, which is called under the run's
            seed. Every party must come by the same frozen weights.
        loss: A function of a batch's outputs and targets that returns their mean loss. Leave it out if
            the module returns its own, as a Hugging Face model does.
        optimizer: A function that is given a list of the trainable parameters, and returns an optimiser.
        schedule: A function of the optimiser and of the site's steps in the whole run, which returns a
            scheduler. That advances after every batch.
        metrics: Functions by name, each given all of a site's outputs and targets, on the CPU.
        batch_metrics: The same, but given one batch at a time and averaged, so that no output is kept.
        forward: A function of the module and a batch that returns `(outputs, targets)`, or else the loss.
            Without it, a batch is `(inputs, ..., targets)`, or a dict of arguments with "labels".
        epochs: The length of a round, if not one epoch.
        steps: The length of a round in batches, in place of `epochs`.
        batch_size: The batch size for data that is not in a DataLoader.
        local: The tensors that each site keeps to itself: patterns for their names, such as "head.*", or
            kinds of layer. `nn.BatchNorm2d` gives FedBN.
        shared: Other buffers that training writes to and that are to be federated, in the same form.
        keep_optimizer: Whether each site keeps its optimiser's state from round to round.
        proximal: The weight of FedProx's pull towards the global model.
        maximize: The main metric, if higher is better.
        minimize: The main metric, if lower is better.
        device: Where to train.
        load: A function that opens one site's data from its `source`, for `simeon run` and real sites.

    Raises:
        SettingError: If an argument is of the wrong kind. The message gives the remedy.
    """

    def __init__(
        self,
        module: nn.Module | Callable[[], nn.Module],
        loss: Loss | None = None,
        optimizer: optimization.MakeOptimizer = torch.optim.Adam,
        *,
        schedule: optimization.MakeScheduler | None = None,
        metrics: evaluation.Metrics | None = None,
        batch_metrics: evaluation.Metrics | None = None,
        forward: Forward | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        batch_size: int = 32,
        local: Selectors = (),
        shared: Selectors = (),
        keep_optimizer: bool = False,
        proximal: float = 0.0,
        maximize: str | None = None,
        minimize: str | None = None,
        device: torch.device | str = "cpu",
        load: Callable[[str], Any] | None = None,
    ) -> None:
        if not callable(module):
            raise SettingError(f"give a torch.nn.Module or a function that makes one, not {module!r:.80}")
        for name, function in {"loss": loss, "forward": forward, "load": load}.items():
            if function is not None and not callable(function):
                raise SettingError(f"{name} must be a function, not {function!r:.80}")
        check_loss(loss)
        optimization.check_makers(optimizer, schedule)
        evaluation.check_metrics(metrics or {}, batch_metrics or {})
        if epochs is not None and steps is not None:
            raise SettingError("a round's length is given in epochs or in steps, not both")
        for name, count in {"epochs": epochs, "steps": steps, "batch_size": batch_size}.items():
            if count is not None:
                check_count(name, count, 1)
        if proximal != 0:
            check_positive("proximal", proximal)
        self._module = module
        self._loss = loss
        self._optimizer = optimizer
        self._make_scheduler = schedule
        self._metrics = metrics or {}
        self._batch_metrics = batch_metrics or {}
        self._forward = forward
        self._epochs = epochs or 1
        self._steps = steps
        self._batch_size = batch_size
        self._shared = shared
        self._keep_optimizer = keep_optimizer
        self._proximal = proximal
        self._device = torch.device(device)
        self._load = load
        # A subclass may have set these three.
        self.local = local or self.local  # type: ignore[assignment]  # `initial` turns kinds into names
        self.maximize = maximize or self.maximize
        self.minimize = minimize or self.minimize
        self._seed = 0
        self._seeds: set[int] = set()  # of all the runs so far
        self._random_paths: list[str] | None = None
        self._tried: dict[tuple[int, int], object] = {}
        self._tensors: ModelTensors | None = None
        self._schedule: optimization.Schedule | None = None

    def initial(self, seed: int) -> dict[str, Tensor]:
        """Make the module afresh under that seed, and return the tensors that are trained."""
        self._tensors = None  # so that a large module is not held twice
        self._tensors = ModelTensors(self._new_module(seed), self.local, self._shared)
        self._seed = seed
        self._seeds.add(seed)
        self._tried = {}
        if self._make_scheduler is not None:
            self._schedule = optimization.Schedule(self._make_scheduler)
        self.local = self._tensors.local
        return {name: tensor.to("cpu", copy=True) for name, tensor in self._tensors.read().items()}

    def train(self, model: Any, data: Any, context: Context) -> dict[str, Tensor]:
        """Train for one round, by DP-SGD if the context asks for it."""
        loader = SiteData.of(data, self._batch_size).training
        private = None if context.dp is None else self._checked_private_training(loader)
        with self._running(model, context.seed, private is not None) as objective:
            optimizer = self._new_optimizer()
            if self._keep_optimizer:
                optimization.load_state(optimizer, context.state)
            if private is None or context.dp is None:
                stepper = self._stepper(optimizer, self._round_steps(batch_count(loader)), context)
                batches = round_batches(loader, self._epochs, self._steps, context.round)
                self._descend(objective, stepper, batches)
            else:
                steps = self._steps or self._epochs * private.steps_per_epoch
                private.train(
                    context.dp, objective, self._stepper(optimizer, steps, context).on_gradients, steps
                )
            if self._keep_optimizer:
                optimization.save_state(optimizer, context.state)
            trained = self._model_tensors.read()
        if private is not None:  # whatever the module did to these, they have had no noise
            trained |= {name: torch.as_tensor(model[name]) for name in self._model_tensors.untrained}
        return trained

    def evaluate(self, model: Any, data: Any) -> dict[str, Any]:
        """Return the metrics, "loss" and "examples", on the held-out data if there is any."""
        loader = SiteData.of(data, self._batch_size).evaluation
        with self._running(model) as objective:
            objective.eval()
            return evaluation.evaluate(objective, loader, self._device, self._metrics, self._batch_metrics)

    def load(self, source: str) -> Any:
        """Open one site's data with the function that was given as `load`."""
        if self._load is None:
            raise SettingError("to open a site's data, give TorchTask a function: load=lambda source: ...")
        return self._load(source)

    def size(self, data: Any) -> int | None:
        """Return the number of training records, unless they are a stream of unknown length."""
        return record_count(SiteData.of(data, self._batch_size).training)

    def check(self, data: Any, dp: Noise | None) -> None:
        """Try a step from the first weights, and raise what stands in the way of training."""
        loader = SiteData.of(data, self._batch_size).training
        if dp is not None and dp.level == "record":
            self._checked_private_training(loader)
            return
        with self._running(None) as objective:
            optimizer = self._new_optimizer()
            stepper = self._stepper(optimizer, self._round_steps(batch_count(loader)), Context())
            self._descend(objective, stepper, round_batches(loader, epochs=1, steps=1, round=1))
            if self._keep_optimizer:
                optimization.save_state(optimizer, {})

    def export(self, model: Any) -> dict[str, Tensor]:
        """Return the module's whole state dict or, for a peft model, what its adapter's file holds.

        An adapter comes with any frozen weights that were drawn at random, since it fits no others.
        """
        tensors = self._model_tensors
        if tensors.is_adapter:
            return dict(model) | self._random_base_weights()
        with tensors.loaded(model):
            state = tensors.module.state_dict()
            return {name: value for name, value in state.items() if isinstance(value, Tensor)}

    def record_hashes(self, data: Any) -> dict[str, Array]:
        """Return a hash of each training item, by which a real site's ledger knows its data again."""
        hashes = record_hashes(SiteData.of(data, self._batch_size).training)
        return {"items": hashes} if len(hashes) else {}

    def frozen(self) -> dict[str, Tensor]:
        """Return the module's parameters that are no part of the model."""
        return self._model_tensors.frozen_parameters()

    def to_module(self, model: Model, seed: int | None = None) -> nn.Module:
        """Return a new module that holds a model, in evaluation mode.

        Args:
            model: A run's `model` or `best_model`, one of its `site_models`, or what its file holds.
            seed: The run's seed, which matters if the module has random frozen weights that the model
                lacks. It can be left out if all of this task's runs had that seed.

        Raises:
            SettingError: If the model lacks a tensor, as the global model lacks the local ones, or if the
                seed matters and is not known.
        """
        if not isinstance(model, Mapping):
            raise SettingError(f"to_module takes a dict of tensors, such as run.model, not {model!r:.80}")
        module = self._new_module(self._seed if seed is None else seed)
        if self._tensors is not None and set(module.parameters()) & set(self._tensors.module.parameters()):
            module = copy_module(module)  # the user's function hands out the same layers each time
        targets = named_tensors(module)
        tensors = ModelTensors(module, self.local, self._shared)
        required = tensors.read()
        for name in sorted(required.keys() - model.keys()):
            raise SettingError(
                f"the model lacks {name!r}. If that is local, use one of the run's site_models"
            )
        if seed is None and len(self._seeds) != 1:
            missing = {path: tensor for path, tensor in tensors.fixed().items() if path not in model}
            for path in self._seed_dependent(missing):
                raise SettingError(
                    f"the frozen {path!r} is drawn at random, and the model fits only the run's own: "
                    "give the run's seed, as in to_module(model, seed=0)"
                )
        with torch.no_grad():
            for name, tensor in (targets | required).items():
                if name in model:
                    tensor.copy_(to_torch(model[name]))
        return module.eval()

    def make_optimizer(self, module: nn.Module) -> Optimizer:
        """Return a new optimiser. Override this if it needs the parameters' names, as for a rate by layer."""
        return self._optimizer([parameter for parameter in module.parameters() if parameter.requires_grad])

    @property
    def _model_tensors(self) -> ModelTensors:
        if self._tensors is None:
            raise SettingError("call the task's initial(seed) first, as a run does")
        return self._tensors

    def _new_module(self, seed: int) -> nn.Module:
        with seeded_generators(seed, self._device):
            return make_module(self._module).to(self._device)

    def _seed_dependent(self, fixed: Mapping[str, Tensor]) -> list[str]:
        """Return the paths of those tensors, made under the last seed, that another seed makes otherwise."""
        if not fixed or isinstance(self._module, nn.Module):
            return []
        other = named_tensors(self._new_module(self._seed ^ 1))
        return [path for path in fixed if path in other and not torch.equal(fixed[path], other[path])]

    def _random_base_weights(self) -> dict[str, Tensor]:
        """Return the frozen weights that depend on the seed, such as a pooler that a checkpoint lacks."""
        fixed = self._model_tensors.fixed()
        if self._random_paths is None:
            self._random_paths = self._seed_dependent(fixed)
            if self._random_paths:
                _log.warning(
                    "the frozen %r is drawn at random, so the model's file holds it beside the adapter. "
                    "peft's save_pretrained would lose it: call merge_and_unload() first",
                    self._random_paths[0],
                )
        return {path: fixed[path] for path in self._random_paths}

    def _new_optimizer(self) -> Optimizer:
        module = self._model_tensors.module
        optimizer = self.make_optimizer(module)
        optimization.check_optimizer(optimizer, module)
        return optimizer

    @contextmanager
    def _running(self, model: Any, seed: int = 0, by_record: bool = False) -> Iterator[UserObjective]:
        """Yield the objective in training mode, with a model or else the first one. Nothing outlasts it.

        `by_record` is whether each batch will be one record, as under DP-SGD.
        """
        tensors = self._model_tensors
        callables = Snapshot([self._loss, self._forward])  # as objects, they could keep records too
        try:
            with tensors.loaded(model), seeded_generators(seed, self._device), torch.enable_grad():
                objective = UserObjective(tensors.module, self._loss, self._forward, self._device, by_record)
                if isinstance(objective.loss, nn.Module):
                    objective.loss.train()
                tensors.set_training_mode()
                yield objective
        finally:
            callables.restore()

    def _checked_private_training(self, loader: Loader) -> "PrivateTraining":
        """The check uses the first weights, so that the coordinator's cannot steer a refusal."""
        source = id(loader.dataset), id(loader.collate_fn)
        with self._running(None, by_record=True) as objective:
            module = require("simeon.tasks.pytorch.private", "privacy")
            private: PrivateTraining = module.PrivateTraining(loader, self._device)
            optimizer = self._new_optimizer()
            self._stepper(optimizer, self._round_steps(private.steps_per_epoch), Context())
            private.check(objective, optimizer, try_records=source not in self._tried)
        self._tried[source] = loader  # held, so that no other data takes those ids
        return private

    def _round_steps(self, epoch_steps: int | None) -> int | None:
        if self._steps is None and epoch_steps is not None:
            return self._epochs * epoch_steps
        return self._steps

    def _descend(
        self, objective: UserObjective, stepper: optimization.Stepper, batches: Iterable[Any]
    ) -> None:
        """Take an ordinary step on each batch."""
        for batch in batches:
            stepper.on_batch(objective.forward, to_device(batch, self._device))
        self._model_tensors.check_writes()

    def _stepper(self, optimizer: Optimizer, steps: int | None, context: Context) -> optimization.Stepper:
        """Return the steps of this round, which has so many, with the schedule at their start."""
        scheduler = None
        if self._schedule is not None:
            if steps is None:
                raise SettingError("a schedule needs a round's length, and this data has none: give steps=")
            scheduler = self._schedule.scheduler(
                optimizer, (context.round - 1) * steps, context.rounds * steps
            )
        return optimization.Stepper(
            optimizer, scheduler, self._model_tensors.shared_parameters(), self._proximal
        )
