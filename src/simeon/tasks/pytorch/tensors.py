"""Which of a module's tensors make up the model, and lending the module to one site at a time."""

import copy
import glob
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from simeon.errors import SettingError, TaskError, unknown
from simeon.privacy.dp.snapshot import Snapshot

Selector = str | type[nn.Module]
"""A pattern for the names of tensors, or a kind of layer."""
Selectors = Selector | Sequence[Selector]

_MOST_LISTED = 50  # names in a message
_log = logging.getLogger(__name__)


def make_module(source: nn.Module | Callable[[], nn.Module]) -> nn.Module:
    """Return a copy of the user's module, or what their function makes. Raises a SettingError if neither."""
    module = copy_module(source) if isinstance(source, nn.Module) else source()
    if not isinstance(module, nn.Module):
        raise SettingError(f"the function for the module must return a torch.nn.Module, not {module!r:.80}")
    if any(map(nn.parameter.is_lazy, named_tensors(module).values())):
        raise SettingError("the module has lazy layers, whose shapes are unknown: run a made-up batch first")
    return module


def copy_module(module: nn.Module) -> nn.Module:
    """Return a deep copy. Raises a SettingError if there can be none."""
    try:
        return copy.deepcopy(module)
    except Exception as error:
        raise SettingError(
            f"the module cannot be copied ({error!r:.120}): give a function that makes a new one"
        ) from error


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers. A tied one appears under each of its names."""
    parameters = module.named_parameters(remove_duplicate=False)
    return dict([*parameters, *module.named_buffers(remove_duplicate=False)])


def adapter_names(module: nn.Module) -> dict[Tensor, str] | None:
    """Return the tensors' names in a peft adapter's file, or None if the module is not peft's."""
    peft = sys.modules.get("peft")  # a user who has such a module has imported it
    if peft is None or not isinstance(module, peft.PeftModel):
        return None
    state = module.state_dict(keep_vars=True)
    saved = peft.get_peft_model_state_dict(module, state, module.active_adapter, save_embedding_layers=False)
    return {tensor: name for name, tensor in saved.items()}


class ModelTensors:
    """The tensors of a module that make up the model: the trainable ones, and running statistics.

    Attributes:
        local: Patterns that match exactly the local ones.
        untrained: The names of those that are no trainable parameters.
        is_adapter: Whether the module is peft's, and the names are those of an adapter's file.
    """

    def __init__(self, module: nn.Module, local: Selectors, shared: Selectors) -> None:
        """Raises a SettingError if nothing can be trained, or if a selector matches nothing."""
        self.module = module
        self._originals = named_tensors(module)
        if not any(tensor.requires_grad for tensor in self._originals.values()):
            raise SettingError("the module has no parameter to train: set requires_grad on some")
        renamed = adapter_names(module)
        self.is_adapter = renamed is not None
        self._names = dict(renamed or {})
        self._paths: dict[Tensor, str] = {}
        for path, tensor in self._originals.items():
            self._paths.setdefault(tensor, path)
            self._names.setdefault(tensor, path)
        self._local = self._select("local", local)
        self._kept_in_evaluation = _frozen_in_evaluation(module, self.is_adapter)
        chosen = self._local | self._select("shared", shared) | self._running_statistics()
        self._tensors = {
            self._names[tensor]: tensor for tensor in self._paths if tensor.requires_grad or tensor in chosen
        }
        self.local = [glob.escape(name) for name, tensor in self._tensors.items() if tensor in self._local]
        self.untrained = [name for name, tensor in self._tensors.items() if not tensor.requires_grad]
        self._first = {name: tensor.data for name, tensor in self._tensors.items()}
        self._snapshot = Snapshot(module)
        self._warned = False

    def read(self) -> dict[str, Tensor]:
        """Return the model as the module holds it now, without copying it."""
        current = named_tensors(self.module)  # training may have put a new tensor in a buffer's place
        return {name: current[self._paths[tensor]].detach() for name, tensor in self._tensors.items()}

    def frozen_parameters(self) -> dict[str, Tensor]:
        """Return the parameters that are neither trained, shared nor local."""
        in_model = set(self._tensors.values())
        parameters = self.module.named_parameters()
        return {name: parameter.detach() for name, parameter in parameters if parameter not in in_model}

    def shared_parameters(self) -> list[Tensor]:
        """Return the trainable parameters that are not local."""
        return [t for t in self._tensors.values() if t.requires_grad and t not in self._local]

    def fixed(self) -> dict[str, Tensor]:
        """Return by path the parameters and buffers that are no part of the model."""
        in_model = set(self._tensors.values())
        return {path: tensor.detach() for path, tensor in self._originals.items() if tensor not in in_model}

    def set_training_mode(self) -> None:
        """Put the module in training mode, but for the layers that the user froze in evaluation mode."""
        self.module.train()
        for layer in self._kept_in_evaluation:
            layer.training = False

    @contextmanager
    def loaded(self, model: Mapping[str, Any] | None) -> Iterator[None]:
        """Load a model, or else the first one, for a block. Afterwards the module is just as it was made."""
        try:
            self._snapshot.restore()  # the last block's clean-up may have been interrupted
            for name, tensor in self._tensors.items():
                values = self._first[name] if model is None else torch.as_tensor(model[name])
                tensor.data = torch.empty_like(self._first[name]).copy_(values.detach())
            for layer in self.module.modules():
                if isinstance(layer, nn.RNNBase):  # cuDNN needs its weights side by side
                    layer.flatten_parameters()
            yield
        finally:
            for name, tensor in self._tensors.items():
                tensor.data = self._first[name]
            self._snapshot.restore()

    def check_writes(self) -> None:
        """Raise a TaskError if training has written to a tensor that is no part of the model."""
        in_model = set(self._tensors.values())
        written = []
        for path, tensor in named_tensors(self.module).items():
            original = self._originals.get(path)
            if original is None or (
                original not in in_model and self._snapshot.has_changed(original, tensor)
            ):
                written.append(path)
        if not written:
            return
        persistent = self.module.state_dict().keys()
        for path in written:
            if path in persistent:
                raise TaskError(
                    f"training wrote to {path!r}, which would be lost after each round. To federate it, "
                    f"give shared=[{path!r}]; to keep it at each site, local=[{path!r}]"
                )
        if not self._warned:  # the module has declared it no part of its state, as of a cache
            self._warned = True
            _log.warning("the buffer %r starts afresh in each round: name it in local to keep it", written[0])

    def _select(self, argument: str, selectors: Selectors) -> set[Tensor]:
        """Return the tensors that match under any of their names, so that a tied one cannot slip out."""
        selected = set()
        for selector in [selectors] if isinstance(selectors, str | type) else selectors:
            if isinstance(selector, str):
                names = [*self._originals.items(), *((name, tensor) for tensor, name in self._names.items())]
                matches = {tensor for name, tensor in names if fnmatchcase(name, selector)}
                problem = self._unknown_pattern(selector) if not matches else ""
            elif isinstance(selector, type):
                layers = [layer for layer in self.module.modules() if isinstance(layer, selector)]
                matches = {tensor for layer in layers for tensor in named_tensors(layer).values()}
                problem = f"the module has no {selector.__name__} with tensors"
            else:
                raise SettingError(
                    f'{argument} takes patterns such as "head.*" and classes such as nn.BatchNorm2d, '
                    f"not {selector!r:.80}"
                )
            if not matches:
                raise SettingError(f"something in {argument} matches nothing: {problem}")
            selected |= matches
        return selected

    def _unknown_pattern(self, pattern: str) -> str:
        """Return the message for a pattern that matches nothing, with the likeliest correction."""
        trainable = [self._names[tensor] for tensor in self._paths if tensor.requires_grad]
        wider = f"*{pattern.strip('*.')}*"
        for name in trainable:
            if fnmatchcase(name, wider):
                return f"unknown tensor {pattern!r:.80}; did you mean {wider!r}, which matches {name!r}?"
        buffers = [name for name, _ in self.module.named_buffers()]
        return unknown("tensor", pattern, [*trainable, *buffers][:_MOST_LISTED])

    def _running_statistics(self) -> set[Tensor]:
        """Return the statistics of the normalisation layers that training updates."""
        modes = {layer: layer.training for layer in self.module.modules()}
        self.set_training_mode()  # a module's own `train` may keep more layers in evaluation mode
        statistics: set[Tensor] = set()
        for layer, was_training in modes.items():
            if layer.training and _tracks_statistics(layer):
                statistics.update(layer.buffers(recurse=False))
            layer.training = was_training
        return statistics


def _tracks_statistics(layer: nn.Module) -> bool:
    return getattr(layer, "track_running_stats", False)


def _frozen_in_evaluation(module: nn.Module, is_adapter: bool) -> set[nn.Module]:
    """Return the layers that stay in evaluation mode during training.

    Hugging Face loads a whole model in evaluation mode, and its dropout is still meant for training. So a
    part counts only if the layer around it is in training mode, and is not peft's wrapper. A normalisation
    layer with frozen parameters counts anywhere, since those were fitted to its statistics.
    """
    layers: set[nn.Module] = set()
    for parent in module.modules():
        stands_out = parent.training and not (is_adapter and parent is module)
        for part in parent.children():
            if part.training or any(parameter.requires_grad for parameter in part.parameters()):
                continue
            if stands_out or (_tracks_statistics(part) and list(part.parameters())):
                layers.update(layer for layer in part.modules() if not layer.training)
    return layers
